//! Finds the keys that a query's filters name, so that only those are read.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{cast, take};
use datafusion::catalog::Session;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee};

use crate::model::column::query_schema;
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

/// The only keys that can pass `filters`, if those give a few values for each key column.
pub(crate) fn named_keys(table: &Table, session: &dyn Session, filters: &[Expr]) -> Result<Option<Vec<ArrayRef>>> {
    let schema = DFSchema::try_from(query_schema(&table.columns))?;
    // A filter with a subquery cannot be planned here, and is left out, since it names no key.
    let filters =
        filters.iter().filter_map(|filter| create_physical_expr(filter, &schema, session.execution_props()).ok());
    let guarantees: Vec<LiteralGuarantee> = filters.flat_map(|filter| LiteralGuarantee::analyze(&filter)).collect();
    let (mut lists, mut count) = (Vec::new(), 1_usize);
    for column in table.key_columns() {
        let on_column =
            guarantees.iter().filter(|known| known.guarantee == Guarantee::In && known.column.name == column.name);
        let Some(values) = on_column.map(|known| &known.literals).min_by_key(|values| values.len()) else {
            return Ok(None);
        };
        count = count.saturating_mul(values.len());
        if !(1..=NAMED_KEYS_MAX).contains(&count) {
            return Ok(None);
        }
        lists.push(cast(&ScalarValue::iter_to_array(values.iter().cloned())?, &column.kind.arrow())?);
    }
    // Every combination: each column runs through its values more slowly than the one before.
    let mut stride = 1;
    let spread = lists.iter().map(|values| {
        let places = UInt32Array::from_iter_values((0..count).map(|key| (key / stride % values.len()) as u32));
        stride *= values.len();
        take(values, &places, None)
    });
    Ok(Some(spread.collect::<Result<_, _>>()?))
}
