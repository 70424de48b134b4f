//! Derives state again where its files are lost or damaged. It makes no commit, and changes no answer.

use std::sync::Arc;

use super::Store;
use crate::model::error::{Error, ErrorKind, Result, unless_stalled};
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::state::history::History;

impl Store {
    /// Derives each definition of `table` again, or with none, each that has a damaged file. Gives the tables that it took.
    pub async fn rebuild(&self, table: Option<&Table>) -> Result<Vec<Arc<Table>>> {
        // Retention counts on the rows that state has at the horizon.
        let _past = self.past.read().await;
        let (head, mut rebuilt) = (self.head(), Vec::new());
        let end_of = |history: &History| head.definitions.end_of(history.table());
        for history in self.live.all_histories() {
            if table.is_some_and(|table| table.id != history.table().id) {
                continue;
            }
            // What a stalled history has could not be derived again, so it is kept while it is whole.
            let reached = history.reach(end_of(&history).map_or(head.commit, CommitId::previous)).await;
            let is_stalled = reached.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stalled);
            if (table.is_some() && !is_stalled) || history.is_damaged().await? {
                history
                    .discard_versions(end_of(&history).is_some())
                    .await
                    .map_err(|error| base_is_damaged(&history, error))?;
                rebuilt.push(history);
            } else if table.is_some() && end_of(&history).is_none() {
                reached?;
            }
        }
        for history in &rebuilt {
            unless_stalled(history.reach(end_of(history).map_or(head.commit, CommitId::previous)).await)?;
            history.store_until(end_of(history)).await?;
        }
        let mut tables: Vec<Arc<Table>> = rebuilt.iter().map(|history| history.table().clone()).collect();
        let is_wanted = |own: &&Arc<Table>| own.history().is_some() && table.is_none_or(|table| table.id == own.id);
        for own in head.definitions.tables(head.commit).filter(is_wanted).collect::<Vec<_>>() {
            let files = self.publishing().paimon_table(&own.name).await?;
            let mut is_damaged = files.verify().await?.1.iter().any(Error::is_damage);
            if is_damaged {
                files.remove_unless(|_| false).await?;
            }
            if let Some(exposed) = self.publishing().exposed_table(own.id).await?
                && exposed.verify().await?.1.iter().any(Error::is_damage)
            {
                is_damaged = exposed.remove_unless(|_| false).await.map(|()| true)?;
            }
            if is_damaged {
                unless_stalled(self.publishing().publish(own).await)?;
                tables.push(own.clone());
            }
        }
        Ok(tables)
    }
}

fn base_is_damaged(history: &History, error: Error) -> Error {
    let message = format!(
        "A damaged file of {} has rows of retired events, which cannot be derived again. Copy it back from a backup. Or give those rows up: replace the table with 'from-horizon' = 'true', and call this again. asofdb verify names the file.",
        history.table().name
    );
    if error.is_damage() { Error::new(ErrorKind::Precondition, message) } else { error }
}
