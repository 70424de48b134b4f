//! The way to a state table's Iceberg and Delta files, which follow its Paimon files.

use std::sync::Arc;

use super::freshness::Publishing;
use crate::definitions::Definitions;
use crate::disk::unused::Tidied;
use crate::model::error::Result;
use crate::model::formats::Formats;
use crate::model::ids::TableId;
use crate::state::exposed::{ExposedTable, Request};
use crate::state::paimon::Goal;

pub(super) fn wanted_formats(definitions: &Definitions, table: TableId) -> Formats {
    definitions.live(table).map(|own| own.formats()).unwrap_or_default()
}

impl Publishing<'_> {
    /// `None` unless it is a state table that has ever been exposed.
    pub(super) async fn exposed_table(self, id: TableId) -> Result<Option<Arc<ExposedTable>>> {
        let definitions = self.store.head().definitions;
        let was_exposed = definitions.versions(id).any(|(_, own)| !own.is_register() && !own.formats().is_empty());
        let Some((_, first)) = definitions.versions(id).next().filter(|_| was_exposed) else { return Ok(None) };
        let open = ExposedTable::open(first, self.store.state.clone(), self.store.database.clone());
        self.opened(&self.store.exposed_tables, &id, open).await.map(Some)
    }

    pub(super) async fn work_on_exposed(self, id: TableId, goal: Goal) -> Result<Tidied> {
        let Some(exposed) = self.exposed_table(id).await? else { return Ok(Tidied::default()) };
        let (definitions, state) = (self.store.head().definitions, self.store.tables().state_table(id)?);
        let target = match definitions.live(id) {
            Ok(table) => self.paimon_table(&table.name).await?.publication(id),
            Err(_) => None,
        };
        let (live, now) = (self.store.live.clone(), self.store.now());
        let request = move || {
            let head = live.head();
            Ok(Request { goal, now, state, formats: wanted_formats(&head.definitions, id), target, head })
        };
        exposed.run(request).await
    }
}
