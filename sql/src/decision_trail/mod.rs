//! The decision trail: what agents read, what they proposed, and who decided.

pub(crate) mod decide;
mod digest;
pub(crate) mod evidence;
mod held;
pub mod propose;
mod reads;
pub(crate) mod receipt;
pub(crate) mod replay;
pub(crate) mod rerun;
mod sent;
mod spool;
pub(crate) mod tables;

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::context::Context;

/// Well within the second of receipts that a crash may lose.
const TICK: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// What the trail keeps in memory. Its tables are ordinary registers and state.
pub(crate) struct Trail {
    pub context: Arc<Context>,
    pub reads: Arc<reads::Reads>,
    pub replays: replay::Replays,
    /// Held from checking an open proposal until the commit that depends on it. It has the last id that is known.
    pub desk: Mutex<i64>,
    /// The same for carrying out. It is apart, as `holds_while` may be slow.
    carrying: Mutex<()>,
    /// No open proposal expires earlier.
    next_expiry: AtomicI64,
}

impl Trail {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let (replays, desk, carrying, next_expiry) = Default::default();
        Self { reads: Arc::new(reads::Reads::new(context.clone())), context, replays, desk, carrying, next_expiry }
    }
}

/// Writes receipts and expires proposals, until `stop`.
pub(crate) async fn keep_up(trail: Arc<Trail>, stop: CancellationToken) {
    loop {
        let outcome = trail.reads.keep_up().await.and(propose::expire(&trail).await);
        trail.replays.sweep(&trail.context);
        let pause = outcome
            .inspect_err(|error| tracing::error!("cannot write the decision trail: {error}"))
            .map_or(RETRY_AFTER, |()| TICK);
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}
