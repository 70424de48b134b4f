//! `ASOF JOIN`, and the lookup of a state table at each row's own business time, which is one over that table's versions.

use std::sync::Arc;

use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::scan::valid::ValidScan;
use datafusion::common::Column;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Extension, JoinType, LogicalPlan, Operator, cast};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint};

use super::names::Level;
use super::outer_columns::{has_subquery, outer_columns};
use super::plans::filter;
use super::{Relation, Translator};
use crate::lookup::LookupSource;
use crate::lookup::as_of::{AsOfJoin, Matching};
use crate::lookup::rewrite::is_key;
use crate::semantics::compare::compare;
use crate::semantics::logic::{all, case, is_not_null, is_null, or, truth};
use crate::semantics::types::is_moment;
use crate::semantics::value::Value;

/// A value of the left side, an operator, and a value of the right side in the same type.
type Comparison = (Expr, Operator, Expr);

fn across(condition: &Expr, [left, right]: [&LogicalPlan; 2]) -> Option<Comparison> {
    let Expr::BinaryExpr(BinaryExpr { left: one, op, right: other }) = condition else { return None };
    let is_of = |value: &Expr, side: &LogicalPlan| value.column_refs().iter().all(|own| side.schema().has_column(own));
    let is_steady = !has_subquery(condition) && !condition.is_volatile();
    let mut ways = [(one, *op, other), (other, op.swap()?, one)].into_iter().filter(|_| is_steady);
    let (one, op, other) =
        ways.find(|(one, _, other)| is_of(one, left) && is_of(other, right) && other.any_column_refs())?;
    let (own, kind) = (one.get_type(left.schema()).ok()?, other.get_type(right.schema()).ok()?);
    Some((if own == kind { (**one).clone() } else { cast((**one).clone(), kind) }, op, (**other).clone()))
}

fn joined(
    keys: Vec<Comparison>,
    time: Comparison,
    ties: Vec<Expr>,
    sides: [LogicalPlan; 2],
    is_null_earliest: bool,
) -> Result<LogicalPlan> {
    if !outer_columns(&sides[1]).is_empty() || LookupSource::of(&sides[1]).is_some() {
        return Err(Error::unsupported("The right side of ASOF JOIN cannot use columns from outside it."));
    }
    let matching = Matching { key_count: keys.len(), operator: time.1, is_null_earliest };
    let (left, right): (Vec<_>, Vec<_>) = keys.into_iter().chain([time]).map(|(left, _, right)| (left, right)).unzip();
    Ok(LogicalPlan::Extension(Extension {
        node: Arc::new(AsOfJoin::new(matching, [left, right, ties].concat(), sides)?),
    }))
}

/// The key of the state table whose versions a plan reads.
fn key_of(plan: &LogicalPlan) -> Option<(String, Vec<String>)> {
    let LogicalPlan::TableScan(scan) = plan else { return key_of(plan.inputs().first()?) };
    let provider = source_as_provider(&scan.source).ok()?;
    let table = provider.downcast_ref::<ValidScan>()?.table();
    Some((table.name.to_string(), table.key().to_vec()))
}

