//! Counts what each piece of work really allocates, and stops work that takes too much or will not end.
//!
//! Work runs under an `Account`. The allocator refuses what an account may not have, and the failed allocation unwinds to
//! whoever runs the work, which frees what it held. No list of functions or operators could do that: any of them can make a
//! value of any size in one call.
//!
//! So work under an account must be fit to stop at any allocation. Changes to what other work shares belong in `unmetered`.

extern crate alloc_hook;

mod account;
mod allocator;

pub use account::{Account, carry, carry_future, unmetered};
pub use allocator::{Metered, limit_process};
