//! One proposal: what has changed, its case, the form that decides it, and its evidence.

mod case;
pub(super) mod decide;
pub(super) mod export;
mod form;
pub(super) mod several;

use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use axum::extract::Path;
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::evidence::{self, Evidence};
use super::layout::Section;
use super::visit::Visit;
use super::{inbox, parts, plain_words, timeline};
use crate::grid::{Grid, Row};
use form::Shown;

const PROPOSAL: &str = "
    SELECT *, status = 'approved' AND carried_out_commit IS NULL AND expires_at <= now() AS has_lapsed
    FROM system.inbox WHERE proposal_id = ?";

const DECISIONS: &str = "
    SELECT decision, decided_by, note, _commit, _recorded_at FROM system.decisions
    WHERE proposal_id = ? AND _commit > ? ORDER BY _commit DESC";
const DECISIONS_MAX: usize = 1_000;

fn number(id: &str) -> Result<i64> {
    id.parse().map_err(|_| Error::not_found("There is no such proposal."))
}

pub(super) async fn page(Path(id): Path<String>, visit: Visit) -> Response {
    match content(&visit, &id, None).await {
        Ok((section, content)) => visit.show(section, &format!("Proposal {id}"), Ok(content)),
        Err(error) => visit.failure(&error),
    }
}

