//! Shows to one who has no database that some rows are those of a commit, and nothing of its other rows.

use arrow::array::ArrayRef;
use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::digest::Digester;
use super::{Chunk, Salt, link};
use crate::log::CommitEntry;
use crate::log::open::Database;
use crate::model::clock::Timestamp;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position, TableId};

/// All that a commit's hash is made from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommitProof {
    pub commit: CommitId,
    pub time: Timestamp,
    pub actor: String,
    pub kind: String,
    tables: Vec<(TableId, String)>,
    row_count: i64,
    imported_at: Option<Timestamp>,
    previous_hash: String,
    definitions: Vec<String>,
    pub chunks: Vec<ChunkProof>,
}

/// Consecutive rows of one write. Without its salt, the digest says nothing of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChunkProof {
    pub table: TableId,
    /// The commit that wrote the rows. After an erasure, a later one covers them.
    pub commit: CommitId,
    pub first_seq: i64,
    pub span: i64,
    digest: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    salt: Option<Salt>,
}

fn hash_in(text: &str) -> Result<Hash> {
    let hash = Hash::from_hex(text).ok().filter(|hash| hash.to_hex().as_str() == text);
    hash.ok_or_else(|| Error::invalid("A hash is not 64 hexadecimal digits."))
}

impl ChunkProof {
    fn chunk(&self) -> Result<Chunk> {
        let Self { table, span, salt, .. } = *self;
        let first = Position { commit: self.commit, seq: self.first_seq };
        Ok(Chunk { table, first, span, salt, digest: hash_in(&self.digest)? })
    }

    pub fn is_open(&self) -> bool {
        self.salt.is_some()
    }

    /// Whether these are all of its rows. `values` must begin with those of `columns`, in their stored types.
    pub fn has_rows(&self, columns: &[Column], values: &[ArrayRef]) -> Result<bool> {
        let (mut digester, count) = (Digester::new(columns), values.first().map_or(0, |own| own.len()));
        digester.add(values, &(0..count as i64).map(|row| self.first_seq.wrapping_add(row)).collect::<Vec<_>>())?;
        Ok(self.chunk()?.has_contents(digester.finish()))
    }
}

impl CommitProof {
    pub fn hash(&self) -> Result<Hash> {
        let Self { commit, time, actor, kind, tables, row_count, imported_at, .. } = self.clone();
        let previous = hash_in(&self.previous_hash)?;
        let entry = CommitEntry { commit, time, actor, kind, tables, row_count, imported_at, hash: previous };
        let chunks = self.chunks.iter().map(ChunkProof::chunk).collect::<Result<Vec<_>>>()?;
        Ok(link(previous, &entry, &self.definitions, &chunks))
    }
}

impl Database {
    /// Only the chunks that `is_shown` picks, by their table and the commit that wrote them, have their salts.
    pub(crate) async fn proof(
        &self,
        commit: CommitId,
        is_shown: impl Fn(TableId, CommitId) -> bool,
    ) -> Result<CommitProof> {
        let damaged = || Error::internal(format!("Commit {commit} is not as its hash says. Run asofdb verify."));
        let CommitEntry { time, actor, kind, tables, row_count, imported_at, hash, .. } =
            self.commits(commit, commit).await?.pop().ok_or_else(damaged)?;
        let previous_hash = self.hash(commit.previous()).await?.ok_or_else(damaged)?.to_string();
        let (definitions, chunks) = self.covered(commit, commit).await?.remove(&commit).unwrap_or_default();
        let shown = |Chunk { table, first, span, salt, digest }| ChunkProof {
            table,
            commit: first.commit,
            first_seq: first.seq,
            span,
            digest: digest.to_string(),
            salt: salt.filter(|_| is_shown(table, first.commit)),
        };
        let chunks = chunks.into_iter().map(shown).collect();
        let proof = CommitProof {
            commit,
            time,
            actor,
            kind,
            tables,
            row_count,
            imported_at,
            previous_hash,
            definitions,
            chunks,
        };
        if proof.hash()? == hash { Ok(proof) } else { Err(damaged()) }
    }

    /// The erasures whose hashes cover what is left of some of a commit's rows in a table.
    pub(crate) async fn covering(&self, table: TableId, commit: CommitId) -> Result<Vec<CommitId>> {
        let sql = "SELECT replaced_in FROM digests WHERE table_id = $1 AND commit_id = $2 AND replaced_in > 0 AND salt IS NOT NULL";
        let commits: Vec<i64> = self.readers.column(sql, crate::log::sql::values![table.0, commit.0]).await?;
        Ok(commits.into_iter().map(CommitId).collect())
    }
}
