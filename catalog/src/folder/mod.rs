//! The data folder: its lock, its layout, and durable files in it.

mod file;
mod inventory;

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use file::{FileWriter, StoredFile, checksum_of};
pub(crate) use inventory::{Inventory, Listed};

use crate::{Error, ErrorKind, Result};

pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// In the data folder until an import has finished.
pub const IMPORT_FOLDER: &str = "importing";
const LOCK_FILE: &str = "lock";
pub(crate) const CATALOG_FILE: &str = "catalog.db";
/// Folders under the warehouse.
pub(crate) const REGISTERS: &str = "registers";
pub(crate) const STAGING: &str = "staging";
pub(crate) const STATE: &str = "state";
pub(crate) const HISTORY: &str = "history";
pub(crate) const EVENT_IDS: &str = "event-ids";

/// Whether a process has the data folder open.
pub fn is_in_use(folder: &Path) -> bool {
    File::open(folder.join(LOCK_FILE)).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub fn is_database(folder: &Path) -> bool {
    folder.join(CATALOG_FILE).is_file()
}

#[derive(Debug)]
pub(crate) struct Folder {
    root: PathBuf,
    warehouse: PathBuf,
    lock: File,
    pub inventory: Arc<Inventory>,
}

impl Folder {
    /// Creates the folder if it is missing, and takes its lock. The system frees the lock if
    /// the process dies.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        create_folder(path)?;
        let root = path.canonicalize().map_err(|cause| Error::file(path, cause))?;
        let lock_path = root.join(LOCK_FILE);
        let lock = OpenOptions::new().create(true).append(true).open(&lock_path);
        let lock = lock.map_err(|cause| Error::file(&lock_path, cause))?;
        lock.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => Error::new(
                ErrorKind::Precondition,
                format!(
                    "The data folder {} is in use by another asofdb process. Stop that one, or choose another --data.",
                    root.display()
                ),
            ),
            TryLockError::Error(cause) => Error::file(&lock_path, cause),
        })?;
        let folder = Self { warehouse: root.join("warehouse"), root, lock, inventory: Arc::default() };
        // A process that was killed may have left names that are not durable yet.
        sync_folder(&folder.root).and_then(|()| sync_folders_under(&folder.warehouse)).map(|()| folder)
    }

    pub(crate) fn unlock(&self) -> Result<()> {
        self.lock.unlock().map_err(|cause| Error::file(&self.root.join(LOCK_FILE), cause))
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn catalog(&self) -> PathBuf {
        self.root.join(CATALOG_FILE)
    }

    pub(crate) fn warehouse(&self) -> &Path {
        &self.warehouse
    }

    /// A new catalog beside old files would take them for litter.
    pub(crate) fn check_is_new(&self) -> Result<()> {
        if fs::read_dir(&self.warehouse).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "{} has a warehouse, but its {CATALOG_FILE} is missing or empty. Restore that file, or choose another --data.",
                    self.root.display()
                ),
            ));
        }
        Ok(())
    }

    pub(crate) fn spill(&self) -> PathBuf {
        self.root.join("spill")
    }

    /// The same, without what a crash left there.
    pub(crate) fn clean_spill(&self) -> Result<PathBuf> {
        let spill = self.spill();
        create_folder(&spill)?;
        for path in entries(&spill)? {
            let removed = match path.file_name().unwrap_or_default().to_string_lossy().split_once('-') {
                Some(("datafusion" | "backup", _)) => fs::remove_dir_all(&path),
                Some(("reads", _)) => fs::remove_file(&path),
                _ => Ok(()),
            };
            removed.map_err(|cause| Error::file(&path, cause))?;
        }
        Ok(spill)
    }

    /// Where outside readers find a path under the warehouse.
    pub(crate) fn url(&self, relative: &str) -> String {
        format!("file://{}/{relative}", self.warehouse.display())
    }

    /// Names a file under the warehouse, which is removed again unless it is kept.
    pub(crate) fn new_file(&self, folder: &str, name: &str) -> Result<Arc<StoredFile>> {
        create_folder(&self.warehouse.join(folder))?;
        Ok(StoredFile::new(self, format!("{folder}/{name}"), false))
    }

    /// A file that the catalog names.
    pub(crate) fn file(&self, relative: String) -> Arc<StoredFile> {
        StoredFile::new(self, relative, true)
    }

    /// A reader sees all of the file or none of it. It is written in the folder `drafts` first.
    pub(crate) fn put(&self, relative: &str, bytes: &[u8], drafts: &str) -> Result<()> {
        let (draft, path) =
            (self.new_file(drafts, &format!("draft-{}", uuid::Uuid::new_v4()))?, self.warehouse.join(relative));
        draft.write(bytes)?;
        path.parent().map_or(Ok(()), create_folder)?;
        fs::rename(&draft.path, &path).map_err(|cause| Error::file(&path, cause))?;
        sync_parent(&path)
    }

    /// Nothing may be writing meanwhile.
    pub(crate) fn forget_missing(&self) -> Result<()> {
        let is_missing = |relative: &&String| self.warehouse.join(relative).try_exists().is_ok_and(|exists| !exists);
        self.inventory.paths().iter().filter(is_missing).try_for_each(|relative| self.remove(relative))
    }

    /// Durably, with all that is in it.
    pub(crate) fn remove_folder(&self, folder: &str) -> Result<()> {
        let path = self.warehouse.join(folder);
        self.inventory.remove_folder(folder, &self.warehouse)?;
        path.parent().filter(|parent| parent.is_dir()).map_or(Ok(()), sync_folder)
    }

    /// The bytes of a small file, unless it is damaged.
    pub(crate) fn read(&self, relative: &str) -> Result<Vec<u8>> {
        let path = self.warehouse.join(relative);
        let bytes = fs::read(&path).map_err(|cause| Error::file(&path, cause))?;
        self.inventory.check(relative, &path, blake3::hash(&bytes)).map(|()| bytes)
    }

    /// Reads all of a file, whatever was found before.
    pub(crate) fn verify(&self, relative: &str) -> Result<()> {
        let path = self.warehouse.join(relative);
        self.inventory.check(relative, &path, file::checksum_of(&path)?)?;
        self.inventory
            .get(relative)
            .checksum
            .map(drop)
            .ok_or_else(|| Error::file(&path, "the catalog has lost its checksum"))
    }

    /// The files in a folder under the warehouse.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<String>> {
        let paths = entries(&self.warehouse.join(folder))?.into_iter().filter(|path| !path.is_dir());
        Ok(paths.filter_map(|path| Some(format!("{folder}/{}", path.file_name()?.to_str()?))).collect())
    }

    /// Those in the folders of a folder under the warehouse.
    pub(crate) fn count_files_under(&self, folder: &str) -> Result<u64> {
        entries(&self.warehouse.join(folder))?.iter().map(|inner| Ok(entries(inner)?.len() as u64)).sum()
    }

    pub(crate) fn remove(&self, relative: &str) -> Result<()> {
        self.inventory.remove(relative, &self.warehouse.join(relative))
    }

    /// Makes the removals from a folder under the warehouse durable.
    pub(crate) fn sync(&self, folder: &str) -> Result<()> {
        let path = self.warehouse.join(folder);
        if path.is_dir() { sync_folder(&path) } else { Ok(()) }
    }

    /// Removes the files that nothing holds from the server's own folders, where every file in use is held.
    /// With `is_urgent`, also those that have been replaced and that only a reader still holds.
    pub(crate) fn sweep(&self, is_urgent: bool) -> Result<()> {
        for folder in [STAGING, HISTORY, EVENT_IDS] {
            for relative in
                self.list(folder)?.iter().filter(|path| path.ends_with(".parquet") || path.ends_with(".ids"))
            {
                if self.inventory.holder(relative).is_none_or(|file| is_urgent && file.is_discarded()) {
                    self.remove(relative)?;
                }
            }
            if is_urgent {
                self.sync(folder)?;
            }
        }
        Ok(())
    }

    /// Removes the rows that wait in `spill/` to be cited or read.
    pub(crate) fn remove_spilled_reads(&self) -> Result<()> {
        for path in entries(&self.spill())? {
            if path.file_name().unwrap_or_default().to_string_lossy().starts_with("reads-") {
                remove_file(&path)?;
            }
        }
        sync_folder(&self.spill())
    }

    pub(crate) fn write_admin_token(&self, token: &str) -> Result<()> {
        let path = self.root.join(ADMIN_TOKEN_FILE);
        // An older file would keep its own, perhaps wider, mode.
        let _ = fs::remove_file(&path);
        write_durably(&path, OpenOptions::new().mode(0o600), format!("{token}\n").as_bytes())
    }
}

