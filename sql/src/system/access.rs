//! The system tables that tell who may do what, and what is running. An admin sees all, and others their own.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::BooleanArray;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::{Principal, Securable};

use super::Kind::{Flag, Fraction, Number, Text, Time};
use super::{Columns, Reading, Spec, fractions, numbers, one_page, texts, times};
use crate::session::point::Origin;

/// Of a statement's text in `system.queries`.
const SHOWN_BYTES_MAX: usize = 4096;

pub(super) static TABLES: [Spec; 4] = [
    Spec {
        name: "grants",
        columns: &[
            ("principal", Text),
            ("privilege", Text),
            ("object_kind", Text),
            ("object", Text),
            ("granted_commit", Number),
        ],
        pages: |reading| one_page(async move { grants(&reading) }),
    },
    Spec {
        name: "limits",
        columns: &[("name", Text), ("value", Fraction), ("unit", Text)],
        pages: |reading| {
            let rows = reading.context.store().limits().list();
            one_page(async move {
                Ok(vec![
                    texts(&rows, |row| Some(&row.0)),
                    fractions(&rows, |row| Some(row.1)),
                    texts(&rows, |row| Some(row.2)),
                ])
            })
        },
    },
    Spec {
        name: "principals",
        columns: &[
            ("name", Text),
            ("kind", Text),
            ("is_admin", Flag),
            ("valid_until", Time),
            ("created_commit", Number),
        ],
        pages: |reading| one_page(async move { principals(&reading) }),
    },
    Spec {
        name: "queries",
        columns: &[
            ("query_id", Number),
            ("actor", Text),
            ("kind", Text),
            ("state", Text),
            ("sql", Text),
            ("started_at", Time),
            ("elapsed_seconds", Fraction),
            ("memory_bytes", Number),
            ("progress", Fraction),
        ],
        pages: |reading| one_page(async move { Ok(queries(&reading)) }),
    },
];

impl Reading {
    fn sees(&self, principal: &Principal) -> bool {
        self.reader.is_admin() || self.reader.identity == principal.identity
    }

    /// The principals as they were at the point, for an audit. Rights are still checked against the present alone.
    fn principals(&self) -> Vec<Arc<Principal>> {
        let access = self.context.store().head().definitions.access_at(self.point.commit);
        access.all().filter(|principal| self.sees(principal)).cloned().collect()
    }
}

fn principals(reading: &Reading) -> Result<Columns> {
    let rows = reading.principals();
    Ok(vec![
        texts(&rows, |row| Some(row.name())),
        texts(&rows, |row| Some(row.kind.to_string())),
        Arc::new(rows.iter().map(|row| Some(row.is_admin())).collect::<BooleanArray>()),
        times(&rows, |row| row.valid_until),
        numbers(&rows, |row| Some(row.identity.since.0)),
    ])
}

fn grants(reading: &Reading) -> Result<Columns> {
    let (principals, definitions) = (reading.principals(), reading.context.store().head().definitions);
    let rows = principals.iter().flat_map(|principal| principal.grants.iter().map(move |grant| (principal, grant)));
    let rows = rows.map(|(principal, ((privilege, on), commit))| {
        let (kind, object) = match on {
            Securable::Database => ("database", None),
            Securable::Schema(name) => ("schema", Some(name.clone())),
            Securable::Table(id) => {
                // The grant still opens that table's past, and says nothing of a later table with the same name.
                let is_dropped = definitions.dropped(*id).is_some_and(|dropped| dropped <= reading.point.commit);
                let name = definitions.version(*id, reading.point.commit).map(|(_, table)| table.name.to_string());
                (if is_dropped { "dropped_table" } else { "table" }, name)
            }
            Securable::Proposal(kind) => ("proposal", Some(kind.clone())),
        };
        (principal.name(), privilege.to_string(), kind, object, commit.0)
    });
    let rows: Vec<_> = rows.collect();
    Ok(vec![
        texts(&rows, |row| Some(row.0)),
        texts(&rows, |row| Some(&row.1)),
        texts(&rows, |row| Some(row.2)),
        texts(&rows, |row| row.3.as_ref()),
        numbers(&rows, |row| Some(row.4)),
    ])
}

fn queries(reading: &Reading) -> Columns {
    let mut rows = reading.context.jobs.list();
    rows.retain(|job| reading.point.origin == Origin::Present && reading.sees(&job.principal));
    vec![
        numbers(&rows, |job| Some(job.id)),
        texts(&rows, |job| Some(job.principal.name())),
        texts(&rows, |job| Some(job.kind.name())),
        texts(&rows, |job| Some(if job.is_waiting.load(Ordering::Relaxed) { "waiting" } else { "running" })),
        texts(&rows, |job| Some(&job.sql[..job.sql.floor_char_boundary(SHOWN_BYTES_MAX)])),
        times(&rows, |job| Some(job.started_at)),
        fractions(&rows, |job| Some(job.started.elapsed().as_secs_f64())),
        numbers(&rows, |job| Some(job.memory.reserved() as i64)),
        fractions(&rows, |job| Some(job.building.lock().as_ref()?.progress().into())),
    ]
}
