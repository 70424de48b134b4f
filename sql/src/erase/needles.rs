//! The texts by which a read or a proposal could name what is erased. They are only ever in memory.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use aho_corasick::AhoCorasick;
use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::text_types::{JSON, UUID};
use serde_json::Value;

use crate::parse::tokens::without_texts;

/// A shorter text names nobody, and would be found in most statements.
const BYTES_MIN: usize = 3;
const TOTAL_BYTES_MAX: usize = 16 << 20;
/// Only this much of a text is searched for, and the rest compared. An automaton grows far faster than a long text.
const HEAD_BYTES_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Needles {
    texts: HashSet<String>,
    bytes: usize,
    /// A hash of each text that is sure to be an erased value. Unlike `texts`, it holds them all, however many.
    values: HashSet<u64>,
}

/// Finds the texts of some `Needles`.
pub(super) struct Matcher {
    finder: AhoCorasick,
    /// The whole text of each of its patterns.
    spellings: Vec<Vec<u8>>,
    /// There were too many texts to keep, so any literal may be one.
    is_full: bool,
    values: HashSet<u64>,
}

fn hash(text: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(text.to_lowercase())
}

fn each_text(columns: &[ArrayRef], mut each: impl FnMut(&str)) -> Result<()> {
    for values in
        columns.iter().filter(|values| values.data_type().is_string() || [JSON, UUID].contains(values.data_type()))
    {
        for text in cast(values, &DataType::Utf8View)?.as_string_view().iter().flatten() {
            match *values.data_type() == JSON {
                true => each_string(&serde_json::from_str(text)?, &mut each),
                false => each(text),
            }
        }
    }
    Ok(())
}

fn each_string(json: &Value, each: &mut impl FnMut(&str)) {
    match json {
        Value::String(text) => each(text),
        Value::Array(items) => items.iter().for_each(|item| each_string(item, each)),
        Value::Object(entries) => entries.values().for_each(|item| each_string(item, each)),
        _ => {}
    }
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
        self.texts.is_empty() && self.values.is_empty()
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.texts.extend(other.texts);
        self.values.extend(other.values);
        self.bytes += other.bytes;
    }

    pub(super) fn add_value(&mut self, text: &str) {
        self.values.extend((text.len() >= BYTES_MIN).then(|| hash(text)));
        self.add(text);
    }

    pub(super) fn add(&mut self, text: &str) {
        if text.len() >= BYTES_MIN && !self.is_full() && !self.texts.contains(text) {
            self.bytes += text.len();
            self.texts.insert(text.to_owned());
        }
    }

    pub(super) fn add_all(&mut self, columns: &[ArrayRef]) -> Result<()> {
        each_text(columns, |text| self.add_value(text))
    }

    /// Removes the texts in `columns`. A value that other rows keep, such as a currency, is not what is being erased.
    pub(super) fn cross_off(&mut self, columns: &[ArrayRef]) -> Result<()> {
        each_text(columns, |text| {
            self.texts.remove(text);
            self.values.remove(&hash(text));
        })
    }

    pub(super) fn matcher(&self) -> Result<Matcher> {
        let spellings = self.texts.iter().flat_map(|text| {
            let json = Value::from(text.as_str()).to_string();
            let texts = [text.clone(), text.replace('\'', "''"), json[1..json.len() - 1].to_owned()];
            let ids = uuid::Uuid::try_parse(text).into_iter().flat_map(|id| {
                [id.hyphenated().to_string().into(), id.simple().to_string().into(), id.as_bytes().to_vec()]
            });
            texts.into_iter().map(String::into_bytes).chain(ids).collect::<HashSet<_>>()
        });
        let spellings: Vec<Vec<u8>> = spellings.collect();
        let heads = spellings.iter().map(|text| &text[..text.len().min(HEAD_BYTES_MAX)]);
        let finder = AhoCorasick::builder().ascii_case_insensitive(true).build(heads);
        let finder = finder.map_err(|cause| Error::internal(cause.to_string()))?;
        Ok(Matcher { finder, spellings, is_full: self.is_full(), values: self.values.clone() })
    }
}

impl Matcher {
    fn finds(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.finder.find_overlapping_iter(text).filter_map(|head| {
            let spelling = &self.spellings[head.pattern()];
            let found = head.start()..head.start() + spelling.len();
            let own = text.get(found.clone())?;
            (is_whole(text, found.clone()) && own.as_bytes().eq_ignore_ascii_case(spelling)).then_some(found)
        })
    }

    /// Whether a text is an erased value, in any case.
    pub(super) fn equals(&self, text: &str) -> bool {
        self.values.contains(&hash(text))
    }

    /// Whether a text is known to hold one, as whole words.
    pub(super) fn is_found_in(&self, text: &str) -> bool {
        self.finds(text).next().is_some() || (self.is_full && self.equals(text))
    }

    /// Whether bytes may hold one. What stands beside it there says nothing.
    pub(super) fn may_be_among(&self, bytes: &[u8]) -> bool {
        self.is_full || self.finder.is_match(bytes)
    }

    /// Whether a text may hold one.
    pub(super) fn may_be_in(&self, text: &str) -> bool {
        self.is_full || self.is_found_in(text)
    }

    /// A statement without the literals that name an erased text, or `None` if it has none. A keyword, a function or a column
    /// names nobody, whatever it is called. In a comment or a quoted name, it takes more than one word.
    pub(super) fn redacted(&self, sql: &str) -> Result<Option<String>> {
        let names_one = |text: &str, is_literal: bool| match is_literal {
            true => self.may_be_in(text),
            false => self.finds(text).any(|found| text[found].contains(|c: char| !c.is_alphanumeric() && c != '_')),
        };
        if self.may_be_in(sql) { without_texts(sql, names_one) } else { Ok(None) }
    }
}
