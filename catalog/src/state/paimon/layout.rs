//! Where Paimon expects each file, and the files that make a snapshot or a tag appear. It blocks.

use std::collections::HashSet;
use std::sync::Arc;

use paimon::spec::Snapshot;
use serde_json::Value;

use super::ledger::Ledger;
use super::schema::PaimonSchema;
use crate::disk::file::StoredFile;
use crate::disk::{Folder, STATE};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};
use crate::model::table::TableName;

pub(super) const MANIFESTS: &str = "manifest";
const SCHEMAS: &str = "schema";
const SNAPSHOTS: &str = "snapshot";
const TAGS: &str = "tag";
const CONSUMERS: &str = "consumer";
const FAR_AHEAD: i64 = 1 << 62;
const BUCKET_PREFIX: &str = "bucket-";
/// Leaves room for `.db` within the 255 bytes that file systems allow.
const FOLDER_NAME_BYTES_MAX: usize = 200;

#[derive(Clone)]
pub(super) struct TableFolder {
    folder: Arc<Folder>,
    /// Under the warehouse.
    pub relative: String,
}

pub(super) fn bucket_folder(bucket: i32) -> String {
    format!("{BUCKET_PREFIX}{bucket}")
}

/// Letters, digits, `_` and `-` stay. Any other byte becomes `~` and two hex digits, since
/// paths, URLs and Paimon's own names give many of them a meaning.
fn folder_name(name: &str) -> String {
    let mut safe = String::new();
    for character in name.chars() {
        match character.is_alphanumeric() || matches!(character, '_' | '-') {
            true => safe.push(character),
            false => safe.extend(character.to_string().bytes().map(|byte| format!("~{byte:02X}"))),
        }
    }
    if safe.len() > FOLDER_NAME_BYTES_MAX {
        safe.truncate(safe.floor_char_boundary(FOLDER_NAME_BYTES_MAX));
        safe += &format!("~~{:.16}", blake3::hash(name.as_bytes()).to_hex().as_str());
    }
    safe
}

impl TableFolder {
    pub(super) fn new(folder: Arc<Folder>, name: &TableName) -> Self {
        Self { folder, relative: format!("{STATE}/{}.db/{}", folder_name(&name.schema), folder_name(&name.table)) }
    }

    pub(super) fn new_file(&self, folder: &str, name: &str) -> Result<Arc<StoredFile>> {
        self.folder.new_file(&format!("{}/{folder}", self.relative), name)
    }

    fn put(&self, folder: &str, name: &str, text: &str) -> Result<()> {
        self.put_all(folder, vec![(name.to_owned(), text)])
    }

    /// A reader sees all of a file or none of it.
    fn put_all(&self, folder: &str, texts: Vec<(String, &str)>) -> Result<()> {
        let mut changed = Vec::new();
        for (name, text) in texts {
            let relative = self.in_warehouse(&format!("{folder}/{name}"));
            // Only snapshots and schemas get a checksum. Tags, `LATEST` and `EARLIEST` are written again with other
            // contents, so they are checked against the ledger instead.
            if folder != TAGS && name.contains('-') {
                self.folder.inventory.set_checksum(&relative, blake3::hash(text.as_bytes()));
            }
            match self.folder.read_if_any(&relative) {
                Ok(Some(bytes)) if bytes == text.as_bytes() => {}
                found => changed.push((relative, text.as_bytes(), matches!(found, Ok(None)))),
            }
        }
        // Temporary files are written among the manifests, where no reader lists files and a sweep finds them after a crash.
        self.folder.put_all(&changed, &self.in_warehouse(MANIFESTS))
    }

    fn in_warehouse(&self, inside: &str) -> String {
        format!("{}/{inside}", self.relative)
    }

