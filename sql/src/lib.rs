//! SQL for asofdb. This crate is internal to the `asofdb` binary and has no stable API.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | The one way in: pins a commit, then plans and runs a statement |
//! | `parse` | The dialect. A statement that it does not list is refused |
//! | `point`, `session` | Points in time, and a connection's settings |
//! | `plan` | Binds names to tables at their points, and plans with DataFusion |
//! | `lookup` | The lookup join |
//! | `write` | Inserts, ingest, definitions and feeds, gathered into one commit |
//! | `procedure`, `system` | `CALL system.…`, and the tables of that schema |
#![doc(hidden)]

mod engine;
mod lookup;
mod parameters;
mod parse;
mod plan;
mod point;
mod procedure;
mod session;
mod system;
mod write;

pub use engine::{Description, Engine, Listing, Outcome, Query, TableEntry, Written};
pub use parse::{Statement, split_script, table_name};
pub use session::{Caller, Session, Setting};
pub use write::{IfExists, Ingest, match_columns};
