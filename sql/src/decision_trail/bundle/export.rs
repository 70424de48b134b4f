//! Gathers the proof of one decision.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use asofdb_catalog::log::chain::proof::ChunkProof;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use serde::Deserialize;

use super::case::stored_schema;
use super::{BYTES_MAX, FORMAT, Files, Proof, files, packed, rows_file};
use crate::context::Context;
use crate::decision_trail::evidence::kept_receipts;
use crate::decision_trail::opening::{check_is_open, is_decider};
use crate::decision_trail::receipt::to_ipc;
use crate::decision_trail::tables::{Proposal, batches, register, select};

/// The page and the files of rows take several times as much.
const PROOF_BYTES_MAX: usize = 128 << 20;

async fn rows_of(context: &Arc<Context>, chunk: &ChunkProof, at: CommitId) -> Result<Vec<u8>> {
    let (schema, name) = (stored_schema(chunk.table)?, register(context, chunk.table)?.name.qualified());
    let (commit, first, end) = (chunk.commit, chunk.first_seq, chunk.first_seq + chunk.span);
    let sql =
        format!("SELECT * FROM {name} WHERE _commit = {commit} AND _seq >= {first} AND _seq < {end} ORDER BY _seq");
    let stored = |batch: &RecordBatch| {
        let columns =
            batch.columns().iter().zip(schema.fields()).map(|(values, field)| cast(values, field.data_type()));
        Ok(relabel(&columns.collect::<Result<Vec<_>, _>>()?, &schema, batch.num_rows())?)
    };
    to_ipc(&schema, &batches(context, &sql, at).await?.iter().map(stored).collect::<Result<Vec<_>>>()?)
}

/// The bundle of a proposal that has been approved or rejected.
pub(crate) async fn export(context: &Arc<Context>, reader: &Principal, id: i64) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Decided {
        commit: CommitId,
        decision: String,
    }
    let (store, head) = (context.store(), context.store().head());
    let proposal = Proposal::seen_by(context, reader, id, head.commit).await?;
    if !reader.is_auditor() && !is_decider(context, reader, &proposal).await? {
        return Err(Error::denied(format!(
            "{} needs AUDIT, or APPROVE on proposal {id}, to export it.",
            reader.name()
        )));
    }
    store.logins().check_can_record("an export")?;
    let sql = format!("SELECT _commit AS commit, decision FROM system.decisions WHERE proposal_id = {id} ORDER BY 1");
    let decisions: Vec<Decided> = select(context, &sql, head.commit).await?;
    if !decisions.iter().any(|own| ["approved", "rejected"].contains(&own.decision.as_str())) {
        return Err(Error::new(
            ErrorKind::Precondition,
            format!("Proposal {id} is {}, and nobody has decided it.", proposal.status),
        ));
    }
    let mut shown = vec![(TableId::PROPOSALS, proposal.proposed_commit)];
    shown.extend(decisions.iter().map(|own| (TableId::DECISIONS, own.commit)));
    for (_, commit) in shown.clone() {
        for receipt in kept_receipts(context, commit).await? {
            check_is_open(context, reader, &proposal, (commit, &receipt)).await?;
        }
        shown.push((TableId::KEPT_READS, commit));
    }
    let (proof, mut rows) = (Proof { format: FORMAT, commits: store.commits().proofs(&shown).await? }, Files::new());
    let too_large = || {
        Error::exhausted(format!("The evidence of proposal {id} is too large for one file. Query it by evidence_rows."))
    };
    for chunk in proof.commits.iter().flat_map(|own| &own.chunks).filter(|chunk| chunk.is_open()) {
        rows.insert(rows_file(chunk), rows_of(context, chunk, head.commit).await?);
        if rows.values().map(Vec::len).sum::<usize>() > PROOF_BYTES_MAX {
            return Err(too_large());
        }
    }
    let last_erasure = store.head().definitions.last_erasure();
    if last_erasure > head.commit || store.removal().erased_through() < last_erasure {
        return Err(Error::new(
            ErrorKind::Conflict,
            "An erasure is under way. Try again once system.erasures shows it done.",
        ));
    }
    let (files, _) = files(&proof, &rows).map_err(|_| {
        Error::internal(format!("The rows of proposal {id} are not as their hashes say. Run asofdb verify."))
    })?;
    if files.values().map(|bytes| bytes.len() as u64).sum::<u64>() >= BYTES_MAX {
        return Err(too_large());
    }
    packed(&files).map_err(|cause| Error::internal(format!("Cannot pack the bundle: {cause}")))
}
