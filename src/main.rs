//! The `asofdb` command.
//!
//! | Module | Job |
//! |---|---|
//! | `cli` | The subcommands, and the client that they share |
//! | `files` | Reads what `load` and `import` are given |
//! | `server` | Starts and stops a server on a data folder |
//! | `flight` | Flight SQL |
//! | `http` | The HTTP routes |
//! | `mcp`, `pages` | The tools for agents, and the pages for people |
//! | `grid` | Runs a statement for either, and gives its rows as text |
//! | `listen`, `tls`, `credentials`, `handles` | Connections and tokens, on either port |
//! | `threads`, `allocator`, `logging` | The process |
//!
//! SQL is in the crate `asofdb-sql`, and storage in `asofdb-catalog`.

// Opening a database nests its futures deeper than the default allows.
#![recursion_limit = "256"]

mod cli;
mod flight;
mod grid;
mod http;
mod load;
mod mcp;
mod net;
mod process;
mod server;
mod tools;
mod web;

use std::process::ExitCode;

use clap::Parser;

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
    let runtime = process::threads::main_runtime()?;
    let outcome = runtime.block_on(runtime.spawn(command.run()));
    // All that matters is durable by now, and a query that outlived the grace period may not end.
    runtime.shutdown_background();
    outcome?
}
