//! The table functions that show what a proposal rests on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use serde::{Deserialize, Serialize};

use super::at_decision::Judged;
use super::carry_out::written_rows;
use super::cited::reads;
use super::facts::Facts;
use super::held::Holding;
use super::kind::Declared;
use super::opening::{check_is_open, check_may_decide, check_may_see, open_now};
use super::receipt::{Receipt, from_ipc, without_views};
use super::rerun::{has_changed, plan_read};
use super::tables::{Proposal, batches, select};
use crate::context::Context;
use crate::optimize::barrier::Barrier;
use crate::parse::evidence::{EvidenceFunction, PLACE_COLUMN};
use crate::session::point::{Origin, Point};
use crate::system::Kind::{Flag, Fraction, Number, Text};
use crate::system::evidence::COLUMNS;
use crate::system::schema_of;
use crate::write::preview::effects;

/// `None` if the columns depend on the arguments.
fn columns_of(function: EvidenceFunction) -> Option<SchemaRef> {
    Some(schema_of(match function {
        EvidenceFunction::Reads => &COLUMNS[1..],
        EvidenceFunction::Check => &[
            ("proposal_id", Number),
            ("status", Text),
            ("holds", Flag),
            ("changed_since", Flag),
            ("dry_run", Text),
            ("stale_because", Text),
            ("source_lag_seconds", Fraction),
            ("blind_because", Text),
            ("cannot_decide_because", Text),
        ],
        EvidenceFunction::CarriedOut => &[("table_name", Text), ("commit", Number), ("seq", Number), ("data", Text)],
        EvidenceFunction::RowsThen | EvidenceFunction::RowsNow | EvidenceFunction::RowsAtDecision => return None,
    }))
}

/// Those that one commit keeps.
pub(super) async fn kept_receipts(context: &Arc<Context>, at: CommitId) -> Result<Vec<Receipt>> {
    #[derive(Deserialize)]
    struct Kept {
        receipt: String,
    }
    let kept: Vec<Kept> =
        select(context, &format!("SELECT receipt FROM system.kept_reads WHERE _commit = {at}"), at).await?;
    kept.iter().map(|row| Ok(serde_json::from_str(&row.receipt)?)).collect()
}

/// The receipts of the reads that a proposal cites, in the order in which it cites them.
pub(super) async fn receipts(context: &Arc<Context>, proposal: &Proposal) -> Result<Vec<Receipt>> {
    let kept = if proposal.read_ids.is_empty() {
        Vec::new()
    } else {
        kept_receipts(context, proposal.proposed_commit).await?
    };
    let kept: HashMap<i64, Receipt> = kept.into_iter().map(|receipt| (receipt.read_id, receipt)).collect();
    proposal.read_ids.iter().map(|id| kept.get(id).cloned().ok_or_else(|| lost(*id))).collect()
}

fn lost(read_id: i64) -> Error {
    Error::internal(format!("system.kept_reads lacks read {read_id}."))
}

/// The rows that were stored for a cited read. `at` is the commit of the proposal that cited it.
pub(crate) async fn kept_rows(
    context: &Arc<Context>,
    at: CommitId,
    receipt: &Receipt,
) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let id = receipt.read_id;
    let found = batches(
        context,
        &format!("SELECT arrow_ipc FROM system.kept_reads WHERE _commit = {at} AND read_id = {id}"),
        at,
    )
    .await?;
    from_ipc(
        found
            .iter()
            .find_map(|batch| batch.column(0).as_binary_opt::<i32>()?.iter().next()?)
            .ok_or_else(|| lost(id))?,
    )
}

fn table(schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(
        "evidence",
        provider_as_source(Arc::new(MemTable::try_new(schema, vec![batches])?)),
        None,
    )?
    .build()?)
}

pub(super) fn batch_of<T: Serialize>(schema: SchemaRef, rows: &[T]) -> Result<RecordBatch> {
    let mut decoder = ReaderBuilder::new(schema.clone()).with_batch_size(rows.len().max(1)).build_decoder()?;
    decoder.serialize(rows)?;
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema)))
}

fn table_of<T: Serialize>(schema: SchemaRef, rows: &[T]) -> Result<LogicalPlan> {
    table(schema.clone(), vec![batch_of(schema, rows)?])
}

/// A join may have sent two columns under one name, which a table cannot have.
pub(super) fn distinct_names<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let distinct = |name: &String| {
        let mut spellings = [name.clone()].into_iter().chain((1..).map(|number| format!("{name}_{number}")));
        spellings.find(|spelling| seen.insert(spelling.clone())).unwrap_or_default()
    };
    names.map(distinct).collect()
}

pub(super) fn with_distinct_names(schema: &Schema) -> SchemaRef {
    let names = distinct_names(schema.fields().iter().map(|field| field.name()));
    let fields = schema.fields().iter().zip(names).map(|(field, name)| field.as_ref().clone().with_name(name));
    Arc::new(Schema::new(fields.collect::<Fields>()))
}

