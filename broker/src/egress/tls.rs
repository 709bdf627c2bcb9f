//! The host's trust, a sandbox's own certificate authority, and the name in a client's hello.

use std::io;
use std::sync::{Arc, LazyLock};

use leasefs_proto::cryptography;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const HANDSHAKE_RECORD: u8 = 22;

/// From the system, or from `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static HOST_AUTHORITIES: LazyLock<Vec<CertificateDer>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

static HOST_BUNDLE: LazyLock<String> = LazyLock::new(|| {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    HOST_AUTHORITIES.iter().map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.as_ref()), config)).collect()
});

static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(HOST_AUTHORITIES.iter().cloned());
    let builder = ClientConfig::builder_with_provider(cryptography().into()).with_safe_default_protocol_versions();
    Arc::new(builder.expect("ring has those versions").with_root_certificates(roots).with_no_client_auth()).into()
});

pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    host: &str,
    stream: S,
) -> io::Result<tokio_rustls::client::TlsStream<S>> {
    CONNECTOR.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream).await
}

/// Its key never leaves the broker's memory, and only one sandbox trusts it.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(task: &str) -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("leasefs task {task:.50}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        CertifiedIssuer::self_signed(params, KeyPair::generate()?).map(Self)
    }

    /// All that the sandbox should trust.
    pub fn bundle(&self) -> String {
        self.0.pem() + &HOST_BUNDLE
    }

    pub fn stand_in_for(&self, host: &str) -> io::Result<TlsAcceptor> {
        let make = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let (mut params, key) = (CertificateParams::new([host.into()])?, KeyPair::generate()?);
            params.use_authority_key_identifier_extension = true;
            params.distinguished_name.push(DnType::CommonName, "leasefs proxy");
            let chain = vec![params.signed_by(&key, &self.0)?.into()];
            let mut config = ServerConfig::builder_with_provider(cryptography().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
            config.alpn_protocols = vec![b"http/1.1".into()];
            Ok(Arc::new(config).into())
        };
        make().map_err(io::Error::other)
    }
}

/// Reads on until `bytes` holds a whole hello. Returns the name in it.
pub async fn read_hello(client: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> io::Result<Option<String>> {
    let (mut acceptor, mut parsed) = (Acceptor::default(), 0);
    loop {
        if parsed == bytes.len() && client.read_buf(bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        parsed += acceptor.read_tls(&mut &bytes[parsed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            return Ok(accepted.client_hello().server_name().map(str::to_owned));
        }
    }
}
