//! Numbers as people write them. They stay text, and so never pass through a float.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Mark {
    /// 1,234.50
    Point,
    /// 1.234,50
    Comma,
}

pub(super) const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
const CURRENCIES: [char; 5] = ['€', '$', '£', '¥', '₹'];
/// These separate thousands whatever the decimal mark is.
const GAPS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

#[derive(PartialEq)]
pub(super) struct Number {
    /// As SQL writes it.
    pub text: String,
    pub currency: Option<char>,
    pub code: Option<Code>,
}

/// Where a number is spelled like an id or a telephone number, and so may not be meant as a number.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Code {
    /// As are 007 and +4712345678.
    Anywhere,
    /// As are 12E3 and 12., which among fractions are just numbers.
    AmongWholeNumbers,
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Groups of three, or in India of two before the last.
fn without_groups(whole: &str, mark: Mark) -> Option<String> {
    let Some(separator) = whole.chars().find(|character| !character.is_ascii_digit()) else {
        return Some(whole.to_owned());
    };
    let groups: Vec<&str> = whole.split(separator).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let is_grouped = (GAPS.contains(&separator) || separator == if mark == Mark::Point { ',' } else { '.' })
        && groups.iter().all(|group| is_digits(group))
        && (first.len() <= 3 && !first.starts_with('0') && last.len() == 3)
        && (middle.iter().all(|group| group.len() == 3)
            || (separator == ',' && middle.iter().all(|group| group.len() == 2)));
    is_grouped.then(|| groups.concat())
}

/// `None` if it is no number with that decimal mark.
pub(super) fn read(text: &str, mark: Mark) -> Option<Number> {
    const MINUS: [char; 2] = ['-', '−'];
    if is_digits(text) {
        return Some(Number {
            text: text.to_owned(),
            currency: None,
            code: (text.len() > 1 && text.starts_with('0')).then_some(Code::Anywhere),
        });
    }
    // Most text and times end here, which is quick.
    if text.bytes().any(|byte| byte == b':' || (byte.is_ascii_alphabetic() && !b"eE".contains(&byte))) {
        return None;
    }
    let (mut rest, mut currency, mut sign) = (text, None, None);
    // Signs and a currency may stand on either side, in either order.
    loop {
        let (bracketed, minus) = (
            rest.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')),
            rest.strip_prefix(MINUS).or(rest.strip_suffix(MINUS)),
        );
        if let Some(inner) = bracketed.or(minus).or(rest.strip_prefix('+')).filter(|_| sign.is_none()) {
            (sign, rest) = (Some(rest.starts_with('+')), inner.trim());
        } else if let Some(inner) =
            rest.strip_prefix(CURRENCIES).or(rest.strip_suffix(CURRENCIES)).filter(|_| currency.is_none())
        {
            (currency, rest) = (rest.chars().find(|character| CURRENCIES.contains(character)), inner.trim());
        } else {
            break;
        }
    }
    let (mantissa, exponent) =
        rest.split_once(['e', 'E']).map_or((rest, None), |(mantissa, exponent)| (mantissa, Some(exponent)));
    let (whole, fraction) = mantissa.split_once(if mark == Mark::Point { '.' } else { ',' }).unwrap_or((mantissa, ""));
    let whole = without_groups(whole, mark)?;
    let has_digits = if fraction.is_empty() { is_digits(&whole) } else { is_digits(fraction) };
    if !has_digits || exponent.is_some_and(|exponent| !is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent)))
    {
        return None;
    }
    let is_like_telephone = fraction.is_empty() && sign == Some(true) && whole.len() > 6;
    let code = if (whole.len() > 1 && whole.starts_with('0')) || is_like_telephone {
        Some(Code::Anywhere)
    } else {
        (fraction.is_empty() && (exponent.is_some_and(is_digits) || mantissa.ends_with(['.', ','])))
            .then_some(Code::AmongWholeNumbers)
    };
    let parts = [
        if sign == Some(false) { "-" } else { "" },
        if whole.is_empty() { "0" } else { &whole },
        if fraction.is_empty() { "" } else { "." },
        fraction,
        if exponent.is_some() { "e" } else { "" },
        exponent.unwrap_or_default(),
    ];
    Some(Number { text: parts.concat(), currency, code })
}

/// `number` is as SQL writes it.
pub(super) fn has_fraction(number: &str) -> bool {
    number.contains('.') || number.contains("e-") || number.contains("E-")
}

/// Whether a number could as well be several, or a code in parts, as could 1,2 and 101 102 and 10.100.200.250.
/// Those of a list do not begin with a zero, so 0,5 and 1,000 could not.
pub(super) fn is_like_list(text: &str) -> bool {
    [(',', 2), (' ', 2), ('.', 3)].into_iter().any(|(separator, parts_min)| {
        text.split(separator).count() >= parts_min
            && text.split(separator).all(|part| is_digits(part) && !part.starts_with('0'))
    })
}

/// Whether a spreadsheet may have cut its digits, as it does in 1.23457E+11.
pub(super) fn may_be_rounded(number: &str) -> bool {
    let Some((mantissa, exponent)) = number.split_once('e') else { return false };
    let fraction = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    fraction > 0 && exponent.parse().is_ok_and(|exponent: usize| exponent > fraction && exponent > 10)
}
