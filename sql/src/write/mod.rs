//! Gathers a statement's or a script's changes into one commit.

mod access;
mod contract;
mod define;
pub mod events;
pub mod ingest;
mod insert;
pub(crate) mod preview;
mod register;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use asofdb_catalog::definitions::{DefinitionChange, Definitions};
use asofdb_catalog::log::{Change, Commit, ReadSet};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{Table, TableName};
use serde::Serialize;

use crate::bind::{Binder, Scope};
use crate::decision_trail::decide::CarryOut;
use crate::decision_trail::tables;
use crate::engine::{Engine, Written};
use crate::erase;
use crate::erase::{Erasing, Reach, Request};
use crate::parse::Write;
use crate::procedure::Procedure;
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::no_such_table;
use crate::system::is_reserved;

/// Nothing is visible, and nothing stays on disk, unless `commit` succeeds.
pub(crate) struct Transaction<'a> {
    engine: &'a Arc<Engine>,
    job: &'a Arc<Job>,
    /// Its point is the commit that every step reads.
    scope: Scope,
    binder: Binder<'a>,
    /// With the steps so far applied. The log checks them again against what came in between.
    definitions: Arc<Definitions>,
    changes: Vec<Change>,
    row_count: i64,
    /// Of each append. The log may find more than were dropped early.
    repeats: Vec<Arc<AtomicI64>>,
    dropped_early: i64,
    carry_out: CarryOut,
    erasing: Erasing,
    /// It only shows what a proposed change would do.
    is_trial: bool,
}

impl<'a> Transaction<'a> {
    pub(crate) fn begin(
        engine: &'a Arc<Engine>,
        caller: &Caller,
        parameters: Option<Parameters>,
        job: &'a Arc<Job>,
    ) -> Result<Self> {
        caller.check_can_write()?;
        let (mut scope, head) = (Scope::new(engine, caller, parameters)?, engine.store().head());
        scope.point.commit = head.commit;
        let (binder, definitions) = (Binder::new(engine, caller.principal.clone()), head.definitions);
        Ok(Self {
            engine,
            job,
            scope,
            binder,
            definitions,
            changes: Vec::new(),
            row_count: 0,
            repeats: Vec::new(),
            dropped_early: 0,
            carry_out: CarryOut::default(),
            erasing: Erasing::default(),
            is_trial: false,
        })
    }

    pub(crate) async fn run(&mut self, step: &Write) -> Result<()> {
        match step {
            Write::Insert { table, columns, query } => self.insert(table, columns, query).await,
            Write::Mutate { verb, table } => {
                let table = self.register(&table.in_schema(&self.scope.schema))?;
                Err(Error::invalid(format!(
                    "{} is a register and keeps every row, so {verb} is refused. Insert a correcting event instead.",
                    table.name
                )))
            }
            Write::CarryOut(call) => {
                let id = Procedure::arguments(call, &self.scope, &mut self.binder.parameter_types)?.proposal_id()?;
                self.carry_out(id).await
            }
            Write::Erase(call) => {
                match Procedure::arguments(call, &self.scope, &mut self.binder.parameter_types)?.erasure()? {
                    request if request.is_dry_run => {
                        Err(Error::invalid("A script gives no rows, so it has no dry run. Send that call by itself."))
                    }
                    request => self.erase(&request).await.map(drop),
                }
            }
            definition => self.run_definition(definition).await,
        }
    }

    pub(crate) async fn erase(&mut self, request: &Request) -> Result<Reach> {
        self.erasing.add(self.engine, &self.scope, self.job, request).await
    }

    /// For rows of the trail that belong in the same commit.
    pub(crate) async fn record<T: Serialize>(&mut self, table: TableId, row: T) -> Result<()> {
        self.changes.push(Change::Append(tables::rows(self.engine, table, self.row_count, &[row]).await?));
        self.row_count += 1;
        Ok(())
    }

    pub(crate) async fn carry_out(&mut self, proposal_id: i64) -> Result<()> {
        let row = self.carry_out.add(self.engine, &self.job.principal, proposal_id, self.row_count).await?;
        self.row_count += row.count();
        self.changes.push(Change::Append(row));
        Ok(())
    }

    /// Finds the types of the steps' parameters, without running them.
    pub(crate) async fn prepare(mut self, steps: &[Write]) -> Result<ParameterTypes> {
        for step in steps {
            // An admin's step may need one before it to have run. Nobody else can define anything.
            self.note_parameters(step)
                .await
                .or_else(|error| if self.job.principal.is_admin() { Ok(()) } else { Err(error) })?;
        }
        Ok(self.binder.parameter_types)
    }

