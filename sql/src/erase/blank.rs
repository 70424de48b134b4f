//! What an erasure takes from the trail: the text, parameters and digest of each read that met what it erased,
//! and those kept rows that show it.

use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::commit::Commit;
use asofdb_catalog::definitions::Head;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::DEFAULT_SCHEMA;
use asofdb_catalog::model::text_types::readable;
use asofdb_catalog::register::erase::RowErasure;
use serde::Deserialize;

use super::needles::Matcher;
use super::replacements::MARK;
use super::search::places;
use super::{Erasing, Place};
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::decision_trail::evidence::kept_rows;
use crate::decision_trail::receipt::{Receipt, encode_parameters, to_ipc};
use crate::decision_trail::rerun::{gives_the_same, is_before_upgrade, surviving_rows, todays_digest};
use crate::decision_trail::tables::{each_batch, register, select};

/// Receipts are run again this many at a time.
const READS_AT_ONCE: usize = 1_000;

/// A cited read as it is to be kept from now on, with its rows as Arrow IPC unless it is blanked.
type Rewritten = (Place, Receipt, Option<Vec<u8>>);

/// A row of `system.reads` that is not blank.
struct Read<'a> {
    place: Place,
    id: i64,
    sql: &'a str,
    parameters: &'a str,
    tables: &'a [i64],
    at_commit: i64,
}

impl Read<'_> {
    fn is_of(&self, tables: &BTreeSet<TableId>) -> bool {
        self.tables.iter().any(|id| tables.contains(&TableId(*id)))
    }
}

/// Gives the places and the ids of the reads that `is_hit` picks.
async fn find_reads(
    context: &Arc<Context>,
    at: CommitId,
    mut is_hit: impl FnMut(&Read) -> bool,
) -> Result<(Vec<Place>, HashSet<i64>)> {
    let sql = "SELECT _commit, _seq, read_id, sql, coalesce(parameters, ''), table_ids, at_commit FROM system.reads WHERE sql IS NOT NULL";
    let (mut places, mut ids) = (Vec::new(), HashSet::new());
    each_batch(context, sql, at, |batch| {
        let [commits, seqs, own, at_commits] =
            [0, 1, 2, 6].map(|place| batch.column(place).as_primitive::<Int64Type>().values());
        let (sql, parameters) =
            (cast(batch.column(3), &DataType::Utf8View)?, cast(batch.column(4), &DataType::Utf8View)?);
        for row in 0..batch.num_rows() {
            let tables = batch.column(5).as_list::<i32>().value(row);
            let (sql, parameters) = (sql.as_string_view().value(row), parameters.as_string_view().value(row));
            let read = Read {
                place: (commits[row], seqs[row]),
                id: own[row],
                at_commit: at_commits[row],
                sql,
                parameters,
                tables: tables.as_primitive::<Int64Type>().values(),
            };
            if is_hit(&read) {
                places.push(read.place);
                ids.insert(read.id);
            }
        }
        Ok(())
    })
    .await?;
    places.sort_unstable();
    Ok((places, ids))
}

/// The receipts in `system.kept_reads` that are not blank and that `is_hit` picks, in the order of their places.
async fn find_kept(
    context: &Arc<Context>,
    at: CommitId,
    is_hit: impl Fn(&Receipt) -> bool,
) -> Result<Vec<(Place, Receipt)>> {
    let mut found = Vec::new();
    each_batch(context, "SELECT _commit, _seq, receipt FROM system.kept_reads", at, |batch| {
        for (place, json) in places(&batch).zip(cast(batch.column(2), &DataType::Utf8View)?.as_string_view()) {
            let receipt: Receipt = serde_json::from_str(json.unwrap_or_default())?;
            found.extend((!receipt.is_erased() && is_hit(&receipt)).then_some((place, receipt)));
        }
        Ok(())
    })
    .await?;
    found.sort_unstable_by_key(|(place, _)| *place);
    Ok(found)
}

/// Which rows have a value that `is_hit` picks.
pub(super) fn rows_showing(batch: &RecordBatch, is_hit: impl Fn(&str) -> bool) -> Result<BooleanArray> {
    let (mut hits, mut text) = (vec![false; batch.num_rows()], String::new());
    for values in batch.columns() {
        let values = readable(values)?;
        let texts = ArrayFormatter::try_new(&values, &FormatOptions::new())?;
        for (row, is_shown) in hits.iter_mut().enumerate() {
            text.clear();
            texts.value(row).write(&mut text)?;
            *is_shown |= is_hit(&text);
        }
    }
    Ok(hits.into())
}

