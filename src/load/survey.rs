//! Gathers what the values of a CSV or JSON column say about its type, and about how it spells numbers and dates.

use asofdb_catalog::model::column::ColumnType;
use serde_json::Value;

use super::dates::ORDERS;
use super::guess::Guess;
use super::numbers::{Code, MARKS};
use super::readings::{Example, Readings};
use super::sheet::Stored;
use super::strays::{Census, are_codes};
use super::{Reading, cells, dates, numbers};

/// Texts that mean NULL, except in a column of text, where they are kept as they are.
const NO_VALUES: [&str; 7] = ["", "null", "n/a", "na", "#n/a", "none", "\\n"];
const TOTALS: [&str; 7] = ["total", "totals", "grand total", "sum", "summe", "totaal", "totalt"];
const REGULAR_VALUES_MIN: usize = 2;
const NOT_FINITE: [&str; 8] = ["NaN", "nan", "inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"];

pub(super) fn is_no_value(text: &str) -> bool {
    text.len() <= 4 && NO_VALUES.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(super) fn is_numeric(kind: &ColumnType) -> bool {
    matches!(kind, ColumnType::Int | ColumnType::BigInt | ColumnType::Decimal { .. }) || kind.is_float()
}

pub(super) fn is_moment(kind: &ColumnType) -> bool {
    matches!(kind, ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz)
}

/// What the register or a flag says that a column holds.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Wanted {
    #[default]
    Unknown,
    Numbers,
    Moments,
    Other,
}

#[derive(Clone, Default)]
pub(super) struct Survey {
    pub wanted: Wanted,
    /// Whether the register is yet to be created.
    pub is_new: bool,
    /// Of a column of a sheet.
    pub stored: Option<Stored>,
    /// Strings that are values, unlike `N/A`.
    texts: usize,
    booleans: usize,
    has_no_value: bool,
    currency: Option<char>,
    /// The first value in a second currency.
    pub other_currency: Option<Example>,
    pub has_comma: bool,
    /// The first number that could as well be a list or a code, as 101,102 could.
    pub list: Option<Example>,
    /// Whether some value has a sign or a separator and can only be a number, as 0,5 and 1,000 can.
    pub has_sure_number: bool,
    pub numbers: Readings<2>,
    pub dates: Readings<3>,
    /// Of JSON's values that are not strings.
    pub others: Guess,
    pub census: Census,
}

impl Survey {
    /// `kind` is the register's type for the column, if the register exists.
    pub(super) fn new(name: &str, kind: Option<&ColumnType>, reading: &Reading) -> Self {
        let wanted = match kind {
            _ if reading.is_skipped(name) => Wanted::Other,
            Some(kind) if is_numeric(kind) => Wanted::Numbers,
            Some(kind) if is_moment(kind) => Wanted::Moments,
            None if reading.is_number(name) => Wanted::Numbers,
            None if !reading.is_text(name) => Wanted::Unknown,
            _ => Wanted::Other,
        };
        Self { wanted, is_new: kind.is_none(), ..Self::default() }
    }

    pub(super) fn has_numbers(&self) -> bool {
        let are_all = self.numbers.count == self.texts && self.other_currency.is_none() && !are_codes(&[&self.census]);
        self.numbers.count > 0 && (self.wanted == Wanted::Numbers || are_all)
    }

    pub(super) fn has_moments(&self) -> bool {
        self.dates.count > 0 && (self.wanted == Wanted::Moments || self.dates.count == self.texts)
    }

    /// The guess for its strings, if they are neither numbers nor dates.
    pub(super) fn other_guess(&self) -> Guess {
        match self.texts {
            0 if self.has_no_value => Guess::NoValue,
            0 => Guess::Nothing,
            _ if self.stored == Some(Stored::Times) => Guess::Time,
            texts if texts == self.booleans => Guess::Boolean,
            _ => Guess::Text,
        }
    }

    pub(super) fn is_label_of_totals(&self, text: &str) -> bool {
        TOTALS.iter().any(|word| word.eq_ignore_ascii_case(text.trim().trim_end_matches(':')))
            && self.is_new
            && self.texts >= REGULAR_VALUES_MIN
            && (self.has_numbers() || self.has_moments())
    }

