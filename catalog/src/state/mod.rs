//! State tables. Each keeps its history: one *version* for each key that a commit changed.
//!
//! Versions lie in immutable *runs*, sorted by key and commit. Each run covers a stretch of the
//! log, and the newest are in memory. Runs form *epochs*. An epoch starts with the versions that
//! were live at its start, so a read at any commit needs one epoch only.
//!
//! `feed` turns events into records, and `merge` turns records into a run, by the rules in `row`
//! and `functions`. `compact` joins runs, and `lookup` and `scan` read them.
//! `history` owns the list of runs, and `follow` keeps it current.

mod compact;
mod feed;
mod follow;
mod functions;
mod history;
mod keys;
mod lookup;
mod merge;
mod options;
mod row;
mod run;
mod run_file;
mod scan;
mod shape;

pub use feed::{Feed, FeedStep};
pub use history::History;
pub(crate) use history::Shared;
pub use lookup::Found;
pub use options::{KIND_COLUMN, MergeOptions};
pub(crate) use scan::StateScan;
