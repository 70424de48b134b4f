//! The statements that store and read the hash chain.

use std::collections::BTreeMap;

use blake3::Hash;

use super::{Chunk, origin};
use crate::log::open::Database;
use crate::log::script::Script;
use crate::log::sql::values;
use crate::model::error::Result;
use crate::model::ids::{CommitId, Position, TableId};

type StoredChunk = (i64, i64, i64, i64, i64, Option<Vec<u8>>, Vec<u8>);

/// Reads a stored hash. Bytes of the wrong length give a hash that matches nothing, so the damage shows as a mismatch.
pub(crate) fn hash_of(bytes: &[u8]) -> Hash {
    Hash::from_slice(bytes).unwrap_or_else(|_| blake3::hash(bytes))
}

/// Decodes a row of `digests`, and gives the chunk with the commit whose hash covers it.
fn chunk((commit, seq, replaced_in, table, span, salt, digest): StoredChunk) -> (CommitId, Chunk) {
    let (first, salt) = (Position::new(commit, seq), salt.and_then(|salt| salt.try_into().ok()));
    (CommitId(commit.max(replaced_in)), Chunk { table: TableId(table), first, span, salt, digest: hash_of(&digest) })
}

impl Database {
    /// `None` if the commit is missing.
    pub(crate) async fn hash(&self, commit: CommitId) -> Result<Option<Hash>> {
        if commit.0 == 0 {
            return Ok(Some(origin(&self.first_admin_token().await?)));
        }
        let found = self.readers.column::<Vec<u8>>("SELECT hash FROM commits WHERE commit_id = $1", values![commit.0]);
        Ok(found.await?.pop().as_deref().map(hash_of))
    }

    /// The definitions and the chunks that the hash of each commit covers.
    pub(crate) async fn covered(
        &self,
        first: CommitId,
        last: CommitId,
    ) -> Result<BTreeMap<CommitId, (Vec<String>, Vec<Chunk>)>> {
        let mut covered = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        let sql =
            "SELECT commit_id, change FROM definitions WHERE commit_id BETWEEN $1 AND $2 ORDER BY commit_id, ordinal";
        for (commit, change) in self.readers.rows(sql, values![first.0, last.0]).await? {
            covered.entry(CommitId(commit)).or_default().0.push(change);
        }
        let sql = "SELECT * FROM digests WHERE commit_id BETWEEN $1 AND $2 AND replaced_in = 0
            UNION ALL SELECT * FROM digests WHERE replaced_in > 0 AND replaced_in BETWEEN $1 AND $2 ORDER BY 1, 2";
        for (commit, chunk) in self.readers.rows(sql, values![first.0, last.0]).await?.into_iter().map(chunk) {
            covered.entry(commit).or_default().1.push(chunk);
        }
        Ok(covered)
    }

    /// The commits from `first` to `last` that the index `table_commits` lists for a table.
    pub(crate) async fn table_commits(&self, table: TableId, first: CommitId, last: CommitId) -> Result<Vec<i64>> {
        let sql = "SELECT commit_id FROM table_commits WHERE table_id = $1 AND commit_id BETWEEN $2 AND $3";
        self.readers.column(sql, values![table.0, first.0, last.0]).await
    }

    /// A register's chunks in some commits, each with the latest digest that the chain up to `head` covers.
    pub(crate) async fn chunks(
        &self,
        table: TableId,
        (first, last): (CommitId, CommitId),
        head: CommitId,
    ) -> Result<Vec<Chunk>> {
        let sql = "SELECT * FROM digests WHERE table_id = $1 AND commit_id BETWEEN $2 AND $3
            AND (replaced_in = 0 OR replaced_in BETWEEN commit_id + 1 AND $4)";
        let mut stored: Vec<StoredChunk> = self.readers.rows(sql, values![table.0, first.0, last.0, head.0]).await?;
        stored.sort_by_key(|(commit, seq, replaced_in, ..)| (*commit, *seq, -replaced_in));
        stored.dedup_by_key(|(commit, seq, ..)| (*commit, *seq));
        Ok(stored.into_iter().map(|stored| chunk(stored).1).collect())
    }
}

pub(crate) fn write_chunk(script: &mut Script, commit: CommitId, chunk: &Chunk) {
    let Position { commit: own, seq } = chunk.first;
    let (replaced_in, salt) = (if own == commit { 0 } else { commit.0 }, chunk.salt.as_ref().map(|salt| &salt[..]));
    let row = values![own.0, seq, replaced_in, chunk.table.0, chunk.span, salt, &chunk.digest.as_bytes()[..]];
    if own == commit {
        return script.add_row("digests", row);
    }
    script.add("UPDATE digests SET salt = NULL WHERE commit_id = $1 AND first_seq = $2", values![own.0, seq]);
    script.add("INSERT INTO digests VALUES ($1, $2, $3, $4, $5, $6, $7)", row);
}

pub(crate) fn destroy_salts(script: &mut Script, table: TableId, through: CommitId) {
    let sql = "UPDATE digests SET salt = NULL WHERE commit_id <= $2 AND table_id = $1 AND salt IS NOT NULL";
    script.add(sql, values![table.0, through.0]);
}
