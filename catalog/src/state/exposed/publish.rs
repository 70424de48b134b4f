//! One round of work on exposed state: its runs, Iceberg's snapshots and tags, the Delta log, and expiry. It blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::json;

use super::ledger::{Ledger, Run};
use super::runs::Runs;
use super::{ExposedTable, Request, Work, position_deletes};
use crate::disk::file::make_durable;
use crate::disk::unused::{Tidied, Urgency};
use crate::model::column::{Column, ColumnType};
use crate::model::delta_features::DeltaFeature;
use crate::model::error::{Error, Result};
use crate::model::formats::Format;
use crate::model::ids::{CommitId, HistoryId};
use crate::model::published::Description;
use crate::register::delta::{DeltaChange, DeltaFile, DeltaTable};
use crate::register::iceberg::document::Document;
use crate::register::iceberg::draft::{Draft, NewSnapshot, new_snapshot_id};
use crate::register::iceberg::schema::describe_file;
use crate::state::field_ids::FieldIds;
use crate::state::history::History;
use crate::state::paimon::Goal;

pub(super) struct Publisher<'a> {
    table: &'a ExposedTable,
    request: &'a Request,
    /// Of each definition, with field ids that last.
    columns: HashMap<HistoryId, Vec<Column>>,
}

impl<'a> Publisher<'a> {
    pub(super) fn new(table: &'a ExposedTable, request: &'a Request) -> Self {
        let (generations, mut ids) = (request.state.generations(), FieldIds::new(1, ColumnType::widens_to));
        let each = generations.iter().map(|(_, history)| {
            (history.id(), ids.next(history.table().columns.iter().map(Column::published).collect()))
        });
        Self { table, request, columns: each.collect() }
    }

    /// A hidden key is in the files, where it finds the rows, and in no schema.
    fn describe(&self, history: &History, at: CommitId) -> Description {
        let shown = self.columns.get(&history.id()).map_or(&[][..], |all| &all[..history.table().user_columns().len()]);
        self.request.head.definitions.describe(self.table.id, shown, at)
    }

    fn is_readable(&self, commit: CommitId) -> bool {
        let check = |history: Arc<History>| history.check_not_stalled(commit).and(history.check_complete(commit, None));
        self.request.state.history_at(commit).and_then(check).is_ok()
    }

