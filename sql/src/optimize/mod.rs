//! From a parsed query to a DataFusion plan whose tables are each fixed at a commit.

pub(crate) mod barrier;
pub(crate) mod distributed_exec;
mod estimate;
pub(crate) mod guards;
mod join_keys;
mod join_order;
mod key_join;
pub(crate) mod key_read;
pub(crate) mod opaque;
pub(crate) mod planner;
mod runaway;
pub(crate) mod running_filters;
pub(crate) mod shared;
pub(crate) mod simplify;
