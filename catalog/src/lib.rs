//! Storage for asofdb. This crate is internal to the `asofdb` binary and has no stable API.
//!
//! | Module | Job |
//! |---|---|
//! | `store` | One open database, as its writer or a replica, and the way in to everything else |
//! | `log` | The commit log: one order, group commit, commit times, in SQLite or PostgreSQL |
//! | `chain` | The hashes that tie each commit to its rows and to the commit before |
//! | `definitions`, `table`, `column` | What each name meant at each commit |
//! | `access`, `token`, `limits` | Who may do what, and how much |
//! | `register` | Events: the tail, Parquet files, Iceberg metadata and the Delta log |
//! | `state` | Feeds, merging, and the history that scans and lookups read |
//! | `source` | Events and changes in commit order, for feeds, `changes` and subscriptions |
//! | `evolve`, `contract`, `event_ids` | A register's columns through time, its Avro contract, and its retries |
//! | `backup` | A copy of a data folder, brought up to date through the server |
//! | `avro`, `json` | Reading rows in those formats |
//! | `conform`, `intake` | Turn incoming values into a register's columns, or refuse them |
//! | `scan`, `key_set`, `parquet_writer`, `pages`, `folder`, `tiers` | Reading, writing and joining files |
#![doc(hidden)]

mod access;
mod avro;
mod backup;
mod chain;
mod clock;
mod column;
mod conform;
mod contract;
mod definitions;
mod error;
mod event_ids;
mod evolve;
mod folder;
mod ids;
mod intake;
mod json;
mod key_set;
mod limits;
mod log;
mod pages;
mod parquet_writer;
mod register;
mod scan;
mod shared_file;
mod source;
mod state;
mod store;
mod table;
mod tiers;
mod token;

pub use access::{ADMIN, Access, AccessChange, Horizon, Identity, Principal, PrincipalKind, Privilege, Securable};
pub use avro::{AvroReader, AvroSchema, Resolution, SchemaKey};
pub use backup::{BackedUp, BackupFolder, BackupRequest, restore};
pub use clock::{Clock, SystemClock, Timestamp};
pub use column::{Column, ColumnType, SYSTEM_COLUMNS, UTC, query_schema};
pub use conform::{BadValue, bytes_of, conform, has_offset, micros, wall_clock, with_seconds};
pub use contract::{Compatibility, Contract, ContractChange, ContractVersion};
pub use definitions::{Commented, DefinitionChange, Definitions, Erasure, Retirement, Tag};
pub use error::{Error, ErrorKind, Result};
pub use evolve::Rename;
pub use folder::{ADMIN_TOKEN_FILE, IMPORT_FOLDER, Placement, is_database, is_in_use};
pub use ids::{CommitId, FieldId, HistoryId, TableId};
pub use intake::{Completed, Intake};
pub use json::{JsonReader, JsonRow, Misfit, json_texts, plain_number};
pub use key_set::AmongKeys;
pub use limits::{Allowance, Limits, parse_bytes};
pub use log::{CatalogUrl, Change, Commit, CommitEntry, Head, ReadSet, SkippedEvent};
pub use parquet_writer::batch_bytes;
pub use register::{
    Appender, DELTA_FEATURES, Exposure, Published, RegisterScanExec, Rewrite, RowErasure, Rows, WorkerFiles,
    scanned_register,
};
pub use scan::{AsOfExec, relabel};
pub use shared_file::BytesRead;
pub use source::{ChangesScan, Delivery, Feed, FeedLookup, FeedStep, KeepChangesInOrder, Source};
pub use state::{
    Batches, FROM_HORIZON, Found, History, KIND_COLUMN, MergeOptions, ROW_KEY_COLUMN, StateScan, StateTable,
    VERSION_COLUMNS,
};
pub use store::{Follower, News, Store, StoreOptions, Submitted, TableStatus, Tidied, Usage, Verdict};
use table::COMMIT_PROPERTY;
pub use table::{
    Binding, BoundQuery, CATALOG, DEFAULT_SCHEMA, EventId, Freshness, INFORMATION_SCHEMA, Rules, SYSTEM_SCHEMA, Table,
    TableKind, TableName, check_catalog, parse_duration,
};
pub use token::{TokenHash, new_token};
