//! State tables. Each definition keeps its history: one *version* for each key that a commit changed.
//!
//! Versions lie in immutable *runs*, sorted by key and commit. Each run covers a stretch of the
//! log, and the newest are in memory. Runs form *epochs*. An epoch starts with the versions that
//! were live at its start, so a read at any commit needs one epoch only.
//!
//! | Modules | Job |
//! |---|---|
//! | `table`, `history`, `follow` | A table's definitions, each one's list of runs, and keeping that current |
//! | `chunk`, `bulk`, `merge`, `row`, `functions`, `options` | From events to records, and from records to a run |
//! | `run`, `run_file`, `compact` | Runs, and joining them |
//! | `scan`, `lookup`, `named_keys`, `key_read` | The rows at a commit |
//! | `versions`, `changes`, `change_stream` | What a stretch of commits changed |
//! | `removal`, `trial` | Following an erasure or a retirement, and building a history only to compare it |
//! | `paimon` | The files for outside readers |
//! | `keys`, `sorted`, `spill` | Sorting |

pub mod history;
mod merge;
pub(crate) mod paimon;
pub mod runs;
