//! One `SELECT`: its clauses, in the order in which they apply.

use arrow::compute::SortOptions;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{
    self, Distinct, GroupByExpr, NamedWindowDefinition, OrderBy, OrderByKind, Select, SelectFlavor, SelectItem,
    WildcardAdditionalOptions,
};

use super::calls::sort_options;
use super::expr::without_brackets;
use super::grouping::{Groups, regroup};
use super::names::{Allowed, Level, Visible, find};
use super::outer_columns::free_columns;
use super::plans::{Slot, sort_exprs};
use super::scope::Purpose;
use super::{Relation, Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::compare::compare;
use crate::semantics::order;
use crate::semantics::value::Value;

/// All of a `SELECT` but its `FROM`.
#[derive(Default)]
pub(super) struct Clauses<'a> {
    pub distinct: Option<&'a Distinct>,
    pub items: &'a [SelectItem],
    pub filter: Option<&'a ast::Expr>,
    pub group_by: Option<&'a GroupByExpr>,
    pub having: Option<&'a ast::Expr>,
    pub windows: &'a [NamedWindowDefinition],
    pub qualify: Option<&'a ast::Expr>,
    pub order_by: Option<&'a OrderBy>,
    /// In an insert or a feed, `*` leaves out the columns that belong to the server.
    pub drops_system_columns: bool,
}

/// The same clauses, translated.
struct Values {
    filter: Option<Value>,
    columns: Vec<Visible>,
    groups: Option<Groups>,
    having: Option<Value>,
    qualify: Option<Value>,
    distinct_on: Vec<Value>,
    order: Vec<(Value, SortOptions)>,
}

