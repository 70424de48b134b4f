//! A Hudi timeline over a register's published files: copy-on-write, table version 6, with no meta fields. It all blocks.
//!
//! Hudi's readers list the table's root. They take each file there whose name has the instant of a commit, unless some
//! commit says that it was replaced. So a commit stays for as long as a file that it adds or replaces is there.

pub(super) mod instant;
mod schema;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::data_file::DataFile;
use crate::disk::Folder;
use crate::model::error::Result;
use crate::model::published::Description;
use instant::Instant;

const TIMELINE: &str = ".hoodie";
const PROPERTIES: &str = ".hoodie/hoodie.properties";
const PARTITION_MARKER: &str = ".hoodie_partition_metadata";

/// The commits that have been read from the folder so far. None is ever changed.
#[derive(Debug, Default)]
pub(super) struct Timeline(BTreeMap<Instant, Commit>);

#[derive(Debug)]
struct Commit {
    relative: String,
    schema: String,
    /// The ids of files.
    replaced: Vec<String>,
}

impl Commit {
    fn of(relative: String, json: &Value) -> Option<Self> {
        let replaced = serde_json::from_value(json["partitionToReplaceFileIds"][""].clone()).unwrap_or_default();
        Some(Self { relative, schema: json["extraMetadata"]["schema"].as_str()?.to_owned(), replaced })
    }
}

fn properties(location: &str) -> String {
    let (name, mut checksum) = (location.rsplit('/').next().unwrap_or_default().replace('-', "_"), flate2::Crc::new());
    checksum.update(format!(".t{name}").as_bytes());
    let settings = [
        ("table.name", &*format!("t{name}")),
        ("table.checksum", &checksum.sum().to_string()),
        ("table.type", "COPY_ON_WRITE"),
        ("table.version", "6"),
        ("table.base.file.format", "PARQUET"),
        ("table.keygenerator.class", "org.apache.hudi.keygen.NonpartitionedKeyGenerator"),
        ("table.timeline.timezone", "UTC"),
        ("timeline.layout.version", "1"),
        ("archivelog.folder", "archived"),
        ("populate.meta.fields", "false"),
        ("datasource.write.drop.partition.columns", "false"),
    ];
    settings.map(|(key, value)| format!("hoodie.{key}={value}\n")).concat()
}

/// The temporary file is written among the Iceberg metadata, where no reader lists files and a sweep finds it.
fn put(folder: &Folder, location: &str, inside: &str, text: &str) -> Result<()> {
    folder.put(&format!("{location}/{inside}"), text.as_bytes(), &format!("{location}/metadata"), false)
}

impl Timeline {
    pub(super) fn remove(&mut self, folder: &Folder, location: &str) -> Result<()> {
        self.0.clear();
        [PROPERTIES, PARTITION_MARKER].iter().try_for_each(|name| folder.remove(&format!("{location}/{name}")))?;
        folder.remove_folder(&format!("{location}/{TIMELINE}"))
    }

    /// A commit that is damaged is removed, and so made again like one that is missing.
    fn read(&mut self, folder: &Folder, listed: &[String]) -> Result<()> {
        let mut known = std::mem::take(&mut self.0);
        for relative in listed {
            let name = relative.rsplit('/').next().and_then(|name| name.split_once('.'));
            let Some(instant) = name.and_then(|(instant, _)| Instant::parse(instant)) else { continue };
            let parse = |bytes: Vec<u8>| Commit::of(relative.clone(), &serde_json::from_slice(&bytes).ok()?);
            match known.remove(&instant).map_or_else(|| folder.read(relative).map(parse), |own| Ok(Some(own)))? {
                Some(commit) => drop(self.0.insert(instant, commit)),
                None => folder.remove(relative)?,
            }
        }
        Ok(())
    }

