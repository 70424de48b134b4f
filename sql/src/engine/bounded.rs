//! Results that must fit on a page or in a model's context. The receipt covers only what is kept.

use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use futures::TryStreamExt;
use tokio::time::{Instant, timeout_at};

use super::results::Query;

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
    /// Whether rows were left out for good. Commits that the next request for changes will give do not count.
    pub is_cut: bool,
    pub read_id: Option<i64>,
    /// The commit that was read, or up to which the changes are given.
    pub commit: Option<CommitId>,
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

    /// The next whole commits of a subscription that selects `_commit`, or none if there are none up to `present` and
    /// none come within `wait`.
    /// Only a first commit that is too large by itself is cut.
    pub async fn gather_changes(self, mut bounds: Bounds, present: CommitId, wait: Duration) -> Result<Gathered> {
        let (mut gathered, deadline) = (self.nothing_yet(), Instant::now() + wait);
        let column = gathered.schema.index_of(SYSTEM_COLUMNS[0]).ok().filter(|_| self.is_subscription());
        let column = column.ok_or_else(|| Error::internal("These are not changes."))?;
        let (mut parts, mut recorder) = self.start()?;
        let (rows, through) = loop {
            let part = match gathered.commit < Some(present) {
                true => Ok(parts.try_next().await),
                false => timeout_at(deadline, parts.try_next()).await,
            };
            let Ok(part) = part else { return Ok(gathered) };
            let Some(part) = part? else { return Ok(gathered) };
            let through = part.through_commit.unwrap_or_default();
            if part.rows.num_rows() > 0 {
                break (part.rows, through);
            }
            gathered.commit = Some(through);
            if let Some(recorder) = &mut recorder {
                recorder.deliver(through, false).await?;
            }
        };
        let (commits, fitting) = (rows.column(column).as_primitive::<Int64Type>().values(), bounds.take(&rows)?);
        // The first commit of which some rows are not at hand, or do not fit.
        let broken = commits.get(fitting).map_or(through.next(), |commit| CommitId(*commit));
        let whole = commits.partition_point(|commit| *commit < broken.0);
        let (count, through) = if whole > 0 { (whole, broken.previous()) } else { (fitting, broken) };
        (gathered.batches, gathered.is_cut, gathered.commit) = (vec![rows.slice(0, count)], whole == 0, Some(through));
        if let Some(recorder) = &mut recorder {
            recorder.add(&rows.slice(0, count))?;
            gathered.read_id = recorder.deliver(through, gathered.is_cut).await?;
        }
        Ok(gathered)
    }
}
