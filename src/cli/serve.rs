//! `asofdb serve`.

use asofdb_catalog::store::open::Usage;
use clap::Args;
use clap::builder::BoolishValueParser;
use tokio::signal::unix::{SignalKind, signal};

use super::sign_on::ProviderFlags;
use super::worker::PeerFlags;
use super::{DataFolder, Ports, Result};
use crate::net::oidc::Oidc;
use crate::server::{Server, ServerOptions};

#[derive(Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    folder: DataFolder,
    #[command(flatten)]
    ports: Ports,
    /// Wait until the catalog has no writer, and then become it
    #[arg(long, env = "ASOFDB_STANDBY", value_parser = BoolishValueParser::new())]
    standby: bool,
    /// Be a replica, which answers queries from the catalog that another server writes
    #[arg(long, env = "ASOFDB_READ_ONLY", value_parser = BoolishValueParser::new())]
    read_only: bool,
    /// The address that replicas name as the writer's, if it is not that of --listen
    #[arg(long, env = "ASOFDB_ADVERTISE", value_name = "URL")]
    advertise: Option<String>,
    /// Spread large queries over these workers, each as grpc://HOST:PORT or grpc+tls://HOST:PORT
    #[arg(long, env = "ASOFDB_WORKERS", value_name = "URL", value_delimiter = ',')]
    workers: Vec<String>,
    #[command(flatten)]
    peers: PeerFlags,
    #[command(flatten)]
    provider: ProviderFlags,
    /// The claim whose groups give the roles of the same names
    #[arg(long, env = "ASOFDB_OIDC_ROLES_CLAIM", value_name = "NAME", default_value = "groups")]
    oidc_roles_claim: String,
    /// Take access tokens that are meant for this audience, besides the client id
    #[arg(long, env = "ASOFDB_OIDC_AUDIENCE", value_name = "NAME", requires = "oidc_issuer")]
    oidc_audience: Option<String>,
    /// The address of /sign-in/callback as browsers reach it, if a proxy changes that
    #[arg(long, env = "ASOFDB_OIDC_REDIRECT_URL", value_name = "URL", requires = "oidc_issuer")]
    oidc_redirect_url: Option<String>,
}

impl Serve {
    fn options(self) -> Result<ServerOptions> {
        let usage = match (self.standby, self.read_only) {
            (true, true) => return Err("A server is a standby or a replica, not both.".into()),
            (true, false) => Usage::Standby,
            (false, true) => Usage::Replica,
            (false, false) => Usage::Serve,
        };
        let workers = self.peers.workers(self.workers, self.ports.encryption.allow_unencrypted)?;
        let (audience, roles_claim, redirect_url) = (self.oidc_audience, self.oidc_roles_claim, self.oidc_redirect_url);
        let oidc =
            self.provider.provider()?.map(|provider| Oidc { provider, audience, roles_claim, redirect_url }.into());
        self.ports.open_up(ServerOptions {
            usage,
            oidc,
            workers,
            advertised: self.advertise,
            ..self.folder.private_server()?
        })
    }

    pub(super) async fn run(self) -> Result<()> {
        let (mut stop, is_standby, options) = (Box::pin(stop_signal()?), self.standby, self.options()?);
        let server = tokio::select! {
            server = Server::start(options) => server?,
            () = &mut stop, if is_standby => return Ok(()),
        };
        let store = server.engine.store();
        server.addresses.postgres.iter().for_each(|address| tracing::info!("PostgreSQL's protocol is at {address}"));
        tracing::info!(
            "serving {} at commit {} on {} and {}",
            store.folder().display(),
            store.head().commit,
            server.addresses.url,
            server.addresses.http.as_deref().unwrap_or_default()
        );
        let replaced = tokio::select! {
            () = stop => None,
            error = store.sharing().until_replaced() => Some(error),
        };
        if let Some(error) = replaced {
            server.abandon();
            return Err(error.into());
        }
        tracing::info!("stopping");
        Ok(server.stop().await?)
    }
}

/// Catches SIGTERM and SIGINT from now on, and ends when one has come.
pub(super) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
