//! The subcommands and their flags.

mod backup;
mod bundle;
mod client;
mod definitions;
mod demo;
mod export;
mod history;
mod import;
mod load;
mod mcp;
mod output;
mod replay;
mod reset_token;
mod restore;
mod serve;
mod shell;
mod sign_on;
mod verify;
mod worker;

use std::io::Write;
use std::path::PathBuf;

use asofdb_catalog::log::placement::Placement;
use asofdb_catalog::model::limits::{Limits, parse_bytes};
use clap::builder::BoolishValueParser;
use clap::{Args, CommandFactory, Parser};
use clap_complete::Shell;

use crate::net::tls::Tls;
use crate::process::{Failure, logging};
use crate::server::{PostgresPort, ServerOptions};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Keeps every event, and answers how things stood at any moment.
#[derive(Parser)]
#[command(name = "asofdb", version)]
pub(crate) enum Command {
    /// Run the server
    Serve(serve::Serve),
    /// Run SQL: a shell, or one script
    Sql(shell::Sql),
    /// Load Parquet, CSV, JSON Lines, Avro or a workbook into a register, as one commit
    Load(load::Load),
    /// Start a new database from past events, each at the time when it happened
    Import(import::Import),
    /// Print the definitions, as SQL that `apply` takes
    Dump(definitions::Dump),
    /// Make the definitions like those in SQL files, as one commit
    Apply(definitions::Apply),
    /// Serve MCP over standard input and output, as a client of the server
    Mcp(mcp::Mcp),
    /// Try an agent on the past, and compare its proposals with what people decided
    Replay(replay::Replay),
    /// Write every event and every version of state as Parquet, with the decision trail and its evidence
    Export(history::ExportHistory),
    /// Write one decision into a file for an outsider, with its evidence and proof
    ExportDecision(bundle::ExportDecision),
    /// Check the hash chain, every file, and state against its registers. Or check an exported decision
    Verify(verify::Verify),
    /// Copy the database through its running server into a folder, or bring such a copy up to date
    Backup(backup::Backup),
    /// Start a new database from a backup, also in PostgreSQL and S3
    Restore(restore::Restore),
    /// Take a share of a server's large queries
    Worker(worker::Worker),
    /// Play the credit and stock stories through a real server
    Demo(demo::Demo),
    /// Give the admin a new token, with the server stopped
    ResetToken(reset_token::ResetToken),
    /// Print the script that completes asofdb's commands in a shell
    Completions { shell: Shell },
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        logging::start(if matches!(self, Self::Serve(_) | Self::Worker(_)) { "info" } else { "warn" });
        match self {
            Self::Serve(serve) => serve.run().await,
            Self::Sql(sql) => sql.run().await,
            Self::Load(load) => load.run().await,
            Self::Dump(dump) => dump.run().await,
            Self::Apply(apply) => apply.run().await,
            Self::Mcp(mcp) => mcp.run().await,
            Self::Replay(replay) => replay.run().await,
            Self::Import(import) => import.run().await,
            Self::Export(export) => export.run().await,
            Self::ExportDecision(export) => export.run().await,
            Self::Verify(verify) => verify.run().await,
            Self::Backup(backup) => backup.run().await,
            Self::Restore(restore) => restore.run().await,
            Self::Worker(worker) => worker.run().await,
            Self::Demo(demo) => demo.run().await,
            Self::ResetToken(reset) => reset.run().await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "asofdb", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
        }
    }
}

#[derive(Args, Clone)]
struct DataFolder {
    /// The data folder
    #[arg(long, env = "ASOFDB_DATA", value_name = "DIR", default_value = "./asofdb-data")]
    data: PathBuf,
    /// Keep the catalog in PostgreSQL, as postgres://USER:PASSWORD@HOST:PORT/DATABASE, and not in the data folder
    #[arg(long, env = "ASOFDB_CATALOG", value_name = "URL", hide_env_values = true)]
    catalog: Option<String>,
    /// Keep the files in s3://BUCKET/FOLDER, az://CONTAINER/FOLDER, gs://BUCKET/FOLDER or another folder, and not in the data folder
    #[arg(long, env = "ASOFDB_WAREHOUSE", value_name = "PLACE")]
    warehouse: Option<String>,
    #[command(flatten)]
    limits: LimitFlags,
}

