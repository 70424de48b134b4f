//! What an erasure takes from the trail: the text, parameters, digest and rows of each read that may show what it erased.

use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::commit::Commit;
use asofdb_catalog::model::error::{ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::register::erase::RowErasure;

use super::Erasing;
use super::search::places;
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::decision_trail::evidence::kept_rows;
use crate::decision_trail::receipt::Receipt;
use crate::decision_trail::rerun::{gives_the_same, is_before_upgrade, todays_digest};
use crate::decision_trail::tables::{each_batch, register};

/// A `_commit` and a `_seq`.
type Place = (i64, i64);

/// A row of `system.reads` that is not blank.
struct Read<'a> {
    place: Place,
    id: i64,
    sql: &'a str,
    parameters: &'a str,
    tables: &'a [i64],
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
    let sql = "SELECT _commit, _seq, read_id, sql, coalesce(parameters, ''), table_ids FROM system.reads WHERE sql IS NOT NULL";
    let (mut places, mut ids) = (Vec::new(), HashSet::new());
    each_batch(context, sql, at, |batch| {
        let [commits, seqs, own] = [0, 1, 2].map(|place| batch.column(place).as_primitive::<Int64Type>().values());
        let (sql, parameters) =
            (cast(batch.column(3), &DataType::Utf8View)?, cast(batch.column(4), &DataType::Utf8View)?);
        for row in 0..batch.num_rows() {
            let tables = batch.column(5).as_list::<i32>().value(row);
            let (sql, parameters) = (sql.as_string_view().value(row), parameters.as_string_view().value(row));
            let read = Read {
                place: (commits[row], seqs[row]),
                id: own[row],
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

fn blank(
    context: &Context,
    erasing: &mut Erasing,
    (reads, kept): (Vec<Place>, Vec<(Place, Receipt)>),
    why: (&str, CommitId),
) -> Result<()> {
    let mut push = |table, rows: Vec<Place>, columns: Vec<(&str, Option<ArrayRef>)>| {
        if rows.is_empty() {
            return Ok(());
        }
        let (own, names) = (register(context, table)?, columns.iter().map(|(name, _)| (*name).to_owned()).collect());
        let replacements =
            columns.into_iter().filter_map(|(name, values)| Some((own.columns[own.column_index(name)?].id, values)));
        erasing.push(RowErasure { table, rows, replacements: replacements.collect() }, names, why);
        Ok(())
    };
    let (places, receipts): (Vec<_>, Vec<_>) = kept.into_iter().unzip();
    let receipts =
        receipts.into_iter().map(|receipt| serde_json::to_string(&receipt.blanked())).collect::<Result<Vec<_>, _>>()?;
    push(TableId::READS, reads, vec![("sql", None), ("parameters", None), ("digest", None)]).and(push(
        TableId::KEPT_READS,
        places,
        vec![("receipt", Some(Arc::new(StringArray::from(receipts)))), ("arrow_ipc", None)],
    ))
}

fn shows_one(batches: &[RecordBatch], names_one: impl Fn(&str) -> bool) -> Result<bool> {
    for values in batches.iter().flat_map(RecordBatch::columns) {
        let texts = ArrayFormatter::try_new(values, &FormatOptions::new())?;
        if (0..values.len()).any(|row| names_one(&texts.value(row).to_string())) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Blanks the reads that name an erased value, or that are at `places`. This must be part of the erasure's own commit, since
/// afterwards the values are gone and cannot be searched for. Gives the number of reads that are blanked or that read an
/// `affected` table.
pub(crate) async fn blank_naming(
    trail: &Trail,
    erasing: &mut Erasing,
    (names_one, places): (impl Fn(&str) -> bool, &[Place]),
    (affected, table, horizon): (&BTreeSet<TableId>, TableId, CommitId),
    why: (&str, CommitId),
) -> Result<usize> {
    let context = &trail.context;
    let (at, mut count) = (context.store().head().commit, 0);
    let is_hit = |read: &Read| {
        let is_hit = names_one(read.sql) || names_one(read.parameters) || places.binary_search(&read.place).is_ok();
        count += usize::from(is_hit || read.is_of(affected));
        is_hit
    };
    let (reads, ids) = find_reads(context, at, is_hit).await?;
    // The receipt's own text is searched too, since its row in `system.reads` may have been retired.
    let is_hit = |receipt: &Receipt| {
        ids.contains(&receipt.read_id)
            || names_one(&receipt.sql)
            || receipt.parameters.as_deref().is_some_and(&names_one)
    };
    // A read of retired events cannot be run again, so its kept rows are searched for the erased values.
    let is_retired =
        |receipt: &Receipt| receipt.is_kept && receipt.at_commit < horizon && receipt.table_ids.contains(&table);
    // So are the rows of a read from before an upgrade, since running it again may give a corrected answer.
    let is_corrected = |receipt: &Receipt| {
        is_before_upgrade(context, receipt.head) && receipt.table_ids.iter().any(|id| affected.contains(id))
    };
    let are_all_finished =
        context.store().removal().erased_through() >= context.store().head().definitions.last_erasure();
    let mut kept = Vec::new();
    for (place, receipt) in
        find_kept(context, at, |receipt| is_hit(receipt) || is_retired(receipt) || is_corrected(receipt)).await?
    {
        if is_hit(&receipt)
            || (receipt.is_kept && shows_one(&kept_rows(context, CommitId(place.0), &receipt).await?.1, &names_one)?)
        {
            kept.push((place, receipt));
        } else if is_corrected(&receipt) && are_all_finished {
            let digest = todays_digest(context, &receipt).await?;
            trail.corrected_digests.lock().insert(receipt.read_id, digest);
        }
    }
    blank(context, erasing, (reads, kept), why).map(|()| count)
}

/// Whether a cited read gives what was sent, or else what it gave just before the erasures.
async fn is_untouched(trail: &Trail, cited_at: CommitId, receipt: &Receipt) -> Result<bool> {
    if gives_the_same(&trail.context, cited_at, receipt, None).await? {
        return Ok(true);
    }
    let before = trail.corrected_digests.lock().get(&receipt.read_id).cloned();
    Ok(before.is_some() && before == Some(todays_digest(&trail.context, receipt).await?))
}

/// After erasures, blanks the reads of the `affected` tables, except a cited one that still gives exactly what was sent. The
/// erasures changed no row before `first`. `commits` runs from the last commit that all of them searched to the last
/// erasure. Gives the commit that blanks, if one was needed.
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
        receipt.is_private || receipt.table_ids.iter().any(|id| affected.contains(id) || *id == TableId::READS)
    };
    for (place, receipt) in find_kept(context, at, is_suspect).await? {
        // Running a read of `system.reads` again proves nothing, since those rows are blanked only by the commit below.
        let was_searched = place.0 <= commits.start().0 && !receipt.table_ids.contains(&TableId::READS);
        let is_clear = receipt.head >= *commits.end()
            || (was_searched && receipt.head < first)
            || (was_searched
                && match is_untouched(trail, CommitId(place.0), &receipt).await {
                    Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                    outcome => outcome.unwrap_or(false),
                });
        if is_clear {
            cleared.insert(receipt.read_id);
        } else {
            kept.push((place, receipt));
        }
    }
    let ids: HashSet<i64> = kept.iter().map(|(_, receipt)| receipt.read_id).collect();
    let (reads, _) =
        find_reads(context, at, |read| ids.contains(&read.id) || (read.is_of(affected) && !cleared.contains(&read.id)))
            .await?;

    let reason = format!("They may show what commit {} erased.", commits.end());
    blank(context, &mut erasing, (reads, kept), (&reason, at))?;
    if erasing.is_empty() {
        return Ok(None);
    }
    let changes = erasing.into_changes(context).await?;
    store.commits().commit(Commit { actor: None, kind: "erase", changes, reads: Vec::new(), at: None }).await.map(Some)
}
