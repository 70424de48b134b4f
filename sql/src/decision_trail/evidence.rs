//! The table functions that show what a proposal rests on, and who may use them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Principal, Privilege};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use serde::{Deserialize, Serialize};

use super::carry_out::written_rows;
use super::facts::Facts;
use super::held::Holding;
use super::kind::Declared;
use super::receipt::{Receipt, from_ipc, without_views};
use super::rerun::{gives_the_same, has_changed, is_before_upgrade, plan_read};
use super::tables::{Proposal, batches, select};
use crate::context::Context;
use crate::optimize::barrier::Barrier;
use crate::parse::evidence::EvidenceFunction;
use crate::session::point::{Origin, Point};
use crate::write::preview::effects;

/// `None` if the columns depend on the arguments.
fn columns_of(function: EvidenceFunction) -> Option<SchemaRef> {
    use DataType::{Boolean, Float64, Int64, Utf8};
    let columns = match function {
        EvidenceFunction::Reads => vec![
            ("position", Int64),
            ("read_id", Int64),
            ("sql", Utf8),
            ("parameters", Utf8),
            ("at_commit", Int64),
            ("read_at", ColumnType::TimestampTz.arrow()),
            ("row_count", Int64),
            ("is_cut", Boolean),
            ("reproduced", Boolean),
            ("changed_since", Boolean),
            ("erased", Boolean),
            ("erased_rows", Int64),
        ],
        EvidenceFunction::Check => {
            vec![
                ("proposal_id", Int64),
                ("status", Utf8),
                ("holds", Boolean),
                ("changed_since", Boolean),
                ("dry_run", Utf8),
                ("stale_because", Utf8),
                ("source_lag_seconds", Float64),
                ("blind_because", Utf8),
            ]
        }
        EvidenceFunction::CarriedOut => vec![("table_name", Utf8), ("commit", Int64), ("seq", Int64), ("data", Utf8)],
        EvidenceFunction::RowsThen | EvidenceFunction::RowsNow => return None,
    };
    Some(Arc::new(Schema::new(
        columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect::<Fields>(),
    )))
}

/// The receipts of the reads that a proposal cites, in the order in which it cites them.
pub(super) async fn receipts(context: &Arc<Context>, proposal: &Proposal) -> Result<Vec<Receipt>> {
    #[derive(Deserialize)]
    struct Kept {
        read_id: i64,
        receipt: String,
    }

    let at = proposal.proposed_commit;
    let kept: Vec<Kept> =
        select(context, &format!("SELECT read_id, receipt FROM system.kept_reads WHERE _commit = {at}"), at).await?;
    let kept: HashMap<i64, String> = kept.into_iter().map(|row| (row.read_id, row.receipt)).collect();
    proposal.read_ids.iter().map(|id| Ok(serde_json::from_str(kept.get(id).ok_or_else(|| lost(*id))?)?)).collect()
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

/// Whether `reader` could have made the read itself.
fn could_read(context: &Context, reader: &Principal, proposal: &Proposal, receipt: &Receipt) -> bool {
    let (definitions, is_own) = (context.store().head().definitions, proposal.is_by(reader));
    // The reader needs the right both to the definition that was read and to the newest one at the time of the read.
    // Otherwise evidence could show rows that a view has been narrowed to hide.
    let is_allowed = |id| {
        let mut versions = definitions.versions(id).filter(|(since, _)| *since <= receipt.head).map(|(_, table)| table);
        let read = definitions.version(id, receipt.at_commit).map(|(_, table)| table);
        read.into_iter().chain(versions.by_ref().last()).all(|table| {
            definitions.allows(reader, Privilege::Select, table)
                && definitions.gone_before_grant(reader, table).is_empty()
        })
    };
    (is_own || !(reader.is_agent() || receipt.is_private))
        && (is_own || !receipt.has_closed_past || receipt.table_ids.iter().all(|id| is_allowed(*id)))
        && receipt.named.iter().all(|id| (is_own && id.is_trail()) || is_allowed(*id))
}

fn table(schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(
        "evidence",
        provider_as_source(Arc::new(MemTable::try_new(schema, vec![batches])?)),
        None,
    )?
    .build()?)
}

