//! Arrow data as it crosses the wire, in the types and sizes that every client can take.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use arrow::ipc::writer::{CompressionContext, DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use arrow_flight::decode::{DecodedPayload, FlightDataDecoder};
use arrow_flight::error::FlightError;
use arrow_flight::{FlightData, IpcMessage, SchemaAsIpc};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::text_types::{for_client, from_client};
use asofdb_sql::engine::results::Part;
use asofdb_sql::semantics::types::type_name;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use serde::{Deserialize, Serialize};
use tonic::Streaming;

/// gRPC clients refuse more than 4 MiB by default.
const MESSAGE_BYTES_MAX: usize = (4 << 20) - (16 << 10);

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The `app_metadata` of each message of a subscription or of an agent's read, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub through_commit: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_id: Option<i64>,
}

/// The JDBC driver fails on, or misreads, each type that this replaces.
fn client_type(kind: &DataType) -> DataType {
    let child = |field: &FieldRef| Arc::new(plain_field(field));
    match kind {
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::Dictionary(_, values) => client_type(values),
        DataType::RunEndEncoded(_, values) => client_type(values.data_type()),
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 | DataType::UInt64 => DataType::Int64,
        DataType::Float16 => DataType::Float32,
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
            DataType::Decimal128(*precision, *scale)
        }
        DataType::Timestamp(_, zone) => {
            let named = |zone: &Arc<str>| if zone.starts_with(['+', '-']) { UTC.into() } else { zone.clone() };
            DataType::Timestamp(TimeUnit::Microsecond, zone.as_ref().map(named))
        }
        DataType::List(item) | DataType::LargeList(item) | DataType::ListView(item) | DataType::LargeListView(item) => {
            DataType::List(child(item))
        }
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(child(item), *size),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
        DataType::Map(entries, sorted) => DataType::Map(child(entries), *sorted),
        other => other.clone(),
    }
}

/// Its only metadata tells `JSON` and `UUID` from text.
fn plain_field(field: &Field) -> Field {
    for_client(&Field::new(field.name(), client_type(field.data_type()), field.is_nullable()))
}

/// A column with the metadata that JDBC shows. In a result it would take a comment for the column's label.
pub(super) fn client_field(field: &Field, comment: Option<&str>) -> Field {
    let (kind, plain) = (client_type(field.data_type()), plain_field(field));
    let mut metadata = plain.metadata().clone();
    let mut set = |key: &str, value: String| metadata.insert(format!("ARROW:FLIGHT:SQL:{key}"), value);
    let name = match &kind {
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            set("PRECISION", precision.to_string());
            set("SCALE", scale.to_string());
            "DECIMAL".to_owned()
        }
        _ => type_name(from_client(&plain).data_type()),
    };
    set("TYPE_NAME", name);
    if let Some(comment) = comment {
        set("REMARKS", comment.to_owned());
    }
    plain.with_metadata(metadata)
}

/// Every column is nullable, since what is announced must hold whichever plan is chosen later.
pub(super) fn result_schema(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(
        schema.fields().iter().map(|field| client_field(field, None).with_nullable(true)).collect::<Fields>(),
    ))
}

/// JDBC writes milliseconds whatever unit is declared. Finer values that others send are kept.
pub(super) fn parameter_schema(schema: &Schema) -> Schema {
    let fields = schema.fields().iter().map(|field| {
        let kind = match plain_field(field).data_type().clone() {
            DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone),
            DataType::Time64(_) => DataType::Time32(TimeUnit::Millisecond),
            other => other,
        };
        Field::new(field.name(), kind, true).with_metadata(field.metadata().clone())
    });
    Schema::new(fields.collect::<Fields>())
}

pub(super) fn schema_bytes(schema: &Schema) -> Result<Bytes> {
    Ok(IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))?.0)
}

