//! `POST /v1/events`.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_sql::session::Caller;
use asofdb_sql::write::Written;
use asofdb_sql::write::events::Events;
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use flate2::bufread::MultiGzDecoder;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tempfile::SpooledTempFile;

use crate::net::app::{App, refusal};

/// A larger body waits on disk.
const BODY_BYTES_IN_MEMORY: usize = 1 << 20;

pub(super) fn routes() -> Router<App> {
    let to_any = async |State(app), headers, body| append(app, None, headers, body).await;
    let to_one = async |State(app), Path(table), headers, body| append(app, Some(table), headers, body).await;
    Router::new()
        .route("/v1/events", post(to_any))
        .route("/v1/events/", post(to_any))
        .route("/v1/events/{table}", post(to_one))
}

fn as_json(value: Value) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], format!("{value}\n"))
}

async fn append(app: App, table: Option<String>, headers: HeaderMap, body: Body) -> Response {
    let outcome = async {
        let caller = Caller::new(app.principal(&headers)?, Arc::default());
        app.engine.check_may_ingest(&caller.principal)?;
        let text = |name| {
            headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase()).unwrap_or_default()
        };
        let (is_avro, bytes_max) = (text(CONTENT_TYPE).contains("avro"), app.engine.store().limits().message_bytes);
        let whole = BufReader::new(receive(&app, body, bytes_max).await?);
        let input: Box<dyn BufRead + Send> = match text(CONTENT_ENCODING).as_str() {
            "" | "identity" => Box::new(whole),
            "gzip" | "x-gzip" => {
                Box::new(BufReader::new(Bounded { inner: MultiGzDecoder::new(whole), left: bytes_max }))
            }
            other => return Err(Error::unsupported(format!("The Content-Encoding can be gzip, but not {other}."))),
        };
        app.engine.append_events(&caller, Events { table, is_avro, input }).await
    };
    match outcome.await {
        // With nothing new there is no commit, and the latest has all of the events.
        Ok(Written { commit, rows, repeats }) => as_json(
            json!({"commit": commit.unwrap_or(app.engine.store().head().commit), "rows": rows, "duplicates": repeats}),
        )
        .into_response(),
        Err(error) => refusal(&error, as_json(json!({"error": error.to_string()}))),
    }
}

/// Receives the whole body before any work, so that a slow sender holds no turn, and one that is cut off commits nothing.
async fn receive(app: &App, body: Body, bytes_max: usize) -> Result<SpooledTempFile> {
    let failed = |cause: std::io::Error| {
        Error::new(ErrorKind::Unavailable, format!("The server cannot hold the request: {}.", cause.kind()))
    };
    let (mut file, mut bytes) = (SpooledTempFile::new_in(BODY_BYTES_IN_MEMORY, app.engine.store().spill_folder()), 0);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) =
        chunks.try_next().await.map_err(|_| Error::invalid("The request was cut off, so nothing was committed."))?
    {
        bytes += chunk.len();
        if bytes > bytes_max {
            return Err(Error::invalid(format!(
                "A request may have {bytes_max} bytes, the limit message-bytes. Send several."
            )));
        }
        file.write_all(&chunk).map_err(failed)?;
    }
    file.rewind().map(|()| file).map_err(failed)
}

/// Fails beyond its limit, where `Read::take` would seem to end.
struct Bounded<R> {
    inner: R,
    left: usize,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.left = self
            .left
            .checked_sub(count)
            .ok_or_else(|| std::io::Error::other("decompressed, it is beyond the limit message-bytes"))?;
        Ok(count)
    }
}
