//! One proposal: its case, its evidence then and now, and the form that decides it.

use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Privilege;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde_json::json;

use super::layout::{self, Section};
use super::visit::Visit;
use super::{compare, log, parts};
use crate::grid::{Grid, Row};
use crate::net::app::refusal;

const WRITTEN_ROWS_MAX: usize = 100;
const READS_AT_ONCE: usize = 10;
const COMPARED_ROWS_MAX: usize = 10_000;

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
                let (accepts, seen) =
                    (visit.fields.get("accept_changed").is_some(), visit.fields.number("seen_commit"));
                if accepts && seen.is_none() {
                    return Err(Error::invalid("The form does not say which changes it showed. Look at them again."));
                }
                let [seen_at, password] = ["seen_at", "password"].map(|name| json!(visit.fields.get(name)));
                let arguments = [json!(id), note, json!(accepts), json!(seen), seen_at, password];
                visit.rows("CALL system.approve(?, ?, ?, ?, ?, ?)", &arguments, 1).await?
            }
            Some("reject") => visit.rows("CALL system.reject(?, ?)", &[json!(id), note], 1).await?,
            Some("revoke") => visit.rows("CALL system.revoke_approval(?, ?)", &[json!(id), note], 1).await?,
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

/// How the facts of a proposal stand, as far as the page has shown them.
struct Shown {
    /// All that the page shows is from this commit and this time, or later.
    commit: CommitId,
    time: Timestamp,
    holds: Option<bool>,
    has_changed: bool,
    /// The server may refuse an approval for a change that the page has not shown.
    is_unsure: bool,
    /// Its kind's condition takes the place of its evidence.
    goes_by_kind: bool,
    is_stale: bool,
    /// A source that it rests on is late.
    is_blind: bool,
}