/// The schema, then each batch in its types.
pub(super) fn encode(
    schema: SchemaRef,
    parts: BoxStream<'static, Result<Part>>,
) -> BoxStream<'static, Result<FlightData>> {
    let header = FlightData::from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()));
    let mut announced = None;
    let messages = parts.map(move |part| {
        let (Part { rows, through_commit, read_id }, strict) =
            (part?, CastOptions { safe: false, ..CastOptions::default() });
        let columns = rows.columns().iter().zip(schema.fields());
        let columns = columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strict));
        let batch = relabel(&columns.collect::<Result<Vec<_>, _>>()?, &schema, rows.num_rows())?;
        let mut messages = Vec::new();
        // A heartbeat is a batch with no rows, as not every client takes a message with no batch.
        if batch.num_rows() > 0 || through_commit.is_some() {
            encode_rows(&batch, &mut messages)?;
        }
        // Only the last of a part's messages completes its commits.
        let count = messages.len();
        for (number, message) in (1..).zip(&mut messages) {
            announced = if number == count { through_commit } else { announced };
            if announced.is_some() || read_id.is_some() {
                message.app_metadata =
                    serde_json::to_vec(&Progress { through_commit: announced.map(|commit| commit.0), read_id })?.into();
            }
        }
        Ok::<_, Error>(stream::iter(messages).map(Ok))
    });
    stream::iter([Ok(header)]).chain(messages.try_flatten()).boxed()
}

/// Measures each message, since a few rows can be far larger than the rest.
pub(crate) fn encode_rows(batch: &RecordBatch, messages: &mut Vec<FlightData>) -> Result<()> {
    let rows = batch.num_rows();

    let (_, encoded) = IpcDataGenerator::default().encode(
        batch,
        &mut DictionaryTracker::new(false),
        &IpcWriteOptions::default(),
        &mut CompressionContext::default(),
    )?;
    let bytes = encoded.ipc_message.len() + encoded.arrow_data.len();
    if bytes <= MESSAGE_BYTES_MAX || rows <= 1 {
        messages.push(encoded.into());
        return Ok(());
    }
    drop(encoded);
    let step = rows.div_ceil(bytes / MESSAGE_BYTES_MAX + 1);
    (0..rows).step_by(step).try_for_each(|start| encode_rows(&batch.slice(start, step.min(rows - start)), messages))
}

/// What a client sends in `DoPut`.
pub(super) struct Upload {
    pub command: Bytes,
    decoder: FlightDataDecoder,
}

impl Upload {
    pub(super) async fn open(mut messages: Streaming<FlightData>) -> Result<Self> {
        let first = messages.message().await.map_err(|status| broken(status.into()))?;
        let Some((command, first)) =
            first.and_then(|first| Some((first.flight_descriptor.as_ref()?.cmd.clone(), first)))
        else {
            return Err(Error::invalid(
                "DoPut must begin with a Flight SQL command. ADBC sends none for an ingest with no batches: give it one empty batch.",
            ));
        };
        // tonic reports a cancelled upload as one that ended. Yielding lets hyper see the
        // cancellation and drop the call, before the part that arrived can be committed.
        let unless_cancelled = stream::once(tokio::task::yield_now()).filter_map(|()| future::ready(None));
        let all = stream::iter([Ok(first)]).chain(messages).chain(unless_cancelled);
        let arrow = all.try_filter(|message| future::ready(!message.data_header.is_empty()));
        Ok(Self { command, decoder: FlightDataDecoder::new(arrow.map_err(FlightError::from)) })
    }

    /// `None` if not even a schema was sent.
    pub(super) async fn batches(mut self) -> Result<Option<(SchemaRef, Batches)>> {
        let Some(first) = self.decoder.try_next().await.map_err(broken)? else {
            return Ok(None);
        };
        let DecodedPayload::Schema(schema) = first.payload else {
            return Err(Error::invalid("Arrow data must begin with its schema."));
        };
        let batches = self.decoder.map_err(broken).try_filter_map(async |message| match message.payload {
            DecodedPayload::RecordBatch(batch) => Ok(Some(batch)),
            _ => Ok(None),
        });
        Ok(Some((schema, batches.boxed())))
    }
}

fn broken(cause: FlightError) -> Error {
    let cause = match cause {
        FlightError::Tonic(status) => status.message().to_owned(),
        other => other.to_string(),
    };
    Error::invalid(format!("The upload is damaged or was cut off, so nothing was committed: {cause}"))
}