fn table_of<T: Serialize>(schema: SchemaRef, rows: &[T]) -> Result<LogicalPlan> {
    let mut decoder = ReaderBuilder::new(schema.clone()).with_batch_size(rows.len().max(1)).build_decoder()?;
    decoder.serialize(rows)?;
    table(schema, decoder.flush()?.into_iter().collect())
}

/// A join may have sent two columns under one name, which a table cannot have.
fn distinct_names<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let distinct = |name: &String| {
        let mut spellings = [name.clone()].into_iter().chain((1..).map(|number| format!("{name}_{number}")));
        spellings.find(|spelling| seen.insert(spelling.clone())).unwrap_or_default()
    };
    names.map(distinct).collect()
}

fn with_distinct_names(schema: &Schema) -> SchemaRef {
    let names = distinct_names(schema.fields().iter().map(|field| field.name()));
    let fields = schema.fields().iter().zip(names).map(|(field, name)| field.as_ref().clone().with_name(name));
    Arc::new(Schema::new(fields.collect::<Fields>()))
}

async fn rows_sent(context: &Arc<Context>, proposal: &Proposal, receipt: &Receipt) -> Result<LogicalPlan> {
    let (schema, batches) = kept_rows(context, proposal.proposed_commit, receipt).await?;
    let schema = with_distinct_names(&schema);
    let batches = batches.iter().map(|batch| relabel(batch.columns(), &schema, batch.num_rows()));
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

fn is_retired(context: &Context, receipt: &Receipt) -> bool {
    let definitions = context.store().head().definitions;
    let mut tables = receipt.table_ids.iter().filter_map(|id| definitions.version(*id, receipt.at_commit));
    tables.any(|(_, table)| definitions.horizon(table).0 > 0)
}

async fn reads(
    context: &Arc<Context>,
    proposal: &Proposal,
    (receipts, is_open): (&[Receipt], impl Fn(&Receipt) -> bool),
    at: Point,
    schema: SchemaRef,
) -> Result<LogicalPlan> {
    #[derive(Serialize)]
    struct Row<'a> {
        position: i64,
        read_id: i64,
        sql: Option<&'a str>,
        parameters: Option<&'a str>,
        at_commit: CommitId,
        read_at: Timestamp,
        row_count: Option<usize>,
        is_cut: bool,
        reproduced: Option<bool>,
        changed_since: Option<bool>,
        erased: bool,
        erased_rows: Option<usize>,
    }

    let mut rows = Vec::new();
    for (position, receipt) in (1..).zip(receipts) {
        // A different answer counts as unknown, and not as false, where it is to be expected: the read was of the server's
        // own state, its events were retired, or an upgrade may have corrected the answer.
        let reproduced =
            Some(gives_the_same(context, proposal.proposed_commit, receipt, None).await?).filter(|is_same| {
                *is_same
                    || !(receipt.is_private
                        || is_retired(context, receipt)
                        || (is_before_upgrade(context, receipt.head) && !receipt.is_erased()))
            });
        let shown = Some(receipt).filter(|receipt| is_open(receipt));
        rows.push(Row {
            position,
            read_id: receipt.read_id,
            sql: shown.filter(|receipt| !receipt.is_erased()).map(|receipt| &*receipt.sql),
            parameters: shown.and_then(|receipt| receipt.parameters.as_deref()),
            at_commit: receipt.at_commit,
            read_at: receipt.read_at,
            row_count: shown.map(|receipt| receipt.row_count),
            is_cut: receipt.is_cut,
            reproduced,
            changed_since: has_changed(context, proposal, receipt, at).await?,
            erased: receipt.is_erased() || receipt.has_gap,
            erased_rows: shown.map(|receipt| if receipt.is_erased() { receipt.row_count } else { receipt.erased_rows }),
        });
    }
    table_of(schema, &rows)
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
}

