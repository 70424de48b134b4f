//! The snapshots that lead from a register's first row to each of its tags, and to the recent snapshots.
//!
//! A stream reads what each snapshot added, from the oldest ancestor of the present on, and an incremental read does so
//! between two. Plain expiry would make the one miss rows, and the other fail. So each tag's snapshot appends to that of
//! the tag before, and a *bridge* appends the rest of what the expired snapshots had.
//!
//! They are all worked out from the present files, and so keep no replaced file alive. The id of each is a hash of what
//! it is made of: it is written only when that changes, and a stream that stood in one that has changed gets an error.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use iceberg::spec::{self, PrimitiveLiteral};

use super::document::Snapshot;
use super::draft::{Draft, NewSnapshot, without_bounds};
use super::metadata::NewMetadata;
use crate::model::column::COMMIT;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::register::data_file::DataFile;
use crate::register::output::Output;

/// A tag's snapshot, and the present files with its rows.
#[derive(Clone)]
struct Tagged {
    commit: CommitId,
    snapshot: Snapshot,
    files: Vec<Arc<DataFile>>,
}

fn id_of(parts: impl Hash) -> i64 {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    (hasher.finish() >> 1) as i64
}

/// How many of a snapshot's rows a stream must have had before it.
fn rows_before(snapshot: &Snapshot) -> u64 {
    let added = if snapshot.operation() == "append" { snapshot.count("added-records") } else { 0 };
    snapshot.count("total-records").saturating_sub(added)
}

