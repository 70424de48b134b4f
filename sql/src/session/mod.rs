//! A connection, and who sent a request on it.

pub(crate) mod jobs;
pub(crate) mod metering;
pub(crate) mod parameters;
pub(crate) mod point;
pub mod postgres;
pub(crate) mod settings;

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::DEFAULT_SCHEMA;
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::Store;
use parking_lot::{Mutex, MutexGuard};

use jobs::Job;
use point::Point;
use postgres::PostgresSettings;
pub use settings::Setting;
pub(crate) use settings::check_zone;
use settings::{Kept, Settings};

const RENEWAL_GRACE: Duration = Duration::from_secs(60);

/// A connection's reads since its last proposal.
#[derive(Clone, Debug, Default)]
pub(crate) struct Uncited {
    /// It needs at most one id more than a proposal can cite, which is enough to tell that there are too many.
    pub ids: Vec<i64>,
    pub last_read_id: Option<i64>,
    /// The server has lost some of them, as in a restart.
    pub has_lost_some: bool,
}

/// What a session stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Way {
    /// Requests that come one by one, such as those of a page.
    #[default]
    Requests,
    /// Requests that may be of any of a client's connections, so it must remember nothing.
    Shared,
    /// It can keep a transaction open.
    Connection,
}

/// What one connection has set, and has open.
#[derive(Debug, Default)]
pub struct Session {
    way: Way,
    settings: Mutex<Kept>,
    uncited: Mutex<Uncited>,
    /// The old token and the new, if the connection rotated its own, and when.
    renewal: Mutex<Option<(TokenHash, TokenHash, Instant)>>,
    /// The engine's own record of it.
    pub(crate) transaction: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
    pub(crate) last_job: Mutex<Weak<Job>>,
}

impl Session {
    pub fn shared() -> Self {
        Self { way: Way::Shared, ..Self::default() }
    }

    pub fn of_connection() -> Self {
        Self { way: Way::Connection, ..Self::default() }
    }

    pub fn of_postgres(principal: &Principal, process_id: i32, database: &str) -> Self {
        let (session, mut own) = (Self::of_connection(), PostgresSettings::default());
        own.put("session_authorization", principal.name());
        own.put(postgres::DATABASE, database);
        own.put("backend_pid", &process_id.to_string());
        session.settings.lock().now.postgres = Some(Arc::new(own));
        session
    }

    /// Takes the place of one that had reads to cite, and is gone.
    pub fn with_lost_reads() -> Self {
        Self { uncited: Mutex::new(Uncited { has_lost_some: true, ..Uncited::default() }), ..Self::of_connection() }
    }

    /// Whether its next request would mean something else without it.
    pub fn has_state(&self) -> bool {
        self.transaction.lock().is_some() || self.settings.lock().now.has_any()
    }

    /// Ends the statement that it is running, unless that has begun to commit.
    pub fn interrupt(&self, reason: Error) {
        self.last_job.lock().upgrade().into_iter().for_each(|job| job.end(reason.clone()));
    }

    pub fn has_uncited_reads(&self) -> bool {
        let uncited = self.uncited.lock();
        uncited.has_lost_some || !uncited.ids.is_empty()
    }

    /// The token that has taken the place of `old`. The client needs a moment to fetch it.
    pub fn renewed(&self, old: TokenHash) -> Option<TokenHash> {
        self.renewal
            .lock()
            .filter(|(from, _, when)| *from == old && when.elapsed() < RENEWAL_GRACE)
            .map(|(_, new, _)| new)
    }
}

/// Who sent a request, and the settings that hold for it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Arc<Principal>,
    pub(crate) session: Arc<Session>,
    settings: Settings,
    /// The point of its transaction, once that has one.
    pub(crate) pin: Option<Point>,
    /// Whether its reads leave receipts.
    pub(crate) is_recorded: bool,
}

