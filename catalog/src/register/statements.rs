//! The statements that store and read a register's tail, files and publications in the catalog database.

use std::collections::HashMap;
use std::sync::Arc;

use super::data_file::DataFile;
use super::event_ids::Entry;
use super::event_ids::run::IdRun;
use super::publish::{IcebergPointer, Publication};
use super::rows::{Part, Rows};
use crate::definitions::Definitions;
use crate::disk::Folder;
use crate::log::open::Database;
use crate::log::script::Script;
use crate::log::sql::values;
use crate::model::error::Result;
use crate::model::ids::{CommitId, TableId};
use crate::model::table::{CATALOG, TableName};

/// A row of the table `tail`: its commit, commit time, first `_seq`, revision, rows as Arrow IPC, event ids, checksum, and
/// the first commit if it is of a series.
pub(crate) type StoredAppend = (i64, i64, i64, i64, Vec<u8>, Vec<u8>, Option<i64>, Option<i64>);

pub(super) fn checksum(ipc: &[u8], ids: &[u8]) -> i64 {
    let mut crc = flate2::Crc::new();
    crc.update(ipc);
    crc.update(ids);
    crc.sum().into()
}

impl Database {
    /// Oldest first.
    pub(crate) async fn id_runs(&self, folder: &Folder) -> Result<Vec<(TableId, CommitId, Arc<IdRun>)>> {
        let sql = "SELECT table_id, commit_id, path, id_count FROM event_id_runs ORDER BY commit_id, id_count DESC";
        let rows: Vec<(i64, i64, String, i64)> = self.readers.rows(sql, values![]).await?;
        let run = |path, count: i64| Arc::new(IdRun { file: folder.file(path), count: count.unsigned_abs() });
        Ok(rows
            .into_iter()
            .map(|(table, commit, path, count)| (TableId(table), CommitId(commit), run(path, count)))
            .collect())
    }

    /// The small appends after a commit that are not published yet.
    pub(crate) async fn tail(&self, table: TableId, after: CommitId) -> Result<Vec<StoredAppend>> {
        let sql = "SELECT commit_id, (SELECT committed_at FROM commits WHERE commit_id = tail.commit_id), first_seq, revision, arrow, event_ids, checksum, first_commit
                   FROM tail WHERE table_id = $1 AND commit_id > $2 ORDER BY commit_id, first_seq";
        self.readers.rows(sql, values![table.0, after.0]).await
    }

    /// Those of one register or of all, whose paths begin with `prefix`.
    pub(crate) async fn register_files(
        &self,
        folder: &Folder,
        table: Option<TableId>,
        prefix: &str,
    ) -> Result<Vec<(TableId, DataFile)>> {
        let sql = "SELECT table_id, path, summary FROM register_files WHERE table_id = coalesce($1, table_id) AND path LIKE $2";
        let rows: Vec<(i64, String, String)> =
            self.readers.rows(sql, values![table.map(|table| table.0), format!("{prefix}%")]).await?;
        let files = rows.into_iter().map(|(table, path, summary)| {
            Ok((TableId(table), DataFile { file: folder.file(path), summary: serde_json::from_str(&summary)? }))
        });
        files.collect()
    }

    pub(crate) async fn publications(&self) -> Result<HashMap<TableId, IcebergPointer>> {
        let sql = "SELECT table_id, commit_id, metadata_path, tags FROM publications";
        let rows: Vec<(i64, i64, String, String)> = self.readers.rows(sql, values![]).await?;
        let each = rows.into_iter().map(|(table, commit, metadata_path, tags)| {
            Ok((
                TableId(table),
                IcebergPointer { through: CommitId(commit), metadata_path, tags: serde_json::from_str(&tags)? },
            ))
        });
        each.collect()
    }
}

pub(crate) fn write_rows(script: &mut Script, rows: &Rows, commit: CommitId) -> Result<()> {
    let mut add = |ipc: &[u8], ids: &[u8], first: Option<i64>| {
        let (table, revision) = (rows.table.id.0, i64::from(rows.table.revision()));
        let row = values![table, commit.0, rows.first_seq, revision, ipc, ids, checksum(ipc, ids), first];
        script.add_row("tail", row);
    };
    match &rows.part {
        Part::Empty => {}
        Part::Inline { ipc, probes, .. } => {
            add(ipc, &Entry::encode(&probes.iter().map(|probe| probe.entry).collect::<Vec<_>>()), None)
        }
        Part::Spanning { ipc, first, .. } => add(ipc, &[], Some(first.0)),
        Part::Staged { files, ids } => {
            for file in files {
                insert_file(script, rows.table.id, file)?;
            }
            if let Some(run) = ids {
                insert_id_run(script, rows.table.id, commit, run);
            }
        }
    }
    Ok(())
}

