//! What an admin has declared of one kind of proposal.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Definitions;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, FieldId, TableId};
use crate::model::rights::{Identity, Principal};
use crate::model::table::BoundQuery;

/// The kind of every proposed change of definitions.
pub const CHANGE: &str = "change";

/// One definition of a kind of proposal. Its queries can name the columns as `payload.column`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProposalKind {
    pub columns: Vec<Column>,
    /// Of times in a payload that have no offset.
    pub time_zone: String,
    pub creator: Identity,
    pub holds_while: Option<BoundQuery>,
    /// `SELECT` of the number of people who must approve.
    pub approvals: Option<BoundQuery>,
    /// `SELECT` of an interval.
    pub valid_for: Option<BoundQuery>,
    pub carry_out: Option<Insertion>,
}

/// The insert that a kind's last approval runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Insertion {
    pub register: TableId,
    /// The register's field for each column of the query.
    pub fields: Vec<FieldId>,
    pub query: BoundQuery,
}

impl ProposalKind {
    pub fn queries(&self) -> impl Iterator<Item = &BoundQuery> {
        let insertion = self.carry_out.iter().map(|insertion| &insertion.query);
        [&self.holds_while, &self.approvals, &self.valid_for].into_iter().flatten().chain(insertion)
    }

    pub(super) fn queries_mut(&mut self) -> impl Iterator<Item = &mut BoundQuery> {
        let insertion = self.carry_out.iter_mut().map(|insertion| &mut insertion.query);
        [&mut self.holds_while, &mut self.approvals, &mut self.valid_for].into_iter().flatten().chain(insertion)
    }

    /// Those that it names.
    pub fn tables(&self) -> impl Iterator<Item = TableId> {
        let read = self.queries().flat_map(|query| &query.tables).map(|(_, id)| *id);
        read.chain(self.carry_out.iter().map(|insertion| insertion.register))
    }
}

impl Definitions {
    pub fn proposal_kind(&self, name: &str, at: CommitId) -> Option<&Arc<ProposalKind>> {
        self.proposal_kinds.get(name)?.at(at)
    }

    pub fn proposal_kinds(&self, at: CommitId) -> impl Iterator<Item = (&str, &Arc<ProposalKind>)> {
        self.proposal_kinds.iter().filter_map(move |(name, versions)| Some((name.as_str(), versions.at(at)?)))
    }

    /// Whose rights a kind's queries have: those of whoever defined it last, so an admin can take over the kind of one who
    /// has left.
    pub fn owner_of_kind(&self, name: &str) -> Option<&Arc<Principal>> {
        let last = self.proposal_kinds.get(name)?.0.iter().rev().find_map(|(_, kind)| kind.as_ref())?;
        self.access.current(&last.creator)
    }

    /// Refuses rows for a register that only approvals may write to. `approved` is the kind whose insert gave them.
    pub fn check_approved(&self, register: TableId, approved: Option<&str>) -> Result<()> {
        let table = self.live(register)?;
        match table.rules().map_or(&[][..], |rules| &rules.requires_approval) {
            kinds if kinds.is_empty() || kinds.iter().any(|kind| Some(kind.as_str()) == approved) => Ok(()),
            kinds => Err(Error::denied(format!(
                "{} requires approval, and takes rows only from proposals of the kind '{}'. Propose one.",
                table.name,
                kinds.join("' or '")
            ))),
        }
    }
}
