//! `VALUES`, `UNION`, `INTERSECT` and `EXCEPT`.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{LogicalPlan, Operator, Values};
use datafusion::sql::sqlparser::ast::{self, SetOperator, SetQuantifier};

use super::names::{Level, Visible, find};
use super::plans::{ASCENDING, Order, Slot, one_row, union};
use super::{Relation, Translator, unsupported};
use crate::semantics::aggregates::Request;
use crate::semantics::arithmetic::operate;
use crate::semantics::casts::cast;
use crate::semantics::compare::compare;
use crate::semantics::logic::and;
use crate::semantics::types::{BIGINT, common_type};
use crate::semantics::value::Value;

/// Rows of constants.
pub(super) fn constant_rows(slots: &[Slot], rows: Vec<Vec<Value>>) -> Result<LogicalPlan> {
    let fields: Vec<Field> = slots.iter().map(|slot| Field::new(&slot.column.name, slot.kind.clone(), true)).collect();
    let values = rows.into_iter().map(|row| row.into_iter().map(|value| value.expr).collect()).collect();
    Ok(LogicalPlan::Values(Values { schema: Arc::new(DFSchema::try_from(Schema::new(fields))?), values }))
}

fn named(names: impl IntoIterator<Item = String>, values: impl IntoIterator<Item = Value>) -> Vec<Visible> {
    names.into_iter().zip(values).map(|(name, value)| Visible::new(&name, value)).collect()
}

