//! Row policies. Each is planned over the rows that the query would have got, with the entitlements of the present.
//!
//! A lookup and a subscription can have no join, so they run that plan for each batch of their rows.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::{Column, UTC};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Policy, Principal};
use asofdb_catalog::model::table::Table;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, ident, lit,
};
use datafusion::sql::sqlparser::ast::{self, Ident, SelectItem, SetExpr, TableFactor};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;

use super::Binder;
use super::plans::in_zone;
use crate::context::Context;
use crate::lookup::RowTest;
use crate::optimize::barrier::Barrier;
use crate::parse::inspect::place_of;
use crate::parse::stored_query;
use crate::semantics::logic::filtered;
use crate::semantics::value::Value;
use crate::session::point::{Origin, Point};
use crate::translate::scope::{Purpose, Scope};

/// All who must be allowed a row of a table.
#[derive(Clone)]
pub(super) struct RowFilter {
    context: Arc<Context>,
    /// The definition whose columns the rows have.
    table: Arc<Table>,
    /// Each with the point of its entitlements, unless that moves with the present.
    subjects: Vec<(Arc<Principal>, Option<Point>)>,
}

/// A name for a column while it passes through a policy's query, which has other names for it, or none.
fn passing(place: usize) -> String {
    format!("#passing {place}")
}

/// The present, also for a replay.
fn today(context: &Context) -> Point {
    Point { commit: context.store().head().commit, time: context.store().now(), origin: Origin::Present }
}

impl Binder<'_> {
    /// `None` if no policy limits this read.
    pub(super) fn row_filter(
        &mut self,
        table: &Arc<Table>,
        scope: &Scope,
        purpose: Purpose,
    ) -> Result<Option<RowFilter>> {
        let present = (!purpose.follows()).then(|| today(self.context));
        let then = self.rerun.map(|rerun| rerun.rights).or(present);
        let is_callers = scope.reader.identity == self.caller.identity;
        let mut subjects = vec![(scope.reader.clone(), then)];
        // Only an admin's view can give a reader what the reader's own policies hide.
        subjects.extend((scope.is_personal && !is_callers).then(|| (self.caller.clone(), then)));
        subjects.extend(self.viewer.clone().filter(|_| is_callers || scope.is_personal).map(|own| (own, present)));
        subjects.retain(|(subject, _)| subject.policies_on(table.id).is_some());
        let Some((subject, _)) = subjects.first() else { return Ok(None) };
        if self.is_in_policy || matches!(purpose, Purpose::Feed | Purpose::Materialize) {
            return Err(Error::denied(format!(
                "A policy limits what {} reads of {}, so no state table can be derived from it. Create a plain view.",
                subject.name(),
                table.name
            )));
        }
        self.has_policies = true;
        Ok(Some(RowFilter { context: self.context.clone(), table: table.clone(), subjects }))
    }
}

impl RowFilter {
    /// The columns that a policy's query can name, from among `names`, which are passing.
    fn named_columns(&self, policy: &Policy, names: &[String], definitions: &Definitions) -> Result<Vec<Expr>> {
        let planned = definitions.as_planned(self.table.id, policy.condition.query.bound_at);
        let Some(planned) = planned.filter(|planned| !planned.is_view()) else {
            return Ok(names.iter().enumerate().map(|(place, name)| ident(passing(place)).alias(name)).collect());
        };
        let is_same = |one: &Column, other: &Column| {
            if planned.is_register() { one.id == other.id } else { one.name == other.name }
        };
        let converted: Vec<_> =
            planned.rules().into_iter().flat_map(|rules| &rules.converted).map(|(_, to)| *to).collect();
        let mut columns = Vec::new();
        for column in &planned.columns {
            let own = self.table.columns.iter().find(|own| is_same(own, column));
            match own.and_then(|own| names.iter().position(|name| *name == own.name)) {
                Some(place) => columns.push(ident(passing(place)).alias(&column.name)),
                // It was added later, and is NULL in these rows today as well.
                None if planned.is_register() && own.is_none() && !converted.contains(&column.id) => {
                    columns.push(Value::null(column.query_field().data_type())?.expr.alias(&column.name))
                }
                None => {}
            }
        }
        Ok(columns)
    }

    /// Keeps the rows that a policy admits, or with `only_marks` adds a column that says so.
    async fn judge(
        &self,
        (plan, names): (LogicalPlan, &[String]),
        policy: &Policy,
        (subject, at): (&Arc<Principal>, Point),
        only_marks: bool,
    ) -> Result<LogicalPlan> {
        let (definitions, stored) = (self.context.store().head().definitions, &policy.condition.query);
        let creator =
            definitions.access().current(&stored.creator).ok_or_else(|| Error::denied("Its creator is gone."))?;
        // Its last rows would pass for today's.
        if stored
            .tables
            .iter()
            .any(|(_, id)| *id != self.table.id && definitions.dropped(*id).is_some_and(|own| own <= at.commit))
        {
            return Err(Error::denied("A table that it uses was dropped."));
        }
        let scope = Scope { caller: subject.clone(), ..self.context.stored_scope(stored, creator.clone(), at)? };
        let (width, mut query) = (plan.schema().fields().len(), stored_query(&stored.sql)?);
        let columns =
            (0..width).map(|place| ident(passing(place))).chain(self.named_columns(policy, names, &definitions)?);
        let rows = in_zone(LogicalPlanBuilder::from(plan).project(columns)?.build()?, &scope)?;
        let misshapen = || Error::internal("A policy's query has another shape than it was stored with.");
        let SetExpr::Select(select) = &mut *query.body else { return Err(misshapen()) };
        let Some(TableFactor::Table { name, .. }) = select.from.first().map(|from| &from.relation) else {
            return Err(misshapen());
        };
        let mut binder = Binder::new(&self.context, creator.clone());
        binder.subject = Some(subject.clone());
        (binder.given, binder.is_in_policy, binder.is_nested) = (Some((place_of(name), rows)), true, true);
        let quoted = |place| Ident::with_quote('"', passing(place));
        select.projection =
            (0..width).map(|place| SelectItem::UnnamedExpr(ast::Expr::Identifier(quoted(place)))).collect();
        let mark = select.selection.take_if(|_| only_marks);
        select.projection.extend(mark.map(|expr| SelectItem::ExprWithAlias { expr, alias: quoted(width) }));
        binder.translator(&mut query, &scope, Purpose::Read).await?.statement(&query)
    }

