//! The system tables that tell of commits, tables and tags.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, ListBuilder, StringBuilder};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::log::{CommitEntry, SkippedEvent};
use asofdb_catalog::model::error::{Result, unless_stalled};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::Table;
use futures::stream::{self, StreamExt};

use super::Kind::{Flag, Fraction, Number, Text, Texts, Time};
use super::{Columns, Reading, Spec, fractions, numbers, one_page, texts, times};
use crate::session::point::Origin;

pub(super) const COMMITS: &str = "commits";
const PAGE_ROWS: i64 = 4096;

pub(super) static TABLES: [Spec; 6] = [
    Spec {
        name: COMMITS,
        columns: &[
            ("commit", Number),
            ("committed_at", Time),
            ("actor", Text),
            ("kind", Text),
            ("tables", Texts),
            ("row_count", Number),
            ("hash", Text),
            ("imported_at", Time),
            ("files", Texts),
        ],
        pages: |mut reading| {
            reading.point.commit = reading.point.commit.min(CommitId(*reading.wanted.end()));
            let starts = stream::iter((*reading.wanted.start()..=reading.point.commit.0).step_by(PAGE_ROWS as usize));
            starts.then(move |first| commits(reading.clone(), first)).boxed()
        },
    },
    Spec {
        name: "erasures",
        columns: &[
            ("commit", Number),
            ("table_name", Text),
            ("columns", Text),
            ("row_count", Number),
            ("reason", Text),
            ("is_finished", Flag),
            ("waits_for", Text),
            ("also_in", Text),
        ],
        pages: |reading| one_page(async move { Ok(erasures(&reading)) }),
    },
    Spec {
        name: "reverts",
        columns: &[("commit", Number), ("reverted_commit", Number), ("table_name", Text), ("reason", Text)],
        pages: |reading| one_page(async move { Ok(reverts(&reading)) }),
    },
    Spec {
        name: "skipped",
        columns: &[("table_name", Text), ("register", Text), ("commit", Number), ("seq", Number), ("error", Text)],
        pages: |reading| stream::try_unfold(None, move |after| skipped(reading.clone(), after)).boxed(),
    },
    Spec {
        name: "tables",
        columns: &[
            ("table_schema", Text),
            ("table_name", Text),
            ("kind", Text),
            ("freshness", Text),
            ("last_commit", Number),
            ("published_commit", Number),
            ("location", Text),
            ("lag_seconds", Fraction),
            ("late_because", Text),
            ("horizon", Number),
            ("stalled_because", Text),
            ("lag_commits", Number),
            ("size_bytes", Number),
            ("record_reads", Text),
        ],
        pages: |reading| one_page(tables(reading)),
    },
    Spec {
        name: "tags",
        columns: &[("name", Text), ("commit", Number), ("committed_at", Time), ("created_at", Time)],
        pages: |reading| one_page(tags(reading)),
    },
];

impl Reading {
    fn can_read(&self, definitions: &Definitions, table: TableId, at: CommitId) -> bool {
        definitions
            .version(table, at)
            .is_some_and(|(_, table)| definitions.allows(&self.reader, Privilege::Select, table))
    }

    /// Whether it may know what was done to a table, and when.
    fn can_audit(&self, definitions: &Definitions, table: TableId, at: CommitId) -> bool {
        self.reader.is_auditor() || self.can_read(definitions, table, at)
    }
}

