//! What each schema, table name, tag and comment meant at each commit, and who may use them.

mod check;
pub mod contract;
pub mod dependants;
mod description;
pub mod intake;
pub mod loads;
pub mod merge_options;
pub(crate) mod paimon_options;
pub mod proposal_kind;
pub mod removals;
pub(crate) mod reserved_columns;
pub mod reverts;
mod rights;
pub mod source;
pub mod trail;
pub mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::proposal_kind::ProposalKind;
use self::source::{Followed, Source, SourceChange, Unseen};
use self::upgrade::Upgrade;
use crate::model::access::{Access, AccessChange};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::Policy;
use crate::model::table::{BoundQuery, DEFAULT_SCHEMA, SYSTEM_SCHEMA, Table, TableName};
use crate::model::token::TokenHash;
use contract::{Contract, ContractChange};
use removals::{Erasure, Retirement};
use reverts::Revert;

/// One change of the definitions. The catalog stores these, and replays them at start.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum DefinitionChange {
    CreateSchema(String),
    DropSchema(String),
    Create(Arc<Table>),
    /// A new version under the same id. One with another name changes nothing else.
    Replace(Arc<Table>),
    Drop(TableId),
    CreateTag {
        name: String,
        commit: CommitId,
    },
    DeleteTag(String),
    /// No text removes it.
    Comment {
        on: Commented,
        text: Option<String>,
    },
    Access {
        principal: String,
        change: AccessChange,
    },
    Contract {
        name: String,
        change: ContractChange,
    },
    Erase(Arc<Erasure>),
    Retire(Retirement),
    Revert(Revert),
    Upgrade(Arc<Upgrade>),
    /// No kind drops it.
    ProposalKind {
        name: String,
        kind: Option<Arc<ProposalKind>>,
    },
    /// A state table may be read without the events that it skipped up to a commit.
    AcceptSkipped {
        table: TableId,
        through: CommitId,
    },
    Source {
        name: String,
        change: SourceChange,
    },
    Load(Arc<loads::Load>),
    /// No policy drops it.
    Policy {
        table: TableId,
        name: String,
        policy: Option<Arc<Policy>>,
    },
    /// Whether everyone's reads of a table leave receipts, and not only those of agents.
    RecordReads {
        table: TableId,
        is_on: bool,
    },
}

/// What a comment is on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Commented {
    Schema(String),
    Table(TableId),
    Column(TableId, String),
    Proposal(String),
}

