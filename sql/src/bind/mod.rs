//! Gives each name in a query the table that bore it at the right point.
//!
//! A view is stored as SQL with the ids of its tables, and is planned for each query, since a stored plan would be
//! stuck at one commit. Only a prepared key read keeps its plan.

pub(crate) mod changes;
pub(crate) mod plans;
mod policy;
pub(crate) mod references;
pub(crate) mod show_create;
mod system;
mod ties;
mod valid;
mod versions;
mod view;
mod walk;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::model::valid_time::ValidTime;
use asofdb_catalog::scan::read_log::ReadLog;
use asofdb_catalog::state::history::History;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Expr, Query, Value, visit_expressions};
use datafusion::sql::sqlparser::tokenizer::Location;

use crate::context::Context;
use crate::parse::inspect::reads_clock;
use crate::parse::{self, Clause, Explain};
use crate::session::parameters::ParameterTypes;
use crate::session::point::{Origin, Point};
use crate::translate::scope::{Purpose, Scope};

/// What a statement reads, at any point.
#[derive(Default)]
pub(crate) struct Footprint {
    /// The tables that its own text names, in order.
    pub named: Vec<(TableName, TableId)>,
    /// Every table, with all that it is derived from.
    pub tables: BTreeSet<TableId>,
    /// Whether the statement itself names something that no grant covers, as its rows depend on who reads it.
    pub is_private: bool,
    /// Whether it reads a user's table at a point that moves with the statement's: no changes, and no fixed point of its own.
    pub is_live: bool,
    /// Whether the statement, or a view that it reads, uses the time of its point.
    pub reads_clock: bool,
    /// Whether an `AS OF` in front of it names the same point whenever it runs.
    pub has_fixed_point: bool,
    /// Whether it reads a view whose past is closed to its reader.
    pub has_closed_past: bool,
    /// The connection's `valid_as_of`, if that bore on what it reads.
    pub valid_as_of: Option<Timestamp>,
    /// The commit of an `AS OF` in front of it.
    pub commit: Option<CommitId>,
    /// The tables whose rows it gives as evidence.
    pub quoted: BTreeSet<TableId>,
    pub points: Points,
}

impl Footprint {
    /// All tables whose rows its answer can show.
    pub(crate) fn shown(&self) -> impl Iterator<Item = &TableId> {
        self.tables.iter().chain(&self.quoted)
    }
}

/// Where in the past a query has read its tables.
#[derive(Clone, Debug, Default)]
pub struct Points {
    pub commits: BTreeSet<CommitId>,
    /// It also reads changes, all versions, or each row's own point.
    pub spans_commits: bool,
}

/// Where a recorded read first ran. When it is run again, system tables and a delivery's changes are still read at that point.
#[derive(Clone, Copy)]
pub(crate) struct Rerun {
    pub then: Point,
    /// For a delivery of a subscription, the commit after which it began.
    pub after: Option<CommitId>,
    /// Where its reader's entitlements are read.
    pub rights: Point,
}

