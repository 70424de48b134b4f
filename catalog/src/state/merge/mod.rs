//! Merges records into the stored rows, giving one version for each key that a commit changed.

pub(crate) mod chunk;
mod functions;
pub(crate) mod row;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, DynComparator, Int64Array, RecordBatch, UInt32Array, make_comparator,
    new_null_array,
};
use arrow::compute::{SortOptions, concat, filter, nullif, take, take_arrays};
use arrow::datatypes::{Int64Type, UInt8Type};

use self::chunk::Progress;
use super::runs::file::Caching;
use super::runs::lookup::{Probe, Search};
use super::runs::shape::{Shape, numbers};
use super::runs::{Run, Span};
use crate::disk::shared_file::BytesRead;
use crate::log::SkippedEvent;
use crate::model::cores::on_all_cores;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::state::merge::chunk::Chunk;
use row::RowMerger;

/// A chunk is merged in pieces of about this size, which the cores share. Each reuses the memory of the one before.
const PIECE_BYTES: usize = 4 << 20;
const PIECE_RECORDS_MIN: usize = 1024;
/// A chunk this large has many records for each block that it decodes.
const PASSING_RECORDS_MIN: usize = 256 << 10;

pub(super) struct Merged {
    /// `None` if nothing changed.
    pub run: Option<Run>,
    pub skipped: Vec<SkippedEvent>,
    pub progress: Progress,
}

/// What the records of some keys make. New keys have slots from the chunk's first on.
#[derive(Default)]
struct Piece {
    versions: Option<(Span, RecordBatch)>,
    skipped: Vec<SkippedEvent>,
    /// How many of its keys had a row before, and how many after.
    present_rows: [usize; 2],
}

/// Merges a chunk on top of `runs`, the open epoch, which has got as far as `before`.
pub(super) fn merge(shape: &Shape, runs: &[Arc<Run>], chunk: &Chunk, before: Progress) -> Result<Merged> {
    let mut result = Merged { run: None, skipped: Vec::new(), progress: Progress { through: chunk.through, ..before } };
    if chunk.order.is_empty() {
        return Ok(result);
    }
    let keys = shape.key.of(&chunk.columns)?;
    let (sorted, mut pieces) = (keys.sort(&chunk.order), Vec::new());
    let (mut rest, count) = (&sorted[..], (PIECE_BYTES * chunk.commits.len() / chunk.bytes()).max(PIECE_RECORDS_MIN));
    while let Some(last) = rest.get(count - 1).or(rest.last()) {
        let end = rest.partition_point(|record| keys.compare(*record as usize, &keys, *last as usize).is_le());
        pieces.extend(rest.split_off(..end));
    }
    drop(keys);
    let (mut spans, mut batches, progress) = (Vec::new(), Vec::new(), &mut result.progress);
    for piece in on_all_cores(&pieces, |records| merge_piece(shape, runs, (chunk, records), before.slot_end))? {
        result.skipped.extend(piece.skipped);
        progress.present_rows = progress.present_rows + piece.present_rows[1] - piece.present_rows[0];
        let Some((span, batch)) = piece.versions else { continue };
        let (mut columns, taken) = (batch.columns().to_vec(), progress.slot_end - before.slot_end);
        if taken > 0 {
            let moved = |slot: &i64| if *slot < before.slot_end as i64 { *slot } else { slot + taken as i64 };
            columns[shape.slot()] =
                Arc::new(Int64Array::from_iter_values(numbers(&batch, shape.slot()).iter().map(moved)));
        }
        progress.slot_end += span.slot_end - before.slot_end;
        spans.push(span);
        batches.push(columns);
    }
    let Some(span) = spans.into_iter().reduce(Span::with) else { return Ok(result) };
    let whole = |column: usize| {
        let values = concat(&Vec::from_iter(batches.iter().map(|columns| columns[column].as_ref())))?;
        if column != shape.until() {
            return Ok(values);
        }
        let ends = values.as_primitive::<Int64Type>().unary::<_, Int64Type>(|end| end.min(span.last_commit.0 + 1));
        Ok(Arc::new(ends) as ArrayRef)
    };
    let columns = (0..=shape.slot()).map(whole).collect::<Result<_>>()?;
    drop(batches);
    let span = Span { slot_end: result.progress.slot_end, ..span };
    result.run = Some(Run::in_memory(shape, span, RecordBatch::try_new(shape.schema.clone(), columns)?)?);
    Ok(result)
}

