//! Rows from a container file, or from messages in single-object encoding or Confluent's framing. It blocks.

use std::io::{BufRead, Cursor, Read};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;

use super::columns::array;
use super::decode::{Datum, Decoder, Problem};
use super::resolve::{Plan, resolve};
use super::schema::{AvroSchema, Record, Type};
use crate::model::error::{Error, Result};
use crate::model::limits::Limits;

const CONTAINER: &[u8; 4] = b"Obj\x01";
const CODECS: [&str; 6] = ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"];
const BATCH_ROWS_MAX: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;
/// What decompressing one block may take, beyond the block itself.
const WINDOW_BITS_MAX: u32 = 27;

/// How data names its writer's schema.
#[derive(Clone, Debug)]
pub enum SchemaKey {
    Embedded(Arc<AvroSchema>),
    Fingerprint(i64),
    Id(i32),
}

/// The writer's schema, and the one to read it as.
pub struct Resolution {
    pub(crate) writer: Arc<Record>,
    pub(crate) reader: Arc<Record>,
}

impl AvroSchema {
    pub fn as_itself(&self) -> Result<Resolution> {
        self.record().map(|record| Resolution { writer: record.clone(), reader: record.clone() })
    }
}

pub type Resolver = Box<dyn Fn(&SchemaKey) -> Result<Resolution> + Send>;

struct Layout {
    plan: Plan,
    /// Only the fields that the writer has, under the reader's names, and their places in a row.
    schema: SchemaRef,
    places: Vec<usize>,
}

impl Layout {
    fn new(Resolution { writer, reader }: Resolution) -> Result<Self> {
        let places: Vec<usize> =
            writer.fields.iter().filter_map(|field| reader.reader_of(&field.name, &writer)).collect();
        let fields = reader.arrow()?;
        let schema = Arc::new(Schema::new(
            places.iter().map(|place| fields[*place].as_ref().clone().with_nullable(true)).collect::<Vec<_>>(),
        ));
        if places.is_empty() {
            return Err(Error::invalid("The Avro record has no fields to store."));
        }
        let plan = resolve(&Type::Record(writer), &Type::Record(reader))
            .map_err(|mismatch| Error::invalid(format!("The data cannot be read: {mismatch}.")))?;
        Ok(Self { plan, schema, places })
    }

    fn batch(&self, rows: &[Datum]) -> Result<RecordBatch> {
        let columns = self.places.iter().zip(self.schema.fields()).map(|(place, field)| {
            let values: Vec<&Datum> =
                rows.iter().map(|row| if let Datum::List(values) = row { &values[*place] } else { row }).collect();
            array(&values, field.data_type()).map_err(|error| error.context(format!("The field {}", field.name())))
        });
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?)
    }
}

struct Container {
    codec: String,
    marker: [u8; 16],
    block: Cursor<Vec<u8>>,
    rows_left: usize,
}

/// Reads the rows of an Avro container file, or of single messages.
pub struct AvroReader {
    input: Box<dyn BufRead + Send>,
    resolver: Resolver,
    container: Option<Container>,
    /// Those that are still to come, if each is to hold exactly one row.
    messages: Option<std::vec::IntoIter<Bytes>>,
    /// By the bytes in front of a message. The last is of the rows being gathered.
    layouts: Vec<(Vec<u8>, Layout)>,
    /// Those of a message whose row has not been read yet.
    header: Option<Vec<u8>>,
    pub rows_read: usize,
    /// Whether nanoseconds are rounded to microseconds, and not refused.
    pub rounds_times: bool,
}

fn damaged(what: impl std::fmt::Display, problem: Problem) -> Error {
    Error::invalid(format!("{what} {}.", problem.trim_end_matches(',').replace(", in the field", " in the field")))
}

fn is_at_end(input: &mut dyn BufRead) -> Result<bool, Problem> {
    input.fill_buf().map(<[u8]>::is_empty).map_err(|cause| format!("cannot be read: {cause}"))
}

impl AvroReader {
    /// Part of the refusal that `rounds_times` avoids.
    pub const TOO_FINE: &str = "would lose precision as microseconds";

