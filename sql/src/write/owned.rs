//! What a person may define who is no admin: her own tables, in the schemas where she has `CREATE`.

use asofdb_catalog::definitions::{Commented, DefinitionChange};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Identity, Privilege};
use asofdb_catalog::model::table::{Table, TableName};

use super::Transaction;
use crate::parse::access::Target;
use crate::parse::{StateDefinition, ViewDefinition, Write};

impl Transaction<'_> {
    /// Who owns what it defines. The trial of a proposed change has none, as an admin will run that.
    pub(super) fn owner(&self) -> Option<Identity> {
        let principal = &self.job.principal;
        (!principal.is_admin() && self.trial_at.is_none()).then(|| principal.identity.clone())
    }

    fn check_owns(&self, table: &Table) -> Result<()> {
        let principal = &self.job.principal;
        let is_own = self.definitions.owns(principal, table);
        match principal.policies_on(table.id) {
            None if is_own => Ok(()),
            Some(_) if is_own => Err(Error::denied(format!(
                "A policy limits {} in {}, so only an admin can change it.",
                principal.name(),
                table.name
            ))),
            _ if self.definitions.shows(principal, table)
                || self.definitions.allows(principal, Privilege::Insert, table) =>
            {
                Err(Error::denied(format!(
                    "Only an admin can change {}, as it is not {}'s own. system.propose_change asks one.",
                    table.name,
                    principal.name()
                )))
            }
            _ => Err(self.missing(&table.name)),
        }
    }

    fn check_may_create(&self, name: &TableName) -> Result<()> {
        let principal = &self.job.principal;
        let refusal = || Error::denied(format!("{} has no CREATE on the schema {}.", principal.name(), name.schema));
        principal.may_create_in(&name.schema).then_some(()).ok_or_else(refusal)
    }

    /// Comes before the step is planned, whose errors could tell of a table that is not hers.
    pub(super) fn check_may_run(&self, step: &Write) -> Result<()> {
        let (names, is_new, is_changed) = match step {
            _ if self.owner().is_none() => return Ok(()),
            Write::CreateRegister { name, .. } => (std::slice::from_ref(name), true, false),
            Write::CreateState(StateDefinition { name, or_replace, .. })
            | Write::CreateView(ViewDefinition { name, or_replace, .. }) => {
                (std::slice::from_ref(name), true, *or_replace)
            }
            Write::Alter { name, .. }
            | Write::Rename { name, .. }
            | Write::AlterView { name, .. }
            | Write::Comment { target: Target::Table(name) | Target::Column(name, _), .. } => {
                (std::slice::from_ref(name), false, true)
            }
            Write::Drop { names, .. } => (&names[..], false, true),
            _ => return Err(Error::denied(format!("Only an admin can do this {}.", step.kind()))),
        };
        for name in names.iter().map(|name| name.in_schema(&self.scope.schema)) {
            if is_new {
                self.check_may_create(&name)?;
            }
            self.definitions.current(&name).filter(|_| is_changed).map_or(Ok(()), |table| self.check_owns(table))?;
        }
        Ok(())
    }

    /// Comes before each change, also those that `CASCADE` or an option leads to.
    pub(super) fn check_may_make(&self, change: &DefinitionChange) -> Result<()> {
        let is_guarded = |table: &Table| {
            table
                .rules()
                .is_some_and(|own| !own.requires_approval.is_empty() || own.contract.is_some() || own.retain.is_some())
        };
        let is_hers = |table: &Table| self.definitions.owns(&self.job.principal, table) && !is_guarded(table);
        let is_allowed = match change {
            _ if self.owner().is_none() => true,
            DefinitionChange::Load(_) => true,
            DefinitionChange::Create(table) => self.check_may_create(&table.name).map(|()| !is_guarded(table))?,
            DefinitionChange::Replace(table) => is_hers(self.definitions.live(table.id)?) && !is_guarded(table),
            DefinitionChange::Drop(id)
            | DefinitionChange::Comment { on: Commented::Table(id) | Commented::Column(id, _), .. } => {
                is_hers(self.definitions.live(*id)?)
            }
            _ => false,
        };
        let refusal = "Only an admin can change another's table, also by CASCADE, or one with 'contract', 'requires-approval' or 'retain', or set those or 'record-reads'.";
        if is_allowed { Ok(()) } else { Err(Error::denied(refusal)) }
    }

    /// An error may name a table that uses the one to be changed.
    pub(super) fn without_hidden_users(&self, error: Error) -> Error {
        let tables = self.definitions.tables(CommitId::LATEST);
        let hidden = tables.filter(|table| !self.definitions.shows(&self.job.principal, table));
        let text = hidden.fold(error.to_string(), |text, table| {
            text.replace(&format!("the {} {} uses", table.noun(), table.name), "another table uses")
        });
        if text == error.to_string() { error } else { Error::new(error.kind(), text) }
    }
}
