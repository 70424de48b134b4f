//! Keeps a replica up with its catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::model::error::Result;
use asofdb_catalog::store::replica::Follower;
use tokio_util::sync::CancellationToken;

use super::Engine;
use crate::derive::feeds::stored_derivation;

/// Makes the catalog's new commits visible. Like the writer, it ends the jobs that lost a right or read an erased table.
pub(crate) async fn take_news(engine: &Arc<Engine>, follower: &Follower) -> Result<()> {
    let Some(news) = follower.read().await? else { return Ok(()) };
    let (store, mut feeds) = (engine.store(), Vec::new());
    for (_, table) in &news.states {
        feeds.push(stored_derivation(&engine.context, table, &news.head).await?);
    }
    let before = store.head().definitions;
    follower.show(news, feeds).await?;
    let after = store.head().definitions;
    if !Arc::ptr_eq(&before, &after) {
        engine.context.jobs.end_restricted(store);
        let erasures = after.erasures().iter().filter(|(commit, _)| *commit > before.last_erasure());
        let erased: BTreeSet<_> = erasures.flat_map(|(_, erasure)| after.with_derived(erasure.table)).collect();
        engine.context.jobs.end_readers(&erased).await;
    }
    Ok(())
}

pub(crate) async fn follow(engine: Arc<Engine>, follower: Arc<Follower>, stop: CancellationToken) {
    let rounds = async {
        loop {
            let round = follower.begin().await;
            follower.finish(round, take_news(&engine, &follower).await);
        }
    };
    stop.run_until_cancelled(rounds).await;
}
