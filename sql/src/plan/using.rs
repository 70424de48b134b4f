//! Turns `USING` and `NATURAL` into `ON`.
//!
//! The joined column is the left one, or the right one in a right join, or whichever is not NULL
//! in a full join. DataFusion picks one by the tables' names, and so gives NULLs in outer joins.

use std::ops::ControlFlow;

use asofdb_catalog::{Error, Result};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, ExcludeSelectItem, Expr, Join, JoinConstraint, JoinOperator, OrderByKind, Query, Select,
    SelectItem, SetExpr, TableFactor, TableWithJoins, VisitMut, VisitorMut, WildcardAdditionalOptions, With,
    helpers::attached_token::AttachedToken,
};

use super::star::{Plan, is_system, probe, query_of, quoted, reference, replacement};
use crate::parse::normalize;

pub(super) fn spell_out_using(query: &mut Query, plan: Plan) -> Result<()> {
    query.visit(&mut Speller { plan, withs: Vec::new() }).break_value().map_or(Ok(()), Err)
}

struct Speller<'a> {
    plan: Plan<'a>,
    /// Of the open queries, outermost first. Each has only the tables that are in scope so far.
    withs: Vec<Option<With>>,
}

/// A column that `*` stands for.
#[derive(Clone)]
struct Visible {
    name: String,
    value: Expr,
    is_joined: bool,
}

impl VisitorMut for Speller<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let mut with = query.with.take();
        let tables = with.as_mut().map(|with| std::mem::take(&mut with.cte_tables));
        self.withs.push(with);
        for mut table in tables.into_iter().flatten() {
            table.query.visit(self)?;
            self.withs.last_mut().into_iter().flatten().for_each(|with| with.cte_tables.push(table.clone()));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let outcome = self.body(&mut query.body);
        query.with = self.withs.pop().flatten();
        let joined = outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
        if let (Some(OrderByKind::Expressions(keys)), SetExpr::Select(select)) =
            (query.order_by.as_mut().map(|order| &mut order.kind), query.body.as_ref())
        {
            // In ORDER BY, the name of a result's column comes first.
            let names = select.projection.iter().filter_map(|item| match item {
                SelectItem::ExprWithAlias { alias, .. } => Some(normalize(alias)),
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => parts.last().map(normalize),
                _ => None,
            });
            let names: Vec<String> = names.collect();
            substitute(keys, &joined.into_iter().filter(|column| !names.contains(&column.name)).collect::<Vec<_>>());
        }
        ControlFlow::Continue(())
    }
}

fn constraint(join: &mut Join) -> Option<&mut JoinConstraint> {
    use JoinOperator::*;
    match &mut join.join_operator {
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) => Some(on),
        _ => None,
    }
}

fn has_using(from: &mut TableWithJoins) -> bool {
    let is_nested = |table: &mut TableFactor| matches!(table, TableFactor::NestedJoin { table_with_joins, .. } if has_using(&mut table_with_joins.clone()));
    is_nested(&mut from.relation)
        || from.joins.iter_mut().any(|join| {
            is_nested(&mut join.relation)
                || matches!(constraint(join), Some(JoinConstraint::Using(_) | JoinConstraint::Natural))
        })
}

