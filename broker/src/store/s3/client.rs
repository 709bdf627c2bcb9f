//! The connection to one bucket: time limits, retries, and errors that quote no secret.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use http::Method;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer};
use object_store::client::{HttpClient, HttpConnector};
use object_store::signer::{SignedUrlOptions, Signer};
use object_store::{ClientOptions, RetryConfig, RetryError};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::{OnceCell, Semaphore};

use super::credentials::{Found, from_profile, variable};
use super::transport::Connector;
use super::version::Object;
use crate::store::settings::{Settings, is_loopback, server_url};

const MAX_TRIES: u32 = 5;
const MAX_SLOW_TRIES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// A transfer slower than this, in bytes a second, counts as stalled.
const LEAST_RATE: u64 = 20_000;
const PARALLEL_READS: usize = 48;
const MAX_KNOWN_OBJECTS: usize = 100_000;
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

pub struct Client {
    pub s3: AmazonS3,
    http: HttpClient,
    /// The bucket's own URL.
    pub url: String,
    region: String,
    pub is_signed: bool,
    pub timeout: Duration,
    pub reading_ahead: Semaphore,
    /// What is known of each version of an object, for all views.
    pub objects: Mutex<LruCache<String, Arc<Object>>>,
    pub enforces_conditions: OnceCell<()>,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The object is missing, or is not the version that the request named.
    #[error("the object has changed in the store")]
    Mismatch,
    #[error("{0}")]
    Lasting(String),
    /// The request may or may not have had its effect.
    #[error("{0}")]
    Passing(String),
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        Self::other(fault)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error.to_string())
    }
}

impl Fault {
    /// Servers repeat keys and tokens in their errors, so only the code is taken from the body.
    fn of(status: u16, body: &str) -> Self {
        let code = body
            .split_once("<Code>")
            .map_or("", |(_, rest)| rest.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default());
        let said = format!("the server answered {status} {code}").trim_end().to_owned();
        match (status, code) {
            (404 | 412 | 416, "" | "NoSuchKey" | "PreconditionFailed" | "InvalidRange") => Self::Mismatch,
            (401 | 403, _) => Self::Lasting(said + "; check the store's credentials and what they may do"),
            (301, _) | (_, "AuthorizationHeaderMalformed") => Self::Lasting(said + "; check the store's `region`"),
            (200 | 408 | 409 | 429 | 500 | 502..=599, _) | (_, "RequestTimeout") => Self::Passing(said),
            _ => Self::Lasting(said),
        }
    }

    fn of_transport(error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Self::Passing(format!("the connection failed: {cause}"))
    }
}

impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        let mut causes = std::iter::successors(Some(&error as &(dyn Error + 'static)), |&error| error.source());
        let request = causes.find_map(|cause| cause.downcast_ref::<RetryError>());
        match (request.map(|request| (request, request.status())), &error) {
            (Some((request, Some(status))), _) => Self::of(status.as_u16(), request.body().unwrap_or_default()),
            // Only a redirect to nowhere has neither a status nor a deeper cause.
            (Some((request, None)), _) if request.source().is_some_and(|cause| cause.source().is_none()) => {
                Self::of(301, "")
            }
            (_, object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. }) => Self::Mismatch,
            _ => Self::of_transport(&error),
        }
    }
}

