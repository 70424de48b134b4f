//! Sends a backup. Writers and upkeep go on meanwhile, and each file that they remove is set aside until it ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use super::Store;
use crate::backup::{Checksum, Manifest};
use crate::folder::{CATALOG_FILE, checksum_of};
use crate::log::{Database, Record};
use crate::{BackupRequest, Error, ErrorKind, Result};

const PIECE_BYTES: u64 = 1 << 20;

/// A file is set aside before it goes, so it is in one of the two places. Its name may have another file by now.
fn open(aside: &Path, checksum: &str, path: &Path) -> std::io::Result<File> {
    let in_place = File::open(path);
    File::open(aside.join(checksum)).or(in_place)
}

fn pieces(aside: Arc<TempDir>, checksum: Checksum, path: PathBuf) -> BoxStream<'static, Result<Vec<u8>>> {
    let read = move |file: Option<File>| -> Result<_> {
        let read = || {
            let (file, mut piece) =
                (file.map_or_else(|| open(aside.path(), &checksum, &path), Ok)?, checksum.clone().into_bytes());
            let count = (&file).take(PIECE_BYTES).read_to_end(&mut piece)?;
            Ok((piece, (count as u64 == PIECE_BYTES).then_some(file)))
        };
        read().map_err(|cause: std::io::Error| Error::file(&path, cause))
    };
    let pieces = stream::try_unfold(Some((Arc::new(read), None)), async |state| {
        let Some((read, file)) = state else { return Ok(None) };
        let own = read.clone();
        let (piece, rest) = spawn_blocking(move || own(file)).await??;
        Ok(Some((piece, rest.map(|file| (read, Some(file))))))
    });
    pieces.boxed()
}

impl Store {
    /// The messages that bring the client's folder up to the newest commit.
    pub async fn backup(&self, request: BackupRequest) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        if let Some((commit, hash)) = &request.head
            && self.database.hash(*commit).await?.is_none_or(|own| own.to_string() != *hash)
        {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "The folder has a commit {commit} that this database does not have. It is another database, or has been written to. Choose another folder."
                ),
            ));
        }
        let spill = self.folder.spill();
        let aside = Arc::new(TempDir::with_prefix_in("backup-", &spill).map_err(|cause| Error::file(&spill, cause))?);
        self.folder.inventory.keep_removed_in(&aside);
        if self.folder.inventory.has_unstored() {
            // A server that cannot write can still be backed up.
            let _ = self.log.record(Record::Tidy).await;
        }
        let copy = aside.path().join(CATALOG_FILE);
        let listed = self.database.copy_to(&copy).await?;
        let ((commit, hash), folder, kept) = (Database::head_of(&copy).await?, self.folder.clone(), aside.clone());
        let list = move || {
            let (catalog, mut files, mut bytes) = (checksum_of(&copy)?.to_string(), BTreeMap::new(), 0);
            let mut sent = BTreeMap::new();
            for (relative, checksum) in listed
                .into_iter()
                .map(|(path, checksum)| (Some(path), checksum.to_string()))
                .chain([(None, catalog.clone())])
            {
                let path = relative.as_ref().map_or(copy.clone(), |relative| folder.warehouse().join(relative));
                let is_held = || {
                    relative.iter().filter_map(|relative| folder.inventory.holder(relative)).any(|file| file.is_kept())
                };
                let size = match open(kept.path(), &checksum, &path).and_then(|file| file.metadata()) {
                    Ok(about) => about.len(),
                    // The backup may have the only copy that is left.
                    Err(_) if request.present.contains(&checksum) => 0,
                    // After a crash, the catalog may still list a file that was removed.
                    Err(cause) if cause.kind() == std::io::ErrorKind::NotFound && !is_held() => continue,
                    Err(cause) => return Err(Error::file(&path, cause)),
                };
                if !request.present.contains(&checksum) && sent.insert(checksum.clone(), path).is_none() {
                    bytes += size;
                }
                files.extend(relative.map(|relative| (relative, checksum)));
            }
            Ok((serde_json::to_vec(&Manifest { commit, hash: hash.to_string(), catalog, files, bytes })?, sent))
        };
        let (manifest, sent) = spawn_blocking(list).await??;
        let files =
            stream::iter(sent).map(move |(checksum, path)| Ok::<_, Error>(pieces(aside.clone(), checksum, path)));
        Ok(stream::iter([Ok(manifest)]).chain(files.try_flatten()).boxed())
    }
}
