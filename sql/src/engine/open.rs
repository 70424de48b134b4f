//! Transactions that stay open between statements.
//!
//! One holds nothing until it is pinned to a commit, by its first write or by its isolation level. It then gathers its writes
//! as a script does, and takes no lock. It is listed as a job, so a lost right, an erasure or an admin ends it as they do a query.

use std::sync::{Arc, Weak};

use arrow::array::{RecordBatch, new_null_array};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use datafusion::sql::sqlparser::ast::TransactionIsolationLevel::{ReadCommitted, ReadUncommitted};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Engine, Outcome, token_rows};
use crate::parse::kind::StatementKind;
use crate::parse::transaction::{Control, Modes};
use crate::parse::{Body, Statement};
use crate::procedure::Procedure;
use crate::procedure::script::Script;
use crate::session::jobs::{Job, Running};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::postgres::{DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, READ_ONLY};
use crate::session::settings::SavedSettings;
use crate::session::{Caller, Session};
use crate::write::Written;
use crate::write::open::{Gathered, Mark};

/// They take effect at once, and yet no `ROLLBACK` misses them: they add to the trail, or change no answer.
const AT_ONCE: [StatementKind; 18] = {
    use StatementKind::*;
    [
        Propose,
        ProposeChange,
        Withdraw,
        Approve,
        Reject,
        RevokeApproval,
        AwaitSource,
        ExportDecision,
        BeginReplay,
        EndReplay,
        Cancel,
        CheckContract,
        Compact,
        Publish,
        Rebuild,
        ExpireSnapshots,
        Verify,
        Subscribe,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TransactionStatus {
    None,
    Open,
    /// It can only be rolled back, and its client has been told why.
    Failed,
}

pub(super) struct Open {
    pub state: tokio::sync::Mutex<State>,
    /// Why it cannot go on, and whether its client has been told.
    failure: Mutex<Option<(Error, bool)>>,
    pub usage: Arc<Usage>,
}

#[derive(Default)]
pub(super) struct State {
    is_read_only: bool,
    pub gathered: Option<Gathered>,
    /// That of all its writes, if they have the same.
    kind: Option<StatementKind>,
    /// One from before it was pinned has no mark.
    savepoints: Vec<(String, Option<Mark>, SavedSettings)>,
    /// While it is pinned: its job, and the task that ends it.
    listed: Option<(Arc<Job>, AbortOnDropHandle<()>)>,
}

/// How many statements and fetches are under way, and when the last one ended.
pub(super) struct Usage(Mutex<(usize, Instant)>);

/// The transaction is not idle while this lives.
pub(super) struct Busy(Arc<Usage>);

impl Usage {
    pub(super) fn busy(self: &Arc<Self>) -> Busy {
        self.0.lock().0 += 1;
        Busy(self.clone())
    }

    fn idle_time(&self) -> std::time::Duration {
        let (count, since) = *self.0.lock();
        if count == 0 { since.elapsed() } else { std::time::Duration::ZERO }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut usage = self.0.0.lock();
        *usage = (usage.0 - 1, Instant::now());
    }
}

/// A write that does not reach its end, whatever stops it, may have left some of its rows.
struct Unfinished<'a>(&'a Open);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.fail();
    }
}

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Precondition, message)
}

impl Open {
    pub(super) fn of(session: &Session) -> Option<Arc<Self>> {
        session.transaction.lock().clone()?.downcast().ok()
    }

    fn fail(&self) {
        let cause = refusal("The transaction has failed, and nothing in it is committed. Send ROLLBACK.");
        self.failure.lock().get_or_insert((cause, true));
    }

    /// A statement that cannot be read may have been meant as one of its writes.
    pub(super) async fn fail_if_it_has_written(&self) {
        if self.state.lock().await.kind.is_some() {
            self.fail();
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let mut failure = self.failure.lock();
        match failure.take() {
            None => Ok(()),
            Some((cause, _)) => {
                drop(failure);
                self.fail();
                Err(cause)
            }
        }
    }

    /// Ends with the job, or once the transaction has been idle for `limit`.
    async fn watch(open: Weak<Self>, (running, usage): (Running, Arc<Usage>), limit: std::time::Duration) {
        let idle = async {
            while let Some(rest) = limit.checked_sub(usage.idle_time()).filter(|rest| !rest.is_zero()) {
                sleep(rest).await;
            }
            let message = format!("It was idle for {limit:?}, the limit transaction-idle.");
            Err::<(), _>(Error::new(ErrorKind::TimedOut, message))
        };
        let (Err(cause), Some(open)) = (running.job.guard(idle).await, open.upgrade()) else { return };
        let cause = cause.context("The transaction was ended, and nothing in it is committed");
        open.failure.lock().get_or_insert((cause, false));
        let mut state = open.state.lock().await;
        (state.gathered, state.savepoints) = (None, Vec::new());
    }
}

impl Engine {
    pub fn transaction_status(session: &Session) -> TransactionStatus {
        match Open::of(session) {
            None => TransactionStatus::None,
            Some(open) if matches!(*open.failure.lock(), Some((_, true))) => TransactionStatus::Failed,
            Some(_) => TransactionStatus::Open,
        }
    }

