//! Opens the state tables of a writer, and upgrades what an earlier format version stored.

use std::sync::Arc;

use asofdb_catalog::definitions::Head;
use asofdb_catalog::definitions::upgrade::RespelledQuery;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::BoundQuery;
use asofdb_catalog::store::open::Usage;

use crate::context::Context;
use crate::derive::feeds::{stalled_feeds, stored_feeds, stored_plan};
use crate::parse::format_1::{Casts, respelled};
use crate::translate::scope::Purpose;

pub(super) async fn open_state(context: &Arc<Context>) -> Result<()> {
    let store = context.store();
    let (mut head, upgrade_from, is_inspected) =
        (store.head(), store.upgrade_from().await?, store.usage() == Usage::Inspect);
    let mut queries = Vec::new();
    if upgrade_from.is_some() && !is_inspected {
        queries = respelled_queries(context, &head).await;
        Arc::make_mut(&mut head.definitions).respell(&queries);
    }

    let versions = head.definitions.every_table().flat_map(|table| head.definitions.versions(table.id));
    let mut states = Vec::new();
    for (since, table) in versions.filter(|(_, table)| table.history().is_some()).collect::<Vec<_>>() {
        let feeds = if upgrade_from.is_some() && is_inspected && !table.id.is_trail() {
            let why = format!("{} awaits an upgrade. Serve the database once.", table.name);
            stalled_feeds(context, table, &head, &Error::new(ErrorKind::Stalled, why))?
        } else {
            stored_feeds(context, table, &head).await?
        };
        states.push((since, table.clone(), feeds));
    }
    store.open_histories(states).await?;
    match upgrade_from {
        Some(from) if !is_inspected => store.upgrade(from, queries).await,
        _ => Ok(()),
    }
}

/// Of every definition that a view or a state table has had, since the past is read through them.
async fn respelled_queries(context: &Arc<Context>, head: &Head) -> Vec<RespelledQuery> {
    let tables = head.definitions.every_table().filter(|table| !table.id.is_trail());
    let versions: Vec<_> = tables.flat_map(|table| head.definitions.versions(table.id).enumerate()).collect();
    let mut queries = Vec::new();
    for (version, (_, table)) in versions {
        let Some(query) = table.query() else { continue };
        let purpose = if table.is_view() { Purpose::Read } else { Purpose::Feed };
        let [plain, mut sql] = [Casts::AsWritten, Casts::Arrow].map(|casts| respelled(&query.sql, casts));
        // Most casts give what they did, and their text is then left alone.
        if plain != sql {
            let mut plans = Vec::new();
            for sql in [plain.clone(), sql.clone()] {
                let plan = stored_plan(context, &BoundQuery { sql, ..query.clone() }, head, purpose).await;
                plans.extend(plan.map(|plan| plan.display_indent().to_string()));
            }
            if matches!(&plans[..], [one, other] if one == other) {
                sql = plain;
            }
        }
        queries.extend((sql != query.sql).then_some(RespelledQuery { table: table.id, version, sql }));
    }
    queries
}
