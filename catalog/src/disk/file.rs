//! A file under the warehouse. Readers hold one while they need it, so a discarded file goes only after the last of them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::Folder;
use super::cache::InUse;
use super::inventory::Inventory;
use super::local::{checksum_of, sync_folder};
use super::sectors::SectorWriter;
use super::warehouse::Warehouse;
use crate::model::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    New,
    Kept,
    Discarded,
}

/// One file in the warehouse. It is not removed while anyone holds this.
#[derive(Debug)]
pub(crate) struct StoredFile {
    pub relative: String,
    /// Of the file, or else of its local copy.
    pub(super) path: PathBuf,
    fate: Mutex<Fate>,
    /// The time of its last change, when it was found to be whole.
    checked: Mutex<Option<SystemTime>>,
    /// Its checksum, from when it is whole until it is durable.
    unsynced: Mutex<Option<blake3::Hash>>,
    inventory: Arc<Inventory>,
    warehouse: Arc<Warehouse>,
}

impl StoredFile {
    pub(super) fn new(folder: &Folder, relative: String, is_kept: bool) -> Arc<Self> {
        let (path, fate) = (folder.local().join(&relative), Mutex::new(if is_kept { Fate::Kept } else { Fate::New }));
        let (inventory, warehouse) = (folder.inventory.clone(), folder.warehouse.clone());
        let (checked, unsynced) = Default::default();
        let file = Arc::new(Self { relative, path, fate, checked, unsynced, inventory, warehouse });
        folder.inventory.hold(&file);
        file
    }

    /// Call before the catalog is told of the file, since a failed write may still have happened.
    pub(crate) fn keep(&self) {
        *self.fate.lock() = Fate::Kept;
    }

    pub(crate) fn discard(&self) {
        *self.fate.lock() = Fate::Discarded;
    }

    pub(crate) fn is_new(&self) -> bool {
        *self.fate.lock() == Fate::New
    }

    pub(crate) fn is_kept(&self) -> bool {
        *self.fate.lock() == Fate::Kept
    }

    pub(super) fn is_discarded(&self) -> bool {
        *self.fate.lock() == Fate::Discarded
    }

    pub(crate) fn checksum(&self) -> Option<blake3::Hash> {
        self.inventory.get(&self.relative).checksum
    }

    pub(crate) fn create(self: &Arc<Self>) -> Result<FileWriter> {
        let output = File::create_new(&self.path).map_err(|cause| self.error(cause))?;
        Ok(FileWriter { file: self.clone(), output, hasher: blake3::Hasher::new(), sectors: None })
    }

    /// `make_durable` must follow before anything names the file.
    pub(crate) fn write_unsynced(self: &Arc<Self>, bytes: &[u8]) -> Result<()> {
        let mut writer = self.create()?;
        writer.write_all(bytes).map_err(|cause| self.error(cause)).and_then(|()| writer.leave_unsynced())
    }

    /// The system may forget that the disk failed to take a file that nobody had open. Its bytes then show it.
    pub(super) fn sync_contents(&self) -> Result<()> {
        let Some(written) = *self.unsynced.lock() else { return Ok(()) };
        File::open(&self.path).and_then(|file| file.sync_all()).map_err(|cause| self.error(cause))?;
        if checksum_of(&self.path)? == written {
            Ok(())
        } else {
            Err(self.error("the disk lost some of what was written"))
        }
    }

    /// Gives this file the contents of a durable one.
    pub(crate) fn link_to(&self, other: &Self) -> Result<()> {
        self.warehouse.copy(&other.relative, &self.relative)?;
        let other = self.inventory.get(&other.relative);
        self.inventory.update(&self.relative, |own| *own = other);
        Ok(())
    }

    /// The same as `check`, if that would have nothing to read.
    pub(crate) fn if_checked(&self) -> Option<InUse> {
        let (in_use, time) = (self.warehouse.cached(&self.relative), (*self.checked.try_lock()?)?);
        self.changed_at().is_ok_and(|now| now == time).then_some(in_use)
    }

    fn changed_at(&self) -> Result<SystemTime> {
        fs::metadata(&self.path)
            .and_then(|about| about.modified())
            .map_err(|cause| self.warehouse.failure(&self.relative, cause))
    }

    /// Makes sure that there is a file at `path`.
    fn bring(&self, checked: &mut Option<SystemTime>) -> Result<InUse> {
        let in_use = self.warehouse.cached(&self.relative);
        if in_use.is_some() || !self.warehouse.is_remote() || (self.warehouse.is_read_only && self.is_new()) {
            return Ok(in_use);
        }
        let in_use = self
            .warehouse
            .fetch(&self.relative, |found| self.inventory.check(&self.relative, &self.warehouse, found))?;
        *checked = Some(self.changed_at()?);
        Ok(in_use)
    }

    /// Parquet would decode many a changed byte as another value. So all of a file is read once, before it is used. It blocks.
    pub(crate) fn check(&self) -> Result<InUse> {
        let mut checked = self.checked.lock();
        let (in_use, changed_at) = (self.bring(&mut checked)?, self.changed_at()?);
        if *checked != Some(changed_at) {
            match self.inventory.check(&self.relative, &self.warehouse, checksum_of(&self.path)?) {
                // It may be only the copy that is damaged.
                Err(_) if in_use.is_some() => {
                    return self.warehouse.evict(&self.relative).and_then(|()| self.bring(&mut checked));
                }
                outcome => outcome?,
            }
            *checked = Some(changed_at);
        }
        Ok(in_use)
    }

