//! How queries read tables: providers for DataFusion, changes and subscriptions.

pub mod changes;
pub mod key_set;
pub(crate) mod memory;
mod named_keys;
pub mod read_log;
pub mod register;
pub mod state;
pub mod subscription;
pub mod valid;
