//! Opens the state tables of a writer, and upgrades what an earlier format version stored.

use std::sync::Arc;

use asofdb_catalog::definitions::Head;
use asofdb_catalog::definitions::upgrade::RespelledQuery;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::BoundQuery;
use asofdb_catalog::store::open::Usage;

use crate::context::Context;
use crate::derive::feeds::{can_gain_row_kinds, stalled_feeds, stored_derivation, stored_plan};
use crate::parse::format_1::{respelled, respelled_words};
use crate::translate::scope::Purpose;

pub(super) async fn open_state(context: &Arc<Context>) -> Result<()> {
    let store = context.store();
    let (mut head, upgrade_from, is_inspected) =
        (store.head(), store.upgrade_from().await?, store.usage() == Usage::Inspect);
    let mut queries = Vec::new();
    if upgrade_from.is_some() && !is_inspected {
        queries = respell(context, &mut head).await;
    }

    let mut states = Vec::new();
    for (since, table) in head.definitions.generations().collect::<Vec<_>>() {
        let feeds = if upgrade_from.is_some() && is_inspected && !table.id.is_trail() {
            let why = format!("{} awaits an upgrade. Serve the database once.", table.name);
            stalled_feeds(context, table, &head, &Error::new(ErrorKind::Stalled, why))
        } else {
            stored_derivation(context, table, &head).await?
        };
        states.push((since, table.clone(), feeds));
    }
    store.open_histories(states, &head.definitions.reshaped(&queries)).await?;
    match upgrade_from {
        Some(from) if !is_inspected => store.upgrade(from, queries).await,
        _ => Ok(()),
    }
}

/// Rewrites stored queries so that they mean in this format what they meant in the earlier one. It covers every definition
/// that a view or a state table has had, since the past is read through the old ones.
async fn respell(context: &Arc<Context>, head: &mut Head) -> Vec<RespelledQuery> {
    let stored = head.definitions.clone();
    let tables = stored.every_table().filter(|table| !table.id.is_trail());
    let mut versions: Vec<_> = tables.flat_map(|table| stored.versions(table.id).enumerate()).collect();
    // A query's types depend on the views that it reads, so those come first.
    versions.sort_by_key(|(_, (since, _))| *since);
    let words = versions.iter().filter_map(|(version, (_, table))| {
        Some(RespelledQuery {
            table: table.id,
            version: *version,
            sql: respelled_words(&table.query()?.sql),
            gains_row_kinds: false,
        })
    });
    Arc::make_mut(&mut head.definitions).respell(&words.collect::<Vec<_>>());

    let mut queries = Vec::new();
    for (version, (_, table)) in versions {
        let Some(query) = table.query() else { continue };
        let (purpose, so_far) = (if table.is_view() { Purpose::Read } else { Purpose::Feed }, &*head);
        let plan =
            |sql| async move { stored_plan(context, &BoundQuery { sql, ..query.clone() }, so_far, purpose).await.ok() };
        let mut same =
            RespelledQuery { table: table.id, version, sql: respelled(&query.sql, plan).await, gains_row_kinds: false };
        Arc::make_mut(&mut head.definitions).respell(std::slice::from_ref(&same));
        // A table that needs row kinds and cannot be given them is stalled when it is opened.
        let respelled = head.definitions.versions(table.id).nth(version).map_or(table, |(_, table)| table);
        same.gains_row_kinds = can_gain_row_kinds(context, respelled, head).await.unwrap_or(false);
        Arc::make_mut(&mut head.definitions).respell(std::slice::from_ref(&same));
        queries.extend((same.sql != query.sql || same.gains_row_kinds).then_some(same));
    }
    queries
}
