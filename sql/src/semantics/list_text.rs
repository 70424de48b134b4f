//! Lists as PostgreSQL writes them, such as `{1,2}` and `{"a b",NULL}`.
//!
//! Upstream: no issue asks for this yet, that we know of.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListBuilder, StringViewBuilder};
use asofdb_catalog::model::error::{Error, Result};

/// Reads each text as a list of texts. An element may be a list's text itself only if `is_nested`.
pub(super) fn lists(texts: &ArrayRef, is_nested: bool) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(StringViewBuilder::new());
    for text in texts.as_string_view() {
        let read = |text: &str| {
            elements(text, is_nested).ok_or_else(|| {
                let shown: String = text.chars().take(80).collect();
                Error::invalid(format!("'{shown}' is not a list of this type. Write one as ARRAY[1, 2] or '{{1,2}}'."))
            })
        };
        lists.append_option(text.map(read).transpose()?);
    }
    Ok(Arc::new(lists.finish()))
}

fn elements(text: &str, is_nested: bool) -> Option<Vec<Option<String>>> {
    let body = text.trim_ascii().strip_prefix('{')?.strip_suffix('}')?;
    if body.trim_ascii().is_empty() {
        return Some(Vec::new());
    }
    let (mut all, mut start, mut depth, mut is_quoted) = (Vec::new(), 0, 0_usize, false);
    let mut letters = body.char_indices();
    while let Some((place, letter)) = letters.next() {
        match letter {
            '\\' => letters.next().map(drop)?,
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '{' if is_nested => depth += 1,
            '{' => return None,
            '}' => depth = depth.checked_sub(1)?,
            ',' if depth == 0 => all.push(&body[std::mem::replace(&mut start, place + 1)..place]),
            _ => {}
        }
    }
    all.push(&body[start..]);
    (depth == 0 && !is_quoted).then(|| all.into_iter().map(element).collect())?
}

fn element(written: &str) -> Option<Option<String>> {
    let written = written.trim_ascii();
    if written.eq_ignore_ascii_case("null") || written.starts_with('{') {
        return Some(written.starts_with('{').then(|| written.to_owned()));
    }
    let quoted = written.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let (mut text, mut letters) = (String::new(), quoted.unwrap_or(written).chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => text.push(letters.next()?),
            '"' => return None,
            _ => text.push(letter),
        }
    }
    (!written.is_empty()).then_some(Some(text))
}
