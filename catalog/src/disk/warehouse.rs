//! Where the files lie: in a folder, or else remote, with local copies of those in use. It all blocks.
//!
//! Either way, a file is written and read on the local disk. A remote one is sent once it is whole.
//!
//! Scans and lookups so need no second way to read, and a copy is checked as it arrives. Ranged reads would spare the
//! first fetch, and put a round trip into every cold block.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tempfile::NamedTempFile;

use super::bucket::Bucket;
use super::cache::{Cache, InUse};
use super::local::{
    checksum_of, create_folder, entries, files_under, link_or_copy, make_private, remove_file, sync_folder,
    sync_folders_under, sync_parent, unless_missing,
};
use super::{HISTORY, STATE, WritePermit};
use crate::model::error::{Error, Result};

#[derive(Debug)]
pub(crate) struct Warehouse {
    /// The files, or else the copies.
    pub(super) local: PathBuf,
    url: String,
    remote: Option<(Bucket, Cache)>,
    /// What is written stays among the copies, and nothing remote is removed.
    pub(super) is_read_only: bool,
    pub(super) permit: OnceLock<Arc<dyn WritePermit>>,
}

/// How to mend a damaged file, as a sentence after a space, if there is a way without a backup.
pub(crate) fn remedy(relative: &str) -> &'static str {
    if relative.starts_with(HISTORY) { " CALL system.rebuild() derives it again from the registers." } else { "" }
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Readers unescape no URL, and some end one at `#` or `?`. They all take a bare path as it is.
fn url_of(folder: &Path) -> String {
    let path = folder.display().to_string();
    if path.contains(['#', '?']) { path } else { format!("file://{path}") }
}

impl Warehouse {
    /// `place` is a URL or a folder. One who only reads treats even a folder as remote, since it is another server's.
    pub(super) fn open(place: &str, (cache, cache_bytes): (PathBuf, u64), is_read_only: bool) -> Result<Self> {
        let (url, bucket) = match place.split_once("://") {
            Some((scheme, place)) => Bucket::in_cloud(scheme, place.trim_end_matches('/'))?,
            None => {
                if !is_read_only && !Path::new(place).is_dir() {
                    create_folder(Path::new(place)).map(|()| make_private(Path::new(place)))?;
                }
                let path = fs::canonicalize(place).map_err(|cause| Error::file(Path::new(place), cause))?;
                match is_read_only {
                    true => (url_of(&path), Bucket::in_folder(&path)?),
                    false => return Self::in_folder(path),
                }
            }
        };
        let remote = Some((bucket, Cache::new(cache.clone(), cache_bytes)));
        Ok(Self { local: cache, url, remote, is_read_only, permit: OnceLock::new() })
    }

    pub(super) fn in_folder(local: PathBuf) -> Result<Self> {
        // A process that was killed may have left names that are not durable yet.
        sync_folders_under(&local)?;
        Ok(Self { url: url_of(&local), local, remote: None, is_read_only: false, permit: OnceLock::new() })
    }

    pub(super) fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Where outside readers find a path.
    pub(super) fn url(&self, relative: &str) -> String {
        format!("{}/{relative}", self.url)
    }

    /// The same for people.
    pub(super) fn shown(&self, relative: &str) -> String {
        let url = self.url(relative);
        url.strip_prefix("file://").unwrap_or(&url).to_owned()
    }

    pub(super) fn error(&self, relative: &str, cause: impl std::fmt::Display) -> Error {
        Error::file(Path::new(&self.shown(relative)), cause)
    }

    /// For a file that is missing or changed, which no later try will find whole.
    pub(super) fn damage(&self, relative: &str, what: impl std::fmt::Display) -> Error {
        self.error(relative, format!("{what}.{}", remedy(relative))).into_damage()
    }

