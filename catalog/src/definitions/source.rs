//! Sources: the outside databases and topics that are followed, their tables here, and the commits at which those are not known.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Definitions, Versions};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, FieldId, TableId};
use crate::model::table::{Freshness, TableName};

/// What a followed register has after the source's own columns: what happened to the row, and when.
pub const OPERATION_COLUMN: &str = "_op";
pub const SOURCE_TIME_COLUMN: &str = "_source_time";

/// One table of a source, or all of a schema.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    pub schema: String,
    pub table: Option<String>,
}

impl Pattern {
    pub fn matches(&self, name: &TableName) -> bool {
        self.schema == name.schema && self.table.as_ref().is_none_or(|table| *table == name.table)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.table {
            Some(table) => TableName { schema: self.schema.clone(), table: table.clone() }.fmt(f),
            None => write!(f, "{}.*", datafusion::common::utils::quote_identifier(&self.schema)),
        }
    }
}

/// A topic of Kafka, and the register that takes its records.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topic {
    pub name: String,
    pub register: TableId,
    /// Those that only its connector knows.
    pub options: BTreeMap<String, String>,
    /// Records that were deleted unread by this commit are given up.
    pub gaps_accepted_at: CommitId,
}

/// What an admin has said of a source. It holds no password.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Random. It names what the source keeps for us, and the file with the password.
    pub id: String,
    /// For a topic, its brokers.
    pub url: String,
    /// `None` for a database.
    pub topic: Option<Topic>,
    pub password_variable: Option<String>,
    /// How far it may lag before the check of a proposal's evidence counts as blind.
    pub freshness: Freshness,
    /// Whether a table that no choice names is wanted.
    pub wants_all: bool,
    /// Tables that are wanted, or not. The last that matches counts.
    pub choices: Vec<(Pattern, bool)>,
    /// Those of which only the inserts are followed, with no state table.
    pub register_only: Vec<Pattern>,
    pub is_paused: bool,
    /// A backup that has this commit does not follow the source.
    pub resumed_at: CommitId,
}

impl Settings {
    pub fn wants(&self, name: &TableName) -> bool {
        self.choices.iter().rfind(|(pattern, _)| pattern.matches(name)).map_or(self.wants_all, |(_, wants)| *wants)
    }

    pub fn is_register_only(&self, name: &TableName) -> bool {
        self.register_only.iter().any(|pattern| pattern.matches(name))
    }
}

/// Where one table of a source goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Followed {
    pub register: TableId,
    pub state: Option<TableId>,
    /// The register's field for each column of the source. It also keeps those that the source had earlier.
    pub fields: Vec<FieldId>,
    /// Places in `fields`. A table that goes into a register alone may have none.
    pub key: Vec<usize>,
    pub is_register_only: bool,
    /// Events up to this commit had another key or, where there is none, other columns.
    pub keyed_since: CommitId,
    /// What the connector last knew of the table.
    pub notes: serde_json::Value,
    /// It is no longer followed. The record stays, so that following it again goes on in the same tables.
    pub is_released: bool,
}

/// One change of a source.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum SourceChange {
    Set(Arc<Settings>),
    Drop,
    Follow(TableName, Arc<Followed>),
    /// From the commit after `after`, the register lacks changes of its table. `why` ends a sentence that begins with its name.
    Unseen {
        register: TableId,
        after: CommitId,
        why: String,
        missing: Option<MissingRows>,
    },
    /// This commit makes the register whole again.
    Copied(TableId),
    Moved(TableId, Move),
}

/// What an admin wants of the rows that a copy finds at the source, and not in a register that has no state table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissingRows {
    Add,
    Skip,
}

/// A column of the source goes on in another field: its own could not take the new type, or it was dropped and added again.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub from: FieldId,
    pub to: FieldId,
    /// No copy gives the old rows the new type. Both fields then have a number after the column's name.
    pub is_split: bool,
}

/// Commits at which a followed table is not known.
#[derive(Clone, Debug, PartialEq)]
pub struct Unseen {
    pub commits: RangeInclusive<CommitId>,
    pub why: String,
    pub missing: Option<MissingRows>,
}

impl Unseen {
    pub fn is_open(&self) -> bool {
        *self.commits.end() == CommitId::LATEST
    }

    pub fn error(&self, table: &TableName) -> Error {
        let (first, why) = (self.commits.start(), &self.why);
        let message = match self.is_open() {
            true => format!(
                "{table} is not known from commit {first} on: it {why}. system.source_tables shows how it stands."
            ),
            false => format!(
                "{table} is not known at commits {first} to {}: it {why}. It can be read from the next, which copied it.",
                self.commits.end()
            ),
        };
        Error::new(ErrorKind::Stalled, message)
    }
}

/// All that has been defined under one source's name.
#[derive(Clone, Debug, Default)]
pub(super) struct Source {
    settings: Versions<Arc<Settings>>,
    /// By their names at the source.
    tables: BTreeMap<TableName, Arc<Followed>>,
}

