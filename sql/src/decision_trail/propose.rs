//! Making a proposal, and closing one that nobody decided.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, StringArray};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::register::rows::Rows;
use serde::{Deserialize, Serialize};

use super::Trail;
use super::rerun::plan_condition;
use super::tables::{Entry, Proposal, register, select};
use crate::context::Context;
use crate::session::Caller;

/// The kind of every proposed change of definitions.
pub const CHANGE: &str = "change";
const NAME_BYTES_MAX: usize = 255;
const SUBJECT_BYTES_MAX: usize = 1 << 10;
const TEXT_BYTES_MAX: usize = 64 << 10;
const EXPIRED_AT_ONCE: usize = 1_000;

/// The arguments of `system.propose`.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Draft {
    pub kind: String,
    pub subject: String,
    pub payload: Option<String>,
    pub reason: Option<String>,
    pub rule: Option<String>,
    pub risk: Option<String>,
    #[serde(skip)]
    pub evidence: Option<Vec<i64>>,
    pub holds_while: Option<String>,
    pub expires_at: Option<Timestamp>,
    pub supersedes: Option<i64>,
    /// This and `dry_run` are filled in by the server, for a proposed change of definitions.
    pub diff: Option<String>,
    pub dry_run: Option<String>,
}

#[derive(Serialize)]
struct Made<'a> {
    proposal_id: i64,
    proposer: &'a str,
    proposer_id: CommitId,
    read_ids: &'a [i64],
    default_schema: &'a str,
    time_zone: &'a str,
    #[serde(flatten)]
    draft: &'a Draft,
}

#[derive(Serialize)]
struct Closure<'a> {
    status: &'a str,
    closed_by: Option<&'a str>,
}

pub(crate) fn check_length(name: &str, text: Option<&String>) -> Result<()> {
    let bytes_max = match name {
        "kind" | "risk" => NAME_BYTES_MAX,
        "subject" => SUBJECT_BYTES_MAX,
        _ => TEXT_BYTES_MAX,
    };
    match text {
        Some(text) if text.len() > bytes_max => Err(Error::invalid(format!("The {name} may have {bytes_max} bytes."))),
        _ => Ok(()),
    }
}

impl Draft {
    async fn check(&self, context: &Arc<Context>, caller: &Caller) -> Result<()> {
        if self.kind.trim().is_empty() || self.subject.trim().is_empty() || self.kind.contains(char::is_control) {
            return Err(Error::invalid(
                "A proposal needs a kind, such as 'release_order', and a subject, such as 'order 1042'.",
            ));
        }
        if self.kind == CHANGE && self.diff.is_none() {
            return Err(Error::invalid(format!("The kind '{CHANGE}' belongs to system.propose_change.")));
        }
        check_length("kind", Some(&self.kind)).and(check_length("subject", Some(&self.subject)))?;
        let texts = [
            ("payload", &self.payload),
            ("reason", &self.reason),
            ("rule", &self.rule),
            ("risk", &self.risk),
            ("holds_while", &self.holds_while),
        ];
        texts.into_iter().try_for_each(|(name, text)| check_length(name, text.as_ref()))?;
        if let Some(end) = self.expires_at.filter(|end| *end <= caller.point(context.store()).time) {
            return Err(Error::invalid(format!("expires_at is {end}, which has passed.")));
        }
        if let Some(sql) = &self.holds_while {
            plan_condition(context, caller, sql).await.map_err(|error| error.context("holds_while"))?;
        }
        Ok(())
    }

    /// The reads to cite, in order.
    fn citations(&self, caller: &Caller, uncited: &[i64]) -> Result<Vec<i64>> {
        let mut seen = HashSet::new();
        let ids: Vec<i64> =
            self.evidence.as_deref().unwrap_or(uncited).iter().copied().filter(|id| seen.insert(*id)).collect();
        if ids.len() > Limits::CITED_READS_MAX {
            return Err(Error::invalid(format!(
                "A proposal can cite {} reads. Name those that matter, as in evidence => [7, 8].",
                Limits::CITED_READS_MAX
            )));
        }
        match (ids.is_empty() && self.evidence.is_none(), caller.principal.is_agent()) {
            (false, _) => Ok(ids),
            (true, true) => Err(Error::invalid(
                "This connection has read nothing since its last proposal. Read what the proposal rests on, or name earlier reads, as in evidence => [7, 8]. To cite nothing, write evidence => [].",
            )),
            (true, false) => Err(Error::invalid("A person's reads are not recorded, so write evidence => [].")),
        }
    }
}

/// The rows for `system.kept_reads`.
async fn keep(trail: &Trail, caller: &Caller, read_ids: &[i64], is_implied: bool) -> Result<Rows> {
    let context = &trail.context;
    let mut appender = context.store().tables().appender(register(context, TableId::KEPT_READS)?, 0);
    for id in read_ids {
        let Some([receipt, rows]) = trail.reads.citable(&caller.principal, *id)? else {
            if is_implied {
                // Forget the connection's reads. Otherwise each later proposal would cite this one too, and fail.
                caller.uncited().ids.clear();
            }
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "Read {id} cannot be cited: it is not one that {} has fetched in the last {:?} and since the server started or erased anything. Read again, then propose.",
                    caller.principal.name(),
                    context.store().limits().citable_time
                ),
            ));
        };
        let receipt = StringArray::from(vec![String::from_utf8_lossy(&receipt).as_ref()]);
        let row: Vec<ArrayRef> = vec![
            Arc::new(Int64Array::from(vec![*id])),
            Arc::new(receipt),
            Arc::new(BinaryArray::from_vec(vec![&rows])),
        ];
        appender.push(row.into()).await?;
    }
    appender.finish().await
}

