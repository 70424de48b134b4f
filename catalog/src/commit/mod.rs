//! The writer task: it checks each commit, numbers it, makes it durable, and then shows it to readers.

pub(crate) mod following;
pub(crate) mod group;
pub(crate) mod live;
pub(crate) mod requests;
pub(crate) mod writer;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::definitions::DefinitionChange;
use crate::model::clock::Timestamp;
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::Principal;
use crate::register::erase::Rewrite;
use crate::register::rows::Rows;
use crate::state::history::History;

/// Changes that happen together or not at all.
pub struct Commit {
    /// Who commits, with the rights that the changes were checked against. `None` is the server.
    pub actor: Option<Arc<Principal>>,
    pub kind: &'static str,
    pub changes: Vec<Change>,
    /// The commit fails when any of this has changed.
    pub reads: Vec<ReadSet>,
    /// The commit's time, which only an import may choose.
    pub at: Option<Timestamp>,
}

/// One part of a commit.
pub enum Change {
    Define(DefinitionChange),
    /// Creates or replaces a state table whose history has been built already.
    DefineState(DefinitionChange, Arc<History>),
    Append(Rows),
    /// The files that an erasure or a retirement in the same commit replaces.
    Rewrite(Box<Rewrite>),
}

/// What a serializable script read, and at which commit.
#[derive(Default)]
pub struct ReadSet {
    pub at: CommitId,
    pub tables: BTreeSet<TableId>,
    /// Tables of which only the definition counts.
    pub definitions: BTreeSet<TableId>,
    /// It read something that every commit changes.
    pub everything: bool,
}
