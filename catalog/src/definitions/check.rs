//! What a change of definitions must satisfy.

use std::collections::HashSet;
use std::sync::Arc;

use super::contract::{Contract, ContractChange};
use super::proposal_kind::ProposalKind;
use super::{Commented, DefinitionChange, Definitions};
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::{AccessChange, Securable};
use crate::model::table::{BoundQuery, DEFAULT_SCHEMA, SYSTEM_SCHEMA, Table, TableName, is_reserved};

const NAME_BYTES_MAX: usize = 255;
const TAG_BYTES_MAX: usize = 200;
/// A comment travels in every listing of its table.
const COMMENT_BYTES_MAX: usize = 16 << 10;

impl Definitions {
    /// Whether a change is allowed now.
    pub fn check(&self, change: &DefinitionChange) -> Result<()> {
        let exists = |what: String| Err(Error::new(ErrorKind::AlreadyExists, format!("{what} already exists.")));
        match change {
            DefinitionChange::CreateSchema(name) => {
                check_name(name)?;
                if self.has_schema(name) || is_reserved(name) {
                    return exists(format!("The schema {name}"));
                }
                Ok(())
            }
            DefinitionChange::DropSchema(name) => self.check_drop_schema(name),
            DefinitionChange::Create(table) => {
                check_name(&table.name.table).and(check_paths(table))?;
                self.check_user_schema(&table.name.schema)?;
                match self.current(&table.name) {
                    Some(other) => exists(format!("The {} {}", other.noun(), other.name)),
                    None => self.check_sources(table).and_then(|()| self.check_follows_latest(table)),
                }
            }
            DefinitionChange::Comment { text: Some(text), .. } if text.len() > COMMENT_BYTES_MAX => {
                Err(Error::invalid(format!("A comment may have {COMMENT_BYTES_MAX} bytes.")))
            }
            DefinitionChange::Comment { on: Commented::Schema(name), .. } => self.check_user_schema(name),
            DefinitionChange::Comment { on: Commented::Table(id) | Commented::Column(id, _), .. } => {
                self.check_user_schema(&self.live(*id)?.name.schema)
            }
            DefinitionChange::Comment { on: Commented::Proposal(name), .. }
            | DefinitionChange::ProposalKind { name, kind: None } => {
                let missing = || format!("There is no proposal kind {name}. system.proposal_kinds lists them.");
                self.proposal_kind(name, CommitId::LATEST).map(drop).ok_or_else(|| Error::not_found(missing()))
            }
            DefinitionChange::ProposalKind { name, kind: Some(kind) } => {
                check_name(name)?;
                kind.queries().try_for_each(|query| self.check_bound(query))?;
                kind.tables().try_for_each(|id| self.live(id).map(drop))
            }
            DefinitionChange::AcceptSkipped { table, .. } => self.live(*table).map(drop),
            DefinitionChange::Access { principal, change } => {
                check_name(principal)?;
                match change {
                    AccessChange::Grant(_, on) if is_of_trail(on) && self.access.named(principal)?.is_agent() => {
                        return Err(Error::invalid(format!(
                            "{principal} is an agent, and sees only its own reads and proposals."
                        )));
                    }
                    AccessChange::Grant(_, on) if is_of_trail(on) => {}
                    AccessChange::Grant(_, Securable::Schema(name)) => self.check_user_schema(name)?,
                    AccessChange::Grant(_, Securable::Table(id)) => drop(self.live(*id)?),
                    AccessChange::Grant(_, Securable::Proposal(kind)) => check_name(kind)?,
                    _ => {}
                }
                self.access.check(principal, change)
            }
            DefinitionChange::Contract { name, change } => self.check_contract(name, change),
            DefinitionChange::Source { name, change } => check_name(name).and(self.check_source(name, change)),
            DefinitionChange::Load(load) => self.check_load(load),
            DefinitionChange::Replace(table) if table.is_register() => self.check_alter(table),
            DefinitionChange::Replace(table) => self.check_replace(table),
            DefinitionChange::Drop(id) => self.check_drop(*id),
            DefinitionChange::Erase(_) | DefinitionChange::Upgrade(_) => Ok(()),
            DefinitionChange::Retire(retirement) => self.check_retirement(retirement),
            DefinitionChange::CreateTag { name, commit } => {
                check_tag_name(name).and_then(|()| self.check_is_not_retired(*commit))?;
                self.tag(name, CommitId::LATEST).map_or(Ok(()), |_| exists(format!("The tag '{name}'")))
            }
            DefinitionChange::DeleteTag(name) => self.existing_tag(name, CommitId::LATEST).map(drop),
        }
    }

    pub fn check_user_schema(&self, name: &str) -> Result<()> {
        if is_reserved(name) {
            Err(Error::invalid(format!("The schema {name} belongs to the server. Use another.")))
        } else if self.has_schema(name) {
            Ok(())
        } else {
            Err(Error::not_found(format!("There is no schema {name}. CREATE SCHEMA makes one.")))
        }
    }