async fn content(visit: &Visit, id: &str, refused: Option<&Error>) -> Result<(Section, Markup)> {
    let (id, commit, time) = (number(id)?, visit.store().head().commit, visit.store().now());
    let found = visit.rows(PROPOSAL, &[json!(id)], 1).await?;
    let row =
        found.iter().next().ok_or_else(|| Error::not_found(format!("There is no proposal {id} that you can see.")))?;
    let kind = "SELECT * FROM system.proposal_kinds VERSION AS OF ? WHERE name = ?";
    let kind = visit.rows(kind, &[json!(row.text("proposed_commit")), json!(row.text("kind"))], 1).await?;
    let kind = kind.iter().next();
    let made = json!(row.number::<i64>("proposed_commit"));
    let decisions = visit.rows(DECISIONS, &[json!(id), made], DECISIONS_MAX).await?;
    let reads = evidence::reads(visit, id).await;
    let (is_open, is_change) = (row.text("status") == "open", row.text("kind") == CHANGE);
    let goes_by_kind = kind.is_some_and(|kind| kind.get("holds_while").is_some());
    let check = match is_open {
        true => visit.rows(&format!("SELECT * FROM check_proposal({id})"), &[], 1).await.ok(),
        false => None,
    };
    let check = check.as_ref().and_then(|check| check.iter().next());
    let is_of_past =
        |reads: &Grid| !reads.rows.is_empty() && reads.iter().all(|read| read.get("changed_since").is_none());
    let has_changed = reads.as_ref().is_ok_and(|reads| reads.iter().any(|read| read.is("changed_since")));
    let shown = Shown {
        commit: commit.max(CommitId(row.number("proposed_commit").unwrap_or_default())),
        time,
        holds: check.and_then(|check| check.number("holds")),
        has_changed: has_changed || (is_change && check.is_some_and(|check| check.is("changed_since"))),
        is_unsure: (!goes_by_kind && reads.as_ref().ok().is_none_or(is_of_past))
            || reads.as_ref().is_ok_and(|reads| reads.iter().any(|read| read.is("erased") && !goes_by_kind))
            || refused.is_some_and(plain_words::offers_box),
        goes_by_kind,
        is_stale: check.is_some_and(|check| check.get("stale_because").is_some()),
        is_blind: check.is_some_and(|check| check.get("blind_because").is_some()),
        barred_because: check.and_then(|check| check.get("cannot_decide_because")),
    };
    let (changes, evidence) = match &reads {
        Ok(reads) => Evidence::of(visit, id, row).sections(reads).await,
        Err(error) => (html! {}, html! { p.notice { (plain_words::of(error)) } }),
    };
    let written = match row.get("carried_out_commit").is_some() && !is_change {
        true => Some(case::written(visit, id).await),
        false => None,
    };
    let next = if is_open || visit.fields.has("done") { inbox::next_after(visit, id).await? } else { None };
    // After a refusal, what it asks for must be in sight.
    let is_form_first = refused.is_some() || visit.fields.has("unsent");
    let form = form::form(visit, row, &shown);
    let content = html! {
        (way_on(visit, row, next))
        header.title {
            p.meta { "Proposal " (id) " · " code { (row.text("kind")) } }
            h1 { bdi { (row.text("subject")) } " " (parts::status(row.text("status"))) " " (parts::risk(row.get("risk"))) }
        }
        @if let Some(error) = refused { (parts::problem(&decide::refusal_words(error))) }
        @else if visit.fields.has("unsent") { p.notice.warn #unsent { "Your decision was not recorded, as your sign-in had ended." } }
        (notices(row, check, &shown))
        (changes)
        @if is_form_first { (form) }
        div.split {
            div.stack {
                section.card.stack { h2 { "The case" } (case::facts(&visit.zone, row, kind, shown.holds)) }
                @if is_change { (case::change(row, check)) } @else { section #evidence { h2 { "Evidence" } (evidence) } }
                @if let Some(written) = written { section.card.stack #written { h2 { "What carrying it out wrote" } (written) } }
            }
            div.stack.beside {
                @if !is_form_first { (form) }
                section.card { h2 { "Timeline" } (timeline::down(&visit.zone, row, reads.as_ref().ok(), &decisions)) }
                (export::button(visit, row))
            }
        }
    };
    Ok((if is_open { Section::Inbox } else { Section::Log }, content))
}

/// Back to the inbox as it was filtered, or on to the next. It tells how things stand, since a link could claim any decision.
fn way_on(visit: &Visit, row: Row, next: Option<Markup>) -> Markup {
    let back = html! { a #back href=(parts::link("/", &visit.fields.named(&inbox::FILTERS))) { "Back to the inbox" } };
    html! {
        @if visit.fields.has("done") {
            p.notice.way #done role="status" {
                span { "Proposal " (row.text("proposal_id")) " is " (row.text("status")) "." }
                @if let Some(next) = next { (next) } @else { span { "No other one waits for you here." } }
                (back)
            }
        } @else if row.text("status") == "open" {
            p.way.meta { (back) @if let Some(next) = next { (next) } }
        }
    }
}

fn notices(row: Row, check: Option<Row>, shown: &Shown) -> Markup {
    let checked = |column| check?.get(column);
    let (lag, approvers) = (check.and_then(|check| check.number::<f64>("source_lag_seconds")), row.list("approvers"));
    html! {
        @if let Some(why) = checked("stale_because") { p.notice.bad #stale-change { (plain_words::of(&why)) } }
        @else if row.text("kind") == CHANGE && shown.has_changed { p.notice.warn #stale-change { "It would no longer do what it did when it was proposed." } }
        @if let Some(why) = checked("blind_because") { p.notice.warn #lag { (why) } }
        @else if let Some(lag) = lag { p.meta #lag { "It rests on a source that is " (format!("{lag:.1}")) " seconds behind." } }
        @if row.is("is_erased") { p.notice.warn { "An erasure has taken some of its words" @if row.get("carried_out_commit").is_none() { ", so it can never be approved or carried out" } "." } }
        @if row.is("has_lapsed") { p.notice.warn { "It expired before it was carried out, and now never will be." } }
        @if row.text("status") == "open" && !approvers.is_empty() {
            p.notice #another {
                "Approved by " bdi { (parts::listed(&approvers)) } ". Another person must approve too"
                @if approvers.len() >= row.number("approvals_needed").unwrap_or(1) { ", as the agent's owner or whoever made its token cannot do so alone" }
                "."
            }
        }
    }
}
