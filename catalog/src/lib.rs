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

pub mod avro;
pub mod backup;
pub mod commit;
pub mod definitions;
pub mod disk;
pub mod json;
pub mod log;
pub mod model;
pub mod parquet;
pub mod register;
pub mod scan;
pub mod state;
pub mod store;
