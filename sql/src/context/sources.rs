//! What statements know of the sources' followers, and how they reach a source themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use asofdb_catalog::definitions::source::{Pattern, Settings};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::TableName;
use futures::future::BoxFuture;
use tokio::sync::{Notify, watch};

use super::Context;

/// Talks to sources. Only a server has one.
pub trait Connector: Send + Sync {
    /// Connects nowhere.
    fn check_settings(&self, settings: &Settings) -> Result<()>;

    /// Fails, and says what to change, unless the source can be followed, and so can a table of each of `named`. It changes
    /// nothing there.
    fn check<'a>(&self, source: Access<'a>, named: &'a [Pattern], is_new: bool) -> BoxFuture<'a, Result<()>>;

    /// Fails unless it can log in to a database.
    fn reach<'a>(&self, source: Access<'a>) -> BoxFuture<'a, Result<()>>;

    /// Removes all that a database keeps for us. Kafka keeps nothing.
    fn release<'a>(&self, source: Access<'a>) -> BoxFuture<'a, Result<()>>;
}

/// A source with its password.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub settings: &'a Settings,
    pub password: Option<&'a str>,
}

/// How the following of one source stands.
#[derive(Clone, Default)]
pub struct Status {
    /// The commit of the settings that are in force. The follower of earlier ones has ended.
    pub revision: CommitId,
    /// The tables that these settings want have been made, or the first try has failed.
    pub is_surveyed: bool,
    /// All that the source had committed by then is here.
    pub current_at: Timestamp,
    pub lag_bytes: Option<u64>,
    /// Why the last try ended, and when it had begun.
    pub failure: Option<(Instant, Error)>,
    /// When a statement last asked for all that the source has, and up to when that has been done.
    pub awaited_at: Option<Instant>,
    pub settled_at: Option<Instant>,
    /// By their names at the source.
    pub tables: BTreeMap<TableName, TableStatus>,
}

/// What the definitions do not say of one table.
#[derive(Clone, Default)]
pub struct TableStatus {
    /// Why it is left out, or what of it is.
    pub note: Option<String>,
    /// Why it is wanted, and cannot be made or copied.
    pub trouble: Option<String>,
    pub copied_rows: Option<u64>,
    pub estimated_rows: Option<u64>,
}

/// Where statements and followers meet.
#[derive(Default)]
pub struct Sources {
    pub connector: OnceLock<Arc<dyn Connector>>,
    pub statuses: watch::Sender<BTreeMap<String, Status>>,
    /// Told when a source's settings may have changed.
    pub changed: Notify,
}

impl Sources {
    pub(crate) fn connector(&self) -> Result<&Arc<dyn Connector>> {
        self.connector.get().ok_or_else(|| Error::new(ErrorKind::Precondition, "This server follows no sources."))
    }

    pub fn update(&self, source: &str, change: impl FnOnce(&mut Status)) {
        self.statuses.send_modify(|all| all.get_mut(source).map_or((), change));
    }
}

/// How far a source is behind.
pub struct Lag {
    /// `None` until it has been current once.
    pub behind: Option<Duration>,
    pub is_late: bool,
}

impl Context {
    pub(crate) fn lag_of(&self, source: &str, settings: &Settings) -> Lag {
        let known = self.sources.statuses.borrow().get(source).map(|status| status.current_at);
        let current_at = known.unwrap_or_default().max(self.store().sources().progress(source).current_at);
        let micros = self.store().now().0.saturating_sub(current_at.0).max(0).unsigned_abs();
        let behind = (current_at.0 > 0).then(|| Duration::from_micros(micros));
        Lag { behind, is_late: behind.is_none_or(|behind| behind > settings.freshness.duration()) }
    }

    /// The greatest lag of the sources that feed any of `tables`, and a sentence if one is later than its freshness, or one of
    /// them awaits a copy.
    pub(crate) fn lag_behind(&self, tables: &BTreeSet<TableId>) -> (Option<Duration>, Option<String>) {
        let definitions = self.store().head().definitions;
        let sources: BTreeMap<_, _> = tables.iter().flat_map(|table| definitions.sources_feeding(*table)).collect();
        let (mut greatest, mut late) = (None, None);
        for (name, settings) in sources {
            let Lag { behind, is_late } = self.lag_of(name, settings);
            greatest = greatest.max(behind);
            if is_late {
                let lag = behind.map_or("has not caught up yet".to_owned(), |lag| {
                    format!("is {:.1} seconds behind", lag.as_secs_f64())
                });
                let freshness = &settings.freshness.text;
                late = Some(format!(
                    "The source {name} {lag}, and its freshness is {freshness}, so a change there would not show."
                ));
            }
        }
        let register_of = |table: &TableId| definitions.source_of(*table).map_or(*table, |(_, own)| own.register);
        let mut unknown = tables.iter().map(register_of).filter(|register| definitions.awaits_copy(*register));
        let unknown = unknown.find_map(|register| definitions.live(register).ok()).map(|register| {
            format!("{} is not being followed now, so a change at its source would not show.", register.name)
        });
        (greatest, late.or(unknown))
    }

    /// Returns once the follower has taken up the source's present settings.
    pub(crate) async fn until_surveyed(&self, source: &str) {
        let mut statuses = self.sources.statuses.subscribe();
        let Ok(revision) = self.store().head().definitions.source(source).map(|(commit, _)| commit) else { return };
        self.sources.changed.notify_one();
        let is_over = |all: &BTreeMap<String, Status>| {
            all.get(source).is_some_and(|status| status.revision >= revision && status.is_surveyed)
                || self.store().head().definitions.source(source).is_err()
        };
        let _ = statuses.wait_for(is_over).await;
    }

    /// Returns once all that the source has committed is here. It fails if a try that begins after this call does.
    pub(crate) async fn until_current(&self, source: &str) -> Result<()> {
        self.sources.connector()?;
        self.until_surveyed(source).await;
        let (asked, mut statuses) = (Instant::now(), self.sources.statuses.subscribe());
        loop {
            let definitions = self.store().head().definitions;
            let (_, settings) = definitions.source(source)?;
            if settings.is_paused || self.store().sources().is_held(settings) {
                let message = format!("The source {source} is paused. ALTER SOURCE {source} RESUME goes on.");
                return Err(Error::new(ErrorKind::Precondition, message));
            }
            let status = statuses.borrow_and_update().get(source).cloned().unwrap_or_default();
            if status.settled_at >= Some(asked) {
                let mut troubles =
                    status.tables.iter().filter_map(|(name, table)| Some((name, table.trouble.as_ref()?)));
                let Some((name, trouble)) = troubles.next() else { return Ok(()) };
                let message = format!("The table {name} of the source {source} is not followed: {trouble}");
                return Err(Error::new(ErrorKind::Precondition, message));
            }
            if let Some((_, error)) = status.failure.filter(|(began, _)| *began >= asked) {
                return Err(error.context(format!("Cannot follow the source {source}")));
            }
            if status.awaited_at < Some(asked) {
                self.sources.update(source, |status| status.awaited_at = Some(Instant::now()));
            }
            statuses.changed().await.map_err(|_| Error::stopping())?;
        }
    }
}
