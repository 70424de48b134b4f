//! The queries of state tables, materialized views and subscriptions, as steps that run over new rows.

pub(crate) mod feeds;
pub(crate) mod view;
