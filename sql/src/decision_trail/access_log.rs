//! Writes `system.access_log`: the rows that wait, and the changes of rights since it was last written.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::definitions::{DefinitionChange, Definitions};
use asofdb_catalog::model::access::{AccessChange, PUBLIC};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Securable;
use serde::Deserialize;

use super::Trail;
use super::tables::{Entry, register, select};
use crate::bind::show_create::{quoted, quoted_text};
use crate::context::Context;
use crate::context::access_log::{Happening, LogRow};
use crate::parse::RECORD_OPTION;

const WAIT_MAX: Duration = Duration::from_secs(600);
const SUBSCRIBED_WAIT_MAX: Duration = Duration::from_secs(2);
const WAITING_MAX: usize = 1_000;

/// A change of rights, much as the statement that makes it. It has no secret.
fn in_words(change: &DefinitionChange, definitions: &Definitions, at: CommitId) -> Option<String> {
    let table =
        |id: &TableId| definitions.version(*id, at).map(|(_, table)| table.name.to_string()).unwrap_or_default();
    let on = |on: &Securable| match on {
        Securable::Database => String::new(),
        Securable::Schema(name) => format!(" ON SCHEMA {}", quoted(name)),
        Securable::Table(id) => format!(" ON {}", table(id)),
        Securable::Proposal(kind) => format!(" ON PROPOSAL {}", quoted_text(kind)),
    };
    let or_null = |text: &Option<String>| text.as_deref().map_or("NULL".to_owned(), quoted_text);
    let (who, change) = match change {
        DefinitionChange::Access { principal, change } => (quoted(principal), change),
        DefinitionChange::Policy { table: id, name, policy: Some(policy) } => {
            let names: Vec<_> = policy.to.iter().map(|to| quoted(&to.name)).collect();
            let to = if names.is_empty() { PUBLIC.to_owned() } else { names.join(", ") };
            return Some(format!(
                "CREATE POLICY {} ON {} TO {to} USING ({})",
                quoted(name),
                table(id),
                policy.condition.text
            ));
        }
        DefinitionChange::Policy { table: id, name, .. } => {
            return Some(format!("DROP POLICY {} ON {}", quoted(name), table(id)));
        }
        DefinitionChange::RecordReads { table: id, is_on } => {
            let whose = if *is_on { "all" } else { "agents" };
            return Some(format!("ALTER TABLE {} SET ('{RECORD_OPTION}' = '{whose}')", table(id)));
        }
        _ => return None,
    };
    Some(match change {
        AccessChange::Create(kind, _) => format!("CREATE {} {who}", kind.to_string().to_uppercase()),
        AccessChange::Drop => format!("DROP {who}"),
        AccessChange::SetToken(_) => format!("ALTER {who} ROTATE TOKEN"),
        AccessChange::SetVerifier(_) => return None,
        AccessChange::SetValidUntil(end) => {
            format!("ALTER {who} VALID UNTIL {}", or_null(&end.map(|end| end.to_string())))
        }
        AccessChange::Grant(privilege, what) => format!("GRANT {privilege}{} TO {who}", on(what)),
        AccessChange::Revoke(privilege, what) => format!("REVOKE {privilege}{} FROM {who}", on(what)),
        AccessChange::GrantWhere(kind, limit) => {
            format!("GRANT APPROVE ON PROPOSAL {} WHERE {} TO {who}", quoted_text(kind), limit.text)
        }
        AccessChange::CreateRole => format!("CREATE ROLE {who}"),
        AccessChange::DropRole => format!("DROP ROLE {who}"),
        AccessChange::Join(role) => format!("GRANT {} TO {who}", quoted(role)),
        AccessChange::Leave(role) => format!("REVOKE {} FROM {who}", quoted(role)),
        AccessChange::SetGroups(roles, _) if roles.is_empty() => format!("The groups of {who} give no role"),
        AccessChange::SetGroups(roles, _) => format!("The groups of {who} give {}", roles.join(", ")),
        AccessChange::Identify(text) => format!("ALTER {who} IDENTIFIED BY {}", or_null(text)),
        AccessChange::SetOwner(owner) => {
            format!("ALTER {who} OWNER {}", owner.as_deref().map_or("NULL".into(), quoted))
        }
        AccessChange::SetVersion(text) => format!("ALTER {who} VERSION {}", or_null(text)),
    })
}

