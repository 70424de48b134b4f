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

mod bind;
pub mod context;
pub mod decision_trail;
mod derive;
pub mod distributed;
pub mod engine;
mod erase;
mod lookup;
mod optimize;
pub mod parse;
pub mod procedure;
pub mod semantics;
pub mod session;
pub mod system;
mod translate;
pub mod write;
