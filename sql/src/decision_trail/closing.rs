//! Closing a proposal that nobody decided.

use std::sync::atomic::Ordering;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use serde::Serialize;

use super::Trail;
use super::tables::{Entry, Proposal, select, unchanged};
use crate::session::Caller;

const CLOSED_AT_ONCE: usize = 1_000;

#[derive(Serialize)]
pub(super) struct Closure<'a> {
    pub status: &'a str,
    pub closed_by: Option<&'a str>,
}

pub(crate) async fn withdraw(trail: &Trail, caller: &Caller, id: i64) -> Result<CommitId> {
    let context = &trail.context;
    caller.check_can_write()?;
    let (principal, mut entry) = (&caller.principal, Entry::new(context));
    if principal.horizon.is_some() {
        return Err(Error::denied("A replay changes nothing, so it cannot withdraw a proposal."));
    }
    let at = context.store().head().commit;
    let proposal = Proposal::seen_by(context, principal, id, at).await?;
    if !proposal.is_by(principal) && !principal.is_admin() {
        return Err(Error::denied(format!(
            "Only {}, who made proposal {id}, or an admin can withdraw it.",
            proposal.proposer
        )));
    }
    proposal.check_open(context)?;
    entry
        .add(TableId::CLOSURES, &[proposal.event(Closure { status: "withdrawn", closed_by: Some(principal.name()) })])
        .await?;
    entry.commit(Some(principal), "withdraw", vec![unchanged(context, [id], at)?]).await
}

/// Closes the open proposals whose time is up, that were erased, or whose proposer was dropped.
pub(crate) async fn close_lapsed(trail: &Trail) -> Result<()> {
    let context = &trail.context;
    let store = context.store();
    let definitions = store.head().definitions;
    let is_due = trail.next_expiry.load(Ordering::Relaxed) <= store.now().0
        || trail.swept.load(Ordering::Relaxed) < definitions.last_dropped_principal().max(definitions.last_erasure()).0;
    if !is_due || store.tables().is_unused(TableId::PROPOSALS) {
        return Ok(());
    }
    // A proposal that is being filed has lowered `next_expiry`, and is not in the inbox yet.
    let _desk = trail.desk.lock().await;
    let (head, now) = (store.head(), store.now());
    let present: Vec<String> =
        head.definitions.access().all().map(|principal| principal.identity.since.to_string()).collect();
    let is_orphan = format!("(is_erased IS TRUE OR proposer_id NOT IN ({}))", present.join(", "));
    let sql = format!(
        "SELECT * FROM system.inbox WHERE status = 'open' AND (expires_at IS NOT NULL OR {is_orphan})
         ORDER BY {is_orphan} DESC, expires_at LIMIT {}",
        CLOSED_AT_ONCE + 1
    );
    let open: Vec<Proposal> = select(context, &sql, head.commit).await?;
    let lapse = |proposal: &Proposal| match head.definitions.access().current(&proposal.proposer()) {
        _ if proposal.is_erased(context) => Some("erased"),
        None => Some("withdrawn"),
        Some(_) => proposal.expires_at.filter(|end| *end <= now).map(|_| "expired"),
    };
    let closure = |proposal| Some(Proposal::event(proposal, Closure { status: lapse(proposal)?, closed_by: None }));
    let closures: Vec<_> = open.iter().map_while(closure).take(CLOSED_AT_ONCE).collect();
    if !closures.is_empty() {
        let mut entry = Entry::new(context);
        entry.add(TableId::CLOSURES, &closures).await?;
        let ids = closures.iter().map(|closure| closure.proposal_id);
        match entry.commit(None, "expire", vec![unchanged(context, ids, head.commit)?]).await {
            // One was decided meanwhile. The rest are still due at the next round.
            Err(error) if error.kind() == ErrorKind::Conflict => return Ok(()),
            outcome => outcome?,
        };
    }
    let next = open.get(closures.len()).map(|next| next.expires_at.filter(|_| lapse(next).is_none()).unwrap_or(now));
    trail.next_expiry.store(next.map_or(i64::MAX, |end| end.0), Ordering::Relaxed);
    trail.swept.store(head.commit.0, Ordering::Relaxed);
    Ok(())
}

/// For a proposal that is open again, and may have lapsed while it was not.
pub(crate) async fn look_again(trail: &Trail) {
    let _desk = trail.desk.lock().await;
    trail.next_expiry.store(0, Ordering::Relaxed);
}
