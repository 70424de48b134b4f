//! Sends a backup. Writers and upkeep go on meanwhile, and each file that they remove is set aside until it ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use super::Store;
use crate::backup::{BackupRequest, Checksum, Manifest};
use crate::disk::local::checksum_of;
use crate::disk::{CATALOG_FILE, Folder, scratch_folder_in};
use crate::log::open::Database;
use crate::log::{Record, RecordLog};
use crate::model::error::{Error, ErrorKind, Result};

const PIECE_BYTES: u64 = 1 << 20;

/// Where the files to send are. One is set aside before it goes, so it is in one of the two places, if they are tried in
/// this order. Its name may have another file by now.
struct Sources {
    folder: Arc<Folder>,
    aside: Arc<TempDir>,
}

impl Sources {
    /// With no path, it is the catalog's copy, which lies aside.
    fn open(&self, checksum: &str, relative: Option<&str>) -> Result<File> {
        let (in_place, path) =
            (relative.map(|relative| self.folder.open_once(relative)), self.aside.path().join(checksum));
        File::open(&path).or_else(|cause| in_place.unwrap_or_else(|| Err(Error::file(&path, cause))))
    }

    fn size(&self, checksum: &str, relative: Option<&str>) -> Result<Option<u64>> {
        let in_place = relative.map_or(Ok(None), |relative| self.folder.size(relative));
        self.aside.path().join(checksum).metadata().map(|about| Some(about.len())).or(in_place)
    }
}

fn pieces(sources: Arc<Sources>, checksum: Checksum, relative: Option<String>) -> BoxStream<'static, Result<Vec<u8>>> {
    let read = move |file: Option<File>| -> Result<_> {
        let (file, mut piece) =
            (file.map_or_else(|| sources.open(&checksum, relative.as_deref()), Ok)?, checksum.clone().into_bytes());
        let count = (&file).take(PIECE_BYTES).read_to_end(&mut piece);
        let count = count.map_err(|cause| sources.folder.error(relative.as_deref().unwrap_or(CATALOG_FILE), cause))?;
        Ok((piece, (count as u64 == PIECE_BYTES).then_some(file)))
    };
    let pieces = stream::try_unfold(Some((Arc::new(read), None)), async |state| {
        let Some((read, file)) = state else { return Ok(None) };
        let own = read.clone();
        let (piece, rest) = spawn_blocking(move || own(file)).await??;
        Ok(Some((piece, rest.map(|file| (read, Some(file))))))
    });
    pieces.boxed()
}

/// Sends backups.
#[derive(Clone, Copy)]
pub struct Backups<'a> {
    pub(super) store: &'a Store,
}

impl Backups<'_> {
    /// Gives a new folder with the copy, and the files that the copy lists. Each that is removed from now on is kept there.
    async fn copy_catalog(self, under: &Path) -> Result<(Arc<TempDir>, Vec<(String, blake3::Hash)>)> {
        let aside = Arc::new(scratch_folder_in(under)?);
        self.store.folder.inventory.keep_removed_in(&aside);
        self.store.database.copy_to(&aside.path().join(CATALOG_FILE)).await.map(|listed| (aside, listed))
    }

    /// The messages that bring the client's folder up to the newest commit.
    pub async fn send(self, request: BackupRequest) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        if let Some((commit, hash)) = &request.head
            && self.store.database.hash(*commit).await?.is_none_or(|own| own.to_string() != *hash)
        {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "The folder has a commit {commit} that this database does not have. It is another database, or has been written to. Choose another folder."
                ),
            ));
        }
        if self.store.folder.inventory.has_unstored() {
            // A server that cannot write can still be backed up.
            let _ = self.store.log.record(Record::Tidy).await;
        }
        let (aside, listed) = match self.copy_catalog(&self.store.folder.spill()).await {
            Ok(copied) => copied,
            // A full disk is when a backup is wanted most.
            Err(error) => self.copy_catalog(&std::env::temp_dir()).await.map_err(|second| second.context(error))?,
        };
        let copy = aside.path().join(CATALOG_FILE);
        let ((commit, hash), sources) =
            (Database::head_of(&copy).await?, Arc::new(Sources { folder: self.store.folder.clone(), aside }));
        let own = sources.clone();
        let list = move || {
            let (catalog, mut files, mut bytes) = (checksum_of(&copy)?.to_string(), BTreeMap::new(), 0);
            std::fs::rename(&copy, own.aside.path().join(&catalog)).map_err(|cause| Error::file(&copy, cause))?;
            let mut sent = BTreeMap::new();
            for (relative, checksum) in listed
                .into_iter()
                .map(|(path, checksum)| (Some(path), checksum.to_string()))
                .chain([(None, catalog.clone())])
            {
                // The backup may have the only copy that is left.
                if !request.present.contains(&checksum) {
                    let holder = || own.folder.inventory.holder(relative.as_ref()?).filter(|file| file.is_kept());
                    let Some(size) = own.size(&checksum, relative.as_deref())? else {
                        match holder() {
                            Some(file) => return Err(own.folder.missing(&file.relative)),
                            // After a crash, the catalog may still list a file that was removed.
                            None => continue,
                        }
                    };
                    if sent.insert(checksum.clone(), relative.clone()).is_none() {
                        bytes += size;
                    }
                }
                files.extend(relative.map(|relative| (relative, checksum)));
            }
            Ok::<_, Error>((
                serde_json::to_vec(&Manifest { commit, hash: hash.to_string(), catalog, files, bytes })?,
                sent,
            ))
        };
        let (manifest, sent) = spawn_blocking(list).await??;
        let files =
            stream::iter(sent).map(move |(checksum, path)| Ok::<_, Error>(pieces(sources.clone(), checksum, path)));
        Ok(stream::iter([Ok(manifest)]).chain(files.try_flatten()).boxed())
    }
}
