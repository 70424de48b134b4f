//! `WITH RECURSIVE`. Its columns have the types that hold the values of every round.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::TableReference;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};

use super::names::Visible;
use super::plans::Slot;
use super::query::{Cte, rename};
use super::{Relation, Translator};
use crate::semantics::types::{DIGITS_MAX, OPEN_SCALE, TEXT, common_type};

/// How often the recursive part is planned to find its column types. Types that still change after that may never settle: a
/// product, for example, gains digits in each round.
const TRIALS_MAX: usize = 3;

impl Translator<'_> {
    /// `None` if the query does not read itself.
    pub(super) fn recursive(&mut self, name: &str, cte: &ast::Cte) -> Result<Option<Relation>> {
        let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } = &*cte.query.body else {
            return Ok(None);
        };
        let query = &cte.query;
        let has_clauses =
            query.with.is_some() || query.order_by.is_some() || query.limit_clause.is_some() || query.fetch.is_some();
        if has_clauses || !matches!(set_quantifier, SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None)
        {
            return Ok(None);
        }
        let mut first = self.body(left, false)?;
        rename(&mut first, &cte.alias.columns, &cte.alias.name)?;
        let own_type = |Visible { value, .. }: &Visible| match value.is_open_parameter() {
            // A parameter of unknown type takes its type from the recursive part.
            true => DataType::Null,
            false if value.kind.is_string() => TEXT,
            false => value.kind.clone(),
        };
        let (mut kinds, mut trial): (Vec<DataType>, _) = (first.columns.iter().map(own_type).collect(), 0);
        loop {
            trial += 1;
            let slots: Vec<Slot> =
                first.columns.iter().zip(&kinds).map(|(column, kind)| self.plans.slot(&column.name, kind)).collect();
            let table = TableReference::bare(self.plans.fresh(name).name);
            let named = |plan: LogicalPlan| {
                let columns = first
                    .columns
                    .iter()
                    .zip(Slot::all(plan.schema()))
                    .map(|(column, slot)| Visible::new(&column.name, slot.value()));
                Relation { columns: columns.collect(), plan, order: Vec::new() }
            };
            let fields: Vec<Field> =
                slots.iter().map(|slot| Field::new(&slot.column.name, slot.kind.clone(), true)).collect();
            let last_round =
                provider_as_source(Arc::new(CteWorkTable::new(table.table(), Arc::new(Schema::new(fields)))));
            let relation = named(LogicalPlanBuilder::scan(table.clone(), last_round, None)?.build()?);
            self.ctes.push(Cte { name: name.to_owned(), relation, is_used: false });
            let (next, own) = (self.body(right, false), self.ctes.pop());
            let (next, true) = (next?, own.is_some_and(|own| own.is_used)) else { return Ok(None) };
            if next.columns.len() != slots.len() {
                return Err(Error::invalid(format!("The two parts of {name} have different numbers of columns.")));
            }
            let wider = slots.iter().zip(&first.columns).zip(&next.columns).map(|((slot, seed), column)| {
                Ok(match (common_type([&slot.value(), &column.value].into_iter(), name)?, &slot.kind) {
                    (DataType::Decimal128(_, scale), DataType::Decimal128(_, before))
                        if scale > *before && trial > 1 =>
                    {
                        DataType::Decimal128(DIGITS_MAX, OPEN_SCALE.max(*before))
                    }
                    (kind @ DataType::Decimal128(_, scale), before) if kind != *before => {
                        DataType::Decimal128(DIGITS_MAX, scale)
                    }
                    (DataType::Null, _) if seed.value.is_open_parameter() => TEXT,
                    (kind, _) => kind,
                })
            });
            let wider = wider.collect::<Result<Vec<_>>>()?;
            if wider != kinds && trial < TRIALS_MAX {
                kinds = wider;
                continue;
            }
            let values = |relation: &Relation| relation.columns.iter().map(|column| column.value.clone()).collect();
            let next = self.plans.fill(next.plan.clone(), &slots, values(&next))?;
            let start = self.plans.fill(first.plan.clone(), &slots, values(&first))?;
            if [&start, &next].into_iter().any(|part| !super::outer_columns::outer_columns(part).is_empty()) {
                return Err(Error::unsupported("A recursive query cannot use the columns of a query around it."));
            }
            let mut reads = 0;
            next.apply(|node| {
                reads += usize::from(matches!(node, LogicalPlan::TableScan(scan) if scan.table_name == table));
                Ok(TreeNodeRecursion::Continue)
            })?;
            if reads > 1 {
                return Err(Error::unsupported(format!(
                    "Each round of {name} can read the last one only once: name {name} once after UNION, and use a join there in place of a subquery that takes its columns."
                )));
            }
            // The alias keeps DataFusion from dropping columns that only the recursion uses.
            let start = LogicalPlanBuilder::from(start).alias(TableReference::bare(self.plans.fresh("start").name))?;
            let is_distinct = *set_quantifier != SetQuantifier::All;
            return Ok(Some(named(start.to_recursive_query(table.table().to_owned(), next, is_distinct)?.build()?)));
        }
    }
}
