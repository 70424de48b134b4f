//! The proposals that wait for a decision.

use std::collections::BTreeSet;

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::Privilege;
use axum::response::Response;
use maud::{Markup, html};

use super::layout::Section;
use super::paging::Page;
use super::parts;
use super::search::Search;
use super::visit::Visit;
use crate::grid::{Grid, Row};

pub(super) const PAGE_ROWS: usize = 100;
/// They follow the visitor to a proposal and back.
pub(super) const FILTERS: [&str; 4] = ["search", "kind", "risk", "proposer"];
/// Begins the name of each proposal's box.
pub(super) const PICK: &str = "pick.";
const GROUPS_MAX: usize = 10_000;
const SEARCHED: &str = "proposal_id, subject, kind, proposer, agent_owner, reason, rule, payload";
const SHOWN: &str =
    "proposal_id, proposer, kind, subject, left(reason, 300) AS reason, risk, proposed_at, expires_at, approvers";

pub(super) async fn page(visit: Visit) -> Response {
    visit.show(Section::Inbox, "Inbox", content(&visit).await)
}

fn search(visit: &Visit) -> Search {
    let fields = &visit.fields;
    Search::for_words(fields.text("search"), SEARCHED)
        .and("kind = ?", fields.get("kind"))
        .and("lower(risk) = lower(?)", fields.get("risk"))
        .and("proposer = ?", fields.get("proposer"))
}

/// A limit on the right to approve shows only on the proposal's own page, or when it is tried.
fn may_decide(visit: &Visit, row: Row) -> bool {
    let principal = visit.principal();
    principal.may(Privilege::Approve, row.text("kind")) && principal.name() != row.text("proposer")
}

/// A link to the visitor's next proposal within the filters. After the last comes the first.
pub(super) async fn next_after(visit: &Visit, id: i64) -> Result<Option<Markup>> {
    let Search { condition, parameters } =
        search(visit).and("array_has(approvers, ?) IS NOT TRUE", Some(visit.principal().name()));
    let sql = format!(
        "SELECT proposal_id, kind, proposer, left(subject, 80) AS subject FROM system.inbox
         WHERE status = 'open' AND proposal_id <> {id} AND {condition} ORDER BY proposal_id < {id}, proposal_id"
    );
    let open = visit.rows(&sql, &parameters, GROUPS_MAX).await?;
    let next = open.iter().find(|row| may_decide(visit, *row));
    Ok(next.map(|row| html! { a #next href=(address(visit, row)) { "Next: " bdi { (row.text("subject")) } } }))
}

fn address(visit: &Visit, row: Row) -> String {
    parts::link(&format!("/proposals/{}", row.text("proposal_id")), &visit.fields.named(&FILTERS))
}

async fn content(visit: &Visit) -> Result<Markup> {
    let (filters, seen_commit) = (visit.fields.named(&FILTERS), visit.store().head().commit);
    let Search { condition, parameters } = search(visit);
    let groups = format!(
        "SELECT kind, lower(risk) AS risk, proposer, sum(count(*)) OVER () AS waiting,
                sum(count(*) FILTER (WHERE {condition})) OVER () AS matching
         FROM system.inbox WHERE status = 'open' GROUP BY 1, 2, 3"
    );
    let groups = visit.rows(&groups, &parameters, GROUPS_MAX).await?;
    let [waiting, matching] =
        ["waiting", "matching"].map(|name| groups.iter().find_map(|row| row.number(name)).unwrap_or(0));
    let page = Page::of(&visit.fields, PAGE_ROWS, matching);
    let sql = format!(
        "SELECT {SHOWN} FROM system.inbox WHERE status = 'open' AND {condition} ORDER BY proposal_id {}",
        page.limit()
    );
    let open = visit.rows(&sql, &parameters, PAGE_ROWS).await?;
    let place = [&filters[..], &visit.fields.named(&["page"])].concat();
    Ok(html! {
        header.title {
            h1 { "Inbox" }
            p.muted role="status" {
                span #waiting data-live {
                    @match waiting { 0 => "No proposals wait", 1 => "1 proposal waits", _ => { (waiting) " proposals wait" } }
                    " for a decision."
                    @if !filters.is_empty() { " " (matching) @if matching == 1 { " matches." } @else { " match." } }
                }
                span #stale .badge.warn hidden { "Not updating: the server does not answer, or your sign-in has ended" }
            }
        }
        @if visit.fields.has("unsent") { p.notice.warn #unsent { "Nothing was decided, as your sign-in had ended. Send it again." } }
        (filter_form(visit, &groups))
        form.stack #several method="post" action="/decide" {
            (visit.guard())
            (parts::hidden(&place))
            input type="hidden" name="seen_commit" value=(seen_commit);
            div #open data-live {
                @if waiting == 0 {
                    div.card.empty { h2 { "Nothing to decide" } p.muted { "New proposals appear here by themselves." } }
                } @else if open.rows.is_empty() {
                    div.card.empty { h2 { "No proposals match" } p { a href="/" { "Show all " (waiting) } } }
                } @else {
                    @if open.iter().any(|row| may_decide(visit, row)) {
                        p.lead.meta {
                            "Tick several to decide them at once."
                            a #pick-all href=(parts::link("/", &[&place[..], &[("picked", "all")]].concat())) data-pick="all" { "Tick all on this page" }
                            a #pick-none href=(parts::link("/", &place)) data-pick="none" { "Tick none" }
                        }
                    }
                    ul.card.list { @for row in open.iter() { (entry(visit, row)) } }
                }
                (page.links("/", &filters))
            }
            div.card.controls #picked {
                label.wide { "Note for each" textarea name="note" rows="1" { (parts::typed(visit.fields.text("note"))) } }
                button.primary.counted name="decision" value="approve" { "Approve" }
                button.danger.counted name="decision" value="reject" { "Reject" }
            }
        }
    })
}