impl DefinitionChange {
    /// Those that its commit lists.
    pub fn tables(&self) -> Vec<TableId> {
        match self {
            Self::Create(table) | Self::Replace(table) => vec![table.id],
            Self::Drop(id) | Self::Retire(Retirement { table: id, .. }) => vec![*id],
            Self::Erase(erasure) => vec![erasure.table],
            Self::Revert(revert) => revert.tables.clone(),
            Self::AcceptSkipped { table, .. } => vec![*table],
            Self::Upgrade(upgrade) => upgrade.changed.iter().map(|(table, _)| *table).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether it changes who may do what.
    pub fn is_of_rights(&self) -> bool {
        matches!(self, Self::Access { .. } | Self::Policy { .. } | Self::RecordReads { .. })
    }

    /// The change as `commit` makes it, if it has a query that waited for that number.
    fn bound_in(&self, commit: CommitId) -> Option<Self> {
        let mut change = self.clone();
        let queries: Vec<&mut BoundQuery> = match &mut change {
            Self::Create(table) | Self::Replace(table) if table.query()?.is_bound_late => {
                Vec::from_iter(Arc::make_mut(table).query_mut())
            }
            Self::ProposalKind { kind: Some(kind), .. } => Arc::make_mut(kind).queries_mut().collect(),
            Self::Policy { policy: Some(policy), .. } => vec![&mut Arc::make_mut(policy).condition.query],
            Self::Access { change: AccessChange::GrantWhere(_, limit), .. } => vec![&mut Arc::make_mut(limit).query],
            _ => return None,
        };
        for query in queries.into_iter().filter(|query| query.is_bound_late) {
            (query.bound_at, query.is_bound_late) = (commit, false);
        }
        Some(change)
    }
}

/// The commit that a tag names, and the commit that created the tag.
#[derive(Clone, Copy, Debug)]
pub struct Tag {
    pub commit: CommitId,
    pub created: CommitId,
}

/// A value through time. `None` ends it.
#[derive(Clone, Debug)]
struct Versions<T>(Vec<(CommitId, Option<T>)>);

impl<T> Default for Versions<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Versions<T> {
    fn at(&self, commit: CommitId) -> Option<&T> {
        self.entry_at(commit)?.1.as_ref()
    }

    fn entry_at(&self, commit: CommitId) -> Option<&(CommitId, Option<T>)> {
        self.0[..self.0.partition_point(|(since, _)| *since <= commit)].last()
    }

    fn first(&self) -> Option<(CommitId, &T)> {
        self.0.first().and_then(|(since, value)| Some((*since, value.as_ref()?)))
    }
}

/// Every definition that the database has had. A copy is cheap to share, and never changes under its reader.
#[derive(Clone, Debug, Default)]
pub struct Definitions {
    schemas: BTreeMap<String, Versions<()>>,
    names: BTreeMap<TableName, Versions<TableId>>,
    tables: BTreeMap<TableId, Versions<Arc<Table>>>,
    tags: BTreeMap<String, Versions<Tag>>,
    comments: BTreeMap<Commented, Versions<Arc<str>>>,
    contracts: BTreeMap<String, Arc<Contract>>,
    erasures: Arc<Vec<(CommitId, Arc<Erasure>)>>,
    retirements: Vec<(CommitId, Retirement)>,
    reverts: Vec<(CommitId, Revert)>,
    upgrades: Vec<(CommitId, Arc<Upgrade>)>,
    /// Queries that were stored before this commit were written for an earlier format version.
    present_format_since: CommitId,
    proposal_kinds: BTreeMap<String, Versions<Arc<ProposalKind>>>,
    accepted_skips: BTreeMap<TableId, CommitId>,
    sources: BTreeMap<String, Source>,
    /// The registers and state tables that sources keep now, each with its source's name.
    followed: BTreeMap<TableId, (String, Arc<Followed>)>,
    /// By register.
    unseen: BTreeMap<TableId, Arc<Vec<Unseen>>>,
    moves: BTreeMap<TableId, Vec<source::Move>>,
    loads: BTreeMap<TableId, loads::Loads>,
    recorded: BTreeSet<TableId>,
    access: Arc<Access>,
    /// The database's first access, and each change that bore on it since.
    first_access: Arc<Access>,
    access_changes: Arc<Vec<(CommitId, DefinitionChange)>>,
}

/// The newest durable commit, and the definitions as of it.
#[derive(Clone)]
pub struct Head {
    pub commit: CommitId,
    pub time: Timestamp,
    pub definitions: Arc<Definitions>,
}

impl Definitions {
    pub(crate) fn new(admin_token: TokenHash) -> Result<Self> {
        let access = Arc::new(Access::with_admin(admin_token));
        let mut definitions = Self { first_access: access.clone(), access, ..Self::default() };
        trail::definitions()?.iter().for_each(|change| definitions.replay(CommitId(0), change));
        Ok(definitions)
    }

    pub fn contracts(&self) -> impl Iterator<Item = &Arc<Contract>> {
        self.contracts.values()
    }

    pub fn contract(&self, name: &str) -> Result<&Arc<Contract>> {
        self.contracts
            .get(name)
            .ok_or_else(|| Error::not_found(format!("There is no contract {name}. system.contracts lists them.")))
    }

    /// The registers that follow a contract now.
    pub fn followers(&self, contract: &str) -> impl Iterator<Item = &Arc<Table>> {
        self.tables(CommitId::LATEST)
            .filter(move |table| table.contract().is_some_and(|binding| binding.name == contract))
    }

    pub fn comment(&self, on: &Commented, at: CommitId) -> Option<&str> {
        self.comments.get(on)?.at(at).map(AsRef::as_ref)
    }

    pub fn comments(&self, at: CommitId) -> impl Iterator<Item = (&Commented, &str)> {
        self.comments.iter().filter_map(move |(on, texts)| Some((on, texts.at(at)?.as_ref())))
    }

    pub fn schemas(&self, at: CommitId) -> BTreeSet<&str> {
        let created = self.schemas.iter().filter(|(_, versions)| versions.at(at).is_some());
        let created = created.map(|(name, _)| name.as_str());
        // A table that reaches back brings its schema along.
        let reached = self.tables(at).map(|table| table.name.schema.as_str());
        created.chain(reached).chain([DEFAULT_SCHEMA, SYSTEM_SCHEMA]).collect()
    }

    /// The table that bears `name` now.
    pub fn current(&self, name: &TableName) -> Option<&Arc<Table>> {
        self.resolve(name, CommitId::LATEST)
    }

    /// The table that `name` means at a commit. The first state table or view to bear a name
    /// also answers for the time before it was defined.
    pub fn resolve(&self, name: &TableName, at: CommitId) -> Option<&Arc<Table>> {
        let bearers = self.names.get(name)?;
        let id = match bearers.entry_at(at) {
            Some((_, bearer)) => (*bearer)?,
            None => bearers.first().map(|(_, id)| *id).filter(|id| self.reach_as(name, *id) <= at)?,
        };
        self.version(id, at).map(|(_, table)| table)
    }

    /// The first commit at which a name means its first bearer. One that was given later does not reach back.
    fn reach_as(&self, name: &TableName, id: TableId) -> CommitId {
        let mut versions = self.versions(id).enumerate();
        match versions.find(|(_, (_, table))| table.name == *name) {
            Some((1.., (since, _))) => since,
            _ => self.reach(id),
        }
    }

    /// Every table that a name means at a commit, by name.
    pub fn tables(&self, at: CommitId) -> impl Iterator<Item = &Arc<Table>> {
        self.names.keys().filter_map(move |name| self.resolve(name, at))
    }

    /// The definition of a table at a commit, and since when it held. Before the table was
    /// created, that is its first; after it was dropped, its last.
    pub fn version(&self, id: TableId, at: CommitId) -> Option<(CommitId, &Arc<Table>)> {
        let versions = self.tables.get(&id)?;
        let mut defined = versions.0.iter().filter_map(|(since, table)| Some((*since, table.as_ref()?)));
        defined.rfind(|(since, _)| *since <= at).or_else(|| versions.first())
    }

    /// Every definition of a table, and since when it held.
    pub fn versions(&self, id: TableId) -> impl Iterator<Item = (CommitId, &Arc<Table>)> {
        let versions = self.tables.get(&id).into_iter().flat_map(|versions| &versions.0);
        versions.filter_map(|(since, table)| Some((*since, table.as_ref()?)))
    }

    /// The commit that replaced or dropped one definition of a state table.
    pub(crate) fn end_of(&self, table: &Table) -> Option<CommitId> {
        let versions = self.tables.get(&table.id)?.0.iter();
        let is_other =
            |other: &Option<Arc<Table>>| other.as_ref().is_none_or(|other| other.history() != table.history());
        versions.skip_while(|(_, other)| is_other(other)).find(|(_, other)| is_other(other)).map(|(commit, _)| *commit)
    }

    /// For each history that a state table has had, the definition that began it, and since when that held.
    pub fn generations(&self) -> impl Iterator<Item = (CommitId, &Arc<Table>)> {
        let (all, mut seen) = (self.tables.keys().flat_map(|id| self.versions(*id)), BTreeSet::new());
        all.filter(move |(_, table)| table.history().is_some_and(|history| seen.insert(history)))
    }

    /// The name that a table has now, or had when it was dropped.
    pub fn last_name<'a>(&'a self, table: &'a Table) -> &'a TableName {
        self.version(table.id, CommitId::LATEST).map_or(&table.name, |(_, last)| &last.name)
    }

    /// The last definition of every table that ever existed, in order of id.
    pub fn every_table(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.keys().filter_map(|id| Some(self.version(*id, CommitId::LATEST)?.1))
    }

    /// The commit that dropped a table.
    pub fn dropped(&self, id: TableId) -> Option<CommitId> {
        let (commit, table) = self.tables.get(&id)?.0.last()?;
        table.is_none().then_some(*commit)
    }

    /// The last commit that created, replaced or dropped a table.
    pub fn last_change(&self, id: TableId) -> Option<CommitId> {
        Some(self.tables.get(&id)?.0.last()?.0)
    }

    /// The stretches of commits in which `name` can be read: the first, and the last if it ended.
    pub fn readable(&self, name: &TableName) -> Vec<(CommitId, Option<CommitId>)> {
        let mut stretches: Vec<(CommitId, Option<CommitId>)> = Vec::new();
        for (since, bearer) in self.names.get(name).map_or(&[][..], |versions| &versions.0) {
            match (bearer, stretches.last_mut()) {
                (Some(id), None) => stretches.push((self.reach_as(name, *id), None)),
                (Some(_), Some((_, end))) if *end == Some(since.previous()) => *end = None,
                (Some(_), Some(_)) => stretches.push((*since, None)),
                (None, Some((_, end))) => *end = Some(since.previous()),
                (None, None) => {}
            }
        }
        stretches
    }

    /// The last commit at which `name` can be read, if its table was dropped.
    pub fn last_readable(&self, name: &TableName) -> Option<CommitId> {
        self.readable(name).last()?.1
    }

    /// The commit that created the oldest table that this one was first derived from. For a materialized view, the first at which its
    /// query meant what it meant when the view was created.
    pub fn reach(&self, id: TableId) -> CommitId {
        let created = |id| Some(self.tables.get(&id)?.first()?.0);
        let oldest =
            |id| self.lineage(id, CommitId(0)).into_iter().filter_map(created).min().unwrap_or(CommitId::LATEST);
        let Some((own, view)) = self.version(id, CommitId(0)).filter(|(_, own)| own.materialized().is_some()) else {
            return oldest(id);
        };
        let start = |source: &Arc<Table>| {
            let is_first_bearer =
                self.names.get(&source.name).and_then(Versions::first).is_some_and(|(_, first)| *first == source.id);
            let named = match source.materialized() {
                _ if !is_first_bearer => created(source.id).unwrap_or(own),
                Some(_) => self.reach(source.id),
                None => oldest(source.id),
            };
            let is_alike = |then: &Table| source.is_register() || (then.extends(source) && then.is_same_view(source));
            let versions: Vec<_> = self.versions(source.id).take_while(|(since, _)| *since <= own).collect();
            versions.windows(2).rfind(|pair| !is_alike(pair[0].1)).map_or(named, |pair| pair[1].0)
        };
        self.behind_views(view).into_iter().map(start).max().unwrap_or(own)
    }

    /// The tables that a stored query read when it was bound, directly or through plain views, and those views.
    pub fn behind_views(&self, table: &Table) -> Vec<&Arc<Table>> {
        let at = table.query().map_or(CommitId::LATEST, |query| query.bound_at);
        let (mut found, mut pending) = (BTreeMap::new(), Vec::from_iter(table.sources()));
        while let Some(id) = pending.pop() {
            if let Some((_, source)) = self.version(id, at)
                && found.insert(id, source).is_none()
            {
                pending.extend(source.sources().filter(|_| source.is_view()));
            }
        }
        found.into_values().collect()
    }

    /// A table, and everything that it is derived from at a commit.
    pub fn lineage(&self, id: TableId, at: CommitId) -> BTreeSet<TableId> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![id]);
        while let Some(id) = pending.pop() {
            if found.insert(id)
                && let Some((_, table)) = self.version(id, at)
            {
                pending.extend(table.sources());
            }
        }
        found
    }

