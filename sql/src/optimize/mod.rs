//! From a translated plan to a running one: join order, estimates, filters, and the nodes that guard them.

pub(crate) mod barrier;
mod dense_ends;
pub(crate) mod distributed_exec;
mod estimate;
pub(crate) mod guards;
mod join_keys;
pub(crate) mod join_order;
mod key_join;
pub(crate) mod key_read;
mod narrowed_rules;
pub(crate) mod opaque;
pub(crate) mod planner;
mod runaway;
pub(crate) mod running_filters;
pub(crate) mod shared;
mod shared_filters;
pub(crate) mod simplify;
mod sorted_result;
mod window_totals;

/// A physical plan.
pub(crate) type Plan = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;
