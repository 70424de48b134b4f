//! `LIKE`, `SIMILAR TO` and regular expressions, in terms of Arrow's `LIKE` and the `regex` crate.
//!
//! Upstream: apache/datafusion#11946 (missing functions) and #22263 (`SIMILAR TO`).

use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringViewBuilder};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::{Expr, Like, Operator, binary_expr};
use regex::Captures;

use super::casts::cast;
use super::kernel::{Call, Kernel, Risk};
use super::regexes::{adapted, compiled, each_match};
use super::types::{BIGINT, TEXT, list_of};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] =
    &[&LIKE_PATTERN, &SIMILAR_PATTERN, &REGEX_PATTERN, &MATCHES, &POSITION, &REPLACE_MATCHES, &SPLIT, &REPLACE];

/// These two take the pattern and its escape character.
static LIKE_PATTERN: Kernel = Kernel::new("like_pattern", Risk::Values, |call| {
    call.map2(|pattern: &str, escape: &str| {
        let piece = |(letter, is_escaped): (char, bool)| match letter {
            '%' | '_' if !is_escaped => letter.to_string(),
            '%' | '_' | '\\' => format!("\\{letter}"),
            _ => letter.to_string(),
        };
        Ok(unescaped(pattern, escape)?.into_iter().map(piece).collect::<String>())
    })
});
static SIMILAR_PATTERN: Kernel = Kernel::new("similar_pattern", Risk::Values, |call| {
    call.map2(|pattern: &str, escape: &str| {
        let (mut regex, mut class_length) = (String::new(), None);
        for (letter, is_escaped) in unescaped(pattern, escape)? {
            let own = letter.to_string();
            match (letter, class_length) {
                _ if is_escaped && letter.is_ascii_alphanumeric() => regex.extend(['\\', letter]),
                _ if is_escaped || letter == '\\' => regex.push_str(&regex::escape(&own)),
                ('%', None) => regex.push_str(".*"),
                ('_', None) => regex.push('.'),
                ('.' | '^' | '$', None) => regex.extend(['\\', letter]),
                _ => regex.push(letter),
            }
            class_length = match (letter, class_length) {
                ('[', None) if !is_escaped => Some(0),
                (']', Some(1..)) if !is_escaped && !regex.ends_with(":]") => None,
                (_, length) => length.map(|length| length + 1),
            };
        }
        Ok(format!("^(?:{regex})$"))
    })
});
/// Takes a regular expression and its flags, as PostgreSQL reads them.
static REGEX_PATTERN: Kernel = Kernel::new("regex_pattern", Risk::Values, |call| {
    let mut last = None;
    call.map2(|pattern: &str, flags: &str| Ok(compiled(&mut last, &adapted(pattern, flags)?)?.as_str().to_owned()))
});
/// Takes the text, an adapted pattern, and whether to find all matches. Gives a list of matches, each a list of groups.
static MATCHES: Kernel = Kernel::new("regex_matches", Risk::Values, matches).giving_nulls();
/// Takes the same, and then what to put in place of a match.
static REPLACE_MATCHES: Kernel = Kernel::new("replace_matches", Risk::Values, |call| {
    let (text, pattern, is_global) = (call.argument::<&str>(0)?, call.argument::<&str>(1)?, call.argument::<bool>(2)?);
    let (replacement, mut last) = (call.argument::<&str>(3)?, None);
    call.each_row(|row| {
        let Some((((text, pattern), is_global), replacement)) =
            text(row).zip(pattern(row)).zip(is_global(row)).zip(replacement(row))
        else {
            return Ok(None);
        };
        let (mut replaced, mut end) = (String::new(), 0);
        for found in each_match(compiled(&mut last, pattern)?, text, 0).take(if is_global { usize::MAX } else { 1 }) {
            let whole = found.get_match();
            replaced.extend([&text[end..whole.start()], &filled(replacement, &found)]);
            end = whole.end();
        }
        Ok(Some(replaced + &text[end..]))
    })
});
/// Takes the text and the pattern. An empty match at either end, or straight after another, does not split.
static SPLIT: Kernel = Kernel::new("split_at_matches", Risk::Values, |call| {
    let (text, pattern, mut last) = (call.argument::<&str>(0)?, call.argument::<&str>(1)?, None);
    let mut rows = ListBuilder::new(StringViewBuilder::new());
    for row in 0..call.rows {
        let given = text(row).zip(pattern(row));
        if let Some((text, pattern)) = given {
            let mut end = 0;
            for found in compiled(&mut last, pattern)?.find_iter(text) {
                if found.start() < text.len() && found.end() > end {
                    rows.values().append_value(&text[end..found.start()]);
                    end = found.end();
                }
            }
            rows.values().append_value(&text[end..]);
        }
        rows.append(given.is_some());
    }
    Ok(Arc::new(rows.finish()))
});
/// Takes the text, the pattern, where to start, which match, whether its end, and which group. Counts from 1.
static POSITION: Kernel = Kernel::new("match_position", Risk::Values, |call| {
    let (text, pattern, mut last) = (call.argument::<&str>(0)?, call.argument::<&str>(1)?, None);
    let numbers = (2..6).map(|place| call.argument::<i64>(place)).collect::<Result<Vec<_>>>()?;
    call.each_row(|row| {
        let numbers: Option<Vec<i64>> = numbers.iter().map(|number| number(row)).collect();
        let (Some(text), Some(pattern), Some(numbers)) = (text(row), pattern(row), numbers) else { return Ok(None) };
        let [start @ (1..), nth @ (1..), end @ 0..=1, group @ (0..)] = numbers[..] else {
            return Err(Error::invalid(
                "regexp_instr counts characters and matches from 1, and its end option is 0 or 1.",
            ));
        };
        let from = text.char_indices().map(|(place, _)| place).chain([text.len()]).nth(start as usize - 1);
        let regex = compiled(&mut last, pattern)?;
        let found = from.and_then(|from| each_match(regex, text, from).nth(nth as usize - 1)?.get(group as usize));
        let place = found.map(|found| if end == 1 { found.end() } else { found.start() });
        Ok(Some(place.map_or(0, |place| text[..place].chars().count() as i64 + 1)))
    })
});
pub(super) static REPLACE: Kernel = Kernel::new("replace_text", Risk::None, |call| {
    call.map3(|text: &str, from: &str, to: &str| {
        Ok(if from.is_empty() { text.to_owned() } else { text.replace(from, to) })
    })
});

