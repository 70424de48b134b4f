//! One page of a list whose length is known.

use maud::{Markup, html};

use super::fields::Fields;
use super::parts;

#[derive(Clone, Copy)]
pub(super) struct Page {
    /// From 1.
    number: usize,
    pub size: usize,
    total: usize,
}

impl Page {
    /// A page that has been emptied gives way to the last.
    pub(super) fn of(fields: &Fields, size: usize, total: usize) -> Self {
        Self { number: fields.number("page").unwrap_or(1).min(total.div_ceil(size)).max(1), size, total }
    }

    pub(super) fn skipped(self) -> usize {
        (self.number - 1) * self.size
    }

    /// The end of a query for it.
    pub(super) fn limit(self) -> String {
        format!("LIMIT {} OFFSET {}", self.size, self.skipped())
    }

    pub(super) fn links(self, path: &str, fields: &[(&str, &str)]) -> Markup {
        let to = |number: usize| parts::link(path, &[fields, &[("page", &number.to_string())]].concat());
        let (end, last) = (self.total.min(self.skipped() + self.size), self.total.div_ceil(self.size));
        html! {
            @if last > 1 {
                nav.pages aria-label="Pages" {
                    span #place { (self.skipped() + 1) " to " (end) " of " (self.total) }
                    @if self.number > 2 { a #first-page href=(to(1)) { "First" } }
                    @if self.number > 1 { a #previous-page rel="prev" href=(to(self.number - 1)) { "Previous" } }
                    @if self.number < last { a #next-page rel="next" href=(to(self.number + 1)) { "Next" } }
                    @if self.number + 1 < last { a #last-page href=(to(last)) { "Last" } }
                }
            }
        }
    }
}
