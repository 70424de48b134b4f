//! Local copies of a remote warehouse's files. Those that were used longest ago go first.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::EVENT_IDS;
use super::local::remove_file;
use crate::model::error::Result;

/// A guard that keeps a file's local copy from being evicted.
pub(crate) type InUse = Option<Arc<()>>;

#[derive(Debug)]
struct Entry {
    bytes: u64,
    used_at: Instant,
    users: Arc<()>,
}

#[derive(Debug)]
pub(super) struct Cache {
    root: PathBuf,
    bytes_max: u64,
    copies: Mutex<HashMap<String, Entry>>,
}

impl Cache {
    pub(super) fn new(root: PathBuf, bytes_max: u64) -> Self {
        Self { root, bytes_max, copies: Mutex::default() }
    }

    pub(super) fn get(&self, relative: &str) -> InUse {
        let mut copies = self.copies.lock();
        let copy = copies.get_mut(relative)?;
        copy.used_at = Instant::now();
        Some(copy.users.clone())
    }

    /// Counts in a file that is in place, and makes room for it.
    pub(super) fn admit(&self, relative: &str, bytes: u64) -> Result<InUse> {
        let (mut copies, users) = (self.copies.lock(), Arc::new(()));
        copies.insert(relative.to_owned(), Entry { bytes, used_at: Instant::now(), users: users.clone() });
        let mut total: u64 = copies.values().map(|copy| copy.bytes).sum();
        // Commits need the event ids, and must go on while the warehouse is out of reach.
        let can_go =
            |(path, copy): &(&String, &Entry)| Arc::strong_count(&copy.users) == 1 && !path.starts_with(EVENT_IDS);
        while total > self.bytes_max
            && let Some(oldest) =
                copies.iter().filter(can_go).min_by_key(|(_, copy)| copy.used_at).map(|(path, _)| path.clone())
        {
            remove_file(&self.root.join(&oldest))?;
            total -= copies.remove(&oldest).map_or(0, |copy| copy.bytes);
        }
        Ok(Some(users))
    }

    /// Also a file that was never admitted.
    pub(super) fn evict(&self, relative: &str) -> Result<()> {
        let mut copies = self.copies.lock();
        copies.remove(relative);
        remove_file(&self.root.join(relative))
    }
}
