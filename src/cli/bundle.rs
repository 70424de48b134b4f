//! `asofdb export-decision`, and `asofdb verify --bundle`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use arrow::array::AsArray;
use asofdb_sql::decision_trail::bundle::{self, Proven};
use clap::Args;

use super::Result;
use super::client::{Target, finish};
use super::export::folder_of;

#[derive(Args)]
pub(crate) struct ExportDecision {
    /// The proposal that was decided
    proposal_id: u64,
    /// The file to write [default: decision-ID.zip]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

impl ExportDecision {
    pub(super) async fn run(self) -> Result<()> {
        if !self.target.has_database() {
            return Err("There is no database. Name its folder with --data, or its server with --url.".into());
        }
        let (id, (mut client, server)) = (self.proposal_id, self.target.connect().await?);
        let path = self.output.unwrap_or_else(|| format!("decision-{id}.zip").into());
        let outcome = async {
            let batches = client.batches(&format!("CALL system.export_decision({id})")).await?;
            let parts = batches.iter().filter_map(|batch| batch.column(0).as_binary_opt::<i32>()).flatten().flatten();
            // It takes its name only once it is whole.
            let written = tempfile::NamedTempFile::new_in(folder_of(&path)).and_then(|mut draft| {
                parts.into_iter().try_for_each(|part| draft.write_all(part))?;
                draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&path)?))
            });
            written.map_err(|cause| format!("Cannot write {}: {}.", path.display(), cause.kind()))?;
            println!("Wrote the decision of proposal {id} to {}.", path.display());
            Ok(())
        };
        finish(outcome.await, client, server).await
    }
}

pub(super) fn verify(path: &Path, expected: Option<(u64, blake3::Hash)>) -> Result<()> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(bundle::BYTES_MAX).read_to_end(&mut bytes));
    read.map_err(|cause| format!("Cannot read {}: {}.", path.display(), cause.kind()))?;
    let Proven { proposal_id, hashes } = bundle::verify(&bytes)?;
    if let Some((commit, hash)) = expected {
        match hashes.iter().find(|(own, _)| u64::try_from(own.0) == Ok(commit)) {
            Some((_, own)) if *own == hash => {}
            Some((_, own)) => {
                return Err(
                    format!("The bundle is not of that database: its commit {commit} has the hash {own}.").into()
                );
            }
            None => {
                return Err(format!(
                    "The bundle has no commit {commit}. Without --expect, this lists those that it has."
                )
                .into());
            }
        }
    }
    eprintln!(
        "Verified the decision of proposal {proposal_id}. It is genuine if the database has these hashes in system.commits."
    );
    hashes.iter().for_each(|(commit, hash)| println!("{commit}:{hash}"));
    Ok(())
}
