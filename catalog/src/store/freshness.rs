//! Publishes each table when its freshness calls for it, and says why when that is late.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Store;
use super::exposure::wanted_formats;
use super::open::Usage;
use crate::definitions::{Definitions, Head};
use crate::model::error::{Error, ErrorKind, Result, unless_stalled};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::{Table, TableKind, TableName};
use crate::register::publish::Published;
use crate::state::history::History;
use crate::state::paimon::{Goal, PaimonTable, Request, TIDY_EVERY};

const RETRY_AFTER: Duration = Duration::from_secs(5);

/// The part of a row of `system.tables` that is not in the definition.
#[derive(Default)]
pub struct TableStatus {
    pub last_commit: Option<CommitId>,
    pub published_commit: Option<CommitId>,
    pub location: Option<String>,
    /// The age of the oldest commit that the files lack.
    pub lag: Option<Duration>,
    pub late_because: Option<String>,
    /// Why it, or a table that it is derived from, takes no more events, or lacks one that it skipped.
    pub stalled_because: Option<String>,
    /// Of a state table: what a read would have to wait for, and the size of its history.
    pub commits_behind: Option<i64>,
    pub bytes: Option<u64>,
}

#[derive(Default)]
pub(super) struct Watches(Mutex<HashMap<TableId, Watch>>);

#[derive(Clone, Default)]
struct Watch {
    /// The commit that the files were seen at, and when the first that they lack was made.
    behind: Option<(Option<CommitId>, Instant)>,
    failure: Option<(Instant, String)>,
    tidied: Option<Instant>,
    is_busy: bool,
    /// Whether it lacked a commit or had work to do when it was last looked at.
    is_pending: bool,
    is_reported: bool,
}

impl Watches {
    /// Whether no table will be due before another commit, except to be tidied.
    pub(super) fn are_at_rest(&self) -> bool {
        !self.0.lock().values().any(|watch| watch.is_pending)
    }

    fn update<T>(&self, table: TableId, change: impl FnOnce(&mut Watch) -> T) -> T {
        change(self.0.lock().entry(table).or_default())
    }
}

/// How far a table's files reach.
struct Publication {
    commit: CommitId,
    /// They have every tag, and are in the formats that are wanted.
    is_whole: bool,
    location: String,
}

/// Writes the files that outside readers see.
#[derive(Clone, Copy)]
pub struct Publishing<'a> {
    pub(super) store: &'a Store,
}

