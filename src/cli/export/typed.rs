//! Parquet and Avro, which get the types that a register would have.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow_avro::compression::CompressionCodec;
use arrow_avro::writer::format::AvroOcfFormat;
use arrow_avro::writer::{AvroWriter, WriterBuilder};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::{Column, ColumnType, UTC};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::text_types::{for_client, from_client};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::Writer;
use crate::cli::Result;
use crate::load::leaves::change_types;

const ROW_GROUP_BYTES_MAX: usize = 64 << 20;

struct Columns {
    columns: Vec<Column>,
    schema: SchemaRef,
}

impl Columns {
    /// `field` says how the file describes a column.
    fn new(result: &Schema, field: fn(&Column) -> Field) -> Result<Self> {
        let mut or_text = |kind: &DataType| if kind.is_null() { DataType::Utf8 } else { kind.clone() };
        let fields = result
            .fields()
            .iter()
            .map(|own| Field::new(own.name(), change_types(from_client(own).data_type(), &mut or_text), true));
        let columns = Column::from_fields(&fields.collect())?;
        Ok(Self { schema: Arc::new(Schema::new(columns.iter().map(field).collect::<Fields>())), columns })
    }

    fn convert(&self, batch: &RecordBatch, before: usize) -> Result<RecordBatch> {
        let each = self.columns.iter().zip(batch.columns()).map(|(column, values)| {
            conform(values, column, UTC).map_err(|bad| match bad.row {
                Some(row) => format!("In row {}, {bad}.", before + row + 1),
                None => format!("The {bad}."),
            })
        });
        Ok(relabel(&each.collect::<Result<Vec<_>, _>>()?, &self.schema, batch.num_rows())?)
    }
}

pub(super) struct Parquet(Columns, ArrowWriter<BufWriter<File>>);

impl Parquet {
    pub(super) fn new(output: BufWriter<File>, result: &Schema) -> Result<Self> {
        let columns = Columns::new(result, |column| for_client(&column.declared_field()))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer = ArrowWriter::try_new(output, columns.schema.clone(), Some(properties))?;
        Ok(Self(columns, writer))
    }
}

impl Writer for Parquet {
    fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<()> {
        let Self(columns, writer) = self;
        writer.write(&columns.convert(batch, before)?)?;
        if writer.memory_size() > ROW_GROUP_BYTES_MAX {
            writer.flush()?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.1.into_inner()?.flush()?)
    }
}

pub(super) struct Avro(Columns, AvroWriter<BufWriter<File>>);

/// The writer would change a name that Avro does not allow, without a word.
fn check_for_avro(column: &Column) -> Result<()> {
    let name = &column.name;
    if name.starts_with(|first: char| first.is_ascii_digit())
        || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Err(format!(
            "Avro cannot have the name {name}. Rename it with AS, to ASCII letters, digits and _, with no digit first."
        )
        .into());
    }
    match &column.kind {
        ColumnType::Struct(fields) => fields.iter().try_for_each(check_for_avro),
        ColumnType::List(element) => check_for_avro(element),
        ColumnType::Map { key, value } if key.kind.is_stored_as_text() => check_for_avro(value),
        ColumnType::Map { .. } => Err(format!(
            "{name} is {}, and the keys of Avro's maps are text. Cast them, or write another format.",
            column.kind
        )
        .into()),
        _ => Ok(()),
    }
}

impl Avro {
    pub(super) fn new(output: BufWriter<File>, result: &Schema) -> Result<Self> {
        let columns = Columns::new(result, Column::field)?;
        columns.columns.iter().try_for_each(check_for_avro)?;
        let builder =
            WriterBuilder::new(Schema::clone(&columns.schema)).with_compression(Some(CompressionCodec::Snappy));
        Ok(Self(columns, builder.build::<_, AvroOcfFormat>(output)?))
    }
}

impl Writer for Avro {
    fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<()> {
        let Self(columns, writer) = self;
        if batch.num_rows() > 0 {
            writer.write(&columns.convert(batch, before)?)?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.1.finish()?)
    }
}
