//! What is around every page.

use axum::response::Html;
use maud::{DOCTYPE, Markup, html};

use super::visit::Visit;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Section {
    Inbox,
    Log,
    Tables,
    Sql,
}

const SECTIONS: [(Section, &str, &str); 4] = [
    (Section::Inbox, "/", "Inbox"),
    (Section::Log, "/log", "Decisions"),
    (Section::Tables, "/tables", "Tables"),
    (Section::Sql, "/sql", "SQL"),
];

pub(super) fn document(title: &str, body: Markup) -> Html<String> {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · asofdb" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/style.css";
                script src="/assets/live.js" defer {}
            }
            body { (body) }
        }
    };
    Html(document.into_string())
}

pub(super) fn brand() -> Markup {
    html! { img src="/assets/icon.svg" alt="" width="22" height="22"; "asofdb" }
}

pub(super) fn page(visit: &Visit, current: Option<Section>, title: &str, content: Markup) -> Html<String> {
    let body = html! {
        a.skip href="#content" { "Skip to the content" }
        header.top {
            div.bar {
                a.brand href="/" { (brand()) }
                nav aria-label="Sections" {
                    @for (section, path, name) in SECTIONS {
                        a href=(path) aria-current=[(current == Some(section)).then_some("page")] { (name) }
                    }
                }
                form.who method="post" action="/sign-out" {
                    (visit.guard())
                    span { (visit.principal().name()) }
                    button.quiet { "Sign out" }
                }
            }
        }
        main #content tabindex="-1" { (content) }
    };
    document(title, body)
}
