//! SQL for asofdb. This crate is internal to the `asofdb` binary and has no stable API.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | The one way in: authorises, pins a commit, then plans and runs a statement |
//! | `permit`, `jobs` | Who may send which statement, and the limits of those that run |
//! | `parse` | The dialect. A statement that it does not list is refused |
//! | `point`, `session` | Points in time, and a connection's settings |
//! | `plan` | Binds names to tables at their points, and optimises with DataFusion |
//! | `translate`, `semantics` | Turns a query into a plan, and gives its types and functions PostgreSQL's meaning |
//! | `lookup`, `key_read` | The lookup join, and the short way to one key |
//! | `query`, `bounded` | Results that are yet to be fetched, as a stream or up to a size |
//! | `trail` | Read receipts, proposals, decisions and evidence |
//! | `feeds` | The queries of state tables and subscriptions, as steps |
//! | `write` | Inserts, ingest, events and definitions, gathered into one commit |
//! | `backup` | Sending a backup |
//! | `replica`, `spread` | Following another server's catalog, and sharing large queries among workers |
//! | `import` | Past events, as backdated commits |
//! | `procedure`, `system`, `listing` | `CALL system.…`, and what the server tells of itself |
#![doc(hidden)]

mod backup;
mod bounded;
mod engine;
mod erase;
mod feeds;
mod import;
mod jobs;
mod key_read;
mod listing;
mod lookup;
mod parameters;
mod parse;
mod permit;
mod plan;
mod point;
mod procedure;
mod query;
mod replica;
mod semantics;
mod session;
mod show_create;
mod spread;
mod system;
mod trail;
mod translate;
mod write;

pub use bounded::{Bounds, Gathered};
pub use engine::{Description, Engine, Held, Outcome, Written};
pub use import::PastEvents;
pub use jobs::Tally;
pub use listing::{ColumnEntry, Listing, TableEntry};
pub use parse::{Statement, split_script, table_name};
pub use permit::statement_kinds;
pub use query::{Part, Query};
pub use semantics::types::type_name;
pub use session::{Caller, Session, Setting};
pub use spread::{Peers, Workers, worker};
pub use trail::CHANGE;
pub use write::{Events, IfExists, Ingest, match_columns};
