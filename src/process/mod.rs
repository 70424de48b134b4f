//! The process itself: its threads, its allocator and its log.

pub(crate) mod allocator;
pub(crate) mod logging;
pub(crate) mod threads;

/// An error that is only ever printed, before the process ends.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
