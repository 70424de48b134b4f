//! Turns times into commits and back, without holding every commit's time in memory.

use std::sync::Arc;

use parking_lot::RwLock;
use quick_cache::sync::Cache;

use super::open::Database;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;

const PAGE_COMMITS: usize = 4096;
const CACHED_PAGES: usize = 256;

/// The time of every commit.
pub(crate) struct Timeline {
    database: Arc<Database>,
    recent: RwLock<Recent>,
    pages: Cache<usize, Arc<Vec<i64>>>,
}

struct Recent {
    /// The time of the first commit of each page.
    page_starts: Vec<i64>,
    last_page: Arc<Vec<i64>>,
}

/// Commit times that were read from the catalog, for `Timeline::extend` to add.
pub(crate) struct Times(Later);

enum Later {
    Some(Vec<i64>),
    All(Recent),
}

impl Timeline {
    /// It has no commits yet.
    pub(crate) fn new(database: Arc<Database>) -> Self {
        let recent = RwLock::new(Recent { page_starts: Vec::new(), last_page: Arc::default() });
        Self { database, recent, pages: Cache::new(CACHED_PAGES) }
    }

    /// Reads the times of the commits that this timeline lacks. Nothing may be committed to `database` meanwhile.
    pub(crate) async fn read_later(&self, database: &Database) -> Result<Times> {
        let later = database.commit_times(self.last().0.0 + 1, PAGE_COMMITS as i64).await?;
        if later.len() < PAGE_COMMITS {
            return Ok(Times(Later::Some(later)));
        }
        let page_starts = database.commit_times_every(PAGE_COMMITS as i64).await?;
        let last_page = read_page(database, page_starts.len().saturating_sub(1)).await?;
        Ok(Times(Later::All(Recent { page_starts, last_page })))
    }

    pub(crate) fn extend(&self, times: Times) {
        match times.0 {
            Later::Some(times) => times.into_iter().for_each(|time| self.push(Timestamp(time))),
            Later::All(recent) => *self.recent.write() = recent,
        }
    }

    pub(crate) fn last(&self) -> (CommitId, Timestamp) {
        let recent = self.recent.read();
        let count = recent.page_starts.len().saturating_sub(1) * PAGE_COMMITS + recent.last_page.len();
        (CommitId(count as i64), Timestamp(recent.last_page.last().copied().unwrap_or(0)))
    }

    pub(crate) fn push(&self, time: Timestamp) {
        let mut recent = self.recent.write();
        if recent.last_page.len().is_multiple_of(PAGE_COMMITS) {
            recent.page_starts.push(time.0);
            recent.last_page = Arc::default();
        }
        Arc::make_mut(&mut recent.last_page).push(time.0);
    }

    async fn page(&self, index: usize) -> Result<Arc<Vec<i64>>> {
        {
            let recent = self.recent.read();
            if index + 1 >= recent.page_starts.len() {
                return Ok(recent.last_page.clone());
            }
        }
        self.pages.get_or_insert_async(&index, read_page(&self.database, index)).await
    }

    pub(crate) async fn time_of(&self, commit: CommitId) -> Result<Timestamp> {
        let missing = || Error::internal(format!("Commit {commit} has no time."));
        if commit > self.last().0 {
            return Err(missing());
        }
        let index = usize::try_from(commit.0 - 1).map_err(|_| missing())?;
        let page = self.page(index / PAGE_COMMITS).await?;
        page.get(index % PAGE_COMMITS).copied().map(Timestamp).ok_or_else(missing)
    }

    /// The times of commits that are in order.
    pub(crate) async fn times_of(&self, commits: &[i64]) -> Result<Vec<i64>> {
        let mut times = Vec::with_capacity(commits.len());
        for (row, commit) in commits.iter().enumerate() {
            let is_repeat = row > 0 && commits[row - 1] == *commit;
            times.push(if is_repeat { times[row - 1] } else { self.time_of(CommitId(*commit)).await?.0 });
        }
        Ok(times)
    }

    /// For each time, the last commit so far at or before it, or commit 0.
    pub(crate) async fn commits_at(&self, times: &[i64]) -> Result<Vec<CommitId>> {
        // Counted from 1, so that 0 is before the first commit.
        let pages: Vec<usize> = {
            let recent = self.recent.read();
            times.iter().map(|time| recent.page_starts.partition_point(|start| start <= time)).collect()
        };
        let mut rows: Vec<usize> = (0..times.len()).filter(|row| pages[*row] > 0).collect();
        rows.sort_by_key(|row| pages[*row]);

        let mut commits = vec![CommitId(0); times.len()];
        let same_page: Vec<&[usize]> = rows.chunk_by(|a, b| pages[*a] == pages[*b]).collect();
        for rows in same_page {
            let index = pages[rows[0]] - 1;
            let page = self.page(index).await?;
            for row in rows {
                let within = page.partition_point(|time| *time <= times[*row]);
                commits[*row] = CommitId((index * PAGE_COMMITS + within) as i64);
            }
        }
        Ok(commits)
    }
}

async fn read_page(database: &Database, index: usize) -> Result<Arc<Vec<i64>>> {
    let first = (index * PAGE_COMMITS + 1) as i64;
    Ok(Arc::new(database.commit_times(first, PAGE_COMMITS as i64).await?))
}
