//! The writer task: it checks each commit, numbers it, makes it durable, and then shows it to readers.

pub(crate) mod following;
pub(crate) mod live;
pub(crate) mod requests;
pub(crate) mod writer;
