//! Deciding several proposals from the inbox. Each is checked and recorded by itself, so one refusal stops no other.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use axum::response::Response;
use maud::{Markup, html};

use super::decide::Decision;
use crate::grid::{Grid, Row};
use crate::web::layout::Section;
use crate::web::visit::Visit;
use crate::web::{inbox, parts, plain_words};

pub(in crate::web) async fn decide(visit: Visit) -> Response {
    let visit = Arc::new(visit);
    visit.show(Section::Inbox, "Decided", content(&visit).await)
}

fn picked(visit: &Visit) -> Result<BTreeSet<i64>> {
    let ids: BTreeSet<i64> =
        visit.fields.iter().filter_map(|(name, _)| name.strip_prefix(inbox::PICK)?.parse().ok()).collect();
    match ids.len() {
        1..=inbox::PAGE_ROWS => Ok(ids),
        _ => Err(Error::invalid(format!("Nothing was decided. Tick from 1 to {} proposals.", inbox::PAGE_ROWS))),
    }
}

fn find(proposals: &Grid, id: i64) -> Option<Row<'_>> {
    proposals.iter().find(|row| row.number("proposal_id") == Some(id))
}

async fn content(visit: &Arc<Visit>) -> Result<Markup> {
    let (decision, verb) = match visit.fields.get("decision") {
        Some("approve") => (Decision::ApproveUnseen, "approved"),
        Some("reject") => (Decision::Reject, "rejected"),
        _ => return Err(Error::invalid("Choose to approve or to reject.")),
    };
    let ids = picked(visit)?;
    let listed = ids.iter().map(i64::to_string).collect::<Vec<_>>().join(", ");
    let sql = format!("SELECT proposal_id, kind, subject, status FROM system.inbox WHERE proposal_id IN ({listed})");
    let (before, mut outcomes) = (visit.rows(&sql, &[], ids.len()).await?, Vec::new());
    for id in ids.iter().copied() {
        let is_change = find(&before, id).is_some_and(|row| row.text("kind") == CHANGE);
        let outcome = match decision {
            Decision::ApproveUnseen if is_change => {
                Err(Error::invalid("A change is approved on its own page, which shows what it would do."))
            }
            _ => decision.make(visit, id).await,
        };
        outcomes.push((id, outcome));
    }
    outcomes.sort_by_key(|(_, outcome)| outcome.is_ok());
    let (after, filters) = (visit.rows(&sql, &[], ids.len()).await?, visit.fields.named(&inbox::FILTERS));
    let done = outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).count();
    Ok(html! {
        header.title {
            h1 { "You " (verb) " " (done) " of " (parts::count(ids.len(), "proposal")) }
            p { a #back href=(parts::link("/", &[&filters[..], &visit.fields.named(&["page"])].concat())) { "Back to the inbox" } }
        }
        ul.card.list {
            @for (id, outcome) in &outcomes {
                @let row = find(&after, *id);
                @let note = outcome.as_ref().err().map_or("", |_| visit.fields.text("note"));
                li {
                    a.entry id={ "proposal-" (id) } href=(parts::link(&format!("/proposals/{id}"), &[&filters[..], &[("note", note)]].concat())) {
                        span.lead {
                            @if let Some(row) = row { strong { bdi { (row.text("subject")) } } (parts::status(row.text("status"))) }
                            span.meta { "No. " (id) }
                        }
                        @match outcome {
                            Err(error) => span.notice.bad {
                                @if error.kind() != ErrorKind::OutcomeUnknown { "Not " (verb) ". " }
                                (plain_words::without_box(error))
                            },
                            Ok(()) if row.is_some_and(|row| row.text("status") == "open") => span.notice { "Another person must approve too." },
                            Ok(()) => {},
                        }
                    }
                }
            }
        }
    })
}
