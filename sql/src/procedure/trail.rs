//! The procedures for proposals and replays.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use futures::FutureExt;

use super::script::Script;
use super::{Invocation, Procedure, change, one_row};
use crate::decision_trail::bundle::export::export;
use crate::decision_trail::decide::{Hearing, Words};
use crate::decision_trail::propose::{self, Draft, NAME_THE_READS};
use crate::decision_trail::{closing, replay};
use crate::parse::kind::StatementKind;
use crate::system::Kind::{Bytes, Flag, Number, Numbers, Text, Time};
use crate::system::{Kind, texts};
use crate::write::Transaction;

/// Small enough for any client's messages.
const PART_BYTES: usize = 1 << 20;
const ID: (&str, Kind) = ("proposal_id", Number);
const CLOSED: &[(&str, Kind)] = &[ID, ("status", Text), ("commit", Number)];

pub(super) static PROCEDURES: [Procedure; 10] = [
    Procedure {
        kind: StatementKind::ExportDecision,
        parameters: &[ID],
        required: 1,
        returns: &[("part", Bytes)],
        run: |call| export_decision(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Propose,
        parameters: &[
            ("kind", Text),
            ("subject", Text),
            ("payload", Text),
            ("reason", Text),
            ("rule", Text),
            ("risk", Text),
            ("evidence", Numbers),
            ("holds_while", Text),
            ("expires_at", Time),
            ("supersedes", Number),
        ],
        required: 2,
        returns: &[ID],
        run: |call| propose(call).boxed(),
    },
    Procedure {
        kind: StatementKind::ProposeChange,
        parameters: &[("statement", Text), ("reason", Text)],
        required: 2,
        returns: &[ID, ("diff", Text), ("dry_run", Text)],
        run: |call| propose_change(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Withdraw,
        parameters: &[ID],
        required: 1,
        returns: CLOSED,
        run: |call| withdraw(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Approve,
        parameters: &[
            ID,
            ("note", Text),
            ("accept_changed", Flag),
            ("seen_commit", Number),
            ("seen_at", Time),
            ("password", Text),
        ],
        required: 1,
        returns: CLOSED,
        run: |call| decide(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Reject,
        parameters: &[ID, ("note", Text)],
        required: 1,
        returns: CLOSED,
        run: |call| decide(call).boxed(),
    },
    Procedure {
        kind: StatementKind::RevokeApproval,
        parameters: &[ID, ("note", Text)],
        required: 1,
        returns: CLOSED,
        run: |call| decide(call).boxed(),
    },
    Procedure {
        kind: StatementKind::CarryOut,
        parameters: &[ID],
        required: 1,
        returns: &[ID, ("commit", Number)],
        run: |call| carry_out(call).boxed(),
    },
    Procedure {
        kind: StatementKind::BeginReplay,
        parameters: &[("agent", Text), ("at_commit", Number)],
        required: 2,
        returns: &[("token", Text)],
        run: |call| begin_replay(call).boxed(),
    },
    Procedure {
        kind: StatementKind::EndReplay,
        parameters: &[("token", Text)],
        required: 1,
        returns: &[("kind", Text), ("subject", Text), ("reason", Text), ("risk", Text)],
        run: |call| async move { end_replay(call) }.boxed(),
    },
];

async fn propose(Invocation { procedures, caller, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let draft = Draft {
        kind: arguments.text("kind").unwrap_or_default(),
        subject: arguments.text("subject").unwrap_or_default(),
        payload: arguments.text("payload"),
        reason: arguments.text("reason"),
        rule: arguments.text("rule"),
        risk: arguments.text("risk"),
        // `last_read_id()` is NULL for a client with no connection of its own.
        evidence: arguments
            .numbers("evidence")
            .or_else(|error| caller.check_has_connection(NAME_THE_READS).and(Err(error)))?,
        holds_while: arguments.text("holds_while"),
        expires_at: arguments.time("expires_at", caller.zone())?,
        supersedes: arguments.number("supersedes")?,
        ..Draft::default()
    };
    one_row([propose::propose(&procedures.trail, caller, draft).await?.into()])
}

async fn propose_change(
    Invocation { procedures, caller, job, arguments, .. }: Invocation<'_>,
) -> Result<Vec<ArrayRef>> {
    let [statement, reason] = ["statement", "reason"].map(|name| arguments.text(name).unwrap_or_default());
    let (id, diff, dry_run) = change::propose_change(&procedures.trail, caller, job, statement, reason).await?;
    one_row([id.into(), diff.into(), dry_run.into()])
}

async fn withdraw(Invocation { procedures, caller, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let id = arguments.proposal_id()?;
    one_row([id.into(), "withdrawn".into(), closing::withdraw(&procedures.trail, caller, id).await?.0.into()])
}

async fn decide(Invocation { procedures, context, caller, job, arguments }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (id, seen_commit) = (arguments.proposal_id()?, arguments.number("seen_commit")?.map(CommitId));
    let (note, seen_at) = (arguments.text("note"), arguments.time("seen_at", caller.zone())?);
    if seen_at.is_some() && seen_commit.is_none() {
        return Err(arguments.procedure.wrong("takes seen_at only with seen_commit".to_owned()));
    }
    let words = Words { note, accept_changed: arguments.flag("accept_changed")?, seen_commit, seen_at };
    let transaction = Transaction::begin(context, caller, None, job)?;
    let hearing = Hearing::open(&procedures.trail, job, transaction.scope().point, id, words).await?;
    let (status, commit) = match arguments.procedure.kind {
        StatementKind::Reject => hearing.reject(transaction).await?,
        StatementKind::RevokeApproval => hearing.revoke(transaction).await?,
        _ if hearing.proposal.kind == CHANGE => {
            Box::pin(change::approve_change(procedures, job, hearing, arguments.text("password"))).await?
        }
        _ => Box::pin(hearing.approve(transaction)).await?,
    };
    one_row([id.into(), status.into(), commit.0.into()])
}

async fn carry_out(Invocation { procedures, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (id, mut script) = (arguments.proposal_id()?, Script::begin(procedures, caller, None, job)?);
    job.guard(script.carry_out(id)).await?;
    one_row([id.into(), script.commit(false).await?.commit.map(|commit| commit.0).into()])
}

async fn export_decision(Invocation { context, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let id = arguments.proposal_id()?;
    let bundle = job.guard(export(context, &job.principal, id)).await?;
    context.access_log.note_use("export", &job.principal, job.kind, &format!("CALL system.export_decision({id})"));
    Ok(vec![Arc::new(BinaryArray::from_iter_values(bundle.chunks(PART_BYTES)))])
}

async fn begin_replay(Invocation { procedures, caller, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (agent, at) = (arguments.text("agent").unwrap_or_default(), arguments.number("at_commit")?.unwrap_or_default());
    one_row([replay::begin_replay(&procedures.trail, &caller.principal, &agent, CommitId(at)).await?.into()])
}

fn end_replay(Invocation { procedures, arguments, .. }: Invocation) -> Result<Vec<ArrayRef>> {
    let drafts = replay::end_replay(&procedures.trail, &arguments.text("token").unwrap_or_default())?;
    Ok(vec![
        texts(&drafts, |draft| Some(&draft.kind)),
        texts(&drafts, |draft| Some(&draft.subject)),
        texts(&drafts, |draft| draft.reason.as_ref()),
        texts(&drafts, |draft| draft.risk.as_ref()),
    ])
}