    pub fn of_messages(messages: Vec<Bytes>, resolver: Resolver) -> Self {
        Self {
            input: Box::new(std::io::empty()),
            resolver,
            container: None,
            messages: Some(messages.into_iter()),
            layouts: Vec::new(),
            header: None,
            rows_read: 0,
            rounds_times: false,
        }
    }

    pub fn open(mut input: Box<dyn BufRead + Send>, resolver: Resolver) -> Result<Self> {
        let starts_file = input.fill_buf().is_ok_and(|start| start.first() == CONTAINER.first());
        let mut reader = Self { input, messages: None, ..Self::of_messages(Vec::new(), resolver) };
        if starts_file {
            let (schema, container) =
                reader.read_header().map_err(|problem| damaged("The header of the Avro file", problem))?;
            let resolution = (reader.resolver)(&SchemaKey::Embedded(Arc::new(AvroSchema::parse(&schema)?)))?;
            (reader.container, reader.layouts) = (Some(container), vec![(Vec::new(), Layout::new(resolution)?)]);
        }
        Ok(reader)
    }

    /// A container's columns are known before its rows.
    pub fn schema(&self) -> Option<SchemaRef> {
        self.layouts.last().map(|(_, layout)| layout.schema.clone())
    }

    fn read_header(&mut self) -> Result<(String, Container), Problem> {
        let (mut decoder, mut schema, mut codec) = (Decoder::new(&mut self.input), None, CODECS[0].to_owned());
        if decoder.array()? != *CONTAINER {
            return Err("is not Avro's".to_owned());
        }
        decoder.blocks(|decoder| {
            match (decoder.bytes()?.as_slice(), String::from_utf8(decoder.bytes()?)) {
                (b"avro.schema", text) => schema = text.ok(),
                (b"avro.codec", text) => codec = text.unwrap_or_default(),
                // More likely a damaged name of the two, which must not be passed over.
                (name, _)
                    if name.starts_with(b"avro.") && !name.starts_with(b"avro.codec.") && name != b"avro.sync" =>
                {
                    return Err("has an unknown entry of Avro's".to_owned());
                }
                _ => {}
            }
            Ok(())
        })?;
        if !CODECS.contains(&codec.as_str()) {
            return Err(format!("names the codec {codec:?}, and only {} can be read", CODECS.join(", ")));
        }
        Ok((
            schema.ok_or("has no schema")?,
            Container { codec, marker: decoder.array()?, block: Cursor::default(), rows_left: 0 },
        ))
    }

