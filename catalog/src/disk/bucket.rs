//! A warehouse that is reached through `object_store`. Its calls block, whichever thread makes them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, OnceLock};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use tokio::runtime::{Builder, Runtime};
use tokio::task::block_in_place;

use super::cloud::versions::Versions;
use crate::model::error::{Error, Result};

/// S3 takes up to 10,000 parts of at least 5 MiB.
const PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 4;
type Store = Arc<dyn ObjectStore>;

#[derive(Debug)]
pub(super) struct Bucket {
    store: Store,
    versions: Option<Versions>,
}

/// Threads of its own, so that requests go on while all others wait for them.
fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let runtime = RUNTIME.get_or_init(|| Builder::new_multi_thread().thread_name("warehouse").enable_all().build());
    runtime.as_ref().map_err(|cause| io::Error::other(cause.to_string()))
}

/// Consoles and Hadoop mark a folder by an empty object, and the server writes no empty file.
fn is_file(object: &ObjectMeta) -> bool {
    object.size > 0
}

fn part_of(file: &File) -> io::Result<Vec<u8>> {
    let mut part = Vec::new();
    file.take(PART_BYTES).read_to_end(&mut part).map(|_| part)
}

async fn send_parts(upload: &mut dyn MultipartUpload, file: &File) -> io::Result<()> {
    let parts = std::iter::repeat_with(|| part_of(file)).take_while(|part| !part.as_ref().is_ok_and(Vec::is_empty));
    let sent = stream::iter(parts).map_ok(|part| futures::TryFutureExt::err_into(upload.put_part(part.into())));
    sent.try_buffered(PARTS_AT_ONCE).try_collect::<()>().await?;
    Ok(upload.complete().await.map(drop)?)
}

impl Bucket {
    /// Also gives its URL for outside readers.
    pub(super) fn in_cloud(scheme: &str, place: &str) -> Result<(String, Self)> {
        let (store, versions, url) = super::cloud::connect(scheme, place)?;
        Ok((url, Self { store, versions: Some(versions) }))
    }

    pub(super) fn in_folder(path: &std::path::Path) -> Result<Self> {
        LocalFileSystem::new_with_prefix(path)
            .map(|store| Self { store: Arc::new(store), versions: None })
            .map_err(|cause| Error::file(path, cause))
    }

    fn run<T: Send + 'static, F>(&self, relative: &str, work: impl FnOnce(Store, Path) -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>> + Send + 'static,
    {
        // `Path::from` would escape signs that Paimon's readers expect as they are.
        let (work, (sender, receiver)) =
            (work(self.store.clone(), Path::parse(relative).map_err(io::Error::other)?), std::sync::mpsc::channel());
        runtime()?.spawn(async move { sender.send(work.await).is_ok() });
        block_in_place(|| receiver.recv()).map_err(io::Error::other)?
    }

    pub(super) fn read(&self, relative: &str) -> io::Result<Vec<u8>> {
        self.run(relative, async |store, path| Ok(store.get(&path).await?.bytes().await?.into()))
    }

    pub(super) fn size(&self, relative: &str) -> io::Result<u64> {
        self.run(relative, async |store, path| Ok(store.head(&path).await?.size))
    }

    /// In ranges, so that a request's time limit does not depend on the file's size. Gives the checksum.
    pub(super) fn download(&self, relative: &str, mut output: impl Write + Send + 'static) -> io::Result<blake3::Hash> {
        self.run(relative, |store, path| async move {
            let (size, mut hasher) = (store.head(&path).await?.size, blake3::Hasher::new());
            let part = move |start: u64| {
                let (store, path) = (store.clone(), path.clone());
                async move { store.get_range(&path, start..size.min(start + PART_BYTES)).await }
            };
            let mut parts = stream::iter((0..size).step_by(PART_BYTES as usize)).map(part).buffered(PARTS_AT_ONCE);
            while let Some(part) = parts.try_next().await? {
                hasher.update(&part);
                output.write_all(&part)?;
            }
            Ok(hasher.finalize())
        })
    }

    pub(super) fn upload(&self, relative: &str, file: File) -> io::Result<()> {
        self.run(relative, |store, path| async move {
            if file.metadata()?.len() <= PART_BYTES {
                return Ok(store.put(&path, part_of(&file)?.into()).await.map(drop)?);
            }
            let mut upload = store.put_multipart(&path).await?;
            let outcome = send_parts(&mut *upload, &file).await;
            if outcome.is_err() {
                let _ = upload.abort().await;
            }
            outcome
        })
    }

    /// With `is_new`, it fails in place of replacing other contents.
    pub(super) fn put(&self, relative: &str, bytes: Vec<u8>, is_new: bool) -> io::Result<()> {
        self.run(relative, |store, path| async move {
            let mode = if is_new { PutMode::Create } else { PutMode::Overwrite };
            match store.put_opts(&path, bytes.clone().into(), mode.into()).await {
                // The answer to an earlier try may have been lost.
                Err(object_store::Error::AlreadyExists { .. }) if store.get(&path).await?.bytes().await? == bytes => {
                    Ok(())
                }
                outcome => Ok(outcome.map(drop)?),
            }
        })
    }

    pub(super) fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        let to = Path::parse(to).map_err(io::Error::other)?;
        self.run(from, |store, from| async move { Ok(store.copy(&from, &to).await?) })
    }

    pub(super) fn remove(&self, relative: &str) -> io::Result<()> {
        self.run(relative, async |store, path| Ok(store.delete(&path).await?))
    }

    pub(super) fn remove_old_versions(&self) -> io::Result<()> {
        self.versions.clone().map_or(Ok(()), |versions| self.run("", |_, _| versions.remove_old()))
    }

    /// The files in a folder, and the folders.
    pub(super) fn list(&self, folder: &str) -> io::Result<[Vec<String>; 2]> {
        let found = self.run(folder, async |store, path| Ok(store.list_with_delimiter(Some(&path)).await?))?;
        let files = found.objects.into_iter().filter(is_file).map(|object| object.location.into()).collect();
        Ok([files, found.common_prefixes.into_iter().map(String::from).collect()])
    }

    /// Also those in its folders.
    pub(super) fn files_under(&self, folder: &str) -> io::Result<Vec<String>> {
        self.run(folder, async |store, path| {
            let objects: Vec<ObjectMeta> = store.list(Some(&path)).try_collect().await?;
            Ok(objects.into_iter().filter(is_file).map(|object| object.location.into()).collect())
        })
    }
}
