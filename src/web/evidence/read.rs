//! One cited read: its rows, and what has and has not been checked about it.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::engine::bounded::Bounds;
use maud::{Markup, html};
use tokio::task::spawn_blocking;

use super::compare::{Comparison, whole};
use super::{Evidence, Moment};
use crate::grid::Row;
use crate::web::{parts, plain_words, sql};

/// Of each side. The SQL page and its download reach any row beyond.
const COMPARED: Bounds = Bounds { rows: 1_000_000, bytes: 64 << 20 };

pub(super) struct Rows {
    pub comparison: Comparison,
    is_compared: bool,
    is_cut: bool,
    /// Why the later rows cannot be shown.
    failure: Option<Error>,
}

impl Rows {
    pub(super) fn summary(&self) -> Option<String> {
        self.is_compared.then(|| self.comparison.summary())
    }
}

impl Evidence<'_> {
    pub(super) fn has_changed(&self, read: Row) -> bool {
        read.is(self.moment.column())
    }

    fn query(&self, function: &str, read: Row) -> String {
        format!("SELECT * FROM {function}({}, {})", self.id, read.text("position"))
    }

    pub(super) async fn rows(&self, read: Row<'_>) -> Result<Rows> {
        let gather = async |function: &'static str| {
            self.visit.asker().open(&self.query(function, read), &[]).await?.gather(COMPARED).await
        };
        let sent = gather("evidence_rows").await?;
        let later = match self.has_changed(read) {
            true => Some(gather(self.moment.function()).await),
            false => None,
        };
        let key = read.list("key");
        let compare = move || match later.transpose() {
            Ok(Some(later)) => Ok(Rows {
                comparison: Comparison::of([whole(&sent, &key)?, whole(&later, &key)?], &key)?,
                is_compared: true,
                is_cut: sent.is_cut || later.is_cut,
                failure: None,
            }),
            other => {
                let comparison = Comparison::of_one(whole(&sent, &key)?);
                Ok(Rows { comparison, is_compared: false, is_cut: sent.is_cut, failure: other.err() })
            }
        };
        spawn_blocking(compare).await?
    }

    pub(super) fn badges(&self, read: Row) -> Markup {
        let is_known = read.get(self.moment.column()).is_some();
        let gap = read.get("erased_rows").filter(|count| *count != "0" && Some(*count) != read.get("row_count"));
        let erased =
            gap.map_or("erased".to_owned(), |count| format!("{count} of {} rows erased", read.text("row_count")));
        let (tone, state) = match (self.moment, self.has_changed(read)) {
            _ if read.is("erased") => ("warn", erased.as_str()),
            (Moment::Now, true) => ("warn", "changed since"),
            (Moment::Decision, true) => ("warn", "changed before the decision"),
            _ if read.get("changed_since").is_none() => ("warn", "a read of the past"),
            (Moment::Now, false) => ("good", "unchanged"),
            (Moment::Decision, false) if is_known => ("good", "unchanged at the decision"),
            (Moment::Decision, false) => ("plain", "the decision did not record how it stood"),
        };
        html! {
            (parts::badge(tone, state))
            @if read.get("reproduced") == Some("false") && !read.is("erased") { (parts::badge("bad", "other rows when run again")) }
            @if read.is("is_cut") { (parts::badge("warn", "only the first rows were sent")) }
        }
    }

    /// Its SQL, and how its rows compare.
    pub(super) fn introduction(&self, read: Row, rows: &Result<Rows>) -> Markup {
        html! {
            @if let Some(sql) = read.get("sql") { (parts::code(sql)) }
            @if let Some(values) = read.get("parameters") { p.meta { "With " code { (values) } } }
            @match rows {
                Err(_) if read.is("erased") && read.get("erased_rows") == read.get("row_count") => p.notice { "An erasure has taken its rows." },
                Err(error) => p.notice { (plain_words::of(error)) },
                Ok(rows) => {
                    @let [sent, later] = rows.comparison.sides.each_ref().map(|side| side.num_rows());
                    p.counts {
                        "The agent was sent " (parts::count(read.number("row_count").unwrap_or(sent), "row")) " at commit " (read.text("at_commit")) "."
                        @if let Some(summary) = rows.summary() {
                            @match self.moment { Moment::Now => " Now the read gives ", Moment::Decision => " At the decision the read gave " }
                            @if rows.is_cut { "at least " } (parts::count(later, "row")) ". " strong { (summary) }
                        }
                    }
                    @if rows.is_cut { p.notice.warn { "It is too large to compare whole. Only its first rows are here, so one that shows as gone or new may lie beyond them." } }
                    @else if rows.is_compared && read.is("is_cut") { p.meta { "A row that shows as new may have been among those that were not sent." } }
                    @if let Some(error) = &rows.failure { p.notice { "The later rows cannot be shown. " (plain_words::of(error)) } }
                },
            }
        }
    }

    /// Running a read again shows that its SQL gave these rows. It does not show that the SQL asks what its names suggest.
    pub(super) fn footnote(&self, read: Row, rows: &Rows) -> Markup {
        let link = |function: &str| sql::link(self.visit, &self.query(function, read), "");
        html! {
            p.meta.checked {
                @if rows.is_compared { (rows.comparison.how_it_was_paired()) " " }
                @match read.get("reproduced") {
                    Some("true") => { "Run again at commit " (read.text("at_commit")) ", this SQL gives the rows that " @if read.is("erased") { "are left." } @else { "were sent." } },
                    Some(_) => { "Run again at commit " (read.text("at_commit")) ", this SQL does not give the rows that were sent." },
                    None => "Running this SQL again cannot confirm the rows that were sent.",
                }
                " Nothing checks that it asks the right question."
            }
            p.lead.meta.links {
                "Query or download:"
                a href=(link("evidence_rows")) { "the rows that were sent" }
                @if rows.is_compared { a href=(link(self.moment.function())) { "the rows " (self.moment.words()) } }
            }
        }
    }
}
