//! Pieces that several pages have.

use arrow::datatypes::{DataType, Fields};
use asofdb_catalog::model::error::Error;
use chrono::DateTime;
use maud::{Markup, html};

use crate::grid::Grid;

pub(super) fn link(path: &str, fields: &[(&str, &str)]) -> String {
    let given: Vec<_> = fields.iter().filter(|(_, value)| !value.is_empty()).collect();
    format!("{path}?{}", serde_urlencoded::to_string(given).unwrap_or_default())
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn problem(error: &Error) -> Markup {
    html! { p.notice.bad role="alert" { (error) } }
}

/// To the second, in UTC. The whole time is in the element.
pub(super) fn time(text: &str) -> Markup {
    let shown =
        DateTime::parse_from_rfc3339(text).map(|time| time.to_utc().format("%Y-%m-%d %H:%M:%S UTC").to_string());
    html! { time datetime=(text) title=(text) { (shown.as_deref().unwrap_or(text)) } }
}

pub(super) fn badge(tone: &str, text: &str) -> Markup {
    html! { span class={ "badge " (tone) } { (text) } }
}

pub(super) fn status(status: &str) -> Markup {
    let tone = match status {
        "approved" => "good",
        "rejected" => "bad",
        "open" => "info",
        _ => "plain",
    };
    badge(tone, status)
}

pub(super) fn risk(risk: Option<&str>) -> Markup {
    let tone = match risk.map(str::to_lowercase).as_deref() {
        Some("high") => "bad",
        Some("medium") => "warn",
        _ => "plain",
    };
    html! { @if let Some(risk) = risk { (badge(tone, &format!("{risk} risk"))) } }
}

pub(super) fn value(cell: Option<&str>) -> Markup {
    html! { @match cell { Some(text) => bdi { (text) }, None => span.null { "NULL" } } }
}

pub(super) fn alignment(kind: &DataType) -> Option<&'static str> {
    kind.is_numeric().then_some("number")
}

/// It scrolls by itself where it is too wide, also by keyboard.
pub(super) fn table(label: &str, columns: &Fields, body: Markup) -> Markup {
    html! {
        div.scroll tabindex="0" role="region" aria-label=(label) {
            table.data {
                thead { tr { @for column in columns { th scope="col" class=[alignment(column.data_type())] { (column.name()) } } } }
                tbody { (body) }
            }
        }
    }
}

pub(super) fn grid(label: &str, grid: &Grid) -> Markup {
    let body = html! {
        @for cells in &grid.rows {
            tr { @for (cell, column) in cells.iter().zip(&grid.columns) { td class=[alignment(column.data_type())] { (value(cell.as_deref())) } } }
        }
    };
    table(label, &grid.columns, body)
}

/// A term and its description, if it has one.
pub(super) fn fact(term: &str, description: Option<Markup>) -> Markup {
    html! { @if let Some(description) = description { div { dt { (term) } dd { (description) } } } }
}

pub(super) fn words(text: &str) -> Markup {
    html! { bdi.words { (text) } }
}

pub(super) fn code(text: &str) -> Markup {
    html! { code.block { (text) } }
}