impl Definitions {
    pub fn sources(&self, at: CommitId) -> impl Iterator<Item = (&str, &Arc<Settings>)> {
        self.sources.iter().filter_map(move |(name, source)| Some((name.as_str(), source.settings.at(at)?)))
    }

    /// A source's present settings, and the commit that set them.
    pub fn source(&self, name: &str) -> Result<(CommitId, &Arc<Settings>)> {
        let last = self.sources.get(name).and_then(|source| source.settings.entry_at(CommitId::LATEST));
        last.and_then(|(commit, settings)| Some((*commit, settings.as_ref()?)))
            .ok_or_else(|| Error::not_found(format!("There is no source {name}. system.sources lists them.")))
    }

    /// Also those that it has released.
    pub fn source_tables(&self, name: &str) -> impl Iterator<Item = (&TableName, &Arc<Followed>)> {
        self.sources.get(name).into_iter().flat_map(|source| &source.tables)
    }

    pub fn source_table(&self, name: &str, table: &TableName) -> Option<&Arc<Followed>> {
        self.sources.get(name)?.tables.get(table)
    }

    /// The source that feeds a register or a state table now.
    pub fn source_of(&self, table: TableId) -> Option<(&str, &Arc<Followed>)> {
        self.followed.get(&table).map(|(name, followed)| (name.as_str(), followed))
    }

    /// The sources whose changes a table takes directly.
    pub fn sources_feeding(&self, table: TableId) -> impl Iterator<Item = (&str, &Arc<Settings>)> {
        self.sources(CommitId::LATEST).filter(move |(name, settings)| {
            settings.topic.as_ref().is_some_and(|topic| topic.register == table)
                || self.source_of(table).is_some_and(|(own, _)| own == *name)
        })
    }

    /// Refuses a user's change of a table that a source keeps.
    pub fn check_not_followed(&self, table: TableId) -> Result<()> {
        let Some((source, _)) = self.source_of(table) else { return Ok(()) };
        let message = format!(
            "{} follows the source {source}, so change it there. ALTER SOURCE {source} DROP TABLE makes it an ordinary table.",
            self.live(table)?.name
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }

    /// Oldest first.
    pub fn unseen(&self, register: TableId) -> &[Unseen] {
        self.unseen.get(&register).map_or(&[], |all| all)
    }

    /// Oldest first.
    pub fn moves(&self, register: TableId) -> &[Move] {
        self.moves.get(&register).map_or(&[], |all| all)
    }

    pub fn awaits_copy(&self, register: TableId) -> bool {
        self.unseen(register).last().is_some_and(Unseen::is_open)
    }

    pub(super) fn replay_source(&mut self, commit: CommitId, name: &str, change: &SourceChange) {
        let source = self.sources.entry(name.to_owned()).or_default();
        match change {
            SourceChange::Set(settings) => source.settings.0.push((commit, Some(settings.clone()))),
            SourceChange::Drop => {
                source.settings.0.push((commit, None));
                source.tables.values_mut().for_each(|followed| Arc::make_mut(followed).is_released = true);
                self.followed.retain(|_, (source, _)| source != name);
            }
            SourceChange::Follow(table, followed) => {
                let ids = |own: &Followed| [own.register].into_iter().chain(own.state);
                for id in source.tables.insert(table.clone(), followed.clone()).iter().flat_map(|old| ids(old)) {
                    self.followed.remove(&id);
                }
                let kept = ids(followed).filter(|_| !followed.is_released);
                self.followed.extend(kept.map(|id| (id, (name.to_owned(), followed.clone()))));
            }
            SourceChange::Unseen { register, after, why, missing } => {
                let all = Arc::make_mut(self.unseen.entry(*register).or_default());
                let open = all.pop_if(|last| last.is_open());
                let first = open.map_or(after.next(), |open| after.next().min(*open.commits.start()));
                all.push(Unseen { commits: first..=CommitId::LATEST, why: why.clone(), missing: *missing });
            }
            SourceChange::Copied(register) => {
                let all = Arc::make_mut(self.unseen.entry(*register).or_default());
                all.iter_mut().filter(|own| own.is_open()).for_each(|open| {
                    open.commits = *open.commits.start()..=commit.previous();
                });
            }
            SourceChange::Moved(register, moved) => self.moves.entry(*register).or_default().push(*moved),
        }
    }

    pub(super) fn check_source(&self, name: &str, change: &SourceChange) -> Result<()> {
        match (change, self.source(name)) {
            (SourceChange::Set(new), Ok((_, old))) if new.id != old.id => {
                Err(Error::new(ErrorKind::AlreadyExists, format!("The source {name} already exists.")))
            }
            (SourceChange::Set(_), _) => Ok(()),
            (_, found) => found.map(drop),
        }
    }
}
