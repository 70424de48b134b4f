//! What the writer does for the other servers of its catalog, and what a replica refuses.

use std::sync::Arc;
use std::time::Duration;

use super::Store;
use crate::log::lease::Lease;
use crate::log::{Record, RecordLog};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// This server's place among those that share a catalog.
#[derive(Clone, Copy)]
pub struct Sharing<'a> {
    pub(super) store: &'a Store,
}

impl Sharing<'_> {
    pub fn check_is_writer(self) -> Result<()> {
        self.store.log.following().map_or(Ok(()), |following| Err(following.refusal(ErrorKind::Precondition, "")))
    }

    /// On a replica, returns once every commit that has been acknowledged so far is visible.
    pub async fn catch_up(self) -> Result<()> {
        if let Some(following) = self.store.log.following() { following.catch_up().await } else { Ok(()) }
    }

    /// Tells replicas where to send those whom they cannot serve.
    pub async fn announce(self, address: &str) -> Result<()> {
        if let Some(lease) = &self.store.database.lease { lease.announce(address).await } else { Ok(()) }
    }

    /// Ends if another server becomes the writer.
    pub async fn until_replaced(self) -> Error {
        match &self.store.database.lease {
            Some(lease) => lease.ended.cancelled().await,
            None => std::future::pending().await,
        }
        Lease::lost()
    }

    /// Returns once each replica has dropped what the erasures up to `through` erased, or its pin has run out.
    pub(super) async fn wait_for_replicas(self, through: CommitId) -> Result<()> {
        while self.store.database.lease.is_some() && self.store.database.pins().await?.erased_through < through {
            if !self.store.pause(LOOK_EVERY).await {
                return Err(Error::stopping());
            }
        }
        Ok(())
    }
}

/// Closes the present time, so that replicas can answer for it, and learns which files they hold.
pub(super) async fn serve_replicas(store: Arc<Store>) {
    loop {
        let beat = async {
            store.log.record(Record::Closed(store.now())).await?;
            store.database.pins().await.map(|pins| store.folder.inventory.set_pins(pins))
        };
        if let Some(Err(error)) = store.stop.run_until_cancelled(beat).await {
            tracing::error!("{error}");
        }
        if !store.pause(store.limits.heartbeat).await {
            return;
        }
    }
}
