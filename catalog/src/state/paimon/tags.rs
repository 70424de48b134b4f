//! A tag is a snapshot outside the chain. It shares the files of the newest snapshot, or of the tag before it. It blocks.

use std::collections::BTreeMap;

use paimon::spec::CommitKind;
use serde_json::Value;

use super::ledger::{DataFile, Ledger, Numbering, SortedRun, TagFiles};
use super::manifest::NewSnapshot;
use super::publish::{Publisher, RUNS_MAX, first_to_join};
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::table::COMMIT_PROPERTY;
use crate::state::history::versions::Window;

/// Added to a commit, it gives an id that no snapshot has.
const BELOW_SNAPSHOTS: i64 = -1_000_000_000_000_000;

/// The rows at the last commit of the past that was tagged.
#[derive(Default)]
struct PastRows {
    commit: CommitId,
    schema: usize,
    runs: Vec<SortedRun>,
}

impl Publisher<'_> {
    /// Drops the tags that are gone, and adds those up to the ledger's commit.
    pub(super) fn update_tags(&mut self, ledger: &mut Ledger, tags: &BTreeMap<String, CommitId>) -> Result<()> {
        let gone: Vec<_> = ledger.tags.extract_if(.., |name, tag| tags.get(name) != Some(&tag.commit)).collect();
        let is_new =
            |(name, commit): &(&String, &CommitId)| **commit <= ledger.through && !ledger.tags.contains_key(*name);
        let (mut new, mut past) = (Vec::from_iter(tags.iter().filter(is_new)), PastRows::default());
        if gone.is_empty() && new.is_empty() && last_unsettled(ledger).is_none() {
            return Ok(());
        }
        ledger.passing_files.extend(gone.into_iter().flat_map(|(_, tag)| tag.files));
        ledger.passing_files.sort_unstable();
        ledger.passing_files.dedup();
        new.sort_by_key(|(_, commit)| **commit);
        for (name, commit) in new {
            let tag = self.tag(ledger, *commit, &mut past)?;
            ledger.tags.insert(name.clone(), tag);
        }
        settle_ids(ledger).and_then(|()| self.store(ledger, None))
    }

    fn tag(&mut self, ledger: &Ledger, commit: CommitId, past: &mut PastRows) -> Result<TagFiles> {
        let last_change = ledger.last_change()?;
        let numbering = if commit >= last_change { Numbering::Snapshot } else { Numbering::Unsettled };
        let tag = |snapshot, files| Ok(TagFiles { commit, snapshot, files, numbering, has_row: false });
        let schema = self.find_schema(commit)?.filter(|own| own.history.check_complete(commit, None).is_ok());
        let Some(schema) = schema.map(|own| own.id) else { return tag(None, Vec::new()) };
        let mut twins =
            ledger.tags.values().filter(|tag| tag.commit == commit || tag.commit.min(commit) >= last_change);
        if let Some((text, files)) = twins.find_map(|twin| Some((twin.snapshot.as_ref()?, &twin.files))) {
            let mut snapshot: Value = serde_json::from_str(text)?;
            snapshot["id"] = ledger.snapshot_id.into();
            snapshot["commitIdentifier"] = commit.0.into();
            snapshot["properties"][COMMIT_PROPERTY] = commit.to_string().into();
            snapshot["timeMillis"] = (self.now.0 / 1000).into();
            return tag(Some(format!("{snapshot:#}")), files.clone());
        }
        let runs = if commit >= last_change { &ledger.runs } else { self.advance(past, commit, schema)? };
        let rows: Vec<DataFile> = runs.iter().flat_map(|run| run.files.clone()).collect();
        let (id, kind, time, schemas) = (ledger.snapshot_id, CommitKind::APPEND, self.now, &self.schemas[..=schema]);
        let snapshot =
            NewSnapshot { id, kind, commit, time, schemas, base: &rows, removed: &[], added: &[], changelog: &[] };
        let (snapshot, manifests) = snapshot.write(&self.table.folder)?;
        let (files, paths): (Vec<_>, Vec<_>) = manifests.into_iter().unzip();
        self.new_files.extend(files);
        tag(Some(snapshot), rows.iter().map(DataFile::path).chain(paths).collect())
    }

    /// Writes only what has changed since, so that many tags cost little more than one.
    fn advance<'b>(&mut self, past: &'b mut PastRows, commit: CommitId, schema: usize) -> Result<&'b Vec<SortedRun>> {
        let kept = match past.runs.len() {
            _ if past.schema != schema => 0,
            count if count < RUNS_MAX => count,
            _ => first_to_join(&past.runs),
        };
        let after = past.runs.get(kept).map_or(past.commit, |run| run.after);
        let (kept, run) = self.write_run(kept, Window { after, through: commit })?;
        past.runs.truncate(kept);
        past.runs.extend(Some(run).filter(|run| !run.files.is_empty()));
        (past.commit, past.schema) = (commit, schema);
        Ok(&past.runs)
    }
}

fn last_unsettled(ledger: &Ledger) -> Option<CommitId> {
    let shown = ledger.tags.values().filter(|tag| tag.snapshot.is_some());
    shown.filter(|tag| tag.numbering == Numbering::Unsettled).map(|tag| tag.commit).max()
}

/// No id is free between two snapshots, so a tag that lies there is numbered by its commit, and all those before it too.
fn settle_ids(ledger: &mut Ledger) -> Result<()> {
    let Some(last) = last_unsettled(ledger) else { return Ok(()) };
    for tag in ledger.tags.values_mut().filter(|tag| tag.commit <= last && tag.numbering != Numbering::Commit) {
        let Some(text) = &tag.snapshot else { continue };
        let mut snapshot: Value = serde_json::from_str(text)?;
        snapshot["id"] = (BELOW_SNAPSHOTS + tag.commit.0).into();
        (tag.snapshot, tag.numbering, tag.has_row) = (Some(format!("{snapshot:#}")), Numbering::Commit, false);
    }
    Ok(())
}