/// In the order in which they were sent.
async fn rows_kept(context: &Arc<Context>, kept_at: CommitId, receipt: &Receipt) -> Result<LogicalPlan> {
    let (schema, batches) = kept_rows(context, kept_at, receipt).await?;
    let (mut fields, mut places) = (with_distinct_names(&schema).fields().to_vec(), 0..);
    fields.push(Field::new(PLACE_COLUMN, DataType::Int64, true).into());
    let schema = Arc::new(Schema::new(fields));
    let batches = batches.iter().map(|batch| {
        let own = Arc::new(Int64Array::from_iter_values(places.by_ref().take(batch.num_rows()).collect::<Vec<_>>()));
        relabel(&[batch.columns(), &[own]].concat(), &schema, batch.num_rows())
    });
    table(schema.clone(), batches.collect::<Result<_, _>>()?)
}

/// Format version 1 let a proposal cite a large read by its digest alone.
async fn rows_again(context: &Arc<Context>, receipt: &Receipt) -> Result<LogicalPlan> {
    let planned = plan_read(context, receipt, None).await?;
    let schema = with_distinct_names(&without_views(planned.columns().as_ref()));
    let mut rows = Holding::new(&context.store().spill_folder(), schema)?;
    if !planned.has_digest_of(context, receipt, |batch| rows.add(batch)).await? {
        let message = format!("Read {} had too many rows to keep, and running it again gives others.", receipt.read_id);
        return Err(Error::new(ErrorKind::Precondition, message));
    }
    Ok(LogicalPlanBuilder::scan("evidence", provider_as_source(rows.finish()?), None)?.build()?)
}

async fn rows_now(context: &Arc<Context>, receipt: &Receipt, now: Point) -> Result<LogicalPlan> {
    let plan = plan_read(context, receipt, Some(now)).await?.plan;
    let columns = plan.schema().columns();
    let renamed = distinct_names(columns.iter().map(|column| &column.name)).into_iter().zip(columns.clone());
    let plan =
        LogicalPlanBuilder::from(plan).project(renamed.map(|(name, column)| Expr::Column(column).alias(name)))?;
    Ok(Barrier::over(plan.build()?))
}

/// Running an agent's read at any earlier point would open a past that the reader's own rights do not.
fn check_may_pick_the_point(context: &Context, receipt: &Receipt, (reader, at): (&Principal, Point)) -> Result<()> {
    let (definitions, present) = (context.store().head().definitions, Point::present(context.store(), reader));
    let mut tables = receipt.table_ids.iter().filter_map(|id| definitions.version(*id, at.commit));
    let is_past = matches!(at.origin, Origin::Time | Origin::Version) && at.time < present.time;
    if is_past && !tables.all(|(_, table)| definitions.allows(reader, Privilege::Select, table)) {
        return Err(Error::denied("Under AS OF, evidence_rows_now needs SELECT on all that the read is derived from."));
    }
    Ok(())
}

#[derive(Default, Serialize)]
struct Check<'a> {
    proposal_id: i64,
    status: &'a str,
    holds: Option<bool>,
    changed_since: Option<bool>,
    dry_run: Option<String>,
    stale_because: Option<String>,
    source_lag_seconds: Option<f64>,
    blind_because: Option<String>,
    cannot_decide_because: Option<String>,
}

