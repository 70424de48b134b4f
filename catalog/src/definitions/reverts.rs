//! Commits whose rows no longer count.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Definitions;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::Table;

const REASON_BYTES_MAX: usize = 1 << 10;

/// From the commit that holds this on, the rows that an earlier one gave these registers do not count.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revert {
    pub commit: CommitId,
    pub tables: Vec<TableId>,
    pub reason: String,
}

impl Definitions {
    /// Oldest first, each with the commit that made it.
    pub fn reverts(&self) -> &[(CommitId, Revert)] {
        &self.reverts
    }

    pub fn reverted_by(&self, commit: CommitId) -> Option<CommitId> {
        self.reverts.iter().find(|(_, revert)| revert.commit == commit).map(|(by, _)| *by)
    }

    /// The register, and all that goes into the same state tables.
    fn merged_with(&self, register: TableId) -> BTreeSet<TableId> {
        let others = self.derived_from(register).flat_map(|(_, table)| self.ancestry(table, CommitId::LATEST));
        others.chain([register]).collect()
    }

    /// A revert after `horizon` of a commit up to it, which a base at that horizon would hold for good. Gives both commits.
    pub(crate) fn revert_across(&self, register: TableId, horizon: CommitId) -> Option<(CommitId, CommitId)> {
        let across = self.reverts.iter().filter(|(by, revert)| revert.commit <= horizon && horizon < *by);
        let mut bearing =
            across.filter(|(_, revert)| self.merged_with(register).iter().any(|id| revert.tables.contains(id)));
        bearing.next().map(|(by, revert)| (*by, revert.commit))
    }

    pub(super) fn check_revert(&self, Revert { commit, tables, reason }: &Revert) -> Result<()> {
        let refuse = |why: String| {
            Err(Error::new(ErrorKind::Precondition, format!("Commit {commit} cannot be reverted: {why}.")))
        };
        if reason.trim().is_empty() || reason.len() > REASON_BYTES_MAX {
            return Err(Error::invalid(format!("A revert needs a reason of up to {REASON_BYTES_MAX} bytes.")));
        } else if let Some(by) = self.reverted_by(*commit) {
            return refuse(format!("commit {by} has done that"));
        } else if tables.is_empty() {
            return refuse("it wrote no rows to a register that still exists".to_owned());
        }
        for id in tables {
            let table = self.live(*id)?;
            let is_retired = |other: &TableId| {
                self.version(*other, CommitId::LATEST).is_some_and(|(_, other)| self.horizon(other) >= *commit)
            };
            let source =
                self.source_of(*id).map(|(name, _)| name).or(self.sources_feeding(*id).next().map(|(name, _)| name));
            if id.is_trail() {
                return refuse("it wrote to the decision trail, which is kept for good".to_owned());
            } else if let Some(source) = source {
                return refuse(format!("{} follows the source {source}. Mend the rows there", table.name));
            } else if table.rules().is_some_and(|rules| !rules.requires_approval.is_empty()) {
                return refuse(format!("{} requires approval. Propose a correcting event", table.name));
            } else if self.merged_with(*id).iter().any(is_retired) {
                return refuse(format!("it is retired from {}, or from state that is derived from that", table.name));
            }
        }
        Ok(())
    }

    /// Refuses rows that were made for `written`, or checked for repeats at `checked`, if that no longer suffices.
    pub(crate) fn check_takes_rows(&self, written: &Table, checked: Option<CommitId>) -> Result<()> {
        let needs = |table: &Table| table.rules().map(|rules| (rules.valid_time, rules.converted.len()));
        let is_freed = |checked| self.reverts.iter().any(|(by, own)| *by > checked && own.tables.contains(&written.id));
        if needs(self.live(written.id)?) != needs(written) || checked.is_some_and(is_freed) {
            let message =
                format!("{} changed while this write ran. Nothing was committed: send it again.", written.name);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }
}
