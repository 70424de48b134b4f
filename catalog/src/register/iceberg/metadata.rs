//! Writes the next version of a register's Iceberg metadata. Only the manifests that are small, or that name a replaced
//! file, are written again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use iceberg::spec::{self, ManifestFile};

use super::draft::{Draft, NewSnapshot};
use super::schema::describe_file;
use crate::definitions::Definitions;
use crate::disk::file::StoredFile;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::published::Description;
use crate::register::Register;
use crate::register::data_file::DataFile;
use crate::register::output::location;
use crate::register::publish::RegisterContext;

/// A manifest with this many files is full. Smaller ones are merged once there are `SMALL_MANIFESTS_MAX` of them.
const FULL_MANIFEST_FILES: u32 = 256;
const SMALL_MANIFESTS_MAX: usize = 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ChangeKind {
    #[default]
    Append,
    /// The same rows in other files.
    Compact,
    /// Some rows go, and earlier snapshots keep them. Any added files have the rest of the removed ones.
    Delete,
    /// No earlier snapshot or manifest stays, since they have the bounds of the files that go.
    StartOver,
}

/// How the next version of the metadata changes a register's files.
#[derive(Default)]
pub(crate) struct FileChange {
    pub kind: ChangeKind,
    pub removed: Vec<Arc<DataFile>>,
    pub added: Vec<Arc<DataFile>>,
    /// The files of rows that leave the present snapshot, and stay for earlier points.
    pub set_aside: Vec<Arc<DataFile>>,
}

/// All that is needed to write the next version of a register's Iceberg metadata.
pub(crate) struct NewMetadata<'a> {
    pub register: &'a Register,
    pub definitions: &'a Definitions,
    pub context: &'a RegisterContext,
    pub change: &'a FileChange,
    pub through: CommitId,
    pub tags: &'a BTreeMap<String, CommitId>,
}

fn is_small(manifest: &ManifestFile) -> bool {
    manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0) < FULL_MANIFEST_FILES
}

fn paths<'a>(files: impl IntoIterator<Item = &'a Arc<DataFile>>) -> HashSet<&'a str> {
    files.into_iter().map(|data| data.file.relative.as_str()).collect()
}

impl NewMetadata<'_> {
    pub(super) fn description(&self, at: CommitId) -> Result<Description> {
        let table = self.definitions.version(self.register.id, at);
        let (_, table) = table.ok_or_else(|| Error::new(ErrorKind::Conflict, "The register is not visible yet."))?;
        Ok(self.definitions.describe(table.id, &table.columns, at))
    }

    pub(super) fn describe(&self, files: &[Arc<DataFile>], description: &Description) -> Result<Vec<spec::DataFile>> {
        files.iter().map(|data| describe_file(description, data, &self.context.folder)).collect()
    }

    /// Returns the new metadata file's path, and every file written, once they are durable.
    pub(crate) fn write(
        &self,
        now: Timestamp,
        expire_before: Option<Timestamp>,
    ) -> Result<(String, Vec<Arc<StoredFile>>)> {
        let (FileChange { kind, removed, added, set_aside }, description) =
            (self.change, self.description(self.through)?);
        let (previous, location) = (self.register.publication(), location(&*self.register.definition(0)?));
        let base = (previous.as_ref().map(|known| known.metadata_path.as_str()), *kind == ChangeKind::StartOver);
        let mut draft = Draft::open(&self.context.folder, location, base, now)?;

        let (before, gone, aside) = (self.register.files(), paths(removed), paths(set_aside));
        let kept = before.iter().filter(|data| !gone.contains(data.file.relative.as_str()));
        let mut all: Vec<_> = kept.chain(added).chain(set_aside).cloned().collect();
        all.sort_by_key(|data| data.summary.first);
        // The present never names the files of reverted rows.
        let counts = self.register.contents.lock().counts_at(CommitId::LATEST);
        let shown = |files: &[Arc<DataFile>]| files.iter().filter(|data| counts(data)).cloned().collect::<Vec<_>>();
        let mut live = shown(&all);
        live.retain(|data| !aside.contains(data.file.relative.as_str()));

        let operation = match kind {
            ChangeKind::Append | ChangeKind::StartOver => "append",
            ChangeKind::Compact => "replace",
            ChangeKind::Delete => "delete",
        };
        let schema = draft.describe(&description)?;
        let (mut next, removed) = (draft.next(operation, schema, self.through), shown(removed));
        next.added = self.describe(&if next.parent.is_some() { shown(added) } else { live.clone() }, &description)?;
        let is_idle = next.added.is_empty() && removed.is_empty();
        if !is_idle || next.parent.as_ref().is_none_or(|parent| parent.schema_id != next.schema.schema_id()) {
            self.take_over(&draft, &mut next, (&before, &description), paths(&removed))?;
            draft.advance(next)?;
        }
        expire_before.into_iter().for_each(|cutoff| draft.expire(cutoff));
        let (tags, bridge) = self.lay_lineage(&mut draft, &all, &paths(&live))?;
        draft.finish(tags, bridge)
    }

    /// Gives `next` the files of its parent. If it merges manifests, it goes on until every removed file has been found,
    /// and then for as long as they are small.
    fn take_over(
        &self,
        draft: &Draft,
        next: &mut NewSnapshot,
        (known, description): (&[Arc<DataFile>], &Description),
        mut removed: HashSet<&str>,
    ) -> Result<()> {
        let Some(parent) = &next.parent else { return Ok(()) };
        let mut manifests = draft.manifests(parent)?.into_iter().peekable();
        let known: HashMap<&str, _> = known.iter().map(|data| (data.file.relative.as_str(), data)).collect();
        let merges = !removed.is_empty() || manifests.clone().take_while(is_small).count() >= SMALL_MANIFESTS_MAX;
        while let Some(manifest) = manifests.next_if(|own| merges && (!removed.is_empty() || is_small(own))) {
            for mut earlier in draft.files(&manifest)? {
                let path = draft.find(earlier.file.file_path())?;
                let unknown = || Error::internal(format!("A manifest names {path}, and the catalog does not."));
                // Its bounds are written again in the present types.
                let data = known.get(path.as_str()).ok_or_else(unknown)?;
                earlier.file = describe_file(description, data, &self.context.folder)?;
                if removed.remove(path.as_str()) { &mut next.removed } else { &mut next.kept }.push(earlier);
            }
        }
        next.manifests = manifests.collect();
        match removed.is_empty() {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Conflict, "The register was compacted meanwhile.")),
        }
    }
}
