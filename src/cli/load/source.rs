//! A file to load, whatever its format.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::csv_file::CsvFile;
use super::guess::Guess;
use crate::cli::Result;

pub(super) const BATCH_ROWS_MAX: usize = 8192;
pub(super) const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Source {
    pub path: PathBuf,
    pub bytes: u64,
    is_parquet: bool,
    /// A CSV file's are all text.
    fields: Fields,
}

pub(super) struct Rows {
    pub batch: RecordBatch,
    pub places: Places,
    /// About how far into the file they end.
    pub bytes_read: u64,
}

pub(super) enum Places {
    Lines(Vec<u64>),
    RowsAfter(usize),
}

impl Rows {
    pub(super) fn place(&self, row: usize) -> String {
        match &self.places {
            Places::Lines(lines) => format!("line {}", lines[row]),
            Places::RowsAfter(before) => format!("row {}", before + row + 1),
        }
    }
}

impl Source {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        Self::read_header(path.clone()).map_err(|error| format!("{}: {error}", path.display()).into())
    }

    fn read_header(path: PathBuf) -> Result<Self> {
        let metadata = std::fs::metadata(&path)?;
        if !metadata.is_file() {
            return Err("it is not a file.".into());
        }
        let mut start = Vec::new();
        File::open(&path)?.take(4).read_to_end(&mut start)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_other =
            [&b"\x1f\x8b"[..], b"PK\x03\x04", b"Obj\x01", b"{\"", b"[{"].iter().any(|magic| start.starts_with(magic));
        if is_other || ["json", "jsonl", "ndjson"].contains(&extension.as_str()) {
            return Err("it is neither Parquet nor plain CSV.".into());
        }
        let is_parquet = start == b"PAR1" || extension == "parquet";
        let fields = match is_parquet {
            true => ParquetRecordBatchReaderBuilder::try_new(File::open(&path)?)?.schema().fields().clone(),
            false => CsvFile::open(&path)?.schema.fields().clone(),
        };
        Ok(Self { path, bytes: metadata.len(), is_parquet, fields })
    }

    pub(super) fn names(&self) -> Vec<&str> {
        self.fields.iter().map(|field| field.name().as_str()).collect()
    }

    pub(super) fn rows(&self) -> Result<Box<dyn Iterator<Item = Result<Rows>>>> {
        if !self.is_parquet {
            let mut file = CsvFile::open(&self.path)?;
            return Ok(Box::new(std::iter::from_fn(move || file.next_rows().transpose())));
        }
        let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(&self.path)?)?;
        let groups = builder.metadata().row_groups().iter();
        let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(1);
        let batch_rows = (BATCH_BYTES / row_bytes.max(1) as usize).clamp(1, BATCH_ROWS_MAX);
        let bytes_per_row = self.bytes as f64 / builder.metadata().file_metadata().num_rows().max(1) as f64;
        let mut read = 0;
        Ok(Box::new(builder.with_batch_size(batch_rows).build()?.map(move |batch| {
            let (batch, places) = (batch?, Places::RowsAfter(read));
            read += batch.num_rows();
            Ok(Rows { batch, places, bytes_read: (read as f64 * bytes_per_row) as u64 })
        })))
    }
}

/// The columns for a new register. A Parquet file's type decides; otherwise every value does.
pub(super) fn new_columns(sources: &[Source]) -> Result<Fields> {
    let mut columns: Vec<(String, Option<DataType>, Guess)> = Vec::new();
    for source in sources {
        let mut targets = Vec::new();
        for field in &source.fields {
            let name = field.name().to_lowercase();
            let target = columns.iter().position(|(other, ..)| *other == name).unwrap_or_else(|| {
                columns.push((name, None, Guess::Nothing));
                columns.len() - 1
            });
            if source.is_parquet && !field.data_type().is_null() {
                columns[target].1.get_or_insert_with(|| field.data_type().clone());
            }
            targets.push(target);
        }
        if source.is_parquet {
            continue;
        }
        for rows in source.rows()? {
            let rows = rows.map_err(|error| format!("{}: {error}", source.path.display()))?;
            for (values, target) in rows.batch.columns().iter().zip(&targets) {
                let guess = &mut columns[*target].2;
                *guess = values.as_string::<i32>().iter().flatten().fold(*guess, Guess::and);
            }
        }
    }
    Ok(columns
        .into_iter()
        .map(|(name, kind, guess)| Field::new(name, kind.unwrap_or_else(|| guess.kind().arrow()), true))
        .collect())
}