/// They are taken from the commits that made them, so none is ever lost.
async fn rights_since(context: &Arc<Context>, definitions: &Definitions, at: CommitId) -> Result<Vec<LogRow>> {
    #[derive(Deserialize)]
    struct Last {
        commit: Option<CommitId>,
    }
    let last = select::<Last>(context, "SELECT max(changed_commit) AS commit FROM system.access_log", at).await?.pop();
    let logged =
        last.and_then(|last| last.commit).max(Some(definitions.horizon(&*register(context, TableId::ACCESS_LOG)?)));
    let (changes, mut rows) = (definitions.access_changes(), Vec::new());
    for of_commit in
        changes[changes.partition_point(|(commit, _)| Some(*commit) <= logged)..].chunk_by(|a, b| a.0 == b.0)
    {
        let commit = of_commit[0].0;
        for entry in context.store().commits().entries(commit, commit).await? {
            rows.extend(of_commit.iter().filter_map(|(_, change)| {
                let (principal, kind) = (Some(entry.actor.clone()), entry.kind.clone());
                let sql = Some(in_words(change, definitions, commit)?);
                let what = Happening { event: "rights".to_owned(), principal, kind, sql, ..Happening::default() };
                Some(LogRow { occurred_at: entry.time, what, count: 1, changed_commit: Some(commit) })
            }));
        }
    }
    Ok(rows)
}

/// A crash may have come between a commit and the note of it.
async fn uncommitted(context: &Arc<Context>, rows: &[LogRow], at: CommitId) -> Result<Vec<LogRow>> {
    #[derive(Deserialize)]
    struct Committed {
        occurred_at: Timestamp,
    }
    let Some(first) = rows.first().map(|row| row.occurred_at) else { return Ok(Vec::new()) };
    let sql =
        format!("SELECT occurred_at FROM system.access_log WHERE occurred_at >= '{first}' AND changed_commit IS NULL");
    let known: HashSet<i64> =
        select::<Committed>(context, &sql, at).await?.iter().map(|row| row.occurred_at.0).collect();
    Ok(rows.iter().filter(|row| !known.contains(&row.occurred_at.0)).cloned().collect())
}

/// Returns once all that has happened so far is in the table, and says whether that took a commit.
pub(crate) async fn write(trail: &Arc<Trail>) -> Result<bool> {
    let trail = trail.clone();
    // A task of its own, so that a client that leaves doubles no row.
    let task = tokio::spawn(async move {
        let (context, mut logged) = (&trail.context, trail.logged.lock().await);
        let (head, waiting) = (context.store().head(), context.access_log.close_rows());
        let last_change = head.definitions.access_changes().last().map_or(CommitId(0), |(commit, _)| *commit);
        if !context.access_log.is_kept() || (waiting.is_empty() && last_change == *logged) {
            return Ok(false);
        }
        let mut rows = rights_since(context, &head.definitions, head.commit).await?;
        rows.extend(uncommitted(context, &waiting, head.commit).await?);
        rows.sort_by_key(|row| row.occurred_at);
        if !rows.is_empty() {
            let mut entry = Entry::new(context);
            entry.add(TableId::ACCESS_LOG, &rows).await?;
            entry.commit(None, "access_log", Vec::new()).await?;
        }
        *logged = last_change;
        context.access_log.save_without(&waiting).map(|()| !rows.is_empty())
    });
    task.await?
}

pub(super) async fn keep_up(trail: &Arc<Trail>) -> Result<()> {
    let (log, jobs) = (&trail.context.access_log, &trail.context.jobs);
    let (count, waited) = log.backlog();
    let is_followed = || jobs.list().iter().any(|job| job.tables.lock().contains(&TableId::ACCESS_LOG));
    if count >= WAITING_MAX || waited > WAIT_MAX || ((count == 0 || waited > SUBSCRIBED_WAIT_MAX) && is_followed()) {
        write(trail).await?;
    }
    if log.is_kept() { log.save_without(&[]) } else { Ok(()) }
}