/// Each character, and whether the escape character stood before it.
fn unescaped(pattern: &str, escape: &str) -> Result<Vec<(char, bool)>> {
    if escape.chars().count() > 1 {
        return Err(Error::invalid(format!("ESCAPE takes one character, not '{escape}'.")));
    }
    let (mut letters, mut all) = (pattern.chars(), Vec::new());
    while let Some(letter) = letters.next() {
        let unfinished = || Error::invalid(format!("The pattern '{pattern}' ends with its escape character."));
        all.push(if escape.starts_with(letter) {
            (letters.next().ok_or_else(unfinished)?, true)
        } else {
            (letter, false)
        });
    }
    Ok(all)
}

/// `\1` is a group, and `\&` the whole match.
fn filled(replacement: &str, found: &Captures) -> String {
    let (mut text, mut letters) = (String::new(), replacement.chars().peekable());
    while let Some(letter) = letters.next() {
        match letters.next_if(|next| letter == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
            None | Some('\\') => text.push(letter),
            Some(group) => text.extend(found.get(group.to_digit(10).unwrap_or(0) as usize).map(|group| group.as_str())),
        }
    }
    text
}

fn matches(call: &Call) -> Result<ArrayRef> {
    let (text, pattern, is_global) = (call.argument::<&str>(0)?, call.argument::<&str>(1)?, call.argument::<bool>(2)?);
    let (mut rows, mut last) = (ListBuilder::new(ListBuilder::new(StringViewBuilder::new())), None);
    for row in 0..call.rows {
        let given = text(row).zip(pattern(row)).zip(is_global(row));
        if let Some(((text, pattern), is_global)) = given {
            for found in each_match(compiled(&mut last, pattern)?, text, 0).take(if is_global { usize::MAX } else { 1 })
            {
                let groups = found.iter().skip(usize::from(found.len() > 1));
                rows.values().append_value(groups.map(|group| group.map(|group| group.as_str())));
            }
        }
        rows.append(given.is_some());
    }
    Ok(Arc::new(rows.finish()))
}

fn texts<const N: usize>(values: [Value; N]) -> Result<Vec<Value>> {
    values.into_iter().map(|value| cast(value, &TEXT)).collect()
}

fn escape_or_backslash(escape: Option<Value>) -> Value {
    escape.unwrap_or(Value::literal("\\"))
}

pub(crate) fn like(text: Value, pattern: Value, escape: Option<Value>, ignores_case: bool) -> Result<Value> {
    let pattern = LIKE_PATTERN.call(texts([pattern, escape_or_backslash(escape)])?, TEXT);
    let (text, pattern) = (Box::new(cast(text, &TEXT)?.expr), Box::new(pattern.expr));
    Ok(Value::condition(Expr::Like(Like::new(false, text, pattern, None, ignores_case))))
}

pub(crate) fn similar(text: Value, pattern: Value, escape: Option<Value>) -> Result<Value> {
    is_match(text, SIMILAR_PATTERN.call(texts([pattern, escape_or_backslash(escape)])?, TEXT), Value::literal(""))
}

fn regex(pattern: Value, flags: Value) -> Result<Value> {
    Ok(REGEX_PATTERN.call(texts([pattern, flags])?, TEXT))
}

pub(crate) fn is_match(text: Value, pattern: Value, flags: Value) -> Result<Value> {
    Ok(Value::condition(binary_expr(cast(text, &TEXT)?.expr, Operator::RegexMatch, regex(pattern, flags)?.expr)))
}

fn search(text: Value, pattern: Value, flags: Value) -> Result<Vec<Value>> {
    let is_global = like(flags.clone(), Value::literal("%g%"), None, false)?;
    Ok(vec![cast(text, &TEXT)?, regex(pattern, flags)?, is_global])
}

/// A list with the groups of the first match, or of every match under the flag `g`.
pub(crate) fn all_matches(text: Value, pattern: Value, flags: Value) -> Result<Value> {
    Ok(MATCHES.call(search(text, pattern, flags)?, list_of(list_of(TEXT))))
}

pub(super) fn split(text: Value, pattern: Value, flags: Value) -> Result<Value> {
    Ok(SPLIT.call([cast(text, &TEXT)?, regex(pattern, flags)?], list_of(TEXT)))
}

pub(super) fn position(text: Value, pattern: Value, flags: Value, numbers: [Value; 4]) -> Result<Value> {
    let numbers = numbers.into_iter().map(|number| cast(number, &BIGINT)).collect::<Result<Vec<_>>>()?;
    Ok(POSITION.call([cast(text, &TEXT)?, regex(pattern, flags)?].into_iter().chain(numbers), BIGINT))
}

pub(super) fn replace_matches(text: Value, pattern: Value, replacement: Value, flags: Value) -> Result<Value> {
    Ok(REPLACE_MATCHES.call(search(text, pattern, flags)?.into_iter().chain([cast(replacement, &TEXT)?]), TEXT))
}
