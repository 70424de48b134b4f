//! `asofdb worker`, and the flags that it shares with the server that uses it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::Error;
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::scan::register::share::WorkerFiles;
use asofdb_sql::distributed::peers::{Peers, Workers};
use clap::Args;
use tokio::sync::Semaphore;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Status};

use super::client::{Trust, endpoint};
use super::serve::stop_signal;
use super::{Encryption, LimitFlags, Result};
use crate::flight::connection::{SocketInfo, sockets};
use crate::net::credentials;
use crate::net::listen::{Rules, bind, resolve};

const SECRET_BYTES_MIN: usize = 16;
/// A worker that is frozen or cut off is given up after about twice this.
const PING_EVERY: Duration = Duration::from_secs(3);
const COPY_IDLE_MAX: Duration = Duration::from_secs(300);

#[derive(Args)]
pub(super) struct PeerFlags {
    /// The secret that a server and its workers share, of at least 16 characters
    #[arg(long, env = "ASOFDB_WORKER_SECRET", value_name = "SECRET", hide_env_values = true)]
    worker_secret: Option<String>,
    /// Trust this PEM certificate for workers, in place of those that the system trusts
    #[arg(long, env = "ASOFDB_WORKER_CA", value_name = "FILE")]
    worker_ca: Option<PathBuf>,
}

impl PeerFlags {
    fn secret(&self) -> Result<&str> {
        let is_fit =
            |secret: &&str| secret.len() >= SECRET_BYTES_MIN && secret.bytes().all(|byte| byte.is_ascii_graphic());
        self.worker_secret.as_deref().filter(is_fit).ok_or_else(|| {
            format!("Workers need a shared secret of at least {SECRET_BYTES_MIN} ASCII characters, with no spaces. Set ASOFDB_WORKER_SECRET.").into()
        })
    }

    fn peers(&self, allows_unencrypted: bool) -> Result<Peers> {
        let authority = self.worker_ca.clone();
        let dial = move |url: &str| -> Result<_> {
            let is_tls = url.starts_with("grpc+tls://") || url.starts_with("https://");
            let endpoint = endpoint(url, &Trust::Authority(authority.clone().filter(|_| is_tls)))?;
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            if !(is_tls
                || allows_unencrypted
                || host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
            {
                return Err(format!("{url} would get the secret and the rows in the clear. Write grpc+tls://, or give --allow-unencrypted.").into());
            }
            Ok(endpoint
                .connect_timeout(PING_EVERY)
                .http2_keep_alive_interval(PING_EVERY)
                .keep_alive_timeout(PING_EVERY)
                .connect_lazy())
        };
        Ok(Peers::new(self.secret()?, move |url| dial(url).map_err(|cause| Error::invalid(cause.to_string())))?)
    }

    pub(super) fn workers(&self, mut urls: Vec<String>, allows_unencrypted: bool) -> Result<Option<Workers>> {
        urls.retain(|url| !url.is_empty());
        if urls.is_empty() { Ok(None) } else { Ok(Some(Workers::new(self.peers(allows_unencrypted)?, &urls)?)) }
    }
}

#[derive(Args)]
pub(crate) struct Worker {
    /// The server's files: its s3://, az:// or gs:// URL, or a folder that this machine can read
    #[arg(long, env = "ASOFDB_WAREHOUSE", value_name = "PLACE")]
    warehouse: String,
    /// Where to take work from the server, and rows from other workers
    #[arg(long, env = "ASOFDB_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:32012")]
    listen: String,
    /// A folder of its own, for copies of files and for spills. Without it, a temporary one
    #[arg(long, env = "ASOFDB_SCRATCH", value_name = "DIR")]
    scratch: Option<PathBuf>,
    #[command(flatten)]
    peers: PeerFlags,
    #[command(flatten)]
    encryption: Encryption,
    #[command(flatten)]
    limits: LimitFlags,
}

impl Worker {
    pub(super) async fn run(self) -> Result<()> {
        let (stop, limits, tls) = (stop_signal()?, self.limits.build()?, self.encryption.load()?);
        let (secret, peers) =
            (TokenHash::of(self.peers.secret()?), self.peers.peers(self.encryption.allow_unencrypted)?);
        let addresses = resolve(&self.listen, "--listen", tls.is_some(), self.encryption.allow_unencrypted).await?;
        let temporary = tempfile::Builder::new().prefix("asofdb-worker-").tempdir()?;
        let files =
            Arc::new(WorkerFiles::open(self.scratch.as_deref().unwrap_or(temporary.path()), self.warehouse, &limits)?);
        let rules = Rules {
            tls: tls.as_ref().map(|tls| tls.acceptor("h2")),
            places: Arc::new(Semaphore::new(limits.server_connections)),
            login_time: limits.login_time,
            needs_login: true,
            idle_max: limits.connection_idle,
        };
        let (port, address) = bind(&addresses, "--listen", rules).await?;
        let authenticate = move |request: Request<()>| {
            let sent =
                credentials::token(request.metadata().get("authorization").map(|header| header.as_encoded_bytes()));
            let socket = request.extensions().get::<SocketInfo>().filter(|_| sent.is_ok_and(|sent| sent == secret));
            socket.ok_or_else(|| Status::unauthenticated("the secret is not this worker's"))?.note_login();
            Ok(request)
        };
        let calls = InterceptedService::new(
            asofdb_sql::distributed::worker::worker(files.clone(), peers).into_worker_server(),
            authenticate,
        );
        let served = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(PING_EVERY * 3))
            .serve_with_incoming(calls, sockets(port));
        tracing::info!("working on {}://{address}", if tls.is_some() { "grpc+tls" } else { "grpc" });
        let tidy = async {
            loop {
                tokio::time::sleep(COPY_IDLE_MAX / 10).await;
                files.drop_copies_unused_for(COPY_IDLE_MAX);
            }
        };
        tokio::select! {
            outcome = served => outcome?,
            () = stop => {}
            () = tidy => {}
        }
        files.drop_copies_unused_for(Duration::ZERO);
        drop(temporary);
        // At once, so that every connection breaks. A task that was ended first could seem to have sent all its rows.
        std::process::exit(0)
    }
}
