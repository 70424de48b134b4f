//! PostgreSQL's regular expressions, in terms of the `regex` crate's.
//!
//! Upstream: no issue asks for this yet, that we know of.

use asofdb_catalog::model::error::{Error, Result};
use regex::{Captures, Regex};

/// The crate's classes of these names hold ASCII alone.
const CLASSES: [(&str, &str); 8] = [
    ("alpha", r"\p{Alphabetic}"),
    ("alnum", r"\p{Alphabetic}0-9"),
    ("upper", r"\p{Uppercase}"),
    ("lower", r"\p{Lowercase}"),
    ("space", r"\s"),
    ("word", r"\w"),
    ("print", r"\P{Cc}"),
    ("graph", r"[^\p{Cc}\s]"),
];

pub(super) fn adapted(pattern: &str, flags: &str) -> Result<String> {
    // Unless told otherwise, a line break is an ordinary character.
    let mut adapted = "(?s)".to_owned();
    for flag in flags.chars() {
        adapted.push_str(match flag {
            'i' => "(?i)",
            'c' => "(?-i)",
            'n' | 'm' => "(?m-s)",
            's' => "(?s-m)",
            'x' => "(?x)",
            'g' => "",
            _ => return Err(Error::invalid(format!("'{flag}' is not a flag of a regular expression."))),
        });
    }
    let mut rest = pattern;
    while let Some(letter) = take(&mut rest) {
        match letter {
            '\\' => escape(&mut rest, &mut adapted),
            '[' => class(&mut rest, &mut adapted),
            '{' if !rest.starts_with(|next: char| next.is_ascii_digit()) => adapted.push_str(r"\{"),
            _ => adapted.push(letter),
        }
    }
    Ok(adapted)
}

fn take(rest: &mut &str) -> Option<char> {
    let letter = rest.chars().next()?;
    *rest = &rest[letter.len_utf8()..];
    Some(letter)
}

/// What follows a backslash.
fn escape(rest: &mut &str, adapted: &mut String) {
    match take(rest) {
        Some('y') => adapted.push_str(r"\b"),
        Some('Y') => adapted.push_str(r"\B"),
        Some('m') => adapted.push_str(r"\b{start}"),
        Some('M') => adapted.push_str(r"\b{end}"),
        Some('Z') => adapted.push_str(r"\z"),
        Some('d') => adapted.push_str("[0-9]"),
        Some('D') => adapted.push_str("[^0-9]"),
        Some(letter @ ('<' | '>')) => adapted.push(letter),
        // The crate's own `\p{Greek}` and `\x{20AC}`.
        Some(letter @ ('p' | 'P' | 'x')) if let Some(end) = rest.starts_with('{').then(|| rest.find('}')).flatten() => {
            adapted.extend(['\\', letter]);
            adapted.push_str(&rest[..=end]);
            *rest = &rest[end + 1..];
        }
        other => adapted.extend(['\\'].into_iter().chain(other)),
    }
}

/// What follows a `[`. The crate would take a further `[`, `&&` or `~~` for an operation on sets.
fn class(rest: &mut &str, adapted: &mut String) {
    adapted.push('[');
    for (start, own) in [('^', "^"), (']', r"\]")] {
        if let Some(after) = rest.strip_prefix(start) {
            adapted.push_str(own);
            *rest = after;
        }
    }
    while let Some(letter) = take(rest) {
        match letter {
            '\\' => escape(rest, adapted),
            '[' if let Some((name, after)) = rest.strip_prefix(':').and_then(|named| named.split_once(":]")) => {
                let wide = CLASSES.iter().find(|(own, _)| *own == name);
                adapted.push_str(&wide.map_or_else(|| format!("[:{name}:]"), |(_, wide)| (*wide).to_owned()));
                *rest = after;
            }
            '[' | '&' | '~' => adapted.extend(['\\', letter]),
            ']' => return adapted.push(letter),
            _ => adapted.push(letter),
        }
    }
}

/// Compiles a pattern, or reuses `last`, since most rows have the pattern of the row before.
pub(super) fn compiled<'a>(last: &'a mut Option<Regex>, pattern: &str) -> Result<&'a Regex> {
    let compile = || {
        Regex::new(pattern).map_err(|cause| {
            // Only the message's last line is kept. The others show the adapted pattern, which the user did not write.
            let cause = cause.to_string();
            let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ").trim_end_matches('.');
            Error::invalid(format!("A regular expression cannot be read: {cause}."))
        })
    };
    let regex = last.take().filter(|last| last.as_str() == pattern).map_or_else(compile, Ok)?;
    Ok(last.insert(regex))
}

/// Unlike the crate's own search, this finds an empty match straight after another match.
pub(super) fn each_match<'t>(regex: &Regex, text: &'t str, from: usize) -> impl Iterator<Item = Captures<'t>> {
    let mut next = Some(from);
    std::iter::from_fn(move || {
        let found = regex.captures_at(text, next?)?;
        let whole = found.get(0)?;
        let skipped = if whole.is_empty() { text[whole.end()..].chars().next().map(char::len_utf8) } else { Some(0) };
        next = skipped.map(|skipped| whole.end() + skipped);
        Some(found)
    })
}
