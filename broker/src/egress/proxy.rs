//! The HTTP proxy: tunnels, and the requests that it reads and passes on.
//!
//! It follows no redirect, and a request goes only to the destination that its connection was allowed
//! for. So a credential reaches no other host.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use leasefs_schema::network::Destination;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::mask::Mask;
use super::pass::{Metered, Pass, splice};
use super::permit::Purpose;
use super::tls;
use super::upstream::{self, Failure, Upstream};

const HOP_HEADERS: [&str; 6] = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];
/// With these, an answer could come compressed.
const UNMASKABLE: [HeaderName; 2] = [header::ACCEPT_ENCODING, header::SEC_WEBSOCKET_EXTENSIONS];

type Answer = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

/// One side of a client's connection on which it sends requests.
struct Conversation {
    pass: Arc<Pass>,
    /// Inside a tunnel: where all requests go, and whether by TLS.
    fixed: Option<(Destination, bool)>,
    idle: Mutex<Option<Link>>,
}

struct Link {
    to: Destination,
    sender: SendRequest<Incoming>,
    proxy: Option<Option<HeaderValue>>,
}

fn text(status: StatusCode, text: String) -> Answer {
    let mut answer = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
    *answer.status_mut() = status;
    answer
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    HOP_HEADERS.iter().for_each(|name| drop(headers.remove(*name)));
}

pub async fn serve(client: Metered) -> hyper::Result<()> {
    converse(client.1.clone(), None, client).await
}

/// Boxed, since a conversation can open a tunnel with another inside.
fn converse(
    pass: Arc<Pass>,
    fixed: Option<(Destination, bool)>,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> BoxFuture<'static, hyper::Result<()>> {
    let conversation = Arc::new(Conversation { pass, fixed, idle: None.into() });
    let answer = move |request: Request<Incoming>| {
        let conversation = conversation.clone();
        async move {
            let label = conversation.label(&request);
            let answer = match *request.method() {
                Method::CONNECT if conversation.fixed.is_none() => conversation.open_tunnel(request).await,
                _ => conversation.forward(request).await,
            };
            Ok::<_, !>(conversation.conclude(label, answer))
        }
    };
    let mut server = hyper::server::conn::http1::Builder::new();
    Box::pin(
        server
            .auto_date_header(false)
            .serve_connection(TokioIo::new(client), hyper::service::service_fn(answer))
            .with_upgrades(),
    )
}

pub fn destination(uri: &hyper::Uri) -> Option<(Destination, bool)> {
    let is_tls = uri.scheme_str() == Some("https");
    Some((Destination::new(uri.host()?, uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))?, is_tls))
}

/// A server on a shared address would serve whichever name the hello asks for.
async fn relay(
    pass: &Pass,
    to: &Destination,
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    mut server: upstream::Stream,
) -> io::Result<()> {
    let (mut first, mut greeting) = (Vec::with_capacity(4096), Vec::with_capacity(4096));
    // In some protocols the server speaks first.
    loop {
        tokio::select! {
            read = client.read_buf(&mut first) => break read.map(drop)?,
            read = server.read_buf(&mut greeting) => match read? {
                0 => return Ok(()),
                _ => client.write_all(&greeting).await.map(|()| greeting.clear())?,
            },
        }
    }
    if to.port == 443 && !first.is_empty() || first.first() == Some(&tls::HANDSHAKE_RECORD) {
        let is_address = to.host().parse::<std::net::IpAddr>().is_ok();
        let is_right = |name: Option<String>| {
            name.map_or(is_address, |name| Destination::new(&name, to.port).as_ref() == Some(to))
        };
        if !tls::read_hello(&mut client, &mut first).await.is_ok_and(is_right) {
            pass.permit.refuse("CONNECT", &to.to_string(), "it sent no TLS hello with the host's name");
            return Ok(());
        }
    }
    server.write_all(&first).await?;
    splice(&mut client, &mut server).await
}

impl Conversation {
    fn destination(&self, request: &Request<Incoming>) -> Option<(Destination, bool)> {
        self.fixed.clone().or_else(|| destination(request.uri()))
    }

    /// The method and the place. A query often holds a secret, and stays off the record.
    fn label(&self, request: &Request<Incoming>) -> (String, String) {
        let to = self.destination(request).map(|(to, _)| to.to_string()).unwrap_or_default();
        (request.method().to_string(), to + request.uri().path())
    }

    fn conclude(&self, (method, place): (String, String), answer: Result<Answer, Failure>) -> Answer {
        match answer {
            Ok(answer) => answer,
            Err(Failure::Unreachable(error)) => {
                text(StatusCode::BAD_GATEWAY, format!("leasefs cannot reach {place}: {error}\n"))
            }
            Err(Failure::Refused(reason)) => {
                self.pass.permit.refuse(&method, &place, &reason);
                let mut answer = text(StatusCode::FORBIDDEN, format!("leasefs refused {method} {place}: {reason}\n"));
                // Of a refused tunnel, most clients show only the status line.
                let phrase = hyper::ext::ReasonPhrase::try_from(format!("Forbidden by leasefs: {reason}"));
                phrase.map(|phrase| answer.extensions_mut().insert(phrase)).ok();
                answer
            }
        }
    }

