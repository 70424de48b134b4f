//! Rows that count only up to the commit that reverted them.
//!
//! A revert gives them files of their own. A scan then leaves out whole files, and so do the open formats.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::data_file::DataFile;
use super::event_ids::hash::hash_rows;
use super::output::Output;
use super::publish::RegisterContext;
use super::rewrite::{Draft, Purpose};
use super::written::file_rows;
use super::{Contents, Register};
use crate::definitions::Definitions;
use crate::model::error::Result;
use crate::model::ids::{CommitId, TableId};

impl Contents {
    pub(super) fn follow_reverts(&mut self, register: TableId, definitions: &Definitions) {
        let own = definitions.reverts().iter().filter(|(_, revert)| revert.tables.contains(&register));
        self.reverts = Arc::new(own.map(|(by, revert)| (revert.commit, *by)).collect());
    }

    /// Tells whether the rows of a published file count at a commit.
    pub(super) fn counts_at(&self, at: CommitId) -> impl Fn(&DataFile) -> bool + use<> {
        let reverts = self.reverts.clone();
        move |data| reverts.get(&data.summary.first.commit).is_none_or(|by| *by > at)
    }

    pub(super) fn files_that_count(&self, at: CommitId) -> Vec<Arc<DataFile>> {
        let counts = self.counts_at(at);
        self.files.iter().filter(|data| counts(data)).cloned().collect()
    }
}

impl Register {
    /// Each commit whose rows were reverted, and the commit that did so.
    pub(crate) fn reverts(&self) -> Arc<BTreeMap<CommitId, CommitId>> {
        self.contents.lock().reverts.clone()
    }

    /// The rows of `commit` must be published. It blocks.
    pub(crate) fn draft_revert(&self, commit: CommitId, context: &RegisterContext) -> Result<Draft> {
        let holds = |data: &&Arc<DataFile>| (data.summary.first.commit..=data.summary.last.commit).contains(&commit);
        let removed = self.files().iter().filter(holds).cloned().collect();
        let mut draft = Draft { purpose: Purpose::Revert, removed, ..Draft::default() };
        let output = Output::new(context, self)?;
        for file in &draft.removed {
            if file.summary.first.commit == file.summary.last.commit {
                draft.set_aside.push(file.clone());
                continue;
            }
            draft.set_aside.extend(output.copy_part(self, file, commit..=commit)?);
            for others in [CommitId::FIRST..=commit.previous(), commit.next()..=CommitId::LATEST] {
                draft.added.extend(output.copy_part(self, file, others)?);
            }
        }
        for file in &draft.set_aside {
            let table = self.definition_of(file)?;
            let Some(id) = table.event_id() else { break };
            for batch in file_rows(file, &table)? {
                let probes = hash_rows(&table, id, &batch?.columns()[..table.user_columns().len()], &[])?;
                draft.ids.extend(probes.iter().map(|probe| probe.entry.id));
            }
        }
        Ok(draft)
    }
}
