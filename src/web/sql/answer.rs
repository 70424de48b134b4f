//! One page of a query's rows, with the points that were read and the ways on.

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_sql::engine::bounded::{Bounds, Gathered, Points};
use maud::{Markup, html};

use super::question::Question;
use crate::grid::Grid;
use crate::web::parts::{self, LINK_BYTES_MAX};
use crate::web::values;
use crate::web::visit::{PAGE_BYTES_MAX, Visit};

const PAGE_ROWS: usize = 500;
/// The server keeps no result, so a later page is found by passing over the earlier rows, up to this size.
const PASSED_BYTES_MAX: usize = 64 << 20;
const RECENT_MICROS: i64 = 1_000_000;

fn after(mut gathered: Gathered, mut skip: usize) -> Result<Grid> {
    for batch in &mut gathered.batches {
        let passed = skip.min(batch.num_rows());
        (*batch, skip) = (batch.slice(passed, batch.num_rows() - passed), skip - passed);
    }
    let grid = values::spelled_out(Grid::new(gathered)?)?;
    match grid.is_cut && grid.rows.is_empty() {
        true => {
            Err(Error::exhausted("These rows are too large for a page, or too far on. Select less, or download them."))
        }
        false => Ok(grid),
    }
}

/// The point at which the same rows can be read again. As of a commit, `now()` is that commit's time, so an old one will not do.
/// Among recent commits a time will not do, as another may be stamped before it and not be visible yet.
async fn pin(visit: &Visit, (head, time): (CommitId, Timestamp), read: Option<CommitId>) -> String {
    let commit = read.unwrap_or(head).max(head);
    let is_old = visit.store().commits().time_of(commit).await.is_ok_and(|made| time.0 - made.0 > RECENT_MICROS);
    let is_last = visit.store().commits().commits_at(&[time.0]).await.is_ok_and(|last| last == [commit]);
    if is_old && is_last { time.to_string() } else { commit.to_string() }
}

fn points_in_words(points: &Points) -> String {
    let commits: Vec<String> = points.commits.iter().map(ToString::to_string).collect();
    let as_of = format!("as of commit{} {}", if commits.len() > 1 { "s" } else { "" }, parts::listed(&commits));
    match (commits.is_empty(), points.spans_commits) {
        (true, false) => String::new(),
        (true, true) => ", read across commits".to_owned(),
        (false, false) => format!(", {as_of}"),
        (false, true) => format!(", read across commits and {as_of}"),
    }
}

pub(super) async fn to(visit: &Visit) -> Result<Markup> {
    let (question, skip) = (Question::of(visit), visit.fields.number::<u32>("skip").unwrap_or(0) as usize);
    let start = (visit.store().head().commit, visit.store().now());
    let bounds = Bounds { rows: skip + PAGE_ROWS, bytes: if skip == 0 { PAGE_BYTES_MAX } else { PASSED_BYTES_MAX } };
    let gathered = question.open(visit).await?.gather(bounds).await?;
    let (points, read) = (points_in_words(&gathered.points), gathered.commit);
    let pin = match question.pin {
        "" if question.is_about_the_present() && start.0 >= CommitId::FIRST => pin(visit, start, read).await,
        given => given.to_owned(),
    };
    let (pinned, grid) = (Question { pin: &pin, ..question }, after(gathered, skip));
    let (count, is_cut) = grid.as_ref().map_or((0, false), |grid| (grid.rows.len(), grid.is_cut));
    let has_pages = is_cut || skip > 0;
    Ok(html! {
        form.lead #answer method="post" action="/sql" {
            (visit.guard())
            (parts::hidden(&pinned.fields()))
            @if grid.is_ok() {
                p.meta role="status" {
                    @if !has_pages { (parts::count(count, "row")) }
                    @else if count == 0 { "No rows after row " (skip) }
                    @else { "Rows " (skip + 1) " to " (skip + count) " of " @if is_cut { "more than " } (skip + count) }
                    (points)
                    @if !question.valid.is_empty() { ", at the business time " (question.valid) }
                }
            }
            @if skip > 0 { button.small #previous-page name="skip" value=(skip.saturating_sub(PAGE_ROWS)) { "Previous" } }
            @if is_cut { button.small #next-page name="skip" value=(skip + count) { "Next" } }
            span.lead.apart {
                button.small name="format" value="csv" formaction="/sql/download" { "Download CSV" }
                button.small name="format" value="xlsx" formaction="/sql/download" { "Download .xlsx" }
            }
        }
        @match &grid { Ok(grid) => div.card.flush { (values::table("Result", grid)) }, Err(error) => (parts::problem(error)) }
        @if has_pages && !question.sql.to_lowercase().contains("order by") {
            p.meta #unordered { "Each page runs the query again. Without ORDER BY, rows can move between pages." }
        }
        (links(pinned))
    })
}

fn links(pinned: Question) -> Markup {
    let query = Question { pin: "", ..pinned };
    let rows = (!pinned.pin.is_empty()).then(|| Question { version: pinned.pin, ..query }.address());
    html! {
        @if pinned.address().len() <= LINK_BYTES_MAX {
            p.lead.meta.links {
                "To share:"
                a #share-query href=(query.address()) data-copy { "a link to this query" }
                @if let Some(rows) = rows { a #share-rows href=(rows) data-copy { "a link to it as of this moment" } }
            }
        }
    }
}
