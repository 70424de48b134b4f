//! The files that each register has had, so that none of them counts twice by accident.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Definitions;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};

const NAME_BYTES_MAX: usize = 1024;

/// One file, as the client that read it describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoadedFile {
    /// Without its folder.
    pub name: String,
    /// BLAKE3 of its contents, in hexadecimal.
    pub digest: String,
}

/// The files whose rows a commit adds to one register.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    pub table: TableId,
    pub files: Vec<LoadedFile>,
    /// The register may have had them already.
    pub may_repeat: bool,
}

/// One register's, in the order of their commits.
pub(super) type Loads = Arc<Vec<(CommitId, Arc<Load>)>>;

impl LoadedFile {
    fn check(&self) -> Result<()> {
        let is_digest = blake3::Hash::from_hex(&self.digest).is_ok_and(|own| own.to_hex().as_str() == self.digest);
        if is_digest && self.name.len() <= NAME_BYTES_MAX && !self.name.contains(char::is_control) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "A file needs a name of up to {NAME_BYTES_MAX} bytes with no control characters, and a digest of 64 hexadecimal digits in lower case."
        )))
    }
}

impl Definitions {
    fn loads_of(&self, table: TableId) -> &[(CommitId, Arc<Load>)] {
        self.loads.get(&table).map_or(&[], |loads| loads.as_slice())
    }

    /// The files that one commit loaded into a register.
    pub fn files_loaded(&self, table: TableId, commit: CommitId) -> impl Iterator<Item = &LoadedFile> {
        let loads = self.loads_of(table);
        let from_commit = loads[loads.partition_point(|(own, _)| *own < commit)..].iter();
        from_commit.take_while(move |(own, _)| *own == commit).flat_map(|(_, load)| &load.files)
    }

    pub(super) fn check_load(&self, load: &Load) -> Result<()> {
        let register = self.live(load.table)?;
        load.files.iter().try_for_each(LoadedFile::check)?;
        // Event ids drop repeated rows one by one.
        if load.may_repeat || register.event_id().is_some() {
            return Ok(());
        }
        let mut names = HashMap::new();
        for LoadedFile { name, digest } in &load.files {
            if let Some(first) = names.insert(digest, name) {
                return Err(Error::invalid(format!(
                    "{first} and {name} have the same contents, so their rows would count twice. Leave one out."
                )));
            }
        }
        let repeat = self.loads_of(load.table).iter().rev().find_map(|(commit, earlier)| {
            let name = earlier.files.iter().find_map(|file| names.get(&file.digest))?;
            self.reverted_by(*commit).is_none().then_some((name, *commit))
        });
        let Some((name, commit)) = repeat else { return Ok(()) };
        let message = format!(
            "{name}: {} got the same contents in commit {commit}, so its rows would count twice. Nothing was loaded. If they should, give --again.",
            register.name
        );
        Err(Error::new(ErrorKind::AlreadyExists, message))
    }

    pub(super) fn replay_load(&mut self, commit: CommitId, load: &Arc<Load>) {
        Arc::make_mut(self.loads.entry(load.table).or_default()).push((commit, load.clone()));
    }
}
