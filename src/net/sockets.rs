//! Counts the connections of all clients, and of each principal, whichever protocol they speak.

use std::collections::HashMap;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::{Identity, Principal};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) struct SocketCounts {
    /// One for each socket that may still be opened.
    pub places: Arc<Semaphore>,
    by_principal: Mutex<HashMap<Identity, Counted>>,
}

/// Its clones count one principal's sockets.
pub(crate) type Counted = Arc<()>;

impl SocketCounts {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { places: Arc::new(Semaphore::new(limits.server_connections)), by_principal: Mutex::default() }
    }

    pub(crate) fn add(&self, principal: &Principal, limits: &Limits) -> Result<Counted> {
        let (mut all, count_max) = (self.by_principal.lock(), limits.of(principal).connections);
        all.retain(|_, counted| Arc::strong_count(counted) > 1);
        match all.entry(principal.identity.clone()).or_default() {
            counted if Arc::strong_count(counted) > count_max => Err(Error::exhausted(format!(
                "{} has {count_max} connections, which is the limit. Close one first.",
                principal.name()
            ))),
            counted => Ok(counted.clone()),
        }
    }
}
