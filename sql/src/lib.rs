//! SQL for asofdb. Start at [`engine::Engine`].
//!
//! This crate is internal to the `asofdb` binary and has no stable API. `docs/architecture.md` has the map of its
//! folders.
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
