//! `asofdb dump` and `asofdb apply`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;

use super::Result;
use super::client::{Client, Target, finish};
use super::output::printable;
use crate::grid::quoted_text;

#[derive(Args)]
pub(crate) struct Dump {
    /// Only the definitions. `backup` copies the rows too
    #[arg(long, required = true)]
    schema: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub(crate) struct Apply {
    /// Files of SQL, or folders in which every .sql file counts
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show the differences and what they would do to the rows, and change nothing
    #[arg(long)]
    plan: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
struct Dumped {
    statement: String,
}

#[derive(Deserialize)]
struct Applied {
    commit: Option<i64>,
    diff: String,
    dry_run: Vec<String>,
    kept: Vec<String>,
}

pub(super) async fn schema_text(client: &mut Client) -> Result<String> {
    let ended = |Dumped { statement }| {
        // A query may end in a comment.
        let end = if statement.lines().last().is_some_and(|line| line.contains("--")) { "\n;" } else { ";" };
        format!("{statement}{end}\n\n")
    };
    Ok(client.rows("CALL system.dump_schema()").await?.into_iter().map(ended).collect())
}

impl Dump {
    pub(super) async fn run(self) -> Result<()> {
        if !self.target.has_database() {
            return Err("There is no database to dump. Name its folder with --data, or its server with --url.".into());
        }
        let (mut client, server) = self.target.connect().await?;
        let outcome = async { Ok(write!(std::io::stdout(), "{}", schema_text(&mut client).await?)?) };
        finish(outcome.await, client, server).await
    }
}

/// Adds the text of a file, or of the `.sql` files in a folder.
fn read(path: &Path, texts: &mut Vec<String>) -> Result<()> {
    let unreadable = |cause| format!("Cannot read {}: {cause}", path.display());
    if path.is_dir() {
        let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> = entries.map_err(unreadable)?;
        entries.retain(|own| own.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
        entries.retain(|own| own.is_dir() || own.extension().is_some_and(|end| end.eq_ignore_ascii_case("sql")));
        entries.sort();
        return entries.iter().try_for_each(|own| read(own, texts));
    }
    match encoding_rs::UTF_8.decode(&std::fs::read(path).map_err(unreadable)?) {
        (text, _, false) => texts.push(text.into_owned()),
        _ => return Err(format!("{} is not UTF-8. Save it as that.", path.display()).into()),
    }
    Ok(())
}

impl Apply {
    pub(super) async fn run(self) -> Result<()> {
        let mut texts = Vec::new();
        self.paths.iter().try_for_each(|path| read(path, &mut texts))?;
        if texts.is_empty() {
            return Err("There is no .sql file to apply.".into());
        }
        let call = format!("CALL system.apply({}, plan => {})", quoted_text(&texts.join("\n;\n")), self.plan);
        let (mut client, server) = self.target.connect().await?;
        let outcome = async {
            let Applied { commit, diff, dry_run, kept } =
                client.rows(&call).await?.pop().ok_or("The server gave no row.")?;
            for line in diff.lines().chain(dry_run.iter().map(String::as_str)) {
                writeln!(std::io::stdout(), "{}", printable(line))?;
            }
            if !kept.is_empty() {
                eprintln!("Not in the files, and kept: {}.", printable(&kept.join(", ")));
            }
            match commit {
                Some(commit) => eprintln!("Applied as commit {commit}."),
                None if diff.is_empty() && dry_run.is_empty() => eprintln!("There is nothing to change."),
                None => eprintln!("Nothing was changed. Run it without --plan to apply this."),
            }
            Ok(())
        };
        finish(outcome.await, client, server).await
    }
}
