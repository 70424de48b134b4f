//! `asofdb export`: all of a database's history, in files that need no asofdb.

use std::fs;
use std::path::{Path, PathBuf};

use asofdb_catalog::disk::local::make_private;
use clap::Args;
use serde::Deserialize;

use super::Result;
use super::client::{Client, Target, finish};
use super::definitions::schema_text;
use super::export::{Export, folder_of};
use super::output::{count, printable};
use crate::spreadsheet::csv::Csv;

/// Each cited read, but for those that an erasure has taken whole.
const CITED: &str = "SELECT proposal_id, position
    FROM (SELECT proposal_id, unnest(read_ids) AS read_id, unnest(generate_series(1, array_length(read_ids)::BIGINT)) AS position FROM system.proposals)
    WHERE read_id NOT IN (SELECT read_id FROM system.reads WHERE sql IS NULL) ORDER BY proposal_id, position";

#[derive(Args)]
pub(crate) struct ExportHistory {
    /// A new or empty folder
    folder: PathBuf,
    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
struct Part {
    file: String,
    query: String,
}

#[derive(Deserialize)]
struct Cited {
    proposal_id: i64,
    position: i64,
}

async fn write(client: &mut Client, folder: &Path, Part { file, query }: &Part) -> Result<usize> {
    if !Path::new(file).components().all(|part| matches!(part, std::path::Component::Normal(_))) {
        return Err("The server named a file outside the folder.".into());
    }
    let path = folder.join(file);
    fs::create_dir_all(folder_of(&path))?;
    Export::new(&path)?.write_all(client.run(query).await?, Csv { escapes_formulas: false }).await
}

async fn export(client: &mut Client, folder: &Path) -> Result<()> {
    // The access log is written when it is read, and would else be missing from the commit.
    client.batches("SELECT count(*) FROM system.access_log").await?;
    let commit: i64 = client.first_value("SELECT current_commit()").await?.parse()?;
    client.run(&format!("SET as_of = {commit}")).await?;
    let mut parts: Vec<Part> = client.rows("CALL system.dump_queries()").await?;
    parts.push(Part { file: "contents.parquet".to_owned(), query: "CALL system.dump_queries()".to_owned() });
    for Cited { proposal_id, position } in client.rows(CITED).await? {
        let query = format!("SELECT * FROM evidence_rows({proposal_id}, {position})");
        parts.push(Part { file: format!("system/evidence/{proposal_id}-{position}.parquet"), query });
    }
    let schema = schema_text(client).await?;
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(folder.join("schema.sql"), schema))
        .map_err(|cause| format!("Cannot write in {}: {}.", folder.display(), cause.kind()))?;
    make_private(folder);
    let (mut rows, mut failures) = (0, 0);
    for part in &parts {
        match write(client, folder, part).await {
            Ok(written) => rows += written,
            Err(error) => {
                eprintln!("{} was not written: {}", printable(&part.file), printable(&error.to_string()));
                failures += 1;
            }
        }
    }
    if failures > 0 {
        return Err(format!("The export in {} lacks {}.", folder.display(), count(failures, "file")).into());
    }
    let (rows, files) = (count(rows, "row"), count(parts.len(), "file"));
    println!("Wrote {rows} up to commit {commit}, as {files} of Parquet in {}.", folder.display());
    Ok(())
}

impl ExportHistory {
    pub(super) async fn run(self) -> Result<()> {
        if !self.target.has_database() {
            return Err("There is no database. Name its folder with --data, or its server with --url.".into());
        } else if self.folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(format!("{} is not empty. Choose another folder.", self.folder.display()).into());
        }
        let (mut client, server) = self.target.connect().await?;
        finish(export(&mut client, &self.folder).await, client, server).await
    }
}
