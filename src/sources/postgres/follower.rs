//! Follows one PostgreSQL, until something fails.
//!
//! Replication says nothing of many changes to a table, so the follower goes in rounds. Each notes the end of the source's log,
//! surveys its catalog, takes the stream up to that end, and then acts on what the survey found. A table whose rows changed unseen
//! is not known from the last round that found it unchanged, until a copy records the difference.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::table::TableName;
use asofdb_sql::context::sources::Access;
use futures::FutureExt;
use tokio::time::timeout;

use super::connection::Connection;
use super::pgoutput::{Lsn, Stamp};
use super::place::Place;
use super::slot::{self, Slot};
use super::stream::Stream;
use super::tables::Finding;
use super::{LONG_PATIENCE, PATIENCE};
use crate::sources::target::{Target, until_awaited};

const ROUND_EVERY: Duration = Duration::from_secs(1);
/// The pause after a survey is at least this many times as long as that took, to spare a source with many tables.
const PAUSE_FOR_SURVEY: u32 = 20;
/// How often the position is stored while only other tables change, so that the source can free its log.
const STORE_EVERY: Duration = Duration::from_secs(5);
/// A transaction that was committed without waiting for the disk is not sent until the log is flushed. This commit waits.
const FLUSH: &str = "SET LOCAL synchronous_commit = local;
    SELECT pg_logical_emit_message(true, 'asofdb', '') WHERE pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn()";

pub(super) struct Follower {
    pub target: Target,
    password: Option<String>,
    /// For surveys and publications.
    pub control: Connection,
    /// Every transaction that committed before this has been taken.
    pub reached: Lsn,
    pub last: Option<Stamp>,
    /// A copy is due, and waits for the transactions before this one.
    pub copy_waits_for: Option<String>,
    /// There are commits since the last round that found all tables unchanged.
    pub has_unchecked: bool,
    /// Why a table could not be copied, and when.
    pub troubles: BTreeMap<TableName, (Error, Instant)>,
    /// The registers for which the arriving transaction has handed over rows.
    pub under_way: BTreeSet<TableId>,
    stored_at: Instant,
}

pub(crate) async fn follow(target: Target) -> Result<Infallible> {
    let password = target.store().sources().password(&target.settings)?;
    let control =
        Connection::open(Access { settings: &target.settings, password: password.as_deref() }, false, PATIENCE).await?;
    let (troubles, stored_at) = (BTreeMap::new(), Instant::now());
    let mut follower = Follower {
        target,
        password,
        control,
        reached: Lsn(0),
        last: None,
        copy_waits_for: None,
        has_unchecked: true,
        troubles,
        under_way: BTreeSet::new(),
        stored_at,
    };
    follower.find_place().boxed().await?;
    // A crash may have come between a register's new columns and those of its state table.
    for (name, _) in follower.followed() {
        follower.derive(&name).await?;
    }
    let mut stream = follower.stream_when_free().await?;
    follower.target.report(|status| status.failure = None);
    loop {
        stream = follower.round(stream).boxed().await?;
    }
}

