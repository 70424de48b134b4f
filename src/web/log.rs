//! The proposals that are closed, the latest decision first.

use asofdb_catalog::model::error::{Error, Result};
use axum::response::Response;
use chrono::NaiveDate;
use maud::{Markup, html};

use super::layout::Section;
use super::paging::Page;
use super::search::Search;
use super::visit::Visit;
use super::{parts, timeline};
use crate::grid::Row;

const PAGE_ROWS: usize = 50;
const FILTERS: [&str; 4] = ["search", "status", "from", "until"];
const STATUSES: [&str; 6] = ["approved", "rejected", "withdrawn", "superseded", "expired", "erased"];
const SEARCHED: &str = "proposal_id, subject, kind, status, proposer, agent_owner, closed_by, decided_identity, \
                        carried_out_by, reason, rule, note, payload";
const SHOWN: &str =
    "proposal_id, proposer, kind, subject, status, cardinality(read_ids) AS reads, proposed_at, closed_by,
                     closed_at, left(note, 300) AS note, accept_changed, is_erased, carried_out_by, carried_out_at,
                     carried_out_commit IS NULL AND expires_at <= now() AS has_lapsed";

pub(super) async fn page(visit: Visit) -> Response {
    visit.show(Section::Log, "Decisions", content(&visit).await)
}

fn day<'a>(visit: &'a Visit, field: &str) -> Result<Option<&'a str>> {
    match visit.fields.get(field) {
        Some(text) if text.parse::<NaiveDate>().is_err() => {
            Err(Error::invalid(format!("'{text}' is not a date. Write it like 2026-06-30.")))
        }
        given => Ok(given),
    }
}

async fn content(visit: &Visit) -> Result<Markup> {
    let (fields, filters) = (&visit.fields, visit.fields.named(&FILTERS));
    let Search { condition, parameters } = Search::for_words(fields.text("search"), SEARCHED)
        .and("status = ?", fields.get("status"))
        .and("CAST(closed_at AS DATE) >= CAST(? AS DATE)", day(visit, "from")?)
        .and("CAST(closed_at AS DATE) <= CAST(? AS DATE)", day(visit, "until")?);
    let source = format!("FROM system.inbox WHERE status <> 'open' AND {condition}");
    let counted = visit.rows(&format!("SELECT count(*) AS total {source}"), &parameters, 1).await?;
    let total = counted.iter().find_map(|row| row.number("total")).unwrap_or(0);
    let page = Page::of(fields, PAGE_ROWS, total);
    let sql = format!("SELECT {SHOWN} {source} ORDER BY closed_commit DESC, proposal_id DESC {}", page.limit());
    let closed = visit.rows(&sql, &parameters, PAGE_ROWS).await?;
    Ok(html! {
        header.title {
            h1 { "Decisions" }
            p.muted role="status" {
                (parts::count(total, "closed proposal"))
                @if !filters.is_empty() { @if total == 1 { " matches" } @else { " match" } }
                ". The latest decision comes first."
            }
        }
        form.controls role="search" action="/log" {
            label.wide { "Search" input type="search" name="search" value=(fields.text("search")) placeholder="Words of a subject, name, reason or note"; }
            (parts::choice("Outcome", "status", STATUSES, fields.text("status")))
            label { "Decided from" input type="date" name="from" value=(fields.text("from")); }
            label { "Up to and on" input type="date" name="until" value=(fields.text("until")); }
            button { "Search" }
        }
        @if closed.rows.is_empty() {
            div.card.empty {
                @if filters.is_empty() { h2 { "No decisions yet" } } @else { h2 { "No decisions match" } p { a href="/log" { "Show all" } } }
            }
        } @else {
            ul.card.list { @for row in closed.iter() { li { (entry(visit, row)) } } }
        }
        (page.links("/log", &filters))
    })
}

fn entry(visit: &Visit, row: Row) -> Markup {
    html! {
        a.entry href={ "/proposals/" (row.text("proposal_id")) } {
            span.lead {
                strong { bdi { (row.text("subject")) } } code { (row.text("kind")) } (parts::status(row.text("status")))
                @if row.is("accept_changed") { (parts::badge("warn", "changes accepted")) }
                span.meta { "No. " (row.text("proposal_id")) }
            }
            @if let Some(note) = row.get("note") { span.reason { bdi { (note) } } }
            (timeline::across(&visit.zone, row))
        }
    }
}
