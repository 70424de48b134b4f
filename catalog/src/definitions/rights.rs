//! Whether a principal may use a table.

use std::collections::BTreeSet;

use super::{DefinitionChange, Definitions};
use crate::model::access::{Access, AccessChange};
use crate::model::column::Column;
use crate::model::ids::{CommitId, TableId};
use crate::model::rights::{Principal, PrincipalKind, Privilege, Securable};
use crate::model::table::{DEFAULT_SCHEMA, SYSTEM_SCHEMA, Table};

/// These hold what no proposal is about, so neither `AUDIT` nor a grant on the schema opens them all.
const APART: [TableId; 3] = [TableId::KEPT_READS, TableId::REJECTED, TableId::ACCESS_LOG];

pub(super) fn replay(access: &mut Access, commit: CommitId, change: &DefinitionChange) {
    match change {
        DefinitionChange::Access { principal, change } => access.replay(commit, principal, change),
        DefinitionChange::DropSchema(name) => access.forget_schema(commit, name),
        DefinitionChange::Policy { table, name, policy } => {
            access.replay_policy(commit, (*table, name.clone()), policy.as_ref())
        }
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

    /// Each change that bore on rights, with its commit.
    pub fn access_changes(&self) -> &[(CommitId, DefinitionChange)] {
        &self.access_changes
    }

    pub fn has_record_reads(&self, table: TableId) -> bool {
        self.recorded.contains(&table)
    }

    /// Whether everyone's reads leave receipts for any of these. A table's past has rows of all that it was ever derived from.
    pub fn records_reads<'t>(&self, tables: impl IntoIterator<Item = &'t TableId>) -> bool {
        let tables = tables.into_iter().copied().filter(|_| !self.recorded.is_empty());
        let (mut seen, mut pending) = (BTreeSet::new(), Vec::from_iter(tables));
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                pending.extend(self.versions(id).flat_map(|(_, version)| version.sources()));
            }
        }
        !seen.is_disjoint(&self.recorded)
    }

    /// Whether it has the right on all rows. `table` is the definition that is to be used, which may be one of the past.
    pub fn allows(&self, principal: &Principal, privilege: Privilege, table: &Table) -> bool {
        self.allows_some(principal, privilege, table)
            && (privilege != Privilege::Select || principal.policies_on(table.id).is_none())
    }

    /// The same, though policies may hide rows from it.
    pub fn allows_some(&self, principal: &Principal, privilege: Privilege, table: &Table) -> bool {
        principal.is_admin()
            || (self.is_granted(principal, privilege, table)
                && !self.is_outdated_view(table)
                && self.is_backed(principal, table))
    }

    pub fn is_granted(&self, principal: &Principal, privilege: Privilege, table: &Table) -> bool {
        // A grant on a schema does not bring back what was dropped before it.
        let by_schema = principal.granted(privilege, Securable::Schema(table.name.schema.clone()));
        let by_schema = by_schema.is_some_and(|granted| self.dropped(table.id).is_none_or(|dropped| granted < dropped));
        let is_audited = privilege == Privilege::Select && table.id.is_trail() && principal.is_auditor();
        ((by_schema && !APART.contains(&table.id))
            || (is_audited && table.id != TableId::REJECTED)
            || principal.granted(privilege, Securable::Table(table.id)).is_some()
            || self.owns(principal, table))
            && (privilege != Privilege::Insert || table.is_register())
            && table.id != TableId::KEPT_READS
    }

    /// Whether it defined a table last, and still may create in its schema.
    pub fn owns(&self, principal: &Principal, table: &Table) -> bool {
        self.version(table.id, CommitId::LATEST).and_then(|(_, last)| last.owner()) == Some(&principal.identity)
            && principal.may_create_in(&table.name.schema)
    }

    /// A state table holds all that its query gives. So one that a person defined is open only while she can read all of what
    /// it is derived from, and only to readers from whom no policy hides any of that.
    pub fn is_backed(&self, reader: &Principal, table: &Table) -> bool {
        let (mut seen, mut pending) = (BTreeSet::new(), Vec::from_iter(table.history().map(|_| table.id)));
        while let Some(id) = pending.pop() {
            let last = self.version(id, CommitId::LATEST).filter(|(_, last)| last.history().is_some());
            let Some(owner) = last.and_then(|(_, last)| last.owner()).filter(|_| seen.insert(id)) else { continue };
            let Some(owner) = self.access.current(owner) else { return false };
            for source in self.versions(id).flat_map(|(_, version)| self.behind_views(version)) {
                let is_limited = [reader, owner].iter().any(|own| own.policies_on(source.id).is_some());
                if is_limited || !(owner.is_admin() || self.is_granted(owner, Privilege::Select, source)) {
                    return false;
                }
                pending.push(source.id);
            }
        }
        true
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
        self.allows_some(principal, Privilege::Select, table) || (table.id.is_trail() && !APART.contains(&table.id))
    }

    /// Whether it may know a table and its columns. An auditor may know those that it cannot read.
    pub fn describes(&self, principal: &Principal, table: &Table) -> bool {
        self.shows(principal, table) || (principal.is_auditor() && !table.id.is_trail())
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
        principal.is_auditor()
            || principal.kind == PrincipalKind::Module
            || self.followers(name).any(|table| is_used(table))
    }

    pub fn holds_on_schema(&self, principal: &Principal, schema: &str) -> bool {
        principal.is_auditor()
            || principal.rights.grants.keys().any(|(_, on)| matches!(on, Securable::Schema(name) if name == schema))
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
