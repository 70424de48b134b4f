//! Builds plan nodes. No two columns that meet in one have the same name.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::{Column, DFSchema, NullEquality, UnnestOptions};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::functions_aggregate::count::count;
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, Filter, Join, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder,
    Projection, Sort, SortExpr, Union, Unnest, Window, WindowFrame, WindowUDF, lit,
};

use crate::optimize::opaque::Opaque;
use crate::semantics::aggregates::{Pass, Request};
use crate::semantics::casts::cast;
use crate::semantics::functions::Functions;
use crate::semantics::types::{BIGINT, INTERVAL, JSON, TEXT, element_of};
use crate::semantics::value::Value;
use crate::semantics::{logic, order};

/// Far more than a query that people write has. Nesting can double the count at each level.
const COLUMNS_MAX: usize = 200_000;
pub(super) const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: false };

/// A column of a plan.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slot {
    pub column: Column,
    pub kind: DataType,
}

pub(super) type Order = Vec<(Slot, SortOptions)>;

impl Slot {
    pub(super) fn all(schema: &DFSchema) -> Vec<Self> {
        schema.iter().map(|field| Self { kind: field.1.data_type().clone(), column: field.into() }).collect()
    }

    pub(super) fn expr(&self) -> Expr {
        Expr::Column(self.column.clone())
    }

    pub(super) fn value(&self) -> Value {
        Value { expr: self.expr(), kind: self.kind.clone() }
    }

    /// The column as a subquery refers to it: an outer reference.
    pub(super) fn outer(&self) -> Value {
        let field = Arc::new(Field::new(&self.column.name, self.kind.clone(), true));
        Value { expr: Expr::OuterReferenceColumn(field, self.column.clone()), kind: self.kind.clone() }
    }

    pub(super) fn holding(&self, expr: Expr) -> Expr {
        match expr.try_as_col() == Some(&self.column) {
            true => expr,
            false => expr.alias_qualified(self.column.relation.clone(), &self.column.name),
        }
    }
}

pub(super) fn sort_exprs(order: &Order) -> Vec<SortExpr> {
    let is_first = |place: &usize| order[..*place].iter().all(|(earlier, _)| *earlier != order[*place].0);
    let keys = (0..order.len()).filter(is_first).map(|place| &order[place]);
    keys.map(|(slot, options)| slot.expr().sort(!options.descending, options.nulls_first)).collect()
}

pub(super) fn one_row() -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::empty(true).build()?)
}

pub(super) fn project(plan: LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(exprs.into_iter().collect(), Arc::new(plan))?))
}

/// Adds columns.
pub(super) fn extend(plan: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    let own = plan.schema().columns().into_iter().map(Expr::Column);
    if exprs.is_empty() { Ok(plan) } else { project(plan, own.chain(exprs)) }
}

/// This and `join` take conditions that have no subquery.
pub(super) fn filter(plan: LogicalPlan, conditions: Vec<Expr>) -> Result<LogicalPlan> {
    match logic::all(conditions.into_iter().map(Value::condition).collect()).expr {
        condition if logic::truth(&condition) == Some(Some(true)) => Ok(plan),
        condition => Ok(LogicalPlan::Filter(Filter::try_new(condition, Arc::new(plan))?)),
    }
}

pub(super) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    let condition = logic::all(conditions.into_iter().map(Value::condition).collect()).expr;
    let filter = (kind != JoinType::Inner || logic::truth(&condition) != Some(Some(true))).then_some(condition);
    let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNothing);
    Ok(LogicalPlan::Join(Join::try_new(left, right, Vec::new(), filter, kind, JoinConstraint::On, nulls, false)?))
}

/// Each branch has the columns of the first.
pub(super) fn union(mut branches: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    match branches.len() {
        1 => Ok(branches.remove(0)),
        _ => Ok(LogicalPlan::Union(Union::try_new(branches.into_iter().map(Arc::new).collect())?)),
    }
}

/// Turns each of these lists into its elements, side by side. Rows with none are dropped.
pub(super) fn unnest(plan: LogicalPlan, lists: Vec<Column>) -> Result<LogicalPlan> {
    let options = UnnestOptions::new().with_preserve_nulls(false);
    Ok(LogicalPlan::Unnest(Unnest::try_new(Arc::new(plan), lists, options)?))
}

pub(super) struct Plans {
    pub functions: Arc<Functions>,
    /// How many columns have been made.
    pub count: usize,
    pub has_shared: bool,
}

impl Plans {
    pub(super) fn new(functions: Arc<Functions>) -> Self {
        Self { functions, count: 0, has_shared: false }
    }

    pub(super) fn fresh(&mut self, hint: &str) -> Column {
        self.count += 1;
        Column::new_unqualified(format!("{}#{}", hint.split('#').next().unwrap_or_default(), self.count))
    }

    pub(super) fn slot(&mut self, hint: &str, kind: &DataType) -> Slot {
        Slot { column: self.fresh(hint), kind: kind.clone() }
    }

    pub(super) fn check_size(&self) -> Result<()> {
        match self.count > COLUMNS_MAX {
            true => Err(Error::exhausted("The query nests too deeply to be planned. Store a part of it first.")),
            false => Ok(()),
        }
    }

