//! `asofdb verify`.

use asofdb_catalog::store::open::Usage;
use clap::Args;
use serde::Deserialize;

use super::Result;
use super::client::{Target, finish};
use super::output::{count, printable};

#[derive(Args)]
pub(crate) struct Verify {
    /// Also check that a commit has the hash that an earlier run printed
    #[arg(long, env = "ASOFDB_EXPECT", value_name = "COMMIT:HASH", value_parser = noted)]
    expect: Option<(u64, blake3::Hash)>,
    /// Check a file from export-decision, and no database
    #[arg(long, value_name = "FILE")]
    bundle: Option<std::path::PathBuf>,
    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
struct Verdict {
    commit: i64,
    hash: String,
    files: i64,
    row_count: i64,
    problems: Vec<String>,
    unchecked: Vec<String>,
}

#[derive(Deserialize)]
struct Erasure {
    commit: i64,
    table_name: String,
    columns: Option<String>,
    row_count: i64,
    reason: String,
}

fn noted(text: &str) -> Result<(u64, blake3::Hash), &'static str> {
    let parsed =
        text.trim().split_once(':').and_then(|(commit, hash)| Some((commit.parse().ok()?, hash.parse().ok()?)));
    parsed.ok_or("write a commit, a colon and 64 hexadecimal digits, as verify prints them")
}

impl Verify {
    pub(super) async fn run(self) -> Result<()> {
        if let Some(path) = &self.bundle {
            return super::bundle::verify(path, self.expect);
        } else if !self.target.has_database() {
            return Err("There is no database to verify. Name its folder with --data, or its server with --url.".into());
        }
        let (mut client, server) = self.target.connect_to(Usage::Inspect).await?;
        let outcome = async {
            let arguments = self.expect.map(|(commit, hash)| format!("{commit}, '{hash}'")).unwrap_or_default();
            let verdict = client.rows(&format!("CALL system.verify({arguments})")).await?.pop();
            let Verdict { commit, hash, files, row_count, problems, unchecked } =
                verdict.ok_or("The server gave no row.")?;
            if !problems.is_empty() {
                let lines: String = problems.iter().map(|problem| format!("\n  {}", printable(problem))).collect();
                return Err(format!("The database is damaged.{lines}").into());
            }
            eprintln!(
                "Verified {}, {} and {}.",
                count(commit, "commit"),
                count(row_count, "row"),
                count(files, "file")
            );
            if !unchecked.is_empty() {
                eprintln!(
                    "These state tables are stalled or await an upgrade, so their rows were not derived again: {}.",
                    printable(&unchecked.join(", "))
                );
            }
            // An erasure changes the past and leaves every hash as it was.
            if let Some((since, _)) = self.expect {
                let sql = format!(
                    "SELECT * FROM system.erasures WHERE commit > {since} AND commit <= {commit} ORDER BY commit"
                );
                let erasures: Vec<Erasure> = client.rows(&sql).await?;
                eprintln!("Since commit {since}: {}.", count(erasures.len() as i64, "erasure"));
                for Erasure { commit, table_name, columns, row_count, reason } in erasures {
                    let what =
                        columns.map(|names| format!("{names} in ")).unwrap_or_default() + &count(row_count, "row");
                    eprintln!("  {}", printable(&format!("Commit {commit} erased {what} of {table_name}: {reason}")));
                }
            }
            println!("{commit}:{hash}");
            Ok(())
        };
        finish(outcome.await, client, server).await
    }
}
