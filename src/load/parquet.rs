//! Parquet files, with what the `parquet` crate misreads put right: counts of rows, INT96 times and UUIDs.
//!
//! INT96 is read as plain bytes. The `parquet` crate's nanoseconds wrap outside 1678 to 2262, and its microseconds drop
//! digits.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray, TimestampMicrosecondArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::micros;
use asofdb_catalog::model::text_types::{JSON, UUID, from_client, with_plain_bytes};
use chrono::{DateTime, TimeDelta};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{LogicalType, Type as Physical};
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use uuid::Uuid;

use super::input::Input;
use super::leaves::{Changed, change_types, change_values, element, unreadable};
use super::microseconds::{self, DAY_MICROS};
use super::source::{Places, Rows};
use super::{BATCH_BYTES, BATCH_ROWS_MAX, Reading, Result, carefully};
use crate::process::Failure;

const INT96_BYTES: i32 = 12;
const UUID_BYTES: i32 = 16;
const JULIAN_DAY_OF_1970: i64 = 2_440_588;

/// How the values of one of the file's plain columns are stored.
#[derive(Clone)]
enum Leaf {
    Ordinary,
    /// With its time zone.
    Int96(Option<Arc<str>>),
    Uuid,
    Json,
}

#[derive(Clone)]
pub(super) struct ParquetFile {
    file: Arc<File>,
    bytes: u64,
    metadata: ArrowReaderMetadata,
    leaves: Vec<Leaf>,
    /// As the row groups count them.
    row_count: i64,
    pub fields: Fields,
}

fn miscounted(what: String) -> Failure {
    format!("it is damaged: {what}. Write it again from its source.").into()
}

/// The crate turns INT96 into nanoseconds, which wrap outside 1678 to 2262, or into microseconds, which drop digits.
/// Twelve plain bytes are stored in the same way, so it is asked for those.
fn with_bytes_for_int96(kind: &TypePtr) -> TypePtr {
    match kind.as_ref() {
        Type::GroupType { basic_info, fields } => Arc::new(Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields.iter().map(with_bytes_for_int96).collect(),
        }),
        Type::PrimitiveType { basic_info, physical_type: Physical::INT96, scale, precision, .. } => {
            Arc::new(Type::PrimitiveType {
                basic_info: basic_info.clone(),
                physical_type: Physical::FIXED_LEN_BYTE_ARRAY,
                type_length: INT96_BYTES,
                scale: *scale,
                precision: *precision,
            })
        }
        Type::PrimitiveType { .. } => kind.clone(),
    }
}

/// The footer that the crate is given. It reads no rows where it is told of none, so it is told of the most that can be.
fn footer_to_read(stated: &ParquetMetaData) -> ParquetMetaData {
    let file = stated.file_metadata();
    let schema = SchemaDescriptor::new(with_bytes_for_int96(&file.schema_descr().root_schema_ptr()));
    let (writer, properties) = (file.created_by().map(str::to_owned), file.key_value_metadata().cloned());
    let file = FileMetaData::new(file.version(), i64::MAX, writer, properties, Arc::new(schema), None);
    ParquetMetaData::new(file, stated.row_groups().to_vec())
}

/// The plain fields within `field`, in the order of the file's columns.
fn plain_fields(field: &Field) -> Vec<&Field> {
    match (field.data_type(), element(field.data_type())) {
        (DataType::Struct(fields), _) => fields.iter().flat_map(|field| plain_fields(field)).collect(),
        (DataType::Map(inner, _), _) | (_, Some(inner)) => plain_fields(inner),
        _ => vec![field],
    }
}

fn leaves_of(stated: &ArrowReaderMetadata) -> Vec<Leaf> {
    let fields = stated.schema().fields().iter().flat_map(|field| plain_fields(field));
    let each = fields.zip(stated.parquet_schema().columns()).map(|(field, column)| {
        let kind = if let DataType::Dictionary(_, plain) = field.data_type() { &**plain } else { field.data_type() };
        // Arrow's own writers may say so only in the schema that they embed.
        let is_uuid =
            column.logical_type_ref() == Some(&LogicalType::Uuid) || field.extension_type_name() == Some("arrow.uuid");
        match kind {
            DataType::Timestamp(_, zone) if column.physical_type() == Physical::INT96 => Leaf::Int96(zone.clone()),
            DataType::FixedSizeBinary(UUID_BYTES) if is_uuid => Leaf::Uuid,
            _ if column.logical_type_ref() == Some(&LogicalType::Json) || *from_client(field).data_type() == JSON => {
                Leaf::Json
            }
            _ => Leaf::Ordinary,
        }
    });
    each.collect()
}

/// The bytes are the nanoseconds into the day, and then the Julian day.
fn int96_micros(bytes: &[u8], reading: &Reading) -> Result<i64, String> {
    let read = || {
        let nanos = i64::from_le_bytes(*bytes.first_chunk()?);
        let day = (i64::from(i32::from_le_bytes(*bytes.last_chunk()?)) - JULIAN_DAY_OF_1970).checked_mul(DAY_MICROS)?;
        let exact = DateTime::from_timestamp_micros(day)?.checked_add_signed(TimeDelta::nanoseconds(nanos))?;
        Some((exact.naive_utc(), day + microseconds::nearest(nanos), nanos % 1000 == 0))
    };
    let (exact, micros, is_whole) = read().ok_or("has an INT96 time that is outside any calendar")?;
    if is_whole || reading.round_times {
        Ok(microseconds::within_9999(micros))
    } else {
        Err(microseconds::too_fine(&exact.to_string()))
    }
}