    /// The rows that all its subjects may see, with their columns as they were.
    pub(super) fn apply(&self, plan: LogicalPlan) -> BoxFuture<'_, Result<LogicalPlan>> {
        async move {
            let own = plan.schema().columns();
            let names: Vec<String> = own.iter().map(|column| column.name.clone()).collect();
            let columns =
                own.iter().enumerate().map(|(place, column)| Expr::Column(column.clone()).alias(passing(place)));
            let mut plan = LogicalPlanBuilder::from(plan).project(columns)?.build()?;
            for (subject, at) in &self.subjects {
                let at = at.unwrap_or_else(|| today(&self.context));
                let (policies, first) =
                    (subject.policies_on(self.table.id).unwrap_or_default(), plan.schema().fields().len());
                for policy in policies {
                    let judged = self.judge((plan, &names), policy, (subject, at), policies.len() > 1).await;
                    plan = judged.map_err(|error| self.failure(error))?;
                }
                let marks = (first..plan.schema().fields().len()).map(|place| ident(passing(place)));
                if policies.len() != 1 {
                    plan = filtered(plan, vec![marks.reduce(Expr::or).unwrap_or(lit(false))])?;
                }
            }
            let columns = own
                .into_iter()
                .enumerate()
                .map(|(place, own)| ident(passing(place)).alias_qualified(own.relation, own.name));
            Ok(Barrier::over_policy(LogicalPlanBuilder::from(plan).project(columns)?.build()?, &self.table.name))
        }
        .boxed()
    }

    /// The cause may name a table that the reader cannot read.
    fn failure(&self, cause: Error) -> Error {
        if !cause.is_about_the_request() && !cause.is_refusal() {
            return cause;
        }
        Error::denied(format!(
            "A policy on {} cannot be applied here. The table may lack a column of it at this point, or its creator may have lost a right. An admin can replace it.",
            self.table.name
        ))
    }

    /// The places of the visible rows among some.
    async fn plan_places(&self, schema: &SchemaRef, columns: &[ArrayRef]) -> Result<LogicalPlan> {
        let count = columns.first().map_or(0, |values| values.len());
        let places: ArrayRef = Arc::new(Int64Array::from_iter_values(0..count as i64));
        let columns =
            columns.iter().zip(schema.fields()).map(|(values, field)| arrow::compute::cast(values, field.data_type()));
        let batch = relabel(&columns.chain([Ok(places)]).collect::<Result<Vec<_>, _>>()?, schema, count)?;
        let rows = provider_as_source(Arc::new(MemTable::try_new(schema.clone(), vec![vec![batch]])?));
        let visible = self.apply(LogicalPlanBuilder::scan("rows", rows, None)?.build()?).await?;
        Ok(LogicalPlanBuilder::from(visible).select([schema.fields().len() - 1])?.build()?)
    }

    /// For rows that come batch by batch, with these columns.
    pub(super) async fn into_test(self, columns: &Fields) -> Result<RowTest> {
        let fields = columns.iter().map(|field| field.as_ref().clone().with_nullable(true));
        let schema =
            Arc::new(Schema::new(fields.chain([Field::new("#place", DataType::Int64, true)]).collect::<Fields>()));
        // One that cannot be planned fails now, and not at the first row.
        self.plan_places(&schema, &RecordBatch::new_empty(schema.clone()).columns()[..columns.len()]).await?;
        Ok(Arc::new(move |columns| {
            let mut visible = vec![false; columns.first().map_or(0, |values| values.len())];
            let mark = |batch: RecordBatch| {
                let places = batch.column(0).as_primitive_opt::<Int64Type>();
                for place in places.ok_or_else(|| Error::internal("A policy gave no places."))?.values() {
                    visible[*place as usize] = true;
                }
                Ok(true)
            };
            Handle::current().block_on(async {
                let (plan, planner) = (self.plan_places(&schema, columns).await?, self.context.planner(UTC)?);
                self.context.run(&self.subjects[0].0, &planner, &plan, mark).await
            })?;
            Ok(BooleanArray::from(visible))
        }))
    }

    /// Like `apply`, for a subscription. That runs its steps in order, and so needs no barrier.
    pub(super) async fn follow(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let test = ScalarUDF::from(Admits(self.into_test(plan.schema().fields()).await?));
        let call = test.call(plan.schema().columns().into_iter().map(Expr::Column).collect());
        Ok(filtered(plan, vec![call])?)
    }
}

/// A `RowTest` as a function of all of a row's columns.
struct Admits(RowTest);

impl fmt::Debug for Admits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Admits {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Admits {}

impl Hash for Admits {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl ScalarUDFImpl for Admits {
    fn name(&self) -> &str {
        "policy"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        Ok(ColumnarValue::Array(Arc::new(self.0(&ColumnarValue::values_to_arrays(&call.args)?)?)))
    }
}
