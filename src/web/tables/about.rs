//! One table: its columns, its lineage, and how it is kept.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::history::History;
use super::{TABLES, in_sql, lag, link, merging, name_of, time_of};
use crate::grid::{Grid, Row, quoted_text};
use crate::web::layout::Section;
use crate::web::visit::Visit;
use crate::web::{parts, sql, values};

const ROWS_MAX: usize = 100_000;
const SKIPPED_SHOWN: usize = 10;
/// How many times as many commits each further look for the last change covers.
const LOOK_GROWTH: i64 = 32;
const COLUMNS: &str = "
    SELECT column_name, data_type, meaning, is_key FROM system.ontology
    WHERE table_schema = ? AND table_name = ? AND position > 0 ORDER BY position";
const LINEAGE: &str = "
    SELECT table_schema, table_name, array_has(derived_from, ?) AS is_derived FROM system.ontology
    WHERE position = 0 AND table_schema IS NOT NULL ORDER BY 1, 2";

pub(in crate::web) async fn page(visit: Visit) -> Response {
    let (schema, table) = (visit.fields.get("schema").unwrap_or(DEFAULT_SCHEMA), visit.fields.text("name"));
    let name = TableName { schema: schema.to_owned(), table: table.to_owned() };
    visit.show(Section::Tables, table, content(&visit, &name).await)
}

async fn content(visit: &Visit, name: &TableName) -> Result<Markup> {
    let (names, missing) = ([json!(name.schema), json!(name.table)], || {
        Error::not_found(format!("There is no table {name} that you can read."))
    });
    let about = visit.rows(&format!("{TABLES} AND o.table_schema = ? AND o.table_name = ?"), &names, 1).await?;
    let row = about.iter().next().ok_or_else(missing)?;
    let definitions = visit.store().head().definitions;
    let table = definitions.current(name).ok_or_else(missing)?;
    let columns = visit.rows(COLUMNS, &names, ROWS_MAX).await?;
    let named = |is_key: bool| -> Vec<&str> {
        columns.iter().filter(|column| column.is("is_key") == is_key).map(|column| column.text("column_name")).collect()
    };
    let (key, others) = (named(true), named(false));
    let history =
        History { visit, definitions: &definitions, table, key: &key, others: &others, horizon: row.number("horizon") };
    let history = if key.is_empty() {
        html! {}
    } else {
        history.section().await
    };
    let (lineage, currency) = (lineage(visit, row).await?, currency(visit, row).await?);
    let skipped = if table.history().is_some() {
        skipped(visit, name).await
    } else {
        html! {}
    };
    // As in SHOW CREATE, the options are for those who may see the definition.
    let rule = row.get("definition").and_then(|_| merging::rule(table, &others));
    Ok(html! {
        header.title {
            h1 { bdi { (name) } " " (parts::badge("plain", table.noun())) }
            @if let Some(meaning) = row.get("meaning") { p.muted { (parts::words(meaning)) } }
        }
        @if let Some(why) = row.get("stalled_because") { p.notice.bad #stalled { "Some reads of it fail: " (why) } }
        div.split.even {
            div.card.flush { (column_table(&columns)) }
            section.card.stack aria-label="About" {
                dl.facts {
                    (currency)
                    (lineage)
                    (parts::fact("Merge rule", rule))
                    (parts::fact("Definition", row.get("definition").map(parts::code)))
                }
                p { a href=(sql::link(visit, &format!("SELECT * FROM {} LIMIT 100", in_sql(name)), "")) { "Query it" } }
            }
        }
        (skipped)
        (history)
    })
}

fn column_table(columns: &Grid) -> Markup {
    html! {
        table.data.prose #columns {
            thead { tr { @for name in ["Column", "Type", "Meaning"] { th scope="col" { (name) } } } }
            tbody {
                @for column in columns.iter() {
                    tr {
                        td { bdi { (column.text("column_name")) } @if column.is("is_key") { " " (parts::badge("info", "key")) } }
                        td { code { (column.text("data_type")) } }
                        td.meaning { (parts::words(column.text("meaning"))) }
                    }
                }
            }
        }
    }
}