    pub(super) fn update(
        &mut self,
        folder: &Folder,
        location: &str,
        description: &Description,
        files: &[Arc<DataFile>],
    ) -> Result<()> {
        let wanted =
            files.iter().map(|data| Instant::of_file(&data.file.relative).map(|(instant, id)| (id, (instant, data))));
        // Files from before the register was exposed are about to get new names.
        let Some(wanted) = wanted.collect::<Option<BTreeMap<_, _>>>() else { return Ok(()) };
        let (listed, root) = (folder.list(&format!("{location}/{TIMELINE}"))?, folder.list(location)?);
        self.read(folder, &listed)?;
        let present: Vec<(Instant, &str)> = root.iter().filter_map(|relative| Instant::of_file(relative)).collect();

        let needed = wanted.values().map(|(instant, _)| *instant).chain([Instant::FIRST]);
        let mut pending: BTreeSet<Instant> = needed.filter(|instant| !self.0.contains_key(instant)).collect();
        let replaced: BTreeSet<&str> =
            self.0.values().flat_map(|commit| &commit.replaced).map(String::as_str).collect();
        // Some files of a commit may not be for the present, such as those of reverted rows.
        let shown = present.iter().filter(|(instant, _)| self.0.contains_key(instant) || pending.contains(instant));
        let mut unwanted: Vec<&str> =
            shown.map(|(_, id)| *id).filter(|id| !wanted.contains_key(id) && !replaced.contains(id)).collect();
        // Readers take the schema of the latest commit.
        let (schema, latest) = (schema::avro_schema(description), self.0.last_key_value());
        let is_outdated =
            latest.is_some_and(|(instant, commit)| commit.schema != schema && pending.last() < Some(instant));
        if is_outdated || (!unwanted.is_empty() && pending.iter().all(|instant| *instant == Instant::FIRST)) {
            pending.insert(latest.map_or(Instant::FIRST, |(instant, _)| *instant).and_later());
        }
        for instant in pending {
            let added = wanted.iter().filter(|(_, (own, _))| *own == instant).map(|(id, (_, data))| {
                let (rows, bytes, path) =
                    (data.summary.rows, data.summary.bytes, data.file.relative.rsplit('/').next());
                json!({
                    "fileId": id, "path": path, "partitionPath": "", "prevCommit": "null",
                    "numWrites": rows, "numInserts": rows, "totalWriteBytes": bytes, "fileSizeInBytes": bytes,
                })
            });
            let mut json = json!({
                "operationType": "INSERT", "compacted": false, "extraMetadata": {"schema": schema},
                "partitionToWriteStats": {"": added.collect::<Value>()},
            });
            let mut name = format!("{TIMELINE}/{instant}.commit");
            if !unwanted.is_empty() && instant != Instant::FIRST {
                json["operationType"] = "INSERT_OVERWRITE".into();
                json["partitionToReplaceFileIds"] = json!({"": std::mem::take(&mut unwanted)});
                name = format!("{TIMELINE}/{instant}.replacecommit");
            }
            put(folder, location, &name, &json.to_string())?;
            self.0.extend(Commit::of(format!("{location}/{name}"), &json).map(|commit| (instant, commit)));
        }
        // These come last, so that readers find no table before they find a whole one.
        let marker = format!("commitTime={}\npartitionDepth=0\n", Instant::FIRST);
        for (name, text) in [(PARTITION_MARKER, marker), (PROPERTIES, properties(location))] {
            if !listed.iter().chain(&root).any(|relative| relative.ends_with(name)) {
                put(folder, location, name, &text)?;
            }
        }
        self.expire(folder, &present)
    }

    fn expire(&mut self, folder: &Folder, present: &[(Instant, &str)]) -> Result<()> {
        let (mut instants, ids): (BTreeSet<Instant>, BTreeSet<&str>) = present.iter().copied().unzip();
        instants.extend([Instant::FIRST].iter().chain(self.0.keys().next_back()));
        let is_idle = |instant: &Instant, commit: &mut Commit| {
            !instants.contains(instant) && !commit.replaced.iter().any(|id| ids.contains(id.as_str()))
        };
        self.0.extract_if(.., is_idle).try_for_each(|(_, commit)| folder.remove(&commit.relative))
    }
}