fn blanked(place: Place, receipt: Receipt) -> Rewritten {
    (place, receipt.blanked(), None)
}

/// A cited read with only `rows` left. One that has lost them all is blanked.
fn trimmed(place: Place, receipt: Receipt, schema: &SchemaRef, rows: &[RecordBatch]) -> Result<Rewritten> {
    let count: usize = rows.iter().map(RecordBatch::num_rows).sum();
    if count == 0 {
        return Ok(blanked(place, receipt));
    }
    let erased_rows = receipt.row_count.saturating_sub(count);
    Ok((place, Receipt { has_gap: true, erased_rows, digest: String::new(), ..receipt }, Some(to_ipc(schema, rows)?)))
}

/// The receipt with a mark in place of each literal and parameter that names an erased text. Run so, it gives the rows that
/// are about others. `None` if it cannot be mended so.
fn redacted(receipt: &Receipt, matcher: &Matcher) -> Result<Option<Receipt>> {
    let Ok(sql) = matcher.redacted(&receipt.sql) else { return Ok(None) };
    let mut mended =
        Receipt { sql: sql.map_or(receipt.sql.clone(), Arc::from), awaits_trimming: true, ..receipt.clone() };
    if let Some(values) = receipt.bound_parameters()? {
        let mut columns = values.columns().to_vec();
        for (place, column) in columns.iter_mut().enumerate() {
            match rows_showing(&values.project(&[place])?, |text| matcher.may_be_in(text))?.true_count() {
                0 => {}
                _ if column.data_type().is_string() => {
                    *column = cast(&StringArray::from(vec![MARK]), column.data_type())?
                }
                _ => return Ok(None),
            }
        }
        (mended.parameters, mended.bound) =
            Some(encode_parameters(&RecordBatch::try_new(values.schema(), columns)?)?).unzip();
    }
    Ok(receipt.is_kept.then_some(mended))
}

impl Erasing {
    /// Replaces the values in some columns of the trail, each by a value for each row or else by NULL.
    pub(super) fn push_values(
        &mut self,
        context: &Context,
        (table, rows): (TableId, Vec<Place>),
        columns: Vec<(&str, Option<ArrayRef>)>,
        why: (&str, CommitId),
    ) -> Result<()> {
        if !rows.is_empty() {
            let (own, names) =
                (register(context, table)?, columns.iter().map(|(name, _)| (*name).to_owned()).collect());
            let replacements = columns
                .into_iter()
                .filter_map(|(name, values)| Some((own.columns[own.column_index(name)?].id, values)));
            self.push(RowErasure { table, rows, replacements: replacements.collect() }, names, why);
        }
        Ok(())
    }

    fn rewrite_reads(
        &mut self,
        context: &Context,
        (reads, kept): (Vec<Place>, Vec<Rewritten>),
        why: (&str, CommitId),
    ) -> Result<()> {
        let receipts =
            kept.iter().map(|(_, receipt, _)| serde_json::to_string(receipt)).collect::<Result<Vec<_>, _>>()?;
        let rows: BinaryArray = kept.iter().map(|(.., rows)| rows.as_ref()).collect();
        let columns: Vec<(&str, Option<ArrayRef>)> =
            vec![("receipt", Some(Arc::new(StringArray::from(receipts)))), ("arrow_ipc", Some(Arc::new(rows)))];
        self.push_values(
            context,
            (TableId::READS, reads),
            vec![("sql", None), ("parameters", None), ("digest", None)],
            why,
        )?;
        self.push_values(context, (TableId::KEPT_READS, kept.iter().map(|(place, ..)| *place).collect()), columns, why)
    }

