//! The logins and refusals that wait to be written to `system.access_log`.
//!
//! They are committed seldom, as a commit for each would let a stranger fill the log of commits. Equal ones are counted in
//! one row, and a principal's refusals lose their texts once there are too many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::store::Store;
use asofdb_catalog::store::open::Usage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::journal::{Journal, Noted};
use crate::parse::kind::StatementKind;

const FILE: &str = "access.jsonl";
const SQL_BYTES_MAX: usize = 2 << 10;
const MESSAGE_BYTES_MAX: usize = 512;
/// For each principal in each `PERIOD`.
const TEXTS_MAX: usize = 100;
const PERIOD: Duration = Duration::from_secs(3600);

/// What happened, however often.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Happening {
    pub event: String,
    pub principal: Option<String>,
    pub verified_identity: Option<String>,
    pub kind: String,
    pub sql: Option<String>,
    pub message: Option<String>,
}

/// A row of `system.access_log`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogRow {
    /// Of the first time. No two rows that waited here have the same.
    pub occurred_at: Timestamp,
    #[serde(flatten)]
    pub what: Happening,
    pub count: i64,
    pub changed_commit: Option<CommitId>,
}

impl Noted for LogRow {
    fn key(&self) -> i64 {
        self.occurred_at.0
    }
}

struct Waiting {
    journal: Journal<LogRow>,
    /// The keys of the rows that can still count more.
    open: HashMap<Happening, i64>,
    last_key: i64,
    since: Option<Instant>,
    period_began: Instant,
    texts: HashMap<Option<String>, usize>,
}

pub(crate) struct AccessLog {
    store: Arc<Store>,
    waiting: Mutex<Waiting>,
}

fn start_of(text: &str, bytes_max: usize) -> Option<String> {
    let end = if text.len() > bytes_max { "…" } else { "" };
    Some(format!("{}{end}", &text[..text.floor_char_boundary(bytes_max)]))
}

fn unwritten(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, format!("The server cannot use {FILE}: {}.", cause.kind()))
}

impl Happening {
    fn new(event: &str, principal: &Principal, kind: &str) -> Self {
        Self {
            event: event.to_owned(),
            principal: Some(principal.name().to_owned()),
            verified_identity: principal.sign_on.as_ref().map(|own| own.verified.clone()),
            kind: kind.to_owned(),
            ..Self::default()
        }
    }
}

impl AccessLog {
    pub(super) fn new(store: Arc<Store>) -> Result<Self> {
        let journal = Journal::<LogRow>::open(store.folder().join(FILE)).map_err(unwritten)?;
        let last = journal.rows().last().map(Noted::key);
        let (since, period_began, (open, texts)) = (last.map(|_| Instant::now()), Instant::now(), Default::default());
        let waiting = Waiting { journal, open, last_key: last.unwrap_or_default(), since, period_began, texts };
        Ok(Self { store, waiting: Mutex::new(waiting) })
    }

    /// A replica cannot commit, and an import's commits are those of its files alone.
    pub(crate) fn is_kept(&self) -> bool {
        matches!(self.store.usage(), Usage::Serve | Usage::Standby)
    }

    /// `way` is the way in.
    pub(crate) fn note_login(&self, principal: &Principal, way: &str) {
        self.note(Happening::new("login", principal, way), false);
    }

    /// A name that is nobody's is left out, as it may be a token in the wrong field.
    pub(crate) fn note_failed_login(&self, name: Option<&str>, way: &str, error: &Error) {
        let principal = name.filter(|name| self.store.head().definitions.access().find(name).is_some());
        let (event, message) = ("failed_login".to_owned(), start_of(&error.to_string(), MESSAGE_BYTES_MAX));
        let message = message.filter(|_| principal == name);
        self.note(
            Happening {
                event,
                principal: principal.map(str::to_owned),
                kind: way.to_owned(),
                message,
                ..Happening::default()
            },
            true,
        );
    }

    /// It does nothing unless the error is for lack of a right.
    pub(crate) fn note_refusal(&self, principal: &Principal, kind: &str, sql: impl FnOnce() -> String, error: &Error) {
        if error.is_refusal() && principal.horizon.is_none() {
            let (sql, message) = (start_of(&sql(), SQL_BYTES_MAX), start_of(&error.to_string(), MESSAGE_BYTES_MAX));
            self.note(Happening { sql, message, ..Happening::new("refusal", principal, kind) }, true);
        }
    }

    /// For rows that leave by a way that has no receipt.
    pub(crate) fn note_use(&self, event: &str, principal: &Principal, kind: StatementKind, sql: &str) {
        self.note(
            Happening { sql: start_of(sql, SQL_BYTES_MAX), ..Happening::new(event, principal, kind.name()) },
            true,
        );
    }

    fn note(&self, mut what: Happening, can_flood: bool) {
        let waiting = &mut *self.waiting.lock();
        if waiting.period_began.elapsed() > PERIOD {
            (waiting.period_began, waiting.texts) = (Instant::now(), HashMap::new());
        }
        if can_flood && !waiting.open.contains_key(&what) {
            let texts = waiting.texts.entry(what.principal.clone()).or_default();
            *texts += 1;
            if *texts > TEXTS_MAX {
                (what.sql, what.message) = (None, Some("There were too many to keep their texts.".to_owned()));
            } else if !self.is_kept() {
                tracing::warn!("{}: {:?}", what.event, what.message.as_deref().unwrap_or_default());
            }
        }
        if let Some(key) = waiting.open.get(&what).copied() {
            waiting.journal.change(key..=key, |row| row.count += 1);
        } else if self.is_kept() {
            waiting.last_key = self.store.now().0.max(waiting.last_key + 1);
            waiting.since.get_or_insert_with(Instant::now);
            waiting.open.insert(what.clone(), waiting.last_key);
            // With a full disk it stays in memory, so that an admin can still log in.
            let _ = waiting.journal.add(&LogRow {
                occurred_at: Timestamp(waiting.last_key),
                what,
                count: 1,
                changed_commit: None,
            });
        }
    }

    /// How many rows wait, and for how long the first has.
    pub(crate) fn backlog(&self) -> (usize, Duration) {
        let waiting = self.waiting.lock();
        (waiting.journal.rows().len(), waiting.since.map_or(Duration::ZERO, |since| since.elapsed()))
    }

    pub(crate) fn has_statements(&self) -> bool {
        self.waiting.lock().journal.rows().any(|row| row.what.sql.is_some())
    }

    /// The rows that wait. They count no more.
    pub(crate) fn close_rows(&self) -> Vec<LogRow> {
        let mut waiting = self.waiting.lock();
        waiting.open.clear();
        waiting.journal.rows().cloned().collect()
    }

    /// Forgets the rows that are committed, and stores the counts of the others.
    pub(crate) fn save_without(&self, committed: &[LogRow]) -> Result<()> {
        let waiting = &mut *self.waiting.lock();
        waiting.journal.remove(committed);
        if !committed.is_empty() {
            waiting.since = (waiting.journal.rows().len() > 0).then(Instant::now);
        }
        waiting.journal.save().map_err(unwritten)
    }
}