impl Publishing<'_> {
    /// Brings a table's files up to date with every commit and tag so far.
    pub async fn publish(self, table: &Table) -> Result<Published> {
        self.work_on(table, Goal::Publish).await
    }

    pub(super) async fn work_on(self, table: &Table, goal: Goal) -> Result<Published> {
        self.store.sharing().check_is_writer()?;
        let outcome = match table.kind {
            _ if self.store.tables().is_unused(table.id) => Ok(Published::default()),
            TableKind::Register { .. } => self.publish_register(table.id).await,
            TableKind::State { .. } => self.publish_state(table, goal).await,
            TableKind::View { .. } => Ok(Published::default()),
        };
        let failure = outcome.as_ref().err().map(|error| (Instant::now(), error.to_string()));
        self.store.watches.update(table.id, |watch| watch.failure = failure);
        if table.is_register() {
            self.store.published.notify_one();
        }
        outcome.map_err(|error| error.context(format!("Cannot publish {}", table.name)))
    }

    async fn publish_register(self, id: TableId) -> Result<Published> {
        let (register, mut total) = (self.store.live.register(id)?, Published::default());
        // A file that is refitted first is never shown under a schema that it does not fit.
        if register.needs_refit()
            && let Ok(_past) = self.store.past.try_read()
        {
            register.refit(|| self.store.head_and_time(), &self.store.register_context).await?;
        }
        loop {
            match register.publish(|| self.store.head_and_time(), &self.store.register_context).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok((published, is_done)) => {
                    total = Published { tables: total.tables.max(published.tables), ..total + published };
                    if is_done {
                        return Ok(total);
                    }
                }
            }
        }
    }

    async fn publish_state(self, table: &Table, goal: Goal) -> Result<Published> {
        let definitions = self.store.head().definitions;
        let last = definitions.last_name(table);
        let former: BTreeSet<_> =
            definitions.versions(table.id).map(|(_, own)| &own.name).filter(|own| *own != last).collect();
        // The folder of a former name is emptied, or goes to its new bearer.
        for name in former {
            unless_stalled(self.publish_folder(name, Goal::Publish).await)?;
        }
        let published = self.publish_folder(last, goal).await;
        unless_stalled(published.clone())?;
        self.work_on_exposed(table.id, goal).await?;
        let published = published?;
        if goal == Goal::Compact {
            self.store.tables().state_table(table.id)?.history_at(CommitId::LATEST)?.compact_if_due().await?;
        }
        Ok(published)
    }

    async fn publish_folder(self, name: &TableName, goal: Goal) -> Result<Published> {
        let request = || {
            let head = self.store.head();
            let bearer = head.definitions.current(name).filter(|bearer| bearer.history().is_some());
            let bearer = bearer.map(|bearer| {
                Ok::<_, Error>((self.store.tables().state_table(bearer.id)?, self.last_to_publish(bearer.id, &head)))
            });
            Ok(Request { goal, now: self.store.now(), bearer: bearer.transpose()?, head })
        };
        self.paimon_table(name).await?.run(request).await
    }

    pub(super) async fn paimon_table(self, name: &TableName) -> Result<Arc<PaimonTable>> {
        let open = PaimonTable::open(name, self.store.state.clone(), self.store.database.clone());
        self.opened(&self.store.paimon_tables, name, open).await
    }

    /// Opens a table's files once. A replica does so each time, since only the catalog knows what is published.
    pub(super) async fn opened<K: Clone + Eq + Hash, T>(
        self,
        known: &Mutex<HashMap<K, Arc<T>>>,
        key: &K,
        open: impl Future<Output = Result<T>>,
    ) -> Result<Arc<T>> {
        if let Some(files) = known.lock().get(key) {
            return Ok(files.clone());
        }
        let files = Arc::new(open.await?);
        Ok(match self.store.usage {
            Usage::Replica => files,
            _ => known.lock().entry(key.clone()).or_insert(files).clone(),
        })
    }

    fn last_to_publish(self, table: TableId, head: &Head) -> CommitId {
        self.store.tables().last_commit(table, head).max(head.definitions.last_described(table))
    }

    async fn publication(self, table: &Table, definitions: &Definitions) -> Result<Option<Publication>> {
        let known = match table.kind {
            TableKind::Register { .. } => self
                .store
                .live
                .register(table.id)?
                .publication()
                .map(|known| (known.through, known.tags, known.metadata_path)),
            TableKind::State { .. } => {
                let files = self.paimon_table(&table.name).await?;
                files.publication(table.id).map(|(commit, tags)| (commit, tags, files.location().to_owned()))
            }
            TableKind::View { .. } => None,
        };
        let Some((mut commit, tags, location)) = known else { return Ok(None) };
        let mut is_whole = tags == definitions.tags_of(table.id);
        if let Some(exposed) = self.exposed_table(table.id).await? {
            let formats = wanted_formats(definitions, table.id);
            match exposed.publication(&formats) {
                Some((through, own)) => (commit, is_whole) = (commit.min(through), is_whole && own == tags),
                None => is_whole &= formats.is_empty() && !exposed.has_files(),
            }
        }
        Ok(Some(Publication { commit, is_whole, location }))
    }

    async fn lag(self, table: &Table, head: &Head, published: Option<CommitId>) -> Result<Duration> {
        if published >= Some(self.last_to_publish(table.id, head)) {
            self.store.watches.update(table.id, |watch| watch.behind = None);
            return Ok(Duration::ZERO);
        }
        if let Some((_, since)) =
            self.store.watches.update(table.id, |watch| watch.behind).filter(|(seen, _)| *seen == published)
        {
            return Ok(since.elapsed());
        }
        let mut first = head.commit;
        let sources = if published.is_some() || table.id.is_trail() {
            head.definitions.lineage(table.id, head.commit)
        } else {
            [table.id].into()
        };
        for source in sources {
            first = first
                .min(self.store.database.next_commit(source, published.unwrap_or_default()).await?.unwrap_or(first));
        }
        // An erasure takes the files away, and they are late only from then on.
        if let Some(state) = self.store.tables().state_table(table.id).ok().filter(|_| published.is_none()) {
            first = first.max(state.last_erasure(head));
        }
        // From here on it is measured by a clock that cannot step back.
        let lag = Duration::from_micros(self.store.now().0.abs_diff(self.store.commits().time_of(first).await?.0));
        let since = Instant::now().checked_sub(lag).unwrap_or_else(Instant::now);
        self.store.watches.update(table.id, |watch| watch.behind = Some((published, since)));
        Ok(lag)
    }

    /// Counts from the first commit that the history has yet to take in, through the last.
    async fn commits_behind(self, history: &History, head: &Head) -> Result<i64> {
        let (reached, last, mut behind) = (history.reached(), history.last_input(), 0);
        for source in head.definitions.lineage(history.table().id, head.commit).into_iter().filter(|_| reached < last) {
            let first = self.store.database.next_commit(source, reached).await?;
            behind = first.map_or(behind, |first| behind.max(last.0 - first.0 + 1));
        }
        Ok(behind)
    }

    fn late_because(self, table: &Table, lag: Duration) -> Option<String> {
        let freshness = table.freshness().filter(|freshness| lag > freshness.duration())?;
        let watch = self.store.watches.update(table.id, |watch| watch.clone());
        let history =
            self.store.tables().state_table(table.id).and_then(|state| state.history_at(CommitId::LATEST)).ok();
        let wanted = watch.behind.and_then(|(published, _)| published).unwrap_or_default().next();
        Some(match (watch.failure, history.filter(|history| !history.has_reached(wanted))) {
            (Some((_, failure)), _) => format!("publishing failed: {failure}"),
            (None, Some(_)) => "its feeds are still merging events".to_owned(),
            (None, None) => format!("publishing takes more time than '{}' leaves for it", freshness.text),
        })
    }

    /// Publishing is no commit, so only the present tells of it.
    pub async fn status(self, table: &Table, at: CommitId, is_present: bool) -> Result<TableStatus> {
        let (head, mut status) = (self.store.head(), TableStatus::default());
        for source in head.definitions.lineage(table.id, at) {
            status.last_commit = status.last_commit.max(self.store.database.last_commit(source, at).await?);
        }
        let states = head
            .definitions
            .lineage(table.id, at)
            .into_iter()
            .filter_map(|id| self.store.tables().state_table(id).ok());
        let mut histories = states.filter_map(|state| state.history_at(at).ok());
        status.stalled_because = histories
            .find_map(|history| history.stall().cloned().or_else(|| history.check_complete(at, None).err()))
            .map(|error| error.with_cause(|_| true).to_string());
        if is_present && !table.is_view() {
            let histories = self.store.tables().histories(table.id).unwrap_or_default();
            if let Some(history) = histories.last() {
                status.commits_behind = Some(self.commits_behind(history, &head).await?);
            }
            status.bytes = histories.iter().map(|history| history.bytes()).reduce(|all, one| all + one);
            if let Some(publication) = self.publication(table, &head.definitions).await? {
                status.published_commit = Some(publication.commit);
                status.location = Some(self.store.folder.shown(&publication.location));
            }
            let lag = self.lag(table, &head, status.published_commit).await?;
            (status.lag, status.late_because) = (Some(lag), self.late_because(table, lag));
        }
        Ok(status)
    }

    /// The work that a table is due for, which the caller must start. It logs when the table falls behind or catches up.
    pub(super) async fn due(self, table: &Table, head: &Head) -> Result<Option<Goal>> {
        let set_pending = |is_pending| self.store.watches.update(table.id, |watch| watch.is_pending = is_pending);
        let Some(freshness) = table.freshness().filter(|_| !self.store.tables().is_unused(table.id)) else {
            set_pending(false);
            return Ok(None);
        };
        set_pending(true);
        let (watch, is_state) = (self.store.watches.update(table.id, |watch| watch.clone()), !table.is_register());
        let publication = self.publication(table, &head.definitions).await?;
        let goal = if is_state && head.definitions.dropped(table.id).is_some() {
            // Its files are removed, unless another table has taken over the folder.
            let is_taken = head.definitions.current(&table.name).is_some_and(|other| other.history().is_some());
            let has_files = publication.is_some() || watch.tidied.is_none();
            set_pending(has_files);
            has_files.then_some(if is_taken { Goal::Publish } else { Goal::Tidy })
        } else {
            let lag = self.lag(table, head, publication.as_ref().map(|known| known.commit)).await?;
            let late_because = self.late_because(table, lag);
            match &late_because {
                Some(why) if !watch.is_reported => {
                    tracing::warn!("{} is past its freshness of {}: {why}", table.name, freshness.text)
                }
                None if watch.is_reported => tracing::info!("{} is within its freshness again", table.name),
                _ => {}
            }
            self.store.watches.update(table.id, |watch| watch.is_reported = late_because.is_some());
            let is_due = lag >= freshness.start_after() || publication.is_some_and(|known| !known.is_whole);
            set_pending(is_due || !lag.is_zero() || watch.failure.is_some());
            let is_untidy = is_state && watch.tidied.is_none_or(|time| time.elapsed() >= TIDY_EVERY);
            if is_due { Some(Goal::Publish) } else { is_untidy.then_some(Goal::Tidy) }
        };
        let is_resting = watch.is_busy || watch.failure.is_some_and(|(time, _)| time.elapsed() < RETRY_AFTER);
        Ok(goal.filter(|_| !is_resting).inspect(|_| self.store.watches.update(table.id, |watch| watch.is_busy = true)))
    }
}

/// Does the work that `due` gave.
pub(super) async fn work(store: Arc<Store>, table: Arc<Table>, goal: Goal) {
    let before = store.head().definitions.last_erasure();
    // An erasure publishes what it has cut short.
    if let Err(error) = unless_stalled(store.publishing().work_on(&table, goal).await)
        && !store.removal().erased_after(before).1.contains(&table.id)
    {
        tracing::error!("{error}");
    }
    store.watches.update(table.id, |watch| (watch.is_busy, watch.tidied) = (false, Some(Instant::now())));
}
