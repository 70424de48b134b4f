//! Results as CSV and as workbooks, and the facts about both that `load` needs to read them back.

pub(crate) mod csv;
pub(crate) mod workbook;

use chrono::NaiveDate;

type Result<T, E = crate::process::Failure> = std::result::Result<T, E>;

/// Without quotes, it is NULL. It keeps a row of nothing but NULLs from being taken for a blank one.
pub(crate) const NULL_ROW: &str = "\\N";
pub(crate) const SHEET_ROWS_MAX: u32 = 1 << 20;
pub(crate) const SHEET_COLUMNS_MAX: u32 = 1 << 14;
/// The digits of a number that a spreadsheet shows, and keeps when it is typed in.
pub(crate) const DIGITS_MAX: usize = 15;
pub(crate) const DAY_MILLIS: i64 = 86_400_000;

/// What days are counted from, since March 1900.
pub(crate) fn origin() -> NaiveDate {
    NaiveDate::from_ymd_opt(1899, 12, 30).unwrap_or_default()
}

/// Its digits from the first to the last that is not 0. `number` has no exponent.
pub(crate) fn significant_digits(number: &str) -> usize {
    number.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count()
}

/// Whether a spreadsheet would run this text. A quote in front stops that, so a formula that begins with one needs another.
pub(crate) fn is_formula(text: &str) -> bool {
    let bare = text.trim_start_matches('\'');
    let is_number = bare.ends_with(|last: char| last.is_ascii_digit()) && bare.parse::<f64>().is_ok();
    bare.starts_with(['=', '+', '-', '@', '\t', '\r']) && !is_number && !["+I", "+U", "-U", "-D"].contains(&bare)
}