    /// Makes a column of each value that is none yet.
    pub(super) fn compute(&mut self, plan: LogicalPlan, values: Vec<Value>) -> Result<(LogicalPlan, Vec<Slot>)> {
        let (mut slots, mut made, mut exprs) = (Vec::new(), Vec::<Slot>::new(), Vec::new());
        for value in values {
            let Value { expr, kind } = if value.is_open_parameter() { cast(value, &DataType::Utf8)? } else { value };
            let known = exprs.iter().position(|other| *other == expr && !expr.is_volatile());
            slots.push(match (expr, known) {
                (Expr::Column(column), _) => Slot { column, kind },
                (_, Some(place)) => made[place].clone(),
                (expr, None) => {
                    exprs.push(expr);
                    made.push(self.slot("value", &kind));
                    made[made.len() - 1].clone()
                }
            });
        }
        let plan = self.attach(plan, &mut exprs)?;
        Ok((extend(plan, made.iter().zip(exprs).map(|(slot, expr)| slot.holding(expr)).collect())?, slots))
    }

    /// Like `compute`, but it replaces each value with its column.
    pub(super) fn settle<'v>(
        &mut self,
        plan: LogicalPlan,
        values: impl IntoIterator<Item = &'v mut Value>,
    ) -> Result<LogicalPlan> {
        let mut values: Vec<&mut Value> = values.into_iter().collect();
        let (plan, slots) = self.compute(plan, values.iter().map(|value| (**value).clone()).collect())?;
        values.iter_mut().zip(slots).for_each(|(value, slot)| **value = slot.value());
        Ok(plan)
    }

    /// A plan with just these columns, in these slots.
    pub(super) fn fill(&mut self, plan: LogicalPlan, slots: &[Slot], values: Vec<Value>) -> Result<LogicalPlan> {
        let typed = values.into_iter().zip(slots).map(|(value, slot)| Ok(cast(value, &slot.kind)?.expr));
        let mut exprs = typed.collect::<Result<Vec<_>>>()?;
        let plan = self.attach(plan, &mut exprs)?;
        project(plan, slots.iter().zip(exprs).map(|(slot, expr)| slot.holding(expr)))
    }

    pub(super) fn order_by(
        &mut self,
        plan: LogicalPlan,
        keys: Vec<(Value, SortOptions)>,
    ) -> Result<(LogicalPlan, Order)> {
        let (values, options): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
        let (plan, slots) = self.compute(plan, values.into_iter().map(order::sort_key).collect())?;
        Ok((plan, slots.into_iter().zip(options).collect()))
    }

    pub(super) fn sort(&self, plan: LogicalPlan, order: &Order) -> Result<LogicalPlan> {
        Ok(match order.is_empty() {
            true => plan,
            false => {
                LogicalPlan::Sort(Sort { expr: sort_exprs(order), input: Arc::new(Opaque::over(plan)?), fetch: None })
            }
        })
    }

    /// Groups by columns as they are. With none, it gives one row.
    pub(super) fn aggregate(
        &mut self,
        plan: LogicalPlan,
        keys: &[Column],
        mut calls: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        if keys.is_empty() && calls.is_empty() {
            calls.push(self.slot("count", &BIGINT).holding(count(lit(1_i64))));
        }
        let mut plan = self.attach(plan, &mut calls)?;
        // Two rounds of grouping are much quicker than a set for each group.
        if let Some(argument) = only_distinct_argument(&calls).cloned() {
            let kind = argument.get_type(plan.schema())?;
            let (computed, slots) = self.compute(plan, vec![Value { expr: argument, kind }])?;
            plan = self.aggregate(computed, &[keys, &[slots[0].column.clone()]].concat(), Vec::new())?;
            for call in &mut calls {
                if let Expr::Alias(alias) = call
                    && let Expr::AggregateFunction(call) = alias.expr.as_mut()
                {
                    (call.params.distinct, call.params.args) = (false, vec![slots[0].expr()]);
                }
            }
        }
        let is_first = |place: &usize| !keys[..*place].contains(&keys[*place]);
        let keys = (0..keys.len()).filter(is_first).map(|place| Expr::Column(keys[place].clone()));
        Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(Opaque::over(plan)?), keys.collect(), calls)?))
    }

    /// Adds an aggregate to `calls`, unless it is among them.
    pub(super) fn note(&mut self, calls: &mut Vec<(Slot, Expr)>, pass: Pass) -> Slot {
        let (slot, expr) = (self.slot(pass.function.name(), &pass.gives), pass.expr());
        match calls.iter().find(|(_, known)| *known == expr) {
            Some((slot, _)) => slot.clone(),
            None => {
                calls.push((slot.clone(), expr));
                slot
            }
        }
    }

    pub(super) fn aggregated(&mut self, calls: &mut Vec<(Slot, Expr)>, name: &str, request: Request) -> Result<Value> {
        self.functions.clone().aggregate(name, request, &mut |pass| Ok(self.note(calls, pass).value()))
    }

    /// Gives one row for each set of equal `keys`, and the values that stand for the keys in those rows.
    pub(super) fn group(
        &mut self,
        plan: LogicalPlan,
        keys: Vec<Value>,
        mut calls: Vec<(Slot, Expr)>,
    ) -> Result<(LogicalPlan, Vec<Value>)> {
        let (plan, slots) = self.compute(plan, keys.iter().cloned().map(order::key).collect())?;
        let mut values = Vec::new();
        for (key, slot) in keys.into_iter().zip(&slots) {
            // These are grouped by another value than their own, so one of each group's is picked to stand for it.
            values.push(match key.kind {
                INTERVAL => self.aggregated(&mut calls, "min", Request::of([key]))?,
                JSON => cast(self.aggregated(&mut calls, "min", Request::of([cast(key, &TEXT)?]))?, &JSON)?,
                _ => slot.value(),
            });
        }
        let columns: Vec<Column> = slots.into_iter().map(|slot| slot.column).collect();
        let plan =
            self.aggregate(plan, &columns, calls.into_iter().map(|(slot, call)| slot.holding(call)).collect())?;
        Ok((self.settle(plan, &mut values)?, values))
    }

    /// Takes window functions that partition and sort alike.
    pub(super) fn window(&self, plan: LogicalPlan, calls: Vec<Expr>) -> Result<LogicalPlan> {
        Ok(LogicalPlan::Window(Window::try_new(calls, Arc::new(Opaque::over(plan)?))?))
    }

    /// Adds each row's `rank` or `row_number`.
    pub(super) fn ranked(
        &mut self,
        plan: LogicalPlan,
        function: Arc<WindowUDF>,
        partition: Vec<Expr>,
        order: Vec<SortExpr>,
    ) -> Result<(LogicalPlan, Value)> {
        let (slot, mut call) =
            (self.slot(function.name(), &DataType::UInt64), WindowFunction::new(function, Vec::new()));
        call.params.window_frame = WindowFrame::new(Some(true));
        (call.params.partition_by, call.params.order_by) = (partition, order);
        Ok((self.window(plan, vec![slot.holding(call.into())])?, cast(slot.value(), &BIGINT)?))
    }

    pub(super) fn numbered(
        &mut self,
        plan: LogicalPlan,
        partition: Vec<Expr>,
        order: Vec<SortExpr>,
    ) -> Result<(LogicalPlan, Value)> {
        self.ranked(plan, row_number_udwf(), partition, order)
    }

    /// The slot for the elements of a list.
    pub(super) fn element(&mut self, list: &Value) -> Result<Slot> {
        let not_a_list =
            || Error::invalid(format!("unnest takes a list, not {}.", crate::semantics::types::type_name(&list.kind)));
        Ok(self.slot("element", element_of(&list.kind).ok_or_else(not_a_list)?))
    }

    /// Adds the elements of lists, each in its slot.
    pub(super) fn unnest(&mut self, plan: LogicalPlan, lists: Vec<(Slot, Value)>) -> Result<LogicalPlan> {
        let (slots, mut exprs): (Vec<_>, Vec<_>) = lists.into_iter().map(|(slot, list)| (slot, list.expr)).unzip();
        let plan = match row_of_constants(&plan, &slots, &exprs)? {
            Some(row) => row,
            None => {
                let plan = self.attach(plan, &mut exprs)?;
                extend(plan, slots.iter().zip(exprs).map(|(slot, list)| slot.holding(list)).collect())?
            }
        };
        unnest(plan, slots.into_iter().map(|slot| slot.column).collect())
    }
}

