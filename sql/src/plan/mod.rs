//! From a parsed query to a DataFusion plan whose tables are each fixed at a commit.

mod barrier;
mod bind;
mod casts;
mod changes;
mod coercion;
mod context;
mod estimate;
mod intervals;
mod join_keys;
mod join_order;
mod membership;
mod overflow;
mod planner;
mod references;
mod relation;
mod rewrite;
mod runaway;
mod running_filters;
mod star;
mod sum;
mod syntax;
mod system;
mod using;
mod view;

pub(crate) use barrier::{Barrier, BarrierExec, filtered};
pub(crate) use bind::{Binder, Footprint, Purpose, Rerun, Scope};
pub(crate) use changes::Range;
pub(crate) use estimate::{Estimator, UNKNOWN_ROWS};
pub(crate) use planner::{Planner, worker_session};
pub(crate) use references::has_subquery;
pub(crate) use relation::FeedSource;
pub(crate) use running_filters::RunningFilters;