impl Client {
    pub fn new(name: &str, bucket: &str, settings: &Settings) -> io::Result<Self> {
        let region =
            settings.region.clone().or_else(|| variable("AWS_REGION")).or_else(|| variable("AWS_DEFAULT_REGION"));
        let region = region.or_else(|| from_profile(settings, "region")).unwrap_or("us-east-1".into());
        let endpoint = settings
            .endpoint
            .clone()
            .or_else(|| variable("AWS_ENDPOINT_URL_S3"))
            .or_else(|| variable("AWS_ENDPOINT_URL"));
        let endpoint = endpoint
            .or_else(|| from_profile(settings, "endpoint_url"))
            .unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let parsed = server_url("endpoint", &endpoint, &["https", "http"]).map_err(io::Error::other)?;
        let options = ClientOptions::new().with_allow_http(parsed.scheme() == "http" && is_loopback(&parsed));
        let (endpoint, is_signed) = (parsed.as_str().trim_end_matches('/'), settings.anonymous != Some(true));

        let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_region(&region).with_endpoint(endpoint);
        builder = builder
            .with_http_connector(Connector(settings.timeout()))
            .with_client_options(options.clone())
            .with_skip_signature(!is_signed);
        builder =
            builder.with_unsigned_payload(true).with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        if settings.instance_identity == Some(true) {
            let names = "WEB_IDENTITY_TOKEN_FILE ROLE_ARN ROLE_SESSION_NAME CONTAINER_CREDENTIALS_RELATIVE_URI \
                CONTAINER_CREDENTIALS_FULL_URI CONTAINER_AUTHORIZATION_TOKEN_FILE METADATA_ENDPOINT";
            for name in names.split_whitespace().map(|name| format!("AWS_{name}")) {
                if let Some((key, value)) = name.to_lowercase().parse::<AmazonS3ConfigKey>().ok().zip(variable(&name)) {
                    builder = builder.with_config(key, value);
                }
            }
        } else {
            builder = builder.with_credentials(Arc::new(Found::new(name, settings)?));
        }
        Ok(Self {
            s3: builder.build().map_err(io::Error::other)?,
            http: Connector(settings.timeout()).connect(&options).map_err(io::Error::other)?,
            url: format!("{endpoint}/{bucket}"),
            region,
            is_signed,
            timeout: settings.timeout(),
            reading_ahead: Semaphore::new(PARALLEL_READS),
            objects: Mutex::new(LruCache::new(MAX_KNOWN_OBJECTS)),
            enforces_conditions: OnceCell::new(),
        })
    }

    /// Tries a request that moves so many bytes, until its fault lasts or its time is up.
    pub async fn retry<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        bytes: u64,
        request: impl Fn() -> F,
    ) -> Result<T, Fault> {
        let limit = self.timeout + Duration::from_secs(bytes / LEAST_RATE);
        let (mut tries, mut slow_tries) = (0, 0);
        loop {
            let start = Instant::now();
            let outcome = self.within(limit, request()).await.flatten();
            (tries, slow_tries) = (tries + 1, slow_tries + u32::from(start.elapsed() >= self.timeout));
            match outcome {
                Err(Fault::Passing(_)) if tries < MAX_TRIES && slow_tries < MAX_SLOW_TRIES => {
                    tokio::time::sleep(FIRST_PAUSE * 2u32.pow(tries - 1)).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, Fault> {
        tokio::time::timeout(limit, work).await.map_err(|_| Fault::Passing("the server did not answer in time".into()))
    }

    /// For what the library cannot do: keys that it finds invalid, and more conditions.
    pub async fn send(
        &self,
        method: Method,
        key: &str,
        query: &[(&str, &str)],
        header: Option<(&'static str, &str)>,
        body: String,
    ) -> Result<String, Fault> {
        let query: Vec<_> =
            query.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, IN_QUERY))).collect();
        let url = format!("{}/{}?{}", self.url, utf8_percent_encode(key, IN_PATH), query.join("&"));
        self.execute(method, url.trim_end_matches('?'), header, body, self.is_signed).await
    }

    pub async fn presign(
        &self,
        method: Method,
        key: &object_store::path::Path,
        query: &[(&str, &str)],
        (name, value): (&'static str, &str),
        lifetime: Duration,
    ) -> Result<url::Url, Fault> {
        let value = value.parse().map_err(|_| Fault::Lasting("the server gave an ETag that is no header".into()))?;
        let options = SignedUrlOptions::default()
            .with_query(query.iter().copied())
            .with_signed_header(http::HeaderName::from_static(name), value);
        Ok(self.s3.signed_url_opts(method, key, lifetime, &options).await?)
    }

    pub async fn execute(
        &self,
        method: Method,
        url: &str,
        header: Option<(&'static str, &str)>,
        body: String,
        sign: bool,
    ) -> Result<String, Fault> {
        let mut request = http::Request::builder().method(&method).uri(url);
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        if matches!(method, Method::PUT | Method::POST) {
            request = request.header("content-length", body.len());
        }
        let mut request = request.body(body.into()).map_err(|error| Fault::Lasting(error.to_string()))?;
        if sign {
            let credential = self.s3.credentials().get_credential().await?;
            AwsAuthorizer::new(&credential, "s3", &self.region).try_authorize(&mut request, None)?;
        }
        let response = self.http.execute(request).await.map_err(|error| Fault::of_transport(&error))?;
        let status = response.status();
        let body = response.into_body().bytes().await.map_err(|error| Fault::of_transport(&error))?;
        let body = String::from_utf8_lossy(&body).into_owned();
        // The completion of an upload can fail after its 200.
        if status.is_success() && !body.contains("<Error>") { Ok(body) } else { Err(Fault::of(status.as_u16(), &body)) }
    }
}