impl Translator<'_> {
    /// A slot of their common type for each column of `rows`.
    fn common_slots(&mut self, names: &[String], rows: &[Vec<Value>], what: &str) -> Result<Vec<Slot>> {
        if let Some(other) = rows.iter().find(|row| row.len() != names.len()) {
            let (one, other) = (names.len(), other.len());
            return Err(Error::invalid(format!("One part of {what} has {one} columns, and another {other}.")));
        }
        let slots = names.iter().enumerate().map(|(place, name)| {
            let kind = common_type(rows.iter().map(|row| &row[place]), &format!("Column {name} of {what}"))?;
            Ok(self.plans.slot(name, &kind))
        });
        slots.collect()
    }

    pub(super) fn values(&mut self, values: &ast::Values) -> Result<Relation> {
        let cells =
            |this: &mut Self| values.rows.iter().map(|row| this.exprs(&row.content)).collect::<Result<Vec<_>>>();
        let (rows, _) = self.within(Level::new(Vec::new(), "VALUES"), cells)?;
        let names: Vec<String> = (1..=rows.first().map_or(0, Vec::len)).map(|place| format!("column{place}")).collect();
        let slots = self.common_slots(&names, &rows, "VALUES")?;
        let typed =
            |row: Vec<Value>| row.into_iter().zip(&slots).map(|(value, slot)| cast(value, &slot.kind)).collect();
        let rows: Vec<Vec<Value>> = rows.into_iter().map(typed).collect::<Result<_>>()?;
        if rows.iter().flatten().all(|value| value.constant().is_some()) && !names.is_empty() {
            let columns = named(names, slots.iter().map(Slot::value));
            return Ok(Relation { plan: constant_rows(&slots, rows)?, columns, order: Vec::new() });
        }
        let parts = rows
            .into_iter()
            .map(|row| Ok(Relation { plan: one_row()?, columns: named(names.clone(), row), order: Vec::new() }));
        self.union_all(parts.collect::<Result<_>>()?, "VALUES", true)
    }

    pub(super) fn set_operation(
        &mut self,
        mut parts: Vec<Relation>,
        operator: SetOperator,
        quantifier: SetQuantifier,
    ) -> Result<Relation> {
        use SetQuantifier::{All, AllByName, ByName, DistinctByName};
        let keeps_repeats = matches!(quantifier, All | AllByName);
        if matches!(quantifier, ByName | AllByName | DistinctByName) {
            if operator != SetOperator::Union {
                return Err(unsupported(format!("{operator} BY NAME")));
            }
            align_by_name(&mut parts)?;
        }
        if operator != SetOperator::Union {
            self.check_may_have(&operator.to_string())?;
            return self.counted(parts, operator, keeps_repeats);
        }
        if !keeps_repeats {
            parts.iter_mut().for_each(|part| part.order.clear());
        }
        let all = self.union_all(parts, "UNION", keeps_repeats && self.keeps_register_order)?;
        if keeps_repeats { Ok(all) } else { self.distinct(all) }
    }

    pub(super) fn distinct(&mut self, Relation { plan, mut columns, .. }: Relation) -> Result<Relation> {
        self.check_may_have("DISTINCT, or a UNION without ALL")?;
        let (plan, slots) = self.plans.compute(plan, columns.iter().map(|column| column.value.clone()).collect())?;
        let (plan, values) = self.plans.group(plan, slots.iter().map(Slot::value).collect(), Vec::new())?;
        columns.iter_mut().zip(values).for_each(|(column, value)| column.value = value);
        Ok(Relation { plan, columns, order: Vec::new() })
    }

    /// If any part has an order, or `keeps_order`, the parts come one after another, each in its own order.
    fn union_all(&mut self, mut parts: Vec<Relation>, what: &str, keeps_order: bool) -> Result<Relation> {
        let names: Vec<String> = parts[0].columns.iter().map(|column| column.name.clone()).collect();
        let values = |part: &Relation| part.columns.iter().map(|column| column.value.clone()).collect();
        let mut rows: Vec<Vec<Value>> = parts.iter().map(values).collect();
        let mut slots = self.common_slots(&names, &rows, what)?;
        let (columns, mut order) = (named(names, slots.iter().map(Slot::value)), Order::new());
        if !self.purpose.is_one_pass() && (keeps_order || parts.iter().any(|part| !part.order.is_empty())) {
            for part in parts
                .iter_mut()
                .filter(|part| part.order.is_empty() && !matches!(part.plan, LogicalPlan::EmptyRelation(_)))
            {
                let (plan, number) = self.plans.numbered(std::mem::take(&mut part.plan), Vec::new(), Vec::new())?;
                (part.plan, part.order) = self.plans.order_by(plan, vec![(number, ASCENDING)])?;
            }
            order.push((self.plans.slot("part", &BIGINT), ASCENDING));
            for (place, (row, part)) in rows.iter_mut().zip(&parts).enumerate() {
                row.push(Value::literal(place as i64));
                // A sort key goes into the next order column with its type and direction, so that the parts share those
                // columns.
                for (key, options) in &part.order {
                    let is_alike = |(slot, own): &(Slot, _)| slot.kind == key.kind && own == options;
                    while order.get(row.len() - columns.len()).is_some_and(|known| !is_alike(known)) {
                        row.push(Value::literal(ScalarValue::Null));
                    }
                    if order.len() == row.len() - columns.len() {
                        order.push((self.plans.slot("order", &key.kind), *options));
                    }
                    row.push(key.value());
                }
            }
            rows.iter_mut().for_each(|row| row.resize(columns.len() + order.len(), Value::literal(ScalarValue::Null)));
            slots.extend(order.iter().map(|(slot, _)| slot.clone()));
        }
        let branches = parts.into_iter().zip(rows).map(|(part, row)| self.plans.fill(part.plan, &slots, row));
        Ok(Relation { plan: union(branches.collect::<Result<_>>()?)?, columns, order })
    }

    /// `INTERSECT` and `EXCEPT`, by counting each distinct row on both sides.
    fn counted(&mut self, mut parts: Vec<Relation>, operator: SetOperator, keeps_repeats: bool) -> Result<Relation> {
        let mut all = {
            let (names, what) =
                (parts[0].columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>(), operator.to_string());
            let values = |part: &Relation| part.columns.iter().map(|column| column.value.clone()).collect();
            self.common_slots(&names, &parts.iter().map(values).collect::<Vec<_>>(), &what)?;
            for (side, part) in parts.iter_mut().enumerate() {
                part.order.clear();
                part.columns.push(Visible::new("is_left", Value::literal(side == 0)));
            }
            self.union_all(parts, &what, false)?
        };
        let (is_left, mut calls) = (all.columns.pop().map(|column| column.value), Vec::new());
        let left = self.plans.aggregated(&mut calls, "count", Request { filter: is_left, ..Request::default() })?;
        let right =
            operate(self.plans.aggregated(&mut calls, "count", Request::default())?, Operator::Minus, left.clone())?;
        let (plan, values) =
            self.plans.group(all.plan, all.columns.iter().map(|column| column.value.clone()).collect(), calls)?;
        let has = |count: &Value, operator| compare(count.clone(), operator, Value::literal(0_i64));
        let plan = match (operator, keeps_repeats) {
            (SetOperator::Intersect, false) => {
                self.plans.filter(plan, and(has(&left, Operator::Gt)?, has(&right, Operator::Gt)?))?
            }
            (_, false) => self.plans.filter(plan, has(&right, Operator::Eq)?)?,
            (_, true) => {
                let count = match operator {
                    SetOperator::Intersect => self.call("least", [left, right])?,
                    _ => operate(left, Operator::Minus, right)?,
                };
                let copies = self.call("range", [count])?;
                let slot = self.plans.element(&copies)?;
                self.plans.unnest(plan, vec![(slot, copies)])?
            }
        };
        Ok(Relation {
            plan,
            columns: named(all.columns.into_iter().map(|column| column.name), values),
            order: Vec::new(),
        })
    }
}

/// Gives each part all the columns that any has, with NULL in those that it lacks.
fn align_by_name(parts: &mut [Relation]) -> Result<()> {
    let mut names = Vec::new();
    for column in parts.iter().flat_map(|part| &part.columns) {
        names.extend((!names.contains(&column.name)).then(|| column.name.clone()));
    }
    for part in parts {
        let column = |name: &String| {
            Ok(find(&part.columns, None, name)?
                .cloned()
                .unwrap_or_else(|| Visible::new(name, Value::literal(ScalarValue::Null))))
        };
        part.columns = names.iter().map(column).collect::<Result<_>>()?;
    }
    Ok(())
}
