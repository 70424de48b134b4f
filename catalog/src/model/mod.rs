//! Ids, types, tables, rights, limits and errors. Nothing here does I/O.

pub mod access;
pub mod batch;
pub mod clock;
pub mod column;
pub(crate) mod compaction;
pub mod conform;
pub(crate) mod cores;
pub mod delta_features;
pub mod display;
pub mod document;
pub mod error;
pub mod evolve;
pub mod formats;
pub mod ids;
pub mod json_rows;
pub mod limits;
pub(crate) mod published;
pub mod retention;
pub mod rights;
pub mod scram;
pub mod table;
pub mod text_types;
pub mod token;
pub mod valid_time;
pub(crate) mod value_bytes;
