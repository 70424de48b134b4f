//! A box for queries, as of any point.
//!
//! The form leads to an address that holds the query, so that Back and Reload work. The page of a slow query is sent in two
//! parts. Leaving it closes the connection, which stops the query, and that is all that Cancel needs to do.

mod answer;
pub(super) mod download;
mod question;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::Error;
use axum::body::Body;
use axum::response::{Html, IntoResponse, Redirect, Response};
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt, stream};
use maud::{Markup, PreEscaped, html};
use tokio::time::timeout;

use super::layout::{self, Section};
use super::parts::{self, LINK_BYTES_MAX};
use super::visit::Visit;
use crate::grid::Grid;
use crate::net::app::refusal;
use question::Question;

/// An answer that takes longer is preceded by the news that it is running.
const QUICK: Duration = Duration::from_millis(500);
/// No value can hold this, as its brackets would be escaped.
const ANSWER_MARK: &str = "<!--answer-->";

/// A link that runs a query of the server's own making. `version` is a commit, or empty for the present.
pub(super) fn link(visit: &Visit, sql: &str, version: &str) -> String {
    Question { sql, version, zone: &visit.zone.name, ..Question::default() }.running_address(visit, "")
}

pub(super) async fn page(visit: Visit) -> Response {
    if Question::of(&visit).may_run(&visit) { run(visit).await } else { wait(&visit).await }
}

pub(super) async fn submit(visit: Visit) -> Response {
    let (question, is_cancelled) = (Question::of(&visit), visit.fields.has("cancel"));
    let address = match is_cancelled {
        true => format!("{}&cancel=1", question.address()),
        false => question.running_address(&visit, visit.fields.text("skip")),
    };
    match visit.secret.is_some() && address.len() <= LINK_BYTES_MAX {
        true => Redirect::to(&address).into_response(),
        false if is_cancelled => wait(&visit).await,
        false => run(visit).await,
    }
}

/// The page with its box filled in, and nothing run.
async fn wait(visit: &Visit) -> Response {
    let content = html! {
        (form(visit, true).await)
        @if visit.fields.has("cancel") { p.notice role="status" { "The query was cancelled." } }
        @else if visit.fields.has("unsent") { p.notice role="status" { "The query was not run, as your sign-in had ended. Run it again." } }
        @else if visit.fields.has("sql") { p.notice role="status" { "A link filled this in. Look it over, and press Run." } }
    };
    visit.show(Section::Sql, "SQL", Ok(content))
}

async fn failure(visit: &Visit, error: &Error) -> Response {
    let content = html! { (form(visit, true).await) (parts::problem(error)) };
    refusal(error, layout::page(visit, Some(Section::Sql), "SQL", content))
}

async fn run(visit: Visit) -> Response {
    let visit = Arc::new(visit);
    let own = visit.clone();
    let mut answer = async move { answer::to(&own).await }.boxed();
    // A program waits for the status, which must come first.
    let patience = if visit.secret.is_some() { QUICK } else { Duration::MAX };
    match timeout(patience, &mut answer).await {
        Ok(Ok(answer)) => visit.show(Section::Sql, "SQL", Ok(html! { (form(&visit, false).await) (answer) })),
        Ok(Err(error)) => failure(&visit, &error).await,
        Err(_) => {
            let answer = answer.map(|answer| answer.unwrap_or_else(|error| parts::problem(&error)));
            while_running(&visit, answer.boxed()).await
        }
    }
}

async fn while_running(visit: &Visit, answer: BoxFuture<'static, Markup>) -> Response {
    let content = html! {
        (form(visit, false).await)
        // The style sheet hides it once anything follows.
        form.card.controls #running method="post" action="/sql" {
            (visit.guard())
            (parts::hidden(&Question::of(visit).fields()))
            p.wide aria-live="polite" { "Running…" }
            button.danger name="cancel" value="1" { "Cancel" }
        }
        (PreEscaped(ANSWER_MARK))
    };
    let Html(page) = layout::page(visit, Some(Section::Sql), "SQL", content);
    let (start, end) = page.split_once(ANSWER_MARK).unwrap_or((&page, ""));
    let (start, end) = (start.to_owned(), end.to_owned());
    let parts = stream::once(ready(start)).chain(stream::once(answer.map(move |answer| answer.0 + &end)));
    Html(Body::from_stream(parts.map(Ok::<_, Infallible>))).into_response()
}

async fn form(visit: &Visit, has_focus: bool) -> Markup {
    let tags = visit.rows("SELECT name FROM system.tags ORDER BY commit DESC LIMIT 100", &[], 100).await;
    let Question { sql, time, version, valid, zone, .. } = Question::of(visit);
    html! {
        header.title { h1 { "SQL" } p.muted { "Ask about the present, or about any earlier moment. Nothing here can change data." } }
        // Without `autocomplete`, Back would show an earlier answer under the query that was typed over its own.
        form.card.stack #question method="post" action="/sql" autocomplete="off" {
            (visit.guard())
            label { "Query" textarea.sql name="sql" rows="6" spellcheck="false" autocapitalize="off" required autofocus[has_focus] data-submit="control" { (parts::typed(sql)) } }
            div.controls {
                label { "As of a time" input type="datetime-local" step="1" name="time" value=(time); }
                label { "Or a commit, tag or exact time" input name="version" list="tags" value=(version) placeholder="the present"; }
                label { "Business time" input name="valid" value=(valid) placeholder="such as 2026-06-30"; }
                label { "Time zone" input name="zone" value=(zone) size="14" spellcheck="false"; }
                datalist #tags { @for tag in tags.iter().flat_map(Grid::iter) { option value=(tag.text("name")) {} } }
                button.primary title="Ctrl+Enter" { "Run" }
            }
        }
    }
}
