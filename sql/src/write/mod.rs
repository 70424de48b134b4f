//! Gathers a statement's or a script's changes into one commit.

mod access;
pub(crate) mod apply;
mod cascade;
mod conditions;
mod contract;
mod define;
pub mod events;
pub mod followed;
pub mod ingest;
mod insert;
mod mend;
pub(crate) mod open;
mod owned;
pub(crate) mod preview;
mod principals;
pub(crate) mod proposal_kind;
pub mod records;
mod register;
pub mod snapshot;
pub mod source;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use asofdb_catalog::commit::{Change, Commit, ReadSet};
use asofdb_catalog::definitions::{DefinitionChange, Definitions};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Identity;
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{POSTGRES_SCHEMA, Table, TableName, is_reserved};
use asofdb_catalog::scan::read_log::ReadLog;
use asofdb_catalog::state::history::History;
use asofdb_catalog::store::mending::Mending;
use datafusion::logical_expr::LogicalPlan;

use self::apply::Wanted;
use self::insert::Sink;
use crate::bind::{Binder, Footprint};
use crate::context::Context;
use crate::parse::Write;
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::no_such_table;
use crate::translate::scope::{Purpose, Scope};
use datafusion::sql::sqlparser::ast::Query;

/// What a write did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    /// `None` if nothing changed.
    pub commit: Option<CommitId>,
    pub rows: i64,
    /// Rows that were dropped, as their event ids were known.
    pub repeats: i64,
}

/// Gathers writes into one commit. Nothing is visible, and nothing stays on disk, unless `commit` succeeds.
pub(crate) struct Transaction<'a> {
    context: &'a Arc<Context>,
    job: &'a Arc<Job>,
    /// Its point is the commit that every step reads.
    scope: Scope,
    binder: Binder<'a>,
    /// The definitions with the steps so far applied. The writer task checks the steps again, against any commits in
    /// between.
    definitions: Arc<Definitions>,
    changes: Vec<Change>,
    row_count: i64,
    /// For each append, a counter of its repeated events. The writer task may find more than were dropped before the commit.
    repeats: Vec<Arc<AtomicI64>>,
    dropped_early: i64,
    /// If it is only a trial, the commit whose rows count.
    trial_at: Option<CommitId>,
    read_log: Arc<ReadLog>,
    /// What must be unchanged at any isolation level.
    conditions: Vec<ReadSet>,
    /// It is a source's own, and so may change the tables that follow it.
    is_of_source: bool,
    /// More statements will follow. Their inserts go on in one sink while they can, so that rows sent one by one cost little.
    stays_open: bool,
    unfinished: Option<Sink>,
    postponed: Postponed,
    /// For `apply`: the definitions that are still to come. Each is made once another needs it.
    wanted: BTreeMap<TableName, Wanted>,
}

/// What a transaction's definitions leave for its later steps, and for its commit.
#[derive(Clone, Default)]
struct Postponed {
    has_definitions: bool,
    /// Of the state tables that it has defined.
    histories: Vec<Arc<History>>,
    /// The tables whose dependants are defined again.
    cascading: BTreeSet<TableId>,
    /// The views among them whose columns have changed.
    reshaped: BTreeSet<TableId>,
    /// The tables whose new rows cannot be read before the commit.
    unbuilt: BTreeSet<TableId>,
    /// The tables that `CASCADE` is defining again keep their creators, and whether those were no admins.
    creators: BTreeMap<TableName, (Identity, bool)>,
    /// The files' definitions that `apply` found as they are stored.
    unchanged: BTreeMap<TableName, Wanted>,
    mending: Mending,
}

impl<'a> Transaction<'a> {
    pub(crate) fn begin(
        context: &'a Arc<Context>,
        caller: &Caller,
        parameters: Option<Parameters>,
        job: &'a Arc<Job>,
    ) -> Result<Self> {
        caller.check_can_write()?;
        let (mut scope, head) = (context.scope(caller, parameters)?, context.store().head());
        scope.point.commit = head.commit;
        let (binder, definitions) = (Binder::new(context, caller.principal.clone()), head.definitions);
        Ok(Self {
            context,
            job,
            scope,
            binder,
            definitions,
            changes: Vec::new(),
            row_count: 0,
            repeats: Vec::new(),
            dropped_early: 0,
            trial_at: None,
            read_log: Arc::default(),
            conditions: Vec::new(),
            is_of_source: false,
            stays_open: false,
            unfinished: None,
            postponed: Postponed::default(),
            wanted: BTreeMap::new(),
        })
    }

    pub(crate) fn into_one_of_a_source(self) -> Self {
        Self { is_of_source: true, ..self }
    }

    /// Another, for a commit that must come first.
    fn sibling(&self) -> Result<Self> {
        let caller = Caller::with(self.job.principal.clone(), &self.scope.schema, &self.scope.planner.zone);
        Self::begin(self.context, &caller, None, self.job)
    }

    /// For a commit that is made elsewhere.
    pub(crate) fn into_changes(self) -> Vec<Change> {
        self.changes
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
            definition => {
                self.finish_rows().await?;
                self.check_may_run(definition)?;
                Box::pin(self.run_definition(definition)).await.map_err(|error| self.without_hidden_users(error))
            }
        }
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    /// What its steps have shown of the types of their parameters.
    pub(crate) fn parameter_types(&mut self) -> &mut ParameterTypes {
        &mut self.binder.parameter_types
    }

