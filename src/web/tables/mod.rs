//! The tables: what they mean, where they come from, how current they are, and the history of a key.

pub(super) mod about;
mod history;
mod key;
pub(super) mod list;
mod merging;
mod plot;

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName, quoted_name};
use maud::{Markup, html};

use super::parts;
use super::visit::Visit;
use crate::grid::Row;

/// The ontology also lists the kinds of proposal, which have no schema.
const TABLES: &str = "
    SELECT o.table_schema, o.table_name, o.kind, o.meaning, o.freshness, o.definition, o.derived_from, o.registers,
           t.last_commit, t.lag_seconds, t.late_because, t.horizon, t.stalled_because
    FROM system.ontology o LEFT JOIN system.tables t ON t.table_schema = o.table_schema AND t.table_name = o.table_name
    WHERE o.position = 0 AND o.table_schema IS NOT NULL";

fn name_of(row: Row) -> TableName {
    TableName { schema: row.text("table_schema").to_owned(), table: row.text("table_name").to_owned() }
}

/// Always in quotes, as it may be a keyword.
fn in_sql(name: &TableName) -> String {
    if name.schema == DEFAULT_SCHEMA { quoted_name(&name.table) } else { name.qualified() }
}

fn place(name: &TableName) -> [(&str, &str); 2] {
    [("schema", &name.schema), ("name", &name.table)]
}

fn link(name: &TableName) -> Markup {
    html! { a href=(parts::link("/table", &place(name))) { bdi { (name) } } }
}

async fn time_of(visit: &Visit, commit: i64) -> Result<Markup> {
    Ok(visit.zone.stamp(visit.store().commits().time_of(CommitId(commit)).await?))
}

/// Of the files for other engines.
fn lag(row: Row) -> Option<Markup> {
    let seconds: f64 = row.number("lag_seconds")?;
    let behind = match seconds {
        0.0 => return Some(parts::badge("good", "up to date")),
        ..120.0 => format!("{:.0} s behind", seconds.ceil()),
        ..7200.0 => format!("{:.0} min behind", seconds / 60.0),
        _ => format!("{:.0} h behind", seconds / 3600.0),
    };
    Some(match row.get("late_because") {
        Some(why) => html! { (parts::badge("bad", &behind)) " " span.meta { "Late: " (why) } },
        None => parts::badge("plain", &behind),
    })
}