fn write_durably(path: &Path, options: &mut OpenOptions, bytes: &[u8]) -> Result<()> {
    let written = options.write(true).create_new(true).open(path).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()
    });
    written.map_err(|cause| Error::file(path, cause))?;
    sync_parent(path)
}

/// A file that is there already stays as it is.
pub(crate) fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    let copy = |cause: std::io::Error| match cause.kind() {
        std::io::ErrorKind::AlreadyExists => Ok(()),
        _ => fs::copy(from, to).and_then(|_| File::open(to)?.sync_all()),
    };
    fs::hard_link(from, to).or_else(copy).map_err(|cause| Error::file(to, cause))
}

/// A new file survives power loss only once its folder is synced too.
pub(crate) fn sync_parent(path: &Path) -> Result<()> {
    sync_folder(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).map_err(|cause| Error::file(path, cause))
}

fn sync_folders_under(path: &Path) -> Result<()> {
    if path.is_dir() {
        entries(path)?.iter().try_for_each(|inner| sync_folders_under(inner)).and_then(|()| sync_folder(path))?;
    }
    Ok(())
}

fn remove_file(path: &Path) -> Result<()> {
    unless_missing(path, fs::remove_file(path))
}

pub(crate) fn unless_missing(path: &Path, removal: std::io::Result<()>) -> Result<()> {
    match removal {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::file(path, cause)),
        _ => Ok(()),
    }
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    /// A folder that is there may still be lost with the power, if its sync failed or is under way.
    static UNSYNCED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if (path.is_dir() && !UNSYNCED.lock().contains(path)) || path.as_os_str().is_empty() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_folder)?;
    UNSYNCED.lock().insert(path.to_owned());
    match fs::create_dir(path) {
        Err(_) if path.is_file() => Err(Error::file(path, "it is a file, not a folder")),
        Err(cause) if !path.is_dir() => Err(Error::file(path, cause)),
        _ => sync_parent(path).map(|()| _ = UNSYNCED.lock().remove(path)),
    }
}

pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|cause| Error::file(folder, cause))
}
