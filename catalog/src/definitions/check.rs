//! What a change of definitions must satisfy.

use std::collections::HashSet;

use super::contract::{Contract, ContractChange};
use super::dependants::{cannot_go, way_past};
use super::{Commented, DefinitionChange, Definitions};
use crate::model::access::AccessChange;
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::Securable;
use crate::model::table::{BoundQuery, DEFAULT_SCHEMA, Table, TableName, is_reserved};

const NAME_BYTES_MAX: usize = 255;
const TAG_BYTES_MAX: usize = 200;
/// A comment travels in every listing of its table.
const COMMENT_BYTES_MAX: usize = 16 << 10;

impl Definitions {
    /// Whether a change is allowed now.
    pub fn check(&self, change: &DefinitionChange) -> Result<()> {
        let exists = |what: String| Err(Error::new(ErrorKind::AlreadyExists, format!("{what} already exists.")));
        if let DefinitionChange::Create(table) | DefinitionChange::Replace(table) = change {
            table.check_delta_can_show()?;
        }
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
            DefinitionChange::AcceptSkipped { .. } => Ok(()),
            DefinitionChange::Access { principal, change } => {
                check_name(principal)?;
                match change {
                    AccessChange::Grant(_, on) if on.is_of_trail() => {}
                    AccessChange::Grant(_, Securable::Schema(name)) => self.check_user_schema(name)?,
                    AccessChange::Grant(_, Securable::Table(id)) => drop(self.live(*id)?),
                    AccessChange::Grant(_, Securable::Proposal(kind)) => check_name(kind)?,
                    AccessChange::GrantWhere(_, limit) => self.check_bound(&limit.query)?,
                    AccessChange::Identify(Some(text)) | AccessChange::SetVersion(Some(text)) => check_name(text)?,
                    _ => {}
                }
                self.access.check(principal, change)
            }
            DefinitionChange::Policy { table, name, policy: Some(policy) } => {
                check_name(name).and(self.check_user_schema(&self.live(*table)?.name.schema))?;
                self.check_bound(&policy.condition.query)
            }
            DefinitionChange::Policy { .. } => Ok(()),
            DefinitionChange::RecordReads { table, .. } => self.check_user_schema(&self.live(*table)?.name.schema),
            DefinitionChange::Contract { name, change } => self.check_contract(name, change),
            DefinitionChange::Source { name, change } => check_name(name).and(self.check_source(name, change)),
            DefinitionChange::Replace(table) => {
                let old = self.live(table.id)?;
                self.check_user_schema(&old.name.schema).and(check_name(&table.name.table))?;
                match self.current(&table.name).filter(|other| other.id != table.id) {
                    Some(other) => exists(format!("The {} {}", other.noun(), other.name)),
                    None if table.is_register() => check_alter(old, table),
                    None => self.check_replace(old, table),
                }
            }
            DefinitionChange::Revert(revert) => self.check_revert(revert),
            DefinitionChange::Load(load) => self.check_load(load),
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

    fn check_replace(&self, old: &Table, table: &Table) -> Result<()> {
        // `ALTER` keeps the query as it was bound.
        if table.query().map(|query| query.bound_at) != old.query().map(|query| query.bound_at) {
            self.check_sources(table)?;
        }
        if table.sources().any(|source| self.lineage(source, CommitId::LATEST).contains(&table.id)) {
            return Err(Error::invalid(format!("{} would be defined in terms of itself.", table.name)));
        }
        check_paths(table)
    }

    fn check_drop(&self, id: TableId) -> Result<()> {
        let table = self.live(id)?;
        self.check_user_schema(&table.name.schema)?;
        match self.user_of(id, CommitId::LATEST) {
            Some(user) => Err(Error::new(
                ErrorKind::Precondition,
                format!("{} cannot be dropped, because {user} uses it. {}.", table.name, way_past(&user)),
            )),
            None => Ok(()),
        }
    }
}

fn check_alter(old: &Table, table: &Table) -> Result<()> {
    if table.revision() != old.revision() + 1 {
        return Err(changed_meanwhile(&table.name));
    }
    for gone in old.columns.iter().filter(|column| table.column_by_id(column.id).is_none()) {
        let role = match table.rules() {
            _ if old.event_id().is_some_and(|id| id.fields.contains(&gone.id)) => "the event id",
            Some(rules) if rules.valid_time == Some(gone.id) => "the 'valid-time'",
            _ => continue,
        };
        return Err(cannot_go(gone, table, &format!("it is {role}")));
    }
    check_paths(table)
}

fn changed_meanwhile(name: &TableName) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format!("{name} was altered while this statement ran. Nothing was committed: run it again."),
    )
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
    while let Some((path, column)) = pending.pop().filter(|_| table.is_iceberg()) {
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