impl NewMetadata<'_> {
    /// `all` are the register's files in order, and `live` the paths of those in the present snapshot. Gives each tag's
    /// snapshot, and the bridge.
    pub(super) fn lay_lineage(
        &self,
        draft: &mut Draft,
        all: &[Arc<DataFile>],
        live: &HashSet<&str>,
    ) -> Result<(BTreeMap<String, i64>, Option<i64>)> {
        let logged: HashSet<i64> = draft.document.snapshot_log.iter().map(|logged| logged.snapshot_id).collect();
        let mut recent = draft.document.snapshots.clone();
        recent.retain(|snapshot| logged.contains(&snapshot.snapshot_id));
        recent.sort_by_key(|snapshot| snapshot.sequence_number);
        let oldest = recent.first().ok_or_else(|| Error::internal("The register has no snapshot."))?;
        // From the last delete on, each has the first so many of the present rows.
        let last_delete = recent.iter().rposition(|snapshot| !["append", "replace"].contains(&snapshot.operation()));
        let mut unused = &recent[last_delete.unwrap_or(0)..];
        let mut may_anchor = unused.len() == recent.len();

        let mut by_commit: Vec<_> = self.tags.iter().map(|(name, commit)| (*commit, name)).collect();
        by_commit.sort_unstable();
        // The anchor is the last tag that the bridge can follow. `leads_on` says whether the present descends from `last`.
        let (mut tags, mut last, mut anchor, mut leads_on) = (BTreeMap::new(), None::<Tagged>, None, true);
        for (commit, name) in by_commit {
            let counts = self.register.contents.lock().counts_at(commit);
            let files = all.iter().take_while(|data| data.summary.first.commit <= commit).filter(|data| counts(data));
            let files: Vec<_> = files.cloned().collect();
            let is_whole =
                |data: &Arc<DataFile>| data.summary.last.commit <= commit && live.contains(&*data.file.relative);
            let rows = files.iter().all(is_whole).then(|| files.iter().map(|data| data.summary.rows).sum::<u64>());
            // If rows of the tag before were reverted by this one, no append leads from there to here.
            let parent = last.filter(|last| last.files.iter().all(|data| counts(data)));
            let schema = draft.schema(&self.description(commit)?)?.schema_id();
            let is_same = |own: &Snapshot| Some(own.count("total-records")) == rows && own.schema_id == schema;
            let snapshot = match unused.iter().position(is_same).filter(|_| leads_on || parent.is_none()) {
                Some(place) => {
                    (unused, may_anchor, leads_on) = (&unused[place..], false, true);
                    unused[0].clone()
                }
                None => {
                    let snapshot = self.snapshot_of_tag(draft, (commit, &files), parent.as_ref(), oldest)?;
                    leads_on = may_anchor && rows.is_some_and(|rows| rows <= rows_before(oldest));
                    anchor = if leads_on { Some((commit, snapshot.clone())) } else { anchor };
                    snapshot
                }
            };
            tags.insert(name.clone(), snapshot.snapshot_id);
            last = Some(Tagged { commit, snapshot, files });
        }

        let parent = self.bridge(draft, anchor, oldest)?;
        let own = draft.document.snapshots.iter_mut().filter(|own| own.snapshot_id == oldest.snapshot_id);
        own.for_each(|own| own.parent_snapshot_id = parent);
        Ok((tags, parent))
    }

    /// A file that also has rows from before `parent` or after the tag is copied in part.
    fn snapshot_of_tag(
        &self,
        draft: &mut Draft,
        (commit, files): (CommitId, &[Arc<DataFile>]),
        parent: Option<&Tagged>,
        oldest: &Snapshot,
    ) -> Result<Snapshot> {
        let (description, commits) =
            (self.description(commit)?, parent.map_or(CommitId::FIRST, |own| own.commit.next())..=commit);
        let (schema, parent) = (draft.schema(&description)?, parent.map(|parent| &parent.snapshot));
        let files = files.iter().filter(|data| data.summary.last.commit >= *commits.start() && !commits.is_empty());
        let is_whole =
            |data: &DataFile| [data.summary.first, data.summary.last].iter().all(|end| commits.contains(&end.commit));
        let parts: Vec<_> =
            files.clone().map(|data| (&data.file.relative, (!is_whole(data)).then_some(&commits))).collect();
        let id = id_of((parent.map(|parent| parent.snapshot_id), schema.schema_id(), &parts));
        let same = parent.filter(|parent| parts.is_empty() && parent.schema_id == schema.schema_id());
        if let Some(known) = same.or(draft.document.snapshot(id)) {
            return Ok(known.clone());
        }
        let (output, mut added) = (Output::new(self.context, self.register)?, Vec::new());
        for data in files {
            if is_whole(data) {
                added.push(data.clone());
            } else if let Some(part) = output.copy_part(self.register, data, commits.clone())? {
                draft.written.push(part.file.clone());
                added.push(part);
            }
        }
        let (added, manifests) =
            (self.describe(&added, &description)?, parent.map(|own| draft.manifests(own)).transpose()?);
        let (parent, manifests) = (parent.cloned(), manifests.unwrap_or_default());
        draft.add(NewSnapshot { parent, added, manifests, ..NewSnapshot::aside(id, oldest, schema, commit) })
    }

    /// The parent that `oldest` is to have.
    fn bridge(
        &self,
        draft: &mut Draft,
        anchor: Option<(CommitId, Snapshot)>,
        oldest: &Snapshot,
    ) -> Result<Option<i64>> {
        let (after, parent) = anchor.unzip();
        let parent_id = parent.as_ref().map(|parent| parent.snapshot_id);
        if rows_before(oldest) == parent.as_ref().map_or(0, |parent| parent.count("total-records")) {
            return Ok(parent_id);
        }
        let id = id_of((parent_id, oldest.snapshot_id));
        if draft.document.snapshot(id).is_some() {
            return Ok(Some(id));
        }
        let schema = draft.document.schemas.iter().find(|schema| schema.schema_id() == oldest.schema_id).cloned();
        let schema = Arc::new(schema.ok_or_else(|| Error::internal("A snapshot has no schema."))?);
        let last_commit =
            |file: &spec::DataFile| match file.upper_bounds().get(&schema.field_id_by_name(COMMIT)?)?.literal() {
                PrimitiveLiteral::Long(commit) => Some(CommitId(*commit)),
                _ => None,
            };
        let (mut added, mut commit) = (Vec::new(), CommitId(0));
        for manifest in draft.manifests(oldest)? {
            for earlier in draft.files(&manifest)? {
                let last = last_commit(&earlier.file).ok_or_else(|| Error::internal("A manifest has no bounds."))?;
                let is_its_own = earlier.snapshot_id == oldest.snapshot_id && oldest.operation() == "append";
                if !is_its_own && Some(last) > after {
                    added.push((last, without_bounds(&earlier.file)?));
                    commit = commit.max(last);
                }
            }
        }
        added.sort_by_key(|(last, _)| *last);
        let manifests = parent.as_ref().map(|parent| draft.manifests(parent)).transpose()?.unwrap_or_default();
        let added = added.into_iter().map(|(_, file)| file).collect();
        draft.add(NewSnapshot { parent, added, manifests, ..NewSnapshot::aside(id, oldest, schema, commit) })?;
        Ok(Some(id))
    }
}
