//! The data folder: its lock, its layout, and durable files in it.

mod bucket;
pub(crate) mod cache;
mod cloud;
pub(crate) mod file;
pub(crate) mod inventory;
pub mod local;
pub(crate) mod sectors;
pub mod shared_file;
pub mod unused;
pub(crate) mod warehouse;

use std::collections::{BTreeSet, HashSet};
use std::fmt::Debug;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use crate::model::error::{Error, ErrorKind, Result};
use file::StoredFile;
use inventory::{Inventory, Pins};
use local::{create_folder, entries, make_private, remove_file, sync_folder, write_durably};
use warehouse::Warehouse;

pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// In the data folder until an import has finished.
pub const IMPORT_FOLDER: &str = "importing";
const LOCK_FILE: &str = "lock";
pub(crate) const CATALOG_FILE: &str = "catalog.db";
/// In its place, if the catalog is in PostgreSQL.
const CATALOG_NOTE: &str = "catalog.url";
/// In a warehouse that lies apart from its catalog. The two have the same random id.
pub(crate) const ID_FILE: &str = "asofdb.id";
/// Folders under the warehouse.
pub(crate) const REGISTERS: &str = "registers";
pub(crate) const STAGING: &str = "staging";
pub(crate) const STATE: &str = "state";
pub(crate) const EXPOSED: &str = "exposed";
pub(crate) const HISTORY: &str = "history";
pub(crate) const EVENT_IDS: &str = "event-ids";