/// Plans the queries of one statement, and notes what they read.
pub(crate) struct Binder<'a> {
    pub(crate) context: &'a Arc<Context>,
    /// The principal that gets the rows. Inside a view it differs from the scope's reader, who is the view's creator.
    pub(crate) caller: Arc<Principal>,
    /// What `current_user` gives in views, if that is not the caller: the subject of a policy or of a limit.
    pub subject: Option<Arc<Principal>>,
    /// The definitions to resolve names in, if not those of the head.
    pub definitions: Option<Arc<Definitions>>,
    /// The histories of the state tables that its transaction has defined so far.
    pub uncommitted: Vec<Arc<History>>,
    /// Whether feeds read each state table by the one definition that they are planned with.
    pub takes_latest: bool,
    /// The business time at which tables are read.
    valid_time: Option<ValidTime>,
    /// How many tables were read by business time.
    timed_reads: usize,
    /// Whether it plans the query of a materialized view, whose lookups keep the rows that they saw.
    keeps_lookups: bool,
    /// The commit at which a stored materialized view took the views that it reads.
    pub views_at: Option<CommitId>,
    /// How many tables were read through views that the caller has no right to read directly.
    pub hidden_reads: usize,
    /// Whether a policy has hidden rows.
    has_policies: bool,
    /// One who is shown a read that is run again, and whose own policies hold too.
    pub viewer: Option<Arc<Principal>>,
    /// Whether it plans the query of a policy.
    is_in_policy: bool,
    /// For that query: where it names its table, and the rows to take in its place.
    given: Option<(Location, LogicalPlan)>,
    /// Whether the point is one that a view's own text names, so that the caller had no say in it.
    pub(crate) is_at_stored_point: bool,
    /// What the script has changed so far, and so must not read.
    pub written: BTreeSet<TableName>,
    /// The tables read at the present, with all that they are derived from.
    pub read: BTreeSet<TableId>,
    pub reads_system: bool,
    /// Drivers read `pg_catalog` by themselves. So that alone needs no receipt, and gets in no transaction's way.
    reads_postgres_catalog: bool,
    /// Whether it, or a view that it reads, names a point or takes values from `pg_catalog`'s functions.
    is_of_its_moment: bool,
    /// Where a write notes the rows that it reads at the present.
    pub read_log: Option<Arc<ReadLog>>,
    pub footprint: Footprint,
    pub(crate) rerun: Option<Rerun>,
    /// Whether this is a proposer's query, planned to judge its proposal. Such a query must not in turn judge another.
    pub is_nested: bool,
    /// Whether it reads a source's register even where that lacks rows, and reverted rows too, as an erasure must.
    pub takes_what_is_there: bool,
    pub parameter_types: ParameterTypes,
    /// How many views deep the query being planned is.
    pub(crate) depth: usize,
    /// The depth of the query that names the view whose past is being judged.
    outermost: usize,
    /// Whether the rows will be written to a register, so that the order of events must be kept, even through views.
    keeps_register_order: bool,
    reference_count: usize,
    /// Whether the clock may decide what the view being planned gives.
    is_limited_by_clock: bool,
    /// Whether it has an `EXCEPT` or an `INTERSECT`, where one side only limits the other.
    is_limited_by_set: bool,
    /// A point at this time or later is no past.
    began: Timestamp,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(context: &'a Arc<Context>, caller: Arc<Principal>) -> Self {
        Self {
            context,
            caller,
            subject: None,
            definitions: None,
            uncommitted: Vec::new(),
            takes_latest: false,
            valid_time: None,
            timed_reads: 0,
            keeps_lookups: false,
            views_at: None,
            hidden_reads: 0,
            has_policies: false,
            viewer: None,
            is_in_policy: false,
            given: None,
            is_at_stored_point: false,
            written: BTreeSet::new(),
            read: BTreeSet::new(),
            reads_system: false,
            reads_postgres_catalog: false,
            is_of_its_moment: false,
            footprint: Footprint::default(),
            rerun: None,
            is_nested: false,
            takes_what_is_there: false,
            parameter_types: ParameterTypes::default(),
            depth: 0,
            outermost: 0,
            keeps_register_order: false,
            reference_count: 0,
            read_log: None,
            is_limited_by_clock: false,
            is_limited_by_set: false,
            began: context.store().now(),
        }
    }

    /// A binder to run a recorded read again. It may use views that were replaced since, as the reader had a right to them
    /// then.
    pub(crate) fn for_rerun(context: &'a Arc<Context>, reader: Arc<Principal>, rerun: Rerun) -> Self {
        Self { rerun: Some(rerun), is_nested: true, is_at_stored_point: true, ..Self::new(context, reader) }
    }

    /// Whether the same definitions and settings would give the same plan at a later commit.
    pub(crate) fn gives_lasting_plan(&self) -> bool {
        let is_of_server = self.reads_system || self.footprint.tables.iter().any(|table| table.is_trail());
        !(self.footprint.reads_clock || self.has_policies || self.is_of_its_moment || is_of_server)
    }

    fn note_present(&mut self, scope: &Scope) {
        if scope.point.origin == Origin::Present {
            self.began = self.began.min(scope.point.time);
        }
    }

    /// The value of a point's expression, unless it is a parameter that is not bound yet.
    fn point_value(&mut self, point: &Expr, expected: &DataType, scope: &Scope) -> Result<Option<ScalarValue>> {
        let _ = visit_expressions(point, |expr| {
            if let Expr::Value(value) = expr
                && let Value::Placeholder(id) = &value.value
            {
                self.parameter_types.points.insert(id.clone());
            }
            ControlFlow::<()>::Continue(())
        });
        scope.constant(point, expected, &mut self.parameter_types)
    }

    pub(crate) async fn point(&mut self, clause: &Clause, scope: &Scope) -> Result<Point> {
        let store = self.context.store();
        let expected = if clause.is_version { DataType::Int64 } else { scope.zoned_time() };
        match self.point_value(&clause.expr, &expected, scope)? {
            Some(value) if clause.is_version => Point::at_version(store, &self.caller, &value, scope.tags_at()).await,
            Some(value) => Point::at_time(store, &self.caller, &value, &scope.planner.zone).await,
            None => Ok(Point { origin: Origin::Assumed, ..Point::present(store, &self.caller) }),
        }
    }

    /// A query that a client sent, with any `AS OF` or `EXPLAIN` in front of it.
    pub(crate) async fn statement(
        &mut self,
        mut scope: Scope,
        query: &Query,
        points: &parse::Points,
        explain: Option<Explain>,
    ) -> Result<LogicalPlan> {
        self.note_present(&scope);
        if let Some(clause) = &points.system {
            scope.point = self.point(clause, &scope).await?;
            self.footprint.commit = Some(scope.point.commit);
            self.footprint.reads_clock = reads_clock(&clause.expr);
            self.footprint.has_fixed_point = !self.footprint.reads_clock;
        }
        let plan = self.at_valid_time(query, &scope, points.valid.as_deref()).await?;
        self.footprint.is_private |= self.reads_postgres_catalog && !self.footprint.tables.is_empty();
        // Checked after binding, since a table's own error about a point that is too early names a more useful range.
        scope.point.check_started(self.context.store()).await?;
        match explain {
            Some(_) if scope.reader.horizon.is_some() => {
                Err(Error::denied("EXPLAIN would tell a replay of later commits."))
            }
            Some(_) if self.hidden_reads > 0 || self.has_policies => {
                Err(Error::denied(format!("EXPLAIN would show what is hidden from {}.", scope.reader.name())))
            }
            Some(Explain { analyze, verbose }) => {
                self.footprint.is_live = false;
                self.footprint.is_private |= !self.footprint.tables.is_empty();
                Ok(LogicalPlanBuilder::from(plan).explain(verbose, analyze)?.build()?)
            }
            None => Ok(plan),
        }
    }

    pub(crate) async fn query(&mut self, mut query: Query, scope: &Scope, purpose: Purpose) -> Result<LogicalPlan> {
        self.note_present(scope);
        self.keeps_register_order = purpose == Purpose::Write;
        let plan = self.translator(&mut query, scope, purpose).await?.statement(&query)?;
        if scope.parameters.is_none() {
            self.parameter_types.note_plan(&plan);
        }
        Ok(plan)
    }
}
