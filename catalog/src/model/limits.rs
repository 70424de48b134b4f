//! Every limit, its default, and how `--memory` is shared out.

use std::time::Duration;

use super::clock::Timestamp;
use super::error::{Error, Result};
use super::rights::Principal;
use super::table::parse_duration;

const MIB: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);
/// A century, which can still be added to any instant.
const TIME_CEILING: Duration = Duration::from_secs(100 * 365 * 86_400);
const AGENT_PREFIX: &str = "agent-";
/// What the stack of a thread is known to hold.
const STATEMENT_DEPTH_CEILING: usize = 2_500;

/// What one principal may use.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub statement_bytes: usize,
    /// Operators and brackets on the deepest path through a statement.
    pub statement_depth: usize,
    /// Table references in one statement, those inside its views included.
    pub statement_tables: usize,
    pub parameter_bytes: usize,
    pub run_time: Duration,
    /// Of one query. Agents also share this much among them all.
    pub query_memory: usize,
    /// That run at once. More wait their turn.
    pub queries: usize,
    pub subscriptions: usize,
    /// Of each kind: handshakes, prepared statements, unread tickets and waiting queries.
    pub handles: usize,
    pub connections: usize,
    /// That are open.
    pub proposals: usize,
}

/// Every size and time that bounds the server's work.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Of each person and each module.
    pub people: Allowance,
    pub agents: Allowance,
    /// To Flight SQL and PostgreSQL's protocol, of all principals together.
    pub server_connections: usize,
    pub http_connections: usize,
    pub connection_idle: Duration,
    /// How long a connection may stay open before it shows a token.
    pub login_time: Duration,
    pub handle_idle: Duration,
    /// How long a transaction that is pinned to a commit may wait for its next statement.
    pub transaction_idle: Duration,
    pub ticket_age: Duration,
    /// One inbound Flight message.
    pub message_bytes: usize,
    /// How long running requests may go on after a signal to stop.
    pub shutdown_grace: Duration,
    pub heartbeat: Duration,
    /// How long outside readers can go on with an Iceberg snapshot that has been replaced.
    pub grace_period: Duration,
    /// How long a read can be cited, and how much disk one agent's reads may take meanwhile.
    pub citable_time: Duration,
    pub citable_bytes: usize,
    /// How long after it was last heard from a writer may be replaced, and a replica's files removed.
    pub lease_time: Duration,
    /// On disk, for copies of a remote warehouse's files.
    pub cache_bytes: usize,
    /// A scan of fewer rows is not spread over workers.
    pub spread_rows: usize,
    /// Beyond this, reads wait for their receipts to be written.
    pub unwritten_receipt_bytes_max: usize,

    /// What all subscriptions whose clients have stopped reading may hold.
    pub stalled_subscription_bytes_max: usize,
    /// Sorts, joins and aggregations of all queries together. Beyond it they spill or fail.
    pub query_memory_bytes: usize,
    /// Decoded blocks of state history, for lookups and merges.
    pub block_cache_bytes: usize,
    /// Parquet footers for scans, of registers and again of state history.
    pub footer_cache_bytes: usize,
    /// Unpublished rows of all registers. Beyond it the largest tail is published early.
    pub tail_bytes_max: usize,
    /// A write up to this size is stored in the catalog. A larger one is staged as Parquet.
    pub inline_bytes_max: usize,
    /// The rows of a source that are converted at once. As much again may wait for its commit.
    pub source_chunk_bytes: usize,
    /// Of one large write. More go to disk.
    pub pending_ids_max: usize,
    pub row_group_bytes_max: usize,
    pub file_bytes_max: u64,
    /// A register's files below this size are compacted, up to four times as much at once.
    pub small_file_bytes: u64,
    /// Records that one state table sorts and merges at a time.
    pub merge_chunk_bytes: usize,
    /// What one step of a feed or a merge may allocate beyond a few copies of its input. A larger step is done in parts.
    pub step_bytes_max: usize,
    /// How many may run at once, of each: merges that read files, large sorts of changes, and Paimon publishes.
    pub bulk_jobs_max: usize,
    /// Changes up to this size are sorted in memory. More go to disk, in parts of `sort_part_bytes`.
    pub small_sort_bytes_max: usize,
    pub sort_part_bytes: usize,
    /// A subscription sends a commit whole, up to this size.
    pub delivery_bytes_max: usize,
    /// History of all state tables that is not in a file yet.
    pub recent_history_bytes_max: usize,
    /// An epoch is not sealed before it has this many versions.
    pub epoch_rows_min: usize,
    pub block_rows_max: usize,
}

