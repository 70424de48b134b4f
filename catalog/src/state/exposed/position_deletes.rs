//! Iceberg's files of the rows that a run has lost. It blocks.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use iceberg::spec::{self, DataContentType, DataFileBuilder, DataFileFormat};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use super::ledger::{Run, SizedFile};
use super::rows::Places;
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::model::batch::SLICE_ROWS_MAX;
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, Result};
use crate::model::ids::FieldId;
use crate::model::limits::Limits;
use crate::register::append::create_writer;
use crate::register::data_file::stored_schema;

/// With the ids that the specification reserves.
fn columns() -> [Column; 2] {
    [(i32::MAX - 101, "file_path", ColumnType::Varchar), (i32::MAX - 102, "pos", ColumnType::BigInt)].map(
        |(id, name, kind)| Column {
            id: FieldId(id),
            name: name.into(),
            stored_name: name.into(),
            kind,
            nullable: false,
        },
    )
}

fn read_into(places: &mut Places, folder: &Folder, path: &str) -> Result<()> {
    let (file, root) = (folder.file(path.to_owned()), folder.url(""));
    let reader = ParquetRecordBatchReader::try_new(file.open_checked()?, SLICE_ROWS_MAX);
    for batch in reader.map_err(|cause| file.error(cause))? {
        let batch = batch.map_err(|cause| file.error(cause))?;
        let (urls, rows) = (batch.column(0).as_string::<i32>(), batch.column(1).as_primitive::<Int64Type>());
        for (url, row) in urls.iter().flatten().zip(rows.values()) {
            places.entry(url.strip_prefix(&root).unwrap_or(url).to_owned()).or_default().insert(*row as u32);
        }
    }
    Ok(())
}

/// Gives a run one more file, which takes in its newest ones of about that size. So they stay few, and each place is
/// written again only a logarithmic number of times.
pub(super) fn add(
    run: &mut Run,
    mut places: Places,
    (folder, limits, location): (&Folder, &Limits, &str),
) -> Result<Arc<StoredFile>> {
    let count = |places: &Places| places.values().map(|rows| rows.len()).sum::<u64>();
    while let Some(earlier) = run.deletes.pop_if(|newest| newest.rows <= 2 * count(&places)) {
        read_into(&mut places, folder, &earlier.path)?;
    }
    let file = folder.new_file(&format!("{location}/data"), &format!("{}-deletes.parquet", uuid::Uuid::new_v4()))?;
    let (mut writer, schema) = (create_writer(&file, &columns(), limits)?, stored_schema(&columns()));
    for (path, rows) in &places {
        let (url, rows) = (folder.url(path), Vec::from_iter(rows.iter().map(i64::from)));
        for part in rows.chunks(SLICE_ROWS_MAX) {
            let (urls, part) = (StringArray::new_repeated(&url, part.len()), Int64Array::from(part.to_vec()));
            writer.write(&RecordBatch::try_new(schema.clone(), vec![Arc::new(urls), Arc::new(part)])?)?;
        }
    }
    run.deletes.push(SizedFile { path: file.relative.clone(), rows: count(&places), bytes: writer.finish()?.1 });
    Ok(file)
}

pub(super) fn describe(file: &SizedFile, folder: &Folder) -> Result<spec::DataFile> {
    DataFileBuilder::default()
        .content(DataContentType::PositionDeletes)
        .file_path(folder.url(&file.path))
        .file_format(DataFileFormat::Parquet)
        .record_count(file.rows)
        .file_size_in_bytes(file.bytes)
        .build()
        .map_err(|cause| Error::internal(format!("Iceberg metadata: {cause}")))
}
