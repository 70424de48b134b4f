//! Carrying out an approved proposal, and finding the rows that this wrote.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow::json::writer::LineDelimited;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::json_rows::row_writer;
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::text_types::readable_rows;
use serde::Serialize;

use super::Trail;
use super::closing::look_again;
use super::decide::{Decision, Words, granted, refusal};
use super::facts::Facts;
use super::tables::{Entry, Proposal, each_batch, record, unchanged};
use crate::context::Context;
use crate::session::jobs::Job;
use crate::write::Transaction;

pub(crate) async fn record_carried_out(
    context: &Context,
    transaction: &mut Transaction<'_>,
    proposal: &Proposal,
    principal: &Principal,
) -> Result<()> {
    #[derive(Serialize)]
    struct By<'a> {
        carried_out_by: &'a str,
    }
    record(context, transaction, TableId::CARRY_OUTS, &[proposal.event(By { carried_out_by: principal.name() })]).await
}

fn check_is_ready(context: &Context, proposal: &Proposal) -> Result<()> {
    let id = proposal.proposal_id;
    let why = match (proposal.carried_out_commit, proposal.expires_at) {
        (Some(commit), _) => format!("was carried out already, in commit {commit}. Nothing was committed."),
        _ if proposal.is_erased(context) => "was erased, and so is never carried out.".to_owned(),
        _ if proposal.status != "approved" => {
            format!("is {}, and only an approved one can be carried out.", proposal.status)
        }
        (_, Some(end)) if end <= context.store().now() => {
            format!("expired at {end}, before it was carried out. Nothing was committed.")
        }
        _ => return Ok(()),
    };
    Err(refusal(format!("Proposal {id} {why}")))
}

/// Makes the transaction carry out a proposal. If the facts have changed since the approval, it fails, and the proposal is
/// open again.
pub(crate) async fn carry_out(trail: &Trail, job: &Job, transaction: &mut Transaction<'_>, id: i64) -> Result<()> {
    let (context, now) = (&trail.context, transaction.scope().point);
    let proposal = granted(context, &job.principal, Privilege::CarryOut, id, now.commit).await?;
    check_is_ready(context, &proposal)?;
    let mut facts = Facts::of(context, &proposal, now).await?;
    let change = match facts.false_conditions(now).await?.first() {
        Some(condition) => Some(format!("{condition} is not true now")),
        None => facts
            .read_changed_since_approval()
            .await?
            .map(|position| format!("read {position} of its evidence has changed since the approval")),
    };
    let is_unmoved = unchanged(context, [id], now.commit)?;
    let Some(change) = change else {
        if let Some(late) = facts.lag().1.filter(|_| !proposal.accept_changed) {
            return Err(refusal(format!(
                "Proposal {id} cannot be carried out yet. {late} Try again once it has caught up."
            )));
        }
        transaction.require(is_unmoved);
        transaction.require(facts.read_set());
        return record_carried_out(context, transaction, &proposal, &job.principal).await;
    };
    // The commit that reopens it would wait for that.
    job.take_exclusion();
    let (words, mut entry) =
        (Words { note: Some(format!("It was not carried out: {change}.")), ..Words::default() }, Entry::new(context));
    let decision = Decision {
        decision: "reopened",
        decided_by: None,
        words: &words,
        judged_commit: now.commit,
        status: "open",
        approvers: &[],
        decided_identity: None,
        proposed_hash: None,
        unchanged_read_ids: None,
    };
    entry.add(TableId::DECISIONS, &[proposal.event(decision)]).await?;
    entry.commit(None, "reopen", vec![is_unmoved]).await?;
    look_again(trail).await;
    Err(refusal(format!(
        "Proposal {id} cannot be carried out: {change}. It is open again, and nothing else was committed."
    )))
}

/// A row of `carried_out_rows`.
#[derive(Serialize)]
pub(super) struct WrittenRow {
    /// This and `data` are `None` for a register that the reader cannot read whole.
    table_name: Option<String>,
    commit: CommitId,
    seq: i64,
    data: Option<String>,
    #[serde(skip)]
    pub shown_table: Option<TableId>,
}

/// The rows that the commit which carried out a proposal added to users' registers.
pub(super) async fn written_rows(
    context: &Arc<Context>,
    proposal: &Proposal,
    reader: &Principal,
) -> Result<Vec<WrittenRow>> {
    let Some(commit) = proposal.carried_out_commit else { return Ok(Vec::new()) };
    let (definitions, mut rows, mut bytes) = (context.store().head().definitions, Vec::new(), 0);
    let entries = context.store().commits().entries(commit, commit).await?;
    let tables =
        entries.iter().flat_map(|entry| &entry.tables).filter_map(|(id, _)| Some(definitions.version(*id, commit)?.1));
    for table in tables.filter(|table| table.is_register() && !table.id.is_trail()).collect::<Vec<_>>() {
        let (is_shown, hidden) =
            (definitions.allows(reader, Privilege::Select, table), definitions.gone_before_grant(reader, table));
        let shown =
            table.user_columns().iter().enumerate().filter(|(_, column)| !hidden.contains(&column.name.as_str()));
        let shown: Vec<usize> = shown.map(|(place, _)| place).collect();
        let sql = format!("SELECT * FROM {} WHERE _commit = {commit}", table.name.qualified());
        let add = |batch: RecordBatch| {
            let mut writer = row_writer().build::<_, LineDelimited>(Vec::new());
            writer.write(&readable_rows(&batch.project(&shown)?)?)?;
            let lines = String::from_utf8_lossy(&writer.into_inner()).into_owned();
            bytes += lines.len();
            context.hold(reader, bytes)?;
            let seqs = batch.column(batch.num_columns() - 2).as_primitive::<Int64Type>().values();
            rows.extend(seqs.iter().zip(lines.lines()).map(|(seq, line)| WrittenRow {
                table_name: is_shown.then(|| table.name.to_string()),
                commit,
                seq: *seq,
                data: is_shown.then(|| line.to_owned()),
                shown_table: is_shown.then_some(table.id),
            }));
            Ok(())
        };
        each_batch(context, &sql, commit, add).await?;
    }
    rows.sort_by_key(|row| row.seq);
    Ok(rows)
}
