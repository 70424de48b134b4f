//! A connection's settings.

pub(crate) mod jobs;
pub(crate) mod metering;
pub(crate) mod parameters;
pub(crate) mod point;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::timezone::Tz;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::{CATALOG, DEFAULT_SCHEMA, check_catalog};
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::Store;
use datafusion::common::ScalarValue;
use parking_lot::{Mutex, MutexGuard};

use point::{Origin, Point};

const RENEWAL_GRACE: Duration = Duration::from_secs(60);

/// What a connection can set, in the order in which to apply them, since `as_of` may need the time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    Catalog,
    Schema,
    TimeZone,
    AsOf,
}

impl Setting {
    pub const ALL: [Self; 4] = [Self::Catalog, Self::Schema, Self::TimeZone, Self::AsOf];

    pub fn name(self) -> &'static str {
        match self {
            Self::Catalog => "catalog",
            Self::Schema => "schema",
            Self::TimeZone => "time_zone",
            Self::AsOf => "as_of",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let canonical = match name {
            "timezone" => "time_zone",
            "search_path" => "schema",
            other => other,
        };
        Self::ALL.into_iter().find(|setting| setting.name() == canonical).ok_or_else(|| {
            Error::invalid(format!("There is no setting {name}. A connection has as_of, schema and TIME ZONE."))
        })
    }
}

#[derive(Clone, Debug, Default)]
struct Settings {
    schema: Option<String>,
    zone: Option<String>,
    as_of: Option<Point>,
}

/// A connection's reads since its last proposal.
#[derive(Clone, Debug, Default)]
pub(crate) struct Uncited {
    /// It needs at most one id more than a proposal can cite, which is enough to tell that there are too many.
    pub ids: Vec<i64>,
    pub last_read_id: Option<i64>,
    /// The server has lost some of them, as in a restart.
    pub has_lost_some: bool,
}

/// What one connection has set.
#[derive(Debug, Default)]
pub struct Session {
    settings: Mutex<Settings>,
    uncited: Mutex<Uncited>,
    /// The old token and the new, if the connection rotated its own, and when.
    renewal: Mutex<Option<(TokenHash, TokenHash, Instant)>>,
    /// It stands for requests that may be of any of a client's connections, so it must remember nothing.
    is_shared: bool,
}

impl Session {
    pub fn shared() -> Self {
        Self { is_shared: true, ..Self::default() }
    }

    /// Takes the place of one that had reads to cite, and is gone.
    pub fn with_lost_reads() -> Self {
        Self { uncited: Mutex::new(Uncited { has_lost_some: true, ..Uncited::default() }), ..Self::default() }
    }

    pub fn has_settings(&self) -> bool {
        let settings = self.settings.lock();
        settings.schema.is_some() || settings.zone.is_some() || settings.as_of.is_some()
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
    session: Arc<Session>,
    settings: Settings,
    /// Whether its reads leave receipts.
    pub(crate) is_recorded: bool,
}

impl Caller {
    pub fn new(principal: Arc<Principal>, session: Arc<Session>) -> Self {
        let settings = session.settings.lock().clone();
        Self { is_recorded: principal.is_agent(), principal, session, settings }
    }

    /// A caller without a connection, for planning SQL again with the schema and the time zone that it was sent with.
    pub(crate) fn with(principal: Arc<Principal>, schema: &str, zone: &str) -> Self {
        let settings = Settings { schema: Some(schema.to_owned()), zone: Some(zone.to_owned()), as_of: None };
        Self { settings, ..Self::new(principal, Arc::default()) }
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
        if self.session.is_shared { Err(Error::new(ErrorKind::Precondition, message)) } else { Ok(()) }
    }

    /// Notes a read for the connection's next proposal.
    pub(crate) fn note_read(&self, read_id: i64) {
        let mut uncited = self.uncited();
        if !self.session.is_shared {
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

    /// The connection's point, or else the present.
    pub(crate) fn point(&self, store: &Store) -> Point {
        self.settings.as_of.unwrap_or_else(|| Point::present(store, &self.principal))
    }

    pub fn latest_commit(&self, store: &Store) -> CommitId {
        self.point(store).commit
    }

    pub(crate) fn is_set_to_the_past(&self) -> bool {
        self.settings.as_of.is_some()
    }

    pub(crate) fn check_can_write(&self) -> Result<()> {
        match self.settings.as_of {
            Some(point) => Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "This connection reads as of commit {}, so writes are refused. RESET as_of, or connect without that option.",
                    point.commit
                ),
            )),
            None => Ok(()),
        }
    }

