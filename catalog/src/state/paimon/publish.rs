//! One round of work on a Paimon table: snapshots, compaction and expiry. It blocks.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use paimon::spec::{CommitKind, Snapshot};

use super::data_file::{BucketWriter, Content, TOP_LEVEL};
use super::layout::bucket_folder;
use super::ledger::{DataFile, Ended, Ledger, SortedRun};
use super::manifest::NewSnapshot;
use super::schema::PaimonSchema;
use super::{Goal, PaimonTable, Request};
use crate::disk::file::{StoredFile, make_durable};
use crate::log::{LedgerChange, Record};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::register::publish::Published;
use crate::state::history::History;
use crate::state::history::changes::{INSERT, Stretch, all_rows};
use crate::state::history::table::StateTable;
use crate::state::history::versions::Window;
use crate::state::runs::sorted::last_of_each_key;

/// With more sorted runs than this, some are joined. It is Paimon's own trigger.
pub(super) const RUNS_MAX: usize = 5;

/// Of at least `RUNS_MAX` runs, the first to join with all those after it.
pub(super) fn first_to_join(runs: &[SortedRun]) -> usize {
    let mut first = RUNS_MAX - 1;
    while first > 0 && runs[first - 1].rows() <= 2 * runs[first..].iter().map(SortedRun::rows).sum::<u64>() {
        first -= 1;
    }
    first
}

pub(super) struct Publisher<'a> {
    pub table: &'a PaimonTable,
    state: Arc<StateTable>,
    /// The definitions since the key or the buckets last changed, or since one that stalled.
    pub schemas: Vec<PaimonSchema>,
    pub now: Timestamp,
    erasure: CommitId,
    /// Files that the catalog does not know yet.
    pub new_files: Vec<Arc<StoredFile>>,
    published: Published,
}

impl<'a> Publisher<'a> {
    /// Nothing after the commit `readable` is published.
    pub(super) fn run(
        table: &'a PaimonTable,
        request: Request,
        readable: CommitId,
        is_settled: bool,
    ) -> Result<Published> {
        let Request { goal, head, now, bearer } = request;
        let mut ledger = table.ledger.lock().as_deref().cloned();
        let Some((state, through)) = bearer else {
            return table.forget(false).map(|()| Published::default());
        };
        let mut histories: Vec<Arc<History>> = Vec::new();
        let (through, last) =
            (through.min(readable), ledger.as_ref().map_or(readable, |own| own.through.max(readable)));
        for (since, history) in state.generations().iter().filter(|(since, _)| *since <= last.min(head.commit)) {
            if histories.last().is_some_and(|last| {
                !last.table().has_key_of(history.table())
                    || last.shape.options.paimon.buckets != history.shape.options.paimon.buckets
                    || last.check_not_stalled(since.previous()).is_err()
            }) {
                histories.clear();
            }
            histories.push(history.clone());
        }
        let (schemas, erasure) =
            (PaimonSchema::of_each(histories, &head.definitions, through), state.last_erasure(&head));
        let mut is_outdated = false;
        if let Some(ledger) = ledger.as_ref().filter(|_| goal.publishes()) {
            is_outdated = ledger.erasure < erasure
                || schemas.first().is_none_or(|first| first.history.id() != ledger.first_history);
            for schema in schemas.iter().filter(|_| ledger.through < head.definitions.last_upgrade()) {
                is_outdated |= table.folder.contradicts(schema)?;
            }
        }
        match &ledger {
            Some(_) if is_outdated => table.forget(true).map(|()| ledger = None)?,
            Some(ledger) if !is_settled => table.recover(ledger)?,
            None if !is_settled => table.forget(true)?,
            _ => {}
        }

        let mut publisher =
            Self { table, state, schemas, now, erasure, new_files: Vec::new(), published: Published::default() };
        if goal.publishes() {
            let id = publisher.state.history_at(through)?.table().id;
            let mut tags = head.definitions.tags_of(id);
            tags.retain(|_, commit| *commit <= readable);
            let was_there = head.definitions.version(id, through).is_some_and(|(since, _)| since <= through)
                && publisher.find_schema(through)?.is_some();
            if readable == head.commit || (was_there && through >= publisher.state.horizon()) {
                ledger = Some(publisher.publish(ledger, through, &tags, goal)?);
            } else if let Some(ledger) = &mut ledger {
                // No row can be read, so tags can only go.
                tags = head.definitions.tags_of(id);
                tags.retain(|name, commit| ledger.tags.get(name).is_some_and(|tag| tag.commit == *commit));
                publisher.update_tags(ledger, &tags)?;
            }
        }
        ledger.map_or(Ok(()), |ledger| publisher.expire(ledger, goal))?;
        Ok(publisher.published)
    }

