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
//! - Each commit that moves a proposal on is conditional on that proposal's row of the inbox, and on the tables from which its
//!   facts were checked. If either has changed, the statement runs again.
//! - A replay's principal has a horizon, and every point is resolved against it. So later commits are hidden in one place.

pub(crate) mod access_log;
mod at_decision;
pub mod bundle;
pub(crate) mod carry_out;
pub(crate) mod cited;
pub(crate) mod closing;
pub(crate) mod decide;
mod digest;
pub(crate) mod evidence;
mod facts;
mod held;
mod key;
mod kind;
mod opening;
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

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::context::Context;

/// Well within the second of receipts that a loss of power may take.
const TICK: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// What the trail keeps in memory. Its tables are ordinary registers and state.
pub(crate) struct Trail {
    pub context: Arc<Context>,
    pub reads: Arc<reads::Reads>,
    pub replays: replay::Replays,
    /// Held while the access log is written. It guards the last change of rights that is known to be in it.
    logged: Mutex<CommitId>,
    /// Held while a proposal is numbered and committed. It guards the last known proposal id.
    pub desk: Mutex<i64>,
    /// No open proposal expires earlier.
    next_expiry: AtomicI64,
    /// No proposal is open that was erased, or whose proposer was dropped, up to this commit.
    swept: AtomicI64,
    /// By read id, the digest that a cited read from before an upgrade gave just before an erasure. The upgrade may have
    /// corrected its answer, so its kept rows cannot show whether the erasure changed it.
    pub corrected_digests: parking_lot::Mutex<HashMap<i64, Option<String>>>,
}

impl Trail {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let (replays, desk, next_expiry, swept, corrected_digests, logged) = Default::default();
        Ok(Self {
            reads: Arc::new(reads::Reads::new(context.clone())?),
            swept,
            logged,
            context,
            replays,
            desk,
            next_expiry,
            corrected_digests,
        })
    }
}

/// Writes receipts and the access log, and expires proposals, until `stop`.
pub(crate) async fn keep_up(trail: Arc<Trail>, stop: CancellationToken) {
    loop {
        let outcome =
            trail.reads.keep_up().await.and(closing::close_lapsed(&trail).await).and(access_log::keep_up(&trail).await);
        trail.replays.sweep(&trail.context);
        let pause = outcome
            .inspect_err(|error| tracing::error!("cannot write the decision trail: {error}"))
            .map_or(RETRY_AFTER, |()| TICK);
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}
