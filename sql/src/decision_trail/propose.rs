//! Making a proposal.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::register::rows::Rows;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Trail;
use super::closing::Closure;
use super::evidence::receipts;
use super::kind::Declared;
use super::receipt::Receipt;
use super::rerun::plan_condition;
use super::tables::{Entry, Proposal, register, select, unchanged};
use crate::context::Context;
use crate::parse::kind::StatementKind;
use crate::session::Caller;
use crate::session::point::Point;

pub(crate) const NAME_THE_READS: &str = "name the read_id of each result, as in evidence => [7, 8]";
const NAME_BYTES_MAX: usize = 255;
const SUBJECT_BYTES_MAX: usize = 1 << 10;
const TEXT_BYTES_MAX: usize = 64 << 10;

/// The arguments of `system.propose`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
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
    approvals_needed: usize,
    agent_owner: Option<&'a str>,
    agent_version: Option<&'a str>,
    token_issuer: Option<String>,
    #[serde(flatten)]
    draft: &'a Draft,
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
            let planned = plan_condition(context, caller, sql).await.map_err(|error| error.context("holds_while"))?;
            if context.store().head().definitions.records_reads(&planned.tables) {
                context.access_log.note_use("copy", &caller.principal, StatementKind::Propose, sql);
            }
        }
        Ok(())
    }

    /// An open proposal of the same proposer that says the same and rests on all of `cited`, as after a retry. A retry may have
    /// worked out a later `expires_at`, so that does not count.
    async fn open_twin(&self, trail: &Trail, proposer: &Principal, cited: &[i64], at: CommitId) -> Result<Option<i64>> {
        #[derive(Deserialize)]
        struct Open {
            proposal_id: i64,
            read_ids: Vec<i64>,
            #[serde(flatten)]
            draft: Draft,
        }

        let context = &trail.context;
        if proposer.horizon.is_some() || context.store().tables().is_unused(TableId::PROPOSALS) {
            return Ok(None);
        }
        let sql = format!(
            "SELECT * FROM system.inbox WHERE status = 'open' AND proposer_id = {} AND encode(subject, 'hex') = '{}' ORDER BY proposal_id",
            proposer.identity.since,
            self.subject.bytes().map(|byte| format!("{byte:02x}")).collect::<String>()
        );
        let (open, now) = (select::<Open>(context, &sql, at).await?, context.store().now());
        let said = |draft: &Self| {
            let payload = draft.payload.as_deref().map(|text| serde_json::from_str(text).unwrap_or(Value::from(text)));
            (payload, Self { payload: None, evidence: None, expires_at: None, dry_run: None, ..draft.clone() })
        };
        let is_twin = |open: &Open| {
            said(&open.draft) == said(self)
                && open.draft.expires_at.is_none_or(|end| now < end)
                && self.expires_at.is_none_or(|own| open.draft.expires_at.is_some_and(|end| end <= own))
                && self.evidence.as_ref().is_none_or(|named| named.is_empty() == open.read_ids.is_empty())
        };
        for twin in open.into_iter().filter(is_twin) {
            let proposal = Proposal::seen_by(context, proposer, twin.proposal_id, at).await?;
            if repeats(trail, proposer, cited, &receipts(context, &proposal).await?)? {
                return Ok(Some(twin.proposal_id));
            }
        }
        Ok(None)
    }

    /// The reads to cite, in order.
    fn citations(&self, caller: &Caller, uncited: &[i64]) -> Result<Vec<i64>> {
        if self.evidence.is_none() && caller.is_recorded {
            caller.check_has_connection(NAME_THE_READS)?;
            if std::mem::take(&mut caller.uncited().has_lost_some) {
                return Err(Error::new(
                    ErrorKind::Precondition,
                    "The server has lost some of this connection's reads, as after a restart. Read again, then propose.",
                ));
            }
        }
        let mut seen = HashSet::new();
        let ids: Vec<i64> =
            self.evidence.as_deref().unwrap_or(uncited).iter().copied().filter(|id| seen.insert(*id)).collect();
        if ids.len() > Limits::CITED_READS_MAX {
            return Err(Error::invalid(format!(
                "A proposal can cite {} reads. Name those that matter, as in evidence => [7, 8].",
                Limits::CITED_READS_MAX
            )));
        }
        match (ids.is_empty() && self.evidence.is_none(), caller.is_recorded) {
            (false, _) => Ok(ids),
            (true, true) => Err(Error::invalid(
                "This connection has read nothing since its last proposal. Read what the proposal rests on, or name earlier reads, as in evidence => [7, 8]. To cite nothing, write evidence => [].",
            )),
            (true, false) => Err(Error::invalid("A person's reads are not recorded, so write evidence => [].")),
        }
    }
}

