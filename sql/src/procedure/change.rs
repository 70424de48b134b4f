//! A proposed change of definitions: tried out with the proposer's rights, and run by an admin's approval.

use std::sync::Arc;

use asofdb_catalog::commit::{Change, ReadSet};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::Privilege;

use super::{Arguments, Procedure, Procedures};
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::decision_trail::decide::{By, Decision, granted, refusal};
use crate::decision_trail::propose::{CHANGE, Draft, check_length, propose};
use crate::decision_trail::rerun::is_before_upgrade;
use crate::decision_trail::tables::{self, Proposal, proposals_at};
use crate::parse::kind::StatementKind;
use crate::parse::{Body, Statement, Step};
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::write::Transaction;
use crate::write::preview::not_proposable;

const SUBJECT_CHARS_MAX: usize = 200;

/// A statement that has been run as far as its commit.
struct Staged<'a> {
    transaction: Transaction<'a>,
    /// Upkeep makes no commit, and has not been run yet.
    upkeep: Option<Arguments>,
    subject: String,
}

async fn stage<'a>(
    context: &'a Arc<Context>,
    caller: &Caller,
    job: &'a Arc<Job>,
    statement: &Statement,
    is_trial: bool,
) -> Result<Staged<'a>> {
    let parameters = Some(Parameters::bind(statement.parameter_count, None)?);
    let transaction = Transaction::begin(context, caller, parameters.clone(), job)?;
    let (mut transaction, mut upkeep, mut subjects) =
        (if is_trial { transaction.into_trial() } else { transaction }, None, Vec::new());
    match &statement.body {
        Body::Write { steps, .. } => {
            for step in steps {
                let Step::Write(write) = step else { return Err(not_proposable(step.kind())) };
                subjects.push(transaction.run_proposed(write).await?);
            }
        }
        Body::Call(call) => {
            let arguments =
                Procedure::arguments(call, &context.scope(caller, parameters)?, &mut ParameterTypes::default())?;
            subjects.push(arguments.subject());
            upkeep = (!arguments.stage_contract(context, caller, &mut transaction)?).then_some(arguments);
        }
        Body::IssueToken(_) => return Err(not_proposable("issue a token")),
        _ => return Err(not_proposable("read")),
    }
    Ok(Staged { transaction, upkeep, subject: subjects.join(", ").chars().take(SUBJECT_CHARS_MAX).collect() })
}

/// Gives the proposal's id, its diff, and what its dry run found.
pub(crate) async fn propose_change(
    trail: &Trail,
    caller: &Caller,
    job: &Arc<Job>,
    sql: String,
    reason: String,
) -> Result<(i64, String, String)> {
    let context = &trail.context;
    check_length("statement", Some(&sql))?;
    if caller.principal.horizon.is_some() {
        return Err(Error::denied("A dry run would tell a replay of later commits."));
    }
    let try_out = async {
        let statement = context.parse(caller, &sql).await?;
        let Staged { transaction, upkeep, subject } = stage(context, caller, job, &statement, true).await?;
        let (diff, findings) = match upkeep {
            Some(arguments) => (String::new(), vec![arguments.foresee(context, caller)?]),
            None => (transaction.diff()?, transaction.findings().await?),
        };
        if diff.is_empty() && findings.is_empty() {
            return Err(Error::invalid("It would change nothing."));
        }
        Ok((subject, diff, findings.join("\n")))
    };
    let (subject, diff, dry_run) =
        job.guard(try_out).await.map_err(|error| error.context("The change cannot be proposed"))?;
    let draft = Draft {
        kind: CHANGE.to_owned(),
        subject,
        payload: Some(sql),
        reason: Some(reason),
        evidence: Some(Vec::new()),
        diff: Some(diff.clone()),
        dry_run: Some(dry_run.clone()),
        ..Draft::default()
    };
    Ok((propose(trail, caller, draft).await?, diff, dry_run))
}

/// The change, the decision and the record of carrying it out are one commit.
pub(crate) async fn approve_change(
    procedures: &Procedures,
    caller: &Caller,
    job: &Arc<Job>,
    proposal: &Proposal,
    decision: Decision<'_>,
) -> Result<CommitId> {
    let context = &procedures.trail.context;
    let (store, principal, id) = (context.store(), &caller.principal, proposal.proposal_id);
    if !principal.is_admin() {
        return Err(Error::denied(format!("Proposal {id} changes a definition, so only an admin can approve it.")));
    }
    let stale = |why: &dyn std::fmt::Display| {
        refusal(format!("Proposal {id} can no longer run as it was shown: {why} Reject it, or have it proposed again."))
    };
    let statement =
        Statement::parse(proposal.payload.as_deref().ok_or_else(|| stale(&"it was erased."))?, &Allowance::widest())?;
    let has_query = |step: &Step| matches!(step.kind(), StatementKind::CreateState | StatementKind::CreateView);
    if is_before_upgrade(context, proposal.proposed_commit)
        && matches!(&statement.body, Body::Write { steps, .. } if steps.iter().any(has_query))
    {
        return Err(stale(&"an upgrade has corrected the meaning of SQL since."));
    }
    let as_proposed = Caller::with(principal.clone(), &proposal.default_schema, &proposal.time_zone);
    let staged = job.guard(stage(context, &as_proposed, job, &statement, false)).await;
    let Staged { mut transaction, upkeep, .. } =
        staged.map_err(|error| if error.is_about_the_request() { stale(&error) } else { error })?;

    let (head, used) = (store.head(), transaction.definitions_used());
    let changed = used.iter().find(|table| head.definitions.last_change(**table) > Some(proposal.proposed_commit));
    if let Some((_, table)) = changed.and_then(|table| head.definitions.version(*table, CommitId::LATEST)) {
        return Err(stale(&format!("the definition of {} has changed since.", table.name)));
    }
    if Some(transaction.diff()?) != proposal.diff {
        return Err(stale(&"the definitions have changed since."));
    }
    if let Some(arguments) = upkeep {
        if Some(arguments.foresee(context, &as_proposed)?) != proposal.dry_run {
            return Err(stale(&"it would work on another table."));
        }
        arguments.call(procedures, &as_proposed, job).await?;
    }

    let decided =
        tables::rows(context, TableId::DECISIONS, transaction.next_seq(), &[proposal.event(decision)]).await?;
    transaction.push(Change::Append(decided));
    let by = [proposal.event(By { carried_out_by: principal.name() })];
    transaction.push(Change::Append(tables::rows(context, TableId::CARRY_OUTS, transaction.next_seq(), &by).await?));
    let (_desk, at) = (procedures.trail.desk.lock().await, store.head().commit);
    granted(context, principal, Privilege::Approve, id, at).await?.check_open(store.now())?;
    let unchanged = [proposals_at(at), ReadSet { at: head.commit, definitions: used, ..ReadSet::default() }];
    Ok(transaction.commit_if_unchanged(false, unchanged.into()).await?.commit.unwrap_or(at))
}
