//! Pieces that several pages have.

use std::fmt::Display;

use maud::{Markup, html};

/// An address may have 64 KiB.
pub(super) const LINK_BYTES_MAX: usize = 60_000;

/// Leaves out the empty fields.
pub(super) fn link(path: &str, fields: &[(&str, &str)]) -> String {
    exact_link(path, &fields.iter().copied().filter(|(_, value)| !value.is_empty()).collect::<Vec<_>>())
}

pub(super) fn exact_link(path: &str, fields: &[(&str, &str)]) -> String {
    match fields {
        [] => path.to_owned(),
        _ => format!("{path}?{}", serde_urlencoded::to_string(fields).unwrap_or_default()),
    }
}

pub(super) fn hidden(fields: &[(&str, &str)]) -> Markup {
    html! { @for (name, value) in fields { input type="hidden" name=(name) value=(value); } }
}

/// The content of a `textarea`, whose first line break a browser drops.
pub(super) fn typed(text: &str) -> Markup {
    html! { "\n" (text) }
}

/// A list to choose from, or to leave at "any".
pub(super) fn choice<'a>(label: &str, name: &str, options: impl IntoIterator<Item = &'a str>, chosen: &str) -> Markup {
    html! {
        label {
            (label)
            select name=(name) {
                option value="" { "any" }
                @for option in options { option value=(option) selected[option == chosen] { (option) } }
            }
        }
    }
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As in "a, b and c".
pub(super) fn listed(items: &[impl AsRef<str>]) -> String {
    match &items.iter().map(AsRef::as_ref).collect::<Vec<_>>()[..] {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        few => few.concat(),
    }
}

pub(super) fn problem(error: &impl Display) -> Markup {
    html! { p.notice.bad role="alert" { (error.to_string()) } }
}

pub(super) fn badge(tone: &str, text: &str) -> Markup {
    html! { span class={ "badge " (tone) } { (text) } }
}

pub(super) fn status(status: &str) -> Markup {
    let tone = match status {
        "approved" => "good",
        "rejected" => "bad",
        "open" => "info",
        _ => "plain",
    };
    badge(tone, status)
}

pub(super) fn risk(risk: Option<&str>) -> Markup {
    let tone = match risk.map(str::to_lowercase).as_deref() {
        Some("high") => "bad",
        Some("medium") => "warn",
        _ => "plain",
    };
    html! { @if let Some(risk) = risk { (badge(tone, &format!("{risk} risk"))) } }
}

/// A term and its description, if it has one.
pub(super) fn fact(term: &str, description: Option<Markup>) -> Markup {
    html! { @if let Some(description) = description { div { dt { (term) } dd { (description) } } } }
}

pub(super) fn words(text: &str) -> Markup {
    html! { bdi.words { (text) } }
}

pub(super) fn code(text: &str) -> Markup {
    html! { code.block { (text) } }
}
