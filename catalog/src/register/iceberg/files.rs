//! Reads a register's Iceberg metadata back. Each file is found by its name alone, so that all goes on in a data folder
//! that was moved.

use std::collections::{BTreeSet, HashSet};

use iceberg::spec::{FormatVersion, Manifest, ManifestFile, ManifestList, Snapshot, TableMetadata};
use serde_json::Value;

use crate::disk::Folder;
use crate::model::clock::{Clock, SystemClock, Timestamp};
use crate::model::error::Result;

/// How many recent snapshots are kept at most. Each publication writes their list again, so it must stay short however
/// often the register is published.
const REPLACED_SNAPSHOTS_MAX: usize = 32;

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn parse<T, E: std::fmt::Display>(
    folder: &Folder,
    relative: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, E>,
) -> Result<T> {
    parse(&folder.read(relative)?).map_err(|cause| folder.error(relative, cause))
}

pub(crate) fn read_metadata(folder: &Folder, relative: &str) -> Result<TableMetadata> {
    parse(folder, relative, |bytes| {
        // The crate refuses to build on times that lie ahead, as they do once the clock has stepped back.
        let (mut json, now): (Value, _) = (serde_json::from_slice(bytes)?, SystemClock.now().0 / 1000);
        let hold_back = |time: Option<&mut Value>| {
            time.into_iter().for_each(|time| *time = time.as_i64().map(|time| time.min(now)).into())
        };
        hold_back(json.get_mut("last-updated-ms"));
        for log in ["snapshot-log", "metadata-log"] {
            json.get_mut(log)
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
                .for_each(|entry| hold_back(entry.get_mut("timestamp-ms")));
        }
        serde_json::from_str(&json.to_string())
    })
}

/// Newest first.
pub(crate) fn manifests_of(folder: &Folder, metadata_folder: &str, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
    let relative = format!("{metadata_folder}/{}", file_name(snapshot.manifest_list()));
    Ok(parse(folder, &relative, |bytes| ManifestList::parse_with_version(bytes, FormatVersion::V2))?
        .consume_entries()
        .into_iter()
        .collect())
}

pub(crate) fn read_manifest(folder: &Folder, metadata_folder: &str, manifest: &ManifestFile) -> Result<Manifest> {
    parse(folder, &format!("{metadata_folder}/{}", file_name(&manifest.manifest_path)), Manifest::parse_avro)
}

/// The snapshots that no tag has, and that were replaced by `cutoff` or were never the present.
/// `replaced_at` is given if the current one is being replaced.
pub(crate) fn expired(
    metadata: &TableMetadata,
    tagged: &HashSet<i64>,
    replaced_at: Option<Timestamp>,
    cutoff: Timestamp,
) -> Vec<i64> {
    let log = metadata.history();
    let ends = log.iter().skip(1).map(|next| Some(Timestamp(next.timestamp_ms * 1000))).chain([replaced_at]);
    let recent: Vec<i64> = log
        .iter()
        .zip(ends)
        .filter(|(_, end)| end.is_none_or(|end| end > cutoff))
        .map(|(entry, _)| entry.snapshot_id)
        .collect();
    let recent = &recent[recent.len().saturating_sub(REPLACED_SNAPSHOTS_MAX)..];
    metadata
        .snapshots()
        .map(|snapshot| snapshot.snapshot_id())
        .filter(|id| !tagged.contains(id) && !recent.contains(id))
        .collect()
}

/// A metadata file, and every file that it leads to.
pub(crate) fn named_files(folder: &Folder, location: &str, metadata_path: &str) -> Result<BTreeSet<String>> {
    let (metadata, inner) = (read_metadata(folder, metadata_path)?, format!("{location}/metadata"));
    let beside = |url: &str| format!("{inner}/{}", file_name(url));
    let earlier = metadata.metadata_log().iter().map(|entry| beside(&entry.metadata_file));
    let mut named: BTreeSet<String> = earlier.chain([metadata_path.to_owned()]).collect();
    for snapshot in metadata.snapshots() {
        named.insert(beside(snapshot.manifest_list()));
        for manifest in manifests_of(folder, &inner, snapshot)? {
            if named.insert(beside(&manifest.manifest_path)) {
                let manifest = read_manifest(folder, &inner, &manifest)?;
                let live = manifest.entries().iter().filter(|entry| entry.is_alive());
                named.extend(live.map(|entry| format!("{location}/data/{}", file_name(entry.file_path()))));
            }
        }
    }
    Ok(named)
}
