//! Finds the versions of given keys at given commits, reading only the blocks that they are in.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, interleave};
use arrow::datatypes::Schema;

use super::file::{Caching, RunFile};
use super::keys::Keys;
use super::shape::Shape;
use super::{Body, Index, Run};
use crate::disk::shared_file::BytesRead;
use crate::model::cores::on_all_cores;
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

/// The versions that some probes find in some blocks.
#[derive(Default)]
struct Hits {
    /// Each version once, as its block and its row there.
    rows: Vec<(usize, usize)>,
    /// Each probe's answer, and the place of its version in `rows`.
    answers: Vec<(u32, u32)>,
    /// The columns of `rows`, once they are fetched.
    values: Vec<ArrayRef>,
}

impl Hits {
    fn note(&mut self, keys: &Keys, index: &Index, probes: &[Probe], block: usize) {
        let mut passed = 0;
        for probe in probes {
            passed = index.count_through(passed, keys, probe.key as usize, probe.commit);
            if passed > 0 && index.keys.compare(passed - 1, keys, probe.key as usize).is_eq() {
                if self.rows.last() != Some(&(block, passed - 1)) {
                    self.rows.push((block, passed - 1));
                }
                self.answers.push((probe.answer, self.rows.len() as u32 - 1));
            }
        }
    }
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
    pub caching: Caching,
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
        Self {
            shape,
            keys,
            columns,
            sources,
            source_count: 1,
            picks: vec![(0, 0); answers],
            read,
            caching: Caching::Keep,
        }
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
                    let mut hits = Hits::default();
                    hits.note(self.keys, index, &reached, 0);
                    self.add(self.fetch(hits, |column| Ok(vec![batch.column(column).clone()]))?);
                }
            }
            probes.retain(|probe| self.picks[probe.answer as usize].0 == 0);
        }
        Ok(())
    }

    fn file(&mut self, file: &RunFile, probes: &[Probe]) -> Result<()> {
        let starts = file.block_starts(self.shape, self.read)?;
        // Each block that some probes fall in, with the range of those probes.
        let mut blocks: Vec<(usize, Range<usize>)> = Vec::new();
        let mut passed = 0;
        for (position, probe) in probes.iter().enumerate() {
            passed = starts.count_through(passed, self.keys, probe.key as usize, probe.commit);
            match blocks.last_mut() {
                Some((block, range)) if *block + 1 == passed => range.end = position + 1,
                _ if passed > 0 => blocks.push((passed - 1, position..position + 1)),
                _ => {}
            }
        }
        let (mut rest, mut groups) = (&blocks[..], Vec::new());
        while !rest.is_empty() {
            let next = rest.iter().take(BLOCKS_AT_ONCE).map(|(block, _)| *block);
            let count = if rest.len() > 1 { file.count_fitting(self.shape, next, BYTES_AT_ONCE)? } else { 1 };
            groups.extend(rest.split_off(..count));
        }
        let search = |blocks: &&[(usize, Range<usize>)]| {
            let numbers: Vec<usize> = blocks.iter().map(|(block, _)| *block).collect();
            let (mut hit_blocks, mut hits) = (Vec::new(), Hits::default());
            for ((block, range), index) in
                blocks.iter().zip(file.indexes(self.shape, (&numbers, self.caching), self.read)?)
            {
                let before = hits.rows.len();
                hits.note(self.keys, &index, &probes[range.clone()], hit_blocks.len());
                hit_blocks.extend((hits.rows.len() > before).then_some(*block));
            }
            self.fetch(hits, |column| file.column(self.shape, column, (&hit_blocks, self.caching), self.read))
        };
        // Decoding takes most of the time. Without it, the cores are better left to other queries.
        let found = match groups.get(1).is_some_and(|blocks| !file.has_decoded(blocks[0].0)) {
            true => on_all_cores(&groups, search)?,
            false => groups.iter().map(search).collect::<Result<_>>()?,
        };
        found.into_iter().for_each(|hits| self.add(hits));
        Ok(())
    }

    fn fetch(&self, mut hits: Hits, blocks: impl Fn(usize) -> Result<Vec<ArrayRef>>) -> Result<Hits> {
        for (sources, column) in self.sources.iter().zip(self.columns).filter(|_| !hits.rows.is_empty()) {
            hits.values.push(cast(&pick(&blocks(*column)?, &hits.rows)?, sources[0].data_type())?);
        }
        Ok(hits)
    }

    fn add(&mut self, Hits { answers, values, .. }: Hits) {
        answers.iter().for_each(|(answer, row)| self.picks[*answer as usize] = (self.source_count, *row as usize));
        self.sources.iter_mut().zip(values).for_each(|(sources, values)| sources.push(values));
        self.source_count += usize::from(!answers.is_empty());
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