    pub(super) fn publish(
        &self,
        work: &mut Work,
        known: Option<&Ledger>,
        through: CommitId,
        tags: &BTreeMap<String, CommitId>,
    ) -> Result<()> {
        let (ExposedTable { context, location, .. }, Request { formats, state, head, goal, now, .. }) =
            (self.table, self.request);
        let (folder, erasure, has_iceberg) =
            (&*context.folder, state.last_erasure(head), formats.contains(&Format::Iceberg));
        let (url, previous) = (folder.url(location), known.and_then(|known| known.metadata_path.as_deref()));
        let kept = known.filter(|known| known.formats == *formats && known.url == url && known.erasure >= erasure);
        let mut ledger = kept.cloned().unwrap_or_else(|| {
            let holds_erased = known.is_none_or(|known| known.holds_erased || known.erasure < erasure);
            Ledger { formats: formats.clone(), url, erasure, holds_erased, ..Ledger::default() }
        });
        if kept.is_some_and(|own| own.through >= through && own.tags == *tags) && *goal != Goal::Compact {
            return Ok(());
        }
        // The table's uuid stays through an erasure, since readers that have it open check it.
        let open = || Draft::open(folder, location.clone(), (previous, kept.is_none()), *now);
        let mut draft = has_iceberg.then(open).transpose()?;
        let (mut placed, mut new) = (BTreeMap::new(), BTreeMap::<CommitId, Vec<&String>>::new());
        for (name, commit) in tags.iter().filter(|_| has_iceberg) {
            match draft.as_ref().filter(|_| ledger.tags.get(name) == Some(commit)) {
                Some(draft) => placed.extend(draft.document.refs.get(name).map(|own| (name.clone(), own.snapshot_id))),
                None if self.is_readable(*commit) => new.entry(*commit).or_default().push(name),
                None => {}
            }
        }
        let (new_rows, new_others) = Default::default();
        let mut runs =
            Runs { table: self.table, state, columns: &self.columns, index: &mut work.index, new_rows, new_others };
        // It stops at each tag on the way, so that the tags share their files.
        let through = through.max(ledger.through);
        new.entry(through).or_default();
        for (stop, names) in new {
            let is_past = stop < ledger.through;
            if !is_past {
                runs.advance(&mut ledger, stop, stop == through && *goal == Goal::Compact)?;
            }
            let Some(draft) = &mut draft else { continue };
            let twin = placed.iter().find(|(name, _)| tags.get(*name) == Some(&stop)).map(|(_, id)| *id);
            let id = match twin {
                _ if !is_past => self.snapshot(draft, &runs, &ledger)?,
                Some(id) => id,
                None => self.snapshot_aside(draft, &mut runs, stop)?,
            };
            placed.extend(names.into_iter().map(|name| (name.clone(), id)));
        }
        let (path, metadata) = draft.map(|draft| draft.finish(placed, None)).transpose()?.unzip();
        (ledger.metadata_path, ledger.tags) = (path, tags.clone());
        make_durable(&runs.new_others)?;
        let written =
            runs.new_rows.values().map(|data| &data.file).chain(&runs.new_others).chain(metadata.iter().flatten());
        written.for_each(|file| file.keep());
        self.table.record(Some(ledger))
    }

    /// The Iceberg files of `runs`, less those in `listed`.
    fn added(
        &self,
        next: &mut NewSnapshot,
        writer: &Runs,
        runs: &[Run],
        listed: &BTreeSet<String>,
        description: &Description,
    ) -> Result<()> {
        let folder = &self.table.context.folder;
        for own in runs.iter().flat_map(|run| &run.files).filter(|own| !listed.contains(&own.file.path)) {
            let data =
                writer.new_rows.get(&own.file.path).ok_or_else(|| Error::internal("The manifests lack a file."))?;
            next.added.push(describe_file(description, data, folder)?);
        }
        for own in runs.iter().flat_map(|run| &run.deletes).filter(|own| !listed.contains(&own.path)) {
            next.added.push(position_deletes::describe(own, folder)?);
        }
        Ok(())
    }

    /// Makes the ledger's files the present, unless they are so already.
    fn snapshot(&self, draft: &mut Draft, writer: &Runs, ledger: &Ledger) -> Result<i64> {
        let description = self.describe(&*self.request.state.history_at(ledger.through)?, ledger.through);
        let schema = draft.describe(&description)?;
        // A stream takes only appends, and would miss what was replaced. This way it gets an error.
        let (mut next, mut listed) = (draft.next("overwrite", schema, ledger.through), BTreeSet::new());
        let deletes = ledger.runs.iter().flat_map(|run| &run.deletes);
        let wanted: BTreeSet<&String> =
            ledger.row_files().map(|own| &own.file).chain(deletes).map(|own| &own.path).collect();
        for manifest in next.parent.as_ref().map(|parent| draft.manifests(parent)).transpose()?.unwrap_or_default() {
            for earlier in draft.files(&manifest)? {
                let path = draft.find(earlier.file.file_path())?;
                if wanted.contains(&path) { &mut next.kept } else { &mut next.removed }.push(earlier);
                listed.insert(path);
            }
        }
        self.added(&mut next, writer, &ledger.runs, &listed, &description)?;
        let (id, is_idle) = (next.id, next.added.is_empty() && next.removed.is_empty());
        match next.parent.as_ref().filter(|parent| is_idle && parent.schema_id == next.schema.schema_id()) {
            Some(same) => Ok(same.snapshot_id),
            None => draft.advance(next).map(|()| id),
        }
    }

