//! The `asofdb` command, and the ways in to a server. SQL is in the crate `asofdb-sql`, and storage in
//! `asofdb-catalog`.
//!
//! `docs/architecture.md` has the map of its folders.

// Opening a database nests its futures deeper than the default allows.
#![recursion_limit = "256"]

mod cli;
mod copy_text;
mod flight;
mod grid;
mod http;
mod json;
mod load;
mod mcp;
mod net;
mod postgres;
mod process;
mod server;
mod sources;
mod spreadsheet;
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
    // All that matters is durable by now, and a query that outlived the grace period may not end. Shutting down in the background
    // would detach threads as they end, which can crash in glibc.
    std::mem::forget(runtime);
    outcome?
}
