//! Approving, rejecting, and taking an approval back.

use std::sync::Arc;

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege};
use serde::Serialize;

use super::Trail;
use super::at_decision::keep_changed;
use super::carry_out::record_carried_out;
use super::closing::look_again;
use super::facts::Facts;
use super::kind::Declared;
use super::opening::{check_may_decide, is_decider};
use super::propose::check_length;
use super::tables::{Proposal, record, unchanged};
use crate::context::Context;
use crate::session::jobs::Job;
use crate::session::point::{Origin, Point};
use crate::write::Transaction;

pub(crate) const ANYWAY: &str = "To approve it all the same, give accept_changed => true.";

/// What a person says in deciding.
#[derive(Default, Serialize)]
pub(crate) struct Words {
    pub note: Option<String>,
    pub accept_changed: bool,
    /// The commit at which the person looked at the evidence.
    pub seen_commit: Option<CommitId>,
    /// The time of that look, for evidence that changes with the clock.
    #[serde(skip)]
    pub seen_at: Option<Timestamp>,
}

/// A row of `system.decisions`.
#[derive(Serialize)]
pub(crate) struct Decision<'a> {
    /// `approved`, `rejected`, `revoked` or `reopened`.
    pub decision: &'a str,
    pub decided_by: Option<&'a str>,
    #[serde(flatten)]
    pub words: &'a Words,
    pub judged_commit: CommitId,
    /// The proposal's status from now on.
    pub status: &'a str,
    pub approvers: &'a [String],
    /// Who the identity provider said that the decider was.
    pub decided_identity: Option<&'a str>,
    /// Of the commit that made the proposal, so that the decision's own hash vouches for that too.
    pub proposed_hash: Option<String>,
    pub unchanged_read_ids: Option<Vec<i64>>,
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

/// A proposal before one who may decide it.
pub(crate) struct Hearing<'a> {
    trail: &'a Trail,
    job: &'a Arc<Job>,
    pub proposal: Proposal,
    pub words: Words,
    /// The point that it is judged at.
    pub now: Point,
}

