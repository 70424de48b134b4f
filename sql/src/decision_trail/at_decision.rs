//! How a proposal's evidence stood when it was decided. The decision's commit keeps the rows of each read that had changed.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use asofdb_catalog::commit::{Change, ReadSet};
use asofdb_catalog::model::batch::slices;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Limits;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::evidence::{kept_receipts, receipts};
use super::receipt::{Receipt, without_views, write, writer};
use super::rerun::{has_changed, plan_read};
use super::tables::{Proposal, register, select};
use crate::context::Context;
use crate::session::point::Point;
use crate::write::Transaction;

/// Slow reads must not keep anyone from rejecting a proposal.
const TIME_MAX: Duration = Duration::from_secs(30);
const PIECE_BYTES: usize = 1 << 20;

/// The rows that a read gives `now`, as Arrow IPC. Of one that was cut, as many as were sent.
async fn read_again(context: &Arc<Context>, sent: &Receipt, now: Point) -> Result<(Receipt, Vec<u8>)> {
    let planned = plan_read(context, sent, Some(now)).await?;
    let (schema, rows_max) = (without_views(&planned.columns()), if sent.is_cut { sent.row_count } else { usize::MAX });
    let (mut kept, mut row_count, mut is_cut) = (writer(&schema)?, 0, false);
    let keep = |batch: RecordBatch| {
        for piece in slices(&batch, PIECE_BYTES) {
            let room = if kept.get_ref().len() < Limits::KEPT_BYTES_MAX { rows_max - row_count } else { 0 };
            let taken = piece.slice(0, piece.num_rows().min(room));
            write(&mut kept, &schema, &taken)?;
            (row_count, is_cut) = (row_count + taken.num_rows(), taken.num_rows() < piece.num_rows());
            if is_cut {
                return Ok(false);
            }
        }
        Ok(true)
    };
    planned.run(context, keep).await?;
    let receipt = Receipt {
        at_commit: now.commit,
        judged_at: Some(now.time),
        row_count,
        is_cut,
        is_kept: true,
        digest: String::new(),
        has_gap: false,
        erased_rows: 0,
        awaits_trimming: false,
        ..sent.clone()
    };
    Ok((receipt, kept.into_inner()?))
}

/// Adds the changed reads to a decision's commit, and gives the ids of the unchanged ones. One that fails now is neither.
pub(super) async fn keep_changed(
    context: &Arc<Context>,
    transaction: &mut Transaction<'_>,
    proposal: &Proposal,
    now: Point,
) -> Result<Vec<i64>> {
    let (store, deadline, mut unchanged) = (context.store(), Instant::now() + TIME_MAX, Vec::new());
    let mut appender = store.tables().appender(register(context, TableId::KEPT_READS)?, transaction.next_seq());
    // Until an erasure is finished, a read may still give what it takes.
    let can_keep = store.removal().erased_through() >= store.head().definitions.last_erasure();
    for sent in receipts(context, proposal).await?.iter().filter(|sent| !sent.is_erased()) {
        match timeout_at(deadline, has_changed(context, proposal, sent, now)).await {
            Ok(Ok(None | Some(false))) => unchanged.push(sent.read_id),
            Ok(Ok(Some(true))) if can_keep => {
                if let Ok(Ok((receipt, rows))) = timeout_at(deadline, read_again(context, sent, now)).await {
                    appender.push(receipt.kept_row(&rows)?.into()).await?;
                }
            }
            _ => {}
        }
    }
    let rows = appender.finish().await?;
    if rows.count() > 0 {
        transaction.push(Change::Append(rows));
        transaction.require(ReadSet { at: now.commit, erasures: true, ..ReadSet::default() });
    }
    Ok(unchanged)
}

/// What the last approval or rejection of a proposal has recorded.
#[derive(Default, Deserialize)]
pub(super) struct Judged {
    pub commit: CommitId,
    #[serde(default)]
    unchanged_read_ids: Vec<i64>,
    #[serde(skip)]
    changed: Vec<Receipt>,
}

impl Judged {
    pub(super) async fn of(context: &Arc<Context>, proposal: &Proposal, at: CommitId) -> Result<Self> {
        if proposal.status == "open" && proposal.approvers.is_empty() {
            return Ok(Self::default());
        }
        let sql = format!(
            "SELECT _commit AS commit, unchanged_read_ids FROM system.decisions
             WHERE _commit > {} AND proposal_id = {} AND decision IN ('approved', 'rejected') ORDER BY _commit DESC LIMIT 1",
            proposal.proposed_commit, proposal.proposal_id
        );
        let Some(judged) = select::<Self>(context, &sql, at).await?.pop() else { return Ok(Self::default()) };
        Ok(Self { changed: kept_receipts(context, judged.commit).await?, ..judged })
    }

    pub(super) fn copy_of(&self, sent: &Receipt) -> Option<&Receipt> {
        self.changed.iter().find(|copy| copy.read_id == sent.read_id)
    }

    /// `None` if that was not recorded.
    pub(super) fn had_changed(&self, sent: &Receipt) -> Option<bool> {
        self.copy_of(sent).map(|_| true).or(self.unchanged_read_ids.contains(&sent.read_id).then_some(false))
    }
}
