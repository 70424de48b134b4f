//! `system.sources` and `system.source_tables`.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::source::Followed;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::table::TableName;

use super::Kind::{Fraction, Number, Text};
use super::{Columns, Reading, Spec, fractions, numbers, one_page, schema_of, texts};
use crate::context::Context;
use crate::context::sources::TableStatus;
use crate::session::point::Origin;

/// The cause may name hosts, users and other tables.
const HIDDEN_CAUSE: &str = "an admin can see why";

pub(super) static TABLES: [Spec; 2] = [
    Spec {
        name: "sources",
        columns: &[
            ("name", Text),
            ("state", Text),
            ("lag_seconds", Fraction),
            ("lag_bytes", Number),
            ("error", Text),
            ("freshness", Text),
            ("url", Text),
            ("slot", Text),
            ("position", Text),
        ],
        pages: |reading| one_page(async move { Ok(sources(&reading)) }),
    },
    Spec {
        name: "source_tables",
        columns: &[
            ("source", Text),
            ("source_table", Text),
            ("table_name", Text),
            ("state", Text),
            ("note", Text),
            ("copied_rows", Number),
            ("estimated_rows", Number),
        ],
        pages: |reading| {
            // A follower keeps no past of its own.
            let is_present = reading.point.origin == Origin::Present;
            one_page(async move { Ok(tables(&reading.context, &reading.reader, |_| is_present)) })
        },
    },
];

fn can_read(definitions: &Definitions, reader: &Principal, followed: &Followed) -> bool {
    let tables = followed.state.into_iter().chain([followed.register]).filter_map(|id| definitions.live(id).ok());
    tables.into_iter().any(|table| definitions.allows_some(reader, Privilege::Select, table))
}

/// Whether a principal may know of a source.
pub fn shows_source(definitions: &Definitions, reader: &Principal, source: &str) -> bool {
    let topic = definitions.source(source).ok().and_then(|(_, settings)| settings.topic.as_ref());
    let fed = topic.into_iter().flat_map(|topic| definitions.with_derived(topic.register));
    reader.is_admin()
        || definitions.source_tables(source).any(|(_, own)| can_read(definitions, reader, own))
        || fed
            .filter_map(|id| definitions.live(id).ok())
            .any(|table| definitions.allows_some(reader, Privilege::Select, table))
}

fn sources(Reading { context, reader, point, .. }: &Reading) -> Columns {
    let (store, is_admin) = (context.store(), reader.is_admin());
    let (definitions, statuses) = (store.head().definitions, context.sources.statuses.borrow().clone());
    let shown = definitions.sources(point.commit).filter(|(name, _)| shows_source(&definitions, reader, name));
    let rows = shown.map(|(name, settings)| {
        let status = statuses.get(name).filter(|_| point.origin == Origin::Present);
        let trouble = status.and_then(|status| {
            let of_table = |(table, own): (_, &TableStatus)| Some(format!("{table}: {}", own.trouble.as_ref()?));
            status
                .failure
                .as_ref()
                .map(|(_, error)| error.to_string())
                .or_else(|| status.tables.iter().find_map(of_table))
        });
        let is_copying = |(table, own): (&TableName, &Arc<Followed>)| {
            let is_troubled = status.and_then(|all| all.tables.get(table)).is_some_and(|own| own.trouble.is_some());
            !own.is_released && definitions.awaits_copy(own.register) && !is_troubled
        };
        let state = match status {
            _ if settings.is_paused || store.sources().is_held(settings) => Some("paused"),
            Some(status) if status.failure.is_some() => Some("failing"),
            Some(_) if definitions.source_tables(name).any(is_copying) => Some("copying"),
            status => status.map(|_| "following"),
        };
        (name, settings, status, state, trouble)
    });
    let rows: Vec<_> = rows.collect();
    vec![
        texts(&rows, |(name, ..)| Some(name)),
        texts(&rows, |(.., state, _)| *state),
        fractions(&rows, |(name, settings, status, ..)| {
            Some(status.and(context.lag_of(name, settings).behind)?.as_secs_f64())
        }),
        numbers(&rows, |(_, _, status, ..)| Some((*status)?.lag_bytes? as i64)),
        texts(&rows, |(.., trouble)| trouble.as_deref().map(|why| if is_admin { why } else { HIDDEN_CAUSE })),
        texts(&rows, |(_, settings, ..)| Some(&settings.freshness.text)),
        texts(&rows, |(_, settings, ..)| is_admin.then_some(&settings.url)),
        texts(&rows, |(_, settings, ..)| {
            (is_admin && settings.topic.is_none()).then(|| format!("asofdb_{}", settings.id))
        }),
        texts(&rows, |(name, _, status, ..)| {
            status.map(|_| store.sources().progress(name).position).filter(|position| is_admin && !position.is_empty())
        }),
    ]
}

