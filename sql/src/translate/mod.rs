//! From a parsed query, whose tables have been found, to a DataFusion plan. Names and types follow PostgreSQL's rules.
//!
//! DataFusion's own SQL planner knows columns by their names and settles types afterwards, which gives wrong answers.
//! Here each column has an identity of its own, each expression is typed as it is built, and each subquery becomes a
//! join. So the optimiser never has to tell two subqueries, or two points of one table, apart.

mod as_of;
mod calls;
mod decorrelate;
mod domain;
mod expr;
mod from;
mod grouping;
mod items;
mod literals;
mod names;
mod outer_columns;
mod plans;
pub(crate) mod postgres;
mod query;
mod recursion;
pub(crate) mod scope;
mod select;
mod sets;
mod subqueries;
mod windows;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Location;

use self::scope::{Purpose, Scope};
use crate::optimize::shared::without_single_shares;
use crate::semantics::casts::cast;
use crate::semantics::functions::Functions;
use crate::semantics::value::Value;
use names::{Level, Visible};
use plans::{Order, Plans, Slot};

/// A table or a view, as the binder planned it.
pub(crate) struct Source {
    pub plan: LogicalPlan,
    /// The plan's last columns are sort keys, one for each entry here. The query that reads the source cannot name them.
    pub order: Vec<SortOptions>,
}

impl Source {
    /// The plan without its sort key columns, for a caller that needs no order.
    pub(crate) fn into_rows(self) -> Result<LogicalPlan> {
        let mut columns = self.plan.schema().columns();
        columns.truncate(columns.len() - self.order.len());
        plans::project(self.plan, columns.into_iter().map(Expr::Column))
    }
}

impl From<LogicalPlan> for Source {
    fn from(plan: LogicalPlan) -> Self {
        Self { plan, order: Vec::new() }
    }
}

/// A query's tables, by where each is named in its text, with the name that qualifies its columns.
pub(crate) type Sources = HashMap<Location, (TableReference, Source)>;

/// Rows with named values. A value need not be a column of the plan yet, and the rows need not be sorted yet.
#[derive(Clone)]
struct Relation {
    plan: LogicalPlan,
    columns: Vec<Visible>,
    order: Order,
}

/// Turns one query into a plan.
pub(crate) struct Translator<'a> {
    scope: &'a Scope,
    functions: &'a Functions,
    purpose: Purpose,
    sources: Sources,
    /// Whether rows keep the order of their registers, as they must on their way into another.
    keeps_register_order: bool,
    /// Whether it translates an expression outside any query: a point, an argument, or a value to insert.
    is_standalone: bool,
    /// Whether its rows go to the query that names a view.
    is_view: bool,
    plans: Plans,
    /// The queries around the expression at hand, outermost first.
    levels: Vec<Level>,
    /// The common table expressions in scope, innermost last.
    ctes: Vec<query::Cte>,
    qualifiers: HashSet<String>,
    facts: postgres::Facts,
    /// Whether it translates the body of one of the catalog's functions.
    is_in_definition: bool,
}

fn unsupported(what: impl Display) -> Error {
    let text = what.to_string();
    let shown = text.char_indices().nth(120).map_or(text.clone(), |(end, _)| format!("{}…", &text[..end]));
    Error::unsupported(format!("{shown} is not supported."))
}

impl<'a> Translator<'a> {
    pub(crate) fn new(scope: &'a Scope, purpose: Purpose, sources: Sources, keeps_register_order: bool) -> Self {
        Self {
            scope,
            functions: &scope.planner.functions,
            purpose,
            sources,
            keeps_register_order,
            is_standalone: false,
            is_view: false,
            plans: Plans::new(scope.planner.functions.clone()),
            levels: Vec::new(),
            ctes: Vec::new(),
            qualifiers: HashSet::new(),
            facts: HashMap::new(),
            is_in_definition: false,
        }
    }

    /// For expressions over these columns, and no table. A bound parameter is a column too.
    pub(crate) fn standalone(scope: &'a Scope, schema: &DFSchema) -> Self {
        let columns = Slot::all(schema).into_iter().map(|slot| Visible::new(&slot.column.name, slot.value()));
        let levels = vec![Level::new(columns.collect(), "a value")];
        Self { is_standalone: true, levels, ..Self::new(scope, Purpose::Read, Sources::new(), false) }
    }

    /// Plans a whole query, with its rows sorted as it asks.
    pub(crate) fn statement(mut self, query: &ast::Query) -> Result<LogicalPlan> {
        let Relation { plan, columns, order } = self.query(query, true)?;
        self.result(plan, columns, &order)
    }

    /// Gives its first columns `names`, and leaves the sorting to the query that reads it.
    pub(crate) fn view(mut self, query: &ast::Query, names: &[String]) -> Result<Source> {
        self.is_view = true;
        let Relation { plan, mut columns, order } = self.query(query, true)?;
        if names.len() > columns.len() {
            let (named, given) = (names.len(), columns.len());
            return Err(Error::invalid(format!("The view names {named} columns, and its query gives {given}.")));
        }
        columns.iter_mut().zip(names).for_each(|(column, name)| column.name.clone_from(name));
        columns.extend(
            order.iter().map(|(slot, _)| Visible::new(&format!("#order {}", self.plans.fresh("").name), slot.value())),
        );
        Ok(Source {
            plan: self.result(plan, columns, &Order::new())?,
            order: order.into_iter().map(|(_, options)| options).collect(),
        })
    }

    fn result(&mut self, plan: LogicalPlan, columns: Vec<Visible>, order: &Order) -> Result<LogicalPlan> {
        let (mut exprs, mut names) = (Vec::new(), Vec::new());
        for Visible { name, value, .. } in columns {
            // A parameter of unknown type is text, except in an insert, which gives it the type of its column.
            let is_text = value.is_open_parameter() && self.purpose != Purpose::Write;
            exprs.push(if is_text { cast(value, &DataType::Utf8)? } else { value }.expr);
            names.push(name);
        }
        let plan = self.plans.attach(plan, &mut exprs)?;
        let is_sorted = matches!(&plan, LogicalPlan::Limit(limit)
            if matches!(&*limit.input, LogicalPlan::Sort(sort) if sort.expr == plans::sort_exprs(order)));
        let plan = if is_sorted { plan } else { self.plans.sort(plan, order)? };
        let is_repeated = |name: &String| names.iter().filter(|other| *other == name).count() > 1;
        let named = exprs.into_iter().zip(&names).enumerate().map(|(place, (expr, name))| match expr {
            // Only a qualifier can tell two columns of one name apart.
            _ if is_repeated(name) => expr.alias_qualified(Some(TableReference::bare(format!("#{place}"))), name),
            Expr::Column(Column { name: ref own, .. }) if own == name => expr,
            _ => expr.alias(name),
        });
        let plan = LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(plan))?);
        Ok(if self.plans.has_shared { without_single_shares(plan)? } else { plan })
    }

    /// Refuses `what` in a feed or a subscription. It is for constructs that could not be recognised later, in the plan.
    fn check_may_have(&self, what: &str) -> Result<()> {
        if self.purpose.is_one_pass() { Err(self.purpose.cannot_have(what)) } else { Ok(()) }
    }

    fn call(&self, name: &str, arguments: impl IntoIterator<Item = Value>) -> Result<Value> {
        self.functions.call(name, arguments)
    }
}
