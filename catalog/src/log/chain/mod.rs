//! The hash chain. A commit's hash covers the hash before it, its entry, its definitions, and a digest of each *chunk* of its rows.
//!
//! A digest is salted. Erasure destroys the salt, which leaves the digest in the chain and makes it useless for guessing at
//! the values. The erasure's own commit then covers a new digest, of what remains.

pub(crate) mod digest;
pub mod proof;
pub(crate) mod statements;

use std::ops::Range;

use arrow::array::ArrayRef;
use blake3::{Hash, Hasher};

use super::CommitEntry;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::model::table::Table;
use digest::Digester;

const CHUNK_ROWS: i64 = 65_536;

/// Names the encoding, so that another can follow it.
const COMMIT_CONTEXT: &[u8] = b"asofdb commit 1";
const CHUNK_CONTEXT: &[u8] = b"asofdb rows 1";

pub(crate) type Salt = [u8; 16];

/// Consecutive rows of one write.
#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    pub table: TableId,
    pub first: Position,
    /// How many rows it had when it was written.
    pub span: i64,
    pub salt: Option<Salt>,
    pub digest: Hash,
}

fn salted(salt: &Salt, contents: Hash) -> Hash {
    Hasher::new().update(CHUNK_CONTEXT).update(salt).update(contents.as_bytes()).finalize()
}

impl Chunk {
    pub(crate) fn new(table: TableId, first: Position, span: i64, contents: Hash) -> Result<Self> {
        let mut salt = Salt::default();
        getrandom::fill(&mut salt).map_err(|cause| Error::internal(format!("There are no random numbers: {cause}")))?;
        Ok(Self { table, first, span, salt: Some(salt), digest: salted(&salt, contents) })
    }

    /// Just after its last row.
    pub(crate) fn end(&self) -> Position {
        Position { seq: self.first.seq + self.span, ..self.first }
    }

    pub(crate) fn has_contents(&self, contents: Hash) -> bool {
        self.salt.is_some_and(|salt| salted(&salt, contents) == self.digest)
    }
}

/// Cuts the rows of one write into chunks.
pub(crate) struct Chunker {
    table: TableId,
    columns: Vec<Column>,
    first_seq: i64,
    open: Option<(Digester, i64)>,
    chunks: Vec<Chunk>,
}

impl Chunker {
    pub(crate) fn new(table: &Table, first_seq: i64) -> Self {
        Self { table: table.id, columns: table.user_columns().to_vec(), first_seq, open: None, chunks: Vec::new() }
    }

    /// Takes the user's columns.
    pub(crate) fn add(&mut self, columns: &[ArrayRef], rows: usize) -> Result<()> {
        self.add_part(columns, 0..rows)
    }

    /// For the next write, once the last is finished.
    pub(crate) fn begin_at(&mut self, first_seq: i64) {
        self.first_seq = first_seq;
    }