    /// Takes the erased texts out of the reads that name them, and blanks those that a call has picked. Gives the number of reads
    /// that this reaches or that read an affected table.
    pub(super) async fn blank_naming(
        &mut self,
        trail: &Trail,
        matcher: &Matcher,
        why: (&str, CommitId),
    ) -> Result<usize> {
        let context = &trail.context;
        let (Head { commit: at, definitions, .. }, mut count, mut picked) = (context.store().head(), 0, HashSet::new());
        let names_one = |sql: &str, parameters: &str| {
            !matches!(matcher.redacted(sql), Ok(None)) || (!parameters.is_empty() && matcher.may_be_in(parameters))
        };
        self.picked_reads.sort_unstable();
        let is_hit = |read: &Read| {
            picked.extend(self.picked_reads.binary_search(&read.place).ok().map(|_| read.id));
            let is_hit = picked.contains(&read.id) || names_one(read.sql, read.parameters);
            count += usize::from(is_hit || read.is_of(&self.affected));
            is_hit
        };
        let (reads, _) = find_reads(context, at, is_hit).await?;
        // The receipt's own text is searched, since its row in `system.reads` may have been retired.
        let is_named = |receipt: &Receipt| names_one(&receipt.sql, receipt.parameters.as_deref().unwrap_or_default());
        // A read of retired events cannot be run again, so its kept rows are searched for the erased texts.
        let is_retired = |receipt: &Receipt| {
            let mut tables = receipt.table_ids.iter().filter_map(|id| definitions.version(*id, at));
            receipt.table_ids.iter().any(|id| self.named.contains(id) || self.affected.contains(id))
                && tables.any(|(_, table)| receipt.at_commit < definitions.horizon(table))
        };
        // So are the rows of a read from before an upgrade, since running it again may give a corrected answer.
        let is_corrected = |receipt: &Receipt| {
            is_before_upgrade(context, receipt.head) && receipt.table_ids.iter().any(|id| self.affected.contains(id))
        };
        let are_all_finished = context.store().removal().erased_through() >= definitions.last_erasure();
        let is_suspect = |receipt: &Receipt| {
            picked.contains(&receipt.read_id) || is_named(receipt) || is_retired(receipt) || is_corrected(receipt)
        };
        let mut kept = Vec::new();
        for (place, receipt) in find_kept(context, at, is_suspect).await? {
            let mended = if is_named(&receipt) { redacted(&receipt, matcher)? } else { Some(receipt.clone()) };
            let Some(mended) = mended.filter(|_| !picked.contains(&receipt.read_id)) else {
                kept.push(blanked(place, receipt));
                continue;
            };
            if mended.is_kept {
                let (schema, all) = kept_rows(context, CommitId(place.0), &receipt).await?;
                let others = |batch| {
                    Ok(filter_record_batch(
                        batch,
                        &arrow::compute::not(&rows_showing(batch, |text| matcher.may_be_in(text))?)?,
                    )?)
                };
                let rows = all.iter().map(others).collect::<Result<Vec<_>>>()?;
                if mended.awaits_trimming || rows != all {
                    kept.push(trimmed(place, mended, &schema, &rows)?);
                    continue;
                }
            }
            // Neither gives what it gave, so what counts is whether the erasure changes what it gives today.
            if (is_corrected(&receipt) || is_retired(&receipt)) && are_all_finished {
                let digest = todays_digest(context, &receipt).await?;
                if digest.is_some() || is_corrected(&receipt) {
                    trail.corrected_digests.lock().insert(receipt.read_id, digest);
                }
            }
        }
        self.rewrite_reads(context, (reads, kept), why).map(|()| count)
    }
}

/// A read that fails when it is run again may have met anything. Only a passing failure of storage is worth another try.
fn unless_failed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Unavailable && !error.is_damage() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

/// What is left of a cited read after the erasures, unless they have left it alone.
async fn check_cited(trail: &Trail, place: Place, receipt: Receipt) -> Result<Option<Rewritten>> {
    let (context, cited_at) = (&trail.context, CommitId(place.0));
    if !receipt.awaits_trimming {
        let before = trail.corrected_digests.lock().get(&receipt.read_id).cloned();
        if unless_failed(gives_the_same(context, cited_at, &receipt, None).await)? == Some(true)
            || (before.is_some() && before == unless_failed(todays_digest(context, &receipt).await)?)
        {
            return Ok(None);
        }
    }
    let left = if receipt.is_kept { unless_failed(surviving_rows(context, cited_at, &receipt).await)? } else { None };
    Ok(Some(match left {
        Some((schema, rows)) => trimmed(place, Receipt { awaits_trimming: false, ..receipt }, &schema, &rows)?,
        None => blanked(place, receipt),
    }))
}

