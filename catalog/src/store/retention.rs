//! Retires the events that are older than their register's `'retain'`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Store;
use crate::model::clock::Timestamp;
use crate::model::error::{ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::Table;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Each retirement writes state again. So an event may stay for this share of its time longer, and at most for `SLACK_MAX`.
const SLACK_PARTS: u32 = 100;
const SLACK_MAX: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) async fn retire_when_due(store: Arc<Store>) {
    let mut next_looks = HashMap::<TableId, (u32, Instant)>::new();
    while store.pause(LOOK_EVERY).await {
        let (definitions, now) = (store.head().definitions, store.now());
        let kept =
            definitions.every_table().filter_map(|table| Some((table, table.rules()?.retain.as_ref()?.start(now)?)));
        for (table, start) in kept.collect::<Vec<_>>() {
            if next_looks
                .get(&table.id)
                .is_some_and(|(revision, next)| *revision == table.revision() && Instant::now() < *next)
            {
                continue;
            }
            let slack = (Duration::from_micros(now.0.abs_diff(start.0)) / SLACK_PARTS).min(SLACK_MAX);
            match store.stop.run_until_cancelled(retire_before(&store, table, start)).await {
                Some(Err(error)) if error.kind() == ErrorKind::Conflict => continue,
                Some(Err(error)) => tracing::warn!("{} keeps events for longer than its 'retain': {error}", table.name),
                _ => {}
            }
            next_looks.insert(table.id, (table.revision(), Instant::now() + slack));
        }
    }
}

/// Goes as far as tags and reverts allow.
async fn retire_before(store: &Store, table: &Table, start: Timestamp) -> Result<()> {
    let definitions = store.head().definitions;
    let old = store.commits().commit_at(Timestamp(start.0 - 1)).await?;
    let mut horizon = definitions.tags(CommitId::LATEST).map(|(_, tag)| tag.commit).fold(old, CommitId::min);
    while let Some((_, commit)) = definitions.revert_across(table.id, horizon) {
        horizon = commit.previous();
    }
    if store.live.register(table.id)?.first_commit().is_some_and(|first| first <= horizon) {
        store.removal().retire(table, horizon, None).await?;
    }
    Ok(())
}