    fn publish(
        &mut self,
        ledger: Option<Ledger>,
        through: CommitId,
        tags: &BTreeMap<String, CommitId>,
        goal: Goal,
    ) -> Result<Ledger> {
        let mut ledger = match ledger {
            Some(ledger) => ledger,
            None => self.start(through)?,
        };
        // A snapshot at a tag's own commit can share its files with the tag.
        let mut stops: Vec<CommitId> = tags.values().copied().chain([through]).collect();
        stops.sort_unstable();
        for stop in stops {
            if stop > ledger.through {
                self.update_tags(&mut ledger, tags)?;
                self.append(&mut ledger, stop, stop != through)?;
            }
        }
        if ledger.retired.0 < self.state.horizon() {
            // The older runs still hold replaced rows that are retired, so all the runs are written again as one.
            ledger.retired = (self.state.horizon(), ledger.snapshot_id);
            self.compact(&mut ledger, 0)?;
        } else if goal == Goal::Compact && ledger.data_files().any(|file| file.level != TOP_LEVEL) {
            self.compact(&mut ledger, 0)?;
        } else if ledger.runs.len() > RUNS_MAX {
            let first = first_to_join(&ledger.runs);
            self.compact(&mut ledger, first)?;
        }
        self.update_tags(&mut ledger, tags)?;
        Ok(ledger)
    }

    pub(super) fn find_schema(&self, commit: CommitId) -> Result<Option<&PaimonSchema>> {
        let history = self.state.history_at(commit)?;
        Ok(self.schemas.iter().find(|schema| Arc::ptr_eq(&schema.history, &history)))
    }

    fn schema_at(&self, commit: CommitId) -> Result<&PaimonSchema> {
        self.find_schema(commit)?.ok_or_else(|| Error::internal(format!("Commit {commit} has no Paimon schema.")))
    }

    fn writer<'b>(&'b self, schema: &'b PaimonSchema, content: Content) -> Result<BucketWriter<'b>> {
        BucketWriter::new(&self.table.folder, schema, &self.table.context.limits, content, self.now)
    }

    fn adopt(&mut self, written: Vec<(Arc<StoredFile>, DataFile)>) -> Vec<DataFile> {
        let (files, entries): (Vec<_>, _) = written.into_iter().unzip();
        self.new_files.extend(files);
        entries
    }

    /// All rows at a commit, at the top level.
    fn write_rows(&mut self, commit: CommitId) -> Result<SortedRun> {
        let schema = self.schema_at(commit)?;
        let mut writer = self.writer(schema, Content::Data { level: TOP_LEVEL })?;
        for rows in all_rows(schema.history.clone(), commit, INSERT, commit, schema.wanted.clone())? {
            writer.write(&rows?)?;
        }
        let written = writer.finish()?;
        Ok(SortedRun { after: CommitId(0), files: self.adopt(written) })
    }

