//! The decision trail: what agents read, what they proposed, and who decided.
//!
//! | Module | Job |
//! |---|---|
//! | `receipt`, `digest` | What is noted of a read while it is sent |
//! | `reads`, `spool` | Receipts on their way to `system.reads`, and rows until they are cited |
//! | `propose`, `change`, `decide` | A proposal's life |
//! | `blank` | What an erasure takes from receipts and evidence |
//! | `evidence`, `rerun`, `sent`, `held` | What was cited, then and now |
//! | `replay` | Tokens that see only the past |
//! | `tables` | The server's own reads and writes of the trail's tables |

pub(crate) mod decide;
mod digest;
pub(crate) mod evidence;
mod held;
pub(crate) mod propose;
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

use crate::engine::Engine;

/// Well within the second of receipts that a crash may lose.
const TICK: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Trail {
    pub reads: reads::Reads,
    pub replays: replay::Replays,
    /// Held from checking an open proposal until the commit that depends on it. It has the last id that is known.
    pub(crate) desk: Mutex<i64>,
    /// The same for carrying out. It is apart, as `holds_while` may be slow.
    carrying: Mutex<()>,
    /// No open proposal expires earlier.
    next_expiry: AtomicI64,
}

/// Writes receipts and expires proposals, until `stop`.
pub(crate) async fn keep_up(engine: Arc<Engine>, stop: CancellationToken) {
    loop {
        let outcome = engine.trail.reads.keep_up(&engine).await.and(propose::expire(&engine).await);
        engine.trail.replays.sweep(&engine);
        let pause = outcome
            .inspect_err(|error| tracing::error!("cannot write the decision trail: {error}"))
            .map_or(RETRY_AFTER, |()| TICK);
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}
