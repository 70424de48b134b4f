//! A file under the warehouse. Readers hold one while they need it, so a discarded file goes only after the last of them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::{Folder, Inventory, link_or_copy, sync_parent};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    New,
    Kept,
    Discarded,
}

#[derive(Debug)]
pub(crate) struct StoredFile {
    pub relative: String,
    pub path: PathBuf,
    fate: Mutex<Fate>,
    /// The time of its last change, when it was found to be whole.
    checked: Mutex<Option<SystemTime>>,
    inventory: Arc<Inventory>,
}

pub(crate) fn checksum_of(path: &Path) -> Result<blake3::Hash> {
    let hash = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
    File::open(path).and_then(hash).map_err(|cause| Error::file(path, cause))
}

impl StoredFile {
    pub(super) fn new(folder: &Folder, relative: String, is_kept: bool) -> Arc<Self> {
        let (path, fate) = (folder.warehouse.join(&relative), Mutex::new(if is_kept { Fate::Kept } else { Fate::New }));
        let file =
            Arc::new(Self { relative, path, fate, checked: Mutex::new(None), inventory: folder.inventory.clone() });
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

    pub(crate) fn create(self: &Arc<Self>) -> Result<FileWriter> {
        let output = File::create_new(&self.path).map_err(|cause| self.error(cause))?;
        Ok(FileWriter { file: self.clone(), output, hasher: blake3::Hasher::new() })
    }

    pub(crate) fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<()> {
        let mut writer = self.create()?;
        writer.write_all(bytes).map_err(|cause| self.error(cause)).and_then(|()| writer.sync())
    }

    /// Gives this file the contents of a durable one.
    pub(crate) fn link_to(&self, other: &Self) -> Result<()> {
        link_or_copy(&other.path, &self.path)?;
        self.inventory.update(&self.relative, {
            let other = self.inventory.get(&other.relative);
            move |own| *own = other
        });
        sync_parent(&self.path)
    }

    /// Whether `check` would have nothing to read.
    pub(crate) fn is_checked(&self) -> bool {
        self.checked
            .try_lock()
            .and_then(|checked| *checked)
            .is_some_and(|time| self.changed_at().is_ok_and(|now| now == time))
    }

    fn changed_at(&self) -> Result<SystemTime> {
        fs::metadata(&self.path).and_then(|about| about.modified()).map_err(|cause| self.error(cause))
    }

    /// Parquet would decode many a changed byte as another value. So all of a file is read once, before it is used. It blocks.
    pub(crate) fn check(&self) -> Result<()> {
        let (mut checked, changed_at) = (self.checked.lock(), self.changed_at()?);
        if *checked != Some(changed_at) {
            self.inventory.check(&self.relative, &self.path, checksum_of(&self.path)?)?;
            *checked = Some(changed_at);
        }
        Ok(())
    }

    pub(crate) fn open_checked(&self) -> Result<File> {
        self.check()?;
        File::open(&self.path).map_err(|cause| self.error(cause))
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::file(&self.path, cause)
    }
}

impl Drop for StoredFile {
    fn drop(&mut self) {
        if *self.fate.get_mut() != Fate::Kept
            && let Err(error) = self.inventory.remove(&self.relative, &self.path)
        {
            tracing::warn!("{error}");
        }
        self.inventory.release(&self.relative);
    }
}

pub(crate) struct FileWriter {
    file: Arc<StoredFile>,
    output: File,
    hasher: blake3::Hasher,
}

impl FileWriter {
    /// Returns once the file and its name are durable.
    pub(crate) fn sync(&self) -> Result<()> {
        let file = &self.file;
        self.output.sync_all().map_err(|cause| file.error(cause))?;
        file.inventory.set_checksum(&file.relative, self.hasher.finalize());
        *file.checked.lock() = Some(file.changed_at()?);
        sync_parent(&file.path)
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let count = self.output.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.output.flush()
    }
}
