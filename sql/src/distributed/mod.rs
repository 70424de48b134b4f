//! Shares large queries among workers, on the `datafusion-distributed` crate.
//!
//! Workers get parts of a plan, and never a catalog. Rights are settled by then, and a view's barrier travels too. A
//! join's keys filter only the scans of its own stage.
//!
//! | Module | Job |
//! |---|---|
//! | `rule` | Picks the parts of a plan that workers can run, and cuts each into stages |
//! | `codec` | Our own plan nodes on the wire |
//! | `peers` | Connections to workers, and which of them answer |
//! | `worker` | The other end |

mod codec;
pub mod peers;
pub(crate) mod rule;
pub mod worker;

/// Functions such as `date_trunc` take the query's time zone from the session.
const ZONE_HEADER: &str = "asofdb-time-zone";
/// A server and its workers must have the same version, since another may read a plan differently.
const VERSION: &str = env!("CARGO_PKG_VERSION");
