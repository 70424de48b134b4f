//! A whole query: `WITH`, its body, `ORDER BY`, `LIMIT` and any pipes.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::functions_window::rank::rank_udwf;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Operator};
use datafusion::sql::sqlparser::ast::{
    self, GroupByExpr, LimitClause, OrderBy, OrderByKind, PipeOperator, Query, SelectItem, SetExpr, SetOperator,
    TableAliasColumnDef, WildcardAdditionalOptions,
};

use super::names::{Level, Reach};
use super::plans::{Slot, project, sort_exprs};
use super::select::Clauses;
use super::{Relation, Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::arithmetic::operate;
use crate::semantics::casts::cast;
use crate::semantics::compare::compare;
use crate::semantics::logic::and;
use crate::semantics::types::BIGINT;
use crate::semantics::value::Value;

pub(super) struct Cte {
    pub name: String,
    pub relation: Relation,
    pub is_used: bool,
}

/// Gives the first columns other names.
pub(super) fn rename(relation: &mut Relation, names: &[TableAliasColumnDef], table: &ast::Ident) -> Result<()> {
    if names.len() > relation.columns.len() {
        let (named, has) = (names.len(), relation.columns.len());
        return Err(Error::invalid(format!("{table} names {named} columns, and has {has}.")));
    }
    relation.columns.iter_mut().zip(names).for_each(|(column, new)| column.name = normalize(&new.name));
    Ok(())
}

impl Translator<'_> {
    /// `is_result` says whether the query's rows are the statement's result, and not those of a subquery.
    pub(super) fn query(&mut self, query: &Query, is_result: bool) -> Result<Relation> {
        self.plans.check_size()?;
        if !query.locks.is_empty() {
            return Err(Error::unsupported("A query cannot write or lock. Use BEGIN ISOLATION LEVEL SERIALIZABLE."));
        }
        if query.for_clause.is_some() || query.settings.is_some() || query.format_clause.is_some() {
            return Err(unsupported("FOR XML, FOR JSON, SETTINGS or FORMAT"));
        }
        let in_scope = self.ctes.len();
        let relation = self.with(query.with.as_ref()).and_then(|()| self.after_with(query, is_result));
        self.ctes.truncate(in_scope);
        relation
    }

    fn with(&mut self, with: Option<&ast::With>) -> Result<()> {
        let (Some(with), outer) = (with, self.ctes.len()) else { return Ok(()) };
        for cte in &with.cte_tables {
            let name = normalize(&cte.alias.name);
            if self.ctes[outer..].iter().any(|earlier| earlier.name == name) {
                return Err(Error::invalid(format!("WITH names {name} twice.")));
            }
            let recursive = if with.recursive { self.recursive(&name, cte)? } else { None };
            let mut relation = recursive.map_or_else(|| self.query(&cte.query, false), Ok)?;
            rename(&mut relation, &cte.alias.columns, &cte.alias.name)?;
            let mut relation = self.closed(relation)?;
            // A view's plan may be taken apart again.
            let may_be_kept = !self.purpose.follows() && !self.is_view;
            relation.plan = match relation.plan {
                plan if self.purpose.is_one_pass() => plan,
                plan if may_be_kept => self.plans.share_if_costly(plan)?,
                plan => self.plans.share(plan)?,
            };
            self.ctes.push(Cte { name, relation, is_used: false });
        }
        Ok(())
    }

    /// Projects a relation to a fresh column for each value and sort key, so that two uses of one query share no column.
    pub(super) fn closed(&mut self, Relation { plan, mut columns, mut order }: Relation) -> Result<Relation> {
        let (mut slots, mut values): (Vec<Slot>, Vec<Value>) = (Vec::new(), Vec::new());
        for column in &mut columns {
            slots.push(self.plans.slot(&column.name, &column.value.kind));
            values.push(std::mem::replace(&mut column.value, slots[slots.len() - 1].value()));
        }
        for (key, _) in &mut order {
            values.push(key.value());
            *key = self.plans.slot("order", &key.kind);
            slots.push(key.clone());
        }
        let plan = if slots.is_empty() { project(plan, [])? } else { self.plans.fill(plan, &slots, values)? };
        Ok(Relation { plan, columns, order })
    }

    fn after_with(&mut self, query: &Query, is_result: bool) -> Result<Relation> {
        let relation = match &*query.body {
            SetExpr::Select(select) => self.select(select, query.order_by.as_ref(), is_result)?,
            body => {
                let relation = self.body(body, is_result)?;
                self.ordered(relation, query.order_by.as_ref())?
            }
        };
        let (mut count, skip) = match &query.limit_clause {
            None => (None, None),
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref().map(|offset| &offset.value))
            }
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => (Some(limit), Some(offset)),
            Some(_) => return Err(unsupported("LIMIT BY")),
        };
        let one = ast::Expr::value(ast::Value::Number("1".to_owned(), false));
        match &query.fetch {
            Some(fetch) if fetch.percent || count.is_some() => return Err(unsupported(format!("{fetch}, here,"))),
            Some(fetch) => count = Some(fetch.quantity.as_ref().unwrap_or(&one)),
            None => {}
        }
        let relation =
            self.limited(relation, count, skip, query.fetch.as_ref().is_some_and(|fetch| fetch.with_ties))?;
        query.pipe_operators.iter().try_fold(relation, |relation, pipe| self.pipe(relation, pipe))
    }

    pub(super) fn body(&mut self, body: &SetExpr, is_result: bool) -> Result<Relation> {
        match body {
            SetExpr::Select(select) => self.select(select, None, is_result),
            SetExpr::Query(query) => self.query(query, is_result),
            SetExpr::Values(values) => self.values(values),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                // A chain of one kind of union is one step.
                let (mut first, mut later) = (&**left, vec![&**right]);
                while let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier: own, right } = first
                    && (*op, own) == (SetOperator::Union, set_quantifier)
                {
                    later.push(right);
                    first = left;
                }
                let parts = [first].into_iter().chain(later.into_iter().rev());
                let parts = parts.map(|part| self.body(part, is_result)).collect::<Result<_>>()?;
                self.set_operation(parts, *op, *set_quantifier)
            }
            SetExpr::Table(table) => Err(unsupported(table)),
            _ => Err(Error::unsupported("A query cannot write or lock. Begin a write with INSERT.")),
        }
    }

    /// Applies clauses to the result of a query.
    fn select_over(&mut self, mut relation: Relation, clauses: Clauses) -> Result<Relation> {
        relation.plan =
            self.plans.settle(relation.plan, relation.columns.iter_mut().map(|column| &mut column.value))?;
        self.select_from(relation, clauses)
    }

    fn ordered(&mut self, relation: Relation, order_by: Option<&OrderBy>) -> Result<Relation> {
        let all = [SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        match order_by {
            Some(_) => self.select_over(relation, Clauses { items: &all, order_by, ..Clauses::default() }),
            None => Ok(relation),
        }
    }

    fn row_count(&mut self, expr: Option<&ast::Expr>, clause: &'static str) -> Result<Option<Value>> {
        let Some(expr) = expr else { return Ok(None) };
        let (count, _) = self.within(Level::new(Vec::new(), clause), |this| cast(this.expr(expr)?, &BIGINT))?;
        match (count.constant_integer(), count.constant()) {
            (Some(..0), _) => Err(Error::invalid(format!("{clause} cannot be negative."))),
            (None, Some(_)) => Ok(None),
            (None, None)
                if self.scope.parameters.is_some() || !super::outer_columns::free_columns(&count.expr).is_empty() =>
            {
                Err(Error::unsupported(format!(
                    "{clause} takes a constant or a parameter. Filter by row_number() instead."
                )))
            }
            _ => Ok(Some(count)),
        }
    }

    fn limited(
        &mut self,
        relation: Relation,
        count: Option<&ast::Expr>,
        skip: Option<&ast::Expr>,
        keeps_ties: bool,
    ) -> Result<Relation> {
        let (count, skip) = (self.row_count(count, "LIMIT")?, self.row_count(skip, "OFFSET")?);
        let plan = match count {
            None if skip.is_none() => relation.plan,
            Some(count) if keeps_ties => {
                if relation.order.is_empty() || self.keeps_register_order {
                    return Err(Error::invalid(
                        "WITH TIES needs ORDER BY, and cannot be used in a write. Filter by rank().",
                    ));
                }
                let (plan, rank) =
                    self.plans.ranked(relation.plan, rank_udwf(), Vec::new(), sort_exprs(&relation.order))?;
                let (plan, number) = self.plans.numbered(plan, Vec::new(), sort_exprs(&relation.order))?;
                let skip = skip.unwrap_or(Value::literal(0_i64));
                let is_within = and(
                    compare(rank, Operator::LtEq, operate(skip.clone(), Operator::Plus, count.clone())?)?,
                    and(compare(number, Operator::Gt, skip)?, compare(count, Operator::Gt, Value::literal(0_i64))?),
                );
                self.plans.filter(plan, is_within)?
            }
            _ => {
                let [count, skip]: [Option<Expr>; 2] = [count, skip].map(|count| count.map(|count| count.expr));
                let sorted: LogicalPlan = self.plans.sort(relation.plan, &relation.order)?;
                LogicalPlanBuilder::from(sorted).limit_by_expr(skip, count)?.build()?
            }
        };
        Ok(Relation { plan, ..relation })
    }

    fn pipe(&mut self, mut relation: Relation, pipe: &PipeOperator) -> Result<Relation> {
        let all = [SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        let mut combined = |operator, quantifier, queries: &[Query]| {
            queries.iter().try_fold(relation.clone(), |left, right| {
                let right = self.query(right, false)?;
                self.set_operation(vec![left, right], operator, quantifier)
            })
        };
        match pipe {
            PipeOperator::Union { set_quantifier, queries } => combined(SetOperator::Union, *set_quantifier, queries),
            PipeOperator::Intersect { set_quantifier, queries } => {
                combined(SetOperator::Intersect, *set_quantifier, queries)
            }
            PipeOperator::Except { set_quantifier, queries } => combined(SetOperator::Except, *set_quantifier, queries),
            PipeOperator::Limit { expr, offset } => self.limited(relation, Some(expr), offset.as_ref(), false),
            PipeOperator::Where { expr } => {
                self.select_over(relation, Clauses { items: &all, filter: Some(expr), ..Clauses::default() })
            }
            PipeOperator::OrderBy { exprs } => self
                .ordered(relation, Some(&OrderBy { kind: OrderByKind::Expressions(exprs.clone()), interpolate: None })),
            PipeOperator::Select { exprs } => {
                self.select_over(relation, Clauses { items: exprs, ..Clauses::default() })
            }
            PipeOperator::Extend { exprs } => {
                self.select_over(relation, Clauses { items: &[&all, &exprs[..]].concat(), ..Clauses::default() })
            }
            PipeOperator::Aggregate { full_table_exprs, group_by_expr } => {
                let items = group_by_expr.iter().chain(full_table_exprs).map(|item| match item.expr.clone() {
                    ast::ExprWithAlias { expr, alias: Some(alias) } => SelectItem::ExprWithAlias { expr, alias },
                    ast::ExprWithAlias { expr, alias: None } => SelectItem::UnnamedExpr(expr),
                });
                let keys = GroupByExpr::Expressions(
                    group_by_expr.iter().map(|key| key.expr.expr.clone()).collect(),
                    Vec::new(),
                );
                self.select_over(
                    relation,
                    Clauses { items: &items.collect::<Vec<_>>(), group_by: Some(&keys), ..Clauses::default() },
                )
            }
            PipeOperator::As { alias } => {
                let table = datafusion::common::TableReference::bare(normalize(alias));
                relation.columns.retain(|column| column.reach == Reach::Anyhow);
                relation.columns.iter_mut().for_each(|column| column.table = Some(table.clone()));
                Ok(relation)
            }
            PipeOperator::Join(join) => {
                let left = self.closed(relation)?;
                let joined = self.join(left, join, &[])?;
                self.select_from(joined, Clauses { items: &all, ..Clauses::default() })
            }
            other => Err(unsupported(format!("|> {other}"))),
        }
    }
}
