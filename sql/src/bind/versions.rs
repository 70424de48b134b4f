//! `FOR SYSTEM_TIME ALL`, which is made from a table's changes.

use std::sync::Arc;

use arrow::array::{AsArray, ListArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimestampMicrosecondType};
use asofdb_catalog::definitions::merge_options::{KIND_COLUMN, VERSION_COLUMNS};
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Result, unless_stalled};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::Table;
use asofdb_catalog::scan::changes::ChangesScan;
use asofdb_catalog::state::history::changes::ROW_KEY_COLUMN;
use asofdb_catalog::store::Store;
use datafusion::common::{Column, ScalarValue, TableReference, UnnestOptions};
use datafusion::datasource::provider_as_source;
use datafusion::functions_window::expr_fn::lead;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ScalarUDF, Volatility, create_udf, lit,
};

/// The times from which and until which a table could not be read, in order.
type Failures = Arc<[[i64; 2]]>;

/// Each insert or update starts a version, which the key's next change ends.
pub(super) async fn all_versions(
    store: &Store,
    table: &Arc<Table>,
    written: TableReference,
    through: CommitId,
) -> Result<LogicalPlan> {
    let column = |name: &str| Expr::Column(Column::new_unqualified(name));
    let ([commit, _, time], [from, to]) = (SYSTEM_COLUMNS, VERSION_COLUMNS);
    let (mut source, mut key) = (store.tables().changes(table), table.key().iter().map(|name| column(name)).collect());
    if !store.tables().state_of(table).always_had_key_of(table) {
        (source, key) = (source.with_row_key(), vec![column(ROW_KEY_COLUMN)]);
    }
    // When the key changes, one commit removes a row and then inserts it.
    let order = vec![column(commit).sort(true, false), column(KIND_COLUMN).sort(false, false)];
    let end = lead(column(time), Some(1), None).partition_by(key).order_by(order).build()?;
    let scan = provider_as_source(Arc::new(ChangesScan { source, after: CommitId(0), through }));
    let own = table.columns.iter().map(|own| column(&own.name));
    let versions = LogicalPlanBuilder::scan(written.clone(), scan, None)?
        .filter(column(KIND_COLUMN).not_eq(lit(ScalarValue::new_utf8view("-U"))))?
        .window([end.alias(to)])?
        .filter(column(KIND_COLUMN).not_eq(lit(ScalarValue::new_utf8view("-D"))))?
        .project(own.clone().chain([column(time).alias(from), column(to)]))?;
    let failures = failures(store, table, through).await?;
    if failures.is_empty() {
        return Ok(versions.alias(written)?.build()?);
    }
    let kind = versions.schema().field_with_unqualified_name(to)?.data_type().clone();
    let ends = [(0, from), (1, to)].map(|(side, name)| {
        ends_of_parts(failures.clone(), side, kind.clone()).call(vec![column(from), column(to)]).alias(name)
    });
    Ok(versions
        .project(own.chain(ends))?
        .unnest_columns_with_options(
            [from, to].map(Column::new_unqualified).into(),
            UnnestOptions::new().with_preserve_nulls(false),
        )?
        .alias(written)?
        .build()?)
}

async fn failures(store: &Store, table: &Table, through: CommitId) -> Result<Failures> {
    let (state, head, mut times) = (store.tables().state_of(table), store.head(), Vec::new());
    let is_view = |id: &TableId| head.definitions.versions(*id).any(|(_, own)| own.materialized().is_some());
    if !head.definitions.ancestry(table, CommitId::LATEST).iter().any(is_view) {
        return Ok(times.into());
    }
    let through = through.min(head.commit);
    unless_stalled(state.reach(through).await)?;
    for commits in state.past_failures(through) {
        let time = async |commit: CommitId| store.commits().time_of(commit.max(CommitId::FIRST)).await;
        times.push([time(*commits.start()).await?.0, time(commits.end().next()).await?.0]);
    }
    Ok(times.into())
}

/// The parts of a version's time in which it could be read.
fn parts(failures: &[[i64; 2]], mut from: i64, to: Option<i64>) -> Vec<[Option<i64>; 2]> {
    let is_before_end = |time: i64| to.is_none_or(|to| time < to);
    let (later, mut parts) = (&failures[failures.partition_point(|[_, end]| *end <= from)..], Vec::new());
    for [start, end] in later.iter().take_while(|[start, _]| is_before_end(*start)) {
        parts.extend((from < *start).then_some([Some(from), Some(*start)]));
        from = *end;
    }
    parts.extend(is_before_end(from).then_some([Some(from), to]));
    parts
}

/// A function of a version's two times, which gives a list of one `side` of its parts.
fn ends_of_parts(failures: Failures, side: usize, time: DataType) -> ScalarUDF {
    let list = DataType::new_list(time.clone(), true);
    let kind = list.clone();
    let run = move |arguments: &[ColumnarValue]| {
        let times = ColumnarValue::values_to_arrays(arguments)?;
        let [from, to] = [0, 1].map(|place| times[place].as_primitive::<TimestampMicrosecondType>());
        let each = from.values().iter().zip(to).map(|(from, to)| parts(&failures, *from, to));
        let ends = each.map(|parts| Some(parts.into_iter().map(|part| part[side])));
        Ok(ColumnarValue::Array(cast(&ListArray::from_iter_primitive::<Int64Type, _, _>(ends), &kind)?))
    };
    create_udf(["part_starts", "part_ends"][side], vec![time; 2], list, Volatility::Immutable, Arc::new(run))
}