async fn check<'a>(
    context: &Arc<Context>,
    proposal: &'a Proposal,
    receipts: &[Receipt],
    (reader, at): (&Principal, Point),
) -> Result<Check<'a>> {
    let mut check = Check { proposal_id: proposal.proposal_id, status: &proposal.status, ..Check::default() };
    check.cannot_decide_because = match check_may_decide(context, reader, proposal).await {
        Err(error) if !error.is_refusal() => return Err(error),
        outcome => outcome.err().map(|error| error.to_string()),
    };
    if proposal.kind == CHANGE {
        // It runs with the rights of the admin who would approve it.
        if reader.is_admin() && proposal.check_open(context).is_ok() {
            match context.computed.dry_run(context, reader, proposal.proposal_id, at.commit).await {
                Ok(found) => {
                    check.changed_since =
                        Some(effects(&found) != effects(proposal.dry_run.as_deref().unwrap_or_default()));
                    check.dry_run = Some(found);
                }
                Err(error) if error.is_about_the_request() => {
                    (check.changed_since, check.stale_because) = (Some(true), Some(error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
        return Ok(check);
    }
    if !proposal.is_erased(context) {
        let mut facts = Facts::of(context, proposal, at).await?;
        // By choosing payloads, a proposer could otherwise probe what the kind's creator can read.
        let is_shown = match facts.kind.as_ref().is_some_and(Declared::has_condition) {
            true => {
                reader.is_auditor()
                    || proposal.grants(reader, Privilege::Approve)
                    || proposal.grants(reader, Privilege::CarryOut)
            }
            false => proposal.holds_while.is_some(),
        };
        check.holds = if is_shown { Some(facts.false_conditions(at).await?.is_empty()) } else { None };
        let (lag, late) = facts.lag();
        (check.source_lag_seconds, check.blind_because) = (lag.map(|lag| lag.as_secs_f64()), late);
    }
    // It stays NULL if every read is of the past.
    check.changed_since = receipts.is_empty().then_some(false);
    for receipt in receipts {
        if check.changed_since != Some(true) {
            check.changed_since = check.changed_since.max(has_changed(context, proposal, receipt, at).await?);
        }
    }
    Ok(check)
}

/// The rows of one cited read: then, at the decision, or now.
async fn rows(
    context: &Arc<Context>,
    function: EvidenceFunction,
    (proposal, sent): (&Proposal, &Receipt),
    (reader, at): (&Principal, Point),
) -> Result<LogicalPlan> {
    let precondition = |message| Error::new(ErrorKind::Precondition, message);
    let judged = match function {
        EvidenceFunction::RowsAtDecision => Some(Judged::of(context, proposal, at.commit).await?),
        _ => None,
    };
    let copy = judged.as_ref().and_then(|judged| Some((judged.commit, judged.copy_of(sent)?)));
    let (kept_at, receipt) = copy.unwrap_or((proposal.proposed_commit, sent));
    check_is_open(context, reader, proposal, (kept_at, receipt)).await?;
    match function {
        _ if receipt.is_erased() => Err(precondition("This read was erased. system.erasures says why.".to_owned())),
        _ if judged.as_ref().is_some_and(|judged| judged.had_changed(sent).is_none()) => Err(precondition(format!(
            "No decision of proposal {} has recorded what this read gave then.",
            proposal.proposal_id
        ))),
        EvidenceFunction::RowsNow if receipt.is_live => {
            check_may_pick_the_point(context, receipt, (reader, at))?;
            rows_now(context, &open_now(context, reader, receipt, at).await?, at).await
        }
        _ if receipt.is_kept => rows_kept(context, kept_at, receipt).await,
        _ => rows_again(context, receipt).await,
    }
}

/// `arguments` is `None` while they are parameters that have no values yet. Reads are run again only if `is_run`. Also gives
/// the tables whose rows the plan shows.
pub(crate) async fn evidence_plan(
    context: &Arc<Context>,
    function: EvidenceFunction,
    arguments: Option<Vec<i64>>,
    (reader, at): (&Principal, Point),
    is_run: bool,
) -> Result<(LogicalPlan, Vec<TableId>)> {
    let Some((id, position)) = arguments.and_then(|numbers| Some((*numbers.first()?, numbers.get(1).copied()))) else {
        let unknown = || {
            Error::invalid(format!(
                "The columns of {} depend on its arguments, so those cannot be parameters.",
                function.name()
            ))
        };
        return Ok((table(columns_of(function).ok_or_else(unknown)?, Vec::new())?, Vec::new()));
    };
    if let Some(schema) = columns_of(function).filter(|_| function == EvidenceFunction::CarriedOut) {
        let proposal = Proposal::seen_by(context, reader, id, at.commit).await?;
        let rows = if is_run { written_rows(context, &proposal, reader).await? } else { Vec::new() };
        return Ok((table_of(schema, &rows)?, rows.iter().filter_map(|row| row.shown_table).collect()));
    }
    let proposal = Proposal::find(context, id, at.commit).await?.ok_or_else(|| Proposal::missing(reader, id))?;
    let all = receipts(context, &proposal).await?;
    let wanted = match position {
        Some(position) => usize::try_from(position.saturating_sub(1))
            .ok()
            .and_then(|index| all.get(index..=index))
            .unwrap_or_default(),
        None => &all[..],
    };
    check_may_see(context, reader, &proposal, (function, wanted)).await?;
    let plan = match (columns_of(function), wanted) {
        (Some(schema), _) if !is_run => table(schema, Vec::new()),
        (Some(schema), _) if function == EvidenceFunction::Check => {
            table_of(schema, &[check(context, &proposal, wanted, (reader, at)).await?])
        }
        (Some(schema), _) => table_of(schema, &reads(context, (&proposal, wanted), (reader, at), true).await?),
        (None, [receipt]) => {
            return Ok((rows(context, function, (&proposal, receipt), (reader, at)).await?, receipt.table_ids.clone()));
        }
        (None, _) => Err(Error::not_found(format!(
            "Proposal {id} cites {} reads, and has no position {}. They count from 1.",
            all.len(),
            position.unwrap_or_default()
        ))),
    };
    Ok((plan?, Vec::new()))
}