fn filter_form(visit: &Visit, groups: &Grid) -> Markup {
    let choice = |label: &str, name: &str| {
        // What was chosen stays, also when the last of them has been decided.
        let options: BTreeSet<_> =
            groups.iter().filter_map(|row| row.get(name)).chain(visit.fields.get(name)).collect();
        parts::choice(label, name, options, visit.fields.text(name))
    };
    html! {
        form.controls role="search" action="/" {
            label.wide { "Search" input type="search" name="search" value=(visit.fields.text("search")) placeholder="Words of a subject, reason or payload"; }
            (choice("Kind", "kind"))
            (choice("Risk", "risk"))
            (choice("Proposed by", "proposer"))
            button { "Search" }
        }
    }
}

fn entry(visit: &Visit, row: Row) -> Markup {
    let (id, approvers) = (row.text("proposal_id"), row.list("approvers"));
    let name = format!("{PICK}{id}");
    html! {
        li.pickable {
            @if may_decide(visit, row) {
                label.pick {
                    input type="checkbox" id={ "pick-" (id) } name=(name) aria-label={ "Proposal " (id) }
                        checked[visit.fields.has(&name) || visit.fields.has("picked")];
                }
            }
            a.entry id={ "proposal-" (id) } href=(address(visit, row)) {
                span.lead { strong { bdi { (row.text("subject")) } } code { (row.text("kind")) } (parts::risk(row.get("risk"))) }
                @if let Some(reason) = row.get("reason") { span.reason { bdi { (reason) } } }
                span.meta {
                    "No. " (id) " · " (row.text("proposer")) " · " (visit.zone.time(row.text("proposed_at")))
                    @if let Some(end) = row.get("expires_at") { " · expires " (visit.zone.time(end)) }
                    @if !approvers.is_empty() { " · approved by " (parts::listed(&approvers)) ", and needs another person" }
                }
            }
        }
    }
}