    /// A tag of an earlier commit needs its own copy of the rows.
    fn snapshot_aside(&self, draft: &mut Draft, writer: &mut Runs, commit: CommitId) -> Result<i64> {
        let (description, run) =
            (self.describe(&*self.request.state.history_at(commit)?, commit), writer.write_all(commit)?);
        let schema = draft.schema(&description)?;
        let current = draft.document.current().ok_or_else(|| Error::internal("Exposed state has no snapshot."))?;
        let mut aside = NewSnapshot::aside(new_snapshot_id(), current, schema, commit);
        self.added(&mut aside, writer, &[run], &BTreeSet::new(), &description)?;
        Ok(draft.add(aside)?.snapshot_id)
    }

    pub(super) fn update_delta(&self, work: &mut Work, ledger: &Ledger) -> Result<()> {
        if !ledger.formats.contains(&Format::Delta) {
            return self.table.delta().remove();
        }
        // A log never loses a feature, so it has those of every definition so far.
        let generations = self.request.state.generations();
        let so_far = generations.iter().filter(|(since, _)| *since <= ledger.through);
        let fields = so_far.flat_map(|(_, history)| history.table().user_columns()).flat_map(Column::family);
        let needed = fields.flat_map(|field| DeltaFeature::needed_by(field, &[])).map(|(feature, _)| feature);
        let files = ledger.row_files().map(|own| DeltaFile {
            relative: own.file.path.clone(),
            bytes: own.file.bytes,
            statistics: json!({"numRecords": own.file.rows}),
            vector: own.vector.as_ref().map(|vector| vector.descriptor(own.deleted)),
        });
        let wanted = DeltaTable {
            commit: ledger.through,
            description: &self.describe(&*self.request.state.history_at(ledger.through)?, ledger.through),
            features: needed.chain([DeltaFeature::DeletionVectors]).collect(),
            earlier: &[],
            files: files.collect(),
        };
        self.table.delta().update(
            &mut work.delta,
            &wanted,
            (DeltaChange::Rows, self.request.now),
            &*self.table.context.log,
        )
    }

    pub(super) fn tidy(&self, work: &mut Work, mut ledger: Ledger) -> Result<Tidied> {
        let (ExposedTable { context, location, .. }, now) = (self.table, self.request.now);
        let (folder, grace_start, mut snapshots) = (&*context.folder, context.limits.grace_start(now), 0);
        let (cutoff, mut has_more) =
            (if let Goal::Expire(time) = self.request.goal { time } else { grace_start }, false);
        if let Some(path) = &ledger.metadata_path {
            let document = Document::read(folder, path)?;
            (snapshots, has_more) = (document.count_expired(cutoff) as u64, document.snapshot_log.len() > 1);
            if snapshots > 0 && ledger.url == folder.url(location) {
                let mut draft = Draft::open(folder, location.clone(), (Some(path), false), now)?;
                draft.expire(cutoff);
                let tags = document.refs.into_iter().filter(|(name, _)| ledger.tags.contains_key(name));
                let (path, written) = draft.finish(tags.map(|(name, own)| (name, own.snapshot_id)).collect(), None)?;
                written.iter().for_each(|file| file.keep());
                ledger.metadata_path = Some(path);
                self.table.record(Some(ledger.clone()))?;
            }
        }
        work.index.keep_only(|path| ledger.row_files().any(|own| own.file.path == path));
        let urgency = if ledger.holds_erased { Urgency::Erasure } else { Urgency::Patient };
        let swept =
            folder.remove_unused(location, &self.table.needed_files(&ledger)?, (now, &context.limits, urgency))?;
        has_more |= self.table.delta().expire(now, grace_start)? || swept.has_more;
        if ledger.holds_erased {
            self.table.record(Some(Ledger { holds_erased: false, ..ledger }))?;
        }
        Ok(Tidied { snapshots, files: swept.files, has_more })
    }
}
