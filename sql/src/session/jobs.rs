//! The statements that are running: their turns, their time and memory, and ending them early.
//!
//! Each job has its own memory pool inside the shared ones. A principal carries the commit that last took a right from
//! it. The writer compares that before it commits, and a result before each batch, so nothing gets through once a
//! `REVOKE` has returned.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Identity, Principal, Privilege};
use asofdb_catalog::model::table::Table;
use asofdb_catalog::state::history::view::Flow;
use asofdb_catalog::store::Store;
use asofdb_catalog::store::conflicts::Exclusion;
use asofdb_meter::Account;
use datafusion::execution::memory_pool::MemoryPool;
use futures::future::{BoxFuture, Either};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::metering::{follow_tasks, metered};
use crate::parse::kind::StatementKind;

/// The kinds that have a limit on their run time. An admin's upkeep has none, nor does work that a client feeds or reads for
/// as long as it likes.
const TIMED_KINDS: [StatementKind; 5] = {
    use StatementKind::{AwaitSource, Insert, ProposeChange, Query, Script};
    [AwaitSource, Insert, ProposeChange, Query, Script]
};

/// The kinds that work on the files and the state that all share, and so must not stop at just any allocation. Their memory is
/// bounded by the size of their steps.
const UNMETERED_KINDS: [StatementKind; 10] = {
    use StatementKind::{
        Backup, Compact, CreateTag, DeleteTag, Erase, ExpireSnapshots, Publish, Rebuild, RetireHistory, Verify,
    };
    [Backup, Compact, CreateTag, DeleteTag, Erase, ExpireSnapshots, Publish, Rebuild, RetireHistory, Verify]
};

const ENDING_TIME_MAX: Duration = Duration::from_secs(30);
/// A client that takes no rows for this long has stalled.
const STALL_TIME: Duration = Duration::from_millis(500);

fn rows_were_erased() -> Error {
    Error::new(ErrorKind::Conflict, "Rows that it reads were erased, which changes the past too. Read them anew.")
}

/// One running statement, with its limits.
pub(crate) struct Job {
    pub id: i64,
    pub principal: Arc<Principal>,
    pub kind: StatementKind,
    pub sql: Arc<str>,
    pub started_at: Timestamp,
    pub started: Instant,
    pub memory: Arc<dyn MemoryPool>,
    /// All that it has allocated. `memory` has only what its operators say that they hold.
    pub account: Arc<Account>,
    pub is_waiting: AtomicBool,
    /// What a query reads, or an open transaction has copied from, with all that this is derived from.
    pub tables: Mutex<BTreeSet<TableId>>,
    /// What its last try to commit had read and written, and what keeps other writers from that during the next.
    pub contention: Mutex<(BTreeSet<TableId>, Exclusion)>,
    /// The materialized view that it is deriving.
    pub building: Mutex<Option<Arc<Flow>>>,
    /// As they were when it began.
    definitions: Arc<Definitions>,
    /// No erasure since then, up to this commit, has changed what it reads.
    unerased_through: Mutex<CommitId>,
    run_time: Option<Duration>,
    ending: OnceLock<Error>,
    ended: CancellationToken,
}

impl Job {
    fn new(id: i64, store: &Store, principal: &Arc<Principal>, kind: StatementKind, sql: Arc<str>) -> Arc<Self> {
        let (allowance, started) = (store.limits().of(principal), Instant::now());
        let run_time = TIMED_KINDS.contains(&kind).then_some(allowance.run_time);
        let deadline = run_time.and_then(|limit| started.checked_add(limit));
        let definitions = store.head().definitions;
        Arc::new(Self {
            id,
            principal: principal.clone(),
            kind,
            sql,
            started_at: store.now(),
            started,
            account: Account::new(allowance.query_memory, deadline.map(Instant::into_std)),
            memory: store.query_memory(principal),
            is_waiting: AtomicBool::new(false),
            tables: Mutex::default(),
            contention: Mutex::default(),
            building: Mutex::default(),
            unerased_through: Mutex::new(definitions.last_erasure()),
            definitions,
            run_time,
            ending: OnceLock::new(),
            ended: CancellationToken::new(),
        })
    }