/// `sorted` has all the chunk's records of some keys.
fn merge_piece(shape: &Shape, runs: &[Arc<Run>], (chunk, sorted): (&Chunk, &[u32]), slot_end: usize) -> Result<Piece> {
    // Copied into key order once, so that every later pass reads memory in sequence.
    let (sorted, mut result) = (UInt32Array::from(sorted.to_vec()), Piece::default());
    let records = take_arrays(&chunk.columns, &sorted, None)?;
    let commits: Vec<i64> = sorted.values().iter().map(|record| chunk.commits[*record as usize]).collect();
    let keys = shape.key.of(&records)?;
    let is_first = |record: &usize| *record == 0 || keys.compare(record - 1, &keys, *record).is_ne();
    let starts: Vec<usize> = (0..keys.len()).filter(is_first).chain([keys.len()]).collect();
    let groups: Vec<Range<usize>> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();

    let merged_columns = shape.merged_columns();
    let fetched: Vec<usize> = merged_columns.iter().copied().chain(shape.present).chain([shape.slot()]).collect();
    let read = BytesRead::default();
    let mut search = Search::new(shape, &keys, &shape.schema, &fetched, groups.len(), &read);
    search.caching = if chunk.order.len() < PASSING_RECORDS_MIN { Caching::Keep } else { Caching::Pass };
    let probes =
        (0..).zip(&groups).map(|(answer, group)| Probe { key: group.start as u32, answer, commit: CommitId::LATEST });
    search.epoch(runs, probes.collect())?;
    let found = search.finish()?;
    let (mut stored, slots) = (found.columns[..fetched.len() - 1].to_vec(), &found.columns[fetched.len() - 1]);
    if shape.present.is_none() {
        stored.push(nullif(&found.matched, &arrow::compute::not(&found.matched)?)?);
    }

    let arrays = merged_columns.iter().zip(&stored).map(|(column, stored)| {
        concat(&[stored, &records[shape.source_of(*column)], &new_null_array(stored.data_type(), 1)])
    });
    let mut row = RowMerger::new(shape, &arrays.collect::<Result<Vec<_>, _>>()?, groups.len() + commits.len())?;
    let kinds = records.get(shape.table.columns.len()).map(|kinds| kinds.as_primitive::<UInt8Type>());
    let mut versions = Vec::with_capacity(groups.len());
    for (group, records) in groups.iter().enumerate() {
        let was_present = stored[merged_columns.len()].is_valid(group);
        row.start(group, was_present);
        for record in records.clone() {
            if let Err(problem) = row.record(groups.len() + record, kinds.map(|kinds| kinds.value(record))) {
                result.skipped.push(chunk.skip(shape, sorted.value(record) as usize, problem));
            }
            if record + 1 == records.end || commits[record + 1] != commits[record] {
                row.keep();
                versions.push(Version { group: group as u32, commit: commits[record] });
            }
        }
        result.present_rows[0] += usize::from(was_present);
        result.present_rows[1] += usize::from(row.is_present);
    }
    let kept = row.finish()?;
    let changed = changed(&versions, &kept, &stored)?;
    let versions: Vec<Version> = changed.values().set_indices().map(|index| versions[index]).collect();
    let Some((span, hidden)) = hidden_columns(&versions, slots.as_primitive::<Int64Type>(), slot_end) else {
        return Ok(result);
    };

    let firsts =
        UInt32Array::from_iter_values(versions.iter().map(|version| groups[version.group as usize].start as u32));
    let columns = (0..shape.width()).map(|column| match fetched.iter().position(|other| *other == column) {
        Some(place) => filter(&kept[place], &changed),
        None => take(&records[column], &firsts, None),
    });
    let columns = columns.chain(hidden.map(Ok)).collect::<Result<_, _>>()?;
    Ok(Piece { versions: Some((span, RecordBatch::try_new(shape.schema.clone(), columns)?)), ..result })
}

