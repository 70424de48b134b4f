//! Values and tables of them, written so that two values that differ never look alike.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field};
use arrow::util::display::FormatOptions;
use asofdb_catalog::model::display;
use asofdb_catalog::model::error::Result;
use maud::{Markup, html};

use crate::grid::{Grid, quoted_text};
use crate::json::text_of;

/// Longer text wraps.
const SHORT_CHARS_MAX: usize = 36;
/// A row with more would not fit across a sheet of paper, and is printed as names and values.
const PRINTED_COLUMNS_MAX: usize = 8;

/// The text of each value of a column. `None` is NULL.
pub(super) fn texts(values: &dyn Array) -> Result<impl Iterator<Item = Result<Option<String>>>> {
    let (nulls, formatter) = (values.logical_nulls(), display::formatter(values, &FormatOptions::new())?);
    Ok((0..values.len()).map(move |row| {
        let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        (!is_null).then(|| nested(values, row).unwrap_or_else(|| text_of(values, &formatter, row))).transpose()
    }))
}

/// Within a list, a struct or a map, text has quotes.
fn literals(values: &dyn Array) -> Result<Vec<String>> {
    let kind = values.data_type();
    let is_bare = kind.is_numeric() || kind.is_nested() || *kind == DataType::Boolean;
    let literal = |text: String| if is_bare { text } else { quoted_text(&text) };
    texts(values)?.map(|text| Ok(text?.map_or("NULL".to_owned(), literal))).collect()
}

fn nested(values: &dyn Array, row: usize) -> Option<Result<String>> {
    let list = |items: ArrayRef| Ok(format!("[{}]", literals(&items)?.join(", ")));
    let pairs = |names: Result<Vec<String>>, values: Result<Vec<String>>| {
        let pairs: Vec<_> = names?.iter().zip(values?).map(|(name, value)| format!("{name}: {value}")).collect();
        Ok(format!("{{{}}}", pairs.join(", ")))
    };
    Some(match values.data_type() {
        DataType::List(_) => list(values.as_list::<i32>().value(row)),
        DataType::LargeList(_) => list(values.as_list::<i64>().value(row)),
        DataType::FixedSizeList(..) => list(values.as_fixed_size_list().value(row)),
        DataType::Struct(fields) => {
            let members =
                values.as_struct().columns().iter().map(|member| Ok(literals(&member.slice(row, 1))?.concat()));
            pairs(Ok(fields.iter().map(|field| field.name().clone()).collect()), members.collect())
        }
        DataType::Map(..) => {
            let entries = values.as_map().value(row);
            pairs(literals(entries.column(0)), literals(entries.column(1)))
        }
        _ => return None,
    })
}

/// Arrow's own text has no quotes within a list, and no mark before bytes.
pub(super) fn spelled_out(mut grid: Grid) -> Result<Grid> {
    let mut first = 0;
    for batch in &grid.batches {
        for (place, values) in batch.columns().iter().enumerate() {
            if values.data_type().is_nested() || values.data_type().is_binary() {
                for (cells, text) in grid.rows.iter_mut().skip(first).zip(texts(values)?) {
                    cells[place] = text?;
                }
            }
        }
        first += batch.num_rows();
    }
    Ok(grid)
}

/// Text that could be taken for NULL or for nothing, or whose ends cannot be seen, is shown in quotes.
pub(super) fn value(cell: Option<&str>) -> Markup {
    html! {
        @match cell {
            Some(text) if text.is_empty() || text.trim() != text || text.eq_ignore_ascii_case("null") => bdi.quoted { (text) },
            Some(text) => bdi { (text) },
            None => span.null { "NULL" },
        }
    }
}

/// The columns of a table of values, in the order in which they are shown.
pub(super) struct Columns<'a>(pub Vec<&'a Field>);

impl Columns<'_> {
    fn are_many(&self) -> bool {
        self.0.len() > PRINTED_COLUMNS_MAX
    }

    /// `texts` are the values that `content` shows.
    pub(super) fn cell(&self, field: &Field, texts: &[Option<&str>], content: Markup) -> Markup {
        let is_long = texts.iter().flatten().any(|text| text.chars().nth(SHORT_CHARS_MAX).is_some());
        let class = if field.data_type().is_numeric() { Some("number") } else { is_long.then_some("long") };
        html! { td class=[class] data-column=[self.are_many().then(|| field.name())] { (content) } }
    }

    /// It scrolls by itself, also by keyboard, under headers that stay. `corner` heads a column of the rows' own headers.
    pub(super) fn table(&self, label: &str, corner: Option<&str>, body: Markup) -> Markup {
        html! {
            div.scroll tabindex="0" role="region" aria-label=(label) {
                table.data.many[self.are_many()] {
                    thead {
                        tr {
                            @if let Some(corner) = corner { th scope="col" { (corner) } }
                            @for field in &self.0 {
                                th.number[field.data_type().is_numeric()].long[field.name().len() > SHORT_CHARS_MAX] scope="col" { (field.name()) }
                            }
                        }
                    }
                    tbody { (body) }
                }
            }
        }
    }
}

pub(super) fn table(label: &str, grid: &Grid) -> Markup {
    let columns = Columns(grid.columns.iter().map(AsRef::as_ref).collect());
    let body = html! {
        @for cells in &grid.rows {
            tr { @for (cell, field) in cells.iter().zip(&columns.0) { (columns.cell(field, &[cell.as_deref()], value(cell.as_deref()))) } }
        }
    };
    columns.table(label, None, body)
}
