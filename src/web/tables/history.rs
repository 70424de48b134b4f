//! One key of a state table through time, as a timeline and a plot.

use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Table;
use chrono::{DateTime, Utc};
use maud::{Markup, html};

use super::key::{self, Key};
use super::{in_sql, place, plot};
use crate::grid::{Grid, Row, quoted_name, quoted_text};
use crate::web::visit::Visit;
use crate::web::{parts, sql, values};

const PAGE_VERSIONS: usize = 200;
const SUGGESTED_KEYS: usize = 12;

pub(super) struct History<'a> {
    pub visit: &'a Visit,
    pub definitions: &'a Definitions,
    pub table: &'a Table,
    pub key: &'a [&'a str],
    pub others: &'a [&'a str],
    pub horizon: Option<i64>,
}

fn is_removal(row: Row) -> bool {
    row.text("_kind").starts_with('-')
}

/// An update whose outcome a policy hides has only its first half.
fn is_hiding(row: Row) -> bool {
    row.text("_kind") == "-U"
}

impl History<'_> {
    pub(super) async fn section(&self) -> Markup {
        let find = |name: &&str| self.table.columns.iter().find(|column| column.name == *name);
        let columns: Vec<&Column> = self.key.iter().filter_map(find).collect();
        let body = match Key::asked(&columns, &self.visit.fields) {
            Some(key) => self.of_key(key).await,
            None => self.suggestions(&columns).await,
        };
        html! {
            section #history {
                h2 { "History of one key" }
                form.controls action="/table#history" {
                    (parts::hidden(&place(&self.table.name)))
                    @for column in &columns { (key::input(column, &self.visit.fields)) }
                    button { "Show" }
                }
                (body.unwrap_or_else(|error| parts::problem(&error)))
            }
        }
    }

    async fn suggestions(&self, columns: &[&Column]) -> Result<Markup> {
        let names = self.key.iter().map(|name| quoted_name(name)).collect::<Vec<_>>().join(", ");
        let sql = format!("SELECT {names} FROM {} LIMIT {SUGGESTED_KEYS}", in_sql(&self.table.name));
        let keys = self.visit.rows(&sql, &[], SUGGESTED_KEYS).await?;
        Ok(html! {
            p.lead #keys {
                @if !keys.rows.is_empty() { span.muted { "For example:" } }
                @for key in keys.iter().map(|row| Key::of_row(columns, row)) { a href=(key.address(&place(&self.table.name))) { (key.label()) } }
            }
        })
    }

    /// The page ends before this commit, if it is not the first.
    fn before(&self) -> Option<i64> {
        self.visit.fields.number("before")
    }

    async fn of_key(&self, key: Key<'_>) -> Result<Markup> {
        let (name, before) = (quoted_text(&self.table.name.qualified()), self.before().unwrap_or(i64::MAX));
        for key in key.with_bare_line_breaks().into_iter().chain([key]).rev().collect::<Vec<_>>() {
            let Some(condition) = key.condition()? else { continue };
            // One more than is shown tells what the last one changed from.
            let (count, order) = (PAGE_VERSIONS + 1, "ORDER BY _commit DESC, _kind");
            let sql = format!(
                "SELECT * FROM (SELECT * FROM changes({name}) WHERE {condition} AND _commit < {before} {order} LIMIT {})
                 QUALIFY _kind <> '-U' OR count(*) OVER (PARTITION BY _commit) = 1 {order} LIMIT {count}",
                2 * count
            );
            let versions = self.visit.rows(&sql, &[], count).await?;
            if !versions.rows.is_empty() {
                let end = match self.before() {
                    Some(commit) => {
                        self.visit
                            .store()
                            .commits()
                            .time_of(CommitId(commit).min(self.visit.store().head().commit))
                            .await?
                    }
                    None => self.visit.store().now(),
                };
                let end = DateTime::from_timestamp_micros(end.0).unwrap_or_default();
                return Ok(html! { (self.figure(&key, &versions, end)) (self.timeline(&key, &condition, &versions)) });
            }
        }
        let absence = match self.horizon {
            _ if self.visit.principal().policies_on(self.table.id).is_some() => "You can see no version of this key.",
            Some(_) => "The table has not had this key since its horizon.",
            None => "The table has never had this key.",
        };
        Ok(html! { div.card.empty { p.muted { (absence) } } })
    }

    fn address(&self, key: &Key, changed: (&str, &str)) -> String {
        let kept =
            self.visit.fields.named(&["plot", "until", "before"]).into_iter().filter(|(name, _)| *name != changed.0);
        key.address(&place(&self.table.name).into_iter().chain(kept).chain([changed]).collect::<Vec<_>>())
    }

    /// The last value holds until `end`.
    fn figure(&self, key: &Key, versions: &Grid, end: DateTime<Utc>) -> Markup {
        let is_number =
            |name: &&str| versions.columns.find(name).is_some_and(|(_, field)| field.data_type().is_numeric());
        let numeric: Vec<&str> = self.others.iter().copied().filter(is_number).collect();
        let wanted = self.visit.fields.get("plot").filter(|name| numeric.contains(name));
        let Some(column) = wanted.or(numeric.first().copied()) else { return html! {} };
        let point = |row: Row| {
            let value = row.number::<f64>(column).filter(|value| value.is_finite() && !is_removal(row));
            Some((DateTime::parse_from_rfc3339(row.text("_recorded_at")).ok()?.to_utc(), value))
        };
        let mut points: Vec<plot::Point> = versions.iter().take(PAGE_VERSIONS).filter_map(point).collect();
        points.reverse();
        let ends_early = self.visit.fields.has("until");
        html! {
            figure.card {
                figcaption.lead {
                    @for name in &numeric {
                        @if *name == column { strong { (name) } } @else { a href=(self.address(key, ("plot", name))) { (name) } }
                    }
                    span.meta.apart {
                        "Times are in " (self.visit.zone.name) ". "
                        @if ends_early { a #span href=(self.address(key, ("until", ""))) { "Show the time since the last change" } }
                        @else { a #span href=(self.address(key, ("until", "last"))) { "End at the last change" } }
                    }
                }
                (plot::steps(&self.visit.zone, column, &points, Some(end).filter(|_| !ends_early)))
            }
        }
    }

    fn timeline(&self, key: &Key, condition: &str, versions: &Grid) -> Markup {
        let rows: Vec<Row> = versions.iter().collect();
        let shown = &rows[..rows.len().min(PAGE_VERSIONS)];
        html! {
            ol.card.steps {
                @for (place, row) in shown.iter().enumerate() {
                    li.done {
                        (self.change(*row, rows.get(place + 1).copied()))
                        a.meta href=(self.link(*row, condition)) {
                            (self.visit.zone.exact_time(row.text("_recorded_at"))) " · commit " (row.text("_commit"))
                        }
                    }
                }
            }
            p.lead {
                @if self.before().is_some() { a #latest href=(self.address(key, ("before", ""))) { "The latest changes" } }
                @if let Some(last) = shown.last().filter(|_| versions.is_cut || rows.len() > shown.len()) {
                    a #earlier href=(self.address(key, ("before", last.text("_commit")))) { "Earlier changes" }
                }
            }
        }
    }

    /// The version that was current at the horizon cannot be read at its own commit.
    fn readable_at(&self, row: Row) -> CommitId {
        CommitId(row.number("_commit").max(self.horizon).unwrap_or_default())
    }

    fn definition_at(&self, row: Row) -> &Table {
        self.definitions.version(self.table.id, self.readable_at(row)).map_or(self.table, |(_, then)| then)
    }

    /// To the row at that commit, under the table's name of that time. If it had none, or another key, to the change itself.
    fn link(&self, row: Row, condition: &str) -> String {
        let (commit, then) = (self.readable_at(row), self.definition_at(row));
        let is_named = self.definitions.resolve(&then.name, commit).is_some_and(|bearer| bearer.id == then.id);
        if is_named && then.takes_keys_of(self.table) {
            let query = format!("SELECT * FROM {} WHERE {condition}", in_sql(&then.name));
            return sql::link(self.visit, &query, &commit.to_string());
        }
        let (name, commit) = (quoted_text(&self.table.name.qualified()), row.text("_commit"));
        sql::link(self.visit, &format!("SELECT * FROM changes({name}) WHERE {condition} AND _commit = {commit}"), "")
    }

    fn change(&self, row: Row, before: Option<Row>) -> Markup {
        // What retention leaves of a row begins with an insert, whatever made that version.
        let is_base = row.number("_commit") <= self.horizon;
        let (is_back, before) = (before.is_some_and(is_hiding), before.filter(|before| !is_removal(*before)));
        let had = |row: Row, column: &str| self.definition_at(row).columns.iter().any(|own| own.name == column);
        let before = |column: &str| before.filter(|before| had(*before, column));
        let differs = |column: &&&str| {
            had(row, column) && before(column).is_none_or(|before| before.get(column) != row.get(column))
        };
        let lost_columns = self
            .definition_at(row)
            .columns
            .iter()
            .any(|then| self.table.columns.iter().all(|own| own.name != then.name));
        html! {
            span.lead {
                @if is_hiding(row) { strong { "Hidden from you by a policy" } }
                @else if is_removal(row) { strong { "Removed" } } @else {
                    @if row.text("_kind") == "+I" { strong { @if is_base { "Oldest version kept" } @else { "Created" } } }
                    @else if is_back { strong { "No longer hidden" } }
                    @for column in self.others.iter().filter(differs) {
                        span {
                            span.muted { (column) } " "
                            @if let Some(before) = before(column) { (values::value(before.get(column))) " → " }
                            strong { (values::value(row.get(column))) }
                        }
                    }
                    @if lost_columns { span.muted { "The table had other columns then." } }
                }
            }
        }
    }
}