impl Translator<'_> {
    pub(super) fn as_of_join(
        &mut self,
        mut left: Relation,
        mut right: Relation,
        nearness: &ast::Expr,
        constraint: &JoinConstraint,
    ) -> Result<Relation> {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq};
        if self.purpose.follows() {
            return Err(self.purpose.cannot_have("ASOF JOIN"));
        }
        let level = Level::new([&left.columns[..], &right.columns].concat(), "MATCH_CONDITION");
        let (nearness, _) = self.within(level, |this| this.condition(nearness, "MATCH_CONDITION"))?;
        let (condition, merged) = self.join_condition([&mut left, &mut right], JoinType::Left, constraint)?;
        let sides = [&left.plan, &right.plan];
        let time =
            across(&nearness.expr, sides).filter(|time| [Gt, GtEq, Lt, LtEq].contains(&time.1)).ok_or_else(|| {
                Error::invalid(
                    "MATCH_CONDITION compares a value of each side by >=, >, <= or <, as in (o.ordered_at >= r.since).",
                )
            })?;
        let parts = split_conjunction(&condition.expr).into_iter().filter(|part| truth(part) != Some(Some(true)));
        let keys = parts.map(|part| across(part, sides).filter(|key| key.1 == Eq)).collect::<Option<_>>().ok_or_else(|| {
            Error::invalid("The ON of ASOF JOIN takes only equalities between its sides. Put other conditions in WHERE, or in a subquery.")
        })?;
        // Of a register's events with one time, the later wins.
        let ties =
            SYSTEM_COLUMNS[..2].iter().filter_map(|name| right.columns.iter().find(|column| column.name == *name));
        let ties = ties.map(|column| column.value.expr.clone()).collect();
        let plan = joined(keys, time, ties, [left.plan, right.plan], false)?;
        let order = if self.keeps_register_order { left.order } else { Vec::new() };
        Ok(Relation { plan, columns: [merged, left.columns, right.columns].concat(), order })
    }

    /// `right` has all versions of a state table, and ends in the two columns that say when each held.
    pub(super) fn valid_lookup(
        &mut self,
        mut left: Relation,
        mut right: Relation,
        (kind, constraint): (JoinType, &JoinConstraint),
        time: &ast::Expr,
    ) -> Result<Relation> {
        let (Some((name, key)), Some(until), Some(from)) =
            (key_of(&right.plan), right.columns.pop(), right.columns.pop())
        else {
            return Err(Error::internal("A lookup by business time has no versions."));
        };
        if !matches!(kind, JoinType::Inner | JoinType::Left) {
            return Err(Error::invalid(format!("A lookup in {name} must be a JOIN or a LEFT JOIN.")));
        }
        let (point, _) = self
            .within(Level::new(left.columns.clone(), "a point"), |this| this.expr(time))
            .map_err(|error| error.context(format!("The time of the lookup in {name} can use only the left side")))?;
        let (condition, merged) = self.join_condition([&mut left, &mut right], kind, constraint)?;
        let (sides, mut keys, mut conditions) = ([&left.plan, &right.plan], Vec::new(), Vec::new());
        let equalities: Vec<_> =
            split_conjunction(&condition.expr).into_iter().filter_map(|part| across(part, sides)).collect();
        for part in &key {
            let column = right.plan.schema().qualified_field_with_unqualified_name(part).map(Column::from)?;
            // Text that is read as a number would make one key of two.
            let is_text = right.plan.schema().field_with_unqualified_name(part)?.data_type().is_string();
            let is_whole = |own: &Expr| is_key(own, &column) && !(is_text && matches!(own, Expr::ScalarFunction(_)));
            keys.push(equalities.iter().find(|own| own.1 == Operator::Eq && is_whole(&own.2)).cloned().ok_or_else(|| {
                let key = key.join(", ");
                Error::invalid(format!("A lookup in {name} needs its whole key ({key}). Say in ON that {part} equals a value of its type from the left side."))
            })?);
            conditions.push(is_not_null(Value::condition(Expr::Column(column))));
        }
        let has_begun =
            is_moment(&point.kind).then(|| compare(point.clone(), Operator::GtEq, from.value)).transpose()?;
        let nearness = has_begun.and_then(|own| across(&own.expr, sides));
        let nearness =
            nearness.ok_or_else(|| Error::invalid(format!("{time} is no date or timestamp of the left side.")))?;
        let plan = joined(keys, nearness, Vec::new(), [left.plan, right.plan], true)?;

        // The version that was found may have ended in a removal, and the rest of ON has no part in choosing it.
        conditions.extend([or(is_null(until.value.clone()), compare(point, Operator::Lt, until.value)?), condition]);
        let (mut plan, holds) = self.plans.compute(plan, vec![all(conditions)])?;
        if kind == JoinType::Inner {
            plan = filter(plan, vec![holds[0].expr()])?;
        } else {
            for column in &mut right.columns {
                column.value = case(vec![(holds[0].value(), column.value.clone())], None)?;
            }
            plan = self.plans.settle(plan, right.columns.iter_mut().map(|column| &mut column.value))?;
        }
        let order = if self.keeps_register_order { left.order } else { Vec::new() };
        Ok(Relation { plan, columns: [merged, left.columns, right.columns].concat(), order })
    }
}
