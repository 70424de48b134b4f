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

mod bulk;
mod change_stream;
mod changes;
mod chunk;
mod compact;
mod follow;
mod functions;
mod history;
mod key_read;
mod keys;
mod lookup;
mod merge;
mod named_keys;
mod options;
mod paimon;
mod removal;
mod replica;
mod row;
mod run;
mod run_file;
mod scan;
mod shape;
mod sorted;
mod spill;
mod table;
mod trial;
mod versions;

pub(crate) use change_stream::ChangeStream;
pub(crate) use changes::KIND_NAMES;
pub use changes::ROW_KEY_COLUMN;
pub(crate) use chunk::CHANGE_SEQ_STEP;
pub use history::History;
pub(crate) use history::Shared;
pub use lookup::Found;
pub(crate) use named_keys::{key_pushdown, named_keys};
pub use options::{FROM_HORIZON, KIND_COLUMN, MergeOptions, VERSION_COLUMNS};
pub(crate) use paimon::{Goal, LedgerChange, PaimonTable, Request};
pub use scan::StateScan;
pub use sorted::Batches;
pub(crate) use sorted::SortKey;
pub(crate) use spill::sort;
pub use table::StateTable;
