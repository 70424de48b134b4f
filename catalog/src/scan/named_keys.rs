//! Finds the keys that a query's filters name, so that only those are read.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use datafusion::catalog::Session;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{Expr, Operator, TableProviderFilterPushDown};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee};

use crate::model::column::{Column, query_schema};
use crate::model::table::Table;

/// A filter that names more keys than this is answered by a scan.
const NAMED_KEYS_MAX: usize = 10_000;

/// Asks to see the filters that use only the key. They are still applied afterwards.
pub(crate) fn key_pushdown(table: &Table, filters: &[&Expr]) -> Vec<TableProviderFilterPushDown> {
    let is_on_key = |filter: &Expr| filter.column_refs().iter().all(|column| table.key().contains(&column.name));
    let pushdown = |filter: &&Expr| match is_on_key(filter) {
        true => TableProviderFilterPushDown::Inexact,
        false => TableProviderFilterPushDown::Unsupported,
    };
    filters.iter().map(pushdown).collect()
}

/// The only keys that can pass `filters`, if those give a few values for each key column, or an `OR` does so in each part.
pub(crate) fn named_keys(table: &Table, session: &dyn Session, filters: &[Expr]) -> Result<Option<Vec<ArrayRef>>> {
    let schema = DFSchema::try_from(query_schema(&table.columns))?;
    // A filter with a subquery cannot be planned here, and is left out, since it names no key.
    let analyze = |filter: &Expr| {
        let planned = create_physical_expr(filter, &schema, session.execution_props());
        planned.map(|filter| LiteralGuarantee::analyze(&filter)).unwrap_or_default()
    };
    let by_part = |filter| Vec::from_iter(split_binary(filter, Operator::Or).into_iter().map(analyze));
    let filters: Vec<Vec<Vec<LiteralGuarantee>>> = filters.iter().map(by_part).collect();
    // The filter with the most parts is taken part by part. Of the others, what all their parts say holds throughout.
    let Some(widest) = filters.iter().max_by_key(|parts| parts.len()) else { return Ok(None) };
    let columns: Vec<_> = table.key_columns().collect();
    let throughout: Vec<Option<Values>> = columns
        .iter()
        .map(|column| filters.iter().filter_map(|parts| union(parts, &column.name)).min_by_key(HashSet::len))
        .collect();
    let mut keys = HashSet::<Vec<&ScalarValue>>::new();
    for part in widest {
        let mut combined = vec![Vec::new()];
        for (column, others) in columns.iter().zip(&throughout) {
            let values: Vec<&ScalarValue> = match (values_of(part, &column.name), others) {
                (Some(own), others) if others.as_ref().is_none_or(|all| own.len() <= all.len()) => own.iter().collect(),
                (_, Some(others)) => others.iter().copied().collect(),
                _ => return Ok(None),
            };
            if keys.len() + combined.len() * values.len() > NAMED_KEYS_MAX {
                return Ok(None);
            }
            combined =
                combined.iter().flat_map(|key| values.iter().map(|value| [&key[..], &[*value]].concat())).collect();
        }
        keys.extend(combined);
    }
    let array = |(place, column): (usize, &&Column)| {
        Ok(cast(&ScalarValue::iter_to_array(keys.iter().map(|key| key[place].clone()))?, &column.kind.arrow())?)
    };
    (!keys.is_empty()).then(|| columns.iter().enumerate().map(array).collect()).transpose()
}

type Values<'a> = HashSet<&'a ScalarValue>;

fn values_of<'a>(known: &'a [LiteralGuarantee], column: &str) -> Option<&'a HashSet<ScalarValue>> {
    let on_column = known.iter().filter(|known| known.guarantee == Guarantee::In && known.column.name == column);
    on_column.map(|known| &known.literals).min_by_key(|values| values.len())
}

/// The values that a column can have in any of the parts of an `OR`.
fn union<'a>(parts: &'a [Vec<LiteralGuarantee>], column: &str) -> Option<Values<'a>> {
    let each = parts.iter().map(|part| values_of(part, column)).collect::<Option<Vec<_>>>()?;
    Some(each.into_iter().flatten().collect())
}
