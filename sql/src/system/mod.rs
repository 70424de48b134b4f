//! The tables of `system` and `information_schema`. Each is read at a commit, and shows only what its reader may see.

mod access;
pub(crate) mod catalog;
mod contracts;
pub(crate) mod evidence;
pub mod listing;
mod log;
mod ontology;
pub(crate) mod postgres;
mod proposal_kinds;
pub mod sources;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::{ColumnType, UTC};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::{INFORMATION_SCHEMA, SYSTEM_SCHEMA, TableName};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision::Exact;
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::context::Context;
use crate::session::point::Point;
use crate::translate::scope::Scope;

type Columns = Vec<ArrayRef>;
type Pages = BoxStream<'static, Result<Columns>>;

/// The type of a column of a system table, or of a procedure's parameter.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Text,
    Texts,
    Number,
    Numbers,
    Fraction,
    Flag,
    Time,
    Bytes,
}

struct Spec {
    name: &'static str,
    columns: &'static [(&'static str, Kind)],
    pages: fn(Reading) -> Pages,
}

fn specs() -> impl Iterator<Item = (TableName, &'static Spec)> {
    let system = log::TABLES
        .iter()
        .chain(&access::TABLES)
        .chain(&sources::TABLES)
        .chain([&contracts::TABLE, &evidence::TABLE, &ontology::TABLE, &proposal_kinds::TABLE])
        .map(|spec| (SYSTEM_SCHEMA, spec));
    let all = system.chain(catalog::TABLES.iter().map(|spec| (INFORMATION_SCHEMA, spec)));
    all.map(|(schema, spec)| (TableName { schema: schema.to_owned(), table: spec.name.to_owned() }, spec))
}

pub(crate) fn names() -> impl Iterator<Item = TableName> {
    specs().map(|(name, _)| name)
}

fn spec(name: &TableName) -> Result<&'static Spec> {
    specs().find(|(known, _)| known == name).map(|(_, spec)| spec).ok_or_else(|| {
        let others: Vec<String> =
            names().filter(|other| other.schema == name.schema).map(|other| other.table).collect();
        let trail =
            if name.schema == SYSTEM_SCHEMA { ", reads, proposals, decisions, inbox and decision_log" } else { "" };
        Error::not_found(format!("There is no table {name}. That schema has {}{trail}.", others.join(", ")))
    })
}

impl Kind {
    pub(crate) fn arrow(self) -> DataType {
        match self {
            Self::Text => DataType::Utf8,
            Self::Texts => DataType::new_list(DataType::Utf8, true),
            Self::Number => DataType::Int64,
            Self::Numbers => DataType::new_list(DataType::Int64, true),
            Self::Fraction => DataType::Float64,
            Self::Bytes => DataType::Binary,
            Self::Flag => DataType::Boolean,
            Self::Time => ColumnType::TimestampTz.arrow(),
        }
    }
}

pub(crate) fn schema_of(columns: &[(&str, Kind)]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|(name, kind)| Field::new(*name, kind.arrow(), true)).collect::<Fields>()))
}

pub(crate) fn schema(name: &TableName) -> Result<SchemaRef> {
    Ok(schema_of(spec(name)?.columns))
}

pub(crate) fn table(
    context: &Arc<Context>,
    name: &TableName,
    scope: &Scope,
    point: Point,
) -> Result<Arc<dyn TableProvider>> {
    let reading = Reading {
        context: context.clone(),
        reader: scope.reader.clone(),
        point,
        wanted: 1..=i64::MAX,
        skips_checks: false,
    };
    if let Some(table) = postgres::table(name, scope.postgres.is_some())? {
        let scope = Scope { point, ..scope.clone() };
        let pages = move |reading: Reading| one_page(postgres::columns(table, reading.listing(), scope.clone()));
        return Ok(Arc::new(SystemTable {
            name: table.name,
            pages: Arc::new(pages),
            schema: table.schema.clone(),
            reading,
        }));
    }
    let spec = spec(name)?;
    Ok(Arc::new(SystemTable { name: spec.name, pages: Arc::new(spec.pages), schema: schema(name)?, reading }))
}

