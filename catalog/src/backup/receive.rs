//! Brings a backup up to date. Files gather in a folder of their own, so that a run which is cut short leaves the earlier
//! backup whole, and the next run goes on from there. Its steps block.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use super::{BackupRequest, CHECKSUM_BYTES, Checksum, Manifest};
use crate::disk::local::{
    checksum_of, create_folder, entries, files_under, link_or_copy, make_private, sync_parent, unless_missing,
};
use crate::disk::warehouse::remedy;
use crate::disk::{CATALOG_FILE, Folder, is_database};
use crate::log::open::Database;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;

const INCOMING: &str = "asofdb-incoming";
const DRAFT: &str = "draft";
/// In `INCOMING` while the folder is neither the earlier backup nor the new one.
const SWITCHING: &str = "switching";

/// What one run of a backup did.
pub struct BackedUp {
    pub commit: CommitId,
    pub hash: String,
    pub files: usize,
    pub fetched_files: usize,
    pub fetched_bytes: u64,
    pub removed_files: usize,
}

/// The folder that a backup is being written into.
pub struct BackupFolder {
    folder: Folder,
    /// Every file in the warehouse, and every one that has come in.
    present: HashMap<PathBuf, Checksum>,
    manifest: Option<Manifest>,
    /// The file that is coming in.
    open: Option<(Checksum, File, blake3::Hasher)>,
    fetched_files: usize,
}

pub(crate) fn check_is_whole(folder: &Path) -> Result<()> {
    let incoming = folder.join(INCOMING);
    if incoming.join(SWITCHING).exists() || (incoming.exists() && !is_database(folder)) {
        return Err(Error::new(
            ErrorKind::Precondition,
            format!("A backup into {} did not finish. Run it again.", folder.display()),
        ));
    }
    Ok(())
}

fn garbled() -> Error {
    Error::new(ErrorKind::Unavailable, "What the server sent is not a whole backup. Run it again.")
}

impl BackupFolder {
    /// Takes the folder's lock, and reads all that it has, so that a damaged file is fetched again.
    pub async fn open(path: &Path) -> Result<(Self, BackupRequest)> {
        let is_switching = path.join(INCOMING).join(SWITCHING).exists();
        let is_own = |entry: &PathBuf| ["lock", "lost+found", INCOMING].iter().any(|name| entry.ends_with(name));
        if !is_database(path) && !is_switching && !entries(path)?.iter().all(is_own) {
            return Err(Error::invalid(format!(
                "{} has other files, and no backup. Choose an empty folder.",
                path.display()
            )));
        }
        let folder = Folder::plain(path)?;
        make_private(folder.root());
        let head = match is_database(path) {
            true => Some(Database::head_of(&folder.catalog()).await.map(|(commit, hash)| (commit, hash.to_string()))?),
            false => None,
        };
        // It may be whole, and not durable.
        let draft = folder.root().join(INCOMING).join(DRAFT);
        unless_missing(&draft, fs::remove_file(&draft))?;
        let files = [files_under(folder.local())?, files_under(&folder.root().join(INCOMING))?].concat();
        let present = files
            .into_iter()
            .map(|path| Ok((path.clone(), checksum_of(&path)?.to_string())))
            .collect::<Result<HashMap<_, _>>>()?;
        let request = BackupRequest { head, present: present.values().cloned().collect() };
        Ok((Self { folder, present, manifest: None, open: None, fetched_files: 0 }, request))
    }

    fn incoming(&self, name: &str) -> PathBuf {
        self.folder.root().join(INCOMING).join(name)
    }

    /// Takes the server's next message. Gives how many bytes of files it had, and how many are to come in all.
    pub fn take(&mut self, message: &[u8]) -> Result<(u64, u64)> {
        let Some(total) = self.manifest.as_ref().map(|manifest| manifest.bytes) else { return self.begin(message) };
        let (name, bytes) = message.split_at_checked(CHECKSUM_BYTES).ok_or_else(garbled)?;
        let checksum = blake3::Hash::from_hex(name).map_err(|_| garbled())?.to_string();
        let draft = self.incoming(DRAFT);
        if self.open.as_ref().is_none_or(|(open, ..)| *open != checksum) {
            self.close_file()?;
            self.open = Some((
                checksum,
                File::create(&draft).map_err(|cause| Error::file(&draft, cause))?,
                blake3::Hasher::new(),
            ));
        }
        if let Some((_, file, hasher)) = &mut self.open {
            hasher.update(bytes);
            file.write_all(bytes).map_err(|cause| Error::file(&draft, cause))?;
        }
        Ok((bytes.len() as u64, total))
    }