/// Every commit has its row, since any reader can travel to it. The rest shows as far as its tables can be read.
async fn commits(reading: Reading, first: i64) -> Result<Columns> {
    let (store, reader) = (reading.context.store(), &reading.reader);
    let entries =
        store.commits().entries(CommitId(first), reading.point.commit.min(CommitId(first + PAGE_ROWS - 1))).await?;
    let (definitions, mut tables) = (store.head().definitions, ListBuilder::new(StringBuilder::new()));
    let mut files = ListBuilder::new(StringBuilder::new());
    let shown = |mut entry: CommitEntry| {
        let (count, is_open) = (
            entry.tables.len(),
            reader.is_auditor() || (entry.actor == reader.name() && entry.commit > reader.identity.since),
        );
        entry.tables.retain(|(table, _)| reading.can_audit(&definitions, *table, entry.commit));
        let is_known = is_open || !entry.tables.is_empty();
        tables.append_option(is_known.then(|| entry.tables.iter().map(|(_, name)| Some(name))));
        let loaded = entry.tables.iter().flat_map(|(table, _)| definitions.files_loaded(*table, entry.commit));
        let names: Vec<_> = loaded.map(|file| Some(&file.name)).collect();
        files.append_option((!names.is_empty()).then_some(names));
        (is_known, is_open || (is_known && entry.tables.len() == count), entry)
    };
    let rows: Vec<_> = entries.into_iter().map(shown).collect();
    Ok(vec![
        numbers(&rows, |(.., entry)| Some(entry.commit.0)),
        times(&rows, |(.., entry)| Some(entry.time)),
        texts(&rows, |(is_known, _, entry)| is_known.then_some(&entry.actor)),
        texts(&rows, |(is_known, _, entry)| is_known.then_some(&entry.kind)),
        Arc::new(tables.finish()),
        numbers(&rows, |(_, is_whole, entry)| is_whole.then_some(entry.row_count)),
        // The hash shows only if the whole commit does, since it could confirm a guess at the hidden part.
        texts(&rows, |(_, is_whole, entry)| is_whole.then(|| entry.hash.to_hex())),
        times(&rows, |(.., entry)| entry.imported_at),
        Arc::new(files.finish()),
    ])
}

async fn tables(reading: Reading) -> Result<Columns> {
    let (store, at, is_admin) = (reading.context.store(), reading.point.commit, reading.reader.is_admin());
    let (definitions, mut rows) = (store.head().definitions, Vec::new());
    // The tables of the trail show once they have events.
    let is_listed = |table: &&Arc<Table>| {
        (reading.reader.is_auditor() || definitions.allows_some(&reading.reader, Privilege::Select, table))
            && !store.tables().is_unused(table.id)
    };
    for table in definitions.tables(at).filter(is_listed).collect::<Vec<_>>() {
        let status = store.publishing().status(table, at, reading.point.origin == Origin::Present).await?;
        rows.extend((status.last_commit.is_some() || !table.id.is_trail()).then_some((table, status)));
    }
    // The server's paths, which a failure may quote too, are for admins.
    Ok(vec![
        texts(&rows, |(table, _)| Some(&table.name.schema)),
        texts(&rows, |(table, _)| Some(&table.name.table)),
        texts(&rows, |(table, _)| Some(table.kind_name())),
        texts(&rows, |(table, _)| Some(&table.freshness()?.text)),
        numbers(&rows, |(_, status)| Some(status.last_commit?.0)),
        numbers(&rows, |(_, status)| Some(status.published_commit?.0)),
        texts(&rows, |(_, status)| status.location.as_ref().filter(|_| is_admin)),
        fractions(&rows, |(_, status)| Some(status.lag?.as_secs_f64())),
        texts(&rows, |(_, status)| {
            if is_admin { status.late_because.as_deref() } else { status.late_because.as_ref()?.split(':').next() }
        }),
        numbers(&rows, |(table, _)| Some(definitions.horizon(table).0).filter(|commit| *commit > 0)),
        texts(&rows, |(_, status)| {
            // The cause may name other tables.
            status
                .stalled_because
                .as_deref()
                .map(|why| if is_admin { why } else { "a stored query cannot be planned, fails, or skipped an event" })
        }),
        numbers(&rows, |(_, status)| status.commits_behind),
        numbers(&rows, |(table, status)| {
            status.bytes.filter(|_| reading.can_audit(&definitions, table.id, at)).map(|bytes| bytes as i64)
        }),
        texts(&rows, |(table, _)| Some(if definitions.records_reads([&table.id]) { "all" } else { "agents" })),
    ])
}

