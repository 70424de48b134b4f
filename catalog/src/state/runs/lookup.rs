//! Finds the versions of given keys at given commits, reading only the blocks that they are in.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, interleave};
use arrow::datatypes::Schema;

use super::file::RunFile;
use super::keys::Keys;
use super::shape::Shape;
use super::{Body, Index, Run};
use crate::disk::shared_file::BytesRead;
use crate::model::error::Result;
use crate::model::ids::CommitId;

/// Bounds how many decoded blocks one lookup holds at a time.
const BLOCKS_AT_ONCE: usize = 64;
const BYTES_AT_ONCE: usize = 4 << 20;

/// The answer to a lookup, with one row for each key asked about.
pub struct Found {
    /// NULL where nothing was found.
    pub columns: Vec<ArrayRef>,
    pub matched: BooleanArray,
}

/// One question of a lookup: which version a key had at a commit.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    /// Which of the keys.
    pub key: u32,
    /// Which row of the answer.
    pub answer: u32,
    pub commit: CommitId,
}

/// A lookup under way, which gathers the versions that its probes find in each epoch.
pub(crate) struct Search<'a> {
    shape: &'a Shape,
    keys: &'a Keys,
    columns: &'a [usize],
    /// For each column, the arrays that answers are taken from. The first is one NULL.
    sources: Vec<Vec<ArrayRef>>,
    source_count: usize,
    /// For each answer, its source and its row there.
    picks: Vec<(usize, usize)>,
    read: &'a BytesRead,
}

impl<'a> Search<'a> {
    /// Answers come in the types of `schema`. If those are view types, many answers can share one copy of a long text.
    pub(crate) fn new(
        shape: &'a Shape,
        keys: &'a Keys,
        schema: &Schema,
        columns: &'a [usize],
        answers: usize,
        read: &'a BytesRead,
    ) -> Self {
        let null = |column: &usize| vec![new_null_array(schema.field(*column).data_type(), 1)];
        let sources = columns.iter().map(null).collect();
        Self { shape, keys, columns, sources, source_count: 1, picks: vec![(0, 0); answers], read }
    }

    /// Searches one epoch, newest run first. `probes` are sorted by key and commit.
    pub(crate) fn epoch(&mut self, runs: &[Arc<Run>], mut probes: Vec<Probe>) -> Result<()> {
        for run in runs.iter().rev() {
            let reached: Vec<Probe> =
                probes.iter().filter(|probe| probe.commit >= run.span.first_commit).copied().collect();
            if reached.is_empty() {
                continue;
            }
            match &run.body {
                Body::File(file) => self.file(file, &reached)?,
                Body::Memory { batch, index } => {
                    let mut rows = Vec::new();
                    self.note_hits(index, &reached, 0, &mut rows);
                    self.add_source(&rows, |column| Ok(vec![batch.column(column).clone()]))?;
                }
            }
            probes.retain(|probe| self.picks[probe.answer as usize].0 == 0);
        }
        Ok(())
    }

    fn file(&mut self, file: &RunFile, probes: &[Probe]) -> Result<()> {
        let starts = file.block_starts(self.shape, self.read)?;
        // Each block that some probes fall in, with the range of those probes.
        let mut blocks: Vec<(usize, std::ops::Range<usize>)> = Vec::new();
        let mut passed = 0;
        for (position, probe) in probes.iter().enumerate() {
            passed = starts.count_through(passed, self.keys, probe.key as usize, probe.commit);
            match blocks.last_mut() {
                Some((block, range)) if *block + 1 == passed => range.end = position + 1,
                _ if passed > 0 => blocks.push((passed - 1, position..position + 1)),
                _ => {}
            }
        }
        let mut rest = &blocks[..];
        while !rest.is_empty() {
            let next = rest.iter().take(BLOCKS_AT_ONCE).map(|(block, _)| *block);
            let blocks;
            (blocks, rest) =
                rest.split_at(if rest.len() > 1 { file.count_fitting(self.shape, next, BYTES_AT_ONCE)? } else { 1 });
            let numbers: Vec<usize> = blocks.iter().map(|(block, _)| *block).collect();
            let indexes = file.indexes(self.shape, &numbers, self.read)?;
            let (mut hit_blocks, mut rows) = (Vec::new(), Vec::new());
            for ((block, range), index) in blocks.iter().zip(indexes) {
                let before = rows.len();
                self.note_hits(&index, &probes[range.clone()], hit_blocks.len(), &mut rows);
                if rows.len() > before {
                    hit_blocks.push(*block);
                }
            }
            let (shape, read) = (self.shape, self.read);
            self.add_source(&rows, |column| file.column(shape, column, &hit_blocks, read))?;
        }
        Ok(())
    }

    /// Adds to `rows`, once each, the versions that the probes find in a block, and points their
    /// answers at the source that will be made of them.
    fn note_hits(&mut self, index: &Index, probes: &[Probe], block: usize, rows: &mut Vec<(usize, usize)>) {
        let mut passed = 0;
        for probe in probes {
            passed = index.count_through(passed, self.keys, probe.key as usize, probe.commit);
            if passed > 0 && index.keys.compare(passed - 1, self.keys, probe.key as usize).is_eq() {
                if rows.last() != Some(&(block, passed - 1)) {
                    rows.push((block, passed - 1));
                }
                self.picks[probe.answer as usize] = (self.source_count, rows.len() - 1);
            }
        }
    }

    fn add_source(&mut self, rows: &[(usize, usize)], blocks: impl Fn(usize) -> Result<Vec<ArrayRef>>) -> Result<()> {
        if !rows.is_empty() {
            for (sources, column) in self.sources.iter_mut().zip(self.columns) {
                let values = pick(&blocks(*column)?, rows)?;
                sources.push(cast(&values, sources[0].data_type())?);
            }
            self.source_count += 1;
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Found> {
        let matched = BooleanBuffer::collect_bool(self.picks.len(), |answer| self.picks[answer].0 != 0);
        let columns = self.sources.iter().map(|sources| pick(sources, &self.picks)).collect::<Result<_>>()?;
        Ok(Found { columns, matched: BooleanArray::new(matched, None) })
    }
}

pub(crate) fn pick(sources: &[ArrayRef], picks: &[(usize, usize)]) -> Result<ArrayRef> {
    let sources: Vec<&dyn Array> = sources.iter().map(AsRef::as_ref).collect();
    Ok(interleave(&sources, picks)?)
}