#[derive(Clone)]
struct Reading {
    context: Arc<Context>,
    reader: Arc<Principal>,
    point: Point,
    /// The values of the first column that the query can want, if that is a commit or a proposal.
    wanted: RangeInclusive<i64>,
    /// The query takes no column of `system.evidence` for which a read is run again.
    skips_checks: bool,
}

/// Narrows a range by a filter such as `commit > 100`.
fn narrow(range: &mut RangeInclusive<i64>, name: &str, filter: &Expr) {
    if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter
        && left.try_as_col().is_some_and(|column| column.name == name)
        && let Some(ScalarValue::Int64(Some(bound))) = right.as_literal()
    {
        if matches!(op, Operator::Eq | Operator::Gt | Operator::GtEq) {
            *range = *range.start().max(bound)..=*range.end();
        }
        if matches!(op, Operator::Eq | Operator::Lt | Operator::LtEq) {
            *range = *range.start()..=*range.end().min(bound);
        }
    }
}

fn one_page(page: impl Future<Output = Result<Columns>> + Send + 'static) -> Pages {
    stream::once(page).boxed()
}

pub(crate) fn texts<'a, T, S: AsRef<str>>(rows: &'a [T], text: impl Fn(&'a T) -> Option<S>) -> ArrayRef {
    Arc::new(rows.iter().map(text).collect::<StringArray>())
}

fn flags<T>(rows: &[T], flag: impl Fn(&T) -> bool) -> ArrayRef {
    Arc::new(rows.iter().map(|row| Some(flag(row))).collect::<BooleanArray>())
}

fn numbers<T>(rows: &[T], number: impl Fn(&T) -> Option<i64>) -> ArrayRef {
    Arc::new(rows.iter().map(number).collect::<Int64Array>())
}

fn fractions<T>(rows: &[T], number: impl Fn(&T) -> Option<f64>) -> ArrayRef {
    Arc::new(rows.iter().map(number).collect::<Float64Array>())
}

fn times<T>(rows: &[T], time: impl Fn(&T) -> Option<Timestamp>) -> ArrayRef {
    Arc::new(rows.iter().map(|row| Some(time(row)?.0)).collect::<TimestampMicrosecondArray>().with_timezone(UTC))
}

#[derive(Clone)]
struct SystemTable {
    name: &'static str,
    pages: Arc<dyn Fn(Reading) -> Pages + Send + Sync>,
    schema: SchemaRef,
    reading: Reading,
}

impl fmt::Debug for SystemTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartitionStream for SystemTable {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, pages) = (self.schema.clone(), (self.pages)(self.reading.clone()));
        let batches =
            pages.err_into().and_then(move |columns| std::future::ready(relabel(&columns, &schema, columns[0].len())));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

#[async_trait]
impl TableProvider for SystemTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    /// Every commit has its row in `system.commits`.
    fn statistics(&self) -> Option<Statistics> {
        let last = Some(self.reading.point.commit.0).filter(|last| *last > 0 && self.name == log::COMMITS)?;
        let mut statistics = Statistics::new_unknown(&self.schema).with_num_rows(Exact(last as usize));
        let column = &mut statistics.column_statistics[0];
        (column.min_value, column.max_value) = (Exact(1_i64.into()), Exact(last.into()));
        column.distinct_count = statistics.num_rows;
        Some(statistics)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let mut table = self.clone();
        filters.iter().for_each(|filter| narrow(&mut table.reading.wanted, self.schema.field(0).name(), filter));
        let is_check = |place: &usize| evidence::CHECKS.contains(&self.schema.field(*place).name().as_str());
        table.reading.skips_checks = projection.is_some_and(|places| !places.iter().any(is_check));
        Ok(Arc::new(StreamingTableExec::try_new(
            self.schema.clone(),
            vec![Arc::new(table)],
            projection,
            [],
            false,
            limit,
        )?))
    }
}
