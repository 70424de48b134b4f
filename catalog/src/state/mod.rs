//! State tables. Each definition keeps its history: one *version* for each key that a commit changed.
//!
//! Versions lie in immutable *runs*, sorted by key and commit. Each run covers a range of commits, and the newest are
//! in memory. Runs form *epochs*. An epoch starts with a copy of the versions that were live at its start, so a read at
//! any commit needs one epoch only, however old the table is.
//!
//! The open epoch is sealed into a single run once its files hold four versions for each key. That ratio bounds both
//! what a scan reads in vain and the space that the copies take. Until then, runs of like size are compacted four or
//! more at a time, which keeps both their number and the rewrites of a version logarithmic.
//!
//! A new epoch leaves out removed rows, unless they have a sequence to remember, or were removed in its first commit,
//! whose changes it must give.
//!
//! | Folder | Job |
//! |---|---|
//! | `paimon`, `exposed`, `field_ids` | The files for outside readers: Paimon, and if asked for, Iceberg and Delta |
//! | `history` | Feeds, a history's list of runs, checkpoints, changes, and following an erasure |
//! | `merge` | From records and stored rows to new versions |
//! | `runs` | Runs in memory and in files, and finding keys in them |

pub(crate) mod exposed;
mod field_ids;
pub mod history;
mod merge;
pub(crate) mod paimon;
pub mod runs;