/// The proposal's status after a decision, and the commit.
pub(crate) type Decided = (&'static str, CommitId);

impl<'a> Hearing<'a> {
    pub(crate) async fn open(trail: &'a Trail, job: &'a Arc<Job>, now: Point, id: i64, words: Words) -> Result<Self> {
        check_length("note", words.note.as_ref())?;
        let proposal = Proposal::seen_by(&trail.context, &job.principal, id, now.commit).await?;
        check_may_decide(&trail.context, &job.principal, &proposal).await?;
        if let Some(seen) = words.seen_commit.filter(|seen| !(proposal.proposed_commit..=now.commit).contains(seen)) {
            return Err(Error::invalid(format!(
                "seen_commit is {seen}. Proposal {id} was made in commit {}, and the latest is {}.",
                proposal.proposed_commit, now.commit
            )));
        }
        Ok(Self { trail, job, proposal, words, now })
    }

    /// Commits the transaction with the decision, unless the proposal has moved on meanwhile.
    pub(crate) async fn close(
        self,
        mut transaction: Transaction<'_>,
        [decision, status]: [&'static str; 2],
        approvers: &[String],
    ) -> Result<Decided> {
        let (context, judged_commit, decided_by) =
            (&self.trail.context, self.now.commit, Some(self.job.principal.name()));
        let (made, mut unchanged_read_ids) = (self.proposal.proposed_commit, None);
        let proposed_hash =
            context.store().commits().entries(made, made).await?.pop().map(|entry| entry.hash.to_string());
        if decision != "revoked" {
            let keep = Box::pin(keep_changed(context, &mut transaction, &self.proposal, self.now));
            unchanged_read_ids = Some(self.job.guard(keep).await?);
        }
        let row = self.proposal.event(Decision {
            decided_identity: self.job.principal.sign_on.as_ref().map(|own| own.verified.as_str()),
            proposed_hash,
            unchanged_read_ids,
            decision,
            decided_by,
            words: &self.words,
            judged_commit,
            status,
            approvers,
        });
        record(context, &mut transaction, TableId::DECISIONS, &[row]).await?;
        transaction.require(unchanged(context, [self.proposal.proposal_id], judged_commit)?);
        Ok((status, transaction.commit(true).await?.commit.unwrap_or(judged_commit)))
    }

    /// What keeps the approver from approving, as a sentence. `false_now` are the conditions that are not true.
    async fn objection(&self, facts: &mut Facts<'_>, false_now: &[&str]) -> Result<Option<String>> {
        let id = self.proposal.proposal_id;
        let is_false = |condition: &&str| {
            format!("Proposal {id} relies on something that has changed: {condition} is not true now.")
        };
        let seen = match self.words {
            Words { accept_changed: true, seen_commit: Some(commit), seen_at, .. } => {
                // It was seen before the next commit, at the latest.
                let end = match commit < self.now.commit {
                    true => self.trail.context.store().commits().time_of(commit.next()).await?,
                    false => self.now.time,
                };
                Point { commit, time: seen_at.unwrap_or(end).min(self.now.time), origin: Origin::Version }
            }
            Words { accept_changed: true, .. } => return Ok(None),
            _ if false_now.is_empty() => {
                return Ok(facts.doubt_of_evidence().await?.or(facts.lag().1).map(|doubt| format!("{doubt} {ANYWAY}")));
            }
            _ => return Ok(false_now.first().map(|condition| format!("{} {ANYWAY}", is_false(condition)))),
        };
        let false_then = if false_now.is_empty() { Vec::new() } else { facts.false_conditions(seen).await? };
        let again = format!("That came after commit {}, which you saw. Look at it again.", seen.commit);
        if let Some(condition) = false_now.iter().find(|condition| !false_then.contains(condition)) {
            return Ok(Some(format!("{} {again}", is_false(condition))));
        }
        let changed = facts.read_changed_since(seen).await?;
        Ok(changed
            .map(|position| format!("The evidence of proposal {id} has changed again, in read {position}. {again}")))
    }

    /// Checks the facts, and runs the kind's insert if this is the last approval. Gives all whose approvals then stand.
    async fn judge(&self, transaction: &mut Transaction<'_>) -> Result<Vec<String>> {
        let (context, proposal, approver) = (&self.trail.context, &self.proposal, &self.job.principal);
        let (id, mut facts) = (proposal.proposal_id, Facts::of(context, proposal, self.now).await?);
        let (mut approvers, definitions) = (Vec::new(), context.store().head().definitions);
        // An approval lapses with the right to give it.
        for other in proposal.approvers.iter().filter_map(|name| definitions.access().find(name)) {
            approvers.extend(is_decider(context, other, proposal).await?.then(|| other.name().to_owned()));
        }
        // Those who approved on other facts must look again.
        if !approvers.is_empty() && facts.read_changed_since_approval().await?.is_some() {
            approvers.clear();
        }
        if approvers.iter().any(|name| name == approver.name()) {
            return Err(refusal(format!(
                "{} has approved proposal {id} already. It needs another person.",
                approver.name()
            )));
        }
        approvers.push(approver.name().to_owned());
        let carries_out = self.is_enough(&approvers) && facts.kind.as_ref().is_some_and(Declared::carries_out);
        let false_now = facts.false_conditions(self.now).await?;
        if let Some(condition) = false_now.first().filter(|_| carries_out) {
            return Err(refusal(format!(
                "Proposal {id} relies on something that has changed: {condition} is not true now. Approving would carry it out, so nothing overrides that."
            )));
        }
        self.objection(&mut facts, &false_now).await?.map_or(Ok(()), |objection| Err(refusal(objection)))?;
        if let Some(kind) = facts.kind.as_ref().filter(|_| carries_out) {
            kind.carry_out(transaction, approver).await?;
            record_carried_out(context, transaction, proposal, approver).await?;
            transaction.require(facts.read_set());
        }
        Ok(approvers)
    }

    /// One who can make an agent propose anything would otherwise approve her own proposal.
    fn is_enough(&self, approvers: &[String]) -> bool {
        let (proposal, definitions) = (&self.proposal, self.trail.context.store().head().definitions);
        let owner_now = definitions.access().current(&proposal.proposer()).and_then(|agent| agent.owner.as_ref());
        let insiders = [proposal.agent_owner.as_ref(), proposal.token_issuer.as_ref(), owner_now];
        let is_declared = definitions.proposal_kind(&proposal.kind, proposal.proposed_commit).is_some();
        let is_alone = matches!(approvers, [only] if is_declared && insiders.contains(&Some(only)));
        approvers.len() >= proposal.approvals_needed.unwrap_or(1) && !is_alone
    }

    pub(crate) async fn approve(self, mut transaction: Transaction<'_>) -> Result<Decided> {
        self.proposal.check_open(&self.trail.context)?;
        let approvers = self.job.guard(self.judge(&mut transaction)).await?;
        let status = if self.is_enough(&approvers) { "approved" } else { "open" };
        self.close(transaction, ["approved", status], &approvers).await
    }

    pub(crate) async fn reject(self, transaction: Transaction<'_>) -> Result<Decided> {
        self.proposal.check_open(&self.trail.context)?;
        self.close(transaction, ["rejected"; 2], &[]).await
    }

    /// One who has approved takes back their own approval. Anyone else who may decide takes back all.
    pub(crate) async fn revoke(self, transaction: Transaction<'_>) -> Result<Decided> {
        let (trail, proposal, name) = (self.trail, &self.proposal, self.job.principal.name());
        let id = proposal.proposal_id;
        if let Some(commit) = proposal.carried_out_commit {
            return Err(refusal(format!("Proposal {id} was carried out in commit {commit}, so its approval stands.")));
        }
        if proposal.status != "approved" && proposal.approvers.is_empty() {
            return Err(refusal(format!("Proposal {id} is {}, and has no approval to take back.", proposal.status)));
        }
        let mut others = proposal.approvers.clone();
        others.retain(|other| other != name && proposal.approvers.iter().any(|own| own == name));
        let decided = self.close(transaction, ["revoked", "open"], &others).await?;
        look_again(trail).await;
        Ok(decided)
    }
}