impl DataFolder {
    /// Parses the catalog's URL. This is not left to clap, whose error would repeat the password.
    fn placement(&self) -> Result<Placement> {
        let given = |flag: &Option<String>| flag.clone().filter(|text| !text.is_empty());
        Ok(Placement {
            catalog: given(&self.catalog).map(|url| url.parse()).transpose()?,
            warehouse: given(&self.warehouse),
        })
    }

    fn private_server(&self) -> Result<ServerOptions> {
        Ok(ServerOptions::private(self.data.clone(), self.placement()?, self.limits.build()?))
    }

    fn has_database(&self) -> bool {
        self.catalog.is_some() || asofdb_catalog::disk::is_database(&self.data)
    }
}

#[derive(Args, Clone)]
struct LimitFlags {
    /// Memory for queries, caches and buffers together, such as 512MiB
    #[arg(long = "memory", env = "ASOFDB_MEMORY", value_name = "SIZE", default_value = "4GiB", value_parser = memory_bytes)]
    memory_bytes: usize,
    /// Change a limit, such as run-time=5min or agent-queries=8. system.limits lists them
    #[arg(long = "limit", env = "ASOFDB_LIMIT", value_name = "NAME=VALUE", value_delimiter = ',')]
    assignments: Vec<String>,
}

impl LimitFlags {
    fn build(&self) -> Result<Limits> {
        crate::process::allocator::fit_to(self.memory_bytes);
        let mut limits = Limits::for_memory(self.memory_bytes);
        self.assignments.iter().filter(|text| !text.is_empty()).try_for_each(|text| limits.set(text))?;
        Ok(limits)
    }
}

#[derive(Args)]
struct Ports {
    /// Where to serve Flight SQL
    #[arg(long, env = "ASOFDB_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:32010")]
    listen: String,
    /// Where to serve HTTP
    #[arg(long, env = "ASOFDB_HTTP", value_name = "HOST:PORT", default_value = "127.0.0.1:32011")]
    http: String,
    /// Where to serve PostgreSQL's protocol, or `off` [default: 127.0.0.1:32013, if that is free]
    #[arg(long, env = "ASOFDB_PG", value_name = "HOST:PORT")]
    pg: Option<String>,
    #[command(flatten)]
    encryption: Encryption,
}

#[derive(Args)]
struct Encryption {
    /// Serve over TLS with this PEM certificate, followed by any intermediate ones
    #[arg(long, env = "ASOFDB_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, env = "ASOFDB_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long, env = "ASOFDB_ALLOW_UNENCRYPTED", value_parser = BoolishValueParser::new())]
    allow_unencrypted: bool,
}

impl Encryption {
    fn load(&self) -> Result<Option<Tls>> {
        Ok(self
            .tls_cert
            .as_ref()
            .zip(self.tls_key.as_ref())
            .map(|(certificate, key)| Tls::load(certificate, key))
            .transpose()?)
    }
}

impl Ports {
    fn open_up(self, private: ServerOptions) -> Result<ServerOptions> {
        let (tls, allows_unencrypted) = (self.encryption.load()?, self.encryption.allow_unencrypted);
        let postgres = match self.pg.filter(|address| !address.is_empty()) {
            Some(address) => (address != "off").then_some(PostgresPort { address, is_default: false }),
            None => Some(PostgresPort { address: "127.0.0.1:32013".to_owned(), is_default: true }),
        };
        Ok(ServerOptions { listen: self.listen, http: Some(self.http), postgres, tls, allows_unencrypted, ..private })
    }
}

fn memory_bytes(text: &str) -> Result<usize, String> {
    match parse_bytes(text).ok_or("write a size such as 512MiB or 4GiB")? {
        bytes if bytes < Limits::MEMORY_BYTES_MIN => Err(format!("the least is {}MiB", Limits::MEMORY_BYTES_MIN >> 20)),
        bytes => Ok(bytes),
    }
}
