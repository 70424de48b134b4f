//! The proposals that wait for a decision.

use asofdb_catalog::model::error::Result;
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::layout::Section;
use super::parts;
use super::visit::Visit;

const PAGE_ROWS: usize = 100;
const OPEN: &str =
    "SELECT proposal_id, proposer, kind, subject, left(reason, 300) AS reason, risk, proposed_at, expires_at,
                           count(*) OVER () AS waiting
                    FROM system.inbox WHERE status = 'open' AND proposal_id > ? ORDER BY proposal_id LIMIT 101";

pub(super) async fn page(visit: Visit) -> Response {
    visit.show(Section::Inbox, "Inbox", content(&visit).await)
}

async fn content(visit: &Visit) -> Result<Markup> {
    let open = visit.rows(OPEN, &[json!(visit.fields.number("after").unwrap_or(0))], PAGE_ROWS).await?;
    let waiting = open.iter().next().map_or("No", |row| row.text("waiting"));
    Ok(html! {
        header.title {
            h1 { "Inbox" }
            p.muted role="status" {
                span #waiting data-live { (waiting) @if waiting == "1" { " proposal waits" } @else { " proposals wait" } " for a decision." }
                span #stale .badge.warn hidden { "Not updating: the server does not answer" }
            }
        }
        div #open data-live {
            @if open.rows.is_empty() {
                div.card.empty { h2 { "Nothing to decide" } p.muted { "New proposals appear here by themselves." } }
            } @else {
                ul.card.list {
                    @for row in open.iter() {
                        li {
                            a.entry id={ "proposal-" (row.text("proposal_id")) } href={ "/proposals/" (row.text("proposal_id")) } {
                                span.lead { strong { bdi { (row.text("subject")) } } code { (row.text("kind")) } (parts::risk(row.get("risk"))) }
                                @if let Some(reason) = row.get("reason") { span.reason { bdi { (reason) } } }
                                span.meta {
                                    "No. " (row.text("proposal_id")) " · " (row.text("proposer")) " · " (parts::time(row.text("proposed_at")))
                                    @if let Some(end) = row.get("expires_at") { " · expires " (parts::time(end)) }
                                }
                            }
                        }
                    }
                }
            }
            @if let Some(last) = open.iter().next_back().filter(|_| open.is_cut) {
                p { a #later href=(parts::link("/", &[("after", last.text("proposal_id"))])) { "Later proposals" } }
            }
        }
    })
}
