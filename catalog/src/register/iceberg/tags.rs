//! The files that hold a register's rows at a tag. It blocks.
//!
//! A snapshot made for a tag is followed by one on the main branch, even if that adds nothing, since some readers take
//! the newest snapshot for the present.

use std::sync::Arc;

use crate::disk::file::StoredFile;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::register::Register;
use crate::register::data_file::DataFile;
use crate::register::publish::Output;

/// A tag that the Iceberg metadata does not have yet, with the files that hold its rows.
pub(crate) struct NewTag {
    pub name: String,
    pub commit: CommitId,
    /// The definition at that commit.
    pub table: Arc<Table>,
    /// `None` if the tag has all the rows that are being published.
    pub files: Option<Vec<Arc<DataFile>>>,
    /// Whether the last of `files` was written just for this tag.
    has_own_file: bool,
    /// Rows have only ever been added, so a snapshot with as many rows has the same ones.
    pub is_told_by_count: bool,
}

impl NewTag {
    pub(crate) fn own_file(&self) -> Option<Arc<StoredFile>> {
        Some(self.files.as_ref().filter(|_| self.has_own_file)?.last()?.file.clone())
    }
}

impl Register {
    /// A file that also holds later rows is copied as far as the tag. `new` have the rows after `published`.
    pub(crate) fn new_tag(
        self: &Arc<Self>,
        (name, commit, table): (String, CommitId, Arc<Table>),
        (published, new): (CommitId, &[Arc<DataFile>]),
        output: &Output,
    ) -> Result<NewTag> {
        let reverts = self.reverts();
        if commit > published && reverts.values().all(|by| *by <= commit) {
            return Ok(NewTag { name, commit, table, files: None, has_own_file: false, is_told_by_count: false });
        }
        let mut files = self.files_that_count(commit);
        files.retain(|file| file.summary.first.commit <= commit);
        let straddling = files.pop_if(|file| file.summary.last.commit > commit);
        if let Some(file) = &straddling {
            files.extend(output.copy_part(self, file, CommitId::FIRST..=commit)?);
        }
        files.extend(new.iter().filter(|_| commit > published).cloned());
        let (has_own_file, is_told_by_count) = (straddling.is_some(), straddling.is_none() && reverts.is_empty());
        Ok(NewTag { name, commit, table, files: Some(files), has_own_file, is_told_by_count })
    }
}
