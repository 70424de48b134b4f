//! Whether a principal may use a table.

use super::{DefinitionChange, Definitions};
use crate::model::column::Column;
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::{Access, AccessChange, Principal, PrincipalKind, Privilege, Securable};
use crate::model::table::{DEFAULT_SCHEMA, SYSTEM_SCHEMA, Table};

pub(super) fn replay(access: &mut Access, commit: CommitId, change: &DefinitionChange) {
    match change {
        DefinitionChange::Access { principal, change } => access.replay(commit, principal, change),
        DefinitionChange::DropSchema(name) => access.forget_schema(name),
        _ => {}
    }
}

impl Definitions {
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// The last commit that dropped a principal, or 0.
    pub fn last_dropped_principal(&self) -> CommitId {
        let is_drop =
            |change: &DefinitionChange| matches!(change, DefinitionChange::Access { change: AccessChange::Drop, .. });
        self.access_changes.iter().rfind(|(_, change)| is_drop(change)).map_or(CommitId(0), |(commit, _)| *commit)
    }

    /// For showing who had which rights then. It never decides anything.
    pub fn access_at(&self, at: CommitId) -> Access {
        let mut access = Access::clone(&self.first_access);
        self.access_changes
            .iter()
            .take_while(|(commit, _)| *commit <= at)
            .for_each(|(commit, change)| replay(&mut access, *commit, change));
        access
    }

    /// `table` is the definition that is to be used, which may be one of the past.
    pub fn allows(&self, principal: &Principal, privilege: Privilege, table: &Table) -> bool {
        principal.is_admin() || (self.is_granted(principal, privilege, table) && !self.is_outdated_view(table))
    }

    pub fn is_granted(&self, principal: &Principal, privilege: Privilege, table: &Table) -> bool {
        // A grant on a schema does not bring back what was dropped before it.
        let by_schema = principal.granted(privilege, Securable::Schema(table.name.schema.clone()));
        let by_schema = by_schema.is_some_and(|granted| self.dropped(table.id).is_none_or(|dropped| granted < dropped));
        // Rejected records can be of any table.
        ((by_schema && table.id != TableId::REJECTED)
            || principal.granted(privilege, Securable::Table(table.id)).is_some())
            && (privilege != Privilege::Insert || table.is_register())
            && table.id != TableId::KEPT_READS
    }

    /// The columns of an earlier definition that were gone before `principal` was granted `SELECT`, and so are hidden from it.
    pub fn gone_before_grant<'t>(&self, principal: &Principal, table: &'t Table) -> Vec<&'t str> {
        let grants = [Securable::Schema(table.name.schema.clone()), Securable::Table(table.id)];
        let granted = grants.into_iter().filter_map(|on| principal.granted(Privilege::Select, on)).min();
        let first = granted.filter(|_| !principal.is_admin()).and_then(|granted| self.version(table.id, granted));
        let Some((first, _)) = first else { return Vec::new() };
        let is_same = |one: &Column, other: &Column| match table.is_register() {
            true => one.id == other.id,
            false => one.name == other.name,
        };
        let is_gone = |column: &&Column| {
            let mut later = self.versions(table.id).filter(|(since, _)| *since >= first);
            !later.any(|(_, version)| version.columns.iter().any(|other| is_same(column, other)))
        };
        table.columns.iter().filter(is_gone).map(|column| column.name.as_str()).collect()
    }

    /// Whether a principal can select from a table at all. Without a grant, the trail shows each its own rows.
    pub fn shows(&self, principal: &Principal, table: &Table) -> bool {
        self.allows(principal, Privilege::Select, table)
            || (table.id.is_trail() && ![TableId::KEPT_READS, TableId::REJECTED].contains(&table.id))
    }

    /// Such a view may show more than today's, so only an admin reads it.
    pub fn is_outdated_view(&self, table: &Table) -> bool {
        table.is_view() && !self.live(table.id).is_ok_and(|present| present.is_same_view(table))
    }

    /// Modules produce events, and may look up any contract. Others see those of their own tables.
    pub fn shows_contract(&self, principal: &Principal, name: &str) -> bool {
        let is_used = |table: &Table| {
            [Privilege::Select, Privilege::Insert].into_iter().any(|right| self.is_granted(principal, right, table))
        };
        principal.is_admin()
            || principal.kind == PrincipalKind::Module
            || self.followers(name).any(|table| is_used(table))
    }

    pub fn holds_on_schema(&self, principal: &Principal, schema: &str) -> bool {
        principal.is_admin()
            || principal.grants.keys().any(|(_, on)| matches!(on, Securable::Schema(name) if name == schema))
    }

    /// Whether a principal may know that a schema exists.
    pub fn shows_schema(&self, principal: &Principal, schema: &str) -> bool {
        let is_used = |table: &Table| {
            [Privilege::Select, Privilege::Insert].into_iter().any(|right| self.is_granted(principal, right, table))
        };
        let is_open = [DEFAULT_SCHEMA, SYSTEM_SCHEMA].contains(&schema) || self.holds_on_schema(principal, schema);
        self.has_schema(schema)
            && (is_open || self.tables(CommitId::LATEST).any(|table| table.name.schema == schema && is_used(table)))
    }
}
