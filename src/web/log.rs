//! The decision log, and one proposal's way from read to carrying out.

use asofdb_catalog::model::error::Result;
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::layout::Section;
use super::parts;
use super::visit::Visit;
use crate::grid::{Grid, Row};

const PAGE_ROWS: usize = 50;
const STATUSES: [&str; 6] = ["approved", "rejected", "withdrawn", "superseded", "expired", "erased"];
const CLOSED: &str = "
    SELECT proposal_id, proposer, kind, subject, status, cardinality(read_ids) AS reads, proposed_at, closed_by, closed_at,
           left(note, 300) AS note, accept_changed, carried_out_by, carried_out_at
    FROM system.inbox
    WHERE status <> 'open' AND $1 IN (status, '') AND proposal_id < $2
      AND strpos(lower(concat_ws(' ', subject, kind, proposer, closed_by, carried_out_by, reason, rule, note, payload)), lower($3)) > 0
    ORDER BY proposal_id DESC LIMIT 51";

pub(super) async fn page(visit: Visit) -> Response {
    visit.show(Section::Log, "Decisions", content(&visit).await)
}

async fn content(visit: &Visit) -> Result<Markup> {
    let [search, status] = ["search", "status"].map(|name| visit.fields.get(name).unwrap_or_default());
    let before = visit.fields.number("before").unwrap_or(i64::MAX);
    let closed = visit.rows(CLOSED, &[json!(status), json!(before), json!(search.trim())], PAGE_ROWS).await?;
    Ok(html! {
        header.title { h1 { "Decisions" } p.muted { "Every proposal that is no longer open, newest first." } }
        form.controls role="search" action="/log" {
            label.wide { "Search" input type="search" name="search" value=(search) placeholder="Subject, person, reason or note"; }
            label {
                "Outcome"
                select name="status" {
                    option value="" { "any" }
                    @for name in STATUSES { option selected[name == status] { (name) } }
                }
            }
            button { "Search" }
        }
        @if closed.rows.is_empty() {
            div.card.empty { h2 { "No decisions" @if !(search.is_empty() && status.is_empty()) { " match" } @else { " yet" } } }
        } @else {
            ul.card.list { @for row in closed.iter() { li { (entry(row)) } } }
        }
        @if let Some(last) = closed.iter().next_back().filter(|_| closed.is_cut) {
            p { a href=(parts::link("/log", &[("search", search), ("status", status), ("before", last.text("proposal_id"))])) { "Earlier decisions" } }
        }
    })
}

fn entry(row: Row) -> Markup {
    html! {
        a.entry href={ "/proposals/" (row.text("proposal_id")) } {
            span.lead {
                strong { bdi { (row.text("subject")) } } code { (row.text("kind")) } (parts::status(row.text("status")))
                @if row.is("accept_changed") { (parts::badge("warn", "changes accepted")) }
                span.meta { "No. " (row.text("proposal_id")) }
            }
            @if let Some(note) = row.get("note") { span.reason { bdi { (note) } } }
            ol.steps.across {
                (step(true, "Read", html! { (parts::count(row.text("reads").parse().unwrap_or(0), "read")) " cited" }))
                (later_steps(row))
            }
        }
    }
}

fn step(is_done: bool, what: &str, detail: Markup) -> Markup {
    html! { li.done[is_done] { strong { (what) } span.meta { (detail) } } }
}

/// From the proposal on. `row` is of the inbox.
fn later_steps(row: Row) -> Markup {
    let by = |what: &str, who: &str, stamp: &str| {
        let what = row.get(who).map_or(what.to_owned(), |name| format!("{what} by {name}"));
        let commit = row.get(&format!("{stamp}_commit"));
        step(
            true,
            &what,
            html! { (parts::time(row.text(&format!("{stamp}_at")))) @if let Some(commit) = commit { " · commit " (commit) } },
        )
    };
    let status = row.text("status");
    let closing: String = status.chars().take(1).flat_map(char::to_uppercase).chain(status.chars().skip(1)).collect();
    html! {
        (by("Proposed", "proposer", "proposed"))
        @if status == "open" { (step(false, "Decision", html! { "waiting" })) } @else { (by(&closing, "closed_by", "closed")) }
        @if row.get("carried_out_by").is_some() {
            (by("Carried out", "carried_out_by", "carried_out"))
        } @else if status == "approved" && !row.is("has_lapsed") {
            (step(false, "Carrying out", html! { "waiting" }))
        }
    }
}

/// `reads` is of `evidence`.
pub(super) fn timeline(row: Row, reads: Option<&Grid>) -> Markup {
    html! {
        ol.steps {
            @for read in reads.into_iter().flat_map(Grid::iter) {
                @let count = read.text("row_count").parse().map_or("what you cannot see".to_owned(), |rows| parts::count(rows, "row"));
                @let what = format!("Read {count}");
                (step(true, &what, html! { (parts::time(read.text("read_at"))) " · as of commit " (read.text("at_commit")) }))
            }
            (later_steps(row))
        }
    }
}