    fn check_drop_schema(&self, name: &str) -> Result<()> {
        self.check_user_schema(name)?;
        if name == DEFAULT_SCHEMA {
            return Err(Error::invalid(format!("The schema {name} cannot be dropped.")));
        }
        match self.tables(CommitId::LATEST).find(|table| table.name.schema == name) {
            Some(table) => Err(Error::new(
                ErrorKind::Precondition,
                format!("The schema {name} still holds {}. Drop that first.", table.name),
            )),
            None => Ok(()),
        }
    }

    fn check_sources(&self, table: &Table) -> Result<()> {
        let Some(query) = table.query() else { return Ok(()) };
        let mut used = table.materialized().into_iter().flat_map(|_| self.behind_views(table));
        if let Some(view) = used.find(|then| self.live(then.id).is_ok_and(|now| !now.is_same_view(then))) {
            return Err(changed_meanwhile(&view.name));
        }
        self.check_not_retired_since(table, query.bound_at).and_then(|()| self.check_bound(query))
    }

    /// A source may have been dropped or replaced while the query was planned.
    fn check_bound(&self, query: &BoundQuery) -> Result<()> {
        for (_, id) in &query.tables {
            let (source, planned) = (self.live(*id)?, self.version(*id, query.bound_at));
            if planned.is_some_and(|(_, planned)| !source.extends(planned)) {
                let message = format!("{} was replaced while this statement ran. Nothing was committed.", source.name);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        Ok(())
    }

    /// Something that stands in the way of a change to a table, in words: a table or a kind of proposal that uses it.
    pub fn user_of(&self, id: TableId) -> Option<String> {
        let table = self.dependants(id).next().map(|table| format!("the {} {}", table.noun(), table.name));
        table.or_else(|| self.kind_that(|kind| kind.tables().any(|used| used == id)))
    }

    /// A materialized view that is wanted, or reads a plain view that is.
    fn materialized_user(&self, is_wanted: impl Fn(&Table) -> bool) -> Option<&Arc<Table>> {
        let mut views = self.tables(CommitId::LATEST).filter(|own| own.materialized().is_some());
        views.find(|view| {
            self.behind_views(view).into_iter().filter(|own| own.is_view()).chain([*view]).any(|own| is_wanted(own))
        })
    }

    fn kind_that(&self, is_wanted: impl Fn(&ProposalKind) -> bool) -> Option<String> {
        let (name, _) = self.proposal_kinds(CommitId::LATEST).find(|(_, kind)| is_wanted(kind))?;
        Some(format!("the proposal kind {name}"))
    }

    fn check_contract(&self, name: &str, change: &ContractChange) -> Result<()> {
        check_name(name)?;
        if let ContractChange::AddVersion { id, schema, .. } = change {
            let mut versions =
                self.contracts().flat_map(|contract| contract.versions.iter().map(move |version| (contract, version)));
            if let Some((other, version)) = versions.find(|(_, other)| other.id == *id && !other.schema.is_same(schema))
            {
                let message =
                    format!("The id {id} is that of version {} of the contract {}.", version.number, other.name);
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
        }
        self.contracts.get(name).map_or_else(|| Contract::new(name).check(change), |contract| contract.check(change))
    }

    fn check_follows_latest(&self, table: &Table) -> Result<()> {
        match table.contract() {
            Some(binding) if self.contract(&binding.name)?.versions.len() != binding.last => {
                Err(changed_meanwhile(&table.name))
            }
            _ => Ok(()),
        }
    }

    /// After a whole commit. A register may have been created while a new version of its contract was planned.
    pub(crate) fn check_followers(&self, changes: &[DefinitionChange]) -> Result<()> {
        let mut names = changes
            .iter()
            .filter_map(|change| if let DefinitionChange::Contract { name, .. } = change { Some(name) } else { None });
        names.try_for_each(|name| self.followers(name).try_for_each(|table| self.check_follows_latest(table)))
    }

    fn check_alter(&self, table: &Table) -> Result<()> {
        let old = self.live(table.id)?;
        self.check_user_schema(&old.name.schema)?;
        if table.revision() != old.revision() + 1 {
            return Err(changed_meanwhile(&table.name));
        }
        check_paths(table)?;
        for column in &old.columns {
            let is_wider =
                |new: &Column| new.nullable != column.nullable || (new.kind != column.kind && !new.kind.is_nested());
            let uses = |own: &Table| own.query().is_some_and(|query| query.fields.contains(&(table.id, column.id)));
            if let Some(user) =
                table.column_by_id(column.id).filter(|new| is_wider(new)).and_then(|_| self.materialized_user(uses))
            {
                let message = format!(
                    "The column {} of {} must keep its type and its NOT NULL, because the materialized view {} uses it. Replace or drop that first.",
                    column.name, table.name, user.name
                );
                return Err(Error::new(ErrorKind::Precondition, message));
            }
        }
        for dropped in old.columns.iter().filter(|column| table.column_by_id(column.id).is_none()) {
            let uses =
                |other: &&Arc<Table>| other.query().is_some_and(|query| query.fields.contains(&(table.id, dropped.id)));
            let user = self.dependants(table.id).find(uses).map(|user| format!("the {} {}", user.noun(), user.name));
            let why = match user.or_else(|| self.kind_that(|kind| kind.uses_field(table.id, dropped.id))) {
                Some(user) => format!("{user} uses it. Replace or drop that first"),
                None if old.event_id().is_some_and(|id| id.fields.contains(&dropped.id)) => {
                    "it is the event id".to_owned()
                }
                None => continue,
            };
            return Err(Error::new(
                ErrorKind::Precondition,
                format!("The column {} of {} cannot be dropped, because {why}.", dropped.name, table.name),
            ));
        }
        Ok(())
    }

    fn check_replace(&self, table: &Table) -> Result<()> {
        let old = self.live(table.id)?;
        self.check_user_schema(&old.name.schema)?;
        // `ALTER VIEW` keeps the query as it was bound.
        if table.query().map(|query| query.bound_at) != old.query().map(|query| query.bound_at) {
            self.check_sources(table)?;
        }
        if table.sources().any(|source| self.lineage(source, CommitId::LATEST).contains(&table.id)) {
            return Err(Error::invalid(format!("{} would be defined in terms of itself.", table.name)));
        }
        if let Some(user) = self.materialized_user(|used| used.id == table.id && !table.is_same_view(old)) {
            let message = format!(
                "The query of {} cannot change, because the materialized view {} uses it. Replace or drop that first.",
                table.name, user.name
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        match self.user_of(table.id).filter(|_| !table.extends(old)) {
            Some(user) => Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "{} must keep its key, and each column with its type, because {user} uses it. Drop that first.",
                    table.name
                ),
            )),
            None => Ok(()),
        }
    }

    fn check_drop(&self, id: TableId) -> Result<()> {
        let table = self.live(id)?;
        self.check_user_schema(&table.name.schema)?;
        match self.user_of(id) {
            Some(user) => Err(Error::new(
                ErrorKind::Precondition,
                format!("{} cannot be dropped, because {user} uses it. Drop that first.", table.name),
            )),
            None => Ok(()),
        }
    }
}

fn changed_meanwhile(name: &TableName) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format!("{name} was altered while this statement ran. Nothing was committed: run it again."),
    )
}

