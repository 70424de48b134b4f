//! The button that gives a decision as one file.

use arrow::array::AsArray;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::Privilege;
use axum::extract::Path;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use maud::{Markup, html};
use serde_json::json;

use super::number;
use crate::grid::Row;
use crate::web::visit::Visit;

/// `row` is of the inbox.
pub(super) fn button(visit: &Visit, row: Row) -> Markup {
    let may_export = visit.principal().is_auditor() || visit.principal().may(Privilege::Approve, row.text("kind"));
    html! {
        @if may_export && matches!(row.text("status"), "approved" | "rejected") {
            form.card.stack #export method="post" action={ "/proposals/" (row.text("proposal_id")) "/export" } {
                (visit.guard())
                p.meta { "One file for an outsider: this decision, all rows of its evidence, and proof of both." }
                p.actions { button { "Export the decision" } }
            }
        }
    }
}

async fn exported(visit: &Visit, id: &str) -> Result<Response> {
    let (id, mut bytes) = (number(id)?, Vec::<u8>::new());
    let mut parts = visit.asker().open("CALL system.export_decision(?)", &[json!(id)]).await?.run()?;
    while let Some(part) = parts.try_next().await? {
        part.rows
            .column(0)
            .as_binary_opt::<i32>()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|own| bytes.extend_from_slice(own));
    }
    let name = format!("attachment; filename=\"decision-{id}.zip\"");
    Ok(([(CONTENT_TYPE, "application/zip".to_owned()), (CONTENT_DISPOSITION, name)], bytes).into_response())
}

pub(in crate::web) async fn file(Path(id): Path<String>, visit: Visit) -> Response {
    exported(&visit, &id).await.unwrap_or_else(|error| visit.failure(&error))
}
