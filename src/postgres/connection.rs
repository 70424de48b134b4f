//! One client's messages, in order: simple queries, running a statement, and where a transaction begins and ends.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::open::TransactionStatus;
use asofdb_sql::engine::{Engine, Outcome};
use asofdb_sql::parse::Statement;
use asofdb_sql::parse::script::{split_script, split_statements};
use asofdb_sql::session::{Caller, Session};
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::extended::{Portal, Prepared, Subject};
use super::rows::Rows;
use super::wire::{Body, SMALL_BYTES_MAX, Wire, malformed, put_text};
use super::{CancelKey, Service};
use crate::net::sockets::Counted;

/// A client is told these at the start, and whenever one has changed.
const REPORTED: [&str; 13] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];
/// A statement may not have its job yet when it is first told to end.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Connection {
    pub engine: Arc<Engine>,
    pub wire: Wire,
    pub session: Arc<Session>,
    token: TokenHash,
    pub watch: Watch,
    pub statements: HashMap<String, Arc<Prepared>>,
    /// Cursors are portals too.
    pub portals: HashMap<String, Portal>,
    /// The open transaction is our own. It makes one commit of inserts that came together.
    is_implicit: bool,
    reported: [Option<String>; REPORTED.len()],
    _counted: Counted,
}

/// What can end a statement from outside.
pub(super) struct Watch {
    service: Arc<Service>,
    key: CancelKey,
    cancel: CancellationToken,
    deadline: Option<Instant>,
}

impl Watch {
    /// A request to cancel that came earlier does not count.
    fn renew(&mut self, timeout: Option<Duration>) {
        self.cancel = CancellationToken::new();
        self.service.cancels.lock().insert(self.key, self.cancel.clone());
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    pub(super) async fn interruption(&self) -> Error {
        tokio::select! {
            () = self.cancel.cancelled() => Error::new(ErrorKind::Cancelled, "The client cancelled the statement."),
            () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                Error::new(ErrorKind::TimedOut, "The statement ran for longer than statement_timeout.")
            }
        }
    }

    pub(super) async fn stopped(&self) -> Error {
        self.service.stop.cancelled().await;
        Error::stopping()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.service.cancels.lock().remove(&self.key);
    }
}

/// What running a statement gives.
pub(super) enum Answer {
    Rows(Rows),
    /// With its tag.
    Done(String),
}

impl Connection {
    pub(super) fn new(
        service: Arc<Service>,
        wire: Wire,
        (session, token): (Arc<Session>, TokenHash),
        (key, counted): (CancelKey, Counted),
    ) -> Self {
        let (engine, (statements, portals, reported)) = (service.engine.clone(), Default::default());
        let watch = Watch { service, key, cancel: CancellationToken::new(), deadline: None };
        Self {
            engine,
            wire,
            session,
            token,
            watch,
            statements,
            portals,
            is_implicit: false,
            reported,
            _counted: counted,
        }
    }

    pub(super) async fn serve(mut self) {
        let outcome = AssertUnwindSafe(self.messages()).catch_unwind().await.unwrap_or_else(|_| Err(Error::panicked()));
        Engine::roll_back(&self.session);
        if let Err(error) = outcome {
            self.wire.report("FATAL", &error);
            let _ = self.wire.flush().await;
        }
    }

    /// The principal as it is now, with the connection's settings. It fails once the token has ended.
    pub(super) fn caller(&mut self) -> Result<Caller> {
        let find = |token| self.engine.authenticate(token);
        let ended = || Err(Error::unauthenticated("The token has ended. Connect again."));
        let principal = find(self.token).or_else(|| find(self.session.renewed(self.token)?)).unwrap_or_else(ended)?;
        self.token = principal.token;
        Ok(Caller::new(principal, self.session.clone()))
    }

    /// The most that a message of each kind may hold.
    pub(super) fn bytes_max(&self, caller: &Caller) -> impl Fn(u8) -> usize + use<> {
        let limits = self.engine.store().limits();
        let own = limits.of(&caller.principal);
        let [sql, values, rows] = [own.statement_bytes, own.parameter_bytes, limits.message_bytes];
        let rows = if caller.principal.is_agent() { values } else { rows };
        move |tag| match tag {
            b'Q' | b'P' => sql.saturating_add(SMALL_BYTES_MAX),
            b'B' => values,
            b'd' => rows,
            _ => SMALL_BYTES_MAX,
        }
    }