/// Whether a process has the data folder open.
pub fn is_in_use(folder: &Path) -> bool {
    File::open(folder.join(LOCK_FILE)).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub fn is_database(folder: &Path) -> bool {
    [CATALOG_FILE, CATALOG_NOTE].iter().any(|name| folder.join(name).is_file())
}

pub(crate) fn scratch_folder_in(folder: &Path) -> Result<TempDir> {
    let private =
        tempfile::Builder::new().prefix("backup-").permissions(fs::Permissions::from_mode(0o700)).tempdir_in(folder);
    private.map_err(|cause| Error::file(folder, cause))
}

/// Tells a server that shares its warehouse whether it is still the one that writes.
pub(crate) trait WritePermit: Debug + Send + Sync {
    /// Fails unless no other server can have become the writer.
    fn check(&self) -> Result<()>;
}

/// One open data folder, and the way to every file of its warehouse.
#[derive(Debug)]
pub(crate) struct Folder {
    root: PathBuf,
    /// With no password, if the catalog is in PostgreSQL.
    catalog_url: Option<String>,
    warehouse: Arc<Warehouse>,
    lock: File,
    is_plain: bool,
    pub inventory: Arc<Inventory>,
}

impl Folder {
    /// One that has its own catalog and warehouse.
    pub(crate) fn plain(path: &Path) -> Result<Self> {
        Self::open(path, None, None, false)
    }

    /// Creates the folder if it is missing, and takes its lock. The system frees the lock if
    /// the process dies. A `warehouse` that lies apart comes with the room for copies of its files.
    pub(crate) fn open(
        path: &Path,
        catalog_url: Option<String>,
        warehouse: Option<(&str, u64)>,
        is_read_only: bool,
    ) -> Result<Self> {
        create_folder(path)?;
        let root = path.canonicalize().map_err(|cause| Error::file(path, cause))?;
        let lock_path = root.join(LOCK_FILE);
        // Only at its first use, so that its owner can open it to other engines.
        if !lock_path.exists() {
            make_private(&root);
        }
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
        // A process that was killed may have left names that are not durable yet.
        sync_folder(&root)?;
        let is_plain = catalog_url.is_none() && warehouse.is_none();
        let warehouse = Arc::new(match warehouse {
            Some((place, cache_bytes)) => Warehouse::open(place, (root.join("cache"), cache_bytes), is_read_only)?,
            None => Warehouse::in_folder(root.join("warehouse"))?,
        });
        Ok(Self { root, catalog_url, warehouse, lock, is_plain, inventory: Arc::default() })
    }

    /// Keeps a forgotten flag from starting a new, empty database.
    pub(crate) fn check_catalog(&self) -> Result<()> {
        let root = self.root.display();
        let message = match (&self.catalog_url, fs::read_to_string(self.root.join(CATALOG_NOTE))) {
            (None, Ok(noted)) => format!("The catalog of {root} is {}. Give --catalog.", noted.trim()),
            (Some(_), _) if self.catalog().exists() => {
                format!("{root} has its own catalog. To move it, see asofdb restore.")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Precondition, message))
    }

    pub(crate) fn note_catalog(&self) -> Result<()> {
        let Some(url) = &self.catalog_url else { return Ok(()) };
        let path = self.root.join(CATALOG_NOTE);
        fs::write(&path, format!("{url}\n")).map_err(|cause| Error::file(&path, cause))
    }

    /// The same for two processes only if they have held the same lock.
    pub(crate) fn seat(&self) -> Option<String> {
        let (boot, lock) = (fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?, self.lock.metadata().ok()?);
        Some(format!("{} {} {}", boot.trim(), lock.dev(), lock.ino()))
    }

    /// From now on, files are removed only while `permit` allows it, and when no replica needs them.
    pub(crate) fn share(&self, permit: Arc<dyn WritePermit>) {
        let _ = self.warehouse.permit.set(permit);
        self.inventory.set_pins(Pins::default());
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.is_plain
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.warehouse.is_remote()
    }

    /// Removes the local copies of files that the inventory does not have, or that may be written again.
    pub(crate) fn load_cache(&self) -> Result<()> {
        self.warehouse
            .load_cache(|relative| self.inventory.get(relative).checksum.is_some() && !relative.starts_with(STATE))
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

    /// The folder with the warehouse's files, or else with the copies of them.
    pub(crate) fn local(&self) -> &Path {
        &self.warehouse.local
    }

    /// A new catalog beside old files would take them for litter.
    pub(crate) fn check_is_new(&self) -> Result<()> {
        let [files, folders] = self.warehouse.list("")?;
        let is_ours =
            |name: &String| [REGISTERS, STAGING, STATE, EXPOSED, HISTORY, EVENT_IDS, ID_FILE].contains(&name.as_str());
        let message = match self.is_plain {
            true if files.len() + folders.len() > 0 => format!(
                "{} has a warehouse, but its {CATALOG_FILE} is missing or empty. Restore that file, or choose another --data.",
                self.root.display()
            ),
            false if files.iter().chain(&folders).any(is_ours) => {
                format!(
                    "{} has the files of another catalog. Give that catalog, or choose an empty warehouse.",
                    self.shown("")
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Precondition, message))
    }

    pub(crate) fn spill(&self) -> PathBuf {
        self.root.join("spill")
    }

    /// For a copy of the catalog. It goes when it is dropped, or else at the next start.
    pub(crate) fn scratch_folder(&self) -> Result<TempDir> {
        scratch_folder_in(&self.spill())
    }

    /// The spill folder, without what a crash left there.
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

    /// For a path that came from elsewhere, and must not lead out of the warehouse.
    pub(crate) fn check_path(&self, relative: &str) -> Result<()> {
        let is_inside = relative.contains('/') && relative.split('/').all(|part| !["", ".", ".."].contains(&part));
        if is_inside { Ok(()) } else { Err(self.error(relative, "it is no file of a warehouse")) }
    }

    /// Where outside readers find a path under the warehouse.
    pub(crate) fn url(&self, relative: &str) -> String {
        self.warehouse.url(relative)
    }

    /// The same for people.
    pub(crate) fn shown(&self, relative: &str) -> String {
        self.warehouse.shown(relative)
    }

    pub(crate) fn error(&self, relative: &str, cause: impl std::fmt::Display) -> Error {
        self.warehouse.error(relative, cause)
    }

    pub(crate) fn missing(&self, relative: &str) -> Error {
        self.warehouse.damage(relative, "it is missing")
    }

    /// Names a file under the warehouse, which is removed again unless it is kept.
    pub(crate) fn new_file(&self, folder: &str, name: &str) -> Result<Arc<StoredFile>> {
        create_folder(&self.local().join(folder))?;
        Ok(StoredFile::new(self, format!("{folder}/{name}"), false))
    }

    /// A file that the catalog names.
    pub(crate) fn file(&self, relative: String) -> Arc<StoredFile> {
        let known = self.inventory.holder(&relative).filter(|_| self.warehouse.is_read_only);
        known.unwrap_or_else(|| StoredFile::new(self, relative, true))
    }

    /// A reader sees all of the file or none of it. In a local warehouse, it is written in the folder `drafts` first.
    /// A remote one has no lock, so there a file that `is_new` does not replace another.
    pub(crate) fn put(&self, relative: &str, bytes: &[u8], drafts: &str, is_new: bool) -> Result<()> {
        self.put_all(&[(relative.to_owned(), bytes, is_new)], drafts)
    }

    /// The same for files that may appear in any order, which share their syncs.
    pub(crate) fn put_all(&self, files: &[(String, &[u8], bool)], drafts: &str) -> Result<()> {
        let mut moves = Vec::new();
        for (relative, bytes, is_new) in files {
            if self.warehouse.put_remote(relative, bytes, *is_new).transpose()?.is_none() {
                let draft = self.new_file(drafts, &format!("draft-{}", uuid::Uuid::new_v4()))?;
                draft.write_unsynced(bytes)?;
                moves.push((draft, self.local().join(relative)));
            }
        }
        let folders = BTreeSet::from_iter(moves.iter().filter_map(|(_, path)| path.parent()));
        folders.iter().copied().try_for_each(create_folder)?;
        moves.iter().try_for_each(|(draft, _)| draft.sync_contents())?;
        for (draft, path) in &moves {
            self.warehouse.check_may_change()?;
            fs::rename(&draft.path, path).map_err(|cause| Error::file(path, cause))?;
        }
        folders.into_iter().try_for_each(sync_folder)
    }

    /// Nothing may be writing meanwhile.
    pub(crate) fn forget_missing(&self) -> Result<()> {
        let present: HashSet<String> = self.files_under("")?.into_iter().collect();
        self.inventory
            .paths()
            .iter()
            .filter(|relative| !present.contains(*relative))
            .try_for_each(|relative| self.remove(relative))
    }

    /// Durably, with all that is in it.
    pub(crate) fn remove_folder(&self, folder: &str) -> Result<()> {
        self.inventory.remove_folder(folder, &self.warehouse)
    }

    /// The bytes of a small file, unless it is damaged.
    pub(crate) fn read(&self, relative: &str) -> Result<Vec<u8>> {
        let check =
            |bytes: Vec<u8>| self.inventory.check(relative, &self.warehouse, blake3::hash(&bytes)).map(|()| bytes);
        let copy =
            self.warehouse.cached(relative).and_then(|_in_use| check(fs::read(self.local().join(relative)).ok()?).ok());
        copy.map_or_else(|| check(self.read_if_any(relative)?.ok_or_else(|| self.missing(relative))?), Ok)
    }

    /// Whatever they are.
    pub(crate) fn read_if_any(&self, relative: &str) -> Result<Option<Vec<u8>>> {
        self.warehouse.read(relative)
    }

    /// For one pass over all of it, with no check.
    pub(crate) fn open_once(&self, relative: &str) -> Result<File> {
        self.warehouse.open_once(relative)
    }

    /// `None` if it is missing.
    pub(crate) fn size(&self, relative: &str) -> Result<Option<u64>> {
        self.warehouse.size(relative)
    }

    pub(crate) fn has(&self, relative: &str) -> Result<bool> {
        Ok(self.size(relative)?.is_some())
    }

    /// Reads all of a file, whatever was found before.
    pub(crate) fn verify(&self, relative: &str) -> Result<()> {
        self.inventory.check(relative, &self.warehouse, self.warehouse.checksum(relative)?)?;
        self.inventory
            .get(relative)
            .checksum
            .map(drop)
            .ok_or_else(|| self.error(relative, "the catalog has lost its checksum"))
    }

    /// The files in a folder under the warehouse.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.warehouse.list(folder).map(|[files, _]| files)
    }

    /// Also those in its folders.
    pub(crate) fn files_under(&self, folder: &str) -> Result<Vec<String>> {
        self.warehouse.files_under(folder)
    }

    pub(crate) fn remove(&self, relative: &str) -> Result<()> {
        self.inventory.remove(relative, &self.warehouse)
    }

    /// Makes the removals from a folder under the warehouse durable.
    pub(crate) fn sync(&self, folder: &str) -> Result<()> {
        let path = self.local().join(folder);
        if path.is_dir() { sync_folder(&path) } else { Ok(()) }
    }

    /// Removes the files that nothing holds from the server's own folders, where every file in use is held.
    /// With `is_urgent`, also those that have been replaced and that only a reader, a replica or the bucket still holds.
    pub(crate) fn sweep(&self, is_urgent: bool) -> Result<()> {
        for folder in [STAGING, HISTORY, EVENT_IDS] {
            for relative in
                self.list(folder)?.iter().filter(|path| path.ends_with(".parquet") || path.ends_with(".ids"))
            {
                let is_unused = self.inventory.holder(relative).is_none_or(|file| is_urgent && file.is_discarded());
                if is_unused && (is_urgent || self.inventory.is_unpinned(relative)) {
                    self.remove(relative)?;
                }
            }
            if is_urgent {
                self.sync(folder)?;
            }
        }
        if is_urgent { self.warehouse.remove_old_versions() } else { Ok(()) }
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
