//! Reads a clean CSV file as text: UTF-8, commas and a header. An empty field is NULL.

use std::fs::File;
use std::io::{Chain, Read};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};

use super::source::{BATCH_BYTES, BATCH_ROWS_MAX, Places, Rows};
use crate::cli::Result;

/// A line that is read after the file. The `csv` crate lets an open quote swallow the rest of the
/// input without complaint, and then this is missing.
const END: &str = "\n\u{0}end of file";

pub(super) struct CsvFile {
    pub schema: SchemaRef,
    reader: Reader<Chain<File, &'static [u8]>>,
    record: StringRecord,
}

impl CsvFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let reader =
            ReaderBuilder::new().has_headers(false).flexible(true).from_reader(File::open(path)?.chain(END.as_bytes()));
        let mut file = Self { schema: Arc::new(Schema::empty()), reader, record: StringRecord::new() };
        if !file.advance()? {
            return Err("it is empty. A CSV file needs a header.".into());
        }
        let header = &file.record;
        if header.as_slice().contains([';', '\t', '|']) || header.as_slice().starts_with("sep=") {
            return Err("its header has another separator than commas. Save it as plain CSV.".into());
        }
        if let Some(unnamed) = header.iter().position(|name| name.trim().is_empty()) {
            return Err(format!("column {} has no name in the header.", unnamed + 1).into());
        }
        file.schema = Arc::new(Schema::new(
            header.iter().map(|name| Field::new(name.trim(), DataType::Utf8, true)).collect::<Fields>(),
        ));
        Ok(file)
    }

    fn line(&self) -> u64 {
        self.record.position().map_or(0, csv::Position::line)
    }

    fn advance(&mut self) -> Result<bool> {
        let is_read = self.reader.read_record(&mut self.record).map_err(|error| match error.kind() {
            ErrorKind::Utf8 { pos: Some(position), .. } => {
                format!("line {} is not UTF-8. Save the file as UTF-8.", position.line())
            }
            _ => error.to_string(),
        })?;
        match self.record.as_slice() {
            text if !is_read || text == END.trim_start() => Ok(false),
            text if text.ends_with(END) => {
                Err(format!("line {} opens a quote that is never closed.", self.line()).into())
            }
            text if text.contains('\0') => {
                Err(format!("line {} is not UTF-8 text. Save the file as UTF-8.", self.line()).into())
            }
            _ => Ok(true),
        }
    }

    pub(super) fn next_rows(&mut self) -> Result<Option<Rows>> {
        let width = self.schema.fields().len();
        let mut columns: Vec<StringBuilder> = (0..width).map(|_| StringBuilder::new()).collect();
        let (mut lines, mut bytes) = (Vec::new(), 0);
        while lines.len() < BATCH_ROWS_MAX && bytes < BATCH_BYTES && self.advance()? {
            if self.record.len() != width {
                return Err(format!(
                    "line {} has {} fields, and the header has {width}.",
                    self.line(),
                    self.record.len()
                )
                .into());
            }
            for (column, text) in columns.iter_mut().zip(&self.record) {
                column.append_option(Some(text).filter(|text| !text.is_empty()));
            }
            bytes += self.record.as_slice().len();
            lines.push(self.line());
        }
        if lines.is_empty() {
            return Ok(None);
        }
        let columns = columns.iter_mut().map(|column| Arc::new(column.finish()) as ArrayRef).collect();
        let batch = RecordBatch::try_new(self.schema.clone(), columns)?;
        Ok(Some(Rows { batch, places: Places::Lines(lines), bytes_read: self.reader.position().byte() }))
    }
}