    pub(crate) fn define(&mut self, change: DefinitionChange) -> Result<()> {
        self.note(&change)?;
        self.changes.push(Change::Define(change));
        Ok(())
    }

    fn note(&mut self, change: &DefinitionChange) -> Result<()> {
        Arc::make_mut(&mut self.definitions).apply(self.scope.point.commit.next(), change)?;
        let table = change.table().and_then(|id| self.definitions.version(id, CommitId::LATEST));
        self.binder.written.extend(table.map(|(_, table)| table.name.clone()));
        Ok(())
    }

    /// The register that a write names.
    fn register(&self, name: &TableName) -> Result<Arc<Table>> {
        let allows = |privilege, table: &Table| self.definitions.allows(&self.job.principal, privilege, table);
        match self.definitions.current(name).filter(|table| !table.id.is_trail()) {
            Some(table) if table.is_register() && allows(Privilege::Insert, table) => Ok(table.clone()),
            Some(table) if table.is_register() && allows(Privilege::Select, table) => {
                Err(Error::denied(format!("{} may read {name}, but has no INSERT on it.", self.job.principal.name())))
            }
            Some(table) if allows(Privilege::Select, table) => {
                let lineage = self.definitions.lineage(table.id, CommitId::LATEST);
                let sources = lineage.into_iter().filter_map(|id| self.definitions.version(id, CommitId::LATEST));
                let registers: Vec<String> = sources
                    .filter(|(_, source)| source.is_register() && allows(Privilege::Select, source))
                    .map(|(_, source)| source.name.to_string())
                    .collect();
                let target = if registers.is_empty() { "a register".to_owned() } else { registers.join(" or ") };
                Err(Error::invalid(format!(
                    "{name} is a {} and is derived, so nobody writes to it. Insert an event into {target} instead.",
                    table.noun()
                )))
            }
            _ => Err(self.missing(name)),
        }
    }

    /// The error for a write to a name that no user's table bears.
    fn missing(&self, name: &TableName) -> Error {
        match name.schema.as_str() {
            schema if is_reserved(schema) => {
                Error::invalid(format!("{name} is in the server's schema and cannot be written."))
            }
            _ => no_such_table(&self.definitions, &self.job.principal, name),
        }
    }

    /// Makes no commit if there is nothing to change, as after `IF NOT EXISTS`.
    pub(crate) async fn commit(self, is_serializable: bool) -> Result<Written> {
        self.commit_if_unchanged(is_serializable, Vec::new()).await
    }

    pub(crate) async fn commit_if_unchanged(
        mut self,
        is_serializable: bool,
        also_read: Vec<ReadSet>,
    ) -> Result<Written> {
        let is_erasure = !self.erasing.is_empty();
        if is_erasure {
            self.changes.extend(std::mem::take(&mut self.erasing).into_changes(self.engine).await?);
        }
        if self.changes.is_empty() {
            return Ok(Written { repeats: self.dropped_early, ..Written::default() });
        }
        let read = ReadSet {
            at: self.scope.point.commit,
            tables: self.binder.read,
            everything: self.binder.reads_system,
            ..ReadSet::default()
        };
        let is_of_rights =
            self.changes.iter().any(|change| matches!(change, Change::Define(DefinitionChange::Access { .. })));
        let (actor, kind) = (self.job.principal.clone(), self.job.kind);
        let (lock, carried) =
            self.job.guard(self.carry_out.confirm(self.engine, &actor, is_serializable)).await?.unzip();
        let reads = is_serializable.then_some(read).into_iter().chain(carried).chain(also_read).collect();
        let commit = Commit { actor: Some(actor), kind, changes: self.changes, reads, at: None };
        let commit = match is_of_rights {
            false => self.engine.store().commit(commit).await?,
            // A task of its own, so that others' queries end even if this client goes away.
            true => {
                let engine = self.engine.clone();
                tokio::spawn(async move {
                    engine.store().commit(commit).await.inspect(|_| engine.jobs.end_restricted(engine.store()))
                })
                .await??
            }
        };
        if is_erasure {
            drop(lock);
            let unfinished = |error| {
                Error::new(
                    ErrorKind::OutcomeUnknown,
                    format!(
                        "Commit {commit} made the erasure, but some files still hold the values: {error} The server keeps trying, and system.erasures shows when it is done."
                    ),
                )
            };
            erase::finish(self.engine).await.map_err(unfinished)?;
        }
        let repeats = self.repeats.iter().map(|count| count.load(Ordering::Relaxed)).sum();
        Ok(Written { commit: Some(commit), rows: self.row_count + self.dropped_early - repeats, repeats })
    }
}