impl Leaf {
    fn kind(&self, stated: &DataType) -> DataType {
        match self {
            Self::Ordinary => with_plain_bytes(stated),
            Self::Int96(zone) => micros(zone.as_deref()),
            Self::Uuid => UUID,
            Self::Json => JSON,
        }
    }

    fn read(&self, values: &ArrayRef, wanted: Option<&ColumnType>, reading: &Reading) -> Changed {
        let as_bytes = |length| cast(values, &DataType::FixedSizeBinary(length)).map_err(unreadable);
        match (self, wanted) {
            (_, None) | (Self::Uuid, Some(ColumnType::Binary)) => Ok(values.clone()),
            (Self::Ordinary, _) => cast(values, &with_plain_bytes(values.data_type())).map_err(unreadable),
            (Self::Json, _) => cast(values, &DataType::Utf8).map_err(unreadable),
            (Self::Uuid, _) => {
                let ids = as_bytes(UUID_BYTES)?;
                let texts = ids.as_fixed_size_binary().iter().map(|id| Some(Uuid::from_slice(id?).ok()?.to_string()));
                Ok(Arc::new(texts.collect::<StringArray>()))
            }
            (Self::Int96(zone), _) => {
                let times = as_bytes(INT96_BYTES)?;
                let each = times.as_fixed_size_binary().iter().enumerate().map(|(row, time)| {
                    time.map(|time| int96_micros(time, reading)).transpose().map_err(|problem| (row, problem))
                });
                Ok(Arc::new(each.collect::<Result<TimestampMicrosecondArray, _>>()?.with_timezone_opt(zone.clone())))
            }
        }
    }
}

impl ParquetFile {
    pub(super) fn open(input: &Input) -> Result<Self> {
        let file = input.unpacked()?;
        let stated = carefully(|| ArrowReaderMetadata::load(&file, ArrowReaderOptions::new()))?;
        let (footer, leaves) = (stated.metadata(), leaves_of(&stated));
        let row_count = footer.row_groups().iter().map(|group| group.num_rows()).fold(0, i64::saturating_add);
        // Some writers leave the footer's count at 0.
        let in_footer = footer.file_metadata().num_rows();
        if in_footer != 0 && in_footer != row_count {
            return Err(miscounted(format!("its footer counts {in_footer} rows, and its row groups {row_count}")));
        }
        let mut each = leaves.iter();
        let fields = stated.schema().fields().iter().map(|field| {
            let mut change = |kind: &DataType| each.next().unwrap_or(&Leaf::Ordinary).kind(kind);
            Field::new(field.name(), change_types(field.data_type(), &mut change), true)
        });
        let fields = fields.collect();
        let metadata =
            carefully(|| ArrowReaderMetadata::try_new(Arc::new(footer_to_read(footer)), ArrowReaderOptions::new()))?;
        Ok(Self { file: Arc::new(file), bytes: input.bytes, metadata, leaves, row_count, fields })
    }

    /// `targets` has the register's column for each of `fields`, unless it is dropped.
    pub(super) fn rows(
        &self,
        targets: Vec<Option<Column>>,
        reading: &Reading,
    ) -> Result<impl FnMut() -> Result<Option<Rows>> + Send + use<>> {
        let groups = self.metadata.metadata().row_groups().iter();
        let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(1);
        let mut reader = carefully(|| {
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.try_clone()?, self.metadata.clone())
                .with_batch_size((BATCH_BYTES / row_bytes.max(1) as usize).clamp(1, BATCH_ROWS_MAX))
                .build()
        })?;
        let (Self { leaves, row_count, bytes, .. }, reading, mut read) = (self.clone(), reading.clone(), 0);
        Ok(move || {
            let Some(batch) = carefully(|| reader.next().transpose())? else {
                let disagreement = || miscounted(format!("it has {read} rows, and its row groups count {row_count}"));
                return if read as i64 == row_count { Ok(None) } else { Err(disagreement()) };
            };
            let (places, mut leaves) = (Places::RowsAfter(read), leaves.iter());
            read += batch.num_rows();
            let columns = batch.columns().iter().zip(&targets).map(|(values, target)| {
                let values =
                    change_values(values, target.as_ref().map(|column| &column.kind), &mut |values, wanted| {
                        leaves.next().unwrap_or(&Leaf::Ordinary).read(values, wanted, &reading)
                    });
                target.as_ref().map(|column| values.map_err(|bad| places.refusal(column, bad))).transpose()
            });
            let columns = columns.collect::<Result<_, _>>()?;
            let bytes_read = ((read as f64 / row_count as f64).clamp(0.0, 1.0) * bytes as f64) as u64;
            Ok(Some(Rows { columns, count: batch.num_rows(), places, spelled: Vec::new(), bytes_read }))
        })
    }
}
