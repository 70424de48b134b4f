//! Writing Parquet files.

pub(crate) mod encoding;
pub mod writer;
