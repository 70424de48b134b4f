//! Chooses a type for a column of text: the narrowest that keeps every value as it is.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use asofdb_catalog::{ColumnType, has_offset, with_seconds};

const BIGINT_DIGITS: usize = 18;
const DECIMAL_DIGITS: usize = 38;
const DATE_BYTES: usize = "2026-10-21".len();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Guess {
    Nothing,
    Boolean,
    /// The most digits before and after the point, and whether all are whole numbers of 64 bits.
    Number {
        whole: usize,
        fraction: usize,
        fits_bigint: bool,
    },
    Double,
    Date,
    Timestamp,
    TimestampTz,
    Text,
}

impl Guess {
    /// The guess that also covers `text`.
    pub(super) fn and(self, text: &str) -> Self {
        if self == Self::Text {
            return self;
        }
        match (self, Self::of(text)) {
            (Self::Nothing, other) => other,
            (Self::Number { whole, fraction, fits_bigint }, Self::Number { whole: w, fraction: f, fits_bigint: b }) => {
                Self::Number { whole: whole.max(w), fraction: fraction.max(f), fits_bigint: fits_bigint && b }
            }
            (Self::Number { .. }, Self::Double) | (Self::Double, Self::Number { .. }) => Self::Double,
            (Self::Date, Self::Timestamp) | (Self::Timestamp, Self::Date) => Self::Timestamp,
            (one, other) if one == other => one,
            _ => Self::Text,
        }
    }

    fn of(text: &str) -> Self {
        if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") {
            return Self::Boolean;
        }
        let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (digits, exponent) =
            unsigned.split_once(['e', 'E']).map_or((unsigned, None), |(digits, rest)| (digits, Some(rest)));
        let (whole, fraction) = digits.split_once('.').map_or((digits, None), |(whole, rest)| (whole, Some(rest)));
        // A leading zero marks a code, as does an exponent with no sign, as in 12E3.
        if is_digits(whole) && (whole == "0" || !whole.starts_with('0')) && fraction.is_none_or(is_digits) {
            return match exponent {
                None => Self::Number {
                    whole: whole.len(),
                    fraction: fraction.map_or(0, str::len),
                    fits_bigint: text.parse::<i64>().is_ok(),
                },
                Some(exponent) if exponent.strip_prefix(['+', '-']).is_some_and(is_digits) => Self::Double,
                Some(_) => Self::Text,
            };
        }
        match string_to_datetime(&chrono::Utc, &with_seconds(text)) {
            Err(_) => Self::Text,
            Ok(_) if text.len() == DATE_BYTES => Self::Date,
            Ok(_) if has_offset(text) => Self::TimestampTz,
            Ok(_) => Self::Timestamp,
        }
    }

    pub(super) fn kind(self) -> ColumnType {
        match self {
            Self::Boolean => ColumnType::Boolean,
            Self::Number { fits_bigint: true, .. } => ColumnType::BigInt,
            // Wider than needed, to leave room for later files.
            Self::Number { whole, fraction, .. } if whole + fraction <= DECIMAL_DIGITS => {
                let precision = if whole + fraction <= BIGINT_DIGITS { BIGINT_DIGITS } else { DECIMAL_DIGITS };
                ColumnType::Decimal { precision: precision as u8, scale: fraction as i8 }
            }
            Self::Double => ColumnType::Double,
            Self::Date => ColumnType::Date,
            Self::Timestamp => ColumnType::Timestamp,
            Self::TimestampTz => ColumnType::TimestampTz,
            Self::Nothing | Self::Number { .. } | Self::Text => ColumnType::Varchar,
        }
    }
}
