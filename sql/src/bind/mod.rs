//! Gives each name in a query the table that bore it at the right point.
//!
//! A view is stored as SQL with the ids of its tables, and is planned for each query, since a stored plan would be
//! stuck at one commit. No other plan is kept either: it would have to follow every change of rights, definitions and
//! settings.

pub(crate) mod changes;
pub(crate) mod plans;
pub(crate) mod references;
pub(crate) mod show_create;
mod system;
mod walk;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::TableName;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::Query;

use crate::context::Context;
use crate::parse::{Clause, Explain};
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
    /// Its own text names something that shows each reader other rows, and that no grant covers.
    pub is_private: bool,
    /// It reads a user's table as it stands, and not only its changes.
    pub is_live: bool,
    /// The commit of an `AS OF` in front of it.
    pub commit: Option<CommitId>,
}

/// Keeps `changes` and the system tables of a recorded read where they were.
#[derive(Clone, Copy)]
pub(crate) struct Rerun {
    pub then: Point,
    /// For a delivery of a subscription, the commit after which it began.
    pub after: Option<CommitId>,
}

/// Plans the queries of one statement, and notes what they read.
pub(crate) struct Binder<'a> {
    pub(crate) context: &'a Arc<Context>,
    /// Who gets the rows. Inside a view, the scope's reader is its creator.
    pub(crate) caller: Arc<Principal>,
    /// In place of those of the newest commit.
    pub definitions: Option<Arc<Definitions>>,
    /// How many things views have read for the caller that it could not read itself.
    pub hidden_reads: usize,
    /// Whether the point is one that a view's own text names, so that the caller had no say in it.
    pub(crate) is_at_stored_point: bool,
    /// What the script has changed so far, and so must not read.
    pub written: BTreeSet<TableName>,
    /// The tables read at the present, with all that they are derived from.
    pub read: BTreeSet<TableId>,
    pub reads_system: bool,
    pub footprint: Footprint,
    pub(crate) rerun: Option<Rerun>,
    /// The query is a proposer's, planned to judge its proposal. It must not in turn judge another.
    pub is_nested: bool,
    pub parameter_types: ParameterTypes,
    /// How many views deep the query being planned is.
    pub(crate) depth: usize,
    /// The rows are on their way into a register, through any views.
    keeps_register_order: bool,
    reference_count: usize,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(context: &'a Arc<Context>, caller: Arc<Principal>) -> Self {
        Self {
            context,
            caller,
            definitions: None,
            hidden_reads: 0,
            is_at_stored_point: false,
            written: BTreeSet::new(),
            read: BTreeSet::new(),
            reads_system: false,
            footprint: Footprint::default(),
            rerun: None,
            is_nested: false,
            parameter_types: ParameterTypes::default(),
            depth: 0,
            keeps_register_order: false,
            reference_count: 0,
        }
    }

    /// The reader had the right to each view as it was then, however it has been replaced since.
    pub(crate) fn for_rerun(context: &'a Arc<Context>, reader: Arc<Principal>, rerun: Rerun) -> Self {
        Self { rerun: Some(rerun), is_nested: true, is_at_stored_point: true, ..Self::new(context, reader) }
    }

    pub(crate) async fn point(&mut self, clause: &Clause, scope: &Scope) -> Result<Point> {
        let store = self.context.store();
        let expected = if clause.is_version { DataType::Int64 } else { scope.zoned_time() };

        match scope.constant(&clause.expr, &expected, &mut self.parameter_types)? {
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
        point: Option<&Clause>,
        explain: Option<Explain>,
    ) -> Result<LogicalPlan> {
        if let Some(clause) = point {
            scope.point = self.point(clause, &scope).await?;
            self.footprint.commit = Some(scope.point.commit);
        }
        let plan = self.query(query.clone(), &scope, Purpose::Read).await?;
        // After binding, since a table's own error names a more useful range.
        scope.point.check_started(self.context.store()).await?;
        match explain {
            Some(_) if scope.reader.horizon.is_some() => {
                Err(Error::denied("EXPLAIN would tell a replay of later commits."))
            }
            Some(_) if self.hidden_reads > 0 => {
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
        self.keeps_register_order = purpose == Purpose::Write;
        let plan = self.translator(&mut query, scope, purpose).await?.statement(&query)?;
        if scope.parameters.is_none() {
            self.parameter_types.note_plan(&plan);
        }
        Ok(plan)
    }
}
