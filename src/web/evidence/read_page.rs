//! All the rows of one cited read, a page at a time.

use asofdb_catalog::model::error::{Error, Result};
use axum::extract::Path;
use axum::response::Response;
use maud::{Markup, html};
use serde_json::json;

use super::compare::{Change, Comparison};
use super::{Evidence, reads};
use crate::grid::Row;
use crate::web::layout::Section;
use crate::web::paging::Page;
use crate::web::visit::Visit;

const PAGE_ROWS: usize = 500;

pub(in crate::web) async fn page(Path((id, position)): Path<(String, String)>, visit: Visit) -> Response {
    match content(&visit, &id, &position).await {
        Ok((section, content)) => visit.show(section, &format!("Read {position} of proposal {id}"), Ok(content)),
        Err(error) => visit.failure(&error),
    }
}

async fn content(visit: &Visit, id: &str, position: &str) -> Result<(Section, Markup)> {
    let missing = || Error::not_found("There is no such read of a proposal that you can see.");
    let id: i64 = id.parse().map_err(|_| missing())?;
    let found = visit.rows("SELECT subject, status FROM system.inbox WHERE proposal_id = ?", &[json!(id)], 1).await?;
    let proposal = found.iter().next().ok_or_else(missing)?;
    let (evidence, reads) = (Evidence::of(visit, id, proposal), reads(visit, id).await?);
    let read = reads.iter().find(|read| read.text("position") == position).ok_or_else(missing)?;
    let rows = evidence.rows(read).await;
    let content = html! {
        header.title {
            p.meta { a #back href=(evidence.address(None, &[])) { "Proposal " (id) ": " bdi { (proposal.text("subject")) } } }
            h1 { "Read " (position) " of " (reads.rows.len()) " " (evidence.badges(read)) }
        }
        article.card.stack {
            (evidence.introduction(read, &rows))
            @if let Ok(rows) = &rows { (table(&evidence, read, &rows.comparison)?) (evidence.footnote(read, rows)) }
        }
    };
    Ok((if proposal.text("status") == "open" { Section::Inbox } else { Section::Log }, content))
}

fn table(evidence: &Evidence, read: Row, comparison: &Comparison) -> Result<Markup> {
    let fields = &evidence.visit.fields;
    let sorts: Vec<Change> =
        Change::ALL.into_iter().filter(|change| !comparison.rows_that(*change).is_empty()).collect();
    let chosen = sorts.iter().copied().find(|change| change.word() == fields.text("show"));
    let rows = chosen.map_or(&comparison.rows[..], |change| comparison.rows_that(change));
    let (page, path) = (
        Page::of(fields, PAGE_ROWS, rows.len()),
        format!("/proposals/{}/reads/{}", evidence.id, read.text("position")),
    );
    Ok(html! {
        @if sorts.len() > 1 {
            p.lead #sorts {
                @for sort in [None].into_iter().chain(sorts.iter().copied().map(Some)) {
                    @let word = sort.map(Change::word);
                    @if sort == chosen { strong { (word.unwrap_or("all")) } }
                    @else { a href=(evidence.address(Some(read), &[("show", word.unwrap_or_default())])) { (word.unwrap_or("all")) } }
                }
            }
        }
        (comparison.table("Rows", rows.iter().skip(page.skipped()).take(page.size))?)
        (page.links(&path, &fields.named(&["now", "show"])))
    })
}
