//! Reaches a destination, directly or through the host's own proxy.

use std::io;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request};
use http_body_util::Empty;
use hyper::body::Body;
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::Upgraded;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use leasefs_schema::network::Destination;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_util::either::Either;

use super::permit::Permit;

const CONNECTING_TIME: Duration = Duration::from_secs(30);
/// How long each address gets before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);

static HOST_PROXY: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

pub enum Failure {
    Refused(String),
    Unreachable(io::Error),
}

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        Self::Refused(reason)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        io::Error::other(error).into()
    }
}

/// A connection of its own, or a tunnel through the host's proxy.
pub type Stream = Either<TcpStream, TokioIo<Upgraded>>;

pub struct Upstream {
    pub stream: Stream,
    /// Set if it leads to the host's proxy, which takes plain requests with these credentials.
    pub proxy: Option<Option<HeaderValue>>,
}

/// The name is resolved once, so the address that was checked is the one that is used.
pub async fn connect(permit: &Permit, to: &Destination, is_plain_http: bool) -> Result<Upstream, Failure> {
    let connecting = async {
        let url =
            format!("{}://{to}", if is_plain_http { "http" } else { "https" }).parse().map_err(io::Error::other)?;
        let mut proxy = HOST_PROXY.intercept(&url);
        let mut addresses: Vec<_> = match tokio::net::lookup_host((to.host(), to.port)).await {
            Ok(addresses) => addresses.collect(),
            // Behind a proxy there is often no DNS for the outside.
            Err(_) if proxy.is_some() => Vec::new(),
            Err(error) => return Err(error.into()),
        };
        let closed = addresses.extract_if(.., |address| !permit.may_use(to, address.ip())).collect::<Vec<_>>();
        proxy.take_if(|_| !addresses.is_empty() && addresses.iter().all(|address| address.ip().is_loopback()));
        // A proxy would choose among the addresses itself.
        if let Some(address) = closed.first().filter(|_| addresses.is_empty() || proxy.is_some()) {
            return Err(format!("{} is not a public address, and no rule names it literally", address.ip()).into());
        }
        let Some(proxy) = proxy else {
            return Ok(Upstream { stream: Either::Left(first_to_answer(addresses).await?), proxy: None });
        };
        let (Some("http"), Some(host)) = (proxy.uri().scheme_str(), proxy.uri().host()) else {
            return Err(io::Error::other("the host's proxy is not an http:// one").into());
        };
        let stream = dial((host.trim_matches(['[', ']']), proxy.uri().port_u16().unwrap_or(80))).await?;
        if is_plain_http {
            return Ok(Upstream { stream: Either::Left(stream), proxy: Some(proxy.basic_auth().cloned()) });
        }
        Ok(Upstream { stream: tunnel(stream, to, proxy.basic_auth()).await?, proxy: None })
    };
    tokio::time::timeout(CONNECTING_TIME, connecting).await.map_err(io::Error::from)?
}

async fn dial(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::ErrorKind::HostUnreachable.into());
    }
    let tries = (0..).zip(addresses).map(|(index, address)| {
        async move {
            if index > 0 {
                tokio::time::sleep(HEAD_START * index).await;
            }
            dial(address).await
        }
        .boxed()
    });
    futures_util::future::select_ok(tries).await.map(|(stream, _)| stream)
}

async fn tunnel(proxy: TcpStream, to: &Destination, credentials: Option<&HeaderValue>) -> Result<Stream, Failure> {
    let request = Request::connect(to.to_string()).header(HOST, to.to_string());
    let mut request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    request.headers_mut().extend(credentials.map(|value| (PROXY_AUTHORIZATION, value.clone())));
    let response = speak_http(proxy).await?.send_request(request).await?;
    if !response.status().is_success() {
        return Err(io::Error::other(format!("the host's proxy answered {}", response.status())).into());
    }
    Ok(Either::Right(TokioIo::new(hyper::upgrade::on(response).await?)))
}

pub async fn speak_http<B>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> hyper::Result<SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    let (sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
