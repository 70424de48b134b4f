//! The key of a state table as links and a form carry it, and as a condition that only this very key meets.

use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::error::{Error, Result};
use chrono::NaiveDate;
use maud::{Markup, html};

use crate::grid::{Row, quoted_name, quoted_text};
use crate::web::fields::Fields;
use crate::web::{parts, values};

const TIME_DECIMALS: usize = 6;

/// Each of its columns with a value, where `None` is NULL.
pub(super) struct Key<'a>(Vec<(&'a Column, Option<String>)>);

fn value_field(column: &Column) -> String {
    format!("key.{}", column.name)
}

fn null_field(column: &Column) -> String {
    format!("null.{}", column.name)
}

/// The digits after the point, up to the last that is not 0.
fn decimals(text: &str) -> usize {
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    fraction.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default().trim_end_matches('0').len()
}

fn is_plain_number(text: &str) -> bool {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text).replacen('.', "", 1);
    !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
}

/// `None` if the column cannot hold the value. A cast would round it, and so find another key.
fn literal(column: &Column, text: &str) -> Result<Option<String>> {
    use ColumnType::{BigInt, Binary, Date, Decimal, Int, Time, Timestamp, TimestampTz, Varchar};
    let bare = text.trim();
    let wrong = |form: &str| Err(Error::invalid(format!("{} is {form}, and '{text}' is not.", column.name)));
    let cast = format!("CAST({} AS {})", quoted_text(bare), column.kind);
    Ok(match column.kind {
        Varchar => Some(quoted_text(text)),
        Binary => match bare.strip_prefix("\\x").unwrap_or(bare) {
            hex if hex.len() % 2 == 0 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Some(format!("decode('{hex}', 'hex')"))
            }
            _ => return wrong("bytes such as \\x00ff"),
        },
        Int | BigInt | Decimal { .. } if !is_plain_number(bare) => return wrong("a number in plain digits"),
        Decimal { scale, .. } => (decimals(bare) <= scale.max(0) as usize).then_some(cast),
        Int | BigInt => {
            let whole = bare.split('.').next().and_then(|whole| whole.parse::<i64>().ok());
            whole.filter(|_| decimals(bare) == 0).map(|whole| whole.to_string())
        }
        Date if bare.parse::<NaiveDate>().is_err() => return wrong("a date such as 2026-06-30"),
        Time | Timestamp | TimestampTz => (decimals(bare) <= TIME_DECIMALS).then_some(cast),
        _ => Some(cast),
    })
}

impl<'a> Key<'a> {
    /// `None` unless each column is given. An empty field is the empty text.
    pub(super) fn asked(columns: &[&'a Column], fields: &Fields) -> Option<Self> {
        let part = |column: &&'a Column| match fields.has(&null_field(column)) {
            true => Some((*column, None)),
            false => Some((*column, Some(fields.exact(&value_field(column))?.to_owned()))),
        };
        columns.iter().map(part).collect::<Option<_>>().map(Self)
    }

    pub(super) fn of_row(columns: &[&'a Column], row: Row) -> Self {
        Self(columns.iter().map(|column| (*column, row.get(&column.name).map(str::to_owned))).collect())
    }

    /// A form sends each line break with a carriage return, which the key may not have.
    pub(super) fn with_bare_line_breaks(&self) -> Option<Self> {
        let bare = |text: &String| text.replace("\r\n", "\n");
        let has_any = self.0.iter().flat_map(|(_, text)| text).any(|text| text.contains("\r\n"));
        has_any.then(|| Self(self.0.iter().map(|(column, text)| (*column, text.as_ref().map(bare))).collect()))
    }

    /// `None` if no row can have it.
    pub(super) fn condition(&self) -> Result<Option<String>> {
        let part = |(column, text): &(&Column, Option<String>)| {
            let name = quoted_name(&column.name);
            Ok(match text {
                Some(text) => literal(column, text)?.map(|literal| format!("{name} = {literal}")),
                None => Some(format!("{name} IS NULL")),
            })
        };
        Ok(self.0.iter().map(part).collect::<Result<Option<Vec<_>>>>()?.map(|parts| parts.join(" AND ")))
    }

    /// `fields` name its table, and what else to show.
    pub(super) fn address(&self, fields: &[(&str, &str)]) -> String {
        let own = self.0.iter().map(|(column, text)| match text {
            Some(text) => (value_field(column), text.as_str()),
            None => (null_field(column), "on"),
        });
        let own: Vec<_> = own.collect();
        let given = fields.iter().copied().filter(|(_, text)| !text.is_empty());
        let all: Vec<_> = given.chain(own.iter().map(|(name, text)| (name.as_str(), *text))).collect();
        format!("{}#history", parts::exact_link("/table", &all))
    }

    pub(super) fn label(&self) -> Markup {
        html! { @for (place, (_, text)) in self.0.iter().enumerate() { @if place > 0 { ", " } (values::value(text.as_deref())) } }
    }
}

/// The fields in which one column's value is typed.
pub(super) fn input(column: &Column, fields: &Fields) -> Markup {
    let name = value_field(column);
    let text = fields.text(&name);
    html! {
        label {
            bdi { (column.name) }
            @if column.kind == ColumnType::Boolean {
                select name=(name) { @for option in ["true", "false"] { option selected[option == text] { (option) } } }
            } @else if column.kind == ColumnType::Varchar {
                // An `input` would drop line breaks.
                textarea name=(name) rows=(text.split('\n').count().min(5)) data-submit="enter" { (parts::typed(text)) }
            } @else {
                input name=(name) value=(text) placeholder=(column.kind);
            }
        }
        @if column.nullable {
            label.check { input type="checkbox" name=(null_field(column)) checked[fields.has(&null_field(column))]; "is NULL" }
        }
    }
}
