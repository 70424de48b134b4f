//! Carries out a decision, and only once however often its form is sent.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;

use super::{content, number};
use crate::net::app::refusal;
use crate::web::visit::Visit;
use crate::web::{inbox, layout, parts, plain_words};

const LATER_DECISIONS_MAX: usize = 1_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Decision {
    /// With what the proposal's own page showed, and whether its changes were accepted.
    Approve,
    /// From a list, which showed no evidence.
    ApproveUnseen,
    Reject,
    Revoke,
    Withdraw,
}

pub(in crate::web) async fn one(Path(id): Path<String>, visit: Visit) -> Response {
    let visit = Arc::new(visit);
    let outcome = async {
        let decision = match visit.fields.get("decision") {
            Some("approve") => Decision::Approve,
            Some("reject") => Decision::Reject,
            Some("revoke") => Decision::Revoke,
            Some("withdraw") => Decision::Withdraw,
            _ => return Err(Error::invalid("Choose to approve or to reject.")),
        };
        let id = number(&id)?;
        decision.make(&visit, id).await.map(|()| id)
    };
    match outcome.await {
        Ok(id) => {
            let fields = [&visit.fields.named(&inbox::FILTERS)[..], &[("done", "1")]].concat();
            Redirect::to(&parts::link(&format!("/proposals/{id}"), &fields)).into_response()
        }
        Err(error) => match content(&visit, &id, Some(&error)).await {
            Ok((section, content)) => refusal(&error, layout::page(&visit, Some(section), "Not decided", content)),
            Err(_) => visit.failure(&Error::new(error.kind(), refusal_words(&error))),
        },
    }
}

pub(super) fn refusal_words(error: &Error) -> String {
    let lead = match error.kind() {
        ErrorKind::OutcomeUnknown => "Your decision may or may not have been recorded.",
        _ => "Your decision was not recorded.",
    };
    format!("{lead} {}", plain_words::of(error))
}

/// An old form must not undo a revocation that its sender has not seen.
async fn check_not_reopened(visit: &Visit, id: i64) -> Result<()> {
    let Some(seen) = visit.fields.number::<i64>("seen_commit") else { return Ok(()) };
    let sql =
        "SELECT 1 FROM system.decisions WHERE proposal_id = ? AND _commit > ? AND decision IN ('revoked', 'reopened')";
    match visit.rows(sql, &[json!(id), json!(seen)], 1).await?.rows.is_empty() {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::Precondition,
            "An approval was taken back after your page was shown. Its timeline says why.",
        )),
    }
}

impl Decision {
    /// As a task of its own, since a browser gives up its first request when it sends the second.
    pub(super) async fn make(self, visit: &Arc<Visit>, id: i64) -> Result<()> {
        let (visit, identity) = (visit.clone(), &visit.principal().identity);
        let turn = visit.site.deciding.get_or_insert(identity.clone(), identity, usize::MAX, Arc::default());
        let task = tokio::spawn(async move {
            let _turn = turn.lock().await;
            if self.was_made(&visit, id).await? {
                return Ok(());
            }
            if matches!(self, Self::Approve | Self::ApproveUnseen) {
                check_not_reopened(&visit, id).await?;
            }
            self.call(&visit, id).await
        });
        task.await?
    }

    async fn call(self, visit: &Visit, id: i64) -> Result<()> {
        let (fields, mut arguments) = (&visit.fields, vec![json!(id), json!(visit.fields.get("note"))]);
        let procedure = match self {
            Self::Approve => {
                let (accepts, seen) = (fields.has("accept_changed"), fields.number::<i64>("seen_commit"));
                if accepts && seen.is_none() {
                    return Err(Error::invalid("The form does not say which changes it showed. Look at it again."));
                }
                arguments.extend([
                    json!(accepts),
                    json!(seen),
                    json!(fields.get("seen_at")),
                    json!(fields.get("password")),
                ]);
                "approve"
            }
            Self::ApproveUnseen => "approve",
            Self::Reject => "reject",
            Self::Revoke => "revoke_approval",
            Self::Withdraw => {
                arguments.truncate(1);
                "withdraw"
            }
        };
        let sql = format!("CALL system.{procedure}({})", vec!["?"; arguments.len()].join(", "));
        visit.rows(&sql, &arguments, 1).await.map(drop)
    }

    /// Whether the visitor has made this very decision since the form was shown, and nobody has undone it.
    async fn was_made(self, visit: &Visit, id: i64) -> Result<bool> {
        let Some(seen) = visit.fields.number::<i64>("seen_commit") else { return Ok(false) };
        let decisions = "decision, decided_by, note FROM system.decisions";
        let (source, word, note) = match self {
            Self::Approve | Self::ApproveUnseen => (decisions, "approved", visit.fields.get("note")),
            Self::Reject => (decisions, "rejected", visit.fields.get("note")),
            Self::Revoke => (decisions, "revoked", visit.fields.get("note")),
            Self::Withdraw => ("status AS decision, closed_by AS decided_by FROM system.closures", "withdrawn", None),
        };
        let sql = format!("SELECT {source} WHERE proposal_id = ? AND _commit > ? ORDER BY _commit DESC");
        let later = visit.rows(&sql, &[json!(id), json!(seen)], LATER_DECISIONS_MAX).await?;
        let mut standing = later.iter().take_while(|row| row.text("decision") == word);
        Ok(standing.any(|row| row.text("decided_by") == visit.principal().name() && row.get("note") == note))
    }
}