fn reverts(reading: &Reading) -> Columns {
    let (definitions, at) = (reading.context.store().head().definitions, reading.point.commit);
    let all =
        definitions.reverts().iter().flat_map(|(by, revert)| revert.tables.iter().map(move |id| (*by, revert, *id)));
    let rows: Vec<_> = all.filter(|(by, _, id)| *by <= at && reading.can_audit(&definitions, *id, at)).collect();
    vec![
        numbers(&rows, |(by, ..)| Some(by.0)),
        numbers(&rows, |(_, revert, _)| Some(revert.commit.0)),
        texts(&rows, |(by, _, id)| Some(definitions.version(*id, *by)?.1.name.to_string())),
        texts(&rows, |(_, revert, _)| Some(&revert.reason)),
    ]
}

fn erasures(reading: &Reading) -> Columns {
    let (store, at) = (reading.context.store(), reading.point.commit);
    let definitions = store.head().definitions;
    let rows: Vec<_> = definitions
        .erasures()
        .iter()
        .filter(|(commit, erasure)| *commit <= at && reading.can_audit(&definitions, erasure.table, at))
        .collect();
    let is_finished = |commit, erasure| {
        commit <= store.removal().erased_through() && definitions.open_bases(commit, erasure).is_empty()
    };
    let names = |tables: &[TableId]| {
        let shown = tables.iter().filter(|id| reading.can_audit(&definitions, **id, at));
        let names: Vec<_> = shown.filter_map(|id| Some(definitions.version(*id, at)?.1.name.to_string())).collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    vec![
        numbers(&rows, |(commit, _)| Some(commit.0)),
        texts(&rows, |(commit, erasure)| Some(definitions.version(erasure.table, *commit)?.1.name.to_string())),
        texts(&rows, |(_, erasure)| Some(erasure.columns.join(", ")).filter(|names| !names.is_empty())),
        numbers(&rows, |(_, erasure)| Some(erasure.row_count as i64)),
        texts(&rows, |(_, erasure)| Some(&erasure.reason)),
        Arc::new(rows.iter().map(|(commit, erasure)| Some(is_finished(*commit, erasure))).collect::<BooleanArray>()),
        texts(&rows, |(commit, erasure)| names(&definitions.open_bases(*commit, erasure))),
        texts(&rows, |(_, erasure)| names(&erasure.also_in)),
    ]
}

async fn tags(reading: Reading) -> Result<Columns> {
    let store = reading.context.store();
    let (definitions, mut rows) = (store.head().definitions, Vec::new());
    for (name, tag) in definitions.tags(reading.point.commit).collect::<Vec<_>>() {
        rows.push((
            name,
            tag.commit,
            store.commits().time_of(tag.commit).await?,
            store.commits().time_of(tag.created).await?,
        ));
    }
    Ok(vec![
        texts(&rows, |row| Some(row.0)),
        numbers(&rows, |row| Some(row.1.0)),
        times(&rows, |row| Some(row.2)),
        times(&rows, |row| Some(row.3)),
    ])
}

/// An error may quote a value from any table that the feeds read, so the reader needs them all.
async fn skipped(reading: Reading, after: Option<SkippedEvent>) -> Result<Option<(Columns, Option<SkippedEvent>)>> {
    let (store, at) = (reading.context.store(), reading.point.commit);
    let definitions = store.head().definitions;
    let open = definitions
        .tables(at)
        .filter(|table| table.sources().chain([table.id]).all(|id| reading.can_read(&definitions, id, at)));
    let tables: HashMap<_, _> = open.filter_map(|table| Some((table.history()?, table.id))).collect();
    if after.is_none() {
        for table in tables.values() {
            unless_stalled(store.tables().state_table(*table)?.reach(at).await)?;
        }
    }
    let mut rows = store.commits().skipped(after.as_ref(), PAGE_ROWS).await?;
    let Some(last) = rows.last().cloned() else { return Ok(None) };
    rows.retain(|row| row.commit <= at && tables.contains_key(&row.history));
    let name = |id| Some(definitions.version(id, at)?.1.name.to_string());
    let columns = vec![
        texts(&rows, |row| name(*tables.get(&row.history)?)),
        texts(&rows, |row| name(row.source)),
        numbers(&rows, |row| Some(row.commit.0)),
        numbers(&rows, SkippedEvent::event_seq),
        texts(&rows, |row| Some(&row.error)),
    ];
    Ok(Some((columns, Some(last))))
}
