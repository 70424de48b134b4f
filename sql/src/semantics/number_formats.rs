//! `to_char` of a number, with the patterns `9`, `0`, `.`, `,`, `D`, `G`, `S`, `MI` and `FM`.
//!
//! Upstream: no issue asks for this yet, that we know of.

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::Error;

use super::kernel::{Kernel, Risk};
use super::maths::{Rounding, rounded};

pub(super) static KERNELS: &[&Kernel] = &[&FORMAT];

pub(super) static FORMAT: Kernel = Kernel::new("format_number", Risk::Values, |call| {
    let scale = if let DataType::Decimal128(_, scale) = call.kind(0) { *scale } else { 0 };
    call.map2(|unscaled: i128, pattern: &str| {
        format(unscaled, scale, pattern).ok_or_else(|| {
            Error::unsupported(format!(
                "to_char cannot format a number as '{pattern}'. It knows 9, 0, the point, the comma, D, G, FM, a first or last S, and a last MI."
            ))
        })
    })
});

fn format(unscaled: i128, scale: i8, pattern: &str) -> Option<String> {
    let pattern = pattern.to_ascii_uppercase().replace('D', ".").replace('G', ",");
    let (is_unpadded, pattern) = pattern.strip_prefix("FM").map_or((false, &pattern[..]), |rest| (true, rest));
    let body = pattern.trim_start_matches('S');
    let (has_sign_first, places) = (body.len() < pattern.len(), body.trim_end_matches(|last| "SMI%".contains(last)));
    let (ending, (whole, fraction)) = (&body[places.len()..], places.split_once('.').unwrap_or((places, "")));
    let is_known = whole.chars().all(|code| "09,".contains(code)) && fraction.chars().all(|code| "09".contains(code));
    if !is_known || whole.starts_with(',') || places.is_empty() {
        return None;
    }
    let value = rounded(unscaled, scale, fraction.len() as i64, Rounding::Nearest).ok()?;
    let digits = format!("{:01$}", value.unsigned_abs(), scale as usize + 1);
    let (before, after) = digits.split_at(digits.len() - scale as usize);
    let before = if fraction.is_empty() { before } else { before.trim_start_matches('0') };
    let is_too_long = before.len() > whole.matches(['0', '9']).count();

    // From the right, as far as there are digits or the pattern asks for zeros.
    let (mut left, mut number) = (before.chars().rev().peekable(), String::new());
    for (place, code) in whole.char_indices().rev() {
        if left.peek().is_some() || whole[..=place].contains('0') {
            let digit = if code == ',' { ',' } else { left.next().unwrap_or('0') };
            number.insert(0, if is_too_long && code != ',' { '#' } else { digit });
        }
    }
    let padding = " ".repeat(if is_unpadded { 0 } else { whole.len() - number.len() });
    if places.contains('.') && (is_unpadded || !fraction.is_empty()) {
        let mut shown = format!("{after:0<0$.0$}", fraction.len());
        if is_too_long {
            shown = "#".repeat(fraction.len());
        } else if is_unpadded {
            shown.truncate(shown.trim_end_matches('0').len().max(fraction.rfind('0').map_or(0, |last| last + 1)));
            number = if number.is_empty() && shown.is_empty() { "0".to_owned() } else { number };
        }
        number = format!("{number}.{shown}");
    }
    let sign = |plus: &'static str| if value < 0 { "-" } else { plus };
    let blank = if is_unpadded { "" } else { " " };
    Some(match (has_sign_first, ending) {
        (true, "" | "%") => format!("{padding}{}{number}{ending}", sign("+")),
        (false, "" | "%") => format!("{padding}{}{number}{ending}", sign(blank)),
        (false, "S") => format!("{padding}{number}{}", sign("+")),
        (false, "MI") => format!("{padding}{number}{}", sign(blank)),
        _ => return None,
    })
}
