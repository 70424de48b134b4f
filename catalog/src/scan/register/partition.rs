//! One core's share of a scan. The cores take row groups in turn.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{BaselineMetrics, Count, MetricBuilder};

use super::bounds::{FileBounds, GroupBounds};
use super::condition::Sieve;
use super::exec::RegisterScanExec;
use super::file::OpenFile;
use super::group::Group;
use crate::model::error::Result;
use crate::register::Piece;

pub(super) const BATCH_ROWS: usize = 8192;

pub(super) struct Partition {
    node: RegisterScanExec,
    number: usize,
    sieve: Sieve,
    pieces_begun: usize,
    /// The open file, its row groups that are left, and the `Sieve::generation` at which those were last pruned.
    file: Option<(Arc<OpenFile>, VecDeque<usize>, Option<u64>)>,
    /// The current row group, its rows that met the conditions, and how many of those have been given.
    group: Option<(Group, Vec<u32>, usize)>,
    baseline: BaselineMetrics,
    groups_read: Count,
}

impl Partition {
    pub(super) fn new(node: RegisterScanExec, number: usize) -> Self {
        Self {
            sieve: Sieve::new(node.scan.schema.clone(), &node.conditions),
            baseline: BaselineMetrics::new(&node.metrics, number),
            groups_read: MetricBuilder::new(&node.metrics).counter("row_groups_read", number),
            pieces_begun: 0,
            file: None,
            group: None,
            node,
            number,
        }
    }

    pub(super) async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let time = self.baseline.elapsed_compute().clone();
        let _timer = time.timer();
        loop {
            if let Some((group, rows, given)) = &mut self.group
                && *given < rows.len()
            {
                let part = *given..rows.len().min(*given + BATCH_ROWS);
                *given = part.end;
                let columns = self.node.places.iter().map(|place| group.output(*place, rows, part.clone()));
                let options = RecordBatchOptions::new().with_row_count(Some(part.len()));
                self.baseline.record_output(part.len());
                return Ok(Some(RecordBatch::try_new_with_options(
                    self.node.schema(),
                    columns.collect::<Result<_>>()?,
                    &options,
                )?));
            }
            self.group = None;
            let Some(mut group) = self.next_group().await? else { return Ok(None) };
            let mut rows: Vec<u32> = (0..group.rows_through(self.node.scan.at)? as u32).collect();
            self.sieve.sift(&mut group, &mut rows).await?;
            rows.truncate(self.node.limit.unwrap_or(usize::MAX));
            self.group = Some((group, rows, 0));
        }
    }

    async fn next_group(&mut self) -> Result<Option<Group>> {
        let (node, number) = (&self.node, self.number);
        let (scan, is_own) = (&node.scan, |turn: usize| turn % node.partitions() == number);
        loop {
            tokio::task::coop::consume_budget().await;
            if let Some((file, groups, pruned_at)) = &mut self.file {
                let generation = Some(self.sieve.generation());
                if std::mem::replace(pruned_at, generation) != generation {
                    let may_match = self.sieve.may_match(&GroupBounds { file, table: &scan.table });
                    groups.retain(|group| may_match[*group]);
                }
                if let Some(group) = if node.is_newest_first { groups.pop_back() } else { groups.pop_front() } {
                    self.groups_read.add(1);
                    return Ok(Some(Group::of_file(file.clone(), group, scan.table.clone())));
                }
            }
            self.file = None;
            let Some(left) = node.pieces.len().checked_sub(self.pieces_begun + 1) else { return Ok(None) };
            let index = if node.is_newest_first { left } else { self.pieces_begun };
            self.pieces_begun += 1;
            let (piece, is_shared) = (&node.pieces[index], node.pieces[index].rows() > BATCH_ROWS);
            match piece {
                Piece::Memory(batch, written) if is_own(index) => {
                    return Ok(Some(Group::of_batch(batch.clone(), written.clone(), scan.table.clone())));
                }
                Piece::File(data) if is_shared || is_own(index) => {
                    let written = scan.register.definition_of(data)?;
                    if self.sieve.may_match(&FileBounds { data, written: &written, table: &scan.table })[0] {
                        let file = OpenFile::open(data, written, &scan.footers).await?;
                        let (step, first) = node.stride;
                        let is_taken =
                            |group: &usize| !is_shared || (group % step == first && is_own(index + group / step));
                        let groups = file.groups_through(scan.at).filter(is_taken).collect();
                        self.file = Some((file, groups, None));
                    }
                }
                _ => {}
            }
        }
    }
}