    /// An agent's queries stay on the server, since workers would not hold it to its limits.
    pub(crate) fn may_be_distributed(&self) -> bool {
        self.kind == StatementKind::Query && self.id > 0 && !self.principal.is_agent()
    }

    pub(crate) fn take_exclusion(&self) -> Exclusion {
        std::mem::take(&mut self.contention.lock().1)
    }

    /// Ends the job. If it is ended twice, the first reason is kept.
    pub(crate) fn end(&self, reason: Error) {
        let _ = self.ending.set(reason);
        self.account.stop();
        self.ended.cancel();
    }

    /// Fails once the job has been ended or has run out of time.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(limit) = self.run_time.filter(|limit| self.started.elapsed() >= *limit) {
            let name = if self.principal.is_agent() { "agent-run-time" } else { "run-time" };
            let message =
                format!("The statement ran for more than {limit:?}, the limit {name}. Ask for less, or filter sooner.");
            self.end(Error::new(ErrorKind::TimedOut, message));
        }
        self.ending.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails if its principal has lost a right or a token, or rows of the tables that it reads.
    fn check_rights(&self, store: &Store) -> Result<()> {
        store.logins().check_unrestricted(&self.principal)?;
        store.head().definitions.access().check_policies(&self.principal, self.tables.lock().iter())
    }

    /// Rows that were worked out across an erasure could show one table before it and another after.
    fn check_nothing_erased(&self, store: &Store) -> Result<()> {
        let mut through = self.unerased_through.lock();
        let (last, erased) = store.removal().erased_after(*through);
        if !self.tables.lock().is_disjoint(&erased) {
            return Err(rows_were_erased());
        }
        *through = last;
        Ok(())
    }

    /// A plain view or a policy may hide the value or the event that a cause names.
    fn can_read_sources(&self, view: &Table) -> bool {
        let sources = self.definitions.behind_views(view);
        self.principal.policies_on(view.id).is_none()
            && sources.into_iter().all(|table| self.definitions.allows(&self.principal, Privilege::Select, table))
    }

    pub(crate) fn with_cause(&self, error: Error) -> Error {
        error.with_cause(|table| self.can_read_sources(table))
    }

    /// Runs `work` under the job's account, and drops it as soon as the job ends.
    pub(crate) async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        let deadline = self.run_time.and_then(|limit| self.started.checked_add(limit));
        let work = pin!(work);
        let work = if UNMETERED_KINDS.contains(&self.kind) {
            Either::Left(work)
        } else {
            Either::Right(metered(&self.account, work))
        };
        tokio::select! {
            biased;
            // Work that the allocator stopped has only a panic to show for it.
            outcome = work => return outcome.map_err(|error| match error.kind() {
                ErrorKind::Internal => self.check().err().unwrap_or(error),
                _ => self.with_cause(error),
            }),
            () = self.ended.cancelled() => {}
            // Busy work leaves none of the task's budget for a timer.
            () = unconstrained(sleep_until(deadline.unwrap_or(self.started))), if deadline.is_some() => {}
        }
        self.check().and(Err(Error::internal("A statement ended for no reason.")))
    }
}

/// How many statements of one kind ended in one way, and how long they took together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub time: Duration,
}

