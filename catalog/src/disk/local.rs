//! Durable steps on the local file system.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::model::error::{Error, Result};

pub(crate) fn write_durably(path: &Path, options: &mut OpenOptions, bytes: &[u8]) -> Result<()> {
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

pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).map_err(|cause| Error::file(path, cause))
}

pub(crate) fn sync_folders_under(path: &Path) -> Result<()> {
    if path.is_dir() {
        entries(path)?.iter().try_for_each(|inner| sync_folders_under(inner)).and_then(|()| sync_folder(path))?;
    }
    Ok(())
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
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

pub(crate) fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let each = entries(folder)?.into_iter().map(|path| if path.is_dir() { files_under(&path) } else { Ok(vec![path]) });
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

pub(crate) fn checksum_of(path: &Path) -> Result<blake3::Hash> {
    let hash = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
    File::open(path).and_then(hash).map_err(|cause| Error::file(path, cause))
}

/// Keeps other local users out of a folder. One that all share, such as `/tmp`, has the sticky bit and is left alone.
pub fn make_private(folder: &Path) {
    let close = |about: fs::Metadata| match about.mode() & 0o1000 {
        0 => fs::set_permissions(folder, Permissions::from_mode(0o700)),
        _ => Ok(()),
    };
    // A mounted volume often belongs to another user, and must still serve.
    if let Err(cause) = fs::metadata(folder).and_then(close) {
        tracing::warn!("cannot close {} to other users: {cause}", folder.display());
    }
}
