//! Avro container files.

use arrow::datatypes::Fields;
use asofdb_catalog::avro::framing::{AvroReader, SchemaKey};
use asofdb_catalog::model::error::Error;

use super::input::Input;
use super::source::{Places, Rows};
use super::{Reading, Result, microseconds};

#[derive(Clone)]
pub(super) struct AvroFile {
    input: Input,
    pub fields: Fields,
}

fn reader(input: &Input) -> Result<AvroReader> {
    let resolve = |key: &SchemaKey| match key {
        SchemaKey::Embedded(schema) => schema.as_itself(),
        _ => Err(Error::invalid("Only a container file has its schema.")),
    };
    Ok(AvroReader::open(input.read(), Box::new(resolve))?)
}

impl AvroFile {
    pub(super) fn open(input: &Input) -> Result<Self> {
        let schema =
            reader(input)?.schema().ok_or("it is no Avro container file. Single messages go to POST /v1/events.")?;
        Ok(Self { input: input.clone(), fields: schema.fields().clone() })
    }

    pub(super) fn rows(&self, reading: &Reading) -> Result<impl FnMut() -> Result<Option<Rows>> + Send + use<>> {
        let (mut reader, input) = (reader(&self.input)?, self.input.clone());
        reader.rounds_times = reading.round_times;
        // The reader also serves HTTP, and so knows nothing of flags.
        let with_way_out = |error: Error| match error.to_string() {
            text if text.contains(AvroReader::TOO_FINE) => format!("{text} {}.", microseconds::WAY_OUT),
            text => text,
        };
        Ok(move || {
            let places = Places::RowsAfter(reader.rows_read);
            Ok(reader.next_batch().map_err(with_way_out)?.map(|batch| Rows {
                columns: batch.columns().iter().cloned().map(Some).collect(),
                count: batch.num_rows(),
                places,
                spelled: Vec::new(),
                bytes_read: input.position(),
            }))
        })
    }
}
