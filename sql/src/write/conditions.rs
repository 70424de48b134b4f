//! Rights that go by a condition: row policies, and limits on `APPROVE`. Also `'record-reads'`.

use std::sync::Arc;

use arrow::array::new_null_array;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::model::access::{AccessChange, PUBLIC};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Condition, Policy, Privilege};

use super::Transaction;
use super::proposal_kind::payload_row;
use crate::parse::access::{PolicyDefinition, Target};
use crate::parse::{Name, Options, RECORD_OPTION};
use crate::translate::scope::Purpose;

impl Transaction<'_> {
    /// `from` is the words between `SELECT true` and `WHERE`.
    async fn condition(&mut self, from: &str, text: &str) -> Result<Condition> {
        let (_, query) =
            self.bind(&format!("SELECT true {from} WHERE ({text}\n)"), &mut Options::new(), Purpose::Read).await?;
        Ok(Condition { text: text.trim().to_owned(), query })
    }

    pub(super) async fn create_policy(&mut self, own: &PolicyDefinition) -> Result<()> {
        let (table, name, access) = (self.existing(&own.table)?, own.name.clone(), self.definitions.access());
        if !own.or_replace && access.policies().contains_key(&(table.id, name.clone())) {
            let message = format!("The policy {name} on {} already exists.", table.name);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        let is_for_all = own.to.iter().any(|name| name == PUBLIC && access.find(name).is_none());
        let named = own.to.iter().filter(|_| !is_for_all);
        let to = named.map(|name| access.holdings(name).and_then(|_| access.identity(name))).collect::<Result<_>>()?;
        let condition = self.condition(&format!("FROM {}", table.name.qualified()), &own.condition).await?;
        self.define(DefinitionChange::Policy {
            table: table.id,
            name,
            policy: Some(Arc::new(Policy { to, condition })),
        })
    }

    /// A policy outlives its table, whose past can still be read. It is dropped from the last table that had it under this name.
    pub(super) fn drop_policy(&mut self, name: &str, table: &Name, if_exists: bool) -> Result<()> {
        let (table, policies) = (table.in_schema(&self.scope.schema), self.definitions.access().policies());
        let bearers = self.definitions.every_table().filter(|own| own.name == table);
        let found = bearers.filter(|own| policies.contains_key(&(own.id, name.to_owned())));
        match found.map(|own| own.id).max_by_key(|id| self.definitions.dropped(*id).unwrap_or(CommitId::LATEST)) {
            Some(table) => self.define(DefinitionChange::Policy { table, name: name.to_owned(), policy: None }),
            None if if_exists => Ok(()),
            None => Err(Error::not_found(format!("{table} has no policy {name}. system.policies lists them."))),
        }
    }

    pub(super) async fn grant_where(
        &mut self,
        (privileges, targets): (&[Privilege], &[Target]),
        text: &str,
        holders: &[String],
    ) -> Result<()> {
        for target in targets {
            let ([Privilege::Approve], Target::Proposal(name)) = (privileges, target) else {
                return Err(Error::invalid("Only APPROVE ON PROPOSAL takes a WHERE. For rows, use CREATE POLICY."));
            };
            let undeclared = || {
                Error::not_found(format!(
                    "There is no proposal kind {name}, whose payload a WHERE could use. Declare it first."
                ))
            };
            let columns = &self.definitions.proposal_kind(name, CommitId::LATEST).ok_or_else(undeclared)?.columns;
            self.scope.payload =
                Some(payload_row(columns, columns.iter().map(|column| new_null_array(&column.kind.arrow(), 1)))?);
            let limit = Arc::new(self.condition("", text).await?);
            self.scope.payload = None;
            for holder in holders {
                self.change_access(holder, AccessChange::GrantWhere(name.clone(), limit.clone()))?;
            }
        }
        Ok(())
    }

    pub(super) fn record_reads(&mut self, table: TableId, value: &str) -> Result<()> {
        let is_on = match value.to_lowercase().as_str() {
            "all" => true,
            "agents" => false,
            _ => return Err(Error::invalid(format!("'{RECORD_OPTION}' is 'all' or 'agents'."))),
        };
        let is_so = self.definitions.has_record_reads(table) == is_on;
        if is_so { Ok(()) } else { self.define(DefinitionChange::RecordReads { table, is_on }) }
    }
}
