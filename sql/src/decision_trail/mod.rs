//! The decision trail: what agents read, what they proposed, and who decided.
//!
//! Its tables are defined in the catalog crate's `definitions/trail.rs`, from commit 0, so they take no commit to
//! create.
//!
//! - A receipt is made from the batches as they leave the engine, so it covers what was really sent.
//! - Rows that are not cited yet wait in files of each agent's own. An hour of reads need not fit in memory, and one
//!   agent cannot push out another's.
//! - Cited rows are stored, and not only their digest, since an unordered `LIMIT` or a newer engine need not give them
//!   again.
//! - Deciding holds a lock, so that two decisions seldom conflict. The writer task also checks that the trail is unchanged,
//!   since a commit can outlive the lock if its caller left or its outcome is unknown.
//! - A replay's principal has a horizon, and every point is resolved against it. So later commits are hidden in one place.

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

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::context::Context;

/// How often receipts are written. A crash may lose at most a second of them, and this is well within that.
const TICK: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// What the trail keeps in memory. Its tables are ordinary registers and state.
pub(crate) struct Trail {
    pub context: Arc<Context>,
    pub reads: Arc<reads::Reads>,
    pub replays: replay::Replays,
    /// Held from the check of an open proposal until the commit that depends on it. It guards the last known proposal id.
    pub desk: Mutex<i64>,
    /// Like `desk`, but for carrying out. It is a separate lock, as `holds_while` may be slow and must not hold up
    /// decisions.
    carrying: Mutex<()>,
    /// No open proposal expires earlier.
    next_expiry: AtomicI64,
    /// By read id, the digest that a cited read from before an upgrade gave just before an erasure. The upgrade may have
    /// corrected its answer, so its kept rows cannot show whether the erasure changed it.
    pub corrected_digests: parking_lot::Mutex<HashMap<i64, Option<String>>>,
}

impl Trail {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let (replays, desk, carrying, next_expiry, corrected_digests) = Default::default();
        Self {
            reads: Arc::new(reads::Reads::new(context.clone())),
            context,
            replays,
            desk,
            carrying,
            next_expiry,
            corrected_digests,
        }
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
