//! Tells a new column of text from one of numbers or dates that has some stray text in it, such as `#DIV/0!` or a row
//! of units. A column keeps its type for good, and as text 9.50 is more than 10.25, so strays are refused.

use std::collections::HashSet;

use super::numbers::MARKS;
use super::readings::Example;
use super::{Result, argument, numbers};

/// Further words are not remembered, and each counts as a different one.
const WORDS_MAX: usize = 100;
const WORD_BYTES_MAX: usize = 100;
/// How many codes with letters make a column one of codes. One alone may be a typing error.
const LETTERED_CODES_MIN: usize = 2;

#[derive(Clone, Default)]
pub(super) struct Sort {
    count: usize,
    first: Option<Example>,
}

impl Sort {
    pub(super) fn note(&mut self, line: u64, text: &str) {
        self.count += 1;
        self.note_uncounted(line, text);
    }

    /// For a value that says nothing about what its column is meant to hold.
    pub(super) fn note_uncounted(&mut self, line: u64, text: &str) {
        self.first.get_or_insert_with(|| Example::new(line, text));
    }
}

/// How many of a column's values in one file are of each sort.
#[derive(Clone, Default)]
pub(super) struct Census {
    pub numbers: Sort,
    pub moments: Sort,
    /// Anything else. Each counts once, since a mark for "no value" repeats and real text varies.
    words: Sort,
    seen: HashSet<String>,
    lettered_codes: usize,
    /// Such as 007.
    pub has_coded_number: bool,
    pub has_fraction: bool,
}

/// Such as C536379 or 85123A.
fn is_lettered_code(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase() || b"-_/".contains(&byte))
        && text.bytes().any(|byte| byte.is_ascii_digit())
        && text.bytes().any(|byte| byte.is_ascii_uppercase())
}

impl Census {
    pub(super) fn note_word(&mut self, line: u64, text: &str) {
        let is_spreadsheet_error = text.starts_with('#') && text.ends_with(['!', '?']);
        if is_spreadsheet_error || self.seen.contains(text) {
            return self.words.note_uncounted(line, text);
        }
        if self.seen.len() < WORDS_MAX && text.len() <= WORD_BYTES_MAX {
            self.seen.insert(text.to_owned());
        }
        self.words.note(line, text);
        self.lettered_codes += usize::from(is_lettered_code(text));
    }
}

/// Whether the whole numbers in a column are codes, like others in it. It has a census for each file.
pub(super) fn are_codes(files: &[&Census]) -> bool {
    let lettered: usize = files.iter().map(|census| census.lettered_codes).sum();
    !files.iter().any(|census| census.has_fraction)
        && (lettered >= LETTERED_CODES_MIN || files.iter().any(|census| census.has_coded_number))
}

/// For a column that would be text. `files` has each file's name, and its census of the column.
pub(super) fn check(name: &str, files: &[(&str, &Census)]) -> Result<()> {
    let all: Vec<&Census> = files.iter().map(|(_, census)| *census).collect();
    let total = |count: fn(&Census) -> usize| all.iter().copied().map(count).sum::<usize>();
    let (numbers, moments) = (total(|census| census.numbers.count), total(|census| census.moments.count));
    let is_numeric = numbers >= moments;
    if numbers.max(moments) < total(|census| census.words.count).max(1) || (is_numeric && are_codes(&all)) {
        return Ok(());
    }
    let stray = files.iter().find_map(|(label, census)| {
        let others = [&census.words, if is_numeric { &census.moments } else { &census.numbers }];
        Some((label, others.into_iter().filter_map(|sort| sort.first.as_ref()).min_by_key(|stray| stray.line)?))
    });
    let Some((label, stray)) = stray else { return Ok(()) };
    let (sort, column) = (if is_numeric { "numbers" } else { "dates" }, argument(name));
    let way_out = match MARKS.iter().any(|mark| is_numeric && numbers::read(&stray.text, *mark).is_some()) {
        true => format!("--number {column} if it is a number too"),
        false => format!("--null {} if it means no value", argument(&stray.text)),
    };
    Err(format!(
        "{label}: {} among {sort}, which would make them all text. Correct or remove it, or give {way_out}, or --text {column} to keep the column as text.",
        stray.in_column(name)
    )
    .into())
}
