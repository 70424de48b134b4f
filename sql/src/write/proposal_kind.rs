//! Declaring a kind of proposal, and running its insert.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Fields, Schema};
use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::proposal_kind::{CHANGE, Insertion, ProposalKind};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{BoundQuery, Table};

use super::Transaction;
use super::insert::targets;
use crate::parse::proposal_kind::KindDefinition;
use crate::parse::{Name, Options, stored_query};
use crate::translate::scope::{Purpose, Scope};

impl Transaction<'_> {
    pub(super) async fn create_proposal_kind(&mut self, definition: &KindDefinition) -> Result<()> {
        let name = definition.name.clone();
        match self.definitions.proposal_kind(&name, CommitId::LATEST) {
            _ if name == CHANGE => {
                return Err(Error::invalid(format!("The kind '{CHANGE}' belongs to system.propose_change.")));
            }
            Some(_) if definition.if_not_exists => return Ok(()),
            Some(_) if !definition.or_replace => {
                return Err(Error::new(ErrorKind::AlreadyExists, format!("The proposal kind {name} already exists.")));
            }
            _ => {}
        }
        let fields = definition.columns.iter().map(|column| self.field(column)).collect::<Result<Fields>>()?;
        let columns = Column::from_fields(&fields)?;
        self.scope.payload =
            Some(payload_row(&columns, columns.iter().map(|column| new_null_array(&column.kind.arrow(), 1)))?);
        let kind = ProposalKind {
            columns,
            time_zone: self.scope.planner.zone.clone(),
            creator: self.job.principal.identity.clone(),
            holds_while: self
                .bind_clause("HOLDS WHILE", &definition.holds_while, ("BOOLEAN", |kind| *kind == DataType::Boolean))
                .await?,
            approvals: self
                .bind_clause("APPROVALS", &definition.approvals, ("whole number", DataType::is_integer))
                .await?,
            valid_for: self
                .bind_clause(
                    "VALID FOR",
                    &definition.valid_for,
                    ("INTERVAL", |kind| matches!(kind, DataType::Interval(_))),
                )
                .await?,
            carry_out: match &definition.carry_out {
                Some((register, columns, sql)) => Some(
                    self.bind_insertion(register, columns, sql).await.map_err(|error| error.context("CARRY OUT"))?,
                ),
                None => None,
            },
        };
        self.scope.payload = None;
        self.define(DefinitionChange::ProposalKind { name, kind: Some(Arc::new(kind)) })
    }

    /// `wanted` names the type of the query's one column, and tests for it.
    async fn bind_clause(
        &mut self,
        clause: &str,
        sql: &Option<String>,
        wanted: (&str, fn(&DataType) -> bool),
    ) -> Result<Option<BoundQuery>> {
        let Some(sql) = sql else { return Ok(None) };
        let (plan, query) =
            self.bind(sql, &mut Options::new(), Purpose::Read).await.map_err(|error| error.context(clause))?;
        match &plan.schema().fields()[..] {
            [only] if wanted.1(only.data_type()) => Ok(Some(query)),
            _ => Err(Error::invalid(format!("{clause} must give one {}.", wanted.0))),
        }
    }

    async fn bind_insertion(&mut self, register: &Name, columns: &[String], sql: &str) -> Result<Insertion> {
        let name = register.in_schema(&self.scope.schema);
        let table = match self.definitions.current(&name).filter(|table| table.is_register() && !table.id.is_trail()) {
            Some(table) => table.clone(),
            None => self.register(&name)?,
        };
        let (plan, query) = self.bind(sql, &mut Options::new(), Purpose::Write).await?;
        let sink = self.sink(table.clone(), targets(&table, columns)?)?;
        sink.check_width(plan.schema().fields().len())?;
        Ok(Insertion {
            register: table.id,
            fields: sink.targets.iter().map(|place| table.columns[*place].id).collect(),
            query,
        })
    }

    pub(super) fn check_writes_to(&self, kind: &str, register: &Table) -> Result<()> {
        match self.definitions.proposal_kind(kind, CommitId::LATEST).and_then(|kind| kind.carry_out.as_ref()) {
            Some(insertion) if insertion.register == register.id => Ok(()),
            _ => Err(Error::invalid(format!(
                "There is no proposal kind {kind} whose CARRY OUT inserts into {}, so nothing could write to it.",
                register.name
            ))),
        }
    }

    /// Runs a kind's insert. `scope` has the payload, and the rights of the kind's owner.
    pub(crate) async fn insert_approved(&mut self, kind: &str, insertion: &Insertion, scope: Scope) -> Result<()> {
        let table = self.definitions.live(insertion.register)?.clone();
        if !self.definitions.allows(&scope.reader, Privilege::Insert, &table) {
            return Err(Error::denied(format!(
                "{}, who defined it, has no INSERT on {}.",
                scope.reader.name(),
                table.name
            )));
        }
        let places = insertion.fields.iter().map(|id| table.columns.iter().position(|column| column.id == *id));
        let places = places
            .collect::<Option<_>>()
            .ok_or_else(|| Error::invalid(format!("{} has lost a column.", table.name)))?;
        (self.scope.planner, self.binder.caller, self.binder.is_nested) =
            (scope.planner.clone(), scope.reader.clone(), true);
        let first = self.changes.len();
        self.fill(self.sink(table, places)?, &*stored_query(&insertion.query.sql)?, &scope).await?;
        for change in &mut self.changes[first..] {
            if let Change::Append(rows) = change {
                rows.approved_as = Some(kind.to_owned());
            }
        }
        Ok(())
    }
}

/// The row that `payload` stands for, of one value for each column, in the types that queries see.
pub(crate) fn payload_row(columns: &[Column], values: impl Iterator<Item = ArrayRef>) -> Result<RecordBatch> {
    let schema = Arc::new(Schema::new(
        columns.iter().map(|column| column.query_field().with_nullable(true)).collect::<Fields>(),
    ));
    let values = values.zip(schema.fields()).map(|(value, field)| arrow::compute::cast(&value, field.data_type()));
    Ok(relabel(&values.collect::<Result<Vec<_>, _>>()?, &schema, 1)?)
}
