//! Where the rows of one followed table go, and what has been stored of them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int8Array, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::compute::filter_record_batch;
use arrow::compute::kernels::cmp::eq;
use arrow::datatypes::{DataType, Field, Fields, Int8Type, Schema, SchemaRef};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::source::{Followed, OPERATION_COLUMN, SOURCE_TIME_COLUMN};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::{ColumnType, UTC};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{Table, TableName};
use asofdb_catalog::state::history::History;
use asofdb_catalog::state::runs::difference::{ADDED, GONE, values_to_record};
use asofdb_catalog::state::runs::sorted::Batches;
use asofdb_catalog::store::Store;
use tokio::task::block_in_place;

use super::connection::garbled;
use super::shape::Shape;
use crate::sources::target::Events;

pub(super) const COPY: &str = "copy";

pub(super) struct Route {
    /// At the source.
    pub name: TableName,
    pub followed: Arc<Followed>,
    pub shape: Shape,
    pub register: Arc<Table>,
    /// Our types for the source's columns, and those columns as they are stored.
    kinds: Vec<DataType>,
    pub schema: SchemaRef,
}

impl Route {
    pub(super) fn new(definitions: &Definitions, name: &TableName, followed: &Arc<Followed>) -> Result<Self> {
        let (shape, register) = (Shape::of(followed)?, definitions.live(followed.register)?.clone());
        let kinds: Vec<DataType> = (0..shape.columns.len()).map(|place| shape.kind(place)).collect();
        let stored = |kind: &DataType| ColumnType::nearest(kind).map_or(DataType::Utf8, |kind| kind.arrow());
        let fields =
            shape.columns.iter().zip(&kinds).map(|(column, kind)| Field::new(&column.name, stored(kind), true));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        Ok(Self { name: name.clone(), followed: followed.clone(), shape, register, kinds, schema })
    }

    pub(super) fn kind(&self, place: usize) -> &DataType {
        self.schema.field(place).data_type()
    }

    /// An array for each column. If values do not fit, it gives the shape that would take them.
    pub(super) fn parse<'a, Texts: Iterator<Item = Option<&'a [u8]>>>(
        &self,
        places: impl IntoIterator<Item = usize>,
        column: impl Fn(usize) -> Texts,
    ) -> Result<Result<Vec<ArrayRef>, Shape>> {
        let (mut columns, mut wider) = (Vec::new(), None);
        for place in places {
            let texts = column(place).map(|text| text.map(str::from_utf8).transpose());
            match self.shape.values(
                place,
                &self.kinds[place],
                &texts.collect::<Result<Vec<_>, _>>().map_err(|_| garbled())?,
            ) {
                Ok(values) => columns.push(values),
                Err(rung) => wider.get_or_insert_with(|| self.shape.clone()).columns[place].rung = rung,
            }
        }
        Ok(wider.map_or(Ok(columns), Err))
    }

    /// The register's own columns, of the source's.
    pub(super) fn stored(
        &self,
        columns: &[ArrayRef],
        operations: StringArray,
        times: TimestampMicrosecondArray,
    ) -> Vec<ArrayRef> {
        let (operations, fields): (ArrayRef, _) = (Arc::new(operations), &self.followed.fields);
        let own =
            self.register.user_columns().iter().map(|column| match fields.iter().position(|id| *id == column.id) {
                Some(place) => columns[place].clone(),
                None if column.name == OPERATION_COLUMN => operations.clone(),
                None if column.name == SOURCE_TIME_COLUMN => Arc::new(times.clone().with_timezone(UTC)),
                None => new_null_array(&column.kind.arrow(), operations.len()),
            });
        own.collect()
    }

    pub(super) async fn push(
        &self,
        (store, events): (&Store, &mut Events),
        columns: &[ArrayRef],
        operations: StringArray,
        time: Timestamp,
    ) -> Result<()> {
        let times = TimestampMicrosecondArray::from_value(time.0, operations.len());
        events.push(store, &self.register, self.stored(columns, operations, times)).await
    }

    /// Records a difference, and gives its number of rows. `removal` is the operation for a row that is gone. A register alone only gains rows.
    pub(super) async fn push_difference(
        &self,
        (store, events): (&Store, &mut Events),
        mut difference: Batches,
        (removal, time): (&str, Timestamp),
    ) -> Result<usize> {
        let mut row_count = 0;
        while let Some(mut batch) = block_in_place(|| difference.next()).transpose()? {
            let is = |batch: &RecordBatch, kind: i8| {
                eq(batch.column(batch.num_columns() - 1).as_primitive::<Int8Type>(), &Int8Array::new_scalar(kind))
            };
            if self.followed.is_register_only {
                batch = filter_record_batch(&batch, &is(&batch, ADDED)?)?;
            }
            let is_gone = is(&batch, GONE)?;
            let operations = is_gone.values().iter().map(|is_gone| if is_gone { removal } else { COPY });
            let columns = values_to_record(&batch, &self.shape.key)?;
            self.push((store, events), &columns, StringArray::from_iter_values(operations), time).await?;
            row_count += batch.num_rows();
        }
        Ok(row_count)
    }

    /// The history of the state table's present definition.
    pub(super) fn history(&self, store: &Store) -> Result<Arc<History>> {
        let last =
            self.followed.state.map(|id| store.tables().histories(id)).transpose()?.and_then(|mut all| all.pop());
        last.ok_or_else(|| Error::internal(format!("{} has no state table.", self.register.name)))
    }
}
