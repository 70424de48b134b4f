//! Runs a statement's work under its account, on whichever task or thread DataFusion gives it to.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_meter::{Account, carry, carry_future};
use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use futures::FutureExt;
use futures::future::BoxFuture;

type Outcome = Box<dyn Any + Send>;

struct CarryAccount;

impl JoinSetTracer for CarryAccount {
    fn trace_future(&self, work: BoxFuture<'static, Outcome>) -> BoxFuture<'static, Outcome> {
        carry_future(work).boxed()
    }

    fn trace_block(&self, work: Box<dyn FnOnce() -> Outcome + Send>) -> Box<dyn FnOnce() -> Outcome + Send> {
        Box::new(carry(work))
    }
}

/// Makes each task that DataFusion starts take the account of the one that starts it.
pub(crate) fn follow_tasks() {
    // It fails only if it has been done.
    let _ = set_join_set_tracer(&CarryAccount);
}

pub(crate) fn out_of_memory() -> Error {
    Error::exhausted(
        "The statement needs more memory than its limit, or --memory, allows. Ask for less, make smaller values, or send large data by bulk ingest.",
    )
}

/// One step of some work under an account. A refusal of memory may surface as any error or panic, so it goes before them.
pub(crate) fn step<T>(account: &Arc<Account>, poll: impl FnOnce() -> Poll<Result<T>>) -> Poll<Result<T>> {
    match catch_unwind(AssertUnwindSafe(|| account.run(poll))).unwrap_or_else(|_| Poll::Ready(Err(Error::panicked()))) {
        _ if account.was_refused() => Poll::Ready(Err(out_of_memory())),
        outcome => outcome,
    }
}

pub(crate) fn metered<T>(
    account: &Arc<Account>,
    mut work: Pin<&mut impl Future<Output = Result<T>>>,
) -> impl Future<Output = Result<T>> {
    poll_fn(move |context| step(account, || work.as_mut().poll(context)))
}
