//! The sockets on which the API and the metrics are served.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use leasefs_proto::socket;
use leasefs_proto::v1::broker_server::BrokerServer;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::{Router, TcpIncoming};
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use crate::api::{Api, Role};
use crate::broker::Broker;
use crate::config::Tcp;
use crate::error::{Doing, Result};
use crate::metrics::METRICS;

const MAX_REQUEST_BYTES: usize = 8 << 20;
const HANDSHAKE_TIME: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Listeners {
    broker: Arc<Broker>,
    /// A caller has asked the broker to stop.
    pub stop: Arc<Notify>,
    goodbye: Arc<Notify>,
    servers: JoinSet<Result<(), tonic::transport::Error>>,
}

pub fn bind(path: &Path, mode: u32) -> Result<UnixListener> {
    let bind = || -> io::Result<_> {
        let listener = socket::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener)
    };
    bind().doing(|| format!("listen on {}", path.display()))
}

async fn bind_tcp(address: SocketAddr, what: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).await.doing(|| format!("listen on {address} for {what}"))?;
    tracing::info!("{what} on {}", listener.local_addr().unwrap_or(address));
    Ok(listener)
}

impl Listeners {
    pub async fn start(broker: &Arc<Broker>) -> Result<Self> {
        let mut this =
            Self { broker: broker.clone(), stop: Arc::default(), goodbye: Arc::default(), servers: JoinSet::new() };
        if let Some(address) = broker.config.metrics {
            let broker = broker.clone();
            let page = async move || {
                ([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], metrics(&broker))
            };
            let pages = axum::Router::new().route("/metrics", axum::routing::get(page));
            tokio::spawn(axum::serve(bind_tcp(address, "metrics").await?, pages).into_future());
        }
        if let Some(tcp) = &broker.config.tcp {
            let server = Server::builder().tls_config(this.mutual_tls(tcp)?);
            let server = server.map_err(with_causes).doing(|| "use the certificates and the key in [tcp]".into())?;
            let clients = TcpIncoming::from(bind_tcp(tcp.listen, "gRPC").await?).with_nodelay(Some(true));
            let router = this.router(server, Role::Orchestrator).await?;
            this.servers.spawn(router.serve_with_incoming_shutdown(clients, this.goodbye.clone().notified_owned()));
        }
        // The control socket comes last, since commands take it as the sign that the broker is up.
        let state = &broker.state;
        for (role, socket) in
            [(Role::Orchestrator, state.orchestrator_socket()), (Role::Person, state.control_socket())]
        {
            let router = this.router(Server::builder(), role).await?;
            let clients = UnixListenerStream::new(bind(&socket, 0o600)?)
                .filter(|client| client.as_ref().map_or(true, is_own_user));
            this.servers.spawn(router.serve_with_incoming_shutdown(clients, this.goodbye.clone().notified_owned()));
        }
        Ok(this)
    }

    /// Returns once the answers that are under way have reached their callers.
    pub async fn close(self) {
        self.goodbye.notify_waiters();
        self.servers.join_all().await;
    }

    fn mutual_tls(&self, tcp: &Tcp) -> Result<ServerTlsConfig> {
        let read = |file: &Path| {
            let path = self.broker.state.path().join(file);
            fs::read(&path).doing(|| format!("read {}, which [tcp] names", path.display()))
        };
        let identity = Identity::from_pem(read(&tcp.certificate)?, read(&tcp.key)?);
        let clients = Certificate::from_pem(read(&tcp.client_ca)?);
        Ok(ServerTlsConfig::new().identity(identity).client_ca_root(clients).timeout(HANDSHAKE_TIME))
    }

    async fn router(&self, mut server: Server, role: Role) -> Result<Router> {
        let api = BrokerServer::new(Api { role, broker: self.broker.clone(), stop: self.stop.clone() });
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(leasefs_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<BrokerServer<Api>>().await;
        let describing = || "describe the API".to_owned();
        Ok(server
            .add_service(api.max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(health_service)
            .add_service(reflection().build_v1().doing(describing)?)
            .add_service(reflection().build_v1alpha().doing(describing)?))
    }
}

/// A transport error's own text says nothing.
fn with_causes(error: tonic::transport::Error) -> io::Error {
    io::Error::other(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
}

fn is_own_user(client: &UnixStream) -> bool {
    client.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw() || peer.uid() == 0)
}

fn metrics(broker: &Broker) -> String {
    let mounted: Vec<_> = broker.loaded_tasks().into_iter().filter(|task| task.is_mounted()).collect();
    let paused = mounted.iter().filter(|task| task.lease.check().is_err()).count();
    let bytes = mounted.iter().filter(|task| task.parent.is_none()).map(|task| task.meter().used().bytes);
    METRICS.text(&[
        ("mounted_tasks", "Tasks that a sandbox has mounted", mounted.len() as u64),
        ("paused_tasks", "Those of them that have lapsed, or are frozen or cut off", paused as u64),
        ("mounted_bytes", "The quota that they use", bytes.sum()),
        (
            "waiting_asks",
            "Opens that wait for a person",
            mounted.iter().map(|task| task.asks.list().len() as u64).sum(),
        ),
        (
            "held_commits",
            "Commits that wait for a person",
            broker.gate.database.held().map_or(0, |held| held.len() as u64),
        ),
    ])
}