    /// For a way in on which any error fails the transaction, and not only that of a write.
    pub fn fail_transaction(session: &Session) {
        Open::of(session).inspect(|open| open.fail());
    }

    /// Fails if the transaction has.
    pub fn check_transaction(session: &Session) -> Result<()> {
        Open::of(session).map_or(Ok(()), |open| open.check())
    }

    pub async fn begin_transaction(&self, caller: &Caller) -> Result<()> {
        self.begin(caller, Modes::default()).await
    }

    async fn begin(&self, caller: &Caller, modes: Modes) -> Result<()> {
        caller.check_can_keep_open()?;
        let usage = Arc::new(Usage(Mutex::new((0, Instant::now()))));
        let open = Arc::new(Open { state: Default::default(), failure: Mutex::default(), usage });
        match &mut *caller.session.transaction.lock() {
            Some(_) => return Err(refusal("A transaction is open already.")),
            none => *none = Some(open.clone()),
        }
        caller.session.save_settings();
        let default = |name| caller.postgres_settings().and_then(|own| own.get(name)).unwrap_or_default();
        let level = modes.isolation.map_or(default(DEFAULT_ISOLATION).to_owned(), |level| level.to_string());
        let is_read_only = modes.is_read_only.unwrap_or(default(DEFAULT_READ_ONLY) == "on");
        let set = self.set_modes(caller, &open, (Some(&level).filter(|own| !own.is_empty()), Some(is_read_only))).await;
        set.inspect_err(|_| Self::close(&caller.session, false))
    }

    async fn set_modes(&self, caller: &Caller, open: &Arc<Open>, modes: (Option<&String>, Option<bool>)) -> Result<()> {
        let mut state = open.state.lock().await;
        if let Some(level) = modes.0.map(|level| level.to_lowercase()) {
            if state.kind.is_some() {
                return Err(refusal("The isolation level must be set before the first write."));
            }
            (state.gathered, state.listed) = (None, None);
            if [ReadCommitted, ReadUncommitted].iter().all(|weak| !weak.to_string().eq_ignore_ascii_case(&level)) {
                self.store().sharing().catch_up().await?;
                self.pin(caller, open, &mut state)?;
            }
            caller.session.show_in_transaction(ISOLATION, &level);
        }
        state.is_read_only = modes.1.unwrap_or(state.is_read_only);
        caller.session.show_in_transaction(READ_ONLY, if state.is_read_only { "on" } else { "off" });
        Ok(())
    }

