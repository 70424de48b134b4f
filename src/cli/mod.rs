//! The subcommands and their flags.

mod client;
mod demo;
mod load;
mod output;
mod serve;
mod shell;

use std::io::IsTerminal;
use std::path::PathBuf;

use asofdb_catalog::Limits;
use clap::{Args, Parser};
use tracing_subscriber::EnvFilter;

/// The command line only ever prints an error.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Keeps every event, and answers how things stood at any moment.
#[derive(Parser)]
#[command(name = "asofdb", version)]
pub(crate) enum Command {
    /// Run the server
    Serve(serve::Serve),
    /// Run SQL: a shell, or one script
    Sql(shell::Sql),
    /// Load Parquet or CSV files into a register, as one commit
    Load(load::Load),
    /// Play the credit and stock stories through a real server
    Demo(demo::Demo),
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        let level = if matches!(self, Self::Serve(_)) { "warn,asofdb=info" } else { "warn" };
        // sqlx would log a slow statement, which a busy disk makes of any commit.
        let filter = EnvFilter::try_from_env("ASOFDB_LOG").unwrap_or_else(|_| format!("{level},sqlx=error").into());
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .init();
        match self {
            Self::Serve(serve) => serve.run().await,
            Self::Sql(sql) => sql.run().await,
            Self::Load(load) => load.run().await,
            Self::Demo(demo) => demo.run().await,
        }
    }
}

#[derive(Args)]
struct DataFolder {
    /// The data folder
    #[arg(long, env = "ASOFDB_DATA", value_name = "DIR", default_value = "./asofdb-data")]
    data: PathBuf,
    #[command(flatten)]
    memory: Memory,
}

#[derive(Args)]
struct Memory {
    /// Memory for queries, caches and buffers together, such as 512MiB
    #[arg(long = "memory", env = "ASOFDB_MEMORY", value_name = "SIZE", default_value = "4GiB", value_parser = memory_bytes)]
    bytes: usize,
}

#[derive(Args)]
struct Ports {
    /// Where to serve Flight SQL
    #[arg(long, env = "ASOFDB_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:32010")]
    listen: String,
    /// Where to serve HTTP
    #[arg(long, env = "ASOFDB_HTTP", value_name = "HOST:PORT", default_value = "127.0.0.1:32011")]
    http: String,
}

fn memory_bytes(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let scale = match unit.to_lowercase().as_str() {
        "" | "b" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "k" | "kib" => 1024_f64,
        "m" | "mib" => 1024_f64.powi(2),
        "g" | "gib" => 1024_f64.powi(3),
        "t" | "tib" => 1024_f64.powi(4),
        _ => return Err("write a size such as 512MiB or 4GiB".to_owned()),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| "write a size such as 512MiB or 4GiB")? * scale;
    if bytes < Limits::MEMORY_BYTES_MIN as f64 {
        return Err(format!("the least is {}MiB", Limits::MEMORY_BYTES_MIN >> 20));
    }
    Ok(bytes as usize)
}