    /// It blocks, unless the file is at hand.
    pub(crate) fn open(&self) -> Result<File> {
        let is_at_hand = |in_use: &InUse| in_use.is_some() || !self.warehouse.is_remote();
        let in_use = Some(self.warehouse.cached(&self.relative)).filter(is_at_hand);
        let _in_use = in_use.map_or_else(|| self.bring(&mut self.checked.lock()), Ok)?;
        File::open(&self.path).map_err(|cause| self.warehouse.failure(&self.relative, cause))
    }

    /// The error for a read that has failed. All of the file is read again, to tell damage from a passing fault. It blocks.
    pub(crate) fn diagnose(&self, cause: impl std::fmt::Display) -> Error {
        *self.checked.lock() = None;
        self.check().err().unwrap_or_else(|| self.error(cause))
    }

    pub(crate) fn open_checked(&self) -> Result<File> {
        self.check().and_then(|_in_use| self.open())
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        self.warehouse.error(&self.relative, cause)
    }
}

impl Drop for StoredFile {
    fn drop(&mut self) {
        let (warehouse, inventory) = (&self.warehouse, &self.inventory);
        let outcome = match *self.fate.get_mut() {
            _ if warehouse.is_read_only => inventory.forget_unless_held(&self.relative, warehouse),
            Fate::Kept => Ok(()),
            // A sweep removes these, as it can wait for the network, and for replicas.
            _ if warehouse.is_remote() => warehouse.evict(&self.relative),
            Fate::Discarded if warehouse.permit.get().is_some() => Ok(()),
            _ => inventory.remove(&self.relative, warehouse),
        };
        outcome.unwrap_or_else(|error| tracing::warn!("{error}"));
        inventory.release(&self.relative);
    }
}

/// Syncs those that were left unsynced, and their names. The disk has had them all to work on, so many take little longer than one.
pub(crate) fn make_durable(files: &[Arc<StoredFile>]) -> Result<()> {
    let unsynced = Vec::from_iter(files.iter().filter(|file| file.unsynced.lock().is_some()));
    unsynced.iter().try_for_each(|file| file.sync_contents())?;
    BTreeSet::from_iter(unsynced.iter().filter_map(|file| file.path.parent())).into_iter().try_for_each(sync_folder)?;
    for file in unsynced {
        file.unsynced.lock().take().into_iter().for_each(|own| file.inventory.set_checksum(&file.relative, own));
    }
    Ok(())
}

const WRITE_BACK_BYTES: u64 = 8 << 20;

/// Writes a new file, and works out its checksum on the way.
pub(crate) struct FileWriter {
    file: Arc<StoredFile>,
    output: File,
    hasher: blake3::Hasher,
    /// For a file that is read in small parts.
    pub sectors: Option<SectorWriter>,
}

impl FileWriter {
    /// Has the disk begin on what is written, so that `sync` waits only for the rest. A failure shows there.
    fn start_writing_back(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: it takes an open descriptor and numbers, and touches no memory.
        unsafe {
            libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(&self.output), 0, 0, libc::SYNC_FILE_RANGE_WRITE);
        }
    }

    /// The file can be read afterwards. `make_durable` must follow before anything names it.
    pub(crate) fn leave_unsynced(&self) -> Result<()> {
        // A large file would save little waiting, and be read again.
        if self.file.warehouse.is_remote() || self.hasher.count() > WRITE_BACK_BYTES {
            return self.sync();
        }
        self.start_writing_back();
        *self.file.unsynced.lock() = Some(self.hasher.finalize());
        Ok(())
    }

    /// Returns once the file and its name are durable.
    pub(crate) fn sync(&self) -> Result<()> {
        let file = &self.file;
        self.output.sync_all().map_err(|cause| file.error(cause))?;
        *file.checked.lock() = Some(file.changed_at()?);
        file.warehouse.store(&file.relative)?;
        file.inventory.set_checksum(&file.relative, self.hasher.finalize());
        Ok(())
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let count = self.output.write(bytes)?;
        let before = self.hasher.count();
        self.sectors.iter_mut().for_each(|sectors| sectors.add(&bytes[..count]));
        if self.hasher.update(&bytes[..count]).count() / WRITE_BACK_BYTES > before / WRITE_BACK_BYTES {
            self.start_writing_back();
        }
        Ok(count)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.output.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_the_disk_lost_before_its_sync_is_not_durable() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::plain(root.path()).unwrap();
        let files = ["whole", "lost"].map(|name| folder.new_file("table", name).unwrap());
        files.iter().for_each(|file| file.write_unsynced(b"rows").unwrap());
        fs::write(&files[1].path, [0; 4]).unwrap();
        make_durable(&files[..1]).unwrap();
        assert!(make_durable(&files).unwrap_err().to_string().contains("the disk lost"));
        assert_eq!(files.map(|file| file.checksum()), [Some(blake3::hash(b"rows")), None]);
    }
}
