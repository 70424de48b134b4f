//! Copies a backup into a new database, whose catalog or warehouse may lie elsewhere. The backup stays as it is.

use std::io::{self, Write};
use std::path::Path;

use tokio::task::block_in_place;

use super::receive::check_is_whole;
use crate::disk::{CATALOG_FILE, Folder, ID_FILE, STAGING};
use crate::log::open::Database;
use crate::log::placement::{Placement, RESTORING};
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::limits::Limits;

/// Leaves a file that is whole already, from a run that was cut short.
fn copy_file(source: &Folder, target: &Folder, relative: &str, checksum: blake3::Hash) -> Result<()> {
    source.check_path(relative)?;
    target.inventory.set_checksum(relative, checksum);
    if target.verify(relative).is_ok() {
        return Ok(());
    }
    let (folder, name) = relative.rsplit_once('/').unwrap_or_default();
    target.remove(relative)?;
    let (mut input, file) = (source.open_once(relative)?, target.new_file(folder, name)?);
    let mut output = file.create()?;
    io::copy(&mut input, &mut output).and_then(|_| output.flush()).map_err(|cause| source.error(relative, cause))?;
    output.sync()?;
    if file.checksum() != Some(checksum) {
        return Err(source.error(relative, "it is damaged, as its checksum is not the one that was written"));
    }
    file.keep();
    Ok(())
}

/// Gives the newest commit, its hash, and the number of files. `progress` is told how many are done, of how many.
pub async fn restore(
    backup: &Path,
    (data, placement, limits): (&Path, &Placement, &Limits),
    progress: impl Fn(usize, usize),
) -> Result<(CommitId, String, usize)> {
    check_is_whole(backup)?;
    if !backup.join(CATALOG_FILE).is_file() {
        return Err(Error::invalid(format!("{} holds no backup. Make one with asofdb backup.", backup.display())));
    }
    let (source, target) = (Folder::plain(backup)?, placement.open_folder(data, limits, false)?);
    target.check_catalog()?;
    let (from, to) = (Database::at(&source, None), Database::at(&target, placement.catalog.as_ref()));
    let scratch = target.clean_spill().and_then(|_| target.scratch_folder())?;
    let copy = scratch.path().join(CATALOG_FILE);
    from.open(|| Err(from.error("it is empty"))).await?;
    from.check_placement(&source, false).await?;
    let files = from.copy_to(&copy).await?;
    from.close().await;
    to.check_is_empty().await?;

    let (commit, hash) = Database::head_of(&copy).await?;
    let mark = format!("{RESTORING}{hash}");
    block_in_place(|| {
        if target.read_if_any(ID_FILE)?.as_deref() != Some(mark.as_bytes()) {
            target.check_is_new()?;
            target.put(ID_FILE, mark.as_bytes(), STAGING, true)?;
        }
        target.load_cache()?;
        files.iter().zip(1..).try_for_each(|((relative, checksum), done)| {
            copy_file(&source, &target, relative, *checksum).map(|()| progress(done, files.len()))
        })
    })?;
    to.fill_from_copy(&copy, !target.is_plain()).await?;
    if target.is_plain() {
        target.remove(ID_FILE)?
    } else {
        to.check_placement(&target, true).await?
    }
    to.close().await;
    Ok((commit, hash.to_string(), files.len()))
}