impl Speller<'_> {
    /// Gives the columns of the body's `FROM`, if it is one `SELECT` that was changed.
    fn body(&self, body: &mut SetExpr) -> Result<Vec<Visible>> {
        match body {
            SetExpr::SetOperation { left, right, .. } => self.body(left).and(self.body(right)).map(|_| Vec::new()),
            SetExpr::Select(select) => self.select(select),
            _ => Ok(Vec::new()),
        }
    }

    fn select(&self, select: &mut Select) -> Result<Vec<Visible>> {
        if !select.from.iter_mut().any(has_using) {
            return Ok(Vec::new());
        }
        let (mut from, mut columns) = (select.from.clone(), Vec::new());
        for tables in &mut from {
            match self.joins(tables, select)? {
                Some(more) => columns.extend(more),
                None => return left_alone(select),
            }
        }
        select.from = from;
        for item in std::mem::take(&mut select.projection) {
            match item {
                SelectItem::Wildcard(options) if options.opt_rename.is_none() && options.opt_ilike.is_none() => {
                    select.projection.extend(expand(&options, &columns));
                }
                SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
                    let joined = columns.iter().find(|column| column.is_joined && column.name == normalize(&name));
                    select
                        .projection
                        .push(joined.map_or(SelectItem::UnnamedExpr(Expr::Identifier(name)), Visible::item));
                }
                other => select.projection.push(other),
            }
        }
        substitute(&mut select.projection, &columns);
        for clause in [&mut select.selection, &mut select.having, &mut select.qualify] {
            substitute(clause, &columns);
        }
        substitute(&mut select.group_by, &columns);
        substitute(&mut select.distinct, &columns);
        substitute(&mut select.named_window, &columns);
        Ok(columns)
    }

    /// `None` if a table cannot be planned alone, as when it refers to a query around it.
    fn table(&self, table: &mut TableFactor, select: &Select) -> Result<Option<Vec<Visible>>> {
        if let TableFactor::NestedJoin { table_with_joins, alias: None } = table {
            return self.joins(table_with_joins, select);
        }
        let from = vec![TableWithJoins { relation: table.clone(), joins: Vec::new() }];
        let all = SelectItem::Wildcard(WildcardAdditionalOptions::default());
        let mut query = query_of(None, SetExpr::Select(Box::new(Select { from, ..probe(select, all) })));
        for with in self.withs.iter().rev().flatten().filter(|with| !with.cte_tables.is_empty()) {
            query = query_of(Some(with.clone()), SetExpr::Query(Box::new(query)));
        }
        let columns = (self.plan)(query).ok().map(|plan| plan.schema().columns());
        let visible = |column: datafusion::common::Column| Visible {
            value: reference(&column),
            name: column.name,
            is_joined: false,
        };
        Ok(columns.map(|columns| columns.into_iter().map(visible).collect()))
    }

    fn joins(&self, from: &mut TableWithJoins, select: &Select) -> Result<Option<Vec<Visible>>> {
        let Some(mut left) = self.table(&mut from.relation, select)? else { return Ok(None) };
        for join in &mut from.joins {
            let Some(mut right) = self.table(&mut join.relation, select)? else { return Ok(None) };
            let operator = join.join_operator.clone();
            let on = match constraint(join) {
                Some(on) => on,
                None if matches!(operator, JoinOperator::CrossJoin(_)) => &mut JoinConstraint::None,
                None => return Ok(None),
            };
            let names: Vec<String> = match &*on {
                JoinConstraint::Using(names) => {
                    names.iter().filter_map(|name| Some(normalize(name.0.last()?.as_ident()?))).collect()
                }
                JoinConstraint::Natural => left
                    .iter()
                    .map(|column| column.name.clone())
                    .filter(|name| !is_system(name) && right.iter().any(|other| other.name == *name))
                    .collect(),
                _ => Vec::new(),
            };
            let (mut joined, mut conditions) = (Vec::new(), Vec::new());
            for name in names {
                let (ours, theirs) = (take(&mut left, &name, "left")?, take(&mut right, &name, "right")?);
                conditions.push(binary(ours.clone(), BinaryOperator::Eq, theirs.clone()));
                let value = match operator {
                    JoinOperator::Right(_) | JoinOperator::RightOuter(_) => theirs,
                    JoinOperator::FullOuter(_) => first_not_null(ours, theirs),
                    _ => ours,
                };
                joined.push(Visible { name, value, is_joined: true });
            }
            left.extend(right);
            match conditions.into_iter().reduce(|all, one| binary(all, BinaryOperator::And, one)) {
                Some(condition) => *on = JoinConstraint::On(condition),
                None => substitute(on, &left),
            }
            left.splice(0..0, joined);
        }
        Ok(Some(left))
    }
}

/// DataFusion's own `USING` is right for inner joins only.
fn left_alone(select: &Select) -> Result<Vec<Visible>> {
    let is_inner = |join: &Join| matches!(join.join_operator, JoinOperator::Join(_) | JoinOperator::Inner(_));
    let mut joins = select.from.iter().flat_map(|from| &from.joins).cloned();
    match joins.any(|mut join| {
        !is_inner(&join) && matches!(constraint(&mut join), Some(JoinConstraint::Using(_) | JoinConstraint::Natural))
    }) {
        true => Err(Error::invalid(
            "The columns of this outer join's tables cannot be worked out for USING. Write it with ON.",
        )),
        false => Ok(Vec::new()),
    }
}

fn take(columns: &mut Vec<Visible>, name: &str, side: &str) -> Result<Expr> {
    let mut found = columns.extract_if(.., |column| column.name == name);
    match (found.next(), found.next()) {
        (Some(column), None) => Ok(column.value),
        (None, _) => Err(Error::invalid(format!("USING names {name}, and the join's {side} side has no such column."))),
        _ => Err(Error::invalid(format!("USING names {name}, and the join's {side} side has it twice. Use ON."))),
    }
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

fn first_not_null(first: Expr, second: Expr) -> Expr {
    Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![CaseWhen { condition: Expr::IsNotNull(Box::new(first.clone())), result: first }],
        else_result: Some(Box::new(second)),
    }
}

impl Visible {
    fn item(&self) -> SelectItem {
        match self.value {
            Expr::Case { .. } => SelectItem::ExprWithAlias { expr: self.value.clone(), alias: quoted(&self.name) },
            _ => SelectItem::UnnamedExpr(self.value.clone()),
        }
    }
}

fn expand(options: &WildcardAdditionalOptions, columns: &[Visible]) -> Vec<SelectItem> {
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let excepted = options
        .opt_except
        .iter()
        .flat_map(|except| [&except.first_element].into_iter().chain(&except.additional_elements));
    let left_out: Vec<String> =
        excluded.iter().filter_map(|name| name.0.last()?.as_ident()).chain(excepted).map(normalize).collect();
    let kept = columns.iter().filter(|column| !left_out.contains(&column.name));
    kept.map(|column| replacement(options, &column.name).unwrap_or_else(|| column.item())).collect()
}

/// Puts each joined column's value in place of its bare name. Subqueries have their own names.
fn substitute(node: &mut impl VisitMut, columns: &[Visible]) {
    struct Substitution<'a> {
        columns: &'a [Visible],
        depth: usize,
    }
    impl VisitorMut for Substitution<'_> {
        type Break = ();

        fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
            self.depth += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
            self.depth -= 1;
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            if let (Expr::Identifier(name), 0) = (&*expr, self.depth)
                && let Some(column) =
                    self.columns.iter().find(|column| column.is_joined && column.name == normalize(name))
            {
                *expr = column.value.clone();
            }
            ControlFlow::Continue(())
        }
    }
    let _ = node.visit(&mut Substitution { columns, depth: 0 });
}
