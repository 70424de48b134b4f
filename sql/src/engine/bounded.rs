//! Results that must fit on a page or in a model's context. The receipt covers only what is kept.

use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use futures::TryStreamExt;
use tokio::time::{Instant, timeout_at};

use super::results::{Part, Query};
pub use crate::bind::Points;

/// The most that a result may have.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub rows: usize,
    /// The size of all values, written as text.
    pub bytes: usize,
}

/// The rows of a result that fit within its bounds.
pub struct Gathered {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    /// There are more rows than these.
    pub is_cut: bool,
    pub read_id: Option<i64>,
    /// The commit that was read, or up to which the changes are given.
    pub commit: Option<CommitId>,
    pub points: Points,
}

impl Bounds {
    /// Counts how many of the batch's first rows fit, and subtracts those rows from the bounds.
    fn take(&mut self, batch: &RecordBatch) -> Result<usize> {
        let options = FormatOptions::new();
        let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            let bytes: usize = columns.iter().map(|column| column.value(row).to_string().len() + 1).sum();
            if self.rows == 0 || bytes > self.bytes {
                return Ok(row);
            }
            *self = Self { rows: self.rows - 1, bytes: self.bytes - bytes };
        }
        Ok(batch.num_rows())
    }
}

impl Query {
    fn nothing_yet(&self) -> Gathered {
        Gathered {
            schema: self.schema(),
            batches: Vec::new(),
            is_cut: false,
            read_id: self.read_id(),
            commit: self.commit(),
            points: self.points(),
        }
    }

    pub async fn gather(self, mut bounds: Bounds) -> Result<Gathered> {
        let mut gathered = self.nothing_yet();
        let (mut parts, mut recorder) = self.start()?;
        recorder.iter_mut().for_each(|recorder| recorder.begin());
        while !gathered.is_cut
            && let Some(part) = parts.try_next().await?
        {
            let count = bounds.take(&part.rows)?;
            gathered.is_cut = count < part.rows.num_rows();
            gathered.batches.push(part.rows.slice(0, count));
        }
        if let Some(recorder) = &mut recorder {
            gathered.batches.iter().try_for_each(|batch| recorder.add(batch))?;
            recorder.finish(gathered.is_cut)?;
        }
        Ok(gathered)
    }

    /// The next changes of a subscription that selects `_commit`, after `skipped` rows of its first commit. If there are none up
    /// to `present`, it waits for some. It gives whole commits, unless the first is too large by itself.
    ///
    /// Also gives how many rows have now been had of the commit after `Gathered::commit`.
    pub async fn gather_changes(
        self,
        mut bounds: Bounds,
        skipped: usize,
        (present, wait): (CommitId, Duration),
    ) -> Result<(Gathered, usize)> {
        let (mut gathered, deadline) = (self.nothing_yet(), Instant::now() + wait);
        let column = gathered.schema.index_of(SYSTEM_COLUMNS[0]).ok().filter(|_| self.is_subscription());
        let column = column.ok_or_else(|| Error::internal("These are not changes."))?;
        let commits = |rows: &RecordBatch| rows.column(column).as_primitive::<Int64Type>().values().clone();
        let (after, (mut parts, mut recorder)) = (gathered.commit.unwrap_or_default(), self.start()?);
        // Every row up to `through` is in `batches`, and some later ones may be.
        let (mut batches, mut through, mut to_skip) = (Vec::new(), after, skipped);
        while !gathered.is_cut && (through < present || batches.is_empty()) {
            let part = match through < present {
                true => parts.try_next().await?,
                false => timeout_at(deadline, parts.try_next()).await.unwrap_or(Ok(None))?,
            };
            let Some(Part { rows, through_commit, .. }) = part else { break };
            let passed = to_skip.min(commits(&rows).partition_point(|commit| *commit <= after.next().0));
            let rows = rows.slice(passed, rows.num_rows() - passed);
            let fitting = bounds.take(&rows)?;
            let first_left_out = commits(&rows).get(fitting).map(|commit| CommitId(*commit));
            through = first_left_out.map(CommitId::previous).or(through_commit).unwrap_or(through);
            (to_skip, gathered.is_cut) = (to_skip - passed, first_left_out.is_some());
            batches.extend((fitting > 0).then(|| rows.slice(0, fitting)));
        }
        let rows = concat_batches(&batches.first().map_or(gathered.schema.clone(), RecordBatch::schema), &batches)?;
        let whole = commits(&rows).partition_point(|commit| *commit <= through.0);
        let (rows, had) = match whole {
            0 => (rows.clone(), rows.num_rows() + if through == after { skipped } else { 0 }),
            _ => (rows.slice(0, whole), 0),
        };
        gathered.is_cut |= whole < batches.iter().map(RecordBatch::num_rows).sum();
        if let Some(recorder) = &mut recorder {
            recorder.add(&rows)?;
            let last = if had > 0 { through.next() } else { through };
            gathered.read_id = recorder.deliver(last, had > 0 || skipped > 0).await?;
        }
        Ok((Gathered { batches: vec![rows], commit: Some(through), ..gathered }, had))
    }
}
