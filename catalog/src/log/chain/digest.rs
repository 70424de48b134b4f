//! Hashes rows column by column, in the types that they were written with, however they are cut into batches.
//!
//! Each field, nested ones too, has three streams: the places of its NULLs, the lengths of its values, and their bytes.
//! Numbers are little-endian. The hash is over each field's id and the hashes of its streams.
//!
//! Hashing is much of a load's work, so the streams are kept short. A length is one byte, or else 255 and four more. A decimal
//! of up to 18 digits is eight bytes. The rows' `_seq` are given as the first and last of each unbroken stretch.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::filter;
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType, Decimal128Type, ToByteSlice};
use blake3::{Hash, Hasher};

use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::FieldId;

const LONG: u8 = u8::MAX;

/// The hash of one stream. Its hasher is made at the first byte, since most streams stay empty.
#[derive(Default)]
struct Stream(Option<Box<Hasher>>);

impl Stream {
    fn add(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.0.get_or_insert_default().update(bytes);
        }
    }

    fn finish_into(self, all: &mut Hasher) {
        match self.0 {
            Some(hasher) => all.update(&[1]).update(hasher.finalize().as_bytes()),
            None => all.update(&[0]),
        };
    }
}

struct Field {
    id: FieldId,
    rows: u64,
    nulls: Stream,
    lengths: Stream,
    bytes: Stream,
    children: Vec<Field>,
}

impl Field {
    fn new(column: &Column) -> Self {
        let (children, [nulls, lengths, bytes]) =
            (column.children().into_iter().map(Self::new).collect(), Default::default());
        Self { id: column.id, rows: 0, nulls, lengths, bytes, children }
    }

    fn add(&mut self, values: &dyn Array) -> Result<()> {
        let before = self.rows;
        self.rows += values.len() as u64;
        let Some(valid) = values.nulls().filter(|nulls| nulls.null_count() > 0).map(|nulls| nulls.inner()) else {
            return self.add_valid(values);
        };
        self.nulls.add((!valid).set_indices().map(|row| before + row as u64).collect::<Vec<_>>().to_byte_slice());
        self.add_valid(&filter(values, &BooleanArray::new(valid.clone(), None))?)
    }

    /// Gives where the items begin, and how many there are.
    fn add_lengths(&mut self, offsets: &[i32]) -> (usize, usize) {
        let lengths = offsets.windows(2).map(|pair| pair[1] - pair[0]);
        let mut bytes: Vec<u8> = lengths.clone().map(|length| length.min(LONG.into()) as u8).collect();
        if bytes.contains(&LONG) {
            let rest = |length: i32| (length >= LONG.into()).then(|| length.to_le_bytes()).into_iter().flatten();
            bytes = bytes
                .into_iter()
                .zip(lengths)
                .flat_map(|(byte, length)| [byte].into_iter().chain(rest(length)))
                .collect();
        }
        self.lengths.add(&bytes);
        (offsets[0] as usize, (offsets[offsets.len() - 1] - offsets[0]) as usize)
    }

    fn add_items(&mut self, offsets: &[i32], items: &[ArrayRef]) -> Result<()> {
        let (start, count) = self.add_lengths(offsets);
        self.children.iter_mut().zip(items).try_for_each(|(child, items)| child.add(&items.slice(start, count)))
    }

    fn add_bytes(&mut self, offsets: &[i32], bytes: &[u8]) {
        let (start, count) = self.add_lengths(offsets);
        self.bytes.add(&bytes[start..start + count]);
    }

    fn add_valid(&mut self, values: &dyn Array) -> Result<()> {
        match values.data_type() {
            DataType::Boolean => self.bytes.add(&values.as_boolean().values().iter().map(u8::from).collect::<Vec<_>>()),
            DataType::Utf8 => {
                self.add_bytes(values.as_string::<i32>().value_offsets(), values.as_string::<i32>().value_data())
            }
            DataType::Binary => {
                self.add_bytes(values.as_binary::<i32>().value_offsets(), values.as_binary::<i32>().value_data())
            }
            DataType::Decimal128(..=DECIMAL64_MAX_PRECISION, _) => {
                let narrow = values.as_primitive::<Decimal128Type>().values().iter().map(|value| *value as i64);
                self.bytes.add(narrow.collect::<Vec<_>>().to_byte_slice());
            }
            DataType::List(_) => {
                let lists = values.as_list::<i32>();
                self.add_items(lists.value_offsets(), std::slice::from_ref(lists.values()))?;
            }
            DataType::Map(..) => {
                self.add_items(values.as_map().value_offsets(), values.as_map().entries().columns())?
            }
            DataType::Struct(_) => {
                self.children
                    .iter_mut()
                    .zip(values.as_struct().columns())
                    .try_for_each(|(child, values)| child.add(values))?;
            }
            kind => {
                let width = kind
                    .primitive_width()
                    .ok_or_else(|| Error::internal(format!("A column of {kind} has no digest.")))?;
                let data = values.to_data();
                self.bytes.add(&data.buffers()[0][data.offset() * width..][..data.len() * width]);
            }
        }
        Ok(())
    }

    fn finish_into(self, all: &mut Hasher) {
        all.update(&self.id.0.to_le_bytes());
        [self.nulls, self.lengths, self.bytes].into_iter().for_each(|stream| stream.finish_into(all));
        self.children.into_iter().for_each(|child| child.finish_into(all));
    }
}

/// Hashes the rows of one chunk. The default value stands for a chunk of which no row is left.
#[derive(Default)]
pub(crate) struct Digester {
    stretches: Vec<[i64; 2]>,
    fields: Vec<Field>,
}

impl Digester {
    pub(crate) fn new(columns: &[Column]) -> Self {
        Self { stretches: Vec::new(), fields: columns.iter().map(Field::new).collect() }
    }

    /// Adds rows. `columns` must begin with the user's columns, and any after those are ignored.
    pub(crate) fn add(&mut self, columns: &[ArrayRef], seqs: &[i64]) -> Result<()> {
        for stretch in seqs.chunk_by(|a, b| a.wrapping_add(1) == *b) {
            let (first, last) = (stretch[0], stretch[stretch.len() - 1]);
            match self.stretches.last_mut() {
                Some([_, end]) if end.wrapping_add(1) == first => *end = last,
                _ => self.stretches.push([first, last]),
            }
        }
        self.fields.iter_mut().zip(columns).try_for_each(|(field, values)| field.add(values))
    }

    pub(crate) fn finish(self) -> Hash {
        let mut all = Hasher::new();
        all.update(&(self.stretches.len() as u64).to_le_bytes()).update(self.stretches.as_flattened().to_byte_slice());
        self.fields.into_iter().for_each(|field| field.finish_into(&mut all));
        all.finalize()
    }
}