struct Row<'a> {
    source: &'a str,
    source_table: String,
    table_name: Option<String>,
    state: &'static str,
    status: TableStatus,
}

fn tables(context: &Context, reader: &Principal, is_wanted: impl Fn(&str) -> bool) -> Columns {
    let (definitions, statuses) = (context.store().head().definitions, context.sources.statuses.borrow().clone());
    let mut rows = Vec::new();
    for (source, settings) in definitions.sources(CommitId::LATEST).filter(|(name, _)| is_wanted(name)) {
        if let Some(topic) = &settings.topic {
            let register = definitions.live(topic.register).ok();
            let is_failing = statuses.get(source).is_some_and(|status| status.failure.is_some());
            rows.extend(register.filter(|own| definitions.allows(reader, Privilege::Select, own)).map(|register| {
                Row {
                    source,
                    source_table: topic.name.clone(),
                    table_name: Some(register.name.to_string()),
                    state: if is_failing { "failing" } else { "following" },
                    status: TableStatus::default(),
                }
            }));
        }
        let seen = statuses.get(source).map(|status| &status.tables);
        let known = definitions.source_tables(source).map(|(name, _)| name);
        for source_table in known.chain(seen.into_iter().flat_map(|all| all.keys())).collect::<BTreeSet<_>>() {
            let followed = definitions.source_table(source, source_table);
            let mut status = seen.and_then(|all| all.get(source_table)).cloned().unwrap_or_default();
            let table = followed.and_then(|own| definitions.live(own.state.unwrap_or(own.register)).ok());
            let open = followed.and_then(|own| definitions.unseen(own.register).last()).filter(|last| last.is_open());
            let state = match followed {
                _ if status.trouble.is_some() => "failing",
                Some(own) if own.is_released => "stopped",
                Some(_) if open.is_some() => "copying",
                Some(_) => "following",
                None => "left out",
            };
            let trouble =
                status.trouble.take().map(|why| if reader.is_admin() { why } else { HIDDEN_CAUSE.to_owned() });
            let stopped = open.filter(|_| state == "stopped").map(|open| format!("It {}.", open.why));
            status.note = trouble.or(status.note).or(stopped);
            if reader.is_admin() || followed.is_some_and(|own| can_read(&definitions, reader, own)) {
                rows.push(Row {
                    source,
                    source_table: source_table.to_string(),
                    table_name: table.map(|own| own.name.to_string()),
                    state,
                    status,
                });
            }
        }
    }
    vec![
        texts(&rows, |row| Some(row.source)),
        texts(&rows, |row| Some(&row.source_table)),
        texts(&rows, |row| row.table_name.as_ref()),
        texts(&rows, |row| Some(row.state)),
        texts(&rows, |row| row.status.note.as_ref()),
        numbers(&rows, |row| Some(row.status.copied_rows? as i64)),
        numbers(&rows, |row| Some(row.status.estimated_rows? as i64)),
    ]
}

/// What a statement on a source gives: its tables, and how each stands.
pub(crate) fn tables_of(context: &Context, reader: &Principal, source: &str) -> Result<RecordBatch> {
    let all = RecordBatch::try_new(schema_of(TABLES[1].columns), tables(context, reader, |name| name == source))?;
    Ok(all.project(&[1, 2, 3, 4])?)
}