async fn content(visit: &Visit, id: &str, refused: Option<&Error>) -> Result<(Section, Markup)> {
    let store = visit.site.app.engine.store();
    let (id, commit, time) = (number(id)?, store.head().commit, store.now());
    let sql =
        "SELECT *, coalesce(cardinality(approvers), 0) AS approvals, array_to_string(approvers, ', ') AS approved_by,
                      status = 'approved' AND carried_out_commit IS NULL AND expires_at <= now() AS has_lapsed
               FROM system.inbox WHERE proposal_id = ?";
    let found = visit.rows(sql, &[json!(id)], 1).await?;
    let row =
        found.iter().next().ok_or_else(|| Error::not_found(format!("There is no proposal {id} that you can see.")))?;
    let kind = "SELECT * FROM system.proposal_kinds VERSION AS OF ? WHERE name = ?";
    let kind = visit.rows(kind, &[json!(row.text("proposed_commit")), json!(row.text("kind"))], 1).await?;
    let kind = kind.iter().next();
    let reads =
        visit.rows(&format!("SELECT * FROM evidence({id}) ORDER BY position"), &[], Limits::CITED_READS_MAX).await;
    let (is_open, is_change) = (row.text("status") == "open", row.text("kind") == CHANGE);
    let goes_by_kind = kind.is_some_and(|kind| kind.get("holds_while").is_some());
    let has_sources = store.head().definitions.sources(commit).next().is_some();
    let check = match is_open && (is_change || has_sources || goes_by_kind || row.get("holds_while").is_some()) {
        true => visit.rows(&format!("SELECT * FROM check_proposal({id})"), &[], 1).await.ok(),
        false => None,
    };
    let check = check.as_ref().and_then(|check| check.iter().next());
    let is_of_past =
        |reads: &Grid| !reads.rows.is_empty() && reads.iter().all(|read| read.get("changed_since").is_none());
    let has_changed = reads.as_ref().is_ok_and(|reads| reads.iter().any(|read| read.is("changed_since")));
    let shown = Shown {
        commit: commit.max(CommitId(row.text("proposed_commit").parse().unwrap_or_default())),
        time,
        holds: check.filter(|check| check.get("holds").is_some()).map(|check| check.is("holds")),
        has_changed: has_changed || (is_change && check.is_some_and(|check| check.is("changed_since"))),
        is_unsure: (!goes_by_kind && reads.as_ref().ok().is_none_or(is_of_past)) || refused.is_some(),
        goes_by_kind,
        is_stale: check.is_some_and(|check| check.get("stale_because").is_some()),
        is_blind: check.is_some_and(|check| check.get("blind_because").is_some()),
    };
    let lag = check.and_then(|check| check.get("source_lag_seconds")?.parse::<f64>().ok());
    let evidence = match &reads {
        Ok(reads) => evidence(visit, id, reads).await,
        Err(error) => parts::problem(error),
    };
    let written =
        if row.get("carried_out_commit").is_some() && !is_change { Some(written(visit, id).await) } else { None };
    let content = html! {
        header.title {
            p.meta { "Proposal " (id) " · " code { (row.text("kind")) } }
            h1 { bdi { (row.text("subject")) } " " (parts::status(row.text("status"))) " " (parts::risk(row.get("risk"))) }
        }
        @if let Some(error) = refused { (parts::problem(error)) }
        @if let Some(why) = check.and_then(|check| check.get("stale_because")) { p.notice.bad #stale-change { (why) } }
        @else if is_change && shown.has_changed { p.notice.warn #stale-change { "It would no longer do what it did when it was proposed." } }
        @if let Some(why) = check.and_then(|check| check.get("blind_because")) { p.notice.warn #lag { (why) } }
        @else if let Some(lag) = lag { p.meta #lag { "It rests on a source that is " (format!("{lag:.1}")) " seconds behind." } }
        @if row.is("is_erased") { p.notice.warn { "An erasure has taken some of its words" @if row.get("carried_out_commit").is_none() { ", so it can never be approved or carried out" } "." } }
        @if row.is("has_lapsed") { p.notice.warn { "It expired before it was carried out, and now never will be." } }
        div.split {
            section.card.stack { h2 { "The case" } (case(row, kind, shown.holds)) }
            section.card { h2 { "Timeline" } (log::timeline(row, reads.as_ref().ok())) }
        }
        @if is_change { (change(row, check)) } @else { section { h2 { "Evidence" } (evidence) } }
        @if let Some(written) = written { section.card.stack #written { h2 { "What carrying it out wrote" } (written) } }
        (form(visit, row, &shown))
    };
    Ok((if is_open { Section::Inbox } else { Section::Log }, content))
}

async fn written(visit: &Visit, id: i64) -> Markup {
    match visit.rows(&format!("SELECT * FROM carried_out_rows({id}) ORDER BY seq"), &[], WRITTEN_ROWS_MAX).await {
        Ok(rows) => html! {
            @if rows.rows.is_empty() { p.meta { "It wrote no rows, or they have been erased or retired." } }
            dl.facts {
                @for row in rows.iter() {
                    (parts::fact(row.get("table_name").unwrap_or("A table that you cannot read"), Some(parts::code(row.get("data").unwrap_or("…")))))
                }
            }
            @if rows.is_cut { p.meta { "These are the first. " code { "carried_out_rows(" (id) ")" } " gives them all." } }
        },
        Err(error) => parts::problem(&error),
    }
}

/// `kind` is the row of `system.proposal_kinds` that the proposal is judged by.
fn case(row: Row, kind: Option<Row>, holds: Option<bool>) -> Markup {
    let of_kind = |column| kind?.get(column);
    let conditions: Vec<&str> = of_kind("holds_while").into_iter().chain(row.get("holds_while")).collect();
    let approvals = row.get("approvals_needed").filter(|count| *count != "1").map(|count| {
        let names = row.text("approved_by");
        html! { (row.text("approvals")) " of " (count) @if !names.is_empty() { ": " bdi { (names) } } }
    });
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
            (parts::fact("Expires", row.get("expires_at").map(parts::time)))
            (parts::fact("Supersedes", row.get("supersedes").map(|id| html! { a href={ "/proposals/" (id) } { "Proposal " (id) } })))
            (parts::fact("Decision note", row.get("note").map(parts::words)))
            (parts::fact("Changes", row.is("accept_changed").then(|| parts::words("It was approved whether or not its evidence had changed."))))
        }
    }
}

/// What the server found when it tried a proposed change.
fn change(row: Row, check: Option<Row>) -> Markup {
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

async fn evidence(visit: &Visit, id: i64, reads: &Grid) -> Markup {
    let skipped = visit.fields.get("skip").and_then(|count| count.parse().ok()).unwrap_or(0).min(reads.rows.len());
    let mut shown = Vec::new();
    for read in reads.iter().skip(skipped).take(READS_AT_ONCE).collect::<Vec<_>>() {
        let rows = async |function: &str| {
            visit
                .rows(&format!("SELECT * FROM {function}({id}, {})", read.text("position")), &[], COMPARED_ROWS_MAX)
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
                    @if read.is("erased") {
                        @let gap = read.get("erased_rows").filter(|count| *count != "0" && Some(*count) != read.get("row_count"));
                        (parts::badge("warn", &gap.map_or("erased".to_owned(), |count| format!("{count} of {} rows erased", read.text("row_count")))))
                    }
                    @else if read.is("changed_since") { (parts::badge("warn", "changed since")) }
                    @else if read.get("changed_since").is_none() { (parts::badge("warn", "a read of the past")) }
                    @else { (parts::badge("good", "unchanged")) }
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

fn form(visit: &Visit, row: Row, shown: &Shown) -> Markup {
    let (principal, is_open, is_change) = (visit.principal(), row.text("status") == "open", row.text("kind") == CHANGE);
    let has_approvals = row.text("status") == "approved" || row.text("approvals") != "0";
    let can_revoke = has_approvals && row.get("carried_out_commit").is_none();
    let may_decide = principal.may(Privilege::Approve, row.text("kind")) && principal.name() != row.text("proposer");
    if !may_decide || !(is_open || can_revoke) {
        return html! { @if is_open { p.notice { "Another person decides this proposal." } } };
    }
    let is_stopped = shown.is_blind || shown.holds == Some(false) || (shown.has_changed && !shown.goes_by_kind);
    html! {
        form.card.stack id=(if is_open { "decide" } else { "revoke" }) method="post" action={ "/proposals/" (row.text("proposal_id")) } {
            h2 { @if is_open { "Your decision" } @else { "Until it is carried out" } }
            (visit.guard())
            input type="hidden" name="seen_commit" value=(shown.commit);
            input type="hidden" name="seen_at" value=(shown.time);
            @match (shown.holds, shown.has_changed && is_open && !is_change) {
                (Some(false), _) => p.notice.bad { "What it relies on is not true now. It cannot be carried out until that is true again." },
                (Some(true), true) if shown.goes_by_kind => p.notice { "Its evidence has changed, but what it relies on is still true." },
                (_, true) => p.notice.warn { "Its evidence has changed since it was read." },
                _ => {},
            }
            label { "Note" textarea name="note" rows="2" { (visit.fields.get("note").unwrap_or_default()) } }
            @if is_open && is_change && principal.is_admin() && row.text("subject").starts_with("create source ") {
                label { "The source's password" input type="password" name="password" autocomplete="off"; }
            }
            @if is_open && !shown.is_stale && (is_stopped || (shown.is_unsure && !is_change)) {
                label.check { input type="checkbox" name="accept_changed"; "Approve in spite of the change. This is recorded." }
            }
            p.actions {
                @if is_open && (principal.is_admin() || !is_change) { button.primary name="decision" value="approve" { "Approve" } }
                @if is_open { button.danger name="decision" value="reject" { "Reject" } }
                @if can_revoke { button name="decision" value="revoke" { "Take the approval back" } }
            }
        }
    }
}