    /// An error ends the connection.
    async fn messages(&mut self) -> Result<()> {
        self.ready().await?;
        let (mut awaits_sync, bytes_max) = (false, self.caller().map(|caller| self.bytes_max(&caller))?);
        loop {
            let (tag, body) = tokio::select! {
                biased;
                error = self.watch.stopped() => return Err(error),
                message = self.wire.next(&bytes_max) => message?,
            };
            let caller = self.caller()?;
            self.watch.renew(caller.statement_timeout());
            let outcome = match tag {
                b'X' => return Ok(()),
                b'S' => self.end_implicit().await,
                b'H' => self.wire.flush().await,
                // These may follow a `COPY` that has failed.
                b'd' | b'c' | b'f' => Ok(()),
                _ if awaits_sync => Ok(()),
                b'Q' => self.simple_query(body).boxed().await,
                b'P' | b'B' | b'D' | b'E' | b'C' => self.extended(caller, tag, body).boxed().await,
                b'F' => Err(Error::unsupported("asofdb has no large objects, nor other functions to call by number.")),
                _ => return Err(malformed("no message has its tag")),
            };
            if let Err(error) = outcome {
                if self.wire.is_broken {
                    return Err(error);
                }
                match std::mem::take(&mut self.is_implicit) {
                    true => Engine::roll_back(&self.session),
                    false => Engine::fail_transaction(&self.session),
                }
                self.wire.report("ERROR", &error);
                awaits_sync = !matches!(tag, b'Q' | b'F');
                self.wire.flush().await?;
            }
            awaits_sync &= tag != b'S';
            if !awaits_sync && matches!(tag, b'Q' | b'S' | b'F') {
                self.ready().await?;
            } else if self.wire.is_full() {
                self.wire.flush().await?;
            }
        }
    }

    async fn ready(&mut self) -> Result<()> {
        let (caller, status) = (self.caller()?, Engine::transaction_status(&self.session));
        for (name, reported) in REPORTED.into_iter().zip(&mut self.reported) {
            let (_, value) = caller.show_named(if name == "TimeZone" { "timezone" } else { name })?;
            if value != *reported {
                self.wire.send(b'S', |out| {
                    [name, value.as_deref().unwrap_or("")].into_iter().for_each(|own| put_text(out, own))
                });
                *reported = value;
            }
        }
        if status == TransactionStatus::None {
            self.close_portals();
        }
        self.wire.send(b'Z', |out| {
            out.push(match status {
                TransactionStatus::None => b'I',
                TransactionStatus::Open => b'T',
                TransactionStatus::Failed => b'E',
            })
        });
        self.wire.flush().await
    }

    fn close_portals(&mut self) {
        self.portals.retain(|_, portal| portal.outlives_transaction);
    }

    pub(super) async fn end_implicit(&mut self) -> Result<()> {
        if self.is_implicit {
            let caller = self.caller()?;
            self.is_implicit = false;
            self.engine.commit_transaction(&caller).await?;
        }
        Ok(())
    }

    async fn simple_query(&mut self, mut body: Body) -> Result<()> {
        let (sql, caller) = (body.text()?, self.caller()?);
        let pieces = match sql.trim_end().trim_end_matches(';').contains(';') {
            true => self.engine.read_text(&caller, &sql, |sql, _| Ok(pieces(sql))).await?,
            false => vec![(sql, Vec::new())],
        };
        let mut pieces = pieces.into_iter().peekable();
        while let Some((whole, parts)) = pieces.next() {
            // A whole script is tried again after a conflict, and may erase.
            self.end_implicit_unless(parts.is_empty()).await?;
            let may_be_script =
                !parts.is_empty() && Engine::transaction_status(&self.session) == TransactionStatus::None;
            let is_one = parts.is_empty() || (may_be_script && self.engine.parse(&caller, &whole).await.is_ok());
            for sql in if is_one { vec![whole] } else { parts } {
                self.simple_statement(&sql, pieces.peek().is_some()).await?;
            }
        }
        self.end_implicit().await
    }

