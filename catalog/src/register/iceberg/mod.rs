//! A register's Iceberg metadata, for outside readers.

pub(crate) mod files;
pub(crate) mod metadata;
mod schema;
pub(crate) mod tags;