/// Whether each read is among `earlier`, or asked the same as one of them and got the same answer.
fn repeats(trail: &Trail, reader: &Principal, read_ids: &[i64], earlier: &[Receipt]) -> Result<bool> {
    for id in read_ids.iter().filter(|id| earlier.iter().all(|read| read.read_id != **id)) {
        let Some([receipt, _]) = trail.reads.citable(reader, *id)? else { return Ok(false) };
        let new: Receipt = serde_json::from_slice(&receipt)?;
        if !earlier.iter().any(|old| (&old.sql, &old.bound, &old.digest) == (&new.sql, &new.bound, &new.digest)) {
            return Ok(false);
        }
    }
    Ok(true)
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
        let receipt = Receipt { is_named: !is_implied, ..serde_json::from_slice(&receipt)? };
        if !receipt.is_kept {
            // Or else no later proposal on this connection could succeed.
            caller.uncited().ids.retain(|other| other != id);
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "Read {id} cannot be cited, as its rows are more than the {} MiB that can be kept. Filter or aggregate what the proposal rests on, then propose again.",
                    Limits::KEPT_BYTES_MAX >> 20
                ),
            ));
        }

        appender.push(receipt.kept_row(&rows)?.into()).await?;
    }
    appender.finish().await
}

/// Gives the proposal's id.
pub(crate) async fn propose(trail: &Trail, caller: &Caller, mut draft: Draft) -> Result<i64> {
    let context = &trail.context;
    caller.check_can_write()?;
    draft.check(context, caller).await?;
    let at = context.store().head().commit;
    let kind = Declared::for_proposing(context, caller, &draft, at)?;
    let (uncited, emptied) = (caller.uncited().ids.clone(), trail.reads.times_emptied());
    // This comes before the evidence, since the first try has used up the reads.
    let cited = draft.evidence.as_deref().unwrap_or(&uncited);
    if let Some(id) = draft.open_twin(trail, &caller.principal, cited, context.store().head().commit).await? {
        caller.uncited().ids.retain(|id| !uncited.contains(id));
        return Ok(id);
    }
    let mut approvals_needed = 1;
    if let Some(kind) = kind.filter(|_| caller.principal.horizon.is_none()) {
        let present = Point { commit: at, ..caller.point(context.store()) };
        approvals_needed = kind.approvals_needed(present).await?;
        draft.expires_at = draft.expires_at.into_iter().chain(kind.end_of_validity(present).await?).min();
    }
    let read_ids = draft.citations(caller, &uncited)?;
    let kept = keep(trail, caller, &read_ids, draft.evidence.is_none()).await?;
    let id = match caller.principal.horizon {
        Some(_) => trail.replays.note(&caller.principal, draft)?,
        None => file(trail, caller, (&draft, approvals_needed, at), &read_ids, (kept, emptied)).await?,
    };
    caller.uncited().ids.retain(|id| !uncited.contains(id));
    Ok(id)
}

async fn check_has_room(context: &Arc<Context>, proposer: &Principal, draft: &Draft, at: CommitId) -> Result<()> {
    #[derive(Deserialize)]
    struct Open {
        count: usize,
    }
    let (name, count_max) = (proposer.name(), context.store().limits().of(proposer).proposals);
    let sql = format!(
        "SELECT count(*) AS count FROM system.inbox WHERE status = 'open' AND proposer_id = {}",
        proposer.identity.since
    );
    match select::<Open>(context, &sql, at).await?.pop() {
        Some(Open { count }) if count >= count_max && draft.supersedes.is_none() => Err(Error::exhausted(format!(
            "{name} has {count_max} open proposals, which is the limit. Withdraw some, or wait for them to be decided."
        ))),
        _ => Ok(()),
    }
}

async fn file(
    trail: &Trail,
    caller: &Caller,
    (draft, approvals_needed, checked_at): (&Draft, usize, CommitId),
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
    if let Some(id) = draft.open_twin(trail, proposer, read_ids, at).await? {
        return Ok(id);
    }
    check_has_room(context, proposer, draft, at).await?;
    let later = format!("SELECT max(proposal_id) AS id FROM system.proposals WHERE proposal_id > {last_id}");
    *last_id = select::<Last>(context, &later, at).await?.pop().and_then(|last| last.id).unwrap_or(*last_id);
    let issued = match proposer.is_agent() {
        true => context.store().commits().entries(proposer.token_commit, proposer.token_commit).await?.pop(),
        false => None,
    };
    let made = Made {
        proposal_id: *last_id + 1,
        proposer: proposer.name(),
        proposer_id: proposer.identity.since,
        read_ids,
        default_schema: caller.schema(),
        time_zone: caller.zone(),
        approvals_needed,
        agent_owner: proposer.owner.as_deref(),
        agent_version: proposer.version.as_deref(),
        token_issuer: issued.map(|entry| entry.actor),
        draft,
    };
    entry.add(TableId::PROPOSALS, &[made]).await?;
    // A commit can outlive the desk, if its caller left or its outcome was unknown.
    let kind = Some((draft.kind.clone(), checked_at));
    let mut reads = vec![ReadSet { at, tables: [TableId::PROPOSALS].into(), kind, ..ReadSet::default() }];
    if let Some(id) = draft.supersedes {
        reads.push(unchanged(context, [id], at)?);
        let old = Proposal::seen_by(context, proposer, id, at).await?;
        if !old.is_by(proposer) {
            return Err(Error::denied(format!("Only {}, who made proposal {id}, can supersede it.", old.proposer)));
        }
        old.check_open(context)?;
        entry
            .add(TableId::CLOSURES, &[old.event(Closure { status: "superseded", closed_by: Some(proposer.name()) })])
            .await?;
    }
    trail.next_expiry.fetch_min(draft.expires_at.map_or(i64::MAX, |end| end.0), Ordering::Relaxed);
    entry.commit(Some(proposer), "propose", reads).await.map(|_| *last_id + 1)
}
