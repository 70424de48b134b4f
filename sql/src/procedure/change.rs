//! A proposed change of definitions: tried out with the proposer's rights, and run by an admin's approval.

use std::sync::Arc;

use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::Principal;

use super::{Arguments, Procedure, Procedures};
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::decision_trail::carry_out::record_carried_out;
use crate::decision_trail::decide::{ANYWAY, Decided, Hearing, Words, refusal};
use crate::decision_trail::propose::{Draft, check_length, propose};
use crate::decision_trail::rerun::is_before_upgrade;
use crate::decision_trail::tables::Proposal;
use crate::parse::kind::StatementKind;
use crate::parse::{Body, Statement, Step};
use crate::session::Caller;
use crate::session::jobs::{Job, Unlisted};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::write::Transaction;
use crate::write::preview::{effects, not_proposable};

const SUBJECT_CHARS_MAX: usize = 200;

/// A statement that has been run as far as its commit.
struct Staged<'a> {
    transaction: Transaction<'a>,
    /// Upkeep makes no commit, and has not been run yet.
    upkeep: Option<Arguments>,
    subject: String,
}

impl Staged<'_> {
    async fn findings(&self, context: &Context, caller: &Caller) -> Result<String> {
        match &self.upkeep {
            Some(arguments) => arguments.foresee(context, caller),
            None => Ok(self.transaction.findings().await?.join("\n")),
        }
    }
}

/// With `trial_at` it is only tried out, with the rows of that commit. `password` is for a source.
async fn stage<'a>(
    context: &'a Arc<Context>,
    caller: &Caller,
    job: &'a Arc<Job>,
    statement: &Statement,
    (trial_at, password): (Option<CommitId>, Option<String>),
) -> Result<Staged<'a>> {
    let parameters = Some(Parameters::bind(statement.parameter_count, None)?);
    let transaction = Transaction::begin(context, caller, parameters.clone(), job)?;
    let (mut transaction, mut upkeep, mut subjects) = (
        match trial_at {
            Some(commit) => transaction.into_trial_at(commit),
            None => transaction,
        },
        None,
        Vec::new(),
    );
    match &statement.body {
        Body::Write { steps, .. } => {
            for (number, step) in (1..).zip(steps) {
                let Step::Write(write) = step else { return Err(not_proposable(step.kind())) };
                subjects.push(transaction.run_proposed(write, number == steps.len()).await?);
            }
        }
        Body::Call(call) => {
            let arguments =
                Procedure::arguments(call, &context.scope(caller, parameters)?, &mut ParameterTypes::default())?;
            subjects.push(arguments.subject());
            let is_staged = arguments.stage_contract(context, caller, &mut transaction)?
                || arguments.stage_revert(&mut transaction).await?.is_some();
            upkeep = (!is_staged).then_some(arguments);
        }
        Body::Source(source) if source.kind() == StatementKind::CreateSource => {
            subjects.push(format!("{source:?}"));
            Box::pin(transaction.run_source(source, password)).await?;
        }
        Body::Source(source) => return Err(not_proposable(source.kind())),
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
        let staged = stage(context, caller, job, &statement, (Some(context.store().head().commit), None)).await?;
        let (diff, findings) = (staged.transaction.diff()?, staged.findings(context, caller).await?);
        if diff.is_empty() && findings.is_empty() {
            return Err(Error::invalid("It would change nothing."));
        }
        Ok((staged.subject, diff, findings))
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

/// Stages a proposed change for the admin whose job it is, and gives what its dry run finds. It fails if the change is stale.
async fn stage_again<'a>(
    context: &'a Arc<Context>,
    job: &'a Arc<Job>,
    proposal: &Proposal,
    how: (Option<CommitId>, Option<String>),
) -> Result<(Staged<'a>, String)> {
    let id = proposal.proposal_id;
    let stale = |why: &dyn std::fmt::Display| {
        refusal(format!("Proposal {id} can no longer run as it was shown: {why} Reject it, or have it proposed again."))
    };
    let statement = Statement::parse(proposal.payload.as_deref().unwrap_or_default(), &Allowance::widest())?;
    let has_query = |step: &Step| matches!(step.kind(), StatementKind::CreateState | StatementKind::CreateView);
    if is_before_upgrade(context, proposal.proposed_commit)
        && matches!(&statement.body, Body::Write { steps, .. } if steps.iter().any(has_query))
    {
        return Err(stale(&"an upgrade has corrected the meaning of SQL since."));
    }
    let caller = as_proposed(job, proposal);
    // What keeps a source from being followed can be mended there.
    let connects = how.0.is_none() && matches!(statement.body, Body::Source(_));
    let staged = stage(context, &caller, job, &statement, how).await;
    let mut staged =
        staged.map_err(|error| if error.is_about_the_request() && !connects { stale(&error) } else { error })?;
    let (head, used) = (context.store().head(), staged.transaction.definitions_used());
    let changed = used.iter().find(|table| head.definitions.last_change(**table) > Some(proposal.proposed_commit));
    if let Some((_, table)) = changed.and_then(|table| head.definitions.version(*table, CommitId::LATEST)) {
        return Err(stale(&format!("the definition of {} has changed since.", table.name)));
    }
    if Some(staged.transaction.diff()?) != proposal.diff {
        return Err(stale(&"the definitions have changed since."));
    }
    staged.transaction.require(ReadSet { at: head.commit, definitions: used, ..ReadSet::default() });
    let found = staged.findings(context, &caller).await?;
    if staged.upkeep.is_some() && Some(&found) != proposal.dry_run.as_ref() {
        return Err(stale(&"it would work on another table."));
    }
    Ok((staged, found))
}

