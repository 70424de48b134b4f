//! One decision as a file for an outsider: a page to read, the rows, and proof that ties them to the hashes of commits.
//!
//! The proof is the trail's own rows, with all else that their commits' hashes are made from. Every other file is made from
//! the proof. So checking a bundle is checking the proof, making the files again, and comparing.

mod case;
pub(crate) mod export;
mod page;

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Write};

use arrow::json::writer::LineDelimited;
use asofdb_catalog::log::chain::proof::{ChunkProof, CommitProof};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::json_rows::row_writer;
use blake3::Hash;
use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;
use zip::{DateTime, ZipArchive, ZipWriter};

use self::case::Case;

/// Any change to a file that is made from the proof needs a new number, and the old way kept for checking.
const FORMAT: u32 = 1;
const PROOF_FILE: &str = "proof/commits.json";
const SEAL_BYTES: usize = 2 * blake3::OUT_LEN;
/// Of all files, unpacked.
pub const BYTES_MAX: u64 = 1 << 30;

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Proof {
    format: u32,
    commits: Vec<CommitProof>,
}

/// What a bundle has been found to prove.
pub struct Proven {
    pub proposal_id: i64,
    pub hashes: Vec<(CommitId, Hash)>,
}

fn rows_file(chunk: &ChunkProof) -> String {
    format!("proof/rows-{}-{}.arrows", chunk.commit, chunk.first_seq)
}

fn wrong(problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("The bundle has been changed or damaged: {problem}."))
}

/// All files of a bundle, from its proof and the files of rows among `given`.
fn files(proof: &Proof, given: &Files) -> Result<(Files, Proven)> {
    let (case, mut files) = (Case::proven_by(proof, given)?, Files::new());
    files.insert(PROOF_FILE.to_owned(), serde_json::to_vec_pretty(proof)?);
    let chunks = proof.commits.iter().flat_map(|commit| &commit.chunks).filter(|chunk| chunk.is_open());
    files.extend(chunks.map(rows_file).filter_map(|name| Some((name.clone(), given.get(&name)?.clone()))));
    for (position, read) in (1..).zip(&case.reads) {
        for (when, kept) in [("seen", Some(&read.sent)), ("at-decision", read.at_decision())] {
            let Some((_, batches)) = kept.and_then(|kept| kept.rows.as_ref()) else { continue };
            let mut writer = row_writer().build::<_, LineDelimited>(Vec::new());
            batches.iter().try_for_each(|batch| writer.write(batch))?;
            files.insert(format!("read-{position}-{when}.jsonl"), writer.into_inner());
        }
    }
    files.insert("decision.html".to_owned(), page::page(&case)?.into_string().into());
    let hashes = case.commits.iter().map(|(commit, hash)| (commit.commit, *hash)).collect();
    Ok((files, Proven { proposal_id: case.proposal_id, hashes }))
}

/// The archive ends in a comment, which is the hash of all bytes before it. That covers those which belong to no file.
fn packed(files: &Files) -> zip::result::ZipResult<Vec<u8>> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    archive.set_comment("0".repeat(SEAL_BYTES))?;
    for (name, bytes) in files {
        archive.start_file(name, SimpleFileOptions::default().last_modified_time(DateTime::default()))?;
        archive.write_all(bytes)?;
    }
    let mut bytes = archive.finish()?.into_inner();
    bytes.truncate(bytes.len() - SEAL_BYTES);
    bytes.extend(blake3::hash(&bytes).to_hex().bytes());
    Ok(bytes)
}

fn unpacked(bytes: &[u8]) -> Result<Files> {
    let (mut archive, mut files, mut room) =
        (ZipArchive::new(Cursor::new(bytes)).map_err(wrong)?, Files::new(), BYTES_MAX);
    for place in 0..archive.len() {
        let (file, mut contents) = (archive.by_index(place).map_err(wrong)?, Vec::new());
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        room -= file.take(room).read_to_end(&mut contents).map_err(wrong)? as u64;
        if room == 0 {
            return Err(wrong(format!("it unpacks to more than {} MiB", BYTES_MAX >> 20)));
        }
        files.insert(name, contents);
    }
    // Of two files with one name, a reader might be shown the one that is not checked.
    let count = bytes.len().checked_sub(SEAL_BYTES + 12).and_then(|place| bytes[place..].first_chunk().copied());
    if count.map(u16::from_le_bytes) != u16::try_from(files.len()).ok() {
        return Err(wrong("it has two files of one name"));
    }
    Ok(files)
}

/// Checks every byte of a bundle. Whether its hashes are those of the real database is for the caller to find out.
pub fn verify(bytes: &[u8]) -> Result<Proven> {
    let (sealed, seal) = bytes.split_at(bytes.len().saturating_sub(SEAL_BYTES));
    if blake3::hash(sealed).to_hex().as_bytes() != seal {
        return Err(Error::invalid("The file has been changed or damaged, or is not from asofdb export-decision."));
    }
    let given = unpacked(bytes)?;
    let proof = given.get(PROOF_FILE).ok_or_else(|| wrong(format!("it lacks {PROOF_FILE}")))?;
    let proof: Proof = serde_json::from_slice(proof).map_err(wrong)?;
    if proof.format != FORMAT {
        return Err(Error::unsupported(format!(
            "The bundle has format {}. Check it with a later asofdb.",
            proof.format
        )));
    }
    let (made, proven) = files(&proof, &given)?;
    match made.keys().chain(given.keys()).find(|name| made.get(*name) != given.get(*name)) {
        Some(name) => Err(wrong(format!("{name} is not what the proof gives"))),
        None => Ok(proven),
    }
}