pub(crate) fn write_publication(
    script: &mut Script,
    publication: &Publication,
    definitions: &Definitions,
) -> Result<()> {
    let (table, through) = (publication.table, publication.pointer.through.0);
    let sql = "DELETE FROM tail WHERE table_id = $1 AND commit_id <= $2";
    script.add(sql, values![table.0, through]);
    for path in &publication.replaced_paths {
        script.add("DELETE FROM register_files WHERE path = $1", values![path]);
    }
    for file in &publication.files {
        insert_file(script, table, file)?;
    }
    for run in &publication.merged_ids {
        script.add("DELETE FROM event_id_runs WHERE path = $1", values![&run.file.relative]);
    }
    if let Some((last, run)) = &publication.ids {
        insert_id_run(script, table, *last, run);
    }
    let sql = "INSERT INTO publications VALUES ($1, $2, $3, $4)
               ON CONFLICT (table_id) DO UPDATE SET commit_id = $2, metadata_path = $3, tags = $4";
    let (path, tags) = (&publication.pointer.metadata_path, serde_json::to_string(&publication.pointer.tags)?);
    script.add(sql, values![table.0, through, path, tags]);
    write_listing(script, table, Some(&publication.metadata_url), definitions);
    Ok(())
}

/// Tells outside readers where a table's Iceberg metadata is, or that it has none.
pub(crate) fn write_listing(script: &mut Script, table: TableId, url: Option<&str>, definitions: &Definitions) {
    // A dropped register is still published, to empty its tail, but its name is no longer its own.
    let Ok(TableName { schema, table }) = definitions.live(table).map(|own| &own.name) else { return };
    match url {
        Some(url) => script.add(
            "INSERT INTO iceberg_tables VALUES ($1, $2, $3, $4, NULL, 'TABLE')
             ON CONFLICT (catalog_name, table_namespace, table_name)
             DO UPDATE SET previous_metadata_location = iceberg_tables.metadata_location, metadata_location = $4",
            values![CATALOG, schema, table, url],
        ),
        None => script
            .add("DELETE FROM iceberg_tables WHERE table_namespace = $1 AND table_name = $2", values![schema, table]),
    }
}

/// Tells outside readers of tables' new names. One that was dropped has none.
pub(crate) fn write_names(script: &mut Script, moves: &[(&TableName, Option<&TableName>)]) {
    // Names can be swapped, so each row first waits in another catalog.
    let sql = "UPDATE iceberg_tables SET catalog_name = '' WHERE table_namespace = $1 AND table_name = $2";
    moves.iter().for_each(|(old, _)| script.add(sql, values![&old.schema, &old.table]));
    for (old, new) in moves {
        match new {
            Some(new) => script.add(
                "UPDATE iceberg_tables SET catalog_name = $3, table_name = $4
                 WHERE catalog_name = '' AND table_namespace = $1 AND table_name = $2",
                values![&old.schema, &old.table, CATALOG, &new.table],
            ),
            None => script.add(
                "DELETE FROM iceberg_tables WHERE catalog_name = '' AND table_namespace = $1 AND table_name = $2",
                values![&old.schema, &old.table],
            ),
        }
    }
}

pub(crate) fn insert_id_run(script: &mut Script, table: TableId, last: CommitId, run: &IdRun) {
    script.add(
        "INSERT INTO event_id_runs VALUES ($1, $2, $3, $4)",
        values![&run.file.relative, table.0, last.0, run.count as i64],
    );
}

pub(crate) fn insert_file(script: &mut Script, table: TableId, file: &DataFile) -> Result<()> {
    let summary = serde_json::to_string(&file.summary)?;
    script.add("INSERT INTO register_files VALUES ($1, $2, $3)", values![&file.file.relative, table.0, summary]);
    Ok(())
}