    pub fn tag(&self, name: &str, at: CommitId) -> Option<Tag> {
        self.tags.get(name)?.at(at).copied()
    }

    pub fn tags(&self, at: CommitId) -> impl Iterator<Item = (&str, Tag)> {
        self.tags.iter().filter_map(move |(name, versions)| Some((name.as_str(), *versions.at(at)?)))
    }

    /// The present tags at which a table that still exists can be read.
    pub(crate) fn tags_of(&self, id: TableId) -> BTreeMap<String, CommitId> {
        let bearer = |commit| Some(self.resolve(&self.version(id, commit)?.1.name, commit)?.id);
        let tags =
            self.tags(CommitId::LATEST).filter(|(_, tag)| self.live(id).is_ok() && bearer(tag.commit) == Some(id));
        tags.map(|(name, tag)| (name.to_owned(), tag.commit)).collect()
    }

    /// Makes a change if it is allowed now, and otherwise leaves everything as it was.
    pub fn apply(&mut self, commit: CommitId, change: &DefinitionChange) -> Result<()> {
        if let DefinitionChange::Create(table) | DefinitionChange::Replace(table) = change
            && let Some(query) = table.query().filter(|query| query.is_bound_late)
        {
            self.check_not_retired_since(table, query.bound_at.previous())?;
        }
        self.check(change.bound_in(commit).as_ref().unwrap_or(change))?;
        self.replay(commit, change);
        Ok(())
    }

