//! Approving, rejecting and carrying out.

use std::sync::Arc;

use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::register::rows::Rows;
use serde::Serialize;
use tokio::sync::MutexGuard;

use super::Trail;
use super::evidence::receipts;
use super::propose::check_length;
use super::rerun::{has_changed, holds};
use super::tables::{Entry, Proposal, rows};
use crate::context::Context;
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::point::Point;

/// An approval or a rejection, as `system.decisions` keeps it.
#[derive(Serialize)]
pub(crate) struct Decision<'a> {
    /// `approved` or `rejected`.
    pub decision: &'a str,
    pub decided_by: &'a str,
    pub note: Option<String>,
    pub accept_changed: bool,
}

/// Who carried a proposal out.
#[derive(Serialize)]
pub(crate) struct By<'a> {
    pub carried_out_by: &'a str,
}

pub(crate) fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Precondition, message)
}

pub(crate) async fn granted(
    context: &Arc<Context>,
    principal: &Principal,
    privilege: Privilege,
    id: i64,
    at: CommitId,
) -> Result<Proposal> {
    match Proposal::seen_by(context, principal, id, at).await? {
        proposal if proposal.grants(principal, privilege) => Ok(proposal),
        proposal => Err(Error::denied(format!(
            "{} has no {privilege} on proposals of the kind '{}'.",
            principal.name(),
            proposal.kind
        ))),
    }
}

async fn check_evidence(context: &Arc<Context>, proposal: &Proposal, present: Point) -> Result<()> {
    let id = proposal.proposal_id;
    let anyway = "To approve it all the same, give accept_changed => true.";
    if proposal.holds_while.is_some() {
        return match holds(context, proposal, present).await?.0 {
            true => Ok(()),
            false => Err(refusal(format!(
                "Proposal {id} relies on something that has changed: its holds_while is not true now. {anyway}"
            ))),
        };
    }
    for (position, receipt) in (1..).zip(receipts(context, proposal).await?) {
        if receipt.is_erased() {
            return Err(refusal(format!("Some of the evidence of proposal {id} was erased. {anyway}")));
        }
        if has_changed(context, proposal, &receipt, present).await? {
            return Err(refusal(format!(
                "The evidence of proposal {id} has changed since it was read: evidence_rows({id}, {position}) is not what that read gives now. {anyway}"
            )));
        }
    }
    Ok(())
}

/// Gives the proposal, if the caller may make this decision on it now.
pub(crate) async fn check_decision(
    context: &Arc<Context>,
    caller: &Caller,
    job: &Arc<Job>,
    id: i64,
    decision: &Decision<'_>,
) -> Result<Proposal> {
    caller.check_can_write().and(check_length("note", decision.note.as_ref()))?;
    let (store, principal, present) = (context.store(), &caller.principal, caller.point(context.store()));
    let proposal = granted(context, principal, Privilege::Approve, id, present.commit).await?;
    // Compared by name, so that a proposer who is dropped and created again still cannot decide its own proposal.
    if proposal.proposer == principal.name() {
        return Err(Error::denied(format!(
            "{} made proposal {id}, so another person must decide it.",
            principal.name()
        )));
    }
    proposal.check_open(store.now())?;
    if decision.decision == "approved" && !decision.accept_changed {
        job.guard(check_evidence(context, &proposal, present)).await?;
    }
    Ok(proposal)
}

/// Commits a decision that `check_decision` has allowed, unless the proposal was closed meanwhile.
pub(crate) async fn record_decision(
    trail: &Trail,
    job: &Job,
    proposal: &Proposal,
    decision: Decision<'_>,
) -> Result<CommitId> {
    let (context, _desk) = (&trail.context, trail.desk.lock().await);
    let (at, mut entry) = (context.store().head().commit, Entry::new(context));
    let current = granted(context, &job.principal, Privilege::Approve, proposal.proposal_id, at).await?;
    current.check_open(context.store().now())?;
    entry.add(TableId::DECISIONS, &[proposal.event(decision)]).await?;
    entry.commit(Some(&job.principal), job.kind.name(), Some(at)).await
}

/// The proposals that one commit carries out.
#[derive(Default)]
pub(crate) struct CarryOut(Vec<i64>);

async fn ready_to_carry_out(context: &Arc<Context>, principal: &Principal, id: i64, at: CommitId) -> Result<Proposal> {
    match granted(context, principal, Privilege::CarryOut, id, at).await? {
        Proposal { carried_out_commit: Some(commit), .. } => {
            Err(refusal(format!("Proposal {id} was carried out already, in commit {commit}. Nothing was committed.")))
        }
        proposal if proposal.status == "approved" => Ok(proposal),
        proposal => {
            Err(refusal(format!("Proposal {id} is {}, and only an approved one can be carried out.", proposal.status)))
        }
    }
}

impl CarryOut {
    /// Adds a proposal that is ready to be carried out, and gives its row for `system.carry_outs`.
    pub(crate) async fn add(
        &mut self,
        context: &Arc<Context>,
        principal: &Principal,
        id: i64,
        first_seq: i64,
    ) -> Result<Rows> {
        if self.0.contains(&id) {
            return Err(Error::invalid(format!("This script carries out proposal {id} twice.")));
        }
        let proposal = ready_to_carry_out(context, principal, id, context.store().head().commit).await?;
        self.0.push(id);
        rows(context, TableId::CARRY_OUTS, first_seq, &[proposal.event(By { carried_out_by: principal.name() })]).await
    }

    /// Checks the proposals again, just before the commit. The caller must hold the returned lock until it has committed, so
    /// that each `holds_while` sees what was written for the proposals carried out before.
    pub(crate) async fn confirm<'a>(
        &self,
        trail: &'a Trail,
        principal: &Principal,
        is_serializable: bool,
    ) -> Result<Option<(MutexGuard<'a, ()>, ReadSet)>> {
        let context = &trail.context;
        if self.0.is_empty() {
            return Ok(None);
        }
        let lock = trail.carrying.lock().await;
        let present = Point::present(context.store(), principal);
        let mut read = ReadSet { at: present.commit, tables: [TableId::CARRY_OUTS].into(), ..ReadSet::default() };
        for id in &self.0 {
            let proposal = ready_to_carry_out(context, principal, *id, present.commit).await?;
            let (is_true, tables) = holds(context, &proposal, present).await?;
            if !is_true {
                return Err(refusal(format!(
                    "Proposal {id} cannot be carried out: its holds_while is not true now. Nothing was committed."
                )));
            }
            read.tables.extend(tables.into_iter().filter(|_| is_serializable));
        }
        Ok(Some((lock, read)))
    }
}
