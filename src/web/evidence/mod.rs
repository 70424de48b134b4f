//! What a proposal's agent read, beside how it stands now or stood at the decision. What changed comes first.

mod compare;
mod read;
pub(super) mod read_page;
mod table;

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::limits::Limits;
use maud::{Markup, html};

use super::parts;
use super::visit::Visit;
use crate::grid::{Grid, Row};
use compare::Change;
use read::Rows;

/// The others are listed, and have their rows on pages of their own.
const READS_SHOWN: usize = 10;
/// Of each sort: changed, gone, new and unchanged. So that none can crowd out another.
const ROWS_SHOWN: usize = 20;
/// The page that has everything falls back to that once it is this large.
const WHOLE_PAGE_BYTES_MAX: usize = 32 << 20;
const WHOLE_READ_CELLS_MAX: usize = 500_000;
const SQL_CHARS_LISTED: usize = 120;

/// What the rows that were sent are compared with.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Now,
    Decision,
}

impl Moment {
    fn column(self) -> &'static str {
        if self == Self::Now { "changed_since" } else { "changed_at_decision" }
    }

    fn function(self) -> &'static str {
        if self == Self::Now { "evidence_rows_now" } else { "evidence_rows_at_decision" }
    }

    fn words(self) -> &'static str {
        if self == Self::Now { "now" } else { "at the decision" }
    }
}

pub(super) struct Evidence<'a> {
    visit: &'a Visit,
    id: i64,
    is_decided: bool,
    moment: Moment,
}

pub(super) async fn reads(visit: &Visit, id: i64) -> Result<Grid> {
    visit.rows(&format!("SELECT * FROM evidence({id}) ORDER BY position"), &[], Limits::CITED_READS_MAX).await
}

impl<'a> Evidence<'a> {
    /// `proposal` is its row of the inbox.
    pub(super) fn of(visit: &'a Visit, id: i64, proposal: Row) -> Self {
        let is_decided = ["approved", "rejected"].contains(&proposal.text("status"));
        let moment = if is_decided && !visit.fields.has("now") { Moment::Decision } else { Moment::Now };
        Self { visit, id, is_decided, moment }
    }

    fn address(&self, read: Option<Row>, fields: &[(&str, &str)]) -> String {
        let end = read.map(|read| format!("/reads/{}", read.text("position"))).unwrap_or_default();
        parts::link(&format!("/proposals/{}{end}", self.id), &[&self.visit.fields.named(&["now"])[..], fields].concat())
    }

    /// What has changed, for the top of the page, and the reads themselves.
    pub(super) async fn sections(&self, reads: &Grid) -> (Markup, Markup) {
        let mut reads: Vec<Row> = reads.iter().collect();
        reads.sort_by_key(|read| (!self.has_changed(*read), !read.is("erased")));
        let (mut cards, mut summaries, mut is_abridged, mut bytes) = (Vec::new(), Vec::new(), false, 0);
        for read in reads.iter().copied() {
            let is_whole = self.visit.fields.has("whole") && bytes < WHOLE_PAGE_BYTES_MAX;
            if !is_whole && cards.len() >= READS_SHOWN {
                break;
            }
            let rows = self.rows(read).await;
            let columns = rows.as_ref().map_or(1, |rows| rows.comparison.columns.len().max(1));
            let shown = if is_whole { WHOLE_READ_CELLS_MAX / columns } else { ROWS_SHOWN };
            is_abridged |= rows
                .iter()
                .any(|rows| Change::ALL.iter().any(|change| rows.comparison.rows_that(*change).len() > shown));
            let telling = rows.as_ref().ok().filter(|rows| !read.is("erased") || rows.comparison.differs());
            summaries.push(telling.and_then(Rows::summary));
            let card = self.card(read, &rows, shown);
            bytes += card.0.len();
            cards.push(card);
        }
        let listed = &reads[cards.len()..];
        let body = html! {
            @if reads.is_empty() { p.notice.warn { "This proposal cites nothing." } }
            @else if self.is_decided {
                p.meta #moment {
                    @if self.moment == Moment::Decision {
                        "As things stood at the decision. " a href={ "/proposals/" (self.id) "?now=1#evidence" } { "Compare with now" }
                    } @else {
                        "As things stand now. " a href={ "/proposals/" (self.id) "#evidence" } { "Show how they stood at the decision" }
                    }
                }
            }
            @if is_abridged || !listed.is_empty() {
                p.meta #abridged {
                    "Not every row is on this page. "
                    @if !self.visit.fields.has("whole") { a href=(self.address(None, &[("whole", "1")])) { "Show everything, as for printing" } }
                }
            }
            @for card in cards { (card) }
            @if !listed.is_empty() { ul.card.list #more-reads { @for read in listed { li { (self.entry(*read)) } } } }
        };
        (self.changes(&reads, &summaries), body)
    }

    /// `summaries` are those of the first reads, which are on the page.
    fn changes(&self, reads: &[Row], summaries: &[Option<String>]) -> Markup {
        let changed = reads.iter().filter(|read| self.has_changed(**read)).count();
        let told = changed.min(summaries.len()).min(READS_SHOWN);
        html! {
            @if changed > 0 {
                section.notice.warn #changes {
                    h2 {
                        @if reads.len() == 1 { "Its evidence" } @else { (changed) " of its " (reads.len()) " reads" }
                        @match self.moment {
                            Moment::Now if changed == 1 => " has changed since it was read",
                            Moment::Now => " have changed since they were read",
                            Moment::Decision => " had changed before the decision",
                        }
                    }
                    ul {
                        @for (read, summary) in reads.iter().zip(summaries).take(told) {
                            li {
                                a href={ "#read-" (read.text("position")) } { "Read " (read.text("position")) }
                                ": "
                                @if read.is("erased") { "an erasure has reached it. " (summary.as_deref().unwrap_or_default()) }
                                @else { (summary.as_deref().unwrap_or("its rows cannot be compared here.")) }
                            }
                        }
                        @if changed > told { li { a href="#evidence" { (parts::count(changed - told, "more read")) } } }
                    }
                }
            }
        }
    }

    fn card(&self, read: Row, rows: &Result<Rows>, shown: usize) -> Markup {
        let label = format!("Read {}", read.text("position"));
        html! {
            article.card.stack id={ "read-" (read.text("position")) } {
                p.lead { strong { (label) } (self.badges(read)) }
                (self.introduction(read, rows))
                @if let Ok(rows) = rows {
                    @let sorts = Change::ALL.map(|change| (change, rows.comparison.rows_that(change)));
                    @let first = sorts.iter().flat_map(|(_, rows)| rows.iter().take(shown));
                    (rows.comparison.table(&label, first).unwrap_or_else(|error| parts::problem(&error)))
                    @for (change, all) in sorts.iter().filter(|(_, all)| all.len() > shown) {
                        @let sort = if rows.comparison.differs() { change.word() } else { "" };
                        p.meta.more {
                            "These are the first " (shown) " of "
                            a href=(self.address(Some(read), &[("show", sort)])) { (all.len()) " " (sort) " rows" } "."
                        }
                    }
                    (self.footnote(read, rows))
                }
            }
        }
    }

    fn entry(&self, read: Row) -> Markup {
        let sql = read.text("sql");
        let end = sql.char_indices().nth(SQL_CHARS_LISTED).map(|(end, _)| end);
        html! {
            a.entry href=(self.address(Some(read), &[])) {
                span.lead {
                    strong { "Read " (read.text("position")) } (self.badges(read))
                    code { (sql[..end.unwrap_or(sql.len())]) @if end.is_some() { "…" } }
                }
            }
        }
    }
}