    /// Makes a change that was allowed when it was committed.
    pub(crate) fn replay(&mut self, commit: CommitId, change: &DefinitionChange) {
        fn set<K: Ord + Clone, T>(map: &mut BTreeMap<K, Versions<T>>, key: &K, entry: (CommitId, Option<T>)) {
            map.entry(key.clone()).or_default().0.push(entry);
        }
        let bound = change.bound_in(commit);
        let change = bound.as_ref().unwrap_or(change);
        if change.is_of_rights() || matches!(change, DefinitionChange::DropSchema(_)) {
            rights::replay(Arc::make_mut(&mut self.access), commit, change);
            Arc::make_mut(&mut self.access_changes).push((commit, change.clone()));
        }
        match change {
            DefinitionChange::Access { .. } | DefinitionChange::Policy { .. } => {}
            DefinitionChange::RecordReads { table, is_on: true } => drop(self.recorded.insert(*table)),
            DefinitionChange::RecordReads { table, is_on: false } => drop(self.recorded.remove(table)),
            DefinitionChange::Erase(erasure) => Arc::make_mut(&mut self.erasures).push((commit, erasure.clone())),
            DefinitionChange::Retire(retirement) => self.retirements.push((commit, *retirement)),
            DefinitionChange::Revert(revert) => self.reverts.push((commit, revert.clone())),
            DefinitionChange::Upgrade(upgrade) => {
                self.respell(&upgrade.queries);
                self.upgrades.push((commit, upgrade.clone()));
                self.present_format_since = commit;
            }
            DefinitionChange::ProposalKind { name, kind } => {
                set(&mut self.proposal_kinds, name, (commit, kind.clone()));
                if kind.is_none() {
                    set(&mut self.comments, &Commented::Proposal(name.clone()), (commit, None));
                }
            }
            DefinitionChange::AcceptSkipped { table, through } => {
                let accepted = self.accepted_skips.entry(*table).or_default();
                *accepted = (*accepted).max(*through);
            }
            DefinitionChange::Source { name, change } => self.replay_source(commit, name, change),
            DefinitionChange::Load(load) => self.replay_load(commit, load),
            DefinitionChange::Contract { name, change } => {
                Arc::make_mut(self.contracts.entry(name.clone()).or_insert_with(|| Contract::new(name).into()))
                    .replay(commit, change);
            }
            DefinitionChange::Comment { on, text } => {
                set(&mut self.comments, on, (commit, text.as_deref().map(Arc::from)))
            }
            DefinitionChange::CreateSchema(name) => set(&mut self.schemas, name, (commit, Some(()))),
            DefinitionChange::DropSchema(name) => {
                set(&mut self.schemas, name, (commit, None));
                set(&mut self.comments, &Commented::Schema(name.clone()), (commit, None));
            }
            DefinitionChange::Create(table) => {
                set(&mut self.names, &table.name, (commit, Some(table.id)));
                set(&mut self.tables, &table.id, (commit, Some(table.clone())));
            }
            DefinitionChange::Replace(table) => {
                let old = self.last_name(table).clone();
                if old != table.name {
                    set(&mut self.names, &old, (commit, None));
                    set(&mut self.names, &table.name, (commit, Some(table.id)));
                }
                set(&mut self.tables, &table.id, (commit, Some(table.clone())));
            }
            DefinitionChange::Drop(id) => {
                if let Some(name) = self.version(*id, commit).map(|(_, table)| table.name.clone()) {
                    set(&mut self.names, &name, (commit, None));
                }
                set(&mut self.tables, id, (commit, None));
            }
            DefinitionChange::CreateTag { name, commit: tagged } => {
                set(&mut self.tags, name, (commit, Some(Tag { commit: *tagged, created: commit })));
            }
            DefinitionChange::DeleteTag(name) => set(&mut self.tags, name, (commit, None)),
        }
    }