impl Translator<'_> {
    pub(super) fn select(&mut self, select: &Select, order_by: Option<&OrderBy>, is_result: bool) -> Result<Relation> {
        let refusals = [
            (select.top.is_some(), "SELECT TOP is not supported. Write LIMIT after the query."),
            (select.into.is_some(), "SELECT … INTO is not supported. Use CREATE TABLE … AS."),
            (select.prewhere.is_some(), "PREWHERE is not supported. Use WHERE."),
            (!select.connect_by.is_empty(), "CONNECT BY is not supported. Use WITH RECURSIVE."),
            (!select.lateral_views.is_empty(), "LATERAL VIEW is not supported. Use unnest in FROM."),
            (
                select.cluster_by.len() + select.sort_by.len() > 0,
                "CLUSTER BY and SORT BY are not supported. Use ORDER BY.",
            ),
        ];
        if let Some((_, refusal)) = refusals.into_iter().find(|(is_refused, _)| *is_refused) {
            return Err(Error::unsupported(refusal));
        }
        let all = [SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        let clauses = Clauses {
            distinct: select.distinct.as_ref(),
            items: if select.flavor == SelectFlavor::FromFirstNoSelect { &all } else { &select.projection },
            filter: select.selection.as_ref(),
            group_by: Some(&select.group_by),
            having: select.having.as_ref(),
            windows: &select.named_window,
            qualify: select.qualify.as_ref(),
            order_by,
            drops_system_columns: is_result
                && !self.is_view
                && matches!(self.purpose, Purpose::Write | Purpose::Feed | Purpose::Materialize),
        };
        let from = self.from(&select.from)?;
        self.select_from(from, clauses)
    }

    pub(super) fn select_from(&mut self, from: Relation, clauses: Clauses) -> Result<Relation> {
        let Relation { mut plan, columns, order: mut inherited } = from;
        let level =
            Level { order: inherited.clone(), named_windows: clauses.windows.to_vec(), ..Level::new(columns, "WHERE") };
        let (mut values, mut level) = self.within(level, |this| this.clauses(&clauses))?;
        if let Some(condition) = values.filter.take() {
            plan = self.plans.filter(plan, condition)?;
        }
        if values.groups.is_some() || values.having.is_some() || level.aggregates.len() + level.groupings.len() > 0 {
            let groups = values.groups.take().unwrap_or_default();
            if groups
                .keys
                .iter()
                .flat_map(|key| free_columns(&key.expr))
                .any(|used| level.unnests.iter().any(|(slot, _)| slot.column == used))
            {
                plan = self.unnested(plan, std::mem::take(&mut level.unnests))?;
            }
            let later = values
                .columns
                .iter_mut()
                .map(|column| &mut column.value)
                .chain(&mut values.having)
                .chain(&mut values.qualify);
            let later = later.chain(&mut values.distinct_on).chain(values.order.iter_mut().map(|(key, _)| key));
            plan = self.grouped(plan, groups, &mut level, later.collect())?;
            inherited.clear();
        }
        if let Some(condition) = values.having {
            plan = self.plans.filter(plan, condition)?;
        }
        plan = self.windowed(plan, level.windows, &inherited)?;
        if let Some(condition) = values.qualify {
            plan = self.plans.filter(plan, condition)?;
        }
        plan = self.unnested(plan, level.unnests)?;
        let relation = Relation { plan, columns: values.columns, order: inherited };
        self.arranged(relation, values.order, clauses.distinct, values.distinct_on)
    }

    fn clauses(&mut self, clauses: &Clauses) -> Result<Values> {
        let filter = clauses.filter.map(|condition| self.condition(condition, "WHERE")).transpose()?;
        let columns = self.in_clause(("SELECT", Allowed::Windows), |this| this.items(clauses))?;
        self.level()?.aliases = columns.clone();
        let groups = clauses
            .group_by
            .map(|keys| self.in_clause(("GROUP BY", Allowed::Windows), |this| this.groups(keys, &columns)));
        let mut condition = |condition: Option<&ast::Expr>, clause, allowed| {
            condition
                .map(|condition| self.in_clause((clause, allowed), |this| this.condition(condition, clause)))
                .transpose()
        };
        let having = condition(clauses.having, "HAVING", Allowed::Aggregates)?;
        let qualify = condition(clauses.qualify, "QUALIFY", Allowed::Windows)?;
        self.level()?.clause = ("ORDER BY", Allowed::Windows);
        let distinct_on = match clauses.distinct {
            Some(Distinct::On(keys)) => {
                keys.iter().map(|key| self.output_or_expr(key, &columns)).collect::<Result<_>>()?
            }
            _ => Vec::new(),
        };
        let order = match clauses.order_by {
            None => Vec::new(),
            Some(OrderBy { kind: OrderByKind::All(options), interpolate: None }) => {
                columns.iter().map(|column| (column.value.clone(), sort_options(options))).collect()
            }
            Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None })
                if keys.iter().all(|key| key.with_fill.is_none()) =>
            {
                keys.iter()
                    .map(|key| Ok((self.output_or_expr(&key.expr, &columns)?, sort_options(&key.options))))
                    .collect::<Result<_>>()?
            }
            Some(other) => return Err(unsupported(other)),
        };
        if !order.is_empty() {
            self.check_may_have("ORDER BY")?;
        }
        Ok(Values { filter, groups: groups.transpose()?.flatten(), columns, having, qualify, distinct_on, order })
    }

    /// A number or a name alone is a column of the result. Within an expression, a name is one of `FROM` first.
    pub(super) fn output_or_expr(&mut self, expr: &ast::Expr, columns: &[Visible]) -> Result<Value> {
        match without_brackets(expr) {
            ast::Expr::Value(value) if let ast::Value::Number(digits, _) = &value.value => {
                let column = digits.parse::<usize>().ok().and_then(|place| columns.get(place.checked_sub(1)?));
                let outside =
                    || Error::invalid(format!("The select list has no column {digits}. It has {}.", columns.len()));
                Ok(column.ok_or_else(outside)?.value.clone())
            }
            ast::Expr::Identifier(name) if let Some(column) = find(columns, None, &normalize(name))? => {
                Ok(column.value.clone())
            }
            _ => self.expr(expr),
        }
    }

    /// Unnests the lists of a select list side by side. A list that uses another's elements is unnested after that one.
    fn unnested(&mut self, mut plan: LogicalPlan, mut lists: Vec<(Slot, Value)>) -> Result<LogicalPlan> {
        while !lists.is_empty() {
            let waiting: Vec<_> = lists.iter().map(|(slot, _)| slot.column.clone()).collect();
            let is_ready =
                |(_, list): &mut (Slot, Value)| !free_columns(&list.expr).iter().any(|used| waiting.contains(used));
            plan = self.plans.unnest(plan, lists.extract_if(.., is_ready).collect())?;
        }
        Ok(plan)
    }

    /// `DISTINCT` and `ORDER BY`. Ties keep the order that the rows had.
    fn arranged(
        &mut self,
        mut relation: Relation,
        mut keys: Vec<(Value, SortOptions)>,
        distinct: Option<&Distinct>,
        mut distinct_on: Vec<Value>,
    ) -> Result<Relation> {
        if keys.is_empty() && matches!(distinct, None | Some(Distinct::All)) {
            return Ok(relation);
        }
        let leading: Vec<&Value> =
            keys.iter().map(|(key, _)| key).take_while(|key| distinct_on.contains(key)).collect();
        if leading.len() < keys.len() && !distinct_on.iter().all(|on| leading.contains(&on)) {
            return Err(Error::invalid("ORDER BY must begin with the expressions of DISTINCT ON."));
        }
        // A key that is a column of the result is worked out once, as `random()` must be.
        let place_of = |key: &Value| relation.columns.iter().position(|column| column.value == *key);
        let places: Vec<Option<usize>> = keys.iter().map(|(key, _)| key).chain(&distinct_on).map(place_of).collect();
        if distinct == Some(&Distinct::Distinct) {
            let before: Vec<Value> = relation.columns.iter().map(|column| column.value.clone()).collect();
            relation = self.distinct(relation)?;
            let after: Vec<(Value, Value)> =
                before.into_iter().zip(relation.columns.iter().map(|column| column.value.clone())).collect();
            for (key, _) in &mut keys {
                regroup(key, &after, &|_| false)?;
                if key.expr.column_refs().iter().any(|column| !relation.plan.schema().has_column(column)) {
                    return Err(Error::invalid(
                        "With SELECT DISTINCT, ORDER BY can use only what the select list has.",
                    ));
                }
            }
        } else {
            let is_key = |(place, _): &(usize, &mut Visible)| places.contains(&Some(*place));
            relation.plan = self.plans.settle(
                relation.plan,
                relation.columns.iter_mut().enumerate().filter(is_key).map(|(_, column)| &mut column.value),
            )?;
            for (key, place) in keys.iter_mut().map(|(key, _)| key).chain(&mut distinct_on).zip(places) {
                place.into_iter().for_each(|place| *key = relation.columns[place].value.clone());
            }
        }
        let (mut plan, mut order) = self.plans.order_by(relation.plan, keys)?;
        order.extend(relation.order.into_iter().filter(|_| self.keeps_register_order || !distinct_on.is_empty()));
        if !distinct_on.is_empty() {
            self.check_may_have("DISTINCT, or a UNION without ALL")?;
            let (computed, partition) = self.plans.compute(plan, distinct_on.into_iter().map(order::key).collect())?;
            let partition: Vec<Expr> = partition.iter().map(Slot::expr).collect();
            let (numbered, number) = self.plans.numbered(computed, partition, sort_exprs(&order))?;
            plan = self.plans.filter(numbered, compare(number, Operator::Eq, Value::literal(1_i64))?)?;
        }
        Ok(Relation { plan, columns: relation.columns, order })
    }
}
