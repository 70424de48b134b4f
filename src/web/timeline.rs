//! One proposal's way from read to carrying out.

use maud::{Markup, html};

use super::parts;
use super::zone::Zone;
use crate::grid::{Grid, Row};

/// More are told as one step.
const READS_MAX: usize = 3;

fn step(is_done: bool, what: &str, detail: Markup) -> Markup {
    html! { li.done[is_done] { strong { (what) } span.meta { (detail) } } }
}

/// One that did not close the proposal, or was undone. `row` is of `system.decisions`.
fn earlier_decision(zone: &Zone, row: Row) -> Markup {
    let what = match row.text("decision") {
        "approved" => format!("Approved by {}", row.text("decided_by")),
        "revoked" => format!("Approval taken back by {}", row.text("decided_by")),
        _ => "Opened again".to_owned(),
    };
    let note = html! { @if let Some(note) = row.get("note") { " · " (parts::words(note)) } };
    step(true, &what, html! { (zone.time(row.text("_recorded_at"))) " · commit " (row.text("_commit")) (note) })
}

/// From the proposal on. `row` is of the inbox, and `between` comes before its closing.
fn later_steps(zone: &Zone, row: Row, between: Markup) -> Markup {
    let by = |what: &str, who: &str, stamp: &str| {
        let what = row.get(who).map_or(what.to_owned(), |name| format!("{what} by {name}"));
        let commit = row.get(&format!("{stamp}_commit"));
        step(
            true,
            &what,
            html! { (zone.time(row.text(&format!("{stamp}_at")))) @if let Some(commit) = commit { " · commit " (commit) } },
        )
    };
    let status = row.text("status");
    let closing: String = status.chars().take(1).flat_map(char::to_uppercase).chain(status.chars().skip(1)).collect();
    html! {
        (by("Proposed", "proposer", "proposed"))
        (between)
        @if status == "open" { (step(false, "Decision", html! { "waiting" })) } @else { (by(&closing, "closed_by", "closed")) }
        @if row.get("carried_out_by").is_some() {
            (by("Carried out", "carried_out_by", "carried_out"))
        } @else if status == "approved" && !row.is("has_lapsed") && !row.is("is_erased") {
            (step(false, "Carrying out", html! { "waiting" }))
        }
    }
}

/// For a list. `row` also has the number of its `reads`.
pub(super) fn across(zone: &Zone, row: Row) -> Markup {
    html! {
        ol.steps.across {
            (step(true, "Read", html! { (parts::count(row.number("reads").unwrap_or(0), "read")) " cited" }))
            (later_steps(zone, row, html! {}))
        }
    }
}

/// `reads` is of `evidence`, and `decisions` has the latest first.
pub(super) fn down(zone: &Zone, row: Row, reads: Option<&Grid>, decisions: &Grid) -> Markup {
    let earlier = decisions.iter().rev().filter(|decision| decision.get("_commit") != row.get("closed_commit"));
    let reads: Vec<Row> = reads.into_iter().flat_map(Grid::iter).collect();
    let when = |read: &Row| html! { (zone.time(read.text("read_at"))) " · at commit " (read.text("at_commit")) };
    let earliest = reads.iter().min_by_key(|read| read.number::<i64>("read_id"));
    html! {
        ol.steps {
            @if let Some(first) = earliest.filter(|_| reads.len() > READS_MAX) {
                (step(true, &format!("Read {} times", reads.len()), html! { "from " (when(first)) }))
            } @else {
                @for read in &reads {
                    @let count = read.number("row_count").map_or("what you cannot see".to_owned(), |rows| parts::count(rows, "row"));
                    (step(true, &format!("Read {count}"), when(read)))
                }
            }
            (later_steps(zone, row, html! { @for decision in earlier { (earlier_decision(zone, decision)) } }))
        }
    }
}
