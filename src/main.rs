//! The `asofdb` command.
//!
//! | Module | Job |
//! |---|---|
//! | `cli` | The subcommands, and the client that they share |
//! | `server` | Starts and stops a server on a data folder |
//! | `flight` | Flight SQL |
//! | `http` | The HTTP routes |
//!
//! SQL is in the crate `asofdb-sql`, and storage in `asofdb-catalog`.

mod cli;
mod flight;
mod http;
mod server;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Enough for the deepest statement that the limits allow. Only what is used takes memory.
const STACK_BYTES: usize = 128 << 20;

fn main() -> ExitCode {
    match run(cli::Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {failure}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: cli::Command) -> cli::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build()?;
    let outcome = runtime.block_on(runtime.spawn(command.run()));
    // All that matters is durable by now, and a query that outlived the grace period may not end.
    runtime.shutdown_background();
    outcome?
}