    /// The next rows of one writer's schema.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < BATCH_ROWS_MAX && bytes < BATCH_BYTES {
            let place = format_args!("Avro row {}", self.rows_read + 1).to_string();
            if !self.find_row().map_err(|problem| damaged(&place, problem))? {
                break;
            }
            if let Some(header) =
                self.header.clone().filter(|header| self.layouts.last().is_none_or(|(last, _)| last != header))
            {
                if !rows.is_empty() {
                    break;
                }
                self.switch_to(header).map_err(|error| error.context(&place))?;
            }
            let input: &mut dyn BufRead = match &mut self.container {
                Some(container) => {
                    container.rows_left -= 1;
                    &mut container.block
                }
                None => &mut self.input,
            };
            let (mut decoder, Some((_, layout))) = (Decoder::new(input), self.layouts.last()) else { break };
            decoder.rounds_times = self.rounds_times;
            rows.push(decoder.value(&layout.plan).map_err(|problem| damaged(&place, problem))?);
            (bytes, self.header, self.rows_read) =
                (bytes + Limits::ROW_BYTES_MAX - decoder.bytes_left, None, self.rows_read + 1);
        }
        self.layouts.last().filter(|_| !rows.is_empty()).map(|(_, layout)| layout.batch(&rows)).transpose()
    }

    fn switch_to(&mut self, header: Vec<u8>) -> Result<()> {
        let layout = match self.layouts.iter().position(|(known, _)| *known == header) {
            Some(place) => self.layouts.remove(place).1,
            None => Layout::new((self.resolver)(&match <[u8; 4]>::try_from(header.as_slice()) {
                Ok(id) => SchemaKey::Id(i32::from_be_bytes(id)),
                Err(_) => SchemaKey::Fingerprint(i64::from_le_bytes(header.first_chunk().copied().unwrap_or_default())),
            })?)?,
        };
        self.layouts.push((header, layout));
        Ok(())
    }

    fn find_message(&mut self) -> Result<bool, Problem> {
        let has_more = !is_at_end(&mut self.input)?;
        match &mut self.messages {
            None => Ok(has_more),
            Some(_) if has_more => Err("is more than a message can hold: bytes follow its row".to_owned()),
            Some(messages) => Ok(messages.next().map(|next| self.input = Box::new(Cursor::new(next))).is_some()),
        }
    }

    /// Goes to the start of the next row, and says if there is one.
    fn find_row(&mut self) -> Result<bool, Problem> {
        let Some(container) = &mut self.container else {
            if self.header.is_none() && self.find_message()? {
                let mut decoder = Decoder::new(&mut self.input);
                self.header = Some(match decoder.array()? {
                    [0] => decoder.array::<4>()?.into(),
                    [0xc3] if decoder.array()? == [1] => decoder.array::<8>()?.into(),
                    _ => {
                        return Err(
                            "begins like neither a container file, a single object nor a Confluent message".to_owned()
                        );
                    }
                });
            }
            return Ok(self.header.is_some());
        };
        while container.rows_left == 0 {
            if !is_at_end(&mut container.block)? {
                return Err("follows a block that has more bytes than rows".to_owned());
            }
            if is_at_end(&mut self.input)? {
                return Ok(false);
            }
            let (mut decoder, in_block) =
                (Decoder::new(&mut self.input), |problem| format!("is in a block that {problem}"));
            let (rows, packed) = (decoder.count().map_err(in_block)?, decoder.bytes().map_err(in_block)?);
            if decoder.array().map_err(in_block)? != container.marker {
                return Err(in_block("does not end in the file's marker".to_owned()));
            }
            let block = unpack(&container.codec, packed)
                .map_err(|cause| in_block(format!("cannot be decompressed: {cause}")))?;
            // Each row that can be stored takes a byte at least.
            if rows > block.len() {
                return Err(in_block("has more rows than bytes".to_owned()));
            }
            (container.block, container.rows_left) = (Cursor::new(block), rows);
        }
        Ok(true)
    }
}

fn unpack(codec: &str, packed: Vec<u8>) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let too_large = || format!("it has more than {} bytes", Limits::ROW_BYTES_MAX).into();
    let reader: Box<dyn Read> = match codec {
        "deflate" => Box::new(flate2::read::DeflateDecoder::new(packed.as_slice())),
        "bzip2" => Box::new(bzip2::read::BzDecoder::new(packed.as_slice())),
        "xz" => Box::new(liblzma::read::XzDecoder::new_stream(
            packed.as_slice(),
            liblzma::stream::Stream::new_stream_decoder(1 << WINDOW_BITS_MAX, 0)?,
        )),
        "zstandard" => {
            let mut decoder = zstd::Decoder::new(packed.as_slice())?;
            decoder.window_log_max(WINDOW_BITS_MAX)?;
            Box::new(decoder)
        }
        "snappy" => {
            let (data, checksum) = packed.split_last_chunk().ok_or("it has no checksum")?;
            if snap::raw::decompress_len(data)? > Limits::ROW_BYTES_MAX {
                return Err(too_large());
            }
            let (block, mut sum) = (snap::raw::Decoder::new().decompress_vec(data)?, flate2::Crc::new());
            sum.update(&block);
            return if sum.sum() == u32::from_be_bytes(*checksum) {
                Ok(block)
            } else {
                Err("its checksum is wrong".into())
            };
        }
        _ => return Ok(packed),
    };
    let mut block = Vec::new();
    reader.take(Limits::ROW_BYTES_MAX as u64 + 1).read_to_end(&mut block)?;
    if block.len() > Limits::ROW_BYTES_MAX { Err(too_large()) } else { Ok(block) }
}