    pub fn existing_tag(&self, name: &str, at: CommitId) -> Result<Tag> {
        self.tag(name, at)
            .ok_or_else(|| Error::not_found(format!("There is no tag '{name}'. system.tags lists the tags.")))
    }

    pub fn has_schema(&self, name: &str) -> bool {
        [DEFAULT_SCHEMA, SYSTEM_SCHEMA].contains(&name)
            || self.schemas.get(name).is_some_and(|versions| versions.at(CommitId::LATEST).is_some())
    }

    /// A table that a statement found when it began, if it has not been dropped since.
    pub fn live(&self, id: TableId) -> Result<&Arc<Table>> {
        match (self.version(id, CommitId::LATEST), self.dropped(id)) {
            (Some((_, table)), None) => Ok(table),
            (Some((_, table)), Some(_)) => Err(Error::new(
                ErrorKind::Conflict,
                format!("{} was dropped while this statement ran. Nothing was committed.", table.name),
            )),
            (None, _) => Err(Error::internal(format!("There is no table with id {}.", id.0))),
        }
    }

    /// The tables whose present definitions name `id`.
    pub fn dependants(&self, id: TableId) -> impl Iterator<Item = &Arc<Table>> {
        self.tables(CommitId::LATEST).filter(move |table| table.sources().any(|source| source == id))
    }
}
