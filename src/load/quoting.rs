//! Whether quotes enclose fields. Between tabs or bars, spreadsheets quote as in CSV, and most other programs never
//! do, so that a quote is part of the text. The whole file is read in both ways to tell which it is.

use std::io::BufRead;

use super::Result;
use super::csv::{Quoting, Records};
use super::dialect::Dialect;
use super::input::unreadable;

pub(super) fn is_in_doubt(delimiter: u8) -> bool {
    !b",;".contains(&delimiter)
}

fn has_quote(mut text: Box<dyn BufRead + Send>) -> Result<bool> {
    loop {
        let buffer = text.fill_buf().map_err(unreadable)?;
        let (length, is_found) = (buffer.len(), buffer.contains(&b'"'));
        if is_found || length == 0 {
            return Ok(is_found);
        }
        text.consume(length);
    }
}

/// What one way of reading met, up to its first fault.
#[derive(Default)]
struct Attempt {
    /// Every record has the header's fields.
    is_sound: bool,
    /// A quoted name, or a doubled quote within quotes. Only a program that quotes writes those.
    shows_quoting: bool,
    /// A quote within a field that has none around it. Only a program that does not quote leaves that.
    has_bare_quote: bool,
    /// The first line on which a quoted field runs on into the next.
    long_field: Option<u64>,
}

fn attempt(text: Box<dyn BufRead + Send>, dialect: &Dialect, quoting: Quoting) -> Result<Attempt> {
    let mut records = Records::new(text, dialect.delimiter, quoting, dialect.lines_above)?;
    let (mut met, width) = (Attempt::default(), dialect.names.len());
    while let Ok(record) = records.next() {
        let Some(record) = record else { return Ok(Attempt { is_sound: true, ..met }) };
        let is_header = dialect.header.as_ref().is_some_and(|header| header.line == record.line);
        for cell in &record.cells {
            let has_quote = cell.text.contains('"');
            met.shows_quoting |= cell.is_quoted && (has_quote || is_header);
            met.has_bare_quote |= !cell.is_quoted && has_quote && !cell.text.starts_with("=\"");
            if cell.text.contains(['\r', '\n']) {
                met.long_field.get_or_insert(record.line);
            }
        }
        if record.filled() > 0 && !(record.width()..=record.cells.len()).contains(&width) {
            break;
        }
    }
    Ok(met)
}

/// Where neither way is sound it is that of CSV, and reading the rows then reports the fault.
pub(super) fn find(open: impl Fn() -> Box<dyn BufRead + Send>, dialect: &Dialect) -> Result<Quoting> {
    if !has_quote(open())? {
        return Ok(Quoting::Csv);
    }
    let quoted = attempt(open(), dialect, Quoting::Csv)?;
    let is_clear = quoted.shows_quoting || (quoted.is_sound && !quoted.has_bare_quote && quoted.long_field.is_none());
    if is_clear || !attempt(open(), dialect, Quoting::None)?.is_sound {
        return Ok(Quoting::Csv);
    }
    match quoted.long_field.filter(|_| quoted.is_sound && !quoted.has_bare_quote) {
        None => Ok(Quoting::None),
        Some(line) => Err(format!(
            "line {line} has a quote that may be part of the text, or may open a field of several lines. Give --quoting none if it is text, or else --quoting csv."
        )
        .into()),
    }
}
