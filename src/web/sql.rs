//! A box for queries, as of any point.

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use axum::response::Response;
use maud::{Markup, html};

use super::layout::{self, Section};
use super::parts;
use super::visit::Visit;
use crate::grid::Grid;
use crate::net::app::refusal;

const ROWS_MAX: usize = 500;

/// A link fills the box, and never runs it.
pub(super) async fn page(visit: Visit) -> Response {
    visit.show(Section::Sql, "SQL", Ok(content(&visit, None).await))
}

pub(super) async fn run(visit: Visit) -> Response {
    let time = visit.fields.get("time").map(|time| format!("{time}Z"));
    let as_of = time.as_deref().or(visit.fields.get("version"));
    let sql = visit.fields.get("sql").unwrap_or_default();
    let outcome = match (&time, visit.fields.get("version")) {
        (Some(_), Some(_)) => {
            Err(asofdb_catalog::model::error::Error::invalid("Give a time, or a commit or tag, but not both."))
        }
        _ => visit.asker().query(sql, &[], [as_of, visit.fields.get("valid")], Visit::bounds(ROWS_MAX)).await,
    };
    let content = content(&visit, Some(&outcome)).await;
    match outcome {
        Ok(_) => visit.show(Section::Sql, "SQL", Ok(content)),
        Err(error) => refusal(&error, layout::page(&visit, Some(Section::Sql), "SQL", content)),
    }
}

async fn content(visit: &Visit, outcome: Option<&Result<Grid>>) -> Markup {
    let tags = visit.rows("SELECT name FROM system.tags ORDER BY commit DESC LIMIT 100", &[], 100).await;
    let field = |name: &str| visit.fields.get(name).unwrap_or_default();
    html! {
        header.title { h1 { "SQL" } p.muted { "Ask about the present, or about any earlier moment. Nothing here can change data." } }
        form.card.stack method="post" action="/sql" {
            (visit.guard())
            label { "Query" textarea.sql name="sql" rows="6" spellcheck="false" autocapitalize="off" required autofocus[!matches!(outcome, Some(Ok(_)))] data-submit { (field("sql")) } }
            div.controls {
                label { "As of a time, in UTC" input type="datetime-local" step="1" name="time" value=(field("time")); }
                label { "Or a commit or tag" input name="version" list="tags" value=(field("version")) placeholder="the present"; }
                label { "Business time, in UTC" input name="valid" value=(field("valid")) placeholder="such as 2026-06-30"; }
                datalist #tags { @for tag in tags.iter().flat_map(Grid::iter) { option value=(tag.text("name")) {} } }
                button.primary title="Ctrl+Enter" { "Run" }
            }
        }
        @match outcome {
            None => {},
            Some(Err(error)) => (parts::problem(error)),
            Some(Ok(grid)) => {
                p.meta role="status" {
                    @if grid.is_cut { "The first " } (parts::count(grid.rows.len(), "row"))
                    @if let Some(CommitId(commit)) = grid.commit { ", as of commit " (commit) }
                }
                div.card.flush { (parts::grid("Result", grid)) }
            },
        }
    }
}
