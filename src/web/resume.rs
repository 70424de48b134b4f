//! A form that came after its sign-in had ended. It is never carried out later: its page is opened again, filled in.

use maud::{Markup, html};

use super::fields::Fields;
use super::parts::{self, LINK_BYTES_MAX};

/// Secrets, and what only the sending itself means. Changes must be accepted anew, as there may be more by now.
const LEFT_OUT: [&str; 10] =
    ["csrf", "password", "decision", "accept_changed", "seen_commit", "seen_at", "format", "pin", "skip", "cancel"];

pub(super) struct Unsent<'a> {
    /// Of the form's page, with what was typed.
    pub address: String,
    consequence: &'static str,
    /// What was typed, and its name.
    typed: Option<(&'a str, &'static str)>,
    is_kept: bool,
}

impl<'a> Unsent<'a> {
    pub(super) fn of(path: &str, fields: &'a Fields) -> Self {
        let (page, consequence, (field, noun)) = match path {
            "/sql" | "/sql/download" => ("/sql", "the query was not run", ("sql", "query")),
            "/decide" => ("/", "nothing was decided", ("note", "note")),
            _ if path.starts_with("/proposals/") => (path, "nothing was decided", ("note", "note")),
            _ => return Self { address: "/".to_owned(), consequence: "nothing was done", typed: None, is_kept: true },
        };
        let kept = fields.iter().filter(|(name, _)| !LEFT_OUT.contains(name));
        let address = parts::link(page, &kept.chain([("unsent", "1")]).collect::<Vec<_>>());
        let is_kept = address.len() <= LINK_BYTES_MAX;
        let address = if is_kept { address } else { parts::link(page, &[("unsent", "1")]) };
        Self { address, consequence, typed: fields.get(field).map(|text| (text, noun)), is_kept }
    }

    pub(super) fn notice(&self, cause: &str) -> Markup {
        html! {
            p.notice.warn role="alert" {
                (cause) ", so " (self.consequence) "."
                @match self.typed {
                    Some((_, noun)) if self.is_kept => { " Your " (noun) " is kept." },
                    Some((_, noun)) => { " Your " (noun) " is too long to keep, so copy it first." },
                    None => {},
                }
            }
            @if let Some((text, noun)) = self.typed.filter(|_| !self.is_kept) {
                textarea rows="6" readonly aria-label=(noun) { (parts::typed(text)) }
            }
        }
    }
}