    /// Each key's last change in a stretch, and if asked, a changelog of all its changes.
    fn write_changes(&mut self, stretch: &Stretch, with_changelog: bool) -> Result<(SortedRun, Vec<DataFile>)> {
        let schema = self.schema_at(stretch.window.through)?;
        let (mut data, mut changelog) =
            (self.writer(schema, Content::Data { level: 0 })?, self.writer(schema, Content::Changelog)?);
        let mut changes = stretch.changes(&schema.wanted, None)?.peekable();
        while let Some(batch) = changes.next().transpose()? {
            let next = changes.peek().cloned().transpose()?.map(|next| next.slice(0, 1));
            data.write(&last_of_each_key(&schema.history.shape.key, &batch, next.as_ref())?)?;
            if with_changelog {
                changelog.write(&batch)?;
            }
        }
        let (data, changelog) = (data.finish()?, changelog.finish()?);
        Ok((SortedRun { after: stretch.window.after, files: self.adopt(data) }, self.adopt(changelog)))
    }

    /// The first snapshot. Its changelog is its rows, so the same bytes serve under a second name.
    fn start(&mut self, through: CommitId) -> Result<Ledger> {
        let (run, mut changelog) = (self.write_rows(through)?, Vec::new());
        make_durable(&self.new_files)?;
        for (data, entry) in self.new_files.clone().iter().zip(&run.files) {
            let name = entry.name.replacen("data", "changelog", 1);
            let file = self.table.folder.new_file(&bucket_folder(entry.bucket), &name)?;
            file.link_to(data)?;
            self.new_files.push(file);
            changelog.push(DataFile { name, level: 0, ..entry.clone() });
        }
        let ended = self.table.context.runtime.block_on(self.table.database.ledger(&self.table.folder.relative))?;
        // One number is left out, so that a stream of the earlier files finds its next snapshot expired.
        let before =
            ended.as_deref().map(serde_json::from_str::<Ended>).transpose()?.map_or(0, |own| own.last_snapshot_id + 1);
        let first = &self.schemas[0].history;
        let mut ledger = Ledger {
            table: first.table().id,
            first_history: first.id(),
            erasure: self.erasure,
            retired: (self.state.horizon(), 0),
            through,
            earliest_id: before + 1,
            snapshot_id: before,
            snapshot: String::new(),
            runs: Vec::new(),
            passing_files: Vec::new(),
            tags: BTreeMap::new(),
        };
        self.commit(&mut ledger, CommitKind::APPEND, 0, vec![run], &changelog).map(|()| ledger)
    }

    /// A stop that is only for a tag gets no snapshot if nothing has changed.
    fn append(&mut self, ledger: &mut Ledger, through: CommitId, is_for_tag: bool) -> Result<()> {
        let (mut runs, mut changelog, before) = (Vec::new(), Vec::new(), self.schema_at(ledger.through)?.id);
        while ledger.through < through {
            let stretch = self.state.stretch(Window { after: ledger.through, through })?;
            let (run, files) = self.write_changes(&stretch, true)?;
            runs.push(run);
            changelog.extend(files);
            ledger.through = stretch.window.through;
        }
        let schema = self.schema_at(through)?.id;
        if is_for_tag && changelog.is_empty() && schema == before {
            return Ok(());
        }
        self.commit(ledger, CommitKind::APPEND, ledger.runs.len(), runs, &changelog)?;
        // Not every reader can cast the files of an earlier schema.
        if ledger.data_files().any(|file| file.schema_id != schema) { self.compact(ledger, 0) } else { Ok(()) }
    }

    fn compact(&mut self, ledger: &mut Ledger, first: usize) -> Result<()> {
        let after = ledger.runs.get(first).map_or(CommitId(0), |run| run.after);
        let (first, run) = self.write_run(first, Window { after, through: ledger.through })?;
        self.commit(ledger, CommitKind::COMPACT, first, vec![run], &[])
    }

