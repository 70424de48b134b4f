//! One proposal: its case, its evidence then and now, and the form that decides it.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::{PrincipalKind, Privilege, Securable};
use asofdb_sql::decision_trail::propose::CHANGE;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde_json::json;

use super::layout::{self, Section};
use super::visit::Visit;
use super::{compare, log, parts};
use crate::grid::{Grid, Row};
use crate::net::app::refusal;

const READS_AT_ONCE: usize = 10;

fn number(id: &str) -> Result<i64> {
    id.parse().map_err(|_| Error::not_found("There is no such proposal."))
}

pub(super) async fn page(Path(id): Path<String>, visit: Visit) -> Response {
    match content(&visit, &id, None).await {
        Ok((section, content)) => visit.show(section, &format!("Proposal {id}"), Ok(content)),
        Err(error) => visit.failure(&error),
    }
}

pub(super) async fn decide(Path(id): Path<String>, visit: Visit) -> Response {
    let outcome = async {
        let (id, note) = (number(&id)?, json!(visit.fields.get("note")));
        match visit.fields.get("decision") {
            Some("approve") => {
                let accepts = visit.fields.get("accept_changed").is_some();
                visit.rows("CALL system.approve(?, ?, ?)", &[json!(id), note, json!(accepts)], 1).await?
            }
            Some("reject") => visit.rows("CALL system.reject(?, ?)", &[json!(id), note], 1).await?,
            _ => return Err(Error::invalid("Choose to approve or to reject.")),
        };
        Ok(id)
    };
    match outcome.await {
        Ok(id) => Redirect::to(&format!("/proposals/{id}")).into_response(),
        Err(error) => match content(&visit, &id, Some(&error)).await {
            Ok((section, content)) => refusal(&error, layout::page(&visit, Some(section), "Not decided", content)),
            Err(_) => visit.failure(&error),
        },
    }
}

async fn content(visit: &Visit, id: &str, refused: Option<&Error>) -> Result<(Section, Markup)> {
    let id = number(id)?;
    let found = visit.rows("SELECT * FROM system.inbox WHERE proposal_id = ?", &[json!(id)], 1).await?;
    let row =
        found.iter().next().ok_or_else(|| Error::not_found(format!("There is no proposal {id} that you can see.")))?;
    let reads =
        visit.rows(&format!("SELECT * FROM evidence({id}) ORDER BY position"), &[], Limits::CITED_READS_MAX).await;
    let is_open = row.text("status") == "open";
    let check = match is_open && row.get("holds_while").is_some() {
        true => visit.rows(&format!("SELECT holds FROM check_proposal({id})"), &[], 1).await.ok(),
        false => None,
    };
    let holds = check.and_then(|check| Some(check.iter().next()?.is("holds")));
    let has_changed = reads.as_ref().is_ok_and(|reads| reads.iter().any(|read| read.is("changed_since")));
    let evidence = match &reads {
        Ok(reads) => evidence(visit, id, reads).await,
        Err(error) => parts::problem(error),
    };
    let content = html! {
        header.title {
            p.meta { "Proposal " (id) " · " code { (row.text("kind")) } }
            h1 { bdi { (row.text("subject")) } " " (parts::status(row.text("status"))) " " (parts::risk(row.get("risk"))) }
        }
        @if let Some(error) = refused { (parts::problem(error)) }
        div.split {
            section.card.stack { h2 { "The case" } (case(row, holds)) }
            section.card { h2 { "Timeline" } (log::timeline(row, reads.as_ref().ok())) }
        }
        @if row.text("kind") == CHANGE { (change(row)) } @else { section { h2 { "Evidence" } (evidence) } }
        @if is_open { (form(visit, row, holds, has_changed, reads.is_err() || refused.is_some())) }
    };
    Ok((if is_open { Section::Inbox } else { Section::Log }, content))
}

fn case(row: Row, holds: Option<bool>) -> Markup {
    let verdict =
        holds.map(|holds| if holds { parts::badge("good", "true now") } else { parts::badge("bad", "not true now") });
    html! {
        dl.facts {
            (parts::fact("Reason", Some(parts::words(row.get("reason").unwrap_or("None was given.")))))
            (parts::fact("Rule", row.get("rule").map(parts::words)))
            (parts::fact(if row.text("kind") == CHANGE { "Statement" } else { "Payload" }, row.get("payload").map(parts::code)))
            (parts::fact("Holds while", row.get("holds_while").map(|sql| html! { (parts::code(sql)) @if let Some(verdict) = verdict { (verdict) } })))
            (parts::fact("Expires", row.get("expires_at").map(parts::time)))
            (parts::fact("Supersedes", row.get("supersedes").map(|id| html! { a href={ "/proposals/" (id) } { "Proposal " (id) } })))
            (parts::fact("Decision note", row.get("note").map(parts::words)))
            (parts::fact("Changes", row.is("accept_changed").then(|| parts::words("It was approved whether or not its evidence had changed."))))
        }
    }
}