/// Every statement that is running or waiting its turn.
pub(crate) struct Jobs {
    runtime: Handle,
    /// The statements of agents run here, so that they cannot take everyone's threads.
    pub agent_runtime: Handle,
    running: Mutex<BTreeMap<i64, Arc<Job>>>,
    cursors: Mutex<Vec<Weak<Cursor>>>,
    last_id: AtomicI64,
    turns: Mutex<HashMap<Identity, Arc<Semaphore>>>,
    /// By kind, and by whether they succeeded.
    pub tallies: Mutex<BTreeMap<(&'static str, bool), Tally>>,
}

/// Rows that wait for their client may outlive their job. An erasure reaches them through this.
pub(crate) struct Cursor {
    pub tables: BTreeSet<TableId>,
    pub ending: OnceLock<Error>,
}

/// Keeps a job listed, and holds its turn.
pub(crate) struct Running {
    pub job: Arc<Job>,
    jobs: Arc<Jobs>,
    turn: Option<OwnedSemaphorePermit>,
    /// `None` if the statement goes on as another job, which is counted then.
    pub has_succeeded: Option<bool>,
}

impl Jobs {
    pub(crate) fn new(agent_runtime: Handle) -> Self {
        follow_tasks();
        let (running, cursors, last_id, turns, tallies) = Default::default();
        Self { runtime: Handle::current(), agent_runtime, running, cursors, last_id, turns, tallies }
    }

    pub(crate) fn cursor(&self, tables: BTreeSet<TableId>) -> Arc<Cursor> {
        let (cursor, mut all) = (Arc::new(Cursor { tables, ending: OnceLock::new() }), self.cursors.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&cursor));
        cursor
    }

    /// Lists a job, unless its principal has too many or has lost rights since the request began.
    pub(crate) fn start(
        self: &Arc<Self>,
        store: &Store,
        principal: &Arc<Principal>,
        kind: StatementKind,
        sql: Arc<str>,
    ) -> Result<Running> {
        let allowance = store.limits().of(principal);
        let job = Job::new(self.last_id.fetch_add(1, Ordering::Relaxed) + 1, store, principal, kind, sql);
        let (limit, noun) = match kind {
            StatementKind::Subscribe => (allowance.subscriptions, "subscriptions"),
            _ => (allowance.queries + allowance.handles, "statements running or waiting"),
        };
        let is_alike = |other: &&Arc<Job>| {
            other.principal.identity == principal.identity
                && (other.kind == StatementKind::Subscribe) == (kind == StatementKind::Subscribe)
        };
        let mut running = self.running.lock();
        if running.len() >= limit && running.values().filter(is_alike).count() >= limit {
            return Err(Error::exhausted(format!(
                "{} has {limit} {noun}, which is the limit. End one first.",
                principal.name()
            )));
        }
        running.insert(job.id, job.clone());
        drop(running);
        let running = Running { job, jobs: self.clone(), turn: None, has_succeeded: Some(false) };
        // After listing it, so that a revocation either is seen here or finds the job.
        store.logins().check_unrestricted(principal).map(|()| running)
    }

    pub(crate) fn list(&self) -> Vec<Arc<Job>> {
        self.running.lock().values().cloned().collect()
    }