fn is_of_trail(on: &Securable) -> bool {
    match on {
        Securable::Schema(name) => name == SYSTEM_SCHEMA,
        Securable::Table(id) => id.is_trail(),
        Securable::Database | Securable::Proposal(_) => false,
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
        return Err(Error::invalid(format!("A name must have 1 to {NAME_BYTES_MAX} bytes and no control characters.")));
    }
    Ok(())
}

/// `as_of` takes a commit, a time or a tag as one string, so a tag must not look like the others.
fn check_tag_name(name: &str) -> Result<()> {
    check_name(name)?;
    if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return Err(Error::invalid(format!(
            "The tag '{name}' could be taken for a commit or a time. Start it with a letter."
        )));
    }
    // It also names a file in Paimon, and a reference beside the branch `main` in Iceberg.
    if name == "main" || name.len() > TAG_BYTES_MAX || name.contains(['/', '\\']) || name.trim_end() != name {
        return Err(Error::invalid(format!(
            "Paimon or Iceberg cannot have the tag '{name}'. Use up to {TAG_BYTES_MAX} bytes, with no slash and no space at the end, and not 'main'."
        )));
    }
    Ok(())
}

/// Iceberg names a nested field by its path with dots, and no two may have the same.
fn check_paths(table: &Table) -> Result<()> {
    let mut pending: Vec<(String, &Column)> =
        table.columns.iter().map(|column| (column.name.clone(), column)).collect();
    let mut paths = HashSet::new();
    while let Some((path, column)) = pending.pop().filter(|_| table.is_register()) {
        let inner: Vec<&Column> = match &column.kind {
            ColumnType::Struct(fields) => fields.iter().collect(),
            ColumnType::List(element) => vec![element],
            ColumnType::Map { key, value } => vec![key, value],
            _ => Vec::new(),
        };
        pending.extend(inner.into_iter().map(|field| (format!("{path}.{}", field.name), field)));
        if let Some(path) = paths.replace(path) {
            return Err(Error::invalid(format!(
                "{path} would name two fields of {} in its Iceberg files, which write a nested field with dots. Rename one.",
                table.name
            )));
        }
    }
    Ok(())
}
