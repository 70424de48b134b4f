//! The files that hold a register's rows at a tag. It blocks.
//!
//! A snapshot made for a tag is followed by one on the main branch, even if that adds nothing, since some readers take
//! the newest snapshot for the present.

use std::sync::Arc;

use arrow::array::RecordBatch;

use crate::disk::file::StoredFile;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::register::data_file::DataFile;
use crate::register::publish::Output;
use crate::register::written::file_rows;
use crate::register::{Register, positions};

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
}

impl NewTag {
    pub(crate) fn own_file(&self) -> Option<Arc<StoredFile>> {
        Some(self.files.as_ref().filter(|_| self.has_own_file)?.last()?.file.clone())
    }
}

impl Register {
    /// A file that also holds later rows is copied as far as the tag.
    pub(crate) fn new_tag(
        self: &Arc<Self>,
        (name, commit, table): (String, CommitId, Arc<Table>),
        published: CommitId,
        output: &Output,
    ) -> Result<NewTag> {
        if commit > published {
            return Ok(NewTag { name, commit, table, files: None, has_own_file: false });
        }
        let mut files = self.files().to_vec();
        files.retain(|file| file.summary.first.commit <= commit);
        let straddling = files.pop_if(|file| file.summary.last.commit > commit);
        if let Some(file) = &straddling {
            let written = self.definition(file.summary.revision)?;
            let early =
                |batch: RecordBatch| batch.slice(0, positions(&batch).0.partition_point(|own| *own <= commit.0));
            let batches = file_rows(file, &written)?.map(|batch| batch.map(early));
            files.extend(output.write_rows(
                &written,
                batches.take_while(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)),
            )?);
        }
        Ok(NewTag { name, commit, table, files: Some(files), has_own_file: straddling.is_some() })
    }
}
