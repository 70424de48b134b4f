//! A state table by business time. Nothing is stored for it: its registers are scanned, and their events merged again.
//!
//! The time and any named keys go down to those scans, where they prune files. Each core merges a share of the keys.

mod exec;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Column as Named, HashSet, ScalarValue, Statistics};
use datafusion::datasource::TableType;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, lit};
use datafusion::physical_plan::union::UnionExec;

use self::exec::{FeedExec, ValidMergeExec};
use super::named_keys::{key_pushdown, named_keys};
use super::state::nodes::Plan;
use crate::definitions::Definitions;
use crate::model::column::{COMMIT, Column, ColumnType, SEQ, query_schema};
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::model::valid_time::{VALID_COLUMNS, ValidTime};
use crate::state::history::History;
use crate::state::history::feed::Feed;

/// A state table at one commit, and at one business time or all, for DataFusion.
#[derive(Clone, Debug)]
pub struct ValidScan {
    history: Arc<History>,
    at: CommitId,
    /// Later events are left out.
    time: Option<ValidTime>,
    /// Otherwise it gives only the last row of each key.
    gives_versions: bool,
    /// For each feed.
    sources: Vec<Source>,
    /// A column of the type that holds the times of all the feeds.
    axis: Column,
    /// Of the times that have none, where others do.
    zone: String,
    schema: SchemaRef,
}

#[derive(Clone, Debug)]
struct Source {
    table: Arc<Table>,
    time: Option<Column>,
    rows: Arc<dyn TableProvider>,
}

impl ValidScan {
    /// The history must have a business time. `scan` gives a register's rows.
    pub(crate) fn new(
        history: Arc<History>,
        (definitions, at): (&Definitions, CommitId),
        (time, gives_versions): (Option<ValidTime>, bool),
        zone: &str,
        scan: impl Fn(&Arc<Table>) -> Arc<dyn TableProvider>,
    ) -> Result<Self> {
        let refuse =
            |why: &str| Error::invalid(format!("{} cannot be read by business time, as {why}.", history.table().name));
        history.stall().cloned().map_or(Ok(()), Err)?;
        if history.feeds().iter().any(|feed| feed.source.is_changes()) {
            return Err(refuse(
                "it is fed by changes, which have only the time of their commits. A materialized view can",
            ));
        } else if definitions.has_base(history.table()) {
            return Err(refuse("some of its events are retired"));
        }
        let source = |feed: &Feed| {
            let planned = &feed.source.table;
            let then = definitions.version(planned.id, at).map_or(planned, |(_, then)| then);
            let table = planned.widened_like(then);
            let (table, time) =
                table.with_valid_time_of(then).map_or((table, None), |(table, time)| (table, Some(time)));
            let table = Arc::new(table);
            Source { rows: scan(&table), table, time }
        };
        let sources: Vec<Source> = history.feeds().iter().map(source).collect();
        let fineness = |time: &&Column| {
            [ColumnType::Date, ColumnType::Timestamp, ColumnType::TimestampTz]
                .iter()
                .position(|kind| *kind == time.kind)
        };
        let axis = sources.iter().flat_map(|source| &source.time).max_by_key(fineness).cloned();
        let axis = axis.ok_or_else(|| refuse("none of its registers has a 'valid-time'"))?;
        let own = query_schema(&history.table().columns);
        let span = VALID_COLUMNS.map(|name| Arc::new(Field::new(name, axis.kind.arrow(), true)));
        let fields = own.fields().iter().cloned().chain(span.into_iter().filter(|_| gives_versions));
        let (schema, zone) = (Arc::new(Schema::new(fields.collect::<Fields>())), zone.to_owned());
        Ok(Self { history, at, time, gives_versions, sources, axis, zone, schema })
    }

    pub fn table(&self) -> &Arc<Table> {
        self.history.table()
    }

    /// The conditions that a feed's events must meet.
    fn conditions(&self, feed: &Feed, source: &Source, keys: Option<&[ArrayRef]>) -> Result<Vec<Expr>> {
        let mut conditions = Vec::new();
        for (place, values) in self.history.shape.options.key.iter().zip(keys.unwrap_or_default()) {
            let id = feed.source_column_of(*place).map(|place| feed.source.table.columns[place].id);
            let column = id.and_then(|id| source.table.column_by_id(id));
            let Some(column) = column.filter(|own| own.kind == self.table().columns[*place].kind) else { continue };
            let values = cast(values, column.query_field().data_type())?;
            let values = (0..values.len()).map(|row| ScalarValue::try_from_array(&values, row));
            let mut values: Vec<Expr> = values.collect::<Result<HashSet<_>, _>>()?.into_iter().map(lit).collect();
            let own = Expr::Column(Named::new_unqualified(&column.name));
            conditions.push(if values.len() == 1 { own.eq(values.remove(0)) } else { own.in_list(values, false) });
        }
        let time = self.time.as_ref().zip(source.time.as_ref());
        conditions.extend(time.map(|(time, column)| time.admits(column)).transpose()?);
        Ok(conditions)
    }
}

#[async_trait]
impl TableProvider for ValidScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(Statistics::new_unknown(&self.schema).with_num_rows(Precision::Inexact(self.history.row_count())))
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(key_pushdown(self.table(), filters))
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> datafusion::error::Result<Plan> {
        self.history.check_kept(self.at)?;
        self.history.reach(self.at).await?;
        let (keys, mut inputs) = (named_keys(self.table(), session, filters)?, Vec::<Plan>::new());
        self.history.check_complete(self.at, keys.as_deref())?;
        for (number, (feed, source)) in self.history.feeds().iter().zip(&self.sources).enumerate() {
            feed.reach(self.at).await?;
            let names = feed.columns.iter().map(|place| feed.source.table.columns[*place].name.as_str());
            let names = names.chain(source.time.iter().map(|time| time.name.as_str())).chain([COMMIT, SEQ]);
            let places: Vec<usize> = names.filter_map(|name| source.table.column_index(name)).collect();
            let mut read = places.clone();
            read.sort_unstable();
            read.dedup();
            let conditions = self.conditions(feed, source, keys.as_deref())?;
            let events = source.rows.scan(session, Some(&read), &conditions, None).await?;
            let places = places.iter().map(|place| read.partition_point(|other| other < place)).collect();
            inputs.push(Arc::new(FeedExec::new(Arc::new(self.clone()), number, places, events)));
        }
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        Ok(Arc::new(ValidMergeExec::new(Arc::new(self.clone()), wanted, UnionExec::try_new(inputs)?)?))
    }
}
