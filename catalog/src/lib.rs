//! Storage for asofdb: the commit log, registers and state. Start at [`store::Store`].
//!
//! This crate is internal to the `asofdb` binary and has no stable API. `docs/architecture.md` has the map of its
//! folders.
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