    fn begin(&mut self, message: &[u8]) -> Result<(u64, u64)> {
        let manifest: Manifest = serde_json::from_slice(message).map_err(|_| garbled())?;
        let stays_inside =
            |path: &String| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        let is_checksum = |text: &Checksum| blake3::Hash::from_hex(text).is_ok();
        if !manifest.files.keys().all(stays_inside)
            || !manifest.files.values().chain([&manifest.catalog]).all(is_checksum)
        {
            return Err(garbled());
        }
        create_folder(&self.folder.root().join(INCOMING))?;
        // Those that are there under another name get the one that they would have come in under.
        let misplaced: HashSet<&Checksum> = manifest
            .files
            .iter()
            .filter(|(path, checksum)| self.present.get(&self.folder.local().join(path)) != Some(checksum))
            .map(|(_, checksum)| checksum)
            .collect();

        for (path, checksum) in
            self.present.iter().filter(|(_, checksum)| misplaced.contains(checksum) || **checksum == manifest.catalog)
        {
            let incoming = self.incoming(checksum);
            if self.present.get(&incoming) != Some(checksum) {
                unless_missing(&incoming, fs::remove_file(&incoming))?;
                link_or_copy(path, &incoming)?;
            }
        }
        Ok((0, self.manifest.insert(manifest).bytes))
    }

    fn close_file(&mut self) -> Result<()> {
        let Some((checksum, file, hasher)) = self.open.take() else { return Ok(()) };
        let (draft, path) = (self.incoming(DRAFT), self.incoming(&checksum));
        if hasher.finalize().to_string() != checksum {
            let name = self.manifest.iter().flat_map(|manifest| &manifest.files).find(|(_, own)| **own == checksum);
            let name = name.map_or(CATALOG_FILE, |(path, _)| path);
            return Err(Error::file(
                Path::new(name),
                format!("the server's copy is damaged. See asofdb verify.{}", remedy(name)),
            ));
        }
        file.sync_all().and_then(|()| fs::rename(&draft, &path)).map_err(|cause| Error::file(&path, cause))?;
        self.present.insert(path, checksum);
        self.fetched_files += 1;
        Ok(())
    }

    /// Returns once the backup is durable, and has nothing left that the server no longer has.
    pub fn finish(mut self) -> Result<BackedUp> {
        self.close_file()?;
        let Manifest { commit, hash, catalog, files, bytes } = self.manifest.take().ok_or_else(garbled)?;
        let (warehouse, marker) = (self.folder.local(), self.incoming(SWITCHING));
        let new: Vec<_> = files
            .iter()
            .map(|(path, checksum)| (warehouse.join(path), checksum))
            .filter(|(path, checksum)| self.present.get(path) != Some(checksum))
            .collect();
        let at_hand: HashSet<&Checksum> = self.present.values().collect();
        if !new.iter().map(|(_, checksum)| *checksum).chain([&catalog]).all(|checksum| at_hand.contains(checksum)) {
            return Err(garbled());
        }
        File::create(&marker).map_err(|cause| Error::file(&marker, cause)).and_then(|_| sync_parent(&marker))?;
        for (path, checksum) in new {
            path.parent().map_or(Ok(()), create_folder)?;
            unless_missing(&path, fs::remove_file(&path))?;
            link_or_copy(&self.incoming(checksum), &path).and_then(|()| sync_parent(&path))?;
        }
        let database = self.folder.catalog();
        for log in ["db-wal", "db-shm"].map(|extension| database.with_extension(extension)) {
            unless_missing(&log, fs::remove_file(&log))?;
        }
        fs::rename(self.incoming(&catalog), &database)
            .map_err(|cause| Error::file(&database, cause))
            .and_then(|()| sync_parent(&database))?;
        let is_gone = |path: &&PathBuf| {
            path.strip_prefix(warehouse)
                .is_ok_and(|relative| relative.to_str().is_none_or(|relative| !files.contains_key(relative)))
        };
        let gone: Vec<_> = self.present.keys().filter(is_gone).collect();
        gone.iter()
            .try_for_each(|path| unless_missing(path, fs::remove_file(path)).and_then(|()| sync_parent(path)))?;
        for folder in [self.folder.spill(), self.folder.root().join(INCOMING)] {
            unless_missing(&folder, fs::remove_dir_all(&folder))?;
        }
        sync_parent(&database)?;
        Ok(BackedUp {
            commit,
            hash,
            files: files.len() + 1,
            fetched_files: self.fetched_files,
            fetched_bytes: bytes,
            removed_files: gone.len(),
        })
    }
}