    pub fn show(&self, setting: Setting) -> Option<String> {
        match setting {
            Setting::Catalog => Some(CATALOG.to_owned()),
            Setting::Schema => Some(self.schema().to_owned()),
            Setting::TimeZone => Some(self.zone().to_owned()),
            Setting::AsOf => self.settings.as_of.map(|point| match point.origin {
                Origin::Time => point.time.to_string(),
                _ => point.commit.to_string(),
            }),
        }
    }

    /// Sets the point for one request, whatever the connection has.
    pub async fn read_as_of(&mut self, store: &Store, point: &str) -> Result<()> {
        self.change(store, Setting::AsOf, Some(point.into())).await
    }

    /// Takes a request's header, which holds unless the connection has set the same itself.
    pub async fn default_to(&mut self, store: &Store, setting: Setting, value: &str) -> Result<()> {
        let is_set = match setting {
            Setting::Catalog => false,
            Setting::Schema => self.settings.schema.is_some(),
            Setting::TimeZone => self.settings.zone.is_some(),
            Setting::AsOf => self.settings.as_of.is_some(),
        };
        if is_set { Ok(()) } else { self.change(store, setting, Some(value.into())).await }
    }

    /// Changes a setting for the connection. No value, or an empty one, resets it.
    pub async fn set_text(&mut self, store: &Store, setting: Setting, value: Option<&str>) -> Result<()> {
        self.set(store, setting, value.filter(|text| !text.is_empty()).map(Into::into)).await
    }

    pub(crate) async fn set(&mut self, store: &Store, setting: Setting, value: Option<ScalarValue>) -> Result<()> {
        let is_reset = value.is_none() || setting == Setting::Catalog;
        self.change(store, setting, value).await?;
        if !is_reset {
            self.check_has_connection(&format!("send {} as a header of each call", setting.name()))?;
        }
        let mut kept = self.session.settings.lock();
        match setting {
            Setting::Catalog => {}
            Setting::Schema => kept.schema.clone_from(&self.settings.schema),
            Setting::TimeZone => kept.zone.clone_from(&self.settings.zone),
            Setting::AsOf => kept.as_of = self.settings.as_of,
        }
        Ok(())
    }

    async fn change(&mut self, store: &Store, setting: Setting, value: Option<ScalarValue>) -> Result<()> {
        let is_empty = |value: &ScalarValue| value.try_as_str() == Some(Some(""));
        if setting == Setting::AsOf && value.as_ref().is_some_and(is_empty) {
            return Err(Error::invalid(
                "as_of is empty. Give a time, a commit or a tag, or leave it out to read the present.",
            ));
        }
        let value = value.filter(|value| !is_empty(value));
        let text = value.as_ref().map(ToString::to_string);
        if matches!(setting, Setting::Schema | Setting::AsOf) {
            store.sharing().catch_up().await?;
        }
        match (setting, text) {
            (Setting::Catalog, name) => name.as_deref().map_or(Ok(()), check_catalog)?,
            (Setting::Schema, Some(name)) if !store.head().definitions.shows_schema(&self.principal, &name) => {
                return Err(Error::not_found(format!("There is no schema {name}.")));
            }
            (Setting::Schema, name) => self.settings.schema = name,
            (Setting::TimeZone, name) => self.settings.zone = name.map(check_zone).transpose()?,
            (Setting::AsOf, _) => {
                self.settings.as_of = match value {
                    Some(value) => Some(Point::of_setting(store, &self.principal, &value, self.zone()).await?),
                    None => None,
                };
            }
        }
        Ok(())
    }
}

pub(crate) fn check_zone(name: String) -> Result<String> {
    match name.parse::<Tz>() {
        _ if name.eq_ignore_ascii_case(UTC) => Ok(UTC.to_owned()),
        Ok(_) => Ok(name),
        Err(_) => Err(Error::invalid(format!("'{name}' is not a time zone. Write it like 'Europe/Oslo' or '+02:00'."))),
    }
}
