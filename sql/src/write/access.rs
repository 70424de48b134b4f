//! Grants and comments.

use std::sync::Arc;

use asofdb_catalog::definitions::{Commented, DefinitionChange};
use asofdb_catalog::model::access::AccessChange;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::rights::{Privilege, Securable};
use asofdb_catalog::model::table::{SYSTEM_SCHEMA, Table, is_reserved};

use super::Transaction;
use crate::parse::Name;
use crate::parse::access::Target;

impl Transaction<'_> {
    pub(super) fn change_access(&mut self, principal: &str, change: AccessChange) -> Result<()> {
        self.define(DefinitionChange::Access { principal: principal.to_owned(), change })
    }

    pub(super) fn existing(&self, name: &Name) -> Result<Arc<Table>> {
        let name = name.in_schema(&self.scope.schema);
        self.definitions.current(&name).cloned().ok_or_else(|| self.missing(&name))
    }

    fn user_schema(&self, name: &str) -> Result<String> {
        self.definitions.check_user_schema(name).map(|()| name.to_owned())
    }

    /// What a target stands for, and the privileges that can be held on it.
    fn securables(&self, target: &Target, is_grant: bool) -> Result<(Vec<Securable>, &'static [Privilege])> {
        const BOTH: &[Privilege] = &[Privilege::Select, Privilege::Insert];
        Ok(match target {
            Target::Database => (vec![Securable::Database], &[Privilege::Admin, Privilege::Audit]),
            Target::Proposal(kind) => (
                vec![Securable::Proposal(kind.clone())],
                &[Privilege::Propose, Privilege::Approve, Privilege::CarryOut],
            ),
            Target::Schema(name) if name == SYSTEM_SCHEMA => {
                (vec![Securable::Schema(name.clone())], &[Privilege::Select])
            }
            Target::Schema(name) => (
                vec![Securable::Schema(self.user_schema(name)?)],
                &[Privilege::Select, Privilege::Insert, Privilege::Create],
            ),
            Target::Table(name) | Target::Column(name, _)
                if is_reserved(&name.in_schema(&self.scope.schema).schema) =>
            {
                let table = self.existing(name).ok().filter(|table| table.id != TableId::KEPT_READS).ok_or_else(|| {
                    Error::invalid("This system table takes no grants: it shows what its reader may see. A view over it can show more.")
                })?;
                (vec![Securable::Table(table.id)], &[Privilege::Select])
            }
            Target::Table(name) | Target::Column(name, _) if is_grant => {
                let table = self.existing(name)?;
                (vec![Securable::Table(table.id)], if table.is_register() { BOTH } else { &[Privilege::Select] })
            }
            // A grant outlives its table, whose past can still be read. So a revoke covers every table that has had the
            // name.
            Target::Table(name) | Target::Column(name, _) => {
                let name = name.in_schema(&self.scope.schema);
                let bearers = self.definitions.every_table().filter(|table| table.name == name);
                let bearers: Vec<_> = bearers.map(|table| Securable::Table(table.id)).collect();
                if bearers.is_empty() {
                    return Err(self.missing(&name));
                }
                (bearers, BOTH)
            }
        })
    }

    pub(super) fn change_rights(
        &mut self,
        is_grant: bool,
        privileges: &[Privilege],
        targets: &[Target],
        principals: &[String],
    ) -> Result<()> {
        for target in targets {
            let (securables, possible) = self.securables(target, is_grant)?;
            if let Some(wrong) = privileges.iter().find(|privilege| !possible.contains(privilege)) {
                let possible: Vec<String> = possible.iter().map(ToString::to_string).collect();
                return Err(Error::invalid(format!(
                    "{wrong} does not apply here. This takes {}.",
                    possible.join(" and ")
                )));
            }
            // `GRANT ALL` is about rows, so `CREATE` must be named.
            let all = possible.iter().filter(|privilege| !is_grant || **privilege != Privilege::Create);
            let meant: Vec<_> = if privileges.is_empty() { all.collect() } else { privileges.iter().collect() };
            for name in principals {
                for &privilege in &meant {
                    let is_own = |on: &Securable| {
                        self.definitions
                            .access()
                            .holdings(name)
                            .is_ok_and(|own| own.grants.contains_key(&(*privilege, on.clone())))
                    };
                    if !is_grant && !securables.iter().any(is_own) {
                        self.check_is_not_by_role(name, *privilege, &securables)?;
                    }
                    securables.iter().try_for_each(|on| self.change_right(is_grant, name, *privilege, on))?;
                    if !is_grant {
                        self.check_revoked(name, *privilege, target)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes no change where there is none to make, so that a needless `REVOKE` ends nobody's queries.
    fn change_right(&mut self, is_grant: bool, name: &str, privilege: Privilege, on: &Securable) -> Result<()> {
        let held = self.definitions.access().holdings(name)?.grants.get(&(privilege, on.clone()));
        match (is_grant, held.map(|grant| grant.limits.len())) {
            (true, None | Some(1..)) => self.change_access(name, AccessChange::Grant(privilege, on.clone())),
            (false, Some(_)) => self.change_access(name, AccessChange::Revoke(privilege, on.clone())),
            _ => Ok(()),
        }
    }

    /// A `REVOKE` that can take nothing must not pass for one that did.
    fn check_is_not_by_role(&self, name: &str, privilege: Privilege, securables: &[Securable]) -> Result<()> {
        let access = self.definitions.access();
        let gives_it = |role: &&String| {
            access
                .holdings(role)
                .is_ok_and(|own| securables.iter().any(|on| own.grants.contains_key(&(privilege, on.clone()))))
        };
        match access.find(name).and_then(|principal| principal.rights.roles.iter().find(gives_it)) {
            Some(role) => Err(Error::invalid(format!(
                "{name} has this {privilege} through the role {role}. Revoke it from the role, or the role from {name}."
            ))),
            None => Ok(()),
        }
    }

    /// Refuses to revoke on a table what a grant on its schema still gives. The admin would believe that the table is
    /// closed.
    fn check_revoked(&self, name: &str, privilege: Privilege, target: &Target) -> Result<()> {
        let Target::Table(table) = target else { return Ok(()) };
        let table = table.in_schema(&self.scope.schema);
        match self
            .definitions
            .access()
            .holdings(name)?
            .grants
            .get(&(privilege, Securable::Schema(table.schema.clone())))
        {
            Some(_) => Err(Error::invalid(format!(
                "{name} would keep {privilege} on {table} through the schema {}. Revoke that first, and grant the other tables one by one.",
                table.schema
            ))),
            None => Ok(()),
        }
    }

    pub(super) async fn comment(&mut self, target: &Target, text: Option<String>) -> Result<()> {
        let on = match target {
            Target::Schema(name) => Commented::Schema(self.user_schema(name)?),
            Target::Table(name) => Commented::Table(self.existing(name)?.id),
            Target::Column(name, column) => {
                let table = self.existing(name)?;
                let names: Vec<String> = match table.is_view() {
                    true => self.view_columns(&table).await?.into_iter().map(|field| field.name().clone()).collect(),
                    false => table.columns.iter().map(|column| column.name.clone()).collect(),
                };
                if !names.contains(column) {
                    return Err(Error::invalid(format!(
                        "{} has no column {column}. It has {}.",
                        table.name,
                        names.join(", ")
                    )));
                }
                Commented::Column(table.id, column.clone())
            }
            Target::Proposal(kind) => Commented::Proposal(kind.clone()),
            Target::Database => return Err(Error::invalid("This takes no comment.")),
        };
        self.define(DefinitionChange::Comment { on, text })
    }
}
