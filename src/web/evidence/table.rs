//! A comparison as one table, in which a value that changed stands beside what it became.

use asofdb_catalog::model::error::Result;
use maud::{Markup, html};

use super::compare::{Change, Column, Comparison, Pairing, Places};
use crate::web::parts;
use crate::web::values::{self, Columns};

/// More are only counted.
const NAMED_COLUMNS_MAX: usize = 6;

impl Comparison {
    pub(super) fn differs(&self) -> bool {
        self.rows_that(Change::Same).len() < self.rows.len()
    }

    /// Such as "1 row changed in owed, 2 new, 7 unchanged."
    pub(super) fn summary(&self) -> String {
        let changed = self.columns.iter().filter(|column| column.has_changed);
        let mut names: Vec<String> = changed.map(|column| column.field.name().clone()).collect();
        if names.len() > NAMED_COLUMNS_MAX {
            let more = names.split_off(NAMED_COLUMNS_MAX).len();
            names.push(parts::count(more, "more column"));
        }
        let counts = Change::ALL.into_iter().map(|change| (change, self.rows_that(change).len()));
        let told = counts.filter(|(_, count)| *count > 0).enumerate().map(|(place, (change, count))| {
            let count = if place == 0 { parts::count(count, "row") } else { count.to_string() };
            let columns =
                if change == Change::Changed { format!(" in {}", parts::listed(&names)) } else { String::new() };
            format!("{count} {}{columns}", change.word())
        });
        if self.rows.is_empty() { "No rows.".to_owned() } else { format!("{}.", told.collect::<Vec<_>>().join(", ")) }
    }

    pub(super) fn how_it_was_paired(&self) -> String {
        match &self.pairing {
            Pairing::Key(names) => format!("Rows are paired by their key, {}.", parts::listed(names)),
            Pairing::FirstColumns(names) => {
                format!("No whole key is known, so rows are paired by {}.", parts::listed(names))
            }
            Pairing::OnlyRow => String::new(),
            Pairing::Nothing => "No key is known, so a row that changed shows as gone and as new.".to_owned(),
        }
    }

    /// The outer `None` is for a row or a column that this side lacks.
    fn text(&self, side: usize, column: &Column, rows: Places) -> Result<Option<Option<String>>> {
        let Some((place, row)) = column.places[side].zip(rows[side]) else { return Ok(None) };
        let value = self.sides[side].column(place).slice(row, 1);
        values::texts(&value)?.next().transpose()
    }

    fn cell(&self, header: &Columns, column: &Column, (change, rows): (Change, Places)) -> Result<Markup> {
        let earlier = self.text(0, column, rows)?;
        let later = if change == Change::Same { None } else { self.text(1, column, rows)? };
        let [earlier, later] = [&earlier, &later].map(|text| text.as_ref().map(Option::as_deref));
        let content = html! {
            @if change == Change::Changed && earlier != later {
                @if let Some(text) = earlier { del { (values::value(text)) } } @else { span.absent { "no such column" } }
                " → "
                @if let Some(text) = later { ins { (values::value(text)) } } @else { span.absent { "no such column" } }
            } @else if let Some(text) = earlier.or(later) {
                (values::value(text))
            }
        };
        Ok(header.cell(&column.field, &[earlier.flatten(), later.flatten()], content))
    }

    pub(super) fn table<'a>(&self, label: &str, rows: impl Iterator<Item = &'a (Change, Places)>) -> Result<Markup> {
        let (header, differs) = (Columns(self.columns.iter().map(|column| &column.field).collect()), self.differs());
        let body = html! {
            @for row in rows {
                tr class=[differs.then(|| row.0.word())] {
                    @if differs { th scope="row" { (row.0.word()) } }
                    @for column in &self.columns { (self.cell(&header, column, *row)?) }
                }
            }
            @if self.rows.is_empty() { tr { td.absent colspan=(self.columns.len()) { "No rows" } } }
        };
        Ok(header.table(label, differs.then_some("Row"), body))
    }
}