    async fn open_tunnel(&self, request: Request<Incoming>) -> Result<Answer, Failure> {
        let (to, _) = self.destination(&request).ok_or("it names no host".to_owned())?;
        let (pass, place, upgrade) = (self.pass.clone(), to.to_string(), hyper::upgrade::on(request));
        let client = async { upgrade.await.map(TokioIo::new).map_err(io::Error::other) };
        if to.port == 80 || pass.permit.must_inspect(&to) {
            pass.begin(Purpose::Inspected(to.clone()), &place)?;
            self.pass.spawn(async move {
                if to.port == 80 {
                    return converse(pass, Some((to, false)), client.await?).await.map_err(io::Error::other);
                }
                let acceptor = pass.permit.authority.stand_in_for(to.host())?;
                converse(pass, Some((to, true)), acceptor.accept(client.await?).await?).await.map_err(io::Error::other)
            });
        } else {
            pass.begin(Purpose::Traffic(to.clone(), None, Vec::new()), &place)?;
            pass.permit.record("CONNECT", &place, "")?;
            let server = upstream::connect(&pass.permit, &to, false).await?.stream;
            self.pass.spawn(async move { relay(&pass, &to, client.await?, server).await });
        }
        Ok(text(StatusCode::OK, String::new()))
    }

    async fn link(&self, to: &Destination, is_tls: bool) -> Result<Link, Failure> {
        // Outside a tunnel, one destination could be asked for both with TLS and without.
        let idle = self.idle.lock().take().filter(|link| link.to == *to && (self.fixed.is_some() || !is_tls));
        if let Some(mut link) = idle
            && link.sender.ready().await.is_ok()
        {
            return Ok(link);
        }
        let Upstream { stream, proxy } = upstream::connect(&self.pass.permit, to, !is_tls).await?;
        let sender = match is_tls {
            true => upstream::speak_http(tls::connect(to.host(), stream).await?).await?,
            false => upstream::speak_http(stream).await?,
        };
        Ok(Link { to: to.clone(), sender, proxy })
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Answer, Failure> {
        let (to, is_tls) = self.destination(&request).ok_or("it names no host".to_owned())?;
        let ((method, place), permit) = (self.label(&request), &self.pass.permit);
        if matches!(*request.method(), Method::CONNECT | Method::TRACE) {
            return Err("no rule allows the method".to_owned().into());
        }
        // After an upgrade anything could be sent.
        let protocol = request
            .headers()
            .get(header::UPGRADE)
            .filter(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"))
            .cloned();
        let (names, credentials): (Vec<_>, Vec<_>) = permit.credentials(&to).into_iter().filter(|_| is_tls).unzip();
        let lent = names.iter().map(|name| format!("credential {name}")).collect::<Vec<_>>().join(", ");
        let purpose = Purpose::Traffic(to.clone(), protocol.is_none().then(|| method.clone()), names);
        self.pass.begin(purpose.clone(), &place)?;
        permit.record(&method, &place, &lent)?;
        let mut link = self.link(&to, is_tls).await?;
        // Connecting takes time, and the request's head was read before it.
        permit.check(&purpose)?;

        let (authority, upgrade) = (to.to_string(), protocol.is_some().then(|| hyper::upgrade::on(&mut request)));
        let host = authority.trim_suffix(if is_tls { ":443" } else { ":80" });
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let target = if link.proxy.is_some() { format!("http://{host}{path}") } else { path.into() };
        *request.uri_mut() = Uri::try_from(target).map_err(io::Error::other)?;
        let headers = request.headers_mut();
        drop_hop_headers(headers);
        headers.insert(header::HOST, host.parse().map_err(io::Error::other)?);
        headers.extend(link.proxy.clone().flatten().map(|value| (header::PROXY_AUTHORIZATION, value)));
        if let Some(protocol) = protocol {
            headers.extend([(header::CONNECTION, HeaderValue::from_static("upgrade")), (header::UPGRADE, protocol)]);
        }
        for credential in &credentials {
            headers.insert(&credential.header, credential.value.clone());
            UNMASKABLE.iter().for_each(|name| drop(headers.remove(name)));
        }

        let mut response = link.sender.send_request(request).await?;
        match upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
            Some(client) => self.pass.spawn(join(client, hyper::upgrade::on(&mut response))),
            None => {
                drop_hop_headers(response.headers_mut());
                *self.idle.lock() = (self.fixed.is_some() || !is_tls).then_some(link);
            }
        }
        if credentials.is_empty() {
            return Ok(response.map(BodyExt::boxed_unsync));
        }
        Ok(masked(response, Mask::new(credentials.iter().map(|credential| credential.secret().into()).collect()))?)
    }
}

async fn join(client: OnUpgrade, server: OnUpgrade) -> io::Result<()> {
    let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
    splice(&mut TokioIo::new(client), &mut TokioIo::new(server)).await
}

fn masked(mut response: Response<Incoming>, mask: Mask) -> io::Result<Answer> {
    response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
    for value in response.headers_mut().values_mut() {
        *value = HeaderValue::from_bytes(&mask.whole(value.as_bytes().into())).map_err(io::Error::other)?;
    }
    Ok(response.map(|body| {
        let chunks = futures_util::stream::unfold(Some((body.into_data_stream(), mask)), async |state| {
            let (mut body, mut mask) = state?;
            Some(match body.next().await {
                Some(chunk) => (chunk.map(|chunk| mask.next(&chunk)), Some((body, mask))),
                None => (Ok(mask.rest()), None),
            })
        });
        StreamBody::new(chunks.map(|chunk| chunk.map(|bytes| Frame::data(bytes.into())))).boxed_unsync()
    }))
}
