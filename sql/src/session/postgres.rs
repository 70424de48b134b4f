//! PostgreSQL's settings that drivers set or ask for. Only a connection by its protocol has them.

use std::collections::BTreeMap;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{CATALOG, parse_duration};

/// Tools choose their queries of `pg_catalog` by it.
pub const SERVER_VERSION: &str = "16.0";
pub(crate) const ISOLATION: &str = "transaction_isolation";
pub(crate) const READ_ONLY: &str = "transaction_read_only";
pub(crate) const DEFAULT_ISOLATION: &str = "default_transaction_isolation";
pub(crate) const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
/// As the client named it, with any point. Tools connect again to the name that the catalog gives.
pub(crate) const DATABASE: &str = "database";
const TIMEOUT: &str = "statement_timeout";

enum Takes {
    /// It changes no answer.
    Anything,
    /// Answers come in one form only. These are the ways to begin asking for it.
    Only(&'static [&'static str]),
    Flag,
    Level,
    Time,
}

use Takes::{Anything, Flag, Level, Only, Time};

const ON: &[&str] = &["on", "true", "yes", "1"];
const OFF: &[&str] = &["off", "false", "no", "0"];
const LEVELS: [&str; 4] = ["read uncommitted", "read committed", "repeatable read", "serializable"];

/// Each with its default.
const ALL: [(&str, &str, Takes); 35] = [
    ("application_name", "", Anything),
    ("backend_pid", "0", Only(&[])),
    ("bytea_output", "hex", Only(&["hex"])),
    ("client_encoding", "UTF8", Only(&["utf8", "utf-8", "unicode", "sql_ascii"])),
    ("client_min_messages", "notice", Anything),
    (DATABASE, CATALOG, Only(&[])),
    ("DateStyle", "ISO, MDY", Only(&["iso"])),
    (DEFAULT_ISOLATION, "read committed", Level),
    (DEFAULT_READ_ONLY, "off", Flag),
    ("enable_seqscan", "on", Anything),
    ("extra_float_digits", "1", Anything),
    ("geqo", "on", Anything),
    ("idle_in_transaction_session_timeout", "0", Anything),
    ("in_hot_standby", "off", Only(&[])),
    ("integer_datetimes", "on", Only(&[])),
    ("IntervalStyle", "postgres", Only(&["postgres"])),
    ("is_superuser", "off", Only(&[])),
    ("jit", "off", Anything),
    ("lc_collate", "C", Only(&[])),
    ("lc_ctype", "C", Only(&[])),
    ("lc_messages", "C", Anything),
    ("lc_monetary", "C", Anything),
    ("lock_timeout", "0", Anything),
    ("max_identifier_length", "255", Only(&[])),
    ("max_index_keys", "32", Only(&[])),
    ("role", "none", Only(&["none"])),
    ("server_encoding", "UTF8", Only(&[])),
    ("server_version", SERVER_VERSION, Only(&[])),
    ("server_version_num", "160000", Only(&[])),
    ("session_authorization", "", Only(&[])),
    ("standard_conforming_strings", "on", Only(ON)),
    (TIMEOUT, "0", Time),
    (ISOLATION, "read committed", Only(&[])),
    (READ_ONLY, "off", Only(&[])),
    ("work_mem", "4MB", Anything),
];

/// Those that differ from their defaults.
#[derive(Clone, Debug, Default)]
pub(crate) struct PostgresSettings(BTreeMap<&'static str, String>);

fn entry(name: &str) -> Option<&'static (&'static str, &'static str, Takes)> {
    ALL.iter().find(|(own, ..)| own.eq_ignore_ascii_case(name))
}

/// A number alone counts milliseconds, and 0 is no limit.
fn time_limit(text: &str) -> Result<Option<Duration>> {
    let limit = text.parse().map(Duration::from_millis).or_else(|_| parse_duration(TIMEOUT, text))?;
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}

impl PostgresSettings {
    /// The name as PostgreSQL spells it.
    pub(crate) fn known(name: &str) -> Option<&'static str> {
        entry(name).map(|(name, ..)| *name)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        entry(name).map(|(name, default, _)| self.0.get(name).map_or(*default, String::as_str))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        ALL.iter().filter_map(|(name, ..)| Some((*name, self.get(name)?)))
    }

    /// Also of one that no client can set.
    pub(crate) fn put(&mut self, name: &'static str, value: &str) {
        self.0.insert(name, value.to_owned());
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (name, default, takes) = entry(name).ok_or_else(|| Error::internal("A setting is not known."))?;
        let word = value.trim_matches([' ', '\'']).to_lowercase();
        let kept = match takes {
            Anything => value,
            Only(spellings) if spellings.iter().any(|own| word.split([',', ' ']).next() == Some(own)) => default,
            Flag if ON.contains(&&*word) => "on",
            Flag if OFF.contains(&&*word) => "off",
            Level if LEVELS.contains(&&*word) => &word,
            Time => time_limit(&word).map(|_| &word)?,
            Only([]) => return Err(Error::invalid(format!("{name} cannot be set."))),
            Only(_) => return Err(Error::unsupported(format!("{name} can only be {default}, and not {value}."))),
            Flag | Level => return Err(Error::invalid(format!("{name} cannot be '{value}'."))),
        };
        self.put(name, kept);
        Ok(())
    }

    pub(crate) fn statement_timeout(&self) -> Option<Duration> {
        time_limit(self.0.get(TIMEOUT)?).ok()?
    }
}