    /// Writes the run that follows the `kept` oldest, or else all rows. Gives how many runs it follows.
    pub(super) fn write_run(&mut self, kept: usize, window: Window) -> Result<(usize, SortedRun)> {
        // A run can be made from changes only if it begins at or after the horizon, since deletions before it are no
        // longer known.
        let stretch =
            (kept > 0 && window.after >= self.state.horizon()).then(|| self.state.stretch(window)).transpose()?;
        // If the changes span more than one stretch, all rows are written instead. That costs little more, since an
        // epoch ends only after several changes for each key.
        match stretch.filter(|stretch| stretch.window.through == window.through) {
            Some(stretch) => Ok((kept, self.write_changes(&stretch, false)?.0)),
            None => Ok((0, self.write_rows(window.through)?)),
        }
    }

    /// Makes a snapshot with the first `kept` of the ledger's runs, and then `runs`.
    fn commit(
        &mut self,
        ledger: &mut Ledger,
        kind: CommitKind,
        kept: usize,
        runs: Vec<SortedRun>,
        changelog: &[DataFile],
    ) -> Result<()> {
        let files_of = |runs: &[SortedRun]| runs.iter().flat_map(|run| run.files.clone()).collect::<Vec<_>>();
        let (added, schemas) = (files_of(&runs), &self.schemas[..=self.schema_at(ledger.through)?.id]);
        let (base, removed) = (&files_of(&ledger.runs), &files_of(&ledger.runs[kept..]));
        let (id, commit, time) = (ledger.snapshot_id + 1, ledger.through, self.now);
        let snapshot = NewSnapshot { id, kind, commit, time, schemas, base, removed, added: &added, changelog };
        let (snapshot, manifests) = snapshot.write(&self.table.folder)?;
        let shown = serde_json::from_str::<Snapshot>(&ledger.snapshot).map_or(0, |last| last.schema_id() as usize);
        schemas.iter().skip(shown).try_for_each(|schema| self.table.folder.put_schema(schema, time))?;

        let before: HashSet<String> = ledger.current_files().collect();
        let (files, paths): (Vec<_>, Vec<_>) = manifests.into_iter().unzip();
        self.new_files.extend(files);
        ledger.runs.truncate(kept);
        ledger.runs.extend(runs.into_iter().filter(|run| !run.files.is_empty()));
        ledger.passing_files = changelog.iter().map(DataFile::path).chain(paths).collect();
        (ledger.snapshot_id, ledger.snapshot) = (id, snapshot);
        let freed = &before - &ledger.current_files().collect();

        self.published.tables = 1;
        self.published.files += added.len() as u64;
        self.published.rows += added.iter().map(|file| file.rows).sum::<u64>();
        self.store(ledger, (id > ledger.earliest_id).then_some((id - 1, time, serde_json::to_string(&freed)?)))
    }

    fn expire(&mut self, mut ledger: Ledger, goal: Goal) -> Result<()> {
        let Some(options) = self.schemas.last().map(|schema| schema.options().clone()) else { return Ok(()) };
        let cutoff = Timestamp(self.now.0.saturating_sub_unsigned(options.time_retained.as_micros() as u64));
        let (cutoff, fewest) = if let Goal::Expire(time) = goal { (time, 1) } else { (cutoff, options.snapshots_min) };
        let mut last = [fewest, options.snapshots_max].map(|kept| ledger.snapshot_id - i64::from(kept));
        if last[0] >= ledger.earliest_id {
            last[0] = last[0].min(self.table.folder.first_unconsumed(ledger.earliest_id)? - 1);
        }
        let grace_start = self.table.context.limits.grace_start(self.now);
        // Snapshots that hold retired rows go after the grace period, whatever would keep them.
        let retired = [ledger.retired.1, 0];
        self.expire_through(&mut ledger, retired, grace_start)
            .and_then(|()| self.expire_through(&mut ledger, last, cutoff))
    }