    fn stored_schema(&self, id: usize) -> Result<Option<Value>> {
        let stored = self.folder.read_if_any(&self.in_warehouse(&format!("{SCHEMAS}/schema-{id}")))?;
        Ok(stored.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// A schema that is there already can only get other comments.
    pub(super) fn put_schema(&self, schema: &PaimonSchema, time: Timestamp) -> Result<()> {
        let (mut json, stored) = (schema.json(), self.stored_schema(schema.id)?);
        json["timeMillis"] = stored.and_then(|stored| stored["timeMillis"].as_i64()).unwrap_or(time.0 / 1000).into();
        self.put(SCHEMAS, &format!("schema-{}", schema.id), &format!("{json:#}"))
    }

    /// Whether its file has other field ids, names or types than it would get now, as format 1 gave some.
    pub(super) fn contradicts(&self, schema: &PaimonSchema) -> Result<bool> {
        let fields = |json: Value| {
            let each = json["fields"].as_array().into_iter().flatten();
            Vec::from_iter(each.map(|field| ["id", "name", "type"].map(|part| field[part].clone())))
        };
        Ok(self.stored_schema(schema.id)?.is_some_and(|stored| fields(stored) != fields(schema.json())))
    }

    /// The file of each stream with a `consumer-id`, and the next snapshot that it will read. That is unknown while the
    /// stream is writing the file.
    fn consumers(&self) -> Result<Vec<(String, Option<i64>)>> {
        let (mut files, prefix) =
            (self.folder.list(&self.in_warehouse(CONSUMERS))?, self.in_warehouse(&format!("{CONSUMERS}/consumer-")));
        files.retain(|relative| relative.starts_with(&prefix));
        let next = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).ok()?["nextSnapshot"].as_i64();
        files.into_iter().map(|file| self.folder.read_if_any(&file).map(|bytes| (file, bytes.and_then(next)))).collect()
    }

    /// The earliest snapshot that a consumer has yet to read, of those that are left.
    pub(super) fn first_unconsumed(&self, earliest: i64) -> Result<i64> {
        let each = self.consumers()?.into_iter().map(|(_, next)| next.unwrap_or(earliest));
        Ok(each.filter(|next| *next >= earliest).min().unwrap_or(i64::MAX))
    }

    /// Paimon lets a consumer whose next snapshot has expired go on from the earliest, and so miss changes. One whose next
    /// lies far ahead gets an error.
    pub(super) fn fail_consumers_before(&self, earliest: i64) -> Result<()> {
        let (text, drafts) = (format!(r#"{{"nextSnapshot": {FAR_AHEAD}}}"#), self.in_warehouse(MANIFESTS));
        let mut behind = self.consumers()?.into_iter().filter(|(_, next)| next.is_some_and(|next| next < earliest));
        behind.try_for_each(|(relative, _)| self.folder.put(&relative, text.as_bytes(), &drafts, false))
    }

    pub(super) fn remove(&self, inside: &str) -> Result<()> {
        self.folder.remove(&self.in_warehouse(inside))
    }

    /// Gives how many files there should be, and what is wrong with any.
    pub(super) fn verify(&self, ledger: &Ledger, known: HashSet<String>) -> (u64, Vec<Error>) {
        let tags =
            ledger.tags.iter().filter_map(|(name, tag)| Some((format!("{TAGS}/tag-{name}"), tag.snapshot.clone()?)));
        let hints = [("LATEST", ledger.snapshot_id), ("EARLIEST", ledger.earliest_id)]
            .map(|(name, id)| (format!("{SNAPSHOTS}/{name}"), id.to_string()));
        let newest = (format!("{SNAPSHOTS}/snapshot-{}", ledger.snapshot_id), ledger.snapshot.clone());
        let has_text = |(inside, text): (String, String)| match self.folder.read(&self.in_warehouse(&inside))?
            == text.as_bytes()
        {
            true => Ok(()),
            false => Err(self
                .folder
                .error(&self.in_warehouse(&inside), "it is damaged, as its text is not the one that was written")),
        };
        let last_schema = serde_json::from_str::<Snapshot>(&ledger.snapshot).map_or(0, |snapshot| snapshot.schema_id());
        let snapshots = (ledger.earliest_id..ledger.snapshot_id).map(|id| format!("{SNAPSHOTS}/snapshot-{id}"));
        let others =
            known.into_iter().chain(snapshots).chain((0..=last_schema).map(|id| format!("{SCHEMAS}/schema-{id}")));
        let outcomes: Vec<_> = tags
            .chain(hints)
            .chain([newest])
            .map(has_text)
            .chain(others.map(|inside| self.folder.verify(&self.in_warehouse(&inside))))
            .collect();
        (outcomes.len() as u64, outcomes.into_iter().filter_map(Result::err).collect())
    }

    /// Snapshots go first, so that a reader finds no table instead of a broken one. A consumer whose file is gone begins
    /// again, and never learns of the rows that went.
    pub(super) fn remove_all(&self, keeps_consumers: bool) -> Result<()> {
        self.folder.remove_folder(&self.in_warehouse(SNAPSHOTS))?;
        if !keeps_consumers || self.folder.list(&self.in_warehouse(CONSUMERS))?.is_empty() {
            return self.folder.remove_folder(&self.relative);
        }
        self.fail_consumers_before(FAR_AHEAD)?;
        let (files, own) = (self.folder.files_under(&self.relative)?, self.in_warehouse(""));
        let inner: HashSet<&str> = files.iter().filter_map(|path| path.strip_prefix(&own)?.split('/').next()).collect();
        inner
            .iter()
            .filter(|name| **name != CONSUMERS)
            .try_for_each(|name| self.folder.remove_folder(&self.in_warehouse(name)))
    }

    pub(super) fn show_snapshot(&self, ledger: &Ledger) -> Result<()> {
        self.put(SNAPSHOTS, &format!("snapshot-{}", ledger.snapshot_id), &ledger.snapshot)?;
        self.put(SNAPSHOTS, "LATEST", &ledger.snapshot_id.to_string())?;
        self.put(SNAPSHOTS, "EARLIEST", &ledger.earliest_id.to_string())?;
        // Expired snapshots are removed oldest first, so that a crash leaves no gap at which this search would stop.
        let mut expired = Vec::new();
        for name in (1..ledger.earliest_id).rev().map(|id| format!("{SNAPSHOTS}/snapshot-{id}")) {
            if !self.folder.has(&self.in_warehouse(&name))? {
                break;
            }
            expired.push(name);
        }
        expired.iter().rev().try_for_each(|name| self.remove(name))
    }

    pub(super) fn show_tags<'a>(&self, names: impl Iterator<Item = &'a String>, ledger: &Ledger) -> Result<()> {
        let mut texts = Vec::new();
        for name in names {
            match ledger.tags.get(name).and_then(|tag| tag.snapshot.as_deref()) {
                Some(text) => texts.push((format!("tag-{name}"), text)),
                None => self.remove(&format!("{TAGS}/tag-{name}"))?,
            }
        }
        self.put_all(TAGS, texts)
    }

    /// Shows readers the ledger's snapshot and tags, whatever the folder holds.
    pub(super) fn show_all(&self, ledger: &Ledger) -> Result<()> {
        self.show_snapshot(ledger)?;
        self.show_tags(ledger.tags.keys(), ledger)?;
        let known = ledger.tags.keys().map(|name| format!("{TAGS}/tag-{name}")).collect();
        self.remove_unknown(self.folder.list(&self.in_warehouse(TAGS))?, &known)
    }

    /// Removes what a crash or a failed publish left.
    pub(super) fn sweep(&self, known: &HashSet<String>) -> Result<()> {
        let (mut files, folders) = (
            self.folder.files_under(&self.relative)?,
            [&format!("{MANIFESTS}/"), BUCKET_PREFIX].map(|name| self.in_warehouse(name)),
        );
        files.retain(|relative| folders.iter().any(|folder| relative.starts_with(folder)));
        self.remove_unknown(files, known)
    }

    fn remove_unknown(&self, files: Vec<String>, known: &HashSet<String>) -> Result<()> {
        let own = self.in_warehouse("");
        let names = files.iter().filter_map(|relative| relative.strip_prefix(&own));
        names.filter(|name| !known.contains(*name)).try_for_each(|name| self.remove(name))
    }
}
