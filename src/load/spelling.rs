//! Decides from the surveys of a file's columns how each spells numbers and dates, or says what leaves that in doubt.

use super::dates::{ORDERS, Order};
use super::guess::Guess;
use super::numbers::{MARKS, Mark};
use super::readings::Example;
use super::strays::Census;
use super::survey::{Survey, Wanted};
use super::{Reading, Result, argument};

/// Places in `MARKS`.
const POINT: usize = 0;
const COMMA: usize = 1;

/// How one column is read.
#[derive(Clone)]
pub(super) struct Spelling {
    pub mark: Mark,
    pub order: Order,
    pub guess: Guess,
    pub census: Census,
}

/// What a whole file says about each of its columns.
struct Evidence<'a> {
    reading: &'a Reading,
    /// `None` for JSON.
    delimiter: Option<u8>,
    numbers: Vec<&'a Survey>,
    moments: Vec<&'a Survey>,
}

fn refusal(name: &str, survey: &Survey, value: &Example, why: &str) -> String {
    let column = argument(&name.split_whitespace().collect::<Vec<_>>().join("_").to_lowercase());
    let as_text = format!(" To keep the column as text, give --text {column}.");
    format!("{}, {why}.{}", value.in_column(name), if survey.is_new { &as_text[..] } else { "" })
}

impl Evidence<'_> {
    /// Programs that put commas between fields, or write JSON, mostly write a decimal point.
    fn is_plain(&self) -> bool {
        self.delimiter.is_none_or(|delimiter| delimiter == b',')
    }

    fn has_numbers(&self, survey: &Survey) -> bool {
        // Such as the address 10.100.200.250, which would need thousands between points.
        let has_dotted_codes = self.is_plain()
            && survey.wanted == Wanted::Unknown
            && self.reading.decimal.is_none()
            && !survey.has_comma
            && !survey.numbers.reads_all(POINT)
            && survey.numbers.reads_all(COMMA);
        survey.has_numbers() && !has_dotted_codes
    }

    /// Whether every column of numbers can be read with that mark.
    fn allows(&self, mark: usize) -> bool {
        self.numbers.iter().all(|survey| survey.numbers.reads_all(mark))
    }

    /// Whether every column allows that mark, and one that surely holds numbers cannot be read with the other.
    fn proves(&self, mark: usize) -> bool {
        self.allows(mark)
            && self.numbers.iter().any(|survey| survey.has_sure_number && !survey.numbers.reads_all(1 - mark))
    }

    fn mark(&self, name: &str, survey: &Survey) -> Result<usize> {
        let refuse = |value, why| refusal(name, survey, value, why);
        if let Some(value) = &survey.other_currency {
            return Err(refuse(
                value,
                "and an earlier value in another currency. Give the currency a column of its own",
            )
            .into());
        }
        let is_favoured = |mark| match (self.is_plain(), mark) {
            (true, POINT) => self.proves(POINT) || (self.allows(POINT) && !survey.has_comma),
            (true, _) => false,
            (false, _) => self.proves(mark),
        };
        let mark = survey.numbers.choose(is_favoured).map_err(|value| {
            refuse(value, "which may have decimals or thousands, and the file does not tell which. Give --decimal point or --decimal comma")
        })?;
        if let Some(value) = survey.numbers.first_failures[mark].as_ref() {
            return Err(refuse(value, "and other numbers with another decimal mark. Correct it").into());
        }
        let is_settled = survey.has_sure_number || self.reading.decimal.is_some() || self.reading.is_number(name);
        // Semicolons are what spreadsheets put between fields where the comma is the decimal mark.
        let expects_commas = mark == COMMA && (self.delimiter == Some(b';') || !survey.is_new || self.proves(COMMA));
        match &survey.list {
            Some(value) if !(is_settled || (expects_commas && value.text.contains(','))) => {
                let flag = if mark == POINT { "point" } else { "comma" };
                let why = format!(
                    "which may be one number, or else a list or a code. If it is one number, give --decimal {flag}"
                );
                Err(refusal(name, survey, value, &why).into())
            }
            _ => Ok(mark),
        }
    }

    fn order(&self, name: &str, survey: &Survey) -> Result<usize> {
        let refuse = |value, why| refusal(name, survey, value, why);
        let order = survey.dates.choose(|order| self.moments.iter().all(|other| other.dates.reads_all(order)));
        let order = order.map_err(|value| {
            refuse(
                value,
                "which may be either of two dates, and the file does not tell which. Give --date-order dmy, mdy or ymd",
            )
        })?;
        match &survey.dates.first_failures[order] {
            Some(value) => Err(refuse(value, "and other dates in another order. Correct it").into()),
            None => Ok(order),
        }
    }

    fn spelling(&self, name: &str, survey: &Survey) -> Result<Spelling> {
        let (mut mark, mut order) =
            (self.reading.decimal.unwrap_or(Mark::Point), self.reading.date_order.unwrap_or(Order::Dmy));
        let guess = if self.has_numbers(survey) {
            let way = self.mark(name, survey)?;
            mark = self.reading.decimal.unwrap_or(MARKS[way]);
            survey.numbers.guesses[way].clone()
        } else if survey.has_moments() {
            let way = self.order(name, survey)?;
            order = self.reading.date_order.unwrap_or(ORDERS[way]);
            survey.dates.guesses[way].clone()
        } else {
            survey.other_guess()
        };
        Ok(Spelling { mark, order, guess: guess.and(survey.others.clone()), census: survey.census.clone() })
    }
}

/// `delimiter` is `None` for JSON.
pub(super) fn conclude(
    names: &[String],
    surveys: &[Survey],
    delimiter: Option<u8>,
    reading: &Reading,
) -> Result<Vec<Spelling>> {
    let moments = surveys.iter().filter(|survey| survey.has_moments()).collect();
    let mut evidence = Evidence { reading, delimiter, numbers: Vec::new(), moments };
    evidence.numbers = surveys.iter().filter(|survey| evidence.has_numbers(survey)).collect();
    names.iter().zip(surveys).map(|(name, survey)| evidence.spelling(name, survey)).collect()
}
