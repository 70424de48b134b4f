//! The HTTP client for cloud storage. It waits out the answers that say to retry, and gives a slow link the time that it needs.
//!
//! `object_store` retries a lost connection a few times, which keeps an outage quick to notice. It knows nothing of these answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use http::StatusCode;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use tokio::time::{Instant, sleep, timeout};

/// How long a request is sent again while the service asks for that.
const PATIENCE: Duration = Duration::from_secs(90);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// For an answer to begin, or to go on.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// The slowest upload that is waited for. Several share the link.
const BYTES_A_SECOND_MIN: usize = 16 << 10;

#[derive(Clone, Debug, Default)]
pub(super) struct Connector {
    /// Whether an answer has shown that the bucket keeps versions.
    pub has_versions: Arc<AtomicBool>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(&options.clone().with_timeout_disabled())?;
        Ok(HttpClient::new(Patient { client, has_versions: self.has_versions.clone() }))
    }
}

#[derive(Debug)]
struct Patient {
    client: HttpClient,
    has_versions: Arc<AtomicBool>,
}

fn asks_for_retry(response: &http::Response<Bytes>) -> bool {
    let has_code = |code: &str| String::from_utf8_lossy(response.body()).contains(&format!("<Code>{code}</Code>"));
    match response.status() {
        // The answer to a HEAD has no body to give its code.
        StatusCode::SERVICE_UNAVAILABLE => response.body().is_empty() || has_code("SlowDown") || has_code("ServerBusy"),
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::BAD_REQUEST => has_code("RequestTimeout"),
        StatusCode::CONFLICT => has_code("ConditionalRequestConflict") || has_code("OperationAborted"),
        _ => false,
    }
}

impl Patient {
    /// An answer is read whole, since files are fetched in ranges.
    async fn exchange(&self, request: HttpRequest) -> Result<http::Response<Bytes>, HttpError> {
        let timed_out = |elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed);
        let sending = Duration::from_secs((request.body().content_length() / BYTES_A_SECOND_MIN) as u64);
        let (head, body) =
            timeout(SILENCE_MAX + sending, self.client.execute(request)).await.map_err(timed_out)??.into_parts();
        let (mut pieces, mut bytes) = (body.bytes_stream(), Vec::new());
        while let Some(piece) = timeout(SILENCE_MAX, pieces.try_next()).await.map_err(timed_out)?? {
            bytes.extend_from_slice(&piece);
        }
        let has_version = ["x-amz-version-id", "x-ms-version-id"].iter().any(|name| head.headers.contains_key(*name));
        self.has_versions.fetch_or(has_version, Ordering::Relaxed);
        Ok(http::Response::from_parts(head, bytes.into()))
    }
}

#[async_trait]
impl HttpService for Patient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (end, mut pause) = (Instant::now() + PATIENCE, FIRST_PAUSE);
        loop {
            let response = self.exchange(request.clone()).await?;
            if !asks_for_retry(&response) || Instant::now() > end {
                return Ok(response.map(Into::into));
            }
            // By chance, so that requests which were turned away together do not come back together.
            sleep(pause.mul_f64(0.5 + f64::from(getrandom::u32().unwrap_or(0) as u8) / 512.0)).await;
            pause = (pause * 2).min(PAUSE_MAX);
        }
    }
}