    pub(super) fn note(&mut self, line: u64, value: &Value, is_json: bool, reading: &Reading) {
        // A sheet has numbers of its own too. Among them, text that spells one is a number that was stored as text.
        let is_json = is_json || self.stored.is_some_and(|stored| stored != Stored::Numbers);
        match value {
            _ if self.wanted == Wanted::Other => {}
            Value::String(text) if is_no_value(text.trim()) => self.has_no_value = true,
            Value::String(text) => self.note_text(line, text.trim(), is_json, reading),
            Value::Null => {}
            _ if self.is_new => self.note_json(line, value),
            _ => {}
        }
    }

    fn note_json(&mut self, line: u64, value: &Value) {
        let guess = match value {
            Value::Number(number) if self.stored.is_some() => cells::guess(&number.to_string()),
            _ => Guess::of_json(value, 0),
        };
        self.others = std::mem::take(&mut self.others).and(guess);
        match value {
            Value::Number(number) => {
                let text = number.to_string();
                self.census.has_fraction |= numbers::has_fraction(&text);
                self.census.numbers.note(line, &text);
            }
            Value::Array(_) => self.census.note_word(line, "[…]"),
            Value::Object(_) => self.census.note_word(line, "{…}"),
            other => self.census.note_word(line, &other.to_string()),
        }
    }

    fn note_text(&mut self, line: u64, text: &str, is_json: bool, reading: &Reading) {
        self.texts += 1;
        self.booleans +=
            usize::from(!is_json && (text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false")));
        let may_be = |sort| self.wanted == sort || self.wanted == Wanted::Unknown;
        let (may_be_number, may_be_moment) = (may_be(Wanted::Numbers), may_be(Wanted::Moments));
        let is_noted = (may_be_number && self.note_number(line, text, is_json, reading))
            || (may_be_moment && self.note_moment(line, text, reading));
        if !is_noted {
            self.census.note_word(line, text);
        }
    }

    /// Says whether it counts as a number.
    fn note_number(&mut self, line: u64, text: &str, is_json: bool, reading: &Reading) -> bool {
        let is_open = self.wanted == Wanted::Unknown;
        // JSON has numbers of its own, so a string that looks like one is meant as text.
        let is_meant_as_text = is_open && is_json;
        if NOT_FINITE.contains(&text) && !is_meant_as_text {
            self.numbers.note(line, text, MARKS.map(|_| Some((text, Guess::Double))));
            self.census.numbers.note_uncounted(line, text);
            return true;
        }
        let is_weighed = |mark| reading.decimal.is_none_or(|given| given == mark);
        let read = MARKS.map(|mark| is_weighed(mark).then(|| numbers::read(text, mark)).flatten());
        let Some(number) = read.iter().flatten().next() else { return false };
        self.census.has_coded_number |= number.code.is_some();
        if is_meant_as_text || (is_open && number.code == Some(Code::Anywhere)) {
            return false;
        }
        if number.currency.is_some_and(|own| *self.currency.get_or_insert(own) != own) {
            self.other_currency.get_or_insert_with(|| Example::new(line, text));
        }
        if !text.bytes().all(|byte| byte.is_ascii_digit()) {
            self.has_comma |= text.contains(',');
            self.census.has_fraction = self.census.has_fraction || numbers::has_fraction(&number.text);
            if !self.has_sure_number && numbers::is_like_list(text) {
                self.list.get_or_insert_with(|| Example::new(line, text));
            } else {
                // A value such as 1.000 proves nothing, since both decimal marks read it.
                self.has_sure_number |= !text.contains('.') || read.contains(&None);
            }
        }
        self.census.numbers.note(line, text);
        let ways =
            read.each_ref().map(|number| number.as_ref().map(|number| (&*number.text, Guess::of_number(&number.text))));
        self.numbers.note(line, text, ways);
        true
    }

    /// Says whether it is a date.
    fn note_moment(&mut self, line: u64, text: &str, reading: &Reading) -> bool {
        let is_weighed =
            |order| reading.date_order.map_or_else(|| dates::is_usual(text, order), |given| given == order);
        let read = ORDERS.map(|order| is_weighed(order).then(|| dates::read(text, order)).flatten());
        if read.iter().all(Option::is_none) {
            return false;
        }
        let guess = |moment: &dates::Moment| match (moment.has_time, moment.has_offset) {
            (false, _) => Guess::Date,
            (_, false) => Guess::Timestamp,
            _ => Guess::TimestampTz,
        };
        self.dates.note(
            line,
            text,
            read.each_ref().map(|moment| moment.as_ref().map(|moment| (&*moment.text, guess(moment)))),
        );
        self.census.moments.note(line, text);
        true
    }
}
