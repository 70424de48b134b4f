//! The writer task: it checks each commit, numbers it, makes it durable, and then shows it to readers.

pub(crate) mod following;
pub(crate) mod group;
pub(crate) mod live;
pub(crate) mod requests;
mod series;
pub(crate) mod writer;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::definitions::DefinitionChange;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind};
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::Principal;
use crate::register::rewrite::Rewrite;
use crate::register::rows::Rows;
use crate::register::series::SeriesRows;
use crate::scan::read_log::KeysRead;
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
    Advance(Advance),
    /// Makes this so many commits, which have these rows and nothing else. They share one `Advance`.
    Series(usize, Vec<SeriesRows>),
}

/// Moves a source on. By itself it makes no commit.
///
/// It fails unless the source stands at `from`, so many can be under way, and none is taken twice or after a failed one.
pub struct Advance {
    pub source: String,
    /// The commit of the settings that the sender follows.
    pub revision: CommitId,
    pub from: String,
    pub to: String,
    /// No table has changed unseen up to here.
    pub is_checked: bool,
    pub current_at: Timestamp,
}

/// What a commit read, and at which commit.
#[derive(Default)]
pub struct ReadSet {
    pub at: CommitId,
    pub tables: BTreeSet<TableId>,
    /// Tables of which only the definition counts.
    pub definitions: BTreeSet<TableId>,
    /// It read something that every commit changes.
    pub everything: bool,
    /// It copies rows into the trail, which an erasure since then would have missed.
    pub erasures: bool,
    /// A kind of proposal, and the commit since which its definition must not have changed.
    pub kind: Option<(String, CommitId)>,
    /// State tables of which only these keys count. They are checked before the commit reaches the writer task.
    pub keys: Vec<KeysRead>,
}

impl ReadSet {
    pub(crate) fn conflict(&self, what: &str) -> Error {
        let message =
            format!("{what} changed after commit {}, which this statement read. Nothing was committed.", self.at);
        Error::new(ErrorKind::Conflict, message)
    }
}