    pub(super) async fn end_implicit_unless(&mut self, goes_on: bool) -> Result<()> {
        if goes_on { Ok(()) } else { self.end_implicit().await }
    }

    async fn simple_statement(&mut self, sql: &str, is_followed: bool) -> Result<()> {
        let caller = self.caller()?;
        self.watch.renew(caller.statement_timeout());
        match self.subject(&caller, sql).await? {
            Subject::Empty => self.wire.send_empty(b'I'),
            Subject::Command(command, query) => self.command(&command, (query.as_ref(), None), None).await?,
            Subject::Statement(statement) => match self.run(&statement, None, is_followed).await? {
                Answer::Done(tag) => self.wire.complete(&tag),
                Answer::Rows(mut rows) => {
                    self.describe_rows(&rows.columns, &[])?;
                    let count = self.send_rows(&mut rows, &[], None).await?;
                    self.wire.complete(&rows.tag(count));
                }
            },
        }
        Ok(())
    }

    /// `is_followed` says that more statements may come before the client waits for an answer.
    pub(super) async fn run(
        &mut self,
        statement: &Arc<Statement>,
        parameters: Option<&RecordBatch>,
        is_followed: bool,
    ) -> Result<Answer> {
        let (caller, tag) = (self.caller()?, statement.tag());
        if statement.ends_transaction() {
            // It decides about the inserts that came with it.
            self.is_implicit = false;
        }
        self.end_implicit_unless(statement.inserts_values()).await?;
        match Engine::transaction_status(&self.session) {
            TransactionStatus::None if statement.inserts_values() && is_followed => {
                self.engine.begin_transaction(&caller).await?;
                self.is_implicit = true;
            }
            TransactionStatus::None if statement.ends_transaction() => {
                self.wire.report("WARNING", &Error::invalid("No transaction is open."));
                return Ok(Answer::Done(tag));
            }
            TransactionStatus::Open if tag == "BEGIN" => {
                self.wire.report("WARNING", &Error::new(ErrorKind::Precondition, "A transaction is open already."));
                return Ok(Answer::Done(tag));
            }
            TransactionStatus::Failed if statement.ends_transaction() => {
                Engine::roll_back(&self.session);
                self.close_portals();
                return Ok(Answer::Done("ROLLBACK".to_owned()));
            }
            _ => {}
        }
        if statement.ends_transaction() {
            self.close_portals();
        }
        let (engine, own) = (self.engine.clone(), (caller.clone(), statement.clone(), parameters.cloned()));
        Ok(match self.interruptible(async move { engine.execute(&own.0, &own.1, own.2.as_ref()).await }).await? {
            Outcome::Rows(query) => Answer::Rows(Rows::new(query, statement, &caller)?),
            Outcome::Done(written) if tag == "INSERT" => Answer::Done(format!("INSERT 0 {}", written.rows)),
            Outcome::Done(_) => Answer::Done(tag),
        })
    }

    /// Ends the statement's job, and does not drop `work`, which would leave the outcome of a commit unknown.
    /// It has a task of its own, since planning never yields.
    pub(super) async fn interruptible<T: Send + 'static>(
        &mut self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut work = tokio::spawn(work).map(|outcome| outcome.unwrap_or_else(|_| Err(Error::panicked())));
        let reason = tokio::select! {
            biased;
            outcome = &mut work => return outcome,
            reason = self.watch.interruption() => reason,
            reason = self.wire.until_closed() => reason,
        };
        loop {
            self.session.interrupt(reason.clone());
            tokio::select! {
                outcome = &mut work => return outcome,
                () = sleep(INTERRUPT_EVERY) => {}
            }
        }
    }
}

/// Each statement or `BEGIN; …; COMMIT`. The latter comes with its own statements.
fn pieces(sql: &str) -> Vec<(String, Vec<String>)> {
    let (whole, last) = split_script(sql);
    let each = whole.into_iter().chain(last).map(|piece| {
        let parts = Some(split_statements(piece)).filter(|parts| parts.len() > 1).unwrap_or_default();
        (piece.to_owned(), parts.into_iter().map(str::to_owned).collect())
    });
    Some(each.collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap_or_else(|| vec![Default::default()])
}