impl Follower {
    pub(super) fn access(&self) -> Access<'_> {
        Access { settings: &self.target.settings, password: self.password.as_deref() }
    }

    async fn end_of_log(&mut self) -> Result<Lsn> {
        self.control.value("SELECT pg_current_wal_flush_lsn()").await?.parse()
    }

    /// Makes sure that the slot has all that came after our position. It begins elsewhere only if every table awaits a copy.
    async fn find_place(&mut self) -> Result<()> {
        let (settings, definitions, name) =
            (self.target.settings.clone(), self.target.definitions(), self.target.name.clone());
        slot::end_copies(&mut self.control, &settings).await;
        self.until_free().await?;
        let (slot, end) = (slot::inspect(&mut self.control, &settings).await?, self.end_of_log().await?);
        let mut is_restored = false;
        let why = match (&slot, self.target.position.parse::<Place>()) {
            (Slot::Kept(confirmed), Ok(Place { reached, last })) if *confirmed <= reached => {
                let unconfirmed = last.filter(|last| last.commit_at >= *confirmed);
                is_restored = match unconfirmed {
                    _ if reached > end => true,
                    Some(last) => !self.finds(last).await?,
                    None => false,
                };
                if !is_restored {
                    // The stretch after it had nothing for us, but a restored source may have filled that.
                    (self.reached, self.last) = (unconfirmed.map_or(*confirmed, |own| Lsn(own.commit_at.0 + 1)), last);
                    return self.store_position().await;
                }
                "lacks what we have read, as if the source had been restored"
            }
            (Slot::Kept(_), _) => {
                "has been read past our position, by another server or before our backup was restored"
            }
            (Slot::Lost(why), _) => why,
        };
        if self.followed().iter().any(|(_, followed)| !definitions.awaits_copy(followed.register)) {
            let message = format!(
                "Its slot {} {why}, so changes are missing. ALTER SOURCE {name} COPY AGAIN records the difference, and goes on.",
                slot::name(&settings)
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        self.reached = match slot {
            Slot::Kept(_) if is_restored => end,
            Slot::Kept(confirmed) => confirmed,
            Slot::Lost(_) => {
                slot::drop_slot(&mut self.control, &settings).await?;
                slot::create_publications(&mut self.control, &settings).await?;
                // The statement that made the source waits for its tables, and need not wait for the slot.
                self.survey().await?;
                slot::create(&mut Connection::open(self.access(), false, LONG_PATIENCE).await?, &settings).await?
            }
        };
        self.store_position().await
    }

    pub(super) fn position(&self) -> String {
        Place { reached: self.reached, last: self.last }.to_string()
    }

    async fn store_position(&mut self) -> Result<()> {
        self.stored_at = Instant::now();
        self.target.submit((Vec::new(), 0), self.position()).await?;
        self.target.drain().await
    }

    pub(super) fn report_lag(&self, end: Lsn) {
        let (current_at, lag_bytes) = (self.target.current_at, Some(end.0.saturating_sub(self.reached.0)));
        self.target.report(|status| (status.current_at, status.lag_bytes) = (current_at, lag_bytes));
    }

    async fn round(&mut self, mut stream: Stream) -> Result<Stream> {
        let (began, began_at, engine, name) =
            (Instant::now(), self.target.store().now(), self.target.engine.clone(), self.target.name.clone());
        let (awaited_at, settled_at) = engine
            .sources()
            .statuses
            .borrow()
            .get(&name)
            .map(|own| (own.awaited_at, own.settled_at))
            .unwrap_or_default();
        let is_awaited = awaited_at > settled_at;
        if is_awaited {
            self.control.run(FLUSH).await?;
        }
        let (end, survey) = (self.end_of_log().await?, self.survey().await?);
        let pause =
            ROUND_EVERY.min(self.target.settings.freshness.duration() / 4).max(began.elapsed() * PAUSE_FOR_SURVEY);
        stream.routes.clear();

        let (definitions, mut findings) = (self.target.definitions(), Vec::new());
        for (name, followed) in self.followed() {
            findings.extend(self.finding(&survey, &name, &followed).await?.map(|finding| (name, followed, finding)));
        }
        let mut doubted = findings.iter().filter(|(.., finding)| !matches!(finding, Finding::Changed(_, None)));
        self.target.is_checked = doubted.all(|(_, followed, _)| definitions.awaits_copy(followed.register));
        self.stream_to(&mut stream, end).await?;
        self.target.current_at = self.target.current_at.max(began_at);
        let is_due = self.stored_at.elapsed() > STORE_EVERY && self.target.position != self.position();
        if is_due || (self.has_unchecked && self.target.is_checked) {
            self.has_unchecked &= !self.target.is_checked;
            self.store_position().await?;
        }
        self.target.is_checked = false;
        self.target.drain().await?;

        let (definitions, mut is_settled) = (self.target.definitions(), true);
        for (table, followed, finding) in findings {
            // If the stream has changed the table meanwhile, the next round looks again.
            match definitions.source_table(&name, &table).is_some_and(|now| Arc::ptr_eq(now, &followed)) {
                true => self.act_on(&table, &followed, finding).await?,
                false => is_settled = false,
            }
        }
        stream.routes.clear();
        self.report_lag(end);
        let due = self.due_copies(awaited_at.filter(|_| is_awaited)).await?;
        if due.is_empty() {
            self.copy_waits_for = None;
        } else if self.can_copy_at_once().await? {
            self.copy(stream, due).boxed().await?;
            return self.stream_when_free().await;
        }
        if is_settled && is_awaited && self.copy_waits_for.is_none() {
            self.target.report(|status| status.settled_at = Some(began));
        }
        let rest = timeout(if is_settled { pause } else { Duration::ZERO }, until_awaited(&engine, &name, began));
        self.stream_until(&mut stream, rest.map(drop)).await.map(|()| stream)
    }

    async fn stream_when_free(&mut self) -> Result<Stream> {
        self.until_free().await?;
        self.open_stream(self.reached, true).await
    }

    /// The source may not have noticed yet that the last stream has ended.
    async fn until_free(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT FROM pg_replication_slots WHERE slot_name = '{}' AND active",
            slot::name(&self.target.settings)
        );
        let began = Instant::now();
        while began.elapsed() < ROUND_EVERY && !self.control.rows(&sql).await?.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}
