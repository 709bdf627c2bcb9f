//! HTTP for a bucket. It gives up on a server that neither takes the request nor answers.

use std::io;
use std::time::Duration;

use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use tokio::sync::Notify;

use super::credentials::variable;

/// With how long the server may be silent.
#[derive(Debug)]
pub struct Connector(pub Duration);

#[derive(Debug)]
struct Watched(reqwest::Client, Duration);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // It fails only if one is installed already.
        leasefs_proto::cryptography().install_default().ok();
        let build = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let builder = reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .http1_only()
                .user_agent("leasefs");
            // Plain HTTP is for this machine, which no proxy should be asked about.
            if options.get_config_value(&ClientConfigKey::AllowHttp).as_deref() == Some("true") {
                return Ok(builder.no_proxy().tls_certs_only([]).build()?);
            }
            let bundle = variable("AWS_CA_BUNDLE").map(std::fs::read).transpose()?.unwrap_or_default();
            Ok(builder.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&bundle)?).build()?)
        };
        let client = build().map_err(|source| object_store::Error::Generic { store: "S3", source })?;
        Ok(HttpClient::new(Watched(client, self.0)))
    }
}

#[async_trait::async_trait]
impl HttpService for Watched {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let failed = |error: reqwest::Error| HttpError::new(HttpErrorKind::Request, error);
        let taken = std::sync::Arc::new(Notify::new());
        let taking = taken.clone();
        let request = request.map(|body| reqwest::Body::wrap(body.inspect_frame(move |_| taking.notify_one())));
        let silence = async { while tokio::time::timeout(self.1, taken.notified()).await.is_ok() {} };
        let response = tokio::select! {
            response = self.0.execute(request.try_into().map_err(failed)?) => response.map_err(failed)?,
            () = silence => return Err(HttpError::new(HttpErrorKind::Timeout, io::Error::other("the server did not answer in time"))),
        };
        Ok(http::Response::<reqwest::Body>::from(response).map(|body| HttpResponseBody::new(body.map_err(failed))))
    }
}
