//! From a parsed query to a DataFusion plan whose tables are each fixed at a commit.

mod barrier;
mod bind;
mod changes;
mod estimate;
mod guards;
mod join_keys;
mod join_order;
mod opaque;
mod planner;
mod references;
mod relation;
mod runaway;
mod running_filters;
mod shared;
mod simplify;
mod system;
mod view;

pub(crate) use barrier::{Barrier, BarrierExec, filtered};
pub(crate) use bind::{Binder, Footprint, Purpose, Rerun, Scope};
pub(crate) use changes::Range;
pub(crate) use estimate::{Estimator, UNKNOWN_ROWS};
pub(crate) use guards::with_guards;
pub(crate) use opaque::{Opaque, OpaqueExec};
pub(crate) use planner::{Planner, worker_session};
pub(crate) use references::{find_references, has_subquery, place_of};
pub(crate) use relation::FeedSource;
pub(crate) use running_filters::RunningFilters;
pub(crate) use shared::{Shared, without_single_shares};
pub(crate) use simplify::{as_condition, simplified};
