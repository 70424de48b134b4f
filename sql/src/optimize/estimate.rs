//! Guesses how many rows a plan gives, from the row counts and bounds of its tables.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::common::{Column, ColumnStatistics, DFSchema, ScalarValue};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Join, JoinType, LogicalPlan, Operator, TableProviderFilterPushDown, TableScan,
};

/// The row count that is assumed for a source without statistics, such as `changes`.
pub(crate) const UNKNOWN_ROWS: f64 = 10_000.0;
/// The shares of rows that are taken to pass where nothing better is known.
const PATTERN_SHARE: f64 = 0.1;
pub(super) const OTHER_SHARE: f64 = 0.3;

/// What a column held in its table, before any filter.
#[derive(Clone, Copy)]
pub(super) struct Domain {
    table_rows: f64,
    /// The least and the greatest value, where they are known.
    bounds: Option<(f64, f64)>,
}

impl Domain {
    fn distinct(self) -> f64 {
        self.bounds.map_or(f64::MAX, |(least, greatest)| greatest - least + 1.0).min(self.table_rows).max(1.0)
    }
}

#[derive(Clone)]
pub(crate) struct Estimate {
    pub rows: f64,
    columns: Vec<Domain>,
}

impl Estimate {
    fn plain(rows: f64, schema: &DFSchema) -> Self {
        Self { rows, columns: vec![Domain { table_rows: rows, bounds: None }; schema.fields().len()] }
    }

    /// The domain of an expression. One that uses a single column is taken to have as many values as that column.
    pub(super) fn domain(&self, expr: &Expr, schema: &DFSchema) -> Domain {
        let known = match Vec::from_iter(expr.column_refs())[..] {
            [only] => schema.maybe_index_of_column(only).and_then(|index| self.columns.get(index)),
            _ => None,
        };
        known.copied().unwrap_or(Domain { table_rows: self.rows, bounds: None })
    }
}

/// The rows of an inner join, given the domains of each pair of its keys. The side with fewer values is taken to be the
/// one that the other refers to.
pub(super) fn joined_rows(left: f64, right: f64, keys: &[(Domain, Domain)]) -> f64 {
    let combinations: f64 = keys.iter().map(|(left, right)| left.distinct().min(right.distinct())).product();
    let table_rows =
        |side: fn(&(Domain, Domain)) -> Domain| keys.iter().map(|key| side(key).table_rows).fold(1.0, f64::max);
    (left * right / combinations.min(table_rows(|key| key.0)).min(table_rows(|key| key.1))).clamp(1.0, f64::MAX)
}

#[derive(Clone, Copy)]
pub(crate) struct Estimator {
    /// The share of rows that `=` keeps, where the column's bounds do not tell.
    pub equal_share: f64,
}

impl Estimator {
    pub(crate) fn of(self, plan: &LogicalPlan) -> Estimate {
        self.over(plan, plan.inputs().into_iter().map(|input| self.of(input)).collect())
    }

    /// Estimates one node, given the estimates of its inputs.
    pub(super) fn over(self, plan: &LogicalPlan, inputs: Vec<Estimate>) -> Estimate {
        let plain = |rows| Estimate::plain(rows, plan.schema());
        let capped = |input: &Estimate, rows: usize| Estimate { rows: input.rows.min(rows as f64), ..input.clone() };
        match (plan, &inputs[..]) {
            (LogicalPlan::TableScan(scan), _) => self.scan(scan).unwrap_or_else(|| plain(UNKNOWN_ROWS)),
            (LogicalPlan::Values(values), _) => plain(values.values.len() as f64),
            (LogicalPlan::Filter(filter), [input]) => Estimate {
                rows: input.rows * self.share(&filter.predicate, input, filter.input.schema()),
                ..input.clone()
            },
            (LogicalPlan::Projection(projection), [input]) => Estimate {
                rows: input.rows,
                columns: projection.expr.iter().map(|expr| input.domain(expr, projection.input.schema())).collect(),
            },
            (LogicalPlan::Limit(limit), [input])
                if let Ok(FetchType::Literal(Some(count))) = limit.get_fetch_type() =>
            {
                capped(input, count)
            }
            (LogicalPlan::Sort(sort), [input]) => capped(input, sort.fetch.unwrap_or(usize::MAX)),
            (LogicalPlan::Aggregate(aggregate), [input]) => {
                let keys: Vec<_> =
                    aggregate.group_expr.iter().map(|expr| input.domain(expr, aggregate.input.schema())).collect();
                let mut groups = plain(keys.iter().map(|key| key.distinct()).product::<f64>().min(input.rows));
                groups.columns.iter_mut().zip(keys).for_each(|(column, key)| *column = key);
                groups
            }
            (LogicalPlan::Join(join), [left, right]) => Self::join(join, left, right),
            (LogicalPlan::SubqueryAlias(_) | LogicalPlan::Extension(_) | LogicalPlan::Window(_), [input, ..]) => {
                input.clone()
            }
            _ => plain(inputs.iter().map(|input| input.rows).sum::<f64>().max(1.0)),
        }
    }