    pub(crate) fn add_part(
        &mut self,
        columns: &[ArrayRef],
        Range { start: mut done, end: rows }: Range<usize>,
    ) -> Result<()> {
        while done < rows {
            let (digester, count) = self.open.get_or_insert_with(|| (Digester::new(&self.columns), 0));
            let (taken, seq) = ((rows - done).min((CHUNK_ROWS - *count) as usize), self.first_seq + *count);
            let part: Vec<ArrayRef> = columns.iter().map(|values| values.slice(done, taken)).collect();
            digester.add(&part, &(seq..seq + taken as i64).collect::<Vec<_>>())?;
            (done, *count) = (done + taken, *count + taken as i64);
            if *count == CHUNK_ROWS {
                self.close()?;
            }
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Some((digester, span)) = self.open.take() {
            self.chunks.push(Chunk::new(self.table, Position::new(0, self.first_seq), span, digester.finish())?);
            self.first_seq += span;
        }
        Ok(())
    }

    /// Gives the chunks. Their commit is 0 until the writer task numbers it.
    pub(crate) fn finish(&mut self) -> Result<Vec<Chunk>> {
        self.close().map(|()| std::mem::take(&mut self.chunks))
    }
}

/// What the first commit follows.
pub(crate) fn origin(first_admin_token: &str) -> Hash {
    blake3::hash(first_admin_token.as_bytes())
}

/// The hash of a commit. `definitions` are as the catalog stores them. `chunks` are the commit's own and those whose
/// digests it replaces, in the order of their rows.
pub(crate) fn link(previous: Hash, entry: &CommitEntry, definitions: &[String], chunks: &[Chunk]) -> Hash {
    fn number(bytes: &mut Vec<u8>, number: i64) {
        bytes.extend(number.to_le_bytes());
    }
    fn text(bytes: &mut Vec<u8>, text: &str) {
        number(bytes, text.len() as i64);
        bytes.extend(text.as_bytes());
    }
    let (CommitId(commit), bytes) = (entry.commit, &mut [COMMIT_CONTEXT, previous.as_bytes()].concat());
    let counts = [entry.tables.len(), definitions.len(), chunks.len()].map(|count| count as i64);
    for own in
        [commit, entry.time.0, entry.row_count, entry.imported_at.map_or(-1, |time| time.0)].into_iter().chain(counts)
    {
        number(bytes, own);
    }
    [&entry.actor, &entry.kind].into_iter().chain(definitions).for_each(|own| text(bytes, own));
    for (table, name) in &entry.tables {
        number(bytes, table.0);
        text(bytes, name);
    }
    for chunk in chunks {
        [chunk.table.0, chunk.first.commit.0, chunk.first.seq, chunk.span]
            .into_iter()
            .for_each(|own| number(bytes, own));
        bytes.extend(chunk.digest.as_bytes());
    }
    blake3::hash(bytes)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int64Array, StringArray};
    use arrow::datatypes::Field;

    use super::*;
    use crate::model::clock::Timestamp;

    fn contents(columns: &[ArrayRef], cut: usize) -> Hash {
        let fields = columns
            .iter()
            .zip(0..)
            .map(|(values, place)| Field::new(format!("c{place}"), values.data_type().clone(), true));
        let mut digester = Digester::new(&Column::from_fields(&fields.collect()).unwrap());
        for rows in [0..cut, cut..3] {
            let part: Vec<_> = columns.iter().map(|values| values.slice(rows.start, rows.len())).collect();
            digester.add(&part, &[0, 1, 2][rows]).unwrap();
        }
        digester.finish()
    }

    fn rows() -> [ArrayRef; 2] {
        [
            Arc::new(Int64Array::from(vec![Some(1), None, Some(-3)])),
            Arc::new(StringArray::from(vec!["a", "", "Zürich"])),
        ]
    }

    #[test]
    fn a_digest_does_not_depend_on_batches() {
        assert_eq!(contents(&rows(), 1), contents(&rows(), 2));
    }

    /// Stored chains were made so. A new value here needs a new context, beside the old one.
    #[test]
    fn the_encoding_is_that_of_the_first_format() {
        let (salt, table) = ([7; 16], TableId(4));
        let digest = salted(&salt, contents(&rows(), 1));
        let entry = CommitEntry {
            commit: CommitId(9),
            time: Timestamp(1_700_000_000_000_000),
            actor: "admin".to_owned(),
            kind: "insert".to_owned(),
            tables: vec![(table, "moves".to_owned())],
            row_count: 3,
            imported_at: None,
            hash: origin(""),
        };
        let chunk = Chunk { table, first: Position::new(9, 0), span: 3, salt: Some(salt), digest };
        let hash = link(origin("token"), &entry, &[r#"{"create_schema":"shop"}"#.to_owned()], &[chunk]);
        assert_eq!(
            [digest, hash].map(|hash| hash.to_string()),
            [
                "76db30de70241d31d4bbecf4101fe42edfbc7f4ee31f5705ab637e7784af5cca",
                "9802184e8785bf57a249d9e28331e9f1d9188967f4013b8a1bd9625f04fca2af"
            ]
        );
    }
}
