//! All the tables that the visitor can read.

use asofdb_catalog::model::error::Result;
use axum::response::Response;
use maud::{Markup, html};

use super::{TABLES, lag, link, name_of, time_of};
use crate::web::layout::Section;
use crate::web::paging::Page;
use crate::web::parts;
use crate::web::search::Search;
use crate::web::visit::Visit;

const PAGE_ROWS: usize = 200;
const TABLES_MAX: usize = 100_000;
const COLUMNS: &str = "
    SELECT table_schema, table_name, string_agg(concat_ws(' ', column_name, meaning), ' ') AS words
    FROM system.ontology GROUP BY 1, 2";

pub(in crate::web) async fn page(visit: Visit) -> Response {
    visit.show(Section::Tables, "Tables", content(&visit).await)
}

async fn content(visit: &Visit) -> Result<Markup> {
    let typed = visit.fields.text("search");
    let Search { condition, parameters } = Search::for_words(typed, "table_schema || '.' || table_name, kind, words");
    let sql = format!(
        "SELECT table_schema, table_name, kind, left(meaning, 500) AS meaning, last_commit, lag_seconds, late_because,
                stalled_because IS NOT NULL AS is_stalled
         FROM ({TABLES}) AS own JOIN ({COLUMNS}) AS described USING (table_schema, table_name)
         WHERE {condition} ORDER BY table_schema = 'system', 1, 2"
    );
    let tables = visit.rows(&sql, &parameters, TABLES_MAX).await?;
    let (page, mut rows) = (Page::of(&visit.fields, PAGE_ROWS, tables.rows.len()), Vec::new());
    for row in tables.iter().skip(page.skipped()).take(PAGE_ROWS).collect::<Vec<_>>() {
        let written = match row.number("last_commit") {
            Some(commit) => time_of(visit, commit).await?,
            None => html! {},
        };
        rows.push((row, written));
    }
    Ok(html! {
        header.title { h1 { "Tables" } p.muted { "Queries are always current. Only the files for other engines can be behind." } }
        form.controls role="search" action="/tables" {
            label.wide { "Search" input type="search" name="search" value=(typed) placeholder="Words of a table's or a column's name or meaning"; }
            button { "Search" }
        }
        @if rows.is_empty() {
            div.card.empty { h2 { @if typed.is_empty() { "No tables that you can read" } @else { "No tables match" } } }
        } @else {
            div.card.flush {
                table.data.prose #tables {
                    thead { tr { @for name in ["Name", "Kind", "Meaning", "Last commit", "Files"] { th scope="col" { (name) } } } }
                    tbody {
                        @for (row, written) in rows {
                            tr {
                                td { (link(&name_of(row))) @if row.is("is_stalled") { " " (parts::badge("bad", "stalled")) } }
                                td { (row.text("kind").replace('_', " ")) }
                                td.meaning { (parts::words(row.text("meaning"))) }
                                td.meta data-label="Last commit" { (written) }
                                td data-label="Files" { @if let Some(lag) = lag(row) { (lag) } }
                            }
                        }
                    }
                }
            }
        }
        (page.links("/tables", &[("search", typed)]))
        @if tables.is_cut { p.meta { "There are more. Search to find them." } }
    })
}
