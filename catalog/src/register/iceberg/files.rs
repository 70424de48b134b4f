//! Reads manifests back.

use std::collections::BTreeSet;

use iceberg::spec::{FormatVersion, Manifest, ManifestEntryRef, ManifestFile, ManifestList};

use super::document::Document;
use crate::disk::Folder;
use crate::model::error::Result;

/// Newest first.
pub(super) fn read_list(folder: &Folder, relative: &str) -> Result<Vec<ManifestFile>> {
    let list = ManifestList::parse_with_version(&folder.read(relative)?, FormatVersion::V2);
    Ok(list.map_err(|cause| folder.error(relative, cause))?.consume_entries().into_iter().collect())
}

/// Less the entries of removed files.
pub(super) fn read_entries(folder: &Folder, relative: &str) -> Result<Vec<ManifestEntryRef>> {
    let manifest = Manifest::parse_avro(&folder.read(relative)?).map_err(|cause| folder.error(relative, cause))?;
    Ok(manifest.entries().iter().filter(|entry| entry.is_alive()).cloned().collect())
}

/// A metadata file, and every file that it leads to.
pub(crate) fn named_files(folder: &Folder, location: &str, metadata_path: &str) -> Result<BTreeSet<String>> {
    let (document, mut named) = (Document::read(folder, metadata_path)?, BTreeSet::from([metadata_path.to_owned()]));
    let find = |url: &str| document.find(location, url);
    for earlier in &document.metadata_log {
        named.insert(find(&earlier.metadata_file)?);
    }
    for snapshot in &document.snapshots {
        let list = find(&snapshot.manifest_list)?;
        for manifest in read_list(folder, &list)? {
            let manifest = find(&manifest.manifest_path)?;
            if named.insert(manifest.clone()) {
                for entry in read_entries(folder, &manifest)? {
                    named.insert(find(entry.file_path())?);
                }
            }
        }
        named.insert(list);
    }
    Ok(named)
}