    pub(super) fn failure(&self, relative: &str, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::NotFound => self.damage(relative, "it is missing"),
            _ => self.error(relative, cause),
        }
    }

    fn ask<T>(
        &self,
        relative: &str,
        remote: impl FnOnce(&Bucket) -> io::Result<T>,
        local: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        let outcome = match &self.remote {
            Some((bucket, _)) => remote(bucket),
            None => local(&self.local.join(relative)),
        };
        outcome.map_err(|cause| self.error(relative, cause))
    }

    /// Comes after the decision to remove or replace a file, which was then made while no other server wrote.
    pub(super) fn check_may_change(&self) -> Result<()> {
        if self.is_read_only {
            return Err(Error::internal("This server only reads the warehouse."));
        }
        self.permit.get().map_or(Ok(()), |permit| permit.check())
    }

    pub(super) fn read(&self, relative: &str) -> Result<Option<Vec<u8>>> {
        self.ask(relative, |bucket| if_found(bucket.read(relative)), |path| if_found(fs::read(path)))
    }

    pub(super) fn size(&self, relative: &str) -> Result<Option<u64>> {
        self.ask(
            relative,
            |bucket| if_found(bucket.size(relative)),
            |path| if_found(fs::metadata(path).map(|about| about.len())),
        )
    }

    /// Of the file itself, and not of a copy.
    pub(super) fn checksum(&self, relative: &str) -> Result<blake3::Hash> {
        match &self.remote {
            Some((bucket, _)) => bucket.download(relative, io::sink()).map_err(|cause| self.failure(relative, cause)),
            None => {
                let path = self.local.join(relative);
                fs::metadata(&path).map_err(|cause| self.failure(relative, cause)).and_then(|_| checksum_of(&path))
            }
        }
    }

    /// The file itself, or else a copy that has no name and takes no room in the cache.
    pub(super) fn open_once(&self, relative: &str) -> Result<File> {
        let download = |bucket: &Bucket| {
            let mut file = tempfile::tempfile_in(&self.local)?;
            bucket.download(relative, file.try_clone()?).and_then(|_| file.rewind()).map(|()| file)
        };
        self.ask(relative, download, |path| File::open(path))
    }

    pub(super) fn copy_out(&self, relative: &str, to: &Path) -> Result<()> {
        let Some((bucket, _)) = &self.remote else { return link_or_copy(&self.local.join(relative), to) };
        let download = || {
            let draft = NamedTempFile::new_in(to.parent().unwrap_or(to))?;
            bucket.download(relative, draft.reopen()?).and_then(|_| Ok(draft.persist(to).map(drop)?))
        };
        download().map_err(|cause: io::Error| self.error(relative, cause))
    }

    pub(super) fn cached(&self, relative: &str) -> InUse {
        self.remote.as_ref()?.1.get(relative).filter(|_| self.local.join(relative).exists())
    }

    /// Makes a copy, unless `check` refuses its checksum.
    pub(super) fn fetch(&self, relative: &str, check: impl FnOnce(blake3::Hash) -> Result<()>) -> Result<InUse> {
        let (Some((bucket, cache)), path) = (&self.remote, self.local.join(relative)) else { return Ok(None) };
        let failed = |cause| Error::file(&path, cause);
        path.parent().map_or(Ok(()), create_folder)?;
        let draft = NamedTempFile::new_in(&self.local).map_err(failed)?;
        check(
            bucket
                .download(relative, draft.reopen().map_err(failed)?)
                .map_err(|cause| self.failure(relative, cause))?,
        )?;
        // A lookup trusts a large copy, after a loss of power too.
        draft.as_file().sync_all().map_err(failed)?;
        let bytes =
            draft.persist(&path).map_err(io::Error::from).and_then(|file| file.metadata()).map_err(failed)?.len();
        cache.admit(relative, bytes)
    }

    pub(super) fn evict(&self, relative: &str) -> Result<()> {
        self.remote.as_ref().map_or(Ok(()), |(_, cache)| cache.evict(relative))
    }

    /// Keeps those of an earlier run's copies that `is_wanted` picks.
    pub(super) fn load_cache(&self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let Some((_, cache)) = &self.remote else { return Ok(()) };
        create_folder(&self.local)?;
        for path in files_under(&self.local)? {
            match self.relative(&path).filter(|relative| is_wanted(relative)).zip(path.metadata().ok()) {
                Some((relative, about)) => drop(cache.admit(&relative, about.len())?),
                None => remove_file(&path)?,
            }
        }
        Ok(())
    }

    fn relative(&self, path: &Path) -> Option<String> {
        Some(path.strip_prefix(&self.local).ok()?.to_str()?.to_owned())
    }

    /// Returns once a new file, which is synced, is durable under its name.
    pub(super) fn store(&self, relative: &str) -> Result<()> {
        let path = self.local.join(relative);
        match &self.remote {
            None => sync_parent(&path),
            Some(_) if self.is_read_only => Ok(()),
            Some((bucket, cache)) => {
                let upload =
                    |file: File| file.metadata().and_then(|about| bucket.upload(relative, file).map(|()| about.len()));
                let bytes = File::open(&path).and_then(upload).map_err(|cause| self.error(relative, cause))?;
                // Only outside readers read Paimon's files.
                if relative.starts_with(STATE) { cache.evict(relative) } else { cache.admit(relative, bytes).map(drop) }
            }
        }
    }

    pub(super) fn copy(&self, from: &str, to: &str) -> Result<()> {
        let path = self.local.join(to);
        match &self.remote {
            Some((bucket, _)) => bucket.copy(from, to).map_err(|cause| self.error(to, cause)),
            None => link_or_copy(&self.local.join(from), &path).and_then(|()| sync_parent(&path)),
        }
    }

    /// `None` if the warehouse is local.
    pub(super) fn put_remote(&self, relative: &str, bytes: &[u8], is_new: bool) -> Option<Result<()>> {
        let (bucket, _) = self.remote.as_ref()?;
        Some(
            self.check_may_change().and_then(|()| {
                bucket.put(relative, bytes.to_vec(), is_new).map_err(|cause| self.error(relative, cause))
            }),
        )
    }

    pub(super) fn remove(&self, relative: &str) -> Result<()> {
        self.check_may_change().and_then(|()| self.evict(relative))?;
        self.ask(relative, |bucket| if_found(bucket.remove(relative)), |path| if_found(fs::remove_file(path))).map(drop)
    }

    /// Removes what a bucket with versioning keeps of removed and replaced files.
    pub(super) fn remove_old_versions(&self) -> Result<()> {
        let Some((bucket, _)) = &self.remote else { return Ok(()) };
        self.check_may_change()?;
        bucket.remove_old_versions().map_err(|cause| self.error("", cause))
    }

    /// Durably, with all that is in it.
    pub(super) fn remove_folder(&self, folder: &str) -> Result<()> {
        let path = self.local.join(folder);
        if self.is_remote() {
            return self.files_under(folder)?.iter().try_for_each(|relative| self.remove(relative));
        }
        self.check_may_change()?;
        unless_missing(&path, fs::remove_dir_all(&path))?;
        path.parent().filter(|parent| parent.is_dir()).map_or(Ok(()), sync_folder)
    }

    /// The files in a folder, and the folders.
    pub(super) fn list(&self, folder: &str) -> Result<[Vec<String>; 2]> {
        if let Some((bucket, _)) = &self.remote {
            return bucket.list(folder).map_err(|cause| self.error(folder, cause));
        }
        let (folders, files): (Vec<_>, Vec<_>) =
            entries(&self.local.join(folder))?.into_iter().partition(|path| path.is_dir());
        Ok([files, folders].map(|paths| paths.iter().filter_map(|path| self.relative(path)).collect()))
    }

    pub(super) fn files_under(&self, folder: &str) -> Result<Vec<String>> {
        match &self.remote {
            Some((bucket, _)) => bucket.files_under(folder).map_err(|cause| self.error(folder, cause)),
            None => Ok(files_under(&self.local.join(folder))?.iter().filter_map(|path| self.relative(path)).collect()),
        }
    }
}