fn as_proposed(job: &Job, proposal: &Proposal) -> Caller {
    Caller::with(job.principal.clone(), &proposal.default_schema, &proposal.time_zone)
}

/// What the dry run of a proposed change finds with the rows of a commit.
pub(crate) async fn dry_run_again(context: &Arc<Context>, admin: &Principal, id: i64, at: CommitId) -> Result<String> {
    let Unlisted(job) = &Unlisted::new(context.store(), &Arc::new(admin.clone()));
    let proposal = Proposal::find(context, id, at).await?.ok_or_else(|| Error::internal("A proposal is gone."))?;
    Ok(job.guard(stage_again(context, job, &proposal, (Some(at), None))).await?.1)
}

/// The change, the decision and the record of carrying it out are one commit.
pub(crate) async fn approve_change(
    procedures: &Procedures,
    job: &Arc<Job>,
    hearing: Hearing<'_>,
    password: Option<String>,
) -> Result<Decided> {
    let (context, admin, proposal) = (&procedures.trail.context, &job.principal, &hearing.proposal);
    let id = proposal.proposal_id;
    proposal.check_open(context)?;
    if !admin.is_admin() {
        return Err(Error::denied(format!("Proposal {id} changes a definition, so only an admin can approve it.")));
    }
    let (Staged { mut transaction, upkeep, .. }, found) =
        job.guard(stage_again(context, job, proposal, (None, password))).await?;
    let is_as_shown = |shown: &str| effects(shown) == effects(&found);
    let objection = match hearing.words {
        _ if is_as_shown(proposal.dry_run.as_deref().unwrap_or_default()) => None,
        Words { accept_changed: false, .. } => Some(ANYWAY.to_owned()),
        Words { seen_commit: Some(seen), .. } if !is_as_shown(&dry_run_again(context, admin, id, seen).await?) => {
            Some(format!("It has changed again since commit {seen}, which you saw. Look at it again."))
        }
        _ => None,
    };
    if let Some(objection) = objection {
        return Err(refusal(format!(
            "The dry run of proposal {id} has changed since it was made. Now: {found} {objection}"
        )));
    }
    if let Some(arguments) = upkeep {
        arguments.call(procedures, &as_proposed(job, proposal), job).await?;
    }
    record_carried_out(context, &mut transaction, proposal, admin).await?;
    let decided = hearing.close(transaction, ["approved"; 2], &[admin.name().to_owned()]).await;
    context.sources.changed.notify_one();
    decided
}
