//! What a bundle's proof shows: one proposal, its decisions and its evidence. Nothing is taken from it that no hash covers.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef};
use asofdb_catalog::definitions::trail::trail_register;
use asofdb_catalog::log::chain::proof::{ChunkProof, CommitProof};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::text_types::readable_rows;
use blake3::Hash;

use super::{Files, Proof, rows_file, wrong};
use crate::decision_trail::evidence::with_distinct_names;
use crate::decision_trail::receipt::{Receipt, from_ipc};

pub(super) const SHOWN_TABLES: [TableId; 3] = [TableId::PROPOSALS, TableId::DECISIONS, TableId::KEPT_READS];

/// One row of the trail.
pub(super) struct Row<'a> {
    pub commit: &'a CommitProof,
    pub values: RecordBatch,
}

#[derive(Clone)]
pub(super) struct Kept {
    pub receipt: Receipt,
    /// `None` if they were erased, or too many to keep.
    pub rows: Option<(SchemaRef, Vec<RecordBatch>)>,
}

pub(super) struct Read {
    pub sent: Kept,
    /// What it gave at the last approval or rejection, if that was something else.
    pub changed: Option<Kept>,
    pub is_unchanged: bool,
}

pub(super) struct Case<'a> {
    pub proposal_id: i64,
    pub proposal: Row<'a>,
    pub decisions: Vec<Row<'a>>,
    pub reads: Vec<Read>,
    pub commits: Vec<(&'a CommitProof, Hash)>,
}

impl Read {
    pub(super) fn at_decision(&self) -> Option<&Kept> {
        self.changed.as_ref().or(self.is_unchanged.then_some(&self.sent))
    }
}

impl Row<'_> {
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.values.column_by_name(name)?.as_string_opt::<i32>()?.iter().next()?
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.values.column_by_name(name)?.as_primitive_opt::<Int64Type>()?.iter().next()?
    }

    fn numbers(&self, name: &str) -> Vec<i64> {
        let list = self.values.column_by_name(name).and_then(|lists| lists.as_list_opt::<i32>()?.iter().next()?);
        list.iter().filter_map(|own| own.as_primitive_opt::<Int64Type>()).flatten().flatten().collect()
    }

    fn kept(&self) -> Result<Kept> {
        let receipt: Receipt = serde_json::from_str(self.text("receipt").unwrap_or_default())?;
        let bytes =
            self.values.column_by_name("arrow_ipc").and_then(|own| own.as_binary_opt::<i32>()?.iter().next()?);
        let Some(bytes) = bytes.filter(|_| receipt.is_kept) else { return Ok(Kept { receipt, rows: None }) };
        let (schema, batches) = from_ipc(bytes)?;
        let schema = with_distinct_names(&schema);
        let batches = batches.iter().map(|own| Ok(readable_rows(&relabel(own.columns(), &schema, own.num_rows())?)?));
        Ok(Kept { receipt, rows: Some((schema.clone(), batches.collect::<Result<_>>()?)) })
    }
}

/// The columns that a register of the trail has today, in their stored types.
pub(super) fn stored_schema(table: TableId) -> Result<SchemaRef> {
    let last = trail_register(table)?.pop();
    Ok(Arc::new(Schema::new(last.iter().flat_map(|own| own.user_columns()).map(Column::field).collect::<Fields>())))
}

/// The names of its columns are our own, as the digest has only their ids.
fn proven_rows(chunk: &ChunkProof, files: &Files) -> Result<RecordBatch> {
    let name = rows_file(chunk);
    let unproven = || wrong(format!("{name} does not have the rows of commit {}", chunk.commit));
    let (schema, batches) = from_ipc(files.get(&name).ok_or_else(unproven)?).map_err(|_| unproven())?;
    let (given, stored) = (concat_batches(&schema, &batches)?, stored_schema(chunk.table)?);
    if !SHOWN_TABLES.contains(&chunk.table) || !stored.fields().starts_with(schema.fields()) {
        return Err(unproven());
    }
    for version in trail_register(chunk.table)? {
        let columns = version.user_columns();
        let Some((own, later)) = given.columns().split_at_checked(columns.len()) else { continue };
        if later.iter().all(|values| values.null_count() == values.len()) && chunk.has_rows(columns, own)? {
            return Ok(given);
        }
    }
    Err(unproven())
}

impl<'a> Case<'a> {
    pub(super) fn proven_by(proof: &'a Proof, files: &Files) -> Result<Self> {
        let commits = proof.commits.iter().map(|own| Ok((own, own.hash()?))).collect::<Result<Vec<_>>>()?;
        if !proof.commits.is_sorted_by(|one, next| one.commit < next.commit) {
            return Err(wrong("its commits are out of order"));
        }
        let mut shown = BTreeMap::new();
        for chunk in proof.commits.iter().flat_map(|own| &own.chunks).filter(|chunk| chunk.is_open()) {
            shown.insert((chunk.commit, chunk.first_seq), (chunk.table, proven_rows(chunk, files)?));
        }
        let mut rows: BTreeMap<TableId, Vec<Row>> = BTreeMap::new();
        for commit in &proof.commits {
            for chunk in
                commit.chunks.iter().filter(|own| own.commit == commit.commit && SHOWN_TABLES.contains(&own.table))
            {
                let left_out = || wrong(format!("it leaves out rows of commit {}", commit.commit));
                let (table, values) = shown.remove(&(chunk.commit, chunk.first_seq)).ok_or_else(left_out)?;
                let each = (0..values.num_rows()).map(|row| Row { commit, values: values.slice(row, 1) });
                rows.entry(table).or_default().extend(each);
            }
        }
        let [proposals, decisions, kept] = SHOWN_TABLES.map(|table| rows.remove(&table).unwrap_or_default());
        let (Ok([proposal]), true) = (<[Row; 1]>::try_from(proposals), shown.is_empty()) else {
            return Err(wrong("it is not of exactly one proposal"));
        };
        let proposal_id = proposal.number("proposal_id").unwrap_or_default();
        let proposed_hash = proposal.commit.hash()?.to_string();
        let is_its = |row: &Row| {
            row.number("proposal_id") == Some(proposal_id)
                && row.text("proposed_hash").is_none_or(|own| own == proposed_hash)
        };
        let last = decisions.iter().rfind(|row| matches!(row.text("decision"), Some("approved" | "rejected")));
        let last = last
            .filter(|_| decisions.iter().all(is_its))
            .ok_or_else(|| wrong("its decisions are not those of its proposal"))?;
        let find = |commit: CommitId, id: i64| {
            kept.iter()
                .find(|row| row.commit.commit == commit && row.number("read_id") == Some(id))
                .map(Row::kept)
                .transpose()
        };
        let (unchanged, mut reads) = (last.numbers("unchanged_read_ids"), Vec::new());
        for id in proposal.numbers("read_ids") {
            let sent = find(proposal.commit.commit, id)?.ok_or_else(|| wrong(format!("it lacks read {id}")))?;
            reads.push(Read { sent, changed: find(last.commit.commit, id)?, is_unchanged: unchanged.contains(&id) });
        }
        Ok(Self { proposal_id, proposal, decisions, reads, commits })
    }
}
