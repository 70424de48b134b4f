//! Plans a view afresh for each query, with its creator's rights.

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{Table, TableKind};

use super::{Binder, Purpose, Scope};
use crate::optimize::barrier::Barrier;
use crate::parse::stored_query;
use crate::session::point::Point;
use crate::translate::Source;

impl Binder<'_> {
    /// It passes the point on to its tables.
    pub(crate) async fn view(&mut self, view: &Table, point: Point) -> Result<Source> {
        let TableKind::View { column_names, query } = &view.kind else {
            return Err(Error::internal(format!("{} is not a view.", view.name)));
        };
        let (definitions, name) = (self.engine.store().head().definitions, &view.name);
        // One that is still being defined is its author's own query.
        let is_anothers = !self.caller.is_admin()
            && definitions.versions(view.id).any(|(_, stored)| std::ptr::eq(stored.as_ref(), view));
        let mut reader = self.caller.clone();
        if is_anothers {
            if !self.is_at_stored_point && definitions.is_outdated_view(view) {
                return Err(Error::denied(format!(
                    "{name} has been replaced or dropped since, and only an admin can read an earlier definition."
                )));
            }
            // The latest to define it answers for it, so an admin can take over the view of one who has left.
            let latest =
                definitions.version(view.id, CommitId::LATEST).and_then(|(_, latest)| latest.query()).unwrap_or(query);
            let gone = || {
                Error::denied(format!(
                    "{name} reads with the rights of its creator, who was dropped. An admin can replace it."
                ))
            };
            reader = definitions.access().current(&latest.creator).ok_or_else(gone)?.clone();
        }
        let (mut scope, hidden_before) = (Scope::stored(self.engine, query, reader, point)?, self.hidden_reads);
        scope.caller = self.caller.clone();
        let mut query = stored_query(&query.sql)?;
        self.depth += 1;
        let translator = self.translator(&mut query, &scope, Purpose::Read).await;
        self.depth -= 1;
        let Source { plan, order } = match translator.and_then(|translator| translator.view(&query, column_names)) {
            // The cause may name a table that the caller cannot read.
            Err(error) if is_anothers && error.kind() != ErrorKind::Exhausted => {
                return Err(Error::denied(format!(
                    "{name} cannot be read here. Its creator may have lost a right, a view under it may have been replaced since, or this script may have written to its tables."
                )));
            }
            source => source?,
        };
        Ok(Source { plan: if self.hidden_reads > hidden_before { Barrier::over(plan) } else { plan }, order })
    }
}