    /// Ends the backups, queries and subscriptions that read any of `tables`, and waits a while for them to drop their files.
    pub(crate) async fn end_readers(&self, tables: &BTreeSet<TableId>) {
        let mut readers = self.list();
        readers.retain(|job| job.kind == StatementKind::Backup || !job.tables.lock().is_disjoint(tables));
        readers.iter().for_each(|job| job.end(rows_were_erased()));
        for cursor in self.cursors.lock().iter().filter_map(Weak::upgrade).filter(|own| !own.tables.is_disjoint(tables))
        {
            let _ = cursor.ending.set(rows_were_erased());
        }
        let deadline = Instant::now() + ENDING_TIME_MAX;
        while Instant::now() < deadline && readers.iter().any(|job| self.running.lock().contains_key(&job.id)) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Ends the jobs of all who have lost a right or a token since they began.
    pub(crate) fn end_restricted(&self, store: &Store) {
        for job in self.list() {
            job.check_rights(store).unwrap_or_else(|reason| job.end(reason));
        }
        self.turns.lock().retain(|_, turns| Arc::strong_count(turns) > 1);
    }
}

impl Running {
    /// Waits until the principal has fewer statements running than it may.
    pub(crate) async fn take_turn(&mut self, store: &Store) -> Result<()> {
        let (job, turns) = (&self.job, store.limits().of(&self.job.principal).queries);
        let turns = self
            .jobs
            .turns
            .lock()
            .entry(job.principal.identity.clone())
            .or_insert_with(|| Arc::new(Semaphore::new(turns)))
            .clone();
        job.is_waiting.store(true, Ordering::Relaxed);
        self.turn = Some(job.guard(async { turns.acquire_owned().await.map_err(|_| Error::stopping()) }).await?);
        job.is_waiting.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Runs `work` as a task of its own, so that it can be ended and its memory freed while the client is not reading.
    /// Dropping the stream stops it.
    pub(crate) fn stream<T: Send + 'static>(
        mut self,
        store: &Arc<Store>,
        work: impl for<'a> FnOnce(&'a mut Self, &'a mpsc::Sender<Option<T>>) -> BoxFuture<'a, Result<()>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (job, store, (sender, receiver)) = (self.job.clone(), store.clone(), mpsc::channel(1));
        let runtime = if job.principal.is_agent() { &self.jobs.agent_runtime } else { &self.jobs.runtime };
        let task = runtime.clone().spawn(async move {
            let job = self.job.clone();
            let outcome = AssertUnwindSafe(job.guard(work(&mut self, &sender))).catch_unwind().await;
            // The job gets its error before the sender is dropped, so that a failure is never taken for the end of the rows.
            match outcome.unwrap_or_else(|_| Err(Error::panicked())) {
                Ok(()) => self.has_succeeded = Some(true),
                Err(error) => job.end(error),
            }
            drop((self, sender));
        });
        let items = stream::try_unfold(
            (receiver, job, store, AbortOnDropHandle::new(task)),
            async |(mut receiver, job, store, task)| {
                let next = job.guard(async { receiver.recv().await.ok_or_else(Error::stopping) }).await;
                job.check_nothing_erased(&store)?;
                match next {
                    Ok(Some(item)) => job.check_rights(&store).map(|()| Some((item, (receiver, job, store, task)))),
                    Ok(None) => Ok(None),
                    Err(error) => job.check().and(Err(error)),
                }
            },
        );
        items.boxed()
    }

    /// Frees the turn of a write that has only its commit left, so that more commits can share a sync.
    pub(crate) fn give_up_turn(&mut self) {
        self.turn = None;
    }
}

/// Sends each item, and then `None`. While the receiver takes none, it keeps what `hold` gives, or fails with it.
pub(crate) async fn send_all<T, Held>(
    mut items: BoxStream<'static, Result<T>>,
    sender: &mpsc::Sender<Option<T>>,
    hold: impl Fn() -> Result<Held>,
) -> Result<()> {
    loop {
        // Wait for room before the next item. Then the receiver has taken all earlier items when an error ends the job.
        let room = match timeout(STALL_TIME, sender.reserve()).await {
            Ok(room) => room,
            Err(_) => {
                let _held = hold()?;
                sender.reserve().await
            }
        };
        let room = room.map_err(|_| Error::stopping())?;
        let item = items.try_next().await?;
        let is_end = item.is_none();
        room.send(item);
        if is_end {
            return Ok(());
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.jobs.running.lock().remove(&self.job.id);
        self.job.take_exclusion();
        if self.has_succeeded == Some(false) {
            // Work that never yields cannot be dropped, but it checks whether its job has ended.
            self.job.end(Error::new(ErrorKind::Cancelled, "The statement was abandoned."));
        }
        if let Some(has_succeeded) = self.has_succeeded {
            let mut tallies = self.jobs.tallies.lock();
            let tally = tallies.entry((self.job.kind.name(), has_succeeded)).or_default();
            *tally = Tally { count: tally.count + 1, time: tally.time + self.job.started.elapsed() };
        }
    }
}

/// A query that the server runs as a part of some statement, within the limits of `principal`.
pub(crate) struct Unlisted(pub Arc<Job>);

impl Unlisted {
    pub(crate) fn new(store: &Store, principal: &Arc<Principal>) -> Self {
        Self(Job::new(0, store, principal, StatementKind::Query, "".into()))
    }
}

impl Drop for Unlisted {
    fn drop(&mut self) {
        self.0.end(Error::new(ErrorKind::Cancelled, "The statement was abandoned."));
    }
}
