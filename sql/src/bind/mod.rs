//! Gives each name in a query the table that bore it at the right point.

pub(crate) mod changes;
pub(crate) mod references;
pub(crate) mod relation;
pub(crate) mod show_create;
mod system;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::table::{BoundQuery, Table, TableName};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, Query, TimezoneInfo};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::engine::Engine;
use crate::optimize::planner::Planner;
use crate::parse::Clause;
use crate::session::Caller;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::{Origin, Point, no_such_table};
use crate::translate::{Sources, Translator};
use references::{find_references, has_column, has_subquery};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    Read,
    /// The rows go into a register.
    Write,
    /// The plan is not run, but taken apart into feeds.
    Feed,
    /// Nor is this one. It becomes one feed, whose rows go to a client.
    Subscribe,
}

impl Purpose {
    /// Whether the query takes rows as they arrive.
    pub(crate) fn follows(self) -> bool {
        matches!(self, Self::Feed | Self::Subscribe)
    }

    pub(crate) fn cannot_have(self, what: &str) -> Error {
        Error::invalid(match self {
            Self::Subscribe => format!(
                "SUBSCRIBE cannot have {what}. It reads one table's changes, with projections, filters and lookup joins. For more, define a state table and subscribe to that."
            ),
            _ => format!(
                "A state table's query cannot have {what}. Each feed reads one register or one table's changes, with projections, filters and lookup joins, and UNION ALL joins the feeds."
            ),
        })
    }

    pub(crate) fn cannot_read(self, name: &TableName, how: &str) -> Error {
        let (what, from) = match self {
            Self::Subscribe => ("SUBSCRIBE", "changes('table', commit)"),
            _ => ("A feed", "a register or changes('table')"),
        };
        Error::invalid(format!(
            "{what} cannot read {name} {how}. It selects from {from}, and joins a state table as of each row's own commit: JOIN t VERSION AS OF row._commit."
        ))
    }
}

/// What the words of one query mean.
#[derive(Clone)]
pub(crate) struct Scope {
    pub planner: Arc<Planner>,
    pub schema: String,
    pub point: Point,
    /// Who gets the rows.
    pub caller: Arc<Principal>,
    /// Whose rights its tables are read with.
    pub reader: Arc<Principal>,
    /// `None` while a statement is prepared.
    pub parameters: Option<Parameters>,
    pub last_read_id: Option<i64>,
    /// For a stored query: the commit that it was planned at, and the tables that it was bound to.
    stored: Option<(CommitId, Vec<(TableName, TableId)>)>,
}

impl Scope {
    pub(crate) fn new(engine: &Engine, caller: &Caller, parameters: Option<Parameters>) -> Result<Self> {
        let (planner, point) = (engine.planner(caller.zone())?, caller.point(engine.store()));
        Ok(Self {
            planner,
            schema: caller.schema().to_owned(),
            point,
            caller: caller.principal.clone(),
            reader: caller.principal.clone(),
            parameters,
            last_read_id: caller.uncited().last_read_id,
            stored: None,
        })
    }

    pub(crate) fn at(engine: &Engine, caller: &Caller, point: Point) -> Result<Self> {
        Ok(Self { point, ..Self::new(engine, caller, Some(Parameters::bind(0, None)?))? })
    }

    pub(crate) fn with_reader(&self, reader: Arc<Principal>) -> Self {
        Self { reader, ..self.clone() }
    }

    pub(crate) fn stored(engine: &Engine, query: &BoundQuery, reader: Arc<Principal>, point: Point) -> Result<Self> {
        Ok(Self {
            planner: engine.planner(&query.time_zone)?,
            schema: query.default_schema.clone(),
            point,
            caller: reader.clone(),
            reader,
            parameters: Some(Parameters::bind(0, None)?),
            last_read_id: None,
            stored: Some((query.bound_at, query.tables.clone())),
        })
    }

    pub(crate) fn bound_at(&self) -> Option<CommitId> {
        self.stored.as_ref().map(|(at, _)| *at)
    }

    /// The commit whose tags the query means.
    pub(crate) fn tags_at(&self) -> CommitId {
        self.bound_at().unwrap_or(CommitId::LATEST)
    }

    /// Plans expressions that read no table.
    pub(crate) fn exprs(&self, exprs: impl IntoIterator<Item = ast::Expr>) -> Result<Vec<Expr>> {
        self.exprs_over(&DFSchema::empty(), exprs)
    }

    pub(crate) fn exprs_over(
        &self,
        schema: &DFSchema,
        exprs: impl IntoIterator<Item = ast::Expr>,
    ) -> Result<Vec<Expr>> {
        let mut translator = Translator::standalone(self, schema);
        exprs.into_iter().map(|expr| Ok(translator.output(&expr)?.expr)).collect()
    }

    pub(crate) fn data_type(&self, kind: &ast::DataType) -> Result<DataType> {
        Translator::standalone(self, &DFSchema::empty()).data_type(kind)
    }

    /// The value of one of those, for each row of parameters.
    pub(crate) fn evaluate(&self, expr: Expr) -> Result<arrow::array::ArrayRef> {
        let parameters = self.parameters.clone().map_or_else(|| Parameters::bind(0, None), Ok)?;
        self.planner.evaluate(expr, &parameters.0)
    }

