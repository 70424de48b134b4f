//! Shares large queries among workers, on the `datafusion-distributed` crate.
//!
//! | Module | Job |
//! |---|---|
//! | `rule` | Picks the parts of a plan that workers can run, and cuts each into stages |
//! | `exec` | Runs such a part, and runs it here if the workers fail in time |
//! | `codec` | Our own plan nodes on the wire |
//! | `peers` | Connections to workers, and which of them answer |
//! | `worker` | The other end |

mod codec;
pub mod peers;
pub(crate) mod rule;
pub mod worker;

/// Functions such as `date_trunc` take the query's time zone from the session.
const ZONE_HEADER: &str = "asofdb-time-zone";
/// A plan means the same only to the same program.
const VERSION: &str = env!("CARGO_PKG_VERSION");
