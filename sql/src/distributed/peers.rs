//! Connections to workers, from the server and from each other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, Result};
use async_trait::async_trait;
use datafusion::error::DataFusionError;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, GetWorkerInfoRequest, WorkerChannel, WorkerResolver};
use futures::future::join_all;
use http::header::{AUTHORIZATION, HeaderValue};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tower::ServiceExt;
use url::Url;

use super::VERSION;
use crate::optimize::distributed_exec::cause_of;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_TIME_MAX: Duration = Duration::from_secs(5);

type Dial = dyn Fn(&str) -> Result<Channel> + Send + Sync;

/// The connections to workers.
#[derive(Clone)]
pub struct Peers {
    dial: Arc<Dial>,
    bearer: HeaderValue,
    channels: Arc<Mutex<HashMap<Url, BoxCloneSyncChannel>>>,
}

impl Peers {
    /// `dial` gives a channel that connects when it is used, and again after a failure.
    pub fn new(secret: &str, dial: impl Fn(&str) -> Result<Channel> + Send + Sync + 'static) -> Result<Self> {
        let mut bearer = HeaderValue::try_from(format!("Bearer {secret}"))
            .map_err(|_| Error::invalid("The secret cannot go in a header."))?;
        bearer.set_sensitive(true);
        Ok(Self { dial: Arc::new(dial), bearer, channels: Arc::default() })
    }

    fn client(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let (mut channels, bearer) = (self.channels.lock(), self.bearer.clone());
        if let Some(channel) = channels.get(url) {
            return Ok(create_worker_client(channel.clone()));
        }
        let channel = (self.dial)(url.as_str())?.map_request(move |mut request: http::Request<tonic::body::Body>| {
            request.headers_mut().insert(AUTHORIZATION, bearer.clone());
            request
        });
        Ok(create_worker_client(channels.entry(url.clone()).or_insert(BoxCloneSyncChannel::new(channel)).clone()))
    }

    async fn check(&self, url: &Url) -> Result<(), String> {
        let mut client = self.client(url).map_err(|error| error.to_string())?;
        match timeout(CHECK_TIME_MAX, client.get_worker_info(GetWorkerInfoRequest {})).await {
            Ok(Ok(info)) if info.version == VERSION => Ok(()),
            Ok(Ok(info)) => Err(format!("it is version {}, and this is {VERSION}", info.version)),
            Ok(Err(error)) => Err(cause_of(&error)),
            Err(_) => Err("it does not answer".to_owned()),
        }
    }
}

#[async_trait]
impl ChannelResolver for Peers {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>, DataFusionError> {
        Ok(self.client(url)?)
    }
}

/// A server's workers.
#[derive(Clone)]
pub struct Workers {
    pub(super) peers: Peers,
    urls: Vec<Url>,
    /// What was wrong with each when it was last checked.
    outcomes: Arc<Mutex<Vec<Result<(), String>>>>,
}

impl Workers {
    pub fn new(peers: Peers, urls: &[String]) -> Result<Self> {
        let parse = |text: &String| {
            let url = Url::parse(text)
                .map_err(|cause| Error::invalid(format!("'{text}' is not a worker's address: {cause}.")))?;
            peers.client(&url).map(|_| url)
        };
        Ok(Self { urls: urls.iter().map(parse).collect::<Result<_>>()?, peers, outcomes: Arc::default() })
    }

    /// Always in the same order, so that each gets the same files again.
    pub(super) fn live(&self) -> Vec<Url> {
        self.urls
            .iter()
            .zip(self.outcomes.lock().iter())
            .filter(|(_, outcome)| outcome.is_ok())
            .map(|(url, _)| url.clone())
            .collect()
    }

    pub(crate) async fn check(&self) {
        let outcomes = join_all(self.urls.iter().map(|url| self.peers.check(url))).await;
        let before = std::mem::replace(&mut *self.outcomes.lock(), outcomes.clone());
        for (place, (url, outcome)) in self.urls.iter().zip(outcomes).enumerate() {
            match outcome {
                _ if before.get(place).map(Result::is_ok) == Some(outcome.is_ok()) => {}
                Ok(()) => tracing::info!("the worker {url} is in use"),
                Err(why) => tracing::warn!("the worker {url} is left out: {why}"),
            }
        }
    }

    pub(crate) async fn keep_checking(self) {
        loop {
            sleep(CHECK_EVERY).await;
            self.check().await;
        }
    }
}

impl WorkerResolver for Workers {
    fn get_urls(&self) -> Result<Vec<Url>, DataFusionError> {
        Ok(self.live())
    }
}