/// A limit that users can set.
enum Setting<'a> {
    Bytes(&'a mut usize),
    Count(&'a mut usize),
    Time(&'a mut Duration),
}

impl Allowance {
    fn settings(&mut self) -> [(&'static str, Setting<'_>); 11] {
        [
            ("statement-bytes", Setting::Bytes(&mut self.statement_bytes)),
            ("statement-depth", Setting::Count(&mut self.statement_depth)),
            ("statement-tables", Setting::Count(&mut self.statement_tables)),
            ("parameter-bytes", Setting::Bytes(&mut self.parameter_bytes)),
            ("run-time", Setting::Time(&mut self.run_time)),
            ("query-memory", Setting::Bytes(&mut self.query_memory)),
            ("queries", Setting::Count(&mut self.queries)),
            ("subscriptions", Setting::Count(&mut self.subscriptions)),
            ("handles", Setting::Count(&mut self.handles)),
            ("connections", Setting::Count(&mut self.connections)),
            ("proposals", Setting::Count(&mut self.proposals)),
        ]
    }

    /// For a stored query, which must stay readable whatever the limits have become.
    pub fn widest() -> Self {
        let people = Limits::for_memory(Limits::MEMORY_BYTES_MIN).people;
        Self { statement_bytes: usize::MAX, statement_tables: usize::MAX, ..people }
    }
}

impl Limits {
    pub const MEMORY_BYTES_MIN: usize = 64 * MIB;
    pub const PARAMETERS_MAX: usize = 65_535;
    /// A larger read cannot be cited.
    pub const KEPT_BYTES_MAX: usize = 32 * MIB;
    /// Also of an Avro block, after decompression.
    pub const ROW_BYTES_MAX: usize = 64 * MIB;
    pub const CITED_READS_MAX: usize = 1_000;

    pub fn for_memory(bytes: usize) -> Self {
        Self {
            people: Allowance {
                statement_bytes: 16 * MIB,
                statement_depth: STATEMENT_DEPTH_CEILING,
                statement_tables: 1_000,
                parameter_bytes: 256 * MIB,
                run_time: 30 * MINUTE,
                query_memory: bytes / 8 * 3,
                queries: 64,
                subscriptions: 256,
                handles: 10_000,
                connections: 512,
                proposals: 10_000,
            },
            agents: Allowance {
                statement_bytes: MIB,
                statement_depth: 500,
                statement_tables: 100,
                parameter_bytes: MIB,
                run_time: Duration::from_secs(30),
                query_memory: (bytes / 8).max(12 * MIB),
                queries: 4,
                subscriptions: 16,
                handles: 256,
                connections: 128,
                proposals: 1_000,
            },
            server_connections: 700,
            http_connections: 100,
            connection_idle: 24 * 60 * MINUTE,
            login_time: Duration::from_secs(30),
            handle_idle: 24 * 60 * MINUTE,
            transaction_idle: 5 * MINUTE,
            ticket_age: 10 * MINUTE,
            message_bytes: 256 * MIB,
            shutdown_grace: Duration::from_secs(5),
            heartbeat: Duration::from_secs(1),
            grace_period: 60 * MINUTE,
            citable_time: 60 * MINUTE,
            citable_bytes: 1024 * MIB,
            lease_time: Duration::from_secs(10),
            cache_bytes: 16 * 1024 * MIB,
            spread_rows: 1_000_000,
            unwritten_receipt_bytes_max: (bytes / 64).min(16 * MIB),

            stalled_subscription_bytes_max: (bytes / 8).max(32 * MIB),
            query_memory_bytes: bytes / 2,
            block_cache_bytes: bytes / 5,
            footer_cache_bytes: bytes / 64,
            tail_bytes_max: (bytes / 32).min(64 * MIB),
            inline_bytes_max: MIB,
            source_chunk_bytes: (bytes / 64).min(16 * MIB),
            pending_ids_max: (bytes / 2048).min(MIB),
            row_group_bytes_max: (bytes / 64).min(64 * MIB),
            file_bytes_max: 256 << 20,
            small_file_bytes: 64 << 20,
            merge_chunk_bytes: (bytes / 16).min(256 * MIB),
            step_bytes_max: (bytes / 16).clamp(8 * MIB, 128 * MIB),
            bulk_jobs_max: 2,
            small_sort_bytes_max: MIB,
            sort_part_bytes: (bytes / 48).min(64 * MIB),
            delivery_bytes_max: 3 * MIB,
            recent_history_bytes_max: (bytes / 32).min(128 * MIB),
            epoch_rows_min: 128 * 1024,
            block_rows_max: 1024,
        }
    }

    /// What was replaced before this has had its grace period.
    pub(crate) fn grace_start(&self, now: Timestamp) -> Timestamp {
        Timestamp(now.0.saturating_sub_unsigned(self.grace_period.as_micros() as u64))
    }

    pub fn of(&self, principal: &Principal) -> &Allowance {
        if principal.is_agent() { &self.agents } else { &self.people }
    }

    fn settings(&mut self) -> Vec<(String, Setting<'_>)> {
        let whole_server = [
            ("server-connections", Setting::Count(&mut self.server_connections)),
            ("http-connections", Setting::Count(&mut self.http_connections)),
            ("connection-idle", Setting::Time(&mut self.connection_idle)),
            ("login-time", Setting::Time(&mut self.login_time)),
            ("handle-idle", Setting::Time(&mut self.handle_idle)),
            ("transaction-idle", Setting::Time(&mut self.transaction_idle)),
            ("ticket-age", Setting::Time(&mut self.ticket_age)),
            ("message-bytes", Setting::Bytes(&mut self.message_bytes)),
            ("shutdown-grace", Setting::Time(&mut self.shutdown_grace)),
            ("heartbeat", Setting::Time(&mut self.heartbeat)),
            ("grace-period", Setting::Time(&mut self.grace_period)),
            ("citable-time", Setting::Time(&mut self.citable_time)),
            ("citable-bytes", Setting::Bytes(&mut self.citable_bytes)),
            ("lease-time", Setting::Time(&mut self.lease_time)),
            ("cache-bytes", Setting::Bytes(&mut self.cache_bytes)),
            ("spread-rows", Setting::Count(&mut self.spread_rows)),
        ];
        let plain =
            self.people.settings().into_iter().chain(whole_server).map(|(name, setting)| (name.to_owned(), setting));
        plain.chain(self.agents.settings().map(|(name, setting)| (format!("{AGENT_PREFIX}{name}"), setting))).collect()
    }

    /// The name, the value and the unit of each limit that can be set.
    pub fn list(&self) -> Vec<(String, f64, &'static str)> {
        let describe = |(name, setting): (String, Setting)| match setting {
            Setting::Bytes(bytes) => (name, *bytes as f64, "bytes"),
            Setting::Count(count) => (name, *count as f64, "count"),
            Setting::Time(time) => (name, time.as_secs_f64(), "seconds"),
        };
        self.clone().settings().into_iter().map(describe).collect()
    }

    /// Takes `name=value`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let (name, text) =
            assignment.split_once('=').map_or((assignment, ""), |(name, text)| (name.trim(), text.trim()));
        let mut settings = self.settings();
        let Some(place) = settings.iter().position(|(known, _)| known == name) else {
            let names: Vec<String> = settings.into_iter().map(|(name, _)| name).collect();
            return Err(Error::invalid(format!("There is no limit '{name}'. There are {}.", names.join(", "))));
        };
        let ceiling = if name.ends_with("statement-depth") { STATEMENT_DEPTH_CEILING } else { 1 << 24 };
        let wrong = |form: &str| Error::invalid(format!("The limit {name} takes {form}, not '{text}'."));
        match settings.swap_remove(place).1 {
            Setting::Bytes(bytes) => *bytes = parse_bytes(text).ok_or_else(|| wrong("a size such as 512MiB"))?,
            Setting::Time(time) => {
                *time = parse_duration(name, text).map_err(|_| wrong("a time such as 30s or 10min"))?.min(TIME_CEILING)
            }
            Setting::Count(count) => {
                let number = text.parse().ok().filter(|number| (1..=ceiling).contains(number));
                *count = number.ok_or_else(|| wrong(&format!("a whole number from 1 to {ceiling}")))?;
            }
        }
        Ok(())
    }

    /// Makes a few rows do what otherwise takes millions: stage, spill, split and seal.
    pub fn shrunk_for_tests(self) -> Self {
        Self {
            block_cache_bytes: 16 << 10,
            tail_bytes_max: 4 << 10,
            inline_bytes_max: 600,
            source_chunk_bytes: 8 << 10,
            pending_ids_max: 8,
            row_group_bytes_max: 400,
            file_bytes_max: 500,
            small_file_bytes: 8 << 10,
            merge_chunk_bytes: 1 << 10,
            step_bytes_max: 256 << 10,
            recent_history_bytes_max: 6 << 10,
            small_sort_bytes_max: 600,
            sort_part_bytes: 600,
            epoch_rows_min: 16,
            block_rows_max: 4,
            ..self
        }
    }
}

/// Reads a size such as `512MiB` or `4GB`. It is at least one byte.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let scale = match unit.to_lowercase().as_str() {
        "" | "b" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "k" | "kib" => 1024_f64,
        "m" | "mib" => 1024_f64.powi(2),
        "g" | "gib" => 1024_f64.powi(3),
        "t" | "tib" => 1024_f64.powi(4),
        _ => return None,
    };
    Some((number.trim().parse::<f64>().ok()? * scale) as usize).filter(|bytes| *bytes > 0)
}
