//! The queries of state tables and subscriptions, as steps that run over new rows.

pub(crate) mod feeds;