async fn lineage(visit: &Visit, own: Row<'_>) -> Result<Markup> {
    let all = visit.rows(LINEAGE, &[json!(name_of(own).to_string())], ROWS_MAX).await?;
    let links = |is_wanted: &dyn Fn(Row) -> bool| {
        let names: Vec<TableName> = all.iter().filter(|row| is_wanted(*row)).map(name_of).collect();
        (!names.is_empty())
            .then(|| html! { @for (place, name) in names.iter().enumerate() { @if place > 0 { ", " } (link(name)) } })
    };
    let (sources, registers) = (own.list("derived_from"), own.list("registers"));
    Ok(html! {
        (parts::fact("Derived from", links(&|row| sources.contains(&name_of(row).to_string()))))
        @if registers != sources { (parts::fact("Registers", links(&|row| registers.contains(&name_of(row).to_string())))) }
        (parts::fact("Used by", links(&|row| row.is("is_derived"))))
    })
}

/// A commit may change only a definition, and an event need not change a state table. So its changes are searched backwards.
async fn last_change(visit: &Visit, row: Row<'_>, last_commit: i64) -> Result<Option<i64>> {
    let (name, horizon, mut span) = (quoted_text(&name_of(row).qualified()), row.number("horizon").unwrap_or(1), 1_i64);
    loop {
        let after = Some(last_commit.saturating_sub(span)).filter(|after| *after >= horizon).unwrap_or(0);
        // Within one commit any row tells, which spares reading a large load.
        let last = if span == 1 && after > 0 { "_commit" } else { "max(_commit)" };
        let found = visit.rows(&format!("SELECT {last} AS last FROM changes({name}, {after}) LIMIT 1"), &[], 1).await?;
        let last = found.iter().find_map(|row| row.number("last"));
        if last.is_some() || after == 0 {
            return Ok(last);
        }
        span = span.saturating_mul(LOOK_GROWTH);
    }
}

/// When its data changed, how far its files are behind that, and how far back it goes.
async fn currency(visit: &Visit, row: Row<'_>) -> Result<Markup> {
    let last_commit = row.number("last_commit");
    let changed = match row.text("kind") {
        "view" => None,
        _ => last_change(visit, row, last_commit.unwrap_or(0)).await.ok(),
    };
    let never = if row.get("horizon").is_some() { "Not since its horizon" } else { "Never" };
    let mut times = Vec::new();
    for commit in [changed.flatten(), last_commit.filter(|_| changed != Some(last_commit)), row.number("horizon")] {
        times.push(match commit {
            Some(commit) => Some(html! { (time_of(visit, commit).await?) ", in commit " (commit) }),
            None => None,
        });
    }
    let files = lag(row).map(|lag| html! { (lag) @if let Some(freshness) = row.get("freshness") { " " span.meta { "freshness " (freshness) } } });
    let horizon = times[2].as_ref().map_or(
        html! { "None. All of its history is kept." },
        |time| html! { (time) ". What came before was retired." },
    );
    Ok(html! {
        (parts::fact("Last changed", changed.map(|_| times[0].clone().unwrap_or(html! { (never) }))))
        (parts::fact("Last commit", times[1].clone()))
        (parts::fact("Files", files))
        (parts::fact("Horizon", (row.text("kind") != "view" || row.get("horizon").is_some()).then_some(horizon)))
    })
}

async fn skipped(visit: &Visit, name: &TableName) -> Markup {
    let query = format!(
        "SELECT register, commit, seq, error FROM system.skipped WHERE table_name = {} ORDER BY commit DESC, seq DESC",
        quoted_text(&name.to_string())
    );
    match visit.rows(&query, &[], SKIPPED_SHOWN).await {
        Ok(events) if events.rows.is_empty() => html! {},
        Ok(events) => html! {
            section #skipped {
                h2 { "Skipped events" }
                p.muted {
                    "It could not process these, so its rows lack them."
                    @if events.is_cut { " These are the latest " (events.rows.len()) ". " a href=(sql::link(visit, &query, "")) { "Show them all" } }
                }
                div.card.flush { (values::table("Skipped events", &events)) }
            }
        },
        Err(error) => parts::problem(&error),
    }
}