/// Of the reads at `places`, those that no longer give the digest of what they were sent.
async fn changed_reads(context: &Arc<Context>, places: &[Place], at: CommitId) -> Result<Vec<Place>> {
    #[derive(Deserialize)]
    struct Row {
        _commit: CommitId,
        _seq: i64,
        read_id: i64,
        actor: String,
        actor_id: CommitId,
        sql: String,
        parameters: Option<String>,
        at_commit: CommitId,
        read_at: Timestamp,
        row_count: usize,
        digest: Option<String>,
        is_cut: bool,
        default_schema: Option<String>,
        time_zone: Option<String>,
        after_commit: Option<CommitId>,
    }
    let mut changed = Vec::new();
    for places in places.chunks(READS_AT_ONCE) {
        let (first, last) = (places[0].0, places[places.len() - 1].0);
        let sql = format!("SELECT * FROM system.reads WHERE _commit BETWEEN {first} AND {last} AND sql IS NOT NULL");
        for row in select::<Row>(context, &sql, at).await? {
            let place = (row._commit.0, row._seq);
            if places.binary_search(&place).is_err() {
                continue;
            }
            // What the row does not tell is guessed. A wrong guess gives another digest, and only blanks a read needlessly.
            let receipt = Receipt {
                read_id: row.read_id,
                actor: row.actor,
                actor_id: row.actor_id,
                sql: row.sql.into(),
                parameters: row.parameters,
                at_commit: row.at_commit,
                pinned: row.at_commit,
                head: row._commit,
                read_at: row.read_at,
                now: row.read_at,
                row_count: row.row_count,
                digest: row.digest.unwrap_or_default(),
                is_cut: row.is_cut,
                default_schema: row.default_schema.unwrap_or(DEFAULT_SCHEMA.to_owned()),
                time_zone: row.time_zone.unwrap_or(UTC.to_owned()),
                after: row.after_commit,
                ..Receipt::default()
            };
            if unless_failed(gives_the_same(context, at, &receipt, None).await)? != Some(true) {
                changed.push(place);
            }
        }
    }
    Ok(changed)
}

/// After erasures, runs the reads of the `affected` tables again, and takes from each what it no longer gives. The erasures
/// changed no row before `first`. `commits` runs from the last commit that all of them searched to the last erasure. Gives the
/// commit that does this, if one was needed.
pub(crate) async fn blank_affected(
    trail: &Trail,
    (affected, first): (&BTreeSet<TableId>, CommitId),
    commits: RangeInclusive<CommitId>,
) -> Result<Option<CommitId>> {
    let context = &trail.context;
    let (store, mut erasing) = (context.store(), Erasing::default());
    trail.reads.forget_all()?;
    // Wait for a proposal that is being filed. Any other that took its rows before `forget_all` will be refused.
    drop(trail.desk.lock().await);
    trail.reads.write().await?;
    erasing.hold_the_past(context).await?;
    let (at, mut kept, mut cleared) = (store.head().commit, Vec::new(), HashSet::new());
    let is_suspect = |receipt: &Receipt| {
        receipt.awaits_trimming
            || receipt.is_private
            || receipt.table_ids.iter().any(|id| affected.contains(id) || *id == TableId::READS)
    };
    for (place, receipt) in find_kept(context, at, is_suspect).await? {
        // Running a read of `system.reads` again proves nothing, since those rows are blanked only by the commit below.
        let was_searched = place.0 <= commits.start().0 && !receipt.table_ids.contains(&TableId::READS);
        let (id, is_unaffected) = (
            receipt.read_id,
            receipt.last_commit() >= *commits.end() || (was_searched && receipt.last_commit() < first),
        );
        let rewritten = match was_searched {
            _ if is_unaffected && !receipt.awaits_trimming => None,
            true => check_cited(trail, place, receipt).await?,
            false => Some(blanked(place, receipt)),
        };
        cleared.extend(rewritten.is_none().then_some(id));
        kept.extend(rewritten);
    }
    let (ids, mut suspects): (HashSet<i64>, _) =
        (kept.iter().map(|(_, receipt, _)| receipt.read_id).collect(), Vec::new());
    let is_hit = |read: &Read| {
        // A receipt that came after the search for erased texts may name one.
        let is_unsearched = read.place.0 > commits.start().0 && read.at_commit < commits.end().0;
        let is_suspect = read.is_of(affected) && !cleared.contains(&read.id) && read.place.0 > first.0;
        let is_hit = ids.contains(&read.id) || (is_suspect && is_unsearched);
        suspects.extend((is_suspect && !is_hit).then_some(read.place));
        is_hit
    };
    let (mut reads, _) = find_reads(context, at, is_hit).await?;
    suspects.sort_unstable();
    reads.extend(changed_reads(context, &suspects, at).await?);
    reads.sort_unstable();
    let reason = format!("They may show what commit {} erased.", commits.end());
    erasing.rewrite_reads(context, (reads, kept), (&reason, at))?;
    if erasing.is_empty() {
        return Ok(None);
    }
    let changes = erasing.into_changes(context).await?;
    store.commits().commit(Commit { actor: None, kind: "erase", changes, reads: Vec::new(), at: None }).await.map(Some)
}
