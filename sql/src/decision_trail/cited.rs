//! A row for each read that a proposal cites, as `evidence()` and `system.evidence` give it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Principal;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::Serialize;

use super::at_decision::Judged;
use super::evidence::{batch_of, distinct_names, receipts};
use super::key::is_of_key;
use super::opening::{check_is_open, check_may_see};
use super::receipt::Receipt;
use super::rerun::{gives_the_same, has_changed, is_before_upgrade, or_else, plan_read};
use super::tables::{Proposal, select};
use crate::context::Context;
use crate::parse::evidence::EvidenceFunction;
use crate::session::point::Point;
use crate::system::evidence::COLUMNS;
use crate::system::schema_of;

const PROPOSALS_AT_ONCE: usize = 200;

fn is_retired(context: &Context, receipt: &Receipt) -> bool {
    let definitions = context.store().head().definitions;
    let mut tables = receipt.table_ids.iter().filter_map(|id| definitions.version(*id, receipt.at_commit));
    tables.any(|(_, table)| definitions.horizon(table).0 > 0)
}

/// A row of `system.evidence`.
#[derive(Serialize)]
pub(super) struct Read<'a> {
    proposal_id: i64,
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
    changed_at_decision: Option<bool>,
    key: Option<Vec<String>>,
}

/// A different answer counts as unknown, and not as false, where it is to be expected: the read was of the server's own state,
/// its events were retired, or an upgrade may have corrected the answer.
async fn is_reproduced(context: &Arc<Context>, proposal: &Proposal, receipt: &Receipt) -> Result<Option<bool>> {
    let is_same = gives_the_same(context, proposal.proposed_commit, receipt, None).await?;
    let is_corrected = is_before_upgrade(context, receipt.head) && !receipt.is_erased();
    Ok((is_same || !(receipt.is_private || is_retired(context, receipt) || is_corrected)).then_some(is_same))
}

async fn key_of(context: &Arc<Context>, receipt: &Receipt) -> Option<Vec<String>> {
    let plan = plan_read(context, receipt, None).await.ok()?.plan;
    let names = distinct_names(plan.schema().fields().iter().map(|field| field.name())).into_iter().enumerate();
    Some(names.filter(|(place, _)| is_of_key(&plan, *place)).map(|(_, name)| name).collect())
}

pub(super) async fn reads<'a>(
    context: &Arc<Context>,
    (proposal, receipts): (&Proposal, &'a [Receipt]),
    (reader, at): (&Principal, Point),
    is_checked: bool,
) -> Result<Vec<Read<'a>>> {
    let (judged, mut rows) = (Judged::of(context, proposal, at.commit).await?, Vec::new());
    for (position, receipt) in (1..).zip(receipts) {
        let opened = check_is_open(context, reader, proposal, (proposal.proposed_commit, receipt)).await;
        let shown = or_else(opened.map(|()| Some(receipt)), None)?;
        rows.push(Read {
            proposal_id: proposal.proposal_id,
            position,
            read_id: receipt.read_id,
            sql: shown.filter(|receipt| !receipt.is_erased()).map(|receipt| &*receipt.sql),
            parameters: shown.and_then(|receipt| receipt.parameters.as_deref()),
            at_commit: receipt.at_commit,
            read_at: receipt.read_at,
            row_count: shown.map(|receipt| receipt.row_count),
            is_cut: receipt.is_cut,
            reproduced: if is_checked { is_reproduced(context, proposal, receipt).await? } else { None },
            changed_since: if is_checked { has_changed(context, proposal, receipt, at).await? } else { None },
            erased: receipt.is_erased() || receipt.has_gap,
            erased_rows: shown.map(|receipt| if receipt.is_erased() { receipt.row_count } else { receipt.erased_rows }),
            changed_at_decision: judged.had_changed(receipt),
            key: if is_checked && shown.is_some() { key_of(context, receipt).await } else { None },
        });
    }
    Ok(rows)
}

/// A batch for each proposal with an id among `ids` whose evidence the reader may see.
pub(crate) fn all_evidence(
    context: Arc<Context>,
    (reader, at): (Arc<Principal>, Point),
    ids: RangeInclusive<i64>,
    is_checked: bool,
) -> BoxStream<'static, Result<RecordBatch>> {
    let pages = stream::try_unfold((context, reader, ids), move |(context, reader, ids)| async move {
        let sql = format!(
            "SELECT * FROM system.inbox WHERE proposal_id BETWEEN {} AND {} ORDER BY proposal_id LIMIT {PROPOSALS_AT_ONCE}",
            ids.start(),
            ids.end()
        );
        let (proposals, mut batches) = (select::<Proposal>(&context, &sql, at.commit).await?, Vec::new());
        for proposal in proposals.iter().filter(|proposal| proposal.is_seen_by(&context, &reader)) {
            let all = receipts(&context, proposal).await?;
            if or_else(
                check_may_see(&context, &reader, proposal, (EvidenceFunction::Reads, &all)).await.map(|()| true),
                false,
            )? {
                batches.push(batch_of(
                    schema_of(COLUMNS),
                    &reads(&context, (proposal, &all), (&reader, at), is_checked).await?,
                ));
            }
        }
        let rest = proposals.last().map(|last| last.proposal_id + 1..=*ids.end());
        Ok::<_, Error>(rest.map(|ids| (stream::iter(batches), (context, reader, ids))))
    });
    pages.try_flatten().boxed()
}
