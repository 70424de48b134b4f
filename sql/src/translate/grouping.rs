//! `GROUP BY`, and what a grouped query's other expressions may use.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, GroupByExpr, GroupByWithModifier};

use super::expr::{row_items, without_brackets};
use super::names::{Level, Visible, find};
use super::outer_columns::{free_columns, substituted_in};
use super::plans::{Slot, join};
use super::sets::constant_rows;
use super::{Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::compare::{compare, in_list};
use crate::semantics::logic::{and, case, is_not_null, or};
use crate::semantics::types::BIGINT;
use crate::semantics::value::Value;

const SETS_MAX: usize = 4096;

/// The keys of a `GROUP BY`, and its grouping sets, each as a list of indexes into `keys`.
pub(super) struct Groups {
    pub keys: Vec<Value>,
    sets: Vec<Vec<usize>>,
}

impl Default for Groups {
    fn default() -> Self {
        Self { keys: Vec::new(), sets: vec![Vec::new()] }
    }
}

fn too_many_sets() -> Error {
    Error::exhausted(format!("GROUP BY may have {SETS_MAX} grouping sets."))
}

fn rollup(parts: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    (0..=parts.len()).rev().map(|count| parts[..count].concat()).collect()
}

fn cube(parts: Vec<Vec<usize>>) -> Result<Vec<Vec<usize>>> {
    if parts.len() > SETS_MAX.ilog2() as usize {
        return Err(too_many_sets());
    }
    let chosen = |bits: usize| {
        (0..parts.len()).filter(|part| bits >> part & 1 == 0).flat_map(|part| parts[part].clone()).collect()
    };
    Ok((0..1 << parts.len()).map(chosen).collect())
}

/// Rewrites `value` to use the grouped keys: each pair in `keys` is a key before grouping and after it. If `value` still
/// uses a column that grouping removed, gives that column.
pub(super) fn regroup(
    value: &mut Value,
    keys: &[(Value, Value)],
    is_gone: &impl Fn(&Column) -> bool,
) -> Result<Option<Column>> {
    // Within an expression, a constant is not the key that happens to equal it.
    let is_whole = value.constant().is_some();
    let after = |expr: &Expr| keys.iter().find(|(key, _)| key.expr == *expr && (is_whole || key.constant().is_none()));
    let outer = |column: &Column| match after(&Expr::Column(column.clone()))?.1.clone() {
        Value { expr: Expr::Column(column), kind } => Some(Slot { column, kind }.outer().expr),
        _ => None,
    };
    let regrouped = std::mem::take(&mut value.expr).transform_down(|mut expr| {
        if let Some((_, after)) = after(&expr) {
            return Ok(Transformed::new(after.expr.clone(), true, TreeNodeRecursion::Jump));
        }
        if let Expr::ScalarSubquery(subquery)
        | Expr::InSubquery(datafusion::logical_expr::expr::InSubquery { subquery, .. }) = &mut expr
        {
            subquery.subquery = Arc::new(substituted_in(subquery.subquery.as_ref().clone(), &outer)?);
        }
        Ok(Transformed::yes(expr))
    });
    value.expr = regrouped?.data;
    Ok(free_columns(&value.expr).into_iter().find(is_gone))
}

impl Translator<'_> {
    /// `None` without `GROUP BY`.
    pub(super) fn groups(&mut self, group_by: &GroupByExpr, columns: &[Visible]) -> Result<Option<Groups>> {
        let mut groups = Groups::default();
        let is_plain = |level: &Level, value: &Value| {
            let mut calls =
                level.aggregates.iter().map(|(slot, _)| slot).chain(level.windows.iter().map(|(slot, _)| slot));
            let used = free_columns(&value.expr);
            !calls.any(|slot| used.contains(&slot.column))
                && !level.groupings.iter().any(|(slot, _)| used.contains(&slot.column))
        };
        let modifiers = match group_by {
            GroupByExpr::Expressions(exprs, _) if exprs.is_empty() => return Ok(None),
            GroupByExpr::Expressions(exprs, modifiers) => {
                for expr in exprs {
                    let sets = self.sets(expr, &mut groups.keys, columns)?;
                    if sets.len() * groups.sets.len() > SETS_MAX {
                        return Err(too_many_sets());
                    }
                    groups.sets = groups
                        .sets
                        .iter()
                        .flat_map(|before| sets.iter().map(move |own| [&before[..], own].concat()))
                        .collect();
                }
                modifiers
            }
            GroupByExpr::All(modifiers) => {
                let level = self.level()?;
                let is_key = |value: &&Value| is_plain(level, value) && value.constant().is_none();
                groups.keys = columns.iter().map(|column| &column.value).filter(is_key).cloned().collect();
                groups.sets = vec![(0..groups.keys.len()).collect()];
                modifiers
            }
        };
        let each = |set: &[usize]| set.iter().map(|key| vec![*key]).collect();
        groups.sets = match (&modifiers[..], &groups.sets[..]) {
            ([], _) => groups.sets,
            ([GroupByWithModifier::Rollup], [set]) => rollup(each(set)),
            ([GroupByWithModifier::Cube], [set]) => cube(each(set))?,
            _ => return Err(unsupported(group_by)),
        };
        let level = self.level()?;
        match groups.keys.iter().all(|key| is_plain(level, key)) {
            true => Ok(Some(groups)),
            false => Err(Error::invalid("GROUP BY cannot have an aggregate or a window function. Use a subquery.")),
        }
    }

    fn sets(&mut self, expr: &ast::Expr, keys: &mut Vec<Value>, columns: &[Visible]) -> Result<Vec<Vec<usize>>> {
        let mut parts = |parts: &[Vec<ast::Expr>]| {
            parts.iter().map(|part| self.set(part.iter().collect(), keys, columns)).collect::<Result<Vec<_>>>()
        };
        match expr {
            ast::Expr::Rollup(all) => parts(all).map(rollup),
            ast::Expr::Cube(all) => cube(parts(all)?),
            ast::Expr::GroupingSets(all) => {
                let mut sets = Vec::new();
                for set in all {
                    match &set[..] {
                        // Within GROUPING SETS, the parser takes ROLLUP and CUBE for function calls.
                        [ast::Expr::Function(call)]
                            if let (name @ ("rollup" | "cube"), Some(inner)) =
                                (&super::calls::function_name(&call.name)[..], super::calls::plain_arguments(call)) =>
                        {
                            let inner = inner
                                .into_iter()
                                .map(|part| self.set(vec![part], keys, columns))
                                .collect::<Result<_>>()?;
                            sets.extend(if name == "cube" { cube(inner)? } else { rollup(inner) });
                        }
                        _ => sets.push(self.set(set.iter().collect(), keys, columns)?),
                    }
                }
                Ok(sets)
            }
            _ => Ok(vec![self.set(vec![expr], keys, columns)?]),
        }
    }

    fn set(&mut self, exprs: Vec<&ast::Expr>, keys: &mut Vec<Value>, columns: &[Visible]) -> Result<Vec<usize>> {
        let mut places = Vec::new();
        for expr in exprs.into_iter().flat_map(|expr| row_items(expr).unwrap_or_else(|| vec![expr])) {
            // Unlike in ORDER BY, a name is a column of FROM first.
            let key = match without_brackets(expr) {
                ast::Expr::Identifier(name) if find(&self.level()?.columns, None, &normalize(name))?.is_some() => {
                    self.expr(expr)?
                }
                _ => self.output_or_expr(expr, columns)?,
            };
            places.push(keys.iter().position(|known| *known == key).unwrap_or(keys.len()));
            keys.extend((places.last() == Some(&keys.len())).then_some(key));
        }
        Ok(places)
    }

    /// Groups the rows, and puts `later` and the level's windows and lists in terms of the groups.
    pub(super) fn grouped(
        &mut self,
        plan: LogicalPlan,
        Groups { keys, sets }: Groups,
        level: &mut Level,
        later: Vec<&mut Value>,
    ) -> Result<LogicalPlan> {
        let (input, mut calls) = (plan.schema().clone(), std::mem::take(&mut level.aggregates));
        let (mut plan, slots) = self.plans.compute(plan, keys.clone())?;
        let (mut values, set) = (slots.iter().map(Slot::value).collect::<Vec<_>>(), self.plans.slot("set", &BIGINT));
        let is_among = |is_wanted: &dyn Fn(&Vec<usize>) -> bool| {
            let numbers = (0..sets.len()).filter(|number| is_wanted(&sets[*number]));
            in_list(set.value(), numbers.map(|number| Value::literal(number as i64)).collect())
        };
        // Each row is repeated for each grouping set, with NULL for the keys that are not in that set.
        if sets.len() > 1 {
            let numbers = constant_rows(
                std::slice::from_ref(&set),
                (0..sets.len() as i64).map(|number| vec![Value::literal(number)]).collect(),
            )?;
            let (rows, marks) = self.plans.compute(plan, vec![Value::literal(true)])?;
            // A set with no keys has a group even if there are no rows. So it then gets a filler row, which aggregates skip.
            let is_real = is_not_null(marks[0].value());
            plan = self.plans.filter(
                join(numbers, rows, JoinType::Left, Vec::new())?,
                or(is_real.clone(), is_among(&Vec::is_empty)?),
            )?;
            for (_, call) in &mut calls {
                if let Expr::AggregateFunction(call) = call {
                    let own = call.params.filter.take().map_or(Value::literal(true), |own| Value::condition(*own));
                    call.params.filter = Some(Box::new(and(is_real.clone(), own).expr));
                }
            }
            for (key, value) in
                values.iter_mut().enumerate().filter(|(key, _)| sets.iter().any(|set| !set.contains(key)))
            {
                *value = case(vec![(is_among(&|set| set.contains(&key))?, value.clone())], None)?;
            }
            values.push(set.value());
        }
        let (plan, values) = self.plans.group(plan, values, calls)?;
        let mut after: Vec<(Value, Value)> = keys.iter().cloned().zip(values).collect();
        for (slot, arguments) in &level.groupings {
            let not_a_key = || Error::invalid("grouping() takes expressions of its query's GROUP BY.");
            let places =
                arguments.iter().map(|argument| keys.iter().position(|key| key == argument).ok_or_else(not_a_key));
            let places = places.collect::<Result<Vec<_>>>()?;
            let bits = |set: &Vec<usize>| {
                Value::literal(places.iter().fold(0_i32, |bits, key| bits << 1 | i32::from(!set.contains(key))))
            };
            let branches = sets.iter().enumerate().skip(1).map(|(number, own)| {
                Ok((compare(set.value(), Operator::Eq, Value::literal(number as i64))?, bits(own)))
            });
            after.push((
                Value { kind: DataType::Int32, ..slot.value() },
                case(branches.collect::<Result<_>>()?, Some(bits(&sets[0])))?,
            ));
        }
        let is_gone = |column: &Column| input.has_column(column) && !plan.schema().has_column(column);
        let own = level
            .windows
            .iter_mut()
            .flat_map(|(_, call)| call.values_mut())
            .chain(level.unnests.iter_mut().map(|(_, list)| list));
        for value in own.chain(later) {
            if let Some(column) = regroup(value, &after, &is_gone)? {
                let named = level.columns.iter().find(|own| own.value.expr.try_as_col() == Some(&column));
                let name = named.map_or(&column.name, |own| &own.name);
                return Err(Error::invalid(format!(
                    "The column {name} must be in GROUP BY, or within an aggregate such as max({name})."
                )));
            }
        }
        Ok(plan)
    }
}
