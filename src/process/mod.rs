//! The process itself: its threads, its allocator and its log.

pub(crate) mod allocator;
pub(crate) mod logging;
pub(crate) mod threads;
