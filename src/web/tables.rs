//! The tables, with what they mean and how far their files lag.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::layout::Section;
use super::visit::Visit;
use super::{history, parts};
use crate::grid::Row;

const ROWS_MAX: usize = 5_000;
const ABOUT: &str = "
    SELECT o.table_schema, o.table_name, o.kind, o.meaning, o.freshness, o.definition, t.last_commit, t.lag_seconds, t.late_because,
           nullif(array_to_string(o.derived_from, ', '), '') AS derived_from, nullif(array_to_string(o.registers, ', '), '') AS registers
    FROM system.ontology o LEFT JOIN system.tables t ON t.table_schema = o.table_schema AND t.table_name = o.table_name
    WHERE o.position = 0";
const COLUMNS: &str = "
    SELECT column_name, data_type, meaning, is_key FROM system.ontology
    WHERE table_schema = ? AND table_name = ? AND position > 0 ORDER BY position";

fn name(row: Row) -> TableName {
    TableName { schema: row.text("table_schema").to_owned(), table: row.text("table_name").to_owned() }
}

fn lag(row: Row) -> Option<Markup> {
    let seconds: f64 = row.get("lag_seconds")?.parse().ok()?;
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

pub(super) async fn list(visit: Visit) -> Response {
    let tables = visit.rows(&format!("{ABOUT} ORDER BY o.table_schema = 'system', 1, 2"), &[], ROWS_MAX).await;
    let content = tables.map(|tables| {
        html! {
            header.title { h1 { "Tables" } p.muted { "Queries are always current. Only the files for other engines can be behind." } }
            div.card.flush.scroll tabindex="0" role="region" aria-label="Tables" {
                table.data.prose {
                    thead { tr { @for name in ["Name", "Kind", "Meaning", "Files"] { th scope="col" { (name) } } } }
                    tbody {
                        @for row in tables.iter() {
                            tr {
                                td { a href=(parts::link("/table", &[("schema", row.text("table_schema")), ("name", row.text("table_name"))])) { (name(row)) } }
                                td { (row.text("kind")) }
                                td.long { (parts::words(row.text("meaning"))) }
                                td { @if let Some(lag) = lag(row) { (lag) } }
                            }
                        }
                    }
                }
            }
            @if tables.is_cut { p.meta { "There are more. system.ontology lists them all." } }
        }
    });
    visit.show(Section::Tables, "Tables", content)
}

pub(super) async fn page(visit: Visit) -> Response {
    let (schema, table) =
        (visit.fields.get("schema").unwrap_or(DEFAULT_SCHEMA), visit.fields.get("name").unwrap_or_default());
    visit.show(
        Section::Tables,
        table,
        content(&visit, &TableName { schema: schema.to_owned(), table: table.to_owned() }).await,
    )
}

async fn content(visit: &Visit, name: &TableName) -> Result<Markup> {
    let names = [json!(name.schema), json!(name.table)];
    let about = visit.rows(&format!("{ABOUT} AND o.table_schema = ? AND o.table_name = ?"), &names, 1).await?;
    let row =
        about.iter().next().ok_or_else(|| Error::not_found(format!("There is no table {name} that you can read.")))?;
    let columns = visit.rows(COLUMNS, &names, ROWS_MAX).await?;
    let history = if columns.iter().any(|column| column.get("is_key") == Some("true")) {
        history::section(visit, name, &columns).await
    } else {
        html! {}
    };
    Ok(html! {
        header.title {
            h1 { (name) " " (parts::badge("plain", row.text("kind"))) }
            @if let Some(meaning) = row.get("meaning") { p.muted { (parts::words(meaning)) } }
        }
        div.split.even {
            div.card.flush.scroll tabindex="0" role="region" aria-label="Columns" {
                table.data.prose {
                    thead { tr { @for name in ["Column", "Type", "Meaning"] { th scope="col" { (name) } } } }
                    tbody {
                        @for column in columns.iter() {
                            tr {
                                td { (column.text("column_name")) @if column.is("is_key") { " " (parts::badge("info", "key")) } }
                                td { code { (column.text("data_type")) } }
                                td.long { (parts::words(column.text("meaning"))) }
                            }
                        }
                    }
                }
            }
            section.card.stack aria-label="About" {
                dl.facts {
                    (parts::fact("Derived from", row.get("derived_from").map(parts::words)))
                    (parts::fact("Registers", row.get("registers").filter(|all| Some(*all) != row.get("derived_from")).map(parts::words)))
                    (parts::fact("Last commit", row.get("last_commit").map(parts::words)))
                    (parts::fact("Freshness", row.get("freshness").map(parts::words)))
                    (parts::fact("Files", lag(row)))
                    (parts::fact("Definition", row.get("definition").map(parts::code)))
                }
                p { a href=(parts::link("/sql", &[("sql", &format!("SELECT * FROM {name} LIMIT 100"))])) { "Query it" } }
            }
        }
        (history)
    })
}
