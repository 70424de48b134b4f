//! What a proposal says for itself, and what it does.

use asofdb_catalog::definitions::proposal_kind::CHANGE;
use maud::{Markup, html};

use crate::grid::Row;
use crate::web::visit::Visit;
use crate::web::zone::Zone;
use crate::web::{parts, sql};

const WRITTEN_ROWS_MAX: usize = 100;

/// `kind` is the row of `system.proposal_kinds` that the proposal is judged by.
pub(super) fn facts(zone: &Zone, row: Row, kind: Option<Row>, holds: Option<bool>) -> Markup {
    let of_kind = |column| kind?.get(column);
    let conditions: Vec<&str> = of_kind("holds_while").into_iter().chain(row.get("holds_while")).collect();
    let approvals = row.get("approvals_needed").filter(|count| *count != "1").map(|count| {
        let names = row.list("approvers");
        html! { (names.len()) " of " (count) @if !names.is_empty() { ": " bdi { (names.join(", ")) } } }
    });
    // The notes of other decisions are on the timeline, with their writers.
    let is_decided = matches!(row.text("status"), "approved" | "rejected");
    let verdict =
        holds.map(|holds| if holds { parts::badge("good", "true now") } else { parts::badge("bad", "not true now") });
    html! {
        dl.facts {
            (parts::fact("Kind", of_kind("comment").map(parts::words)))
            (parts::fact("Reason", Some(parts::words(row.get("reason").unwrap_or("None was given.")))))
            (parts::fact("Rule", row.get("rule").map(parts::words)))
            (parts::fact(if row.text("kind") == CHANGE { "Statement" } else { "Payload" }, row.get("payload").map(parts::code)))
            (parts::fact("Holds while", (!conditions.is_empty()).then(|| html! { @for sql in &conditions { (parts::code(sql)) } @if let Some(verdict) = verdict { (verdict) } })))
            (parts::fact("Approving runs", of_kind("carry_out").map(parts::code)))
            (parts::fact("Approvals", approvals))
            (parts::fact("Agent's owner", row.get("agent_owner").map(parts::words)))
            (parts::fact("Agent's version", row.get("agent_version").map(parts::words)))
            (parts::fact("Expires", row.get("expires_at").map(|time| zone.time(time))))
            (parts::fact("Supersedes", row.get("supersedes").map(|id| html! { a href={ "/proposals/" (id) } { "Proposal " (id) } })))
            (parts::fact("Decision note", row.get("note").filter(|_| is_decided).map(parts::words)))
            (parts::fact("Decider's identity", row.get("decided_identity").filter(|_| is_decided).map(parts::words)))
            (parts::fact("Changes", row.is("accept_changed").then(|| parts::words("It was approved whether or not its evidence had changed."))))
        }
    }
}

/// What the server found when it tried a proposed change.
pub(super) fn change(row: Row, check: Option<Row>) -> Markup {
    let (then, now) =
        (row.get("dry_run").filter(|text| !text.is_empty()), check.and_then(|check| check.get("dry_run")));
    let tone = |line: &str| {
        [('+', "good"), ('-', "bad")].into_iter().find(|(mark, _)| line.starts_with(*mark)).map(|(_, tone)| tone)
    };
    html! {
        section.card.stack {
            h2 { "The change" }
            @if !row.text("diff").is_empty() {
                code.block #diff { @for line in row.text("diff").lines() { span.line.(tone(line).unwrap_or_default()) { (line) } } }
            }
            dl.facts {
                (parts::fact("Dry run now", now.filter(|now| then.is_some_and(|then| then != *now)).map(parts::words)))
                (parts::fact("Dry run", then.map(parts::words)))
            }
            p.meta { "An admin's approval runs exactly this, and is refused if a definition has changed since." }
        }
    }
}

pub(super) async fn written(visit: &Visit, id: i64) -> Markup {
    let query = format!("SELECT * FROM carried_out_rows({id}) ORDER BY seq");
    match visit.rows(&query, &[], WRITTEN_ROWS_MAX).await {
        Ok(rows) => html! {
            @if rows.rows.is_empty() { p.meta { "It wrote no rows, or they have been erased or retired." } }
            dl.facts {
                @for row in rows.iter() {
                    (parts::fact(row.get("table_name").unwrap_or("A table that you cannot read"), Some(parts::code(row.get("data").unwrap_or("…")))))
                }
            }
            @if rows.is_cut { p.meta { "These are the first " (rows.rows.len()) ". " a href=(sql::link(visit, &query, "")) { "Show them all" } } }
        },
        Err(error) => parts::problem(&error),
    }
}
