//! `asofdb sql`.

use std::io::IsTerminal;
use std::path::PathBuf;

use asofdb_sql::parse::script::split_script;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::task::block_in_place;

use super::Result;
use super::client::{Client, Target, finish};
use super::export::Export;
use super::output::{Format, print};
use super::serve::stop_signal;
use crate::spreadsheet::csv::Csv;

const HISTORY_FILE: &str = ".asofdb_history";

#[derive(Args)]
pub(crate) struct Sql {
    /// Run this script, and stop at its first error
    #[arg(
        short,
        long,
        env = "ASOFDB_COMMAND",
        value_name = "SQL",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    command: Option<String>,
    /// Run the script in this file, or - for standard input
    #[arg(short, long, env = "ASOFDB_FILE")]
    file: Option<PathBuf>,
    /// Write the last statement's rows to this .parquet, .csv, .jsonl, .avro or .xlsx file
    #[arg(short, long, env = "ASOFDB_OUTPUT", value_name = "FILE")]
    output: Option<PathBuf>,
    /// How to print rows
    #[arg(long, env = "ASOFDB_FORMAT", value_enum, default_value = "table")]
    format: Format,
    /// In CSV, put a ' before text that a spreadsheet would take for a formula. With =false, text is raw
    #[arg(long, env = "ASOFDB_ESCAPE_FORMULAS", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    escape_formulas: bool,
    #[command(flatten)]
    target: Target,
}

impl Sql {
    pub(super) async fn run(self) -> Result<()> {
        let script = match (self.command, self.file) {
            (Some(script), _) => Some(script),
            (None, Some(path)) if path.as_os_str() != "-" => Some(
                std::fs::read_to_string(&path).map_err(|cause| format!("Cannot read {}: {cause}", path.display()))?,
            ),
            (None, None) if std::io::stdin().is_terminal() => None,
            (None, _) => Some(std::io::read_to_string(std::io::stdin())?),
        };
        let style = (self.format, Csv { escapes_formulas: self.escape_formulas });
        let script = script.as_deref().map(|script| script.trim_start_matches('\u{feff}'));
        if self.output.is_some() && script.is_none_or(|script| statements(script).is_empty()) {
            return Err("--output needs a query. Give it with -c or -f.".into());
        }
        // A signal must not leave the unfinished file behind.
        let stop = self.output.as_ref().map(|_| stop_signal()).transpose()?;
        let export = self.output.as_deref().map(Export::new).transpose()?;
        let (mut client, server) = self.target.connect().await?;
        let outcome = match (script, stop) {
            (Some(script), Some(stop)) => tokio::select! {
                outcome = run_script(&mut client, script, style, export) => outcome,
                () = stop => Err("It was stopped, and no file was written.".into()),
            },
            (Some(script), None) => run_script(&mut client, script, style, export).await,
            (None, _) => interact(&mut client, style).await,
        };
        finish(outcome, client, server).await
    }
}

fn statements(script: &str) -> Vec<&str> {
    let (whole, rest) = split_script(script);
    whole.into_iter().chain(rest).collect()
}

async fn run_script(client: &mut Client, script: &str, style: (Format, Csv), mut export: Option<Export>) -> Result<()> {
    let statements = statements(script);
    for (number, sql) in (1..).zip(&statements) {
        let outcome = async {
            let answer = client.run(sql).await?;
            match export.take_if(|_| number == statements.len()) {
                Some(export) => export.write(answer, style.1).await,
                None => print(answer, style.0, style.1).await,
            }
        };
        let outcome = outcome.await;
        outcome.map_err(
            |error| if statements.len() > 1 { format!("Statement {number}: {error}").into() } else { error },
        )?;
    }
    Ok(())
}

async fn interact(client: &mut Client, style: (Format, Csv)) -> Result<()> {
    let mut editor = DefaultEditor::new()?;
    let history = std::env::home_dir().map(|home| home.join(HISTORY_FILE));
    // The shell works without its history.
    let _ = history.as_ref().map(|path| editor.load_history(path));
    println!(
        "asofdb {}. End a statement with a semicolon. Ctrl-C cancels, and \\q or Ctrl-D leaves.",
        env!("CARGO_PKG_VERSION")
    );
    let mut typed = String::new();
    loop {
        match block_in_place(|| editor.readline(if typed.is_empty() { "asofdb> " } else { "     -> " })) {
            Ok(line) if typed.is_empty() && ["\\q", "quit", "exit"].contains(&line.trim().trim_end_matches(';')) => {
                return Ok(());
            }
            Ok(line) => typed += &line,
            Err(ReadlineError::Interrupted) => typed.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        if split_script(&typed).1.is_some() {
            typed.push('\n');
            continue;
        }
        let script = std::mem::take(&mut typed);
        // The history must not keep the name that an erasure is meant to remove, nor a source's password.
        if !["erase", "password", "postgres"].iter().any(|word| script.to_lowercase().contains(word)) {
            editor.add_history_entry(&script)?;
            let _ = history.as_ref().map(|path| editor.append_history(path));
        }
        tokio::select! {
            outcome = run_script(client, &script, style, None) => outcome.unwrap_or_else(|error| eprintln!("error: {error}")),
            _ = tokio::signal::ctrl_c() => eprintln!("Cancelled. A write may have been committed: see system.commits."),
        }
    }
}
