//! All of a query's rows as a file. It is written whole before it is sent, so that a failure gives a page and not half a file.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::text_types::readable_rows;
use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{TryStreamExt, stream};
use tokio::io::AsyncReadExt;
use tokio::task::block_in_place;

use super::question::Question;
use crate::process::Failure;
use crate::spreadsheet::csv::Csv;
use crate::spreadsheet::workbook::Sheet;
use crate::web::visit::Visit;

/// Of the rows, which wait on the server's disk.
const BYTES_MAX: usize = 1 << 30;
const CHUNK_BYTES: usize = 256 << 10;
/// The file is likely to be opened in a spreadsheet, which must not run what someone stored.
const CSV: Csv = Csv { escapes_formulas: true };
/// Without it, Excel does not take a file for UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";

enum Writer {
    Csv(BufWriter<File>),
    Workbook(Box<Sheet>),
}

impl Writer {
    fn new(is_workbook: bool, file: &File, schema: &Schema, folder: &Path) -> Result<Self, Failure> {
        let mut output = BufWriter::new(file.try_clone()?);
        if is_workbook {
            return Ok(Self::Workbook(Sheet::new(output, schema, folder)?.into()));
        }
        output.write_all(BYTE_ORDER_MARK.as_bytes())?;
        CSV.write_header(&mut output, schema)?;
        Ok(Self::Csv(output))
    }

    fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<(), Failure> {
        match self {
            Self::Csv(output) => CSV.write_rows(output, batch),
            Self::Workbook(sheet) => sheet.write(batch, before),
        }
    }

    fn finish(self) -> Result<(), Failure> {
        match self {
            Self::Csv(mut output) => Ok(output.flush()?),
            Self::Workbook(sheet) => sheet.finish(),
        }
    }
}

/// As a client gets them. The writers know text by its type, so it must not hide in a dictionary.
fn plain(batch: &RecordBatch) -> Result<RecordBatch> {
    let batch = readable_rows(batch)?;
    let columns =
        batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, values)| match values.data_type() {
            DataType::Dictionary(_, kind) => Ok((field.name(), cast(values, kind)?)),
            _ => Ok((field.name(), values.clone())),
        });
    Ok(RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?)
}

fn unwritten(cause: impl Into<Failure>) -> Error {
    let cause = cause.into();
    let kind = if cause.is::<std::io::Error>() { ErrorKind::Unavailable } else { ErrorKind::Invalid };
    Error::new(kind, format!("The file could not be made. {cause}"))
}

pub(in crate::web) async fn file(visit: Visit) -> Response {
    match written(&visit).await {
        Ok(response) => response,
        Err(error) => super::failure(&visit, &error).await,
    }
}

async fn written(visit: &Visit) -> Result<Response> {
    let (extension, kind) = match visit.fields.get("format") {
        Some("csv") => ("csv", "text/csv; charset=utf-8"),
        Some("xlsx") => ("xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
        _ => return Err(Error::invalid("Choose CSV or .xlsx.")),
    };
    let (query, folder) = (Question::of(visit).open(visit).await?, visit.store().spill_folder());
    let mut file = tempfile::tempfile_in(&folder).map_err(unwritten)?;
    let schema = plain(&RecordBatch::new_empty(query.schema()))?.schema();
    let mut writer = Writer::new(extension == "xlsx", &file, &schema, &folder).map_err(unwritten)?;
    let (clearance, mut parts, mut rows, mut bytes) = (query.clearance(), query.run()?, 0, 0);
    while let Some(part) = parts.try_next().await? {
        bytes += batch_bytes(&part.rows);
        if bytes > BYTES_MAX {
            let limit = BYTES_MAX >> 30;
            return Err(Error::exhausted(format!(
                "A download may have {limit} GiB. asofdb sql --output has no limit."
            )));
        }
        block_in_place(|| writer.write(&plain(&part.rows)?, rows).map_err(unwritten))?;
        rows += part.rows.num_rows();
        // A client that has gone is noticed only here, if the rows come faster than they are written.
        tokio::task::yield_now().await;
    }
    block_in_place(|| writer.finish()).map_err(unwritten)?;
    let length = file.rewind().and_then(|()| file.metadata()).map_err(unwritten)?.len();
    let chunks = stream::try_unfold((tokio::fs::File::from_std(file), clearance), async |(mut file, clearance)| {
        // An erasure, or the loss of a right, also ends a download that is under way.
        clearance.iter().try_for_each(|clearance| clearance.check())?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let count = file.read_buf(&mut chunk).await.map_err(unwritten)?;
        Ok::<_, Error>((count > 0).then_some((chunk, (file, clearance))))
    });
    let headers = [
        (CONTENT_TYPE, kind.to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename=\"result.{extension}\"")),
        (CONTENT_LENGTH, length.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}
