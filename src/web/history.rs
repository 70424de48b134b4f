//! One key of a state table through time, as a timeline and a plot.

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::TableName;
use chrono::DateTime;
use maud::{Markup, html};
use serde_json::json;

use super::visit::Visit;
use super::{parts, plot};
use crate::grid::{Grid, Row, quoted_name, quoted_text};

const VERSIONS_MAX: usize = 200;
const SUGGESTED_KEYS: usize = 8;

/// `columns` is of `system.ontology`. The key's values are in the fields `key.NAME`.
pub(super) async fn section(visit: &Visit, table: &TableName, columns: &Grid) -> Markup {
    let key: Vec<(&str, String)> = columns
        .iter()
        .filter(|column| column.is("is_key"))
        .map(|column| (column.text("column_name"), format!("key.{}", column.text("column_name"))))
        .collect();
    let values: Option<Vec<&str>> = key.iter().map(|(_, field)| visit.fields.get(field)).collect();
    let own = [("schema", table.schema.as_str()), ("name", table.table.as_str())];
    let names: Vec<String> = key.iter().map(|(name, _)| quoted_name(name)).collect();
    let body = match &values {
        Some(values) => versions(visit, table, &names, values).await.map(|versions| {
            let place: Vec<_> = own.into_iter().chain(key.iter().map(|(_, field)| field.as_str()).zip(values.iter().copied())).collect();
            let others: Vec<&str> = columns.iter().filter(|column| !column.is("is_key")).map(|column| column.text("column_name")).collect();
            show(&versions, &others, visit.fields.get("plot"), &place)
        }),
        None => visit.rows(&format!("SELECT {} FROM {table} LIMIT {SUGGESTED_KEYS}", names.join(", ")), &[], SUGGESTED_KEYS).await.map(|keys| {
            html! {
                p.lead {
                    @if !keys.rows.is_empty() { span.muted { "For example:" } }
                    @for row in keys.iter() {
                        @let fields: Vec<_> = key.iter().map(|(name, field)| (field.as_str(), row.text(name))).collect();
                        a href={ (parts::link("/table", &[&own[..], &fields].concat())) "#history" } {
                            (fields.iter().map(|(_, value)| *value).collect::<Vec<_>>().join(", "))
                        }
                    }
                }
            }
        }),
    };
    html! {
        section #history {
            h2 { "History of one key" }
            form.controls action="/table#history" {
                @for (name, value) in own { input type="hidden" name=(name) value=(value); }
                @for (name, field) in &key { label { (name) input name=(field) value=[visit.fields.get(field)] required; } }
                button { "Show" }
            }
            (body.unwrap_or_else(|error| parts::problem(&error)))
        }
    }
}

/// Newest first.
async fn versions(visit: &Visit, table: &TableName, key: &[String], values: &[&str]) -> Result<Grid> {
    let conditions: String = key.iter().map(|name| format!(" AND {name} = ?")).collect();
    let sql = format!(
        "SELECT * FROM changes({}) WHERE _kind <> '-U'{conditions} ORDER BY _commit DESC LIMIT {}",
        quoted_text(&table.to_string()),
        VERSIONS_MAX + 1
    );
    visit.rows(&sql, &values.iter().map(|value| json!(value)).collect::<Vec<_>>(), VERSIONS_MAX).await
}

fn is_removal(row: Row) -> bool {
    row.text("_kind") == "-D"
}

fn show(versions: &Grid, columns: &[&str], wanted: Option<&str>, place: &[(&str, &str)]) -> Markup {
    let rows: Vec<Row> = versions.iter().collect();
    if rows.is_empty() {
        return html! { div.card.empty { p.muted { "The table has never had this key." } } };
    }
    let is_number = |name: &&str| versions.columns.find(name).is_some_and(|(_, field)| field.data_type().is_numeric());
    let numeric: Vec<&str> = columns.iter().copied().filter(is_number).collect();
    let plotted = wanted.filter(|name| numeric.contains(name)).or(numeric.first().copied());
    let points = |column: &str| -> Vec<plot::Point> {
        let point = |row: &Row| {
            let value = row
                .get(column)
                .filter(|_| !is_removal(*row))
                .and_then(|text| text.parse().ok())
                .filter(|value: &f64| value.is_finite());
            Some((DateTime::parse_from_rfc3339(row.text("_recorded_at")).ok()?.to_utc(), value))
        };
        rows.iter().rev().filter_map(point).collect()
    };
    html! {
        @if let Some(column) = plotted {
            figure.card {
                figcaption.lead {
                    @for name in &numeric {
                        @if *name == column { strong { (name) } } @else {
                            a href={ (parts::link("/table", &[place, &[("plot", name)]].concat())) "#history" } { (name) }
                        }
                    }
                    span.meta { "one step for each change" }
                }
                (plot::steps(column, &points(column)))
            }
        }
        ol.card.steps {
            @for (place, row) in rows.iter().enumerate() {
                @let before = rows.get(place + 1).filter(|before| !is_removal(**before));
                li.done {
                    span.lead {
                        @if is_removal(*row) { strong { "Removed" } } @else {
                            @if row.text("_kind") == "+I" { strong { "Created" } }
                            @for column in columns.iter().filter(|column| before.is_none_or(|before| before.get(column) != row.get(column))) {
                                span {
                                    span.muted { (column) } " "
                                    @if let Some(before) = before { (parts::value(before.get(column))) " → " }
                                    strong { (parts::value(row.get(column))) }
                                }
                            }
                        }
                    }
                    span.meta { (parts::time(row.text("_recorded_at"))) " · commit " (row.text("_commit")) }
                }
            }
        }
        @if versions.is_cut { p.meta { "These are the latest " (rows.len()) " changes. changes() gives them all." } }
    }
}