/// What the server found when it tried a proposed change.
fn change(row: Row) -> Markup {
    let tone = |line: &str| {
        [('+', "good"), ('-', "bad")].into_iter().find(|(mark, _)| line.starts_with(*mark)).map(|(_, tone)| tone)
    };
    html! {
        section.card.stack {
            h2 { "The change" }
            @if !row.text("diff").is_empty() {
                code.block #diff { @for line in row.text("diff").lines() { span.line.(tone(line).unwrap_or_default()) { (line) } } }
            }
            dl.facts { (parts::fact("Dry run", row.get("dry_run").filter(|text| !text.is_empty()).map(parts::words))) }
            p.meta { "An admin's approval runs exactly this, and is refused if a definition has changed since." }
        }
    }
}

async fn evidence(visit: &Visit, id: i64, reads: &Grid) -> Markup {
    let skipped = visit.fields.get("skip").and_then(|count| count.parse().ok()).unwrap_or(0).min(reads.rows.len());
    let mut shown = Vec::new();
    for read in reads.iter().skip(skipped).take(READS_AT_ONCE).collect::<Vec<_>>() {
        let rows = async |function: &str| {
            visit
                .rows(&format!("SELECT * FROM {function}({id}, {})", read.text("position")), &[], Limits::KEPT_ROWS_MAX)
                .await
        };
        let now =
            if read.is("changed_since") && !read.is("erased") { Some(rows("evidence_rows_now").await) } else { None };
        shown.push((read, rows("evidence_rows").await, now));
    }
    let next = skipped + READS_AT_ONCE;
    html! {
        @if reads.rows.is_empty() { p.notice.warn { "This proposal cites nothing." } }
        @for (read, then, now) in shown {
            article.card.stack {
                p.lead {
                    strong { "Read " (read.text("position")) }
                    @if read.is("erased") { (parts::badge("warn", "erased")) }
                    @else if read.is("changed_since") { (parts::badge("warn", "changed since")) } @else { (parts::badge("good", "unchanged")) }
                    @if read.is("reproduced") { (parts::badge("plain", "verified against history")) } @else { (parts::badge("warn", "not verified against history")) }
                    @if read.is("is_cut") { (parts::badge("warn", "only the first rows were sent")) }
                }
                @if let Some(sql) = read.get("sql") { (parts::code(sql)) }
                @if let Some(values) = read.get("parameters") { p.meta { "With " code { (values) } } }
                (compare::then_and_now(read.text("at_commit"), then, now))
            }
        }
        @if next < reads.rows.len() {
            p { a href={ "?skip=" (next) } { "The next of " (reads.rows.len() - next) " more reads" } }
        }
    }
}

/// With `is_unsure`, the server may refuse an approval for a change that the page has not shown.
fn form(visit: &Visit, row: Row, holds: Option<bool>, has_changed: bool, is_unsure: bool) -> Markup {
    let principal = visit.principal();
    let is_granted = principal.is_admin()
        || principal.granted(Privilege::Approve, Securable::Proposal(row.text("kind").to_owned())).is_some();
    if !is_granted || principal.kind != PrincipalKind::Person || principal.name() == row.text("proposer") {
        return html! { p.notice { "Another person decides this proposal." } };
    }
    let is_change = row.text("kind") == CHANGE;
    let is_stopped = holds.map_or(has_changed, |holds| !holds);
    html! {
        form.card.stack #decide method="post" action={ "/proposals/" (row.text("proposal_id")) } {
            h2 { "Your decision" }
            (visit.guard())
            @match (holds, has_changed) {
                (Some(false), _) => p.notice.bad { "What it relies on is not true now. It cannot be carried out until that is true again." },
                (Some(true), true) => p.notice { "Its evidence has changed, but what it relies on is still true." },
                (None, true) => p.notice.warn { "Its evidence has changed since it was read." },
                _ => {},
            }
            label { "Note" textarea name="note" rows="2" { (visit.fields.get("note").unwrap_or_default()) } }
            @if (is_stopped || is_unsure) && !is_change {
                label.check { input type="checkbox" name="accept_changed"; "Approve in spite of the change. This is recorded." }
            }
            p.actions {
                @if principal.is_admin() || !is_change { button.primary name="decision" value="approve" { "Approve" } }
                button.danger name="decision" value="reject" { "Reject" }
            }
        }
    }
}