impl Caller {
    pub fn new(principal: Arc<Principal>, session: Arc<Session>) -> Self {
        let settings = session.settings.lock().now.clone();
        Self { is_recorded: principal.is_agent(), principal, session, settings, pin: None }
    }

    /// A caller without a connection, for planning SQL again with the schema and the time zone that it was sent with.
    pub(crate) fn with(principal: Arc<Principal>, schema: &str, zone: &str) -> Self {
        let settings = Settings { schema: Some(schema.to_owned()), zone: Some(zone.to_owned()), ..Settings::default() };
        Self { settings, ..Self::new(principal, Arc::default()) }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The same caller, with reads that its next proposal does not cite.
    pub fn aside(&self) -> Self {
        Self { session: Arc::default(), ..self.clone() }
    }

    /// The same caller, with its reads recorded even if it is no agent.
    pub fn recorded(&self) -> Self {
        Self { is_recorded: true, ..self.clone() }
    }

    /// Fails if its next request could not be told from those of the client's other connections.
    pub(crate) fn check_has_connection(&self, way_out: &str) -> Result<()> {
        let message = format!(
            "This client sends only its token, so the server cannot tell its connections apart. Log in with the token as a password, or {way_out}."
        );
        if self.session.way == Way::Shared { Err(Error::new(ErrorKind::Precondition, message)) } else { Ok(()) }
    }

    pub(crate) fn check_can_keep_open(&self) -> Result<()> {
        const WAY_OUT: &str = "send the whole script as one statement: BEGIN; …; COMMIT";
        match self.session.way {
            Way::Requests => Err(Error::invalid(format!("A transaction cannot stay open here, so {WAY_OUT}."))),
            _ => self.check_has_connection(WAY_OUT),
        }
    }

    /// Notes a read for the connection's next proposal.
    pub(crate) fn note_read(&self, read_id: i64) {
        let mut uncited = self.uncited();
        if self.session.way != Way::Shared {
            uncited.last_read_id = Some(read_id);
            if uncited.ids.len() <= Limits::CITED_READS_MAX {
                uncited.ids.push(read_id);
            }
        }
    }

    pub(crate) fn uncited(&self) -> MutexGuard<'_, Uncited> {
        self.session.uncited.lock()
    }

    /// Lets the connection go on briefly after it rotates its own token. Otherwise it could not fetch the new one.
    pub(crate) fn keep_logged_in(&self, new: TokenHash) {
        *self.session.renewal.lock() = Some((self.principal.token, new, Instant::now()));
    }

    pub(crate) fn schema(&self) -> &str {
        self.settings.schema.as_deref().unwrap_or(DEFAULT_SCHEMA)
    }

    pub(crate) fn zone(&self) -> &str {
        self.settings.zone.as_deref().unwrap_or(UTC)
    }

    /// The connection's point, or its transaction's, or else the present.
    pub(crate) fn point(&self, store: &Store) -> Point {
        self.settings.as_of.or(self.pin).unwrap_or_else(|| Point::present(store, &self.principal))
    }

    pub fn latest_commit(&self, store: &Store) -> CommitId {
        self.point(store).commit
    }

    pub(crate) fn valid_time(&self) -> Option<Timestamp> {
        let (given, time) = self.settings.valid_as_of.as_ref()?;
        Some(point::business_time(given, self.zone()).unwrap_or(*time))
    }

    pub(crate) fn is_set_to_the_past(&self) -> bool {
        self.settings.as_of.is_some()
    }

    pub(crate) fn check_can_write(&self) -> Result<()> {
        let (what, setting) = match (self.settings.as_of, self.valid_time()) {
            (Some(point), _) => (format!("commit {}", point.commit), Setting::AsOf.name()),
            (_, Some(time)) => (format!("the business time {time}"), Setting::ValidAsOf.name()),
            _ => return Ok(()),
        };
        let message = format!(
            "This connection reads as of {what}, so writes are refused. RESET {setting}, or connect without that option."
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }
}