    /// The value of a constant expression, or `None` if it needs a parameter that is not bound
    /// yet. Then `types` learns that a bare one is `expected`.
    pub(crate) fn constant(
        &self,
        expr: &ast::Expr,
        expected: &DataType,
        types: &mut ParameterTypes,
    ) -> Result<Option<ScalarValue>> {
        if has_subquery(expr) || has_column(expr) {
            return Err(Error::invalid(format!("{expr} is not a constant: it names a column or has a subquery.")));
        }
        // As text, a time that the clock shows twice or never can be refused.
        let expr = match expr {
            ast::Expr::TypedString(typed)
                if matches!(
                    typed.data_type,
                    ast::DataType::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone)
                ) && expected.is_temporal() =>
            {
                ast::Expr::Value(typed.value.clone())
            }
            other => other.clone(),
        };
        let expr = self.exprs([expr])?.remove(0);
        match &self.parameters {
            Some(parameters) => drop(parameters.only_row()?),
            None if expr.exists(|expr| Ok(matches!(expr, Expr::Placeholder(_))))? => {
                types.note(&expr, Some(expected));
                return Ok(None);
            }
            None => {}
        }
        Ok(Some(ScalarValue::try_from_array(&self.evaluate(expr)?, 0)?))
    }

    pub(crate) fn zoned_time(&self) -> DataType {
        self.planner.functions.zoned.clone()
    }
}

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
    pub(crate) engine: &'a Arc<Engine>,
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
    pub(crate) fn new(engine: &'a Arc<Engine>, caller: Arc<Principal>) -> Self {
        Self {
            engine,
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
    pub(crate) fn for_rerun(engine: &'a Arc<Engine>, reader: Arc<Principal>, rerun: Rerun) -> Self {
        Self { rerun: Some(rerun), is_nested: true, is_at_stored_point: true, ..Self::new(engine, reader) }
    }

    pub(crate) async fn point(&mut self, clause: &Clause, scope: &Scope) -> Result<Point> {
        let store = self.engine.store();
        let expected = if clause.is_version { DataType::Int64 } else { scope.zoned_time() };

        match scope.constant(&clause.expr, &expected, &mut self.parameter_types)? {
            Some(value) if clause.is_version => Point::at_version(store, &self.caller, &value, scope.tags_at()).await,
            Some(value) => Point::at_time(store, &self.caller, &value, &scope.planner.zone).await,
            None => Ok(Point { origin: Origin::Assumed, ..Point::present(store, &self.caller) }),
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

    /// One that knows each table that the query names.
    pub(crate) fn translator<'b, 's: 'b>(
        &'b mut self,
        query: &'b mut Query,
        scope: &'s Scope,
        purpose: Purpose,
    ) -> BoxFuture<'b, Result<Translator<'s>>> {
        async move {
            let (references, count) = find_references(query)?;
            if self.depth == 0 {
                (self.reference_count, self.footprint.named) = (0, Vec::new());
            }
            self.count_references(count, scope, purpose)?;
            let mut stored = scope.stored.as_ref().map(|(_, tables)| tables.clone());
            let mut sources = Sources::new();
            for reference in references {
                let (place, written) = (reference.place, reference.written.clone());
                sources.insert(place, (written, self.relation(reference, scope, purpose, stored.as_mut()).await?));
            }
            Ok(Translator::new(scope, purpose, sources, self.keeps_register_order))
        }
        .boxed()
    }

    fn count_references(&mut self, count: usize, scope: &Scope, purpose: Purpose) -> Result<()> {
        self.reference_count = self.reference_count.saturating_add(count);
        let is_stored_feed = purpose == Purpose::Feed && scope.stored.is_some();
        let count_max = self.engine.store().limits().of(&self.caller).statement_tables;
        if self.reference_count > count_max && !is_stored_feed {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("A query may read {count_max} tables, counting those in its views and each use of a CTE."),
            ));
        }
        Ok(())
    }

    /// The definition to read. `bound` is what a stored query meant.
    pub(crate) async fn table<'d>(
        &mut self,
        definitions: &'d Definitions,
        name: &TableName,
        (reader, point): (&Principal, Point),
        bound: Option<TableId>,
        is_own_point: bool,
    ) -> Result<&'d Arc<Table>> {
        let mut at = point.commit;
        if point.origin == Origin::Assumed && self.caller.horizon.is_none() {
            at = definitions.last_readable(name).unwrap_or(at);
        }
        let id = match bound {
            // A view that reaches back finds its younger tables empty.
            Some(id) => Some(id).filter(|id| !is_own_point || definitions.reach(*id) <= at),
            None => definitions.resolve(name, at).map(|table| table.id),
        };
        let found = id.and_then(|id| definitions.version(id, at)).map(|(_, table)| table);
        if let Some(table) = found {
            if !reader.is_admin() && !definitions.is_granted(reader, Privilege::Select, table) {
                return Err(match definitions.allows(reader, Privilege::Insert, table) {
                    true => {
                        Error::denied(format!("{} may insert into {name}, but has no SELECT on it.", reader.name()))
                    }
                    false => no_such_table(definitions, reader, name),
                });
            }
            self.hidden_reads += usize::from(!definitions.allows(&self.caller, Privilege::Select, table));
        }
        let lineage = id.map(|id| definitions.lineage(id, at)).unwrap_or_default();
        self.footprint.tables.extend(&lineage);
        if point.origin == Origin::Present {
            let sources = lineage.iter().filter_map(|id| Some(&definitions.version(*id, at)?.1.name));
            if let Some(written) = [name].into_iter().chain(sources).find(|name| self.written.contains(name)) {
                return Err(Error::invalid(format!(
                    "This script writes {written} and then reads {name}, but a script reads the commit at its start and would miss its own write. Read first, or use two commits."
                )));
            }
            self.read.extend(lineage);
        }
        let Some(table) = found else {
            return Err(point.misses(self.engine.store(), definitions, reader, name).await?);
        };
        if self.depth == 0 {
            self.footprint.named.push((name.clone(), table.id));
        }
        Ok(table)
    }
}