#[derive(Clone, Copy)]
struct Version {
    /// Which of the chunk's keys.
    group: u32,
    commit: i64,
}

/// Which versions differ from the one before. A key that was never seen is NULL throughout.
fn changed(versions: &[Version], kept: &[ArrayRef], stored: &[ArrayRef]) -> Result<BooleanArray> {
    let comparators = |earlier: &[ArrayRef]| -> Result<Vec<DynComparator>> {
        kept.iter().zip(earlier).map(|(new, old)| Ok(make_comparator(new, old, SortOptions::default())?)).collect()
    };
    let (with_stored, with_kept) = (comparators(stored)?, comparators(kept)?);
    let differs = |comparators: &[DynComparator], new, old| comparators.iter().any(|compare| compare(new, old).is_ne());
    let changed = versions.iter().enumerate().map(|(index, version)| {
        match index > 0 && versions[index - 1].group == version.group {
            true => differs(&with_kept, index, index - 1),
            false => differs(&with_stored, index, version.group as usize),
        }
    });
    Ok(BooleanArray::new(changed.collect(), None))
}

/// A key's last version has no end yet.
fn hidden_columns(
    versions: &[Version],
    stored_slots: &Int64Array,
    mut slot_end: usize,
) -> Option<(Span, [ArrayRef; 3])> {
    let since: Vec<i64> = versions.iter().map(|version| version.commit).collect();
    let (first, last) = (*since.iter().min()?, *since.iter().max()?);
    let (mut until, mut slots, mut keys) = (Vec::with_capacity(since.len()), Vec::with_capacity(since.len()), 0);
    for versions in versions.chunk_by(|a, b| a.group == b.group) {
        let group = versions[0].group as usize;
        let slot = if stored_slots.is_valid(group) {
            stored_slots.value(group)
        } else {
            slot_end += 1;
            slot_end as i64 - 1
        };
        until.extend(versions[1..].iter().map(|next| next.commit).chain([i64::MAX]));
        slots.resize(until.len(), slot);
        keys += 1;
    }
    let span = Span { first_commit: CommitId(first), last_commit: CommitId(last), rows: since.len(), keys, slot_end };
    Some((span, [since, until, slots].map(|values| Arc::new(Int64Array::from(values)) as ArrayRef)))
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::{DataType, Field, Fields};

    use super::*;
    use crate::definitions::merge_options::MergeOptions;
    use crate::model::ids::{HistoryId, Position, TableId};
    use crate::model::rights::Identity;
    use crate::model::table::{BoundQuery, Freshness, Table, TableKind, TableName};

    fn shape(options: &[(&str, &str)]) -> Shape {
        let fields: Fields = ["k", "v"].into_iter().map(|name| Field::new(name, DataType::Int64, true)).collect();
        let options = options.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        let (key, (sql, default_schema, time_zone, tables, used, bound_at)) =
            (vec!["k".to_owned()], Default::default());
        let creator = Identity { name: String::new(), since: CommitId(0) };
        let query = BoundQuery {
            sql,
            default_schema,
            time_zone,
            tables,
            fields: used,
            bound_at,
            creator,
            is_bound_late: false,
            takes_latest: false,
            is_personal: false,
        };
        let columns = MergeOptions::columns(&fields, &key, &options).unwrap();
        let kind = TableKind::State {
            history: HistoryId(1),
            freshness: Freshness::default(),
            key,
            options,
            query,
            materialized: None,
        };
        let name = TableName { schema: String::new(), table: String::new() };
        Shape::new(Arc::new(Table { id: TableId(1), name, columns, kind })).unwrap()
    }

    /// Takes chunks of records as a commit, a key and a value, and gives the versions that they make in the same form.
    fn versions(options: &[(&str, &str)], chunks: &[&[[i64; 3]]]) -> Vec<[i64; 3]> {
        let (shape, mut runs, mut progress, mut all) = (shape(options), Vec::new(), Progress::default(), Vec::new());
        for records in chunks {
            let [commits, keys, values] =
                [0, 1, 2].map(|place| Vec::from_iter(records.iter().map(|record| record[place])));
            let chunk = Chunk {
                columns: vec![Arc::new(Int64Array::from(keys)), Arc::new(Int64Array::from(values))],
                through: Position::end_of(CommitId(commits[commits.len() - 1])),
                seqs: (0..).take(commits.len()).collect(),
                order: (0..).take(commits.len()).collect(),
                sources: vec![0; commits.len()],
                skipped: Vec::new(),
                commits,
            };
            let merged = merge(&shape, &runs, &chunk, progress).unwrap();
            if let Some(Run { body: crate::state::runs::Body::Memory { batch, .. }, .. }) = &merged.run {
                all.extend(
                    (0..batch.num_rows()).map(|row| [shape.since(), 0, 1].map(|column| numbers(batch, column)[row])),
                );
            }
            progress = merged.progress;
            runs.extend(merged.run.map(Arc::new));
        }
        all.sort_unstable();
        all
    }

    fn aggregation(function: &str) -> [(&str, &str); 2] {
        [("merge-engine", "aggregation"), ("fields.v.aggregate-function", function)]
    }

    #[test]
    fn a_commit_leaves_one_version_of_a_key_and_none_if_nothing_changed() {
        let records = [[1, 7, 10], [1, 7, 11], [2, 7, 11], [2, 8, 5], [3, 7, 12]];
        assert_eq!(versions(&[], &[&records]), [[1, 7, 11], [2, 8, 5], [3, 7, 12]]);
    }

    #[test]
    fn the_first_row_stays() {
        assert_eq!(
            versions(&[("merge-engine", "first-row")], &[&[[1, 7, 10], [2, 7, 11]], &[[3, 7, 12]]]),
            [[1, 7, 10]]
        );
    }

    #[test]
    fn where_a_chunk_ends_changes_nothing() {
        let records = [[1, 7, 10], [2, 8, 1], [3, 7, -4], [4, 7, 30]];
        for (function, last) in [("sum", 36), ("max", 30), ("min", -4)] {
            let whole = versions(&aggregation(function), &[&records]);
            assert_eq!(whole.iter().rfind(|version| version[1] == 7).unwrap()[2], last);
            for end in 1..records.len() {
                assert_eq!(versions(&aggregation(function), &[&records[..end], &records[end..]]), whole);
            }
        }
    }

    #[test]
    fn pieces_make_the_versions_that_small_chunks_do() {
        let records = Vec::from_iter((0..120_000).map(|row| [1 + row / 20_000, row * row % 30_011, row % 7]));
        let small = versions(&aggregation("sum"), &Vec::from_iter(records.chunks(20_000)));
        assert_eq!(versions(&aggregation("sum"), &[&records[..40_000], &records[40_000..]]), small);
    }

    #[test]
    fn a_record_that_overflows_a_sum_leaves_the_row_as_it_was() {
        let records = [[1, 7, i64::MAX], [2, 7, 1], [3, 7, -1]];
        assert_eq!(versions(&aggregation("sum"), &[&records]), [[1, 7, i64::MAX], [3, 7, i64::MAX - 1]]);
    }
}