    fn pin<'s>(&self, caller: &Caller, open: &Arc<Open>, state: &'s mut State) -> Result<&'s mut Gathered> {
        if state.gathered.is_none() {
            let (kind, sql) = (StatementKind::Transaction, "BEGIN".into());
            let mut running = self.context.jobs.start(self.store(), &caller.principal, kind, sql)?;
            running.has_succeeded = None;
            let (job, limit) = (running.job.clone(), self.store().limits().transaction_idle);
            let task = tokio::spawn(Open::watch(Arc::downgrade(open), (running, open.usage.clone()), limit));
            state.listed = Some((job, AbortOnDropHandle::new(task)));
        }
        Ok(state.gathered.get_or_insert_with(|| Gathered::new(&self.context, &caller.principal)))
    }

    fn close(session: &Session, has_committed: bool) {
        session.transaction.lock().take();
        session.restore_settings(has_committed);
    }

    /// Does nothing if none is open.
    pub fn roll_back(session: &Session) {
        Self::close(session, false);
    }

    /// The transaction is over, whatever this gives.
    pub async fn commit_transaction(&self, caller: &Caller) -> Result<Written> {
        let open = Open::of(&caller.session).ok_or_else(none_open)?;
        caller.session.transaction.lock().take();
        let (_busy, mut state) = (open.usage.busy(), open.state.lock().await);
        let written = async {
            open.check()?;
            let (Some(gathered), Some((listed, _))) =
                (state.gathered.take().filter(Gathered::has_writes), &state.listed)
            else {
                return Ok(Written::default());
            };
            let kind = state.kind.filter(|kind| *kind != StatementKind::CarryOut).unwrap_or(StatementKind::Script);
            // With the rights that it began with, so that the loss of one since then is noticed.
            let writer = Caller::with(listed.principal.clone(), caller.schema(), caller.zone());
            let mut running = self.context.jobs.start(self.store(), &writer.principal, kind, "COMMIT".into())?;
            let job = running.job.clone();
            let mut script = Script::begin(&self.procedures, &writer, None, &job)?;
            job.guard(script.transaction.take_over(gathered)).await?;
            script.commit(true).await.inspect(|_| running.has_succeeded = Some(true))
        };
        let written = Box::pin(written).await;
        caller.session.restore_settings(written.is_ok());
        written
    }

    pub(super) async fn control(&self, caller: &Caller, control: &Control) -> Result<Written> {
        let open = || Open::of(&caller.session).ok_or_else(none_open);
        match control {
            Control::Begin(modes) => {
                Self::check_transaction(&caller.session).and(Ok(self.begin(caller, *modes)))?.await?
            }
            Control::Commit => return self.commit_transaction(caller).await,
            Control::Rollback => open().map(|_| Self::roll_back(&caller.session))?,
            Control::SetModes(Modes { isolation, is_read_only }) => {
                let (open, level) = (open()?, isolation.map(|level| level.to_string()));
                open.check()?;
                self.set_modes(caller, &open, (level.as_ref(), *is_read_only)).await?;
            }
            Control::SetDefaults(Modes { isolation, is_read_only }) => {
                let level = isolation.map(|level| (DEFAULT_ISOLATION, level.to_string()));
                for (name, value) in level.into_iter().chain(is_read_only.map(|is| (DEFAULT_READ_ONLY, is.to_string())))
                {
                    caller.clone().set_named(self.store(), name, vec![value.into()], false).await?;
                }
            }
            Control::Savepoint(name) => self.save(caller, &*open()?, name).await?,
            Control::Release(name) | Control::RollbackTo(name) => {
                let open = open()?;
                let (_busy, mut state) = (open.usage.busy(), open.state.lock().await);
                let place = state.savepoints.iter().rposition(|(own, ..)| own == name);
                if place.is_none() || matches!(control, Control::Release(_)) {
                    open.check()?;
                }
                let place = place.ok_or_else(|| Error::not_found(format!("There is no savepoint {name}.")))?;
                let later = state.savepoints.split_off(place);
                if let (Control::RollbackTo(_), Some((name, mark, settings))) = (control, later.into_iter().next()) {
                    state.savepoints.push((name, mark.clone(), settings.clone()));
                    caller.session.return_to_settings(settings);
                    match (mark, &mut state.gathered) {
                        (Some(mark), Some(gathered)) => gathered.return_to(mark),
                        _ => (state.gathered, state.listed, state.kind) = (None, None, None),
                    }
                    *open.failure.lock() = None;
                }
            }
        }
        Ok(Written::default())
    }

    async fn save(&self, caller: &Caller, open: &Open, name: &str) -> Result<()> {
        let (_busy, mut state) = (open.usage.busy(), open.state.lock().await);
        open.check()?;
        let count_max = self.store().limits().of(&caller.principal).handles;
        if state.savepoints.len() >= count_max {
            return Err(Error::exhausted(format!("A transaction may have {count_max} savepoints. RELEASE some.")));
        }
        if let State { gathered: Some(gathered), listed: Some((job, _)), .. } = &mut *state
            && gathered.has_writes()
        {
            let (unfinished, writer) =
                (Unfinished(open), Caller::with(job.principal.clone(), caller.schema(), caller.zone()));
            let mut transaction = Script::begin(&self.procedures, &writer, None, job)?.transaction;
            transaction.resume(gathered);
            transaction.finish_rows().await?;
            transaction.suspend(gathered)?;
            std::mem::forget(unfinished);
        }
        let mark = state.gathered.as_ref().map(|gathered| gathered.mark.clone());
        state.savepoints.push((name.to_owned(), mark, caller.session.settings_at_savepoint()));
        Ok(())
    }

    /// Adds what `work` writes to the transaction. Gives what `work` gives, and how many rows it was given.
    pub(super) async fn gather<T>(
        &self,
        (caller, open, job): (&Caller, &Arc<Open>, &Arc<Job>),
        parameters: Option<Parameters>,
        work: impl AsyncFnOnce(&mut Script) -> Result<T>,
    ) -> Result<(T, Written)> {
        let (_busy, mut state) = (open.usage.busy(), open.state.lock().await);
        open.check()?;
        let unfinished = Unfinished(open);
        if state.is_read_only {
            return Err(refusal(format!("The transaction is READ ONLY, so this {} is refused.", job.kind)));
        }
        let mut script = Script::begin(&self.procedures, caller, parameters, job)?;
        state.kind =
            Some(if state.kind.is_none_or(|kind| kind == job.kind) { job.kind } else { StatementKind::Script });
        let gathered = self.pin(caller, open, &mut state)?;
        script.transaction.resume(gathered);
        script.carried_out.clone_from(&gathered.mark.carried_out);
        let before = script.transaction.rows_given();
        let outcome = job.guard(work(&mut script)).await?;
        let rows = script.transaction.rows_given() - before;
        gathered.mark.carried_out = script.carried_out;
        let read = script.transaction.suspend(gathered)?;
        state.listed.iter().for_each(|(listed, _)| listed.tables.lock().extend(&read));
        std::mem::forget(unfinished);
        Ok((outcome, Written { rows, ..Written::default() }))
    }

    pub(super) async fn run_within(
        self: &Arc<Self>,
        (caller, open): (&Caller, &Arc<Open>),
        statement: &Statement,
        parameters: Parameters,
        running: &mut Running,
    ) -> Result<Outcome> {
        let (job, _busy) = (running.job.clone(), open.usage.busy());
        let own = (caller, open, &job);
        open.check()?;
        match &statement.body {
            Body::Write { is_script: true, .. } => {
                Err(refusal("A transaction is open already, so leave out BEGIN and COMMIT."))
            }
            Body::Write { steps, .. } => {
                let work = async |script: &mut Script| {
                    for step in steps {
                        script.run(step).await?;
                    }
                    Ok(())
                };
                Ok(Outcome::Done(self.gather(own, Some(parameters), work).await?.1))
            }
            Body::IssueToken(request) if request.is_new => {
                let work = async |script: &mut Script| script.transaction.issue_token(request);
                Ok(Outcome::Rows(token_rows(self.gather(own, Some(parameters), work).await?.0)?.into()))
            }
            Body::Call(call) if job.kind == StatementKind::CarryOut => {
                let work = async |script: &mut Script| {
                    let arguments =
                        Procedure::arguments(call, script.transaction.scope(), &mut ParameterTypes::default())?;
                    let (id, schema) = (arguments.proposal_id()?, arguments.schema());
                    script.carry_out(id).await?;
                    // It has no commit yet.
                    let row = vec![
                        Arc::new(arrow::array::Int64Array::from(vec![id])) as _,
                        new_null_array(schema.field(1).data_type(), 1),
                    ];
                    Ok(RecordBatch::try_new(schema, row)?)
                };
                Ok(Outcome::Rows(self.gather(own, Some(parameters), work).await?.0.into()))
            }
            Body::Call(_) | Body::Source(_) | Body::IssueToken(_) | Body::Subscribe(_) => {
                let has_writes = open.state.lock().await.gathered.as_ref().is_some_and(Gathered::has_writes);
                match job.kind {
                    kind if !AT_ONCE.contains(&kind) => Err(refusal(format!(
                        "This {kind} cannot run inside a transaction, as ROLLBACK could not undo it. Turn autocommit on."
                    ))),
                    kind if has_writes => Err(refusal(format!(
                        "This {kind} cannot run inside a transaction that has written, as it takes effect at once. COMMIT first."
                    ))),
                    kind if open.state.lock().await.is_read_only && !super::only_reads(kind) => {
                        Err(refusal(format!("The transaction is READ ONLY, so this {kind} is refused.")))
                    }
                    _ => self.run_until_serial(caller, statement, parameters, running).await,
                }
            }
            _ => {
                let mut state = open.state.lock().await;
                open.check()?;
                let mut caller = caller.clone();
                caller.pin = state.gathered.as_ref().map(|gathered| gathered.point);
                let outcome = self.run(&caller, statement, parameters, running, state.gathered.as_mut()).await?;
                Ok(match outcome {
                    Outcome::Rows(query) if caller.pin.is_some() => Outcome::Rows(query.within(open.usage.clone())),
                    other => other,
                })
            }
        }
    }
}

fn none_open() -> Error {
    Error::invalid("No transaction is open: each statement is its own commit. BEGIN opens one.")
}
