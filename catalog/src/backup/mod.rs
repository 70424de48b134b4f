//! A backup is a data folder: a copy of the catalog at one commit, and the files that it names.
//!
//! The client sends a `BackupRequest`. The server answers with a `Manifest`, and then with each file that the client lacks,
//! in pieces that begin with its checksum. `store::backup` sends them, and `receive` puts them in place.

pub mod receive;
pub mod restore;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::ids::CommitId;

/// A BLAKE3 hash, as hexadecimal digits.
pub(crate) type Checksum = String;
pub(crate) const CHECKSUM_BYTES: usize = 2 * blake3::OUT_LEN;

/// What the folder of a backup has already.
#[derive(Serialize, Deserialize)]
pub struct BackupRequest {
    /// The newest commit of the backup that is to be replaced, and its hash.
    pub(crate) head: Option<(CommitId, Checksum)>,
    pub(crate) present: BTreeSet<Checksum>,
}

/// What a backup consists of. The server sends it first.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub commit: CommitId,
    pub hash: Checksum,
    pub catalog: Checksum,
    /// By path under the warehouse.
    pub files: BTreeMap<String, Checksum>,
    /// Of the files that follow.
    pub bytes: u64,
}
