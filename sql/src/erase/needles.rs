//! The texts by which a recorded read could name what is erased. They are only ever in memory.

use std::collections::HashSet;
use std::ops::Range;

use aho_corasick::AhoCorasick;
use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};

/// A shorter text names nobody, and would be found in most statements.
const BYTES_MIN: usize = 3;
const TOTAL_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Needles {
    texts: HashSet<String>,
    bytes: usize,
}

fn each_text(columns: &[ArrayRef], mut each: impl FnMut(&str)) -> Result<()> {
    for values in columns.iter().filter(|values| values.data_type().is_string()) {
        cast(values, &DataType::Utf8View)?.as_string_view().iter().flatten().for_each(&mut each);
    }
    Ok(())
}

/// Whether a match is a whole word, unlike "tom" in "customer". The letter of an escape such as `\n` is no part of a word.
fn is_whole(text: &str, found: Range<usize>) -> bool {
    let joins = |one: Option<char>, other: Option<char>| {
        one.zip(other).is_some_and(|(one, other)| one.is_ascii_alphanumeric() && other.is_ascii_alphanumeric())
    };
    let (mut before, own, after) = (text[..found.start].chars(), &text[found.clone()], &text[found.end..]);
    let is_after_word = joins(before.next_back(), own.chars().next()) && before.next_back() != Some('\\');
    !is_after_word && !joins(own.chars().next_back(), after.chars().next())
}

impl Needles {
    fn is_full(&self) -> bool {
        self.bytes > TOTAL_BYTES_MAX
    }

    pub(super) fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    pub(super) fn add(&mut self, text: &str) {
        if text.len() >= BYTES_MIN && !self.is_full() && !self.texts.contains(text) {
            self.bytes += text.len();
            self.texts.insert(text.to_owned());
        }
    }

    pub(super) fn add_all(&mut self, columns: &[ArrayRef]) -> Result<()> {
        each_text(columns, |text| self.add(text))
    }

    /// Removes the texts in `columns`. A value that other rows keep, such as a currency, is not what is being erased.
    pub(super) fn cross_off(&mut self, columns: &[ArrayRef]) -> Result<()> {
        each_text(columns, |text| _ = self.texts.remove(text))
    }

    /// Gives a test of whether SQL or JSON contains any of the texts. If there were too many to keep, everything matches.
    pub(super) fn matcher(&self) -> Result<impl Fn(&str) -> bool + use<>> {
        let spellings = self.texts.iter().flat_map(|text| {
            let json = serde_json::Value::from(text.as_str()).to_string();
            HashSet::from([text.clone(), text.replace('\'', "''"), json[1..json.len() - 1].to_owned()])
        });
        let finder = AhoCorasick::builder().ascii_case_insensitive(true).build(spellings);
        let (finder, is_full) = (finder.map_err(|cause| Error::internal(cause.to_string()))?, self.is_full());
        Ok(move |text: &str| is_full || finder.find_overlapping_iter(text).any(|found| is_whole(text, found.range())))
    }
}
