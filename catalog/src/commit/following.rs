//! What a replica has in place of a writer: rounds in which it reads the catalog. Those who ask together share one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};

/// How often a round runs unasked, so that subscriptions and new tokens are kept up. A statement asks for its own round.
const ROUND_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Round {
    /// How many requests for a round had been made when this round began. It answers all of those.
    asked: u64,
    closed: Timestamp,
    failure: Option<Error>,
}

/// Lets statements on a replica wait for its next look at the catalog.
pub(crate) struct Following {
    asked: AtomicU64,
    wake: Notify,
    last: watch::Sender<Round>,
    patience: Duration,
    pub writer: Mutex<Option<String>>,
}

impl Following {
    pub(crate) fn new(patience: Duration) -> Self {
        Self {
            asked: 0.into(),
            wake: Notify::new(),
            last: watch::Sender::default(),
            patience,
            writer: Mutex::default(),
        }
    }

    pub(crate) fn refusal(&self, kind: ErrorKind, why: &str) -> Error {
        let address = self.writer.lock().as_ref().map(|address| format!(", at {address}")).unwrap_or_default();
        Error::new(kind, format!("This server is a read-only replica{why}. Connect to the writer{address}."))
    }

    async fn wait(&self, is_enough: impl FnMut(&Round) -> bool, late: impl FnOnce() -> String) -> Result<()> {
        match timeout(self.patience, self.last.subscribe().wait_for(is_enough)).await {
            Ok(Ok(round)) => round.failure.clone().map_or(Ok(()), Err),
            _ => Err(Error::new(ErrorKind::Unavailable, late())),
        }
    }

    /// Returns once every commit that was acknowledged before the call is visible.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let own = self.asked.fetch_add(1, Ordering::SeqCst) + 1;
        self.wake.notify_one();
        self.wait(|round| round.asked >= own, || "This replica has fallen behind its catalog. Try again.".into()).await
    }

    pub(crate) async fn wait_until_closed(&self, time: Timestamp) -> Result<()> {
        let late =
            || format!("No writer has yet confirmed that there will be no more commits up to {time}. Try again.");
        self.wait(|round| round.closed >= time, late).await
    }

    /// Waits until a round is due, and gives what `finish` needs.
    pub(crate) async fn begin(&self) -> u64 {
        let _ = timeout(ROUND_EVERY, self.wake.notified()).await;
        self.asked.load(Ordering::SeqCst)
    }

    /// Ends a round. `outcome` is the time up to which every commit is visible. Gives true if this round failed and the
    /// one before did not.
    pub(crate) fn finish(&self, asked: u64, outcome: Result<Timestamp>) -> bool {
        let mut is_new = false;
        self.last.send_modify(|round| {
            is_new = outcome.is_err() && round.failure.is_none();
            let closed = round.closed.max(*outcome.as_ref().unwrap_or(&round.closed));
            *round = Round { asked, closed, failure: outcome.err() };
        });
        is_new
    }
}