/// Gives the proposal's id.
pub(crate) async fn propose(trail: &Trail, caller: &Caller, draft: Draft) -> Result<i64> {
    let context = &trail.context;
    caller.check_can_write()?;
    draft.check(context, caller).await?;
    let (uncited, emptied) = (caller.uncited().ids.clone(), trail.reads.times_emptied());
    let read_ids = draft.citations(caller, &uncited)?;
    let kept = keep(trail, caller, &read_ids, draft.evidence.is_none()).await?;
    let id = match caller.principal.horizon {
        Some(_) => trail.replays.note(&caller.principal, draft)?,
        None => file(trail, caller, &draft, &read_ids, (kept, emptied)).await?,
    };
    caller.uncited().ids.retain(|id| !uncited.contains(id));
    Ok(id)
}

async fn file(
    trail: &Trail,
    caller: &Caller,
    draft: &Draft,
    read_ids: &[i64],
    (kept, emptied): (Rows, u64),
) -> Result<i64> {
    #[derive(Deserialize)]
    struct Last {
        id: Option<i64>,
    }
    let context = &trail.context;

    let (proposer, mut entry) = (&caller.principal, Entry::new(context));
    if !read_ids.is_empty() {
        trail.reads.write().await?;
        entry.push(kept);
    }
    let mut last_id = trail.desk.lock().await;
    if trail.reads.times_emptied() != emptied && !read_ids.is_empty() {
        return Err(Error::new(ErrorKind::Conflict, "Rows were erased meanwhile. Read again, then propose."));
    }
    let at = context.store().head().commit;
    let later = format!("SELECT max(proposal_id) AS id FROM system.proposals WHERE proposal_id > {last_id}");
    *last_id = select::<Last>(context, &later, at).await?.pop().and_then(|last| last.id).unwrap_or(*last_id);
    let made = Made {
        proposal_id: *last_id + 1,
        proposer: proposer.name(),
        proposer_id: proposer.identity.since,
        read_ids,
        default_schema: caller.schema(),
        time_zone: caller.zone(),
        draft,
    };
    entry.add(TableId::PROPOSALS, &[made]).await?;
    if let Some(id) = draft.supersedes {
        let old = Proposal::seen_by(context, proposer, id, at).await?;
        if !old.is_by(proposer) {
            return Err(Error::denied(format!("Only {}, who made proposal {id}, can supersede it.", old.proposer)));
        }
        old.check_open(context.store().now())?;
        entry
            .add(TableId::CLOSURES, &[old.event(Closure { status: "superseded", closed_by: Some(proposer.name()) })])
            .await?;
    }
    trail.next_expiry.fetch_min(draft.expires_at.map_or(i64::MAX, |end| end.0), Ordering::Relaxed);
    entry.commit(Some(proposer), "propose", Some(at)).await.map(|_| *last_id + 1)
}

pub(crate) async fn withdraw(trail: &Trail, caller: &Caller, id: i64) -> Result<CommitId> {
    let context = &trail.context;
    caller.check_can_write()?;
    let (principal, mut entry) = (&caller.principal, Entry::new(context));
    if principal.horizon.is_some() {
        return Err(Error::denied("A replay changes nothing, so it cannot withdraw a proposal."));
    }
    let _desk = trail.desk.lock().await;
    let at = context.store().head().commit;
    let proposal = Proposal::seen_by(context, principal, id, at).await?;
    if !proposal.is_by(principal) && !principal.is_admin() {
        return Err(Error::denied(format!(
            "Only {}, who made proposal {id}, or an admin can withdraw it.",
            proposal.proposer
        )));
    }
    proposal.check_open(context.store().now())?;
    entry
        .add(TableId::CLOSURES, &[proposal.event(Closure { status: "withdrawn", closed_by: Some(principal.name()) })])
        .await?;
    entry.commit(Some(principal), "withdraw", Some(at)).await
}

/// Closes the open proposals whose time is up.
pub(super) async fn expire(trail: &Trail) -> Result<()> {
    let context = &trail.context;
    let store = context.store();
    if trail.next_expiry.load(Ordering::Relaxed) > store.now().0 || store.tables().is_unused(TableId::PROPOSALS) {
        return Ok(());
    }
    let _desk = trail.desk.lock().await;
    let (at, now) = (store.head().commit, store.now());
    let sql = format!(
        "SELECT * FROM system.inbox WHERE status = 'open' AND expires_at IS NOT NULL ORDER BY expires_at LIMIT {}",
        EXPIRED_AT_ONCE + 1
    );
    let open: Vec<Proposal> = select(context, &sql, at).await?;
    let (due, rest) =
        open.split_at(open.partition_point(|proposal| proposal.expires_at <= Some(now)).min(EXPIRED_AT_ONCE));
    if !due.is_empty() {
        let closures: Vec<_> =
            due.iter().map(|proposal| proposal.event(Closure { status: "expired", closed_by: None })).collect();
        let mut entry = Entry::new(context);
        entry.add(TableId::CLOSURES, &closures).await?;
        entry.commit(None, "expire", Some(at)).await?;
    }
    trail
        .next_expiry
        .store(rest.first().and_then(|next| next.expires_at).map_or(i64::MAX, |end| end.0), Ordering::Relaxed);
    Ok(())
}