/// Constants over no table, as a table. Planning prints each literal many times, and a list parameter can be a whole column.
fn row_of_constants(plan: &LogicalPlan, slots: &[Slot], exprs: &[Expr]) -> Result<Option<LogicalPlan>> {
    let constants = exprs.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>();
    let Some(constants) = constants.filter(|_| one_row().is_ok_and(|row| row == *plan)) else { return Ok(None) };
    let columns = slots.iter().zip(constants).map(|(slot, own)| Ok((&slot.column.name, own.to_array()?, true)));
    let row = RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?;
    let table = provider_as_source(Arc::new(MemTable::try_new(row.schema(), vec![vec![row]])?));
    let scan = LogicalPlanBuilder::scan("constants", table, None)?.build()?;
    let named = slots.iter().zip(scan.schema().columns()).map(|(slot, column)| slot.holding(Expr::Column(column)));
    project(scan, named.collect::<Vec<_>>()).map(Some)
}

/// The argument of aggregates that all take its distinct values, and nothing else.
fn only_distinct_argument(calls: &[Expr]) -> Option<&Expr> {
    let mut arguments = calls.iter().map(|call| {
        let Expr::Alias(alias) = call else { return None };
        let Expr::AggregateFunction(call) = alias.expr.as_ref() else { return None };
        let [argument] = &call.params.args[..] else { return None };
        (call.params.distinct && call.params.filter.is_none() && call.params.order_by.is_empty()).then_some(argument)
    });
    let first = arguments.next()??;
    arguments.all(|argument| argument == Some(first)).then_some(first)
}