    fn expire_through(&mut self, ledger: &mut Ledger, last: [i64; 2], cutoff: Timestamp) -> Result<()> {
        if last[0] < ledger.earliest_id {
            return Ok(());
        }
        let (table, tagged) = (self.table, ledger.tagged_files().cloned().collect::<HashSet<_>>());
        loop {
            let expired = table.database.expired_snapshots(&table.folder.relative, last, cutoff);
            let expired = table.context.runtime.block_on(expired)?;
            let Some((newest, _)) = expired.last() else { return Ok(()) };
            ledger.earliest_id = newest + 1;
            table.folder.fail_consumers_before(ledger.earliest_id)?;
            // Storing the ledger removes the snapshots before their files go. A crash in between leaves the files to a
            // sweep.
            self.store(ledger, None)?;
            for (_, files) in expired {
                let files: Vec<String> = serde_json::from_str(&files)?;
                files.iter().filter(|file| !tagged.contains(*file)).try_for_each(|file| table.folder.remove(file))?;
            }
        }
    }

    pub(super) fn store(&mut self, ledger: &mut Ledger, replaced: Option<(i64, Timestamp, String)>) -> Result<()> {
        make_durable(&self.new_files)?;
        self.new_files.drain(..).for_each(|file| file.keep());
        let shown = self.table.ledger.lock().as_ref().map(|known| (known.earliest_id, known.snapshot_id));
        let tags = self.table.record(serde_json::to_string(ledger)?, Some(ledger), replaced)?;
        if shown != Some((ledger.earliest_id, ledger.snapshot_id)) {
            self.table.folder.show_snapshot(ledger)?;
        }
        self.table.folder.show_tags(tags.iter(), ledger)
    }
}

impl PaimonTable {
    /// Gives the names of the tags that changed.
    fn record(
        &self,
        json: String,
        mut ledger: Option<&mut Ledger>,
        replaced: Option<(i64, Timestamp, String)>,
    ) -> Result<Vec<String>> {
        let (folder, earliest_id) =
            (self.folder.relative.clone(), ledger.as_ref().map_or(i64::MAX, |ledger| ledger.earliest_id));
        let known = self.ledger.lock().clone();
        let is_gone = |name: &&String| ledger.as_ref().is_none_or(|ledger| !ledger.tags.contains_key(*name));
        let mut tags: Vec<_> =
            known.iter().flat_map(|known| known.tags.keys()).filter(is_gone).map(|name| (name.clone(), None)).collect();
        for (name, tag) in ledger.iter_mut().flat_map(|ledger| &mut ledger.tags).filter(|(_, tag)| !tag.has_row) {
            tags.push((name.clone(), Some(serde_json::to_string(tag)?)));
            tag.has_row = true;
        }
        let names = tags.iter().map(|(name, _)| name.clone()).collect();
        let change = LedgerChange { folder, ledger: Some(json), tags, replaced, earliest_id };
        self.context.runtime.block_on(self.context.log.record(Record::Ledger(change)))?;
        *self.ledger.lock() = ledger.map(|ledger| Arc::new(ledger.clone()));
        Ok(names)
    }

    pub(super) fn forget(&self, keeps_consumers: bool) -> Result<()> {
        let last = self.ledger.lock().as_ref().map(|ledger| ledger.snapshot_id);
        if let Some(last_snapshot_id) = last {
            self.record(serde_json::to_string(&Ended { last_snapshot_id })?, None, None)?;
        }
        self.folder.remove_all(keeps_consumers)
    }

    fn recover(&self, ledger: &Ledger) -> Result<()> {
        self.folder.show_all(ledger)?;
        self.folder.sweep(&self.known_files(ledger)?)
    }

    /// The data files and manifests of all its snapshots and tags.
    pub(super) fn known_files(&self, ledger: &Ledger) -> Result<HashSet<String>> {
        let mut known: HashSet<String> = ledger.current_files().chain(ledger.tagged_files().cloned()).collect();
        for files in self.context.runtime.block_on(self.database.replaced_snapshot_files(&self.folder.relative))? {
            known.extend(serde_json::from_str::<Vec<String>>(&files)?);
        }
        Ok(known)
    }
}
