//! The type of a new column: the narrowest that keeps every value as it is.

use arrow::datatypes::{DataType, Field};
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::conform::plain_number;
use serde_json::Value;

const BIGINT_DIGITS: usize = 18;
const DECIMAL_DIGITS: usize = 38;
/// An object with more keys, or one that lies deeper, is kept as JSON text.
const FIELDS_MAX: usize = 200;
const DEPTH_MAX: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Guess {
    #[default]
    Nothing,
    /// Only words such as `N/A`, which are text unless another file has numbers or dates.
    NoValue,
    Boolean,
    /// The most digits before and after the point, and whether all are whole numbers of 64 bits.
    Number {
        whole: usize,
        fraction: usize,
        fits_bigint: bool,
        has_exponent: bool,
    },
    Double,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Text,
    /// Numbers and text, which only text can hold.
    Mixed,
    List(Box<Guess>),
    Struct(Vec<(String, Guess)>),
}

impl Guess {
    /// `text` is as SQL writes it.
    pub(super) fn of_number(text: &str) -> Self {
        let exponent = text.split_once(['e', 'E']).map(|(_, exponent)| exponent.parse::<i16>().unwrap_or(i16::MAX));
        if exponent.is_some_and(|exponent| exponent.unsigned_abs() as usize > BIGINT_DIGITS) {
            return Self::Double;
        }
        let plain = if exponent.is_some() { &plain_number(text) } else { text };
        let (whole, fraction) =
            plain.trim_start_matches('-').split_once('.').unwrap_or((plain.trim_start_matches('-'), ""));
        Self::Number {
            whole: whole.len(),
            fraction: fraction.len(),
            fits_bigint: plain.parse::<i64>().is_ok(),
            has_exponent: exponent.is_some(),
        }
    }

    pub(super) fn of_json(value: &Value, depth: usize) -> Self {
        match value {
            Value::Null => Self::Nothing,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) => Self::of_number(&number.to_string()),
            Value::Array(items) if depth < DEPTH_MAX => Self::List(Box::new(
                items.iter().map(|item| Self::of_json(item, depth + 1)).fold(Self::Nothing, Self::and),
            )),
            Value::Object(fields) if depth < DEPTH_MAX && fields.len() <= FIELDS_MAX => Self::Struct(
                fields.iter().map(|(name, value)| (name.clone(), Self::of_json(value, depth + 1))).collect(),
            ),
            _ => Self::Text,
        }
    }

    /// The guess that covers both.
    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, only) | (only, Self::Nothing) => only,
            (Self::NoValue, only) | (only, Self::NoValue) => only,
            (
                Self::Number { whole, fraction, fits_bigint, has_exponent },
                Self::Number { whole: w, fraction: f, fits_bigint: b, has_exponent: e },
            ) => Self::Number {
                whole: whole.max(w),
                fraction: fraction.max(f),
                fits_bigint: fits_bigint && b,
                has_exponent: has_exponent || e,
            },
            (Self::Number { .. }, Self::Double) | (Self::Double, Self::Number { .. }) => Self::Double,
            (Self::Date, Self::Timestamp) | (Self::Timestamp, Self::Date) => Self::Timestamp,
            (Self::Date | Self::Timestamp, Self::TimestampTz) | (Self::TimestampTz, Self::Date | Self::Timestamp) => {
                Self::TimestampTz
            }
            (Self::List(one), Self::List(other)) => Self::List(Box::new(one.and(*other))),
            (Self::Struct(mut fields), Self::Struct(more)) => {
                for (name, guess) in more {
                    match fields.iter_mut().find(|(own, _)| *own == name) {
                        Some((_, own)) => *own = std::mem::take(own).and(guess),
                        None => fields.push((name, guess)),
                    }
                }
                if fields.len() <= FIELDS_MAX { Self::Struct(fields) } else { Self::Text }
            }
            (Self::Mixed, _)
            | (_, Self::Mixed)
            | (Self::Number { .. } | Self::Double, Self::Text)
            | (Self::Text, Self::Number { .. } | Self::Double) => Self::Mixed,
            (one, other) if one == other => one,
            _ => Self::Text,
        }
    }

    /// Whether a list or an object has numbers and text in one place.
    pub(super) fn has_mixed_part(&self) -> bool {
        let is_mixed = |part: &Self| *part == Self::Mixed || part.has_mixed_part();
        match self {
            Self::List(element) => is_mixed(element),
            Self::Struct(fields) => fields.iter().any(|(_, field)| is_mixed(field)),
            _ => false,
        }
    }

    pub(super) fn arrow(&self) -> DataType {
        let kind = match self {
            Self::Boolean => ColumnType::Boolean,
            Self::Number { fits_bigint: true, .. } => ColumnType::BigInt,
            // Wider than needed, to leave room for later files.
            Self::Number { whole, fraction, .. } if whole + fraction <= DECIMAL_DIGITS => {
                let precision = if whole + fraction <= BIGINT_DIGITS { BIGINT_DIGITS } else { DECIMAL_DIGITS };
                ColumnType::Decimal { precision: precision as u8, scale: *fraction as i8 }
            }
            Self::Double | Self::Number { has_exponent: true, .. } => ColumnType::Double,
            Self::Date => ColumnType::Date,
            Self::Time => ColumnType::Time,
            Self::Timestamp => ColumnType::Timestamp,
            Self::TimestampTz => ColumnType::TimestampTz,
            Self::List(element) => return DataType::new_list(element.arrow(), true),
            Self::Struct(fields) if !fields.is_empty() => {
                return DataType::Struct(
                    fields.iter().map(|(name, guess)| Field::new(name, guess.arrow(), true)).collect(),
                );
            }
            _ => ColumnType::Varchar,
        };
        kind.arrow()
    }
}
