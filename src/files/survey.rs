//! What all the values of a text column say about its type, and about how it spells numbers and dates.

use asofdb_catalog::ColumnType;
use serde_json::Value;

use super::dates::{self, ORDERS, Order};
use super::guess::Guess;
use super::numbers::{self, MARKS, Mark};
use super::{Reading, Result, shown};

/// In a column of text they are text.
const NO_VALUES: [&str; 7] = ["", "null", "n/a", "na", "#n/a", "none", "\\n"];
const TOTALS: [&str; 7] = ["total", "totals", "grand total", "sum", "summe", "totaal", "totalt"];
const REGULAR_VALUES_MIN: usize = 2;
const NOT_FINITE: [&str; 5] = ["NaN", "inf", "-inf", "Infinity", "-Infinity"];

pub(super) fn is_no_value(text: &str) -> bool {
    text.len() <= 4 && NO_VALUES.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// A column's values, read in each of `N` ways.
#[derive(Clone)]
struct Readings<const N: usize> {
    failures: [usize; N],
    /// Values that no way can read.
    junk: usize,
    /// For two ways, the first value that both read, and differently, with its line.
    disputes: [[Option<(u64, String)>; N]; N],
    guesses: [Guess; N],
}

impl<const N: usize> Default for Readings<N> {
    fn default() -> Self {
        use std::array::from_fn;
        Self {
            failures: [0; N],
            junk: 0,
            disputes: from_fn(|_| from_fn(|_| None)),
            guesses: from_fn(|_| Guess::Nothing),
        }
    }
}

impl<const N: usize> Readings<N> {
    fn note(&mut self, line: u64, text: &str, read: [Option<(&str, Guess)>; N]) {
        if read.iter().all(Option::is_none) {
            self.junk += 1;
            return;
        }
        for (way, own) in read.iter().enumerate() {
            let Some((value, guess)) = own else {
                self.failures[way] += 1;
                continue;
            };
            self.guesses[way] = std::mem::take(&mut self.guesses[way]).and(guess.clone());
            for other in (0..way).filter(|other| read[*other].as_ref().is_some_and(|(theirs, _)| theirs != value)) {
                self.disputes[way][other].get_or_insert_with(|| (line, text.to_owned()));
            }
        }
    }

    fn has_a_way(&self) -> bool {
        self.junk == 0 && self.failures.contains(&0)
    }

    /// The way with the fewest failures. Between equals the file's other columns decide, then `usual`, or else a disputed value is given.
    fn choose(
        &self,
        others: &[&Self],
        usual: impl Fn(&str) -> Option<usize>,
    ) -> std::result::Result<usize, (u64, String)> {
        let fewest = self.failures.iter().min();
        let own: Vec<usize> = (0..N).filter(|way| Some(&self.failures[*way]) == fewest).collect();
        let shared: Vec<usize> =
            own.iter().copied().filter(|way| others.iter().all(|other| other.failures[*way] == 0)).collect();
        let ways = if shared.is_empty() { own } else { shared };
        match ways.iter().find_map(|way| ways.iter().find_map(|other| self.disputes[*way][*other].as_ref())) {
            Some(dispute) => usual(&dispute.1).ok_or_else(|| dispute.clone()),
            None => Ok(ways.first().copied().unwrap_or(0)),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Survey {
    /// The register's type for the column, if it exists.
    wanted: Option<ColumnType>,
    texts: usize,
    booleans: usize,
    has_no_value: bool,
    is_like_code: bool,
    currency: Option<char>,
    /// The first value in a second currency, with its line.
    other_currency: Option<(u64, String)>,
    /// The first text among numbers or dates, with its line.
    odd_value: Option<(u64, String)>,
    has_comma: bool,
    numbers: Readings<2>,
    dates: Readings<3>,
    /// Of JSON's values that are not strings.
    others: Guess,
}

pub(super) fn is_numeric(kind: &ColumnType) -> bool {
    matches!(kind, ColumnType::Int | ColumnType::BigInt | ColumnType::Decimal { .. }) || kind.is_float()
}

pub(super) fn is_moment(kind: &ColumnType) -> bool {
    matches!(kind, ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz)
}

impl Survey {
    pub(super) fn new(wanted: Option<ColumnType>) -> Self {
        Self { wanted, ..Self::default() }
    }

    fn may_be_number(&self) -> bool {
        self.wanted.as_ref().map_or_else(|| self.numbers.has_a_way() && !self.is_like_code, is_numeric)
    }

    fn may_be_moment(&self) -> bool {
        self.wanted.as_ref().map_or_else(|| self.dates.has_a_way(), is_moment)
    }

    /// Whether a new register's column has had some values, and only numbers or dates.
    fn is_regular(&self) -> bool {
        self.wanted.is_none() && self.texts >= REGULAR_VALUES_MIN && (self.may_be_number() || self.may_be_moment())
    }

    pub(super) fn is_label_of_totals(&self, text: &str) -> bool {
        TOTALS.iter().any(|word| word.eq_ignore_ascii_case(text.trim().trim_end_matches(':'))) && self.is_regular()
    }

    pub(super) fn note(&mut self, line: u64, value: &Value, is_json: bool, reading: &Reading) {
        let Value::String(text) = value else {
            if self.wanted.is_none() {
                self.others = std::mem::take(&mut self.others).and(Guess::of_json(value, 0));
            }
            return;
        };
        let text = text.trim();
        if is_no_value(text) {
            self.has_no_value = true;
            return;
        }
        let was_regular = self.is_regular();
        // JSON has numbers and booleans of its own, so a string that looks like one is meant as text.
        (self.texts, self.is_like_code) = (self.texts + 1, self.is_like_code || is_json);
        self.booleans +=
            usize::from(!is_json && (text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false")));
        if self.may_be_number() && NOT_FINITE.contains(&text) {
            self.numbers.note(line, text, MARKS.map(|_| Some((text, Guess::Double))));
        } else if self.may_be_number() {
            let read = MARKS
                .map(|mark| numbers::read(text, mark).filter(|_| reading.decimal.is_none_or(|given| given == mark)));
            for number in read.iter().flatten() {
                let is_another_currency = number.currency.is_some_and(|own| *self.currency.get_or_insert(own) != own);
                self.is_like_code |= number.code.is_some() || is_another_currency;
                if is_another_currency {
                    self.other_currency.get_or_insert_with(|| (line, text.to_owned()));
                }
            }
            self.has_comma |= text.contains(',');
            self.numbers.note(
                line,
                text,
                read.each_ref()
                    .map(|number| number.as_ref().map(|number| (number.text.as_str(), Guess::of_number(&number.text)))),
            );
        }
        if self.may_be_moment() {
            let is_weighed =
                |order| reading.date_order.map_or_else(|| dates::is_usual(text, order), |given| given == order);
            let read = ORDERS.map(|order| is_weighed(order).then(|| dates::read(text, order)).flatten());
            let guess = |moment: &dates::Moment| match (moment.has_time, moment.has_offset) {
                (false, _) => Guess::Date,
                (_, false) => Guess::Timestamp,
                _ => Guess::TimestampTz,
            };
            self.dates.note(
                line,
                text,
                read.each_ref().map(|moment| moment.as_ref().map(|moment| (moment.text.as_str(), guess(moment)))),
            );
        }
        if was_regular && !self.is_regular() {
            self.odd_value = Some((line, text.to_owned()));
        }
    }
}

/// How one column is read.
#[derive(Clone)]
pub(super) struct Spelling {
    pub mark: Mark,
    pub order: Order,
    pub guess: Guess,
    pub odd_value: Option<(u64, String)>,
}

/// `is_plain` says that the file has commas between its fields, or is JSON. Then 1.234 is as SQL would read it.
pub(super) fn conclude(
    names: &[String],
    surveys: &[Survey],
    is_plain: bool,
    reading: &Reading,
) -> Result<Vec<Spelling>> {
    let is_number = |survey: &Survey| {
        // Such as the address 10.100.200.250, which would need thousands between points.
        let is_dotted_code = is_plain
            && survey.wanted.is_none()
            && reading.decimal.is_none()
            && survey.numbers.failures[0] > 0
            && !survey.has_comma;
        survey.texts > 0 && survey.may_be_number() && !is_dotted_code
    };
    let is_moment = |survey: &Survey| survey.texts > 0 && survey.may_be_moment();
    let numbers: Vec<_> = surveys.iter().filter(|survey| is_number(survey)).map(|survey| &survey.numbers).collect();
    let dates: Vec<_> = surveys.iter().filter(|survey| is_moment(survey)).map(|survey| &survey.dates).collect();
    let each = names.iter().zip(surveys).map(|(name, survey)| {
        let ambiguous = |(line, text): (u64, String), how: &str| {
            format!(
                "line {line}: column {name} has '{}', {how}, and nothing else in the file tells which.",
                shown(&text)
            )
        };
        let (mut mark, mut order, mut guess) =
            (reading.decimal.unwrap_or(Mark::Point), reading.date_order.unwrap_or(Order::Dmy), Guess::Text);
        if is_number(survey) {
if let Some((line, text)) = &survey.other_currency {
return Err(format!("line {line}: column {name} has '{}', and an earlier value in another currency. Give the currency a column of its own.", shown(text)).into());
}
let way = survey.numbers.choose(&numbers, |text| (is_plain && text.contains('.')).then_some(0));
            let way = way.map_err(|dispute| {
                ambiguous(dispute, "which may have decimals or thousands") + " Give --decimal point or --decimal comma."
            })?;
            (mark, guess) = (reading.decimal.unwrap_or(MARKS[way]), survey.numbers.guesses[way].clone());
        } else if is_moment(survey) {
            let way = survey.dates.choose(&dates, |_| None);
            let way = way.map_err(|dispute| {
                ambiguous(dispute, "which may be either of two dates") + " Give --date-order dmy, mdy or ymd."
            })?;
            (order, guess) = (reading.date_order.unwrap_or(ORDERS[way]), survey.dates.guesses[way].clone());
        } else if survey.texts == 0 && (!survey.has_no_value || survey.others != Guess::Nothing) {
            guess = Guess::Nothing;
        } else if survey.texts > 0 && survey.booleans == survey.texts {
            guess = Guess::Boolean;
        }
        Ok(Spelling { mark, order, guess: guess.and(survey.others.clone()), odd_value: survey.odd_value.clone() })
    });
    each.collect()
}
