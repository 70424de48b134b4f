//! How a state table's records become its rows, in words.

use asofdb_catalog::model::table::{Table, TableKind};
use maud::{Markup, html};

const ENGINE: &str = "merge-engine";

/// `columns` are those outside the key.
pub(super) fn rule(table: &Table, columns: &[&str]) -> Option<Markup> {
    let TableKind::State { options, materialized, .. } = &table.kind else { return None };
    if materialized.is_some() {
        return Some(html! { "It holds the rows of its query." });
    }
    let engine = options.get(ENGINE).map_or("deduplicate", String::as_str);
    let function = |column: &str| {
        let own = options.get(&format!("fields.{column}.aggregate-function"));
        own.or(options.get("fields.default-aggregate-function")).map_or("last_non_null_value", String::as_str)
    };
    let is_told = |name: &str| name == ENGINE || (engine == "aggregation" && name.ends_with("aggregate-function"));
    Some(html! {
        code { (engine) } ": "
        @match engine {
            "deduplicate" => "the last record of a key replaces its row.",
            "first-row" => "the first record of a key stays.",
            "partial-update" => "each column keeps its last value that is not NULL.",
            _ => {
                @for (place, column) in columns.iter().enumerate() {
                    @if place > 0 { ", " } bdi { (column) } " by " code { (function(column)) }
                }
                "."
            },
        }
        @for (name, value) in options.iter().filter(|(name, _)| !is_told(name)) { br; code { (name) " = " (value) } }
    })
}