async fn check<'a>(
    context: &Arc<Context>,
    proposal: &'a Proposal,
    receipts: &[Receipt],
    (reader, at): (&Principal, Point),
) -> Result<Check<'a>> {
    let mut check = Check { proposal_id: proposal.proposal_id, status: &proposal.status, ..Check::default() };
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
            true => proposal.grants(reader, Privilege::Approve) || proposal.grants(reader, Privilege::CarryOut),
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

/// `arguments` is `None` while they are parameters that have no values yet. Reads are run again only if `is_run`.
pub(crate) async fn evidence_plan(
    context: &Arc<Context>,
    function: EvidenceFunction,
    arguments: Option<Vec<i64>>,
    (reader, at): (&Principal, Point),
    is_run: bool,
) -> Result<LogicalPlan> {
    let Some((id, position)) = arguments.and_then(|numbers| Some((*numbers.first()?, numbers.get(1).copied()))) else {
        let unknown = || {
            Error::invalid(format!(
                "The columns of {} depend on its arguments, so those cannot be parameters.",
                function.name()
            ))
        };
        return table(columns_of(function).ok_or_else(unknown)?, Vec::new());
    };
    if let Some(schema) = columns_of(function).filter(|_| function == EvidenceFunction::CarriedOut) {
        let proposal = Proposal::seen_by(context, reader, id, at.commit).await?;
        return table_of(schema, &if is_run { written_rows(context, &proposal, reader).await? } else { Vec::new() });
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
    // An approver may see today's rows only while the proposal is open. Otherwise APPROVE would be a lasting right to read
    // what the agent can read.
    let is_decider = proposal.grants(reader, Privilege::Approve)
        && (function != EvidenceFunction::RowsNow || reader.is_admin() || proposal.check_open(context).is_ok());
    let is_reader = wanted.iter().all(|receipt| could_read(context, reader, &proposal, receipt));
    if !is_decider && (!is_reader || wanted.is_empty() || function == EvidenceFunction::Check) {
        Proposal::seen_by(context, reader, id, at.commit).await?;
        if !is_reader {
            let until = if function == EvidenceFunction::RowsNow { " while it is open" } else { "" };
            return Err(Error::denied(format!(
                "{} needs SELECT on what proposal {id} cites, or APPROVE on its kind{until}.",
                reader.name()
            )));
        }
    }
    // A read that was cited only by default may have nothing to do with the proposal.
    let is_open =
        |receipt: &Receipt| receipt.is_named || reader.is_admin() || could_read(context, reader, &proposal, receipt);
    match (columns_of(function), wanted) {
        (Some(schema), _) if !is_run => table(schema, Vec::new()),
        (Some(schema), _) if function == EvidenceFunction::Check => {
            table_of(schema, &[check(context, &proposal, wanted, (reader, at)).await?])
        }
        (Some(schema), _) => reads(context, &proposal, (wanted, is_open), at, schema).await,
        (None, [receipt]) if !is_open(receipt) => Err(Error::denied(format!(
            "Proposal {id} did not name read {} as its evidence, so {} needs SELECT on what it read.",
            receipt.read_id,
            reader.name()
        ))),
        (None, [receipt]) if receipt.is_erased() => Err(Error::new(
            ErrorKind::Precondition,
            format!("Read {} was erased. system.erasures says why.", receipt.read_id),
        )),
        (None, [receipt]) if function == EvidenceFunction::RowsNow && receipt.is_live => {
            check_may_pick_the_point(context, receipt, (reader, at))?;
            rows_now(context, receipt, at).await
        }
        (None, [receipt]) if receipt.is_kept => rows_sent(context, &proposal, receipt).await,
        (None, [receipt]) => rows_again(context, receipt).await,
        (None, _) => Err(Error::not_found(format!(
            "Proposal {id} cites {} reads, and has no position {}. They count from 1.",
            all.len(),
            position.unwrap_or_default()
        ))),
    }
}
