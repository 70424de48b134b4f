//! Finds the header among a CSV file's first records. What is above it is dropped, so a doubt about it is a refusal.

use super::csv::Record;
use super::source::column_for;
use super::survey::is_no_value;
use super::{dates, numbers};

const TITLE_RECORDS_MAX: usize = 50;

pub(super) struct Header {
    /// Among the records.
    pub place: usize,
    /// How many of the register's columns it names.
    pub matches: usize,
    /// Whether this is surely the header. If not, it may be a row with too many fields, below the real header.
    pub is_sure: bool,
}

fn is_number_or_date(text: &str) -> bool {
    numbers::MARKS.iter().any(|mark| numbers::read(text.trim(), *mark).is_some())
        || dates::ORDERS.iter().any(|order| dates::read(text.trim(), *order).is_some())
}

/// Whether it is unlikely to be a column's name, as a year is not.
pub(super) fn is_value(text: &str) -> bool {
    let text = text.trim();
    let is_year = text.len() == 4 && text.parse().is_ok_and(|year: u32| (1900..2200).contains(&year));
    !is_year && is_number_or_date(text)
}

/// The first record that is about as wide and as full as most are.
fn first_full(records: &[Record], delimiter: u8) -> usize {
    let usual = |measure: fn(&Record) -> usize| {
        let mut counts: Vec<usize> = records.iter().map(measure).collect();
        counts.sort_unstable();
        counts.get(counts.len() * 3 / 4).copied().unwrap_or(0)
    };
    let (width, filled) = (usual(Record::width), usual(Record::filled));
    // In a file of one column, 1,5 is no pair.
    let is_one_value = |record: &Record| {
        delimiter == b',' && is_value(&record.cells.iter().map(|cell| &*cell.text).collect::<Vec<_>>().join(","))
    };
    // A header may lack a few names, as pandas leaves out the first.
    let is_full = |record: &Record| record.filled() + 1 >= filled || record.filled() * 2 > filled;
    let mut candidates = records.iter().take(TITLE_RECORDS_MAX);
    candidates.position(|record| record.width() >= width && is_full(record) && !is_one_value(record)).unwrap_or(0)
}

/// Whether `header` has a word above a column that is mostly numbers or dates, as no row would.
fn heads_values(header: &Record, rows: &[Record]) -> bool {
    header.cells.iter().enumerate().any(|(place, name)| {
        let texts = rows.iter().filter_map(|row| row.cells.get(place)).map(|cell| cell.text.trim());
        let votes = texts.filter(|text| !is_no_value(text)).map(|text| if is_number_or_date(text) { 1 } else { -1 });
        !is_no_value(name.text.trim()) && !is_number_or_date(&name.text) && votes.sum::<i32>() > 0
    })
}

/// `is_named` says that `header` has the names of the register's columns.
fn is_title(above: &[Record], header: &Record, rows: &[Record], is_named: bool) -> bool {
    let Some(last) = above.last() else { return true };
    let (is_set_apart, fullest) = (last.line + 1 < header.line, above.iter().map(Record::filled).max().unwrap_or(0));
    if is_named {
        return is_set_apart || fullest < header.filled();
    }
    let is_table = above.windows(2).any(|pair| pair[0].filled() > 1 && pair[0].filled() == pair[1].filled());
    let is_plain_title = is_set_apart && fullest == 1 && !rows.is_empty();
    // A spreadsheet pads a title with empty fields, and a sentence has a space after its comma.
    let is_caption = |title: &Record| {
        title.cells.len() == header.cells.len()
            || title.cells.iter().skip(1).all(|cell| cell.text.is_empty() || cell.text.starts_with(' '))
    };
    let is_small = fullest * 2 <= header.filled() && above.len() <= header.filled() && above.iter().all(is_caption);
    !is_table
        && !header.cells.iter().any(|cell| is_value(&cell.text))
        && (is_plain_title || (heads_values(header, rows) && (is_set_apart || is_small)))
}

impl Header {
    /// `records` has no blank ones. `known` are the columns of the register, if it exists.
    pub(super) fn find(records: &[Record], delimiter: u8, known: &[&str], may_have_title: bool) -> Self {
        let matches =
            |record: &Record| record.cells.iter().filter(|cell| column_for(known, &cell.text).is_some()).count();
        let named = records.iter().take(TITLE_RECORDS_MAX).position(|record| matches(record) * 2 > record.filled());
        let place = match named {
            _ if !may_have_title => 0,
            Some(place) => place,
            None if records.first().is_some_and(|first| matches(first) > 0) => 0,
            None => first_full(records, delimiter),
        };
        let Some((above, [header, rows @ ..])) = records.split_at_checked(place) else {
            return Self { place, matches: 0, is_sure: true };
        };
        Self { place, matches: matches(header), is_sure: is_title(above, header, rows, named.is_some()) }
    }
}