    /// The `_seq` of the next row.
    pub(crate) fn next_seq(&self) -> i64 {
        self.row_count
    }

    /// Takes a change that was prepared and authorised elsewhere. Its rows must begin at `next_seq`.
    pub(crate) fn push(&mut self, change: Change) {
        if let Change::Append(rows) = &change {
            self.row_count += rows.count();
        }
        self.changes.push(change);
    }

    /// Makes the commit fail if any of this has changed.
    pub(crate) fn require(&mut self, unchanged: ReadSet) {
        self.conditions.push(unchanged);
    }

    /// Plans a query whose rows are to be written.
    async fn plan_rows(&mut self, query: &Query, scope: &Scope) -> Result<LogicalPlan> {
        self.binder.read_log = Some(self.read_log.clone());
        let plan = self.binder.query(query.clone(), scope, Purpose::Write).await;
        self.binder.read_log = None;
        if scope.parameters.is_some() {
            self.note_copy(&self.binder.footprint);
        }
        plan
    }

    /// A copy, a count or an error can show rows that leave no receipt.
    fn note_copy(&self, footprint: &Footprint) {
        if self.definitions.records_reads(footprint.shown()) {
            self.context.access_log.note_use("copy", &self.job.principal, self.job.kind, &self.job.sql);
        }
    }

    pub(crate) fn define(&mut self, change: DefinitionChange) -> Result<()> {
        self.note(&change)?;
        self.changes.push(Change::Define(change));
        Ok(())
    }

    fn note(&mut self, change: &DefinitionChange) -> Result<()> {
        if matches!(change, DefinitionChange::CreateSchema(name) if name == POSTGRES_SCHEMA) {
            return Err(Error::invalid(format!("The schema {POSTGRES_SCHEMA} belongs to the server. Use another.")));
        }
        if !self.is_of_source {
            self.check_leaves_followed(change)?;
        }
        self.check_may_make(change).and(self.check_comes_before_its_users(change))?;
        self.postponed.has_definitions = true;
        let own = self.own_commit();
        Arc::make_mut(&mut self.definitions).apply(own, change)?;
        if !change.tables().iter().any(|id| self.postponed.cascading.contains(id)) {
            self.definitions.check_dependants(own, [change])?;
        }
        let table = change.tables().into_iter().filter_map(|id| self.definitions.version(id, CommitId::LATEST));
        self.binder.written.extend(table.map(|(_, table)| table.name.clone()));
        Ok(())
    }

    /// Stands for the number of its commit in its own definitions.
    fn own_commit(&self) -> CommitId {
        self.scope.point.commit.next()
    }

    /// The register that a write names.
    fn register(&self, name: &TableName) -> Result<Arc<Table>> {
        let allows = |privilege, table: &Table| self.definitions.allows_some(&self.job.principal, privilege, table);
        match self.definitions.current(name).filter(|table| !table.id.is_trail()) {
            Some(table) if table.is_register() && allows(Privilege::Insert, table) => {
                self.definitions.check_not_followed(table.id)?;
                self.definitions.check_approved(table.id, None).map(|()| table.clone())
            }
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
    pub(crate) async fn commit(mut self, is_serializable: bool) -> Result<Written> {
        if !self.postponed.cascading.is_empty() {
            self.job
                .guard(Box::pin(self.finish_definitions()))
                .await
                .map_err(|error| self.without_hidden_users(error))?;
        }
        if self.changes.is_empty() {
            return Ok(Written { repeats: self.dropped_early, ..Written::default() });
        }
        let (at, (whole, keys)) = (self.scope.point.commit, self.read_log.take());
        let tables = whole.into_iter().flat_map(|table| self.definitions.lineage(table, at)).collect();
        let read = ReadSet {
            at,
            tables,
            keys,
            definitions: self.binder.read,
            everything: self.binder.reads_system,
            ..ReadSet::default()
        };
        let is_of_rights =
            self.changes.iter().any(|change| matches!(change, Change::Define(own) if own.is_of_rights()));
        let (actor, kind) = (self.job.principal.clone(), self.job.kind.name());
        let reads = is_serializable.then_some(read).into_iter().chain(self.conditions).collect();
        let mut commit = Commit { actor: Some(actor), kind, changes: self.changes, reads, at: None };
        let mut exclusion = self.job.take_exclusion();
        if !self.postponed.mending.is_empty() {
            // The mending takes locks of its own.
            exclusion = Default::default();
            self.job.guard(Box::pin(self.context.store().mend(self.postponed.mending, &mut commit))).await?;
        }
        self.job.contention.lock().0 = commit.tables_used(&self.definitions);
        let commit = match is_of_rights {
            false => self.context.store().commits().commit_with(commit, exclusion).await?,
            // A task of its own, so that others' queries end even if this client goes away.
            true => {
                let context = self.context.clone();
                tokio::spawn(async move {
                    context
                        .store()
                        .commits()
                        .commit_with(commit, exclusion)
                        .await
                        .inspect(|_| context.jobs.end_restricted(context.store()))
                })
                .await??
            }
        };
        let repeats = self.repeats.iter().map(|count| count.load(Ordering::Relaxed)).sum();
        Ok(Written { commit: Some(commit), rows: self.row_count + self.dropped_early - repeats, repeats })
    }
}