    fn scan(self, scan: &TableScan) -> Option<Estimate> {
        let statistics = source_as_provider(&scan.source).ok()?.statistics()?;
        let table_rows = *statistics.num_rows.get_value()? as f64;
        let bounds = |column: &ColumnStatistics| {
            number(column.min_value.get_value()?).zip(number(column.max_value.get_value()?))
        };
        let columns = statistics.column_statistics.iter().map(|column| Domain { table_rows, bounds: bounds(column) });
        let whole = Estimate { rows: table_rows, columns: columns.collect() };
        let schema = DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema()).ok()?;
        // The optimiser leaves a filter above the scan unless the scan applies it in full.
        let applied = scan.filters.iter().filter(|filter| {
            scan.source
                .supports_filters_pushdown(&[filter])
                .is_ok_and(|how| how == [TableProviderFilterPushDown::Exact])
        });
        let columns =
            scan.projected_schema.columns().into_iter().map(|column| whole.domain(&Expr::Column(column), &schema));
        Some(Estimate { rows: table_rows * self.share_of_all(applied, &whole, &schema), columns: columns.collect() })
    }

    fn join(join: &Join, left: &Estimate, right: &Estimate) -> Estimate {
        let domains =
            |(a, b): &(Expr, Expr)| (left.domain(a, join.left.schema()), right.domain(b, join.right.schema()));
        let keys: Vec<_> = join.on.iter().map(domains).collect();
        let inner = joined_rows(left.rows, right.rows, &keys) * join.filter.as_ref().map_or(1.0, |_| OTHER_SHARE);
        let both = |rows| {
            let mut columns = Estimate::plain(left.rows, join.left.schema()).columns;
            columns.iter_mut().zip(&left.columns).for_each(|(column, known)| *column = *known);
            Estimate { rows, columns: [columns, right.columns.clone()].concat() }
        };
        match join.join_type {
            JoinType::Inner => both(inner),
            JoinType::Left => both(inner.max(left.rows)),
            JoinType::Right => both(inner.max(right.rows)),
            JoinType::Full => both(inner.max(left.rows).max(right.rows)),
            JoinType::LeftSemi => Estimate { rows: inner.min(left.rows), ..left.clone() },
            JoinType::RightSemi => Estimate { rows: inner.min(right.rows), ..right.clone() },
            JoinType::LeftAnti | JoinType::LeftMark => left.clone(),
            JoinType::RightAnti | JoinType::RightMark => right.clone(),
        }
    }

    /// The share of rows that pass all the conditions. A lower and an upper limit on one column count as one range.
    fn share_of_all<'a>(
        self,
        conditions: impl IntoIterator<Item = &'a Expr>,
        input: &Estimate,
        schema: &DFSchema,
    ) -> f64 {
        let (mut share, mut ranges) = (1.0, HashMap::<&Column, (f64, f64)>::new());
        for condition in conditions {
            match limit_of(condition, input, schema) {
                Some((column, (from, to))) => {
                    let range = ranges.entry(column).or_insert((0.0, 1.0));
                    *range = (range.0.max(from), range.1.min(to));
                }
                None => share *= self.share_of_one(condition, input, schema),
            }
        }
        let mut widths: Vec<f64> = ranges.into_values().map(|(from, to)| (to - from).max(0.0)).collect();
        // Sorted, since a product of floats depends on their order, and a query should get the same plan each time.
        widths.sort_by(f64::total_cmp);
        (share * widths.iter().product::<f64>()).max(1.0 / input.rows.max(1.0))
    }

    fn share(self, condition: &Expr, input: &Estimate, schema: &DFSchema) -> f64 {
        self.share_of_all(split_conjunction(condition), input, schema)
    }

    fn share_of_one(self, condition: &Expr, input: &Estimate, schema: &DFSchema) -> f64 {
        let equal = |value: &Expr| {
            let domain = input.domain(value, schema);
            if domain.bounds.is_some() && value.try_as_col().is_some() {
                1.0 / domain.distinct()
            } else {
                self.equal_share
            }
        };
        let (share, is_negated) = match condition {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Eq | Operator::NotEq), .. }) => {
                (equal(left), *op == Operator::NotEq)
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                (self.share(left, input, schema) + self.share(right, input, schema), false)
            }
            Expr::InList(list) => (equal(&list.expr) * list.list.len() as f64, list.negated),
            Expr::Like(like) => (PATTERN_SHARE, like.negated),
            Expr::IsNull(_) => (PATTERN_SHARE, false),
            Expr::IsNotNull(_) => (PATTERN_SHARE, true),
            _ => (OTHER_SHARE, false),
        };
        if is_negated { (1.0 - share).max(OTHER_SHARE) } else { share.min(1.0) }
    }
}

/// If a condition limits a column with known bounds, the part of the column's range that passes, on a scale from 0 to 1.
fn limit_of<'a>(condition: &'a Expr, input: &Estimate, schema: &DFSchema) -> Option<(&'a Column, (f64, f64))> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
    let (column, (least, greatest)) = (left.try_as_col()?, input.domain(left, schema).bounds?);
    let (limit, width) = (number(right.as_literal()?)? - least, greatest - least + 1.0);
    Some((
        column,
        match op {
            Operator::Gt => ((limit + 1.0) / width, 1.0),
            Operator::GtEq => (limit / width, 1.0),
            Operator::Lt => (0.0, limit / width),
            Operator::LtEq => (0.0, (limit + 1.0) / width),
            _ => return None,
        },
    ))
}

/// A value as a number, counted in the smallest unit of its type.
fn number(value: &ScalarValue) -> Option<f64> {
    match value {
        ScalarValue::Decimal128(unscaled, ..) => unscaled.map(|unscaled| unscaled as f64),
        _ if value.data_type().is_integer() || value.data_type().is_temporal() => {
            match value.cast_to(&DataType::Int64).ok()? {
                ScalarValue::Int64(whole) => whole.map(|whole| whole as f64),
                _ => None,
            }
        }
        _ => None,
    }
}
