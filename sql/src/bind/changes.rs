//! The bounds of `changes(…)`.

use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::store::Store;
use datafusion::sql::sqlparser::ast;

use crate::session::parameters::ParameterTypes;
use crate::session::point::Point;
use crate::translate::scope::Scope;

/// The commits whose changes are read: those after `after`, up to and including `last` if that is given.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Range {
    pub after: CommitId,
    pub last: Option<CommitId>,
}

impl Range {
    /// Each bound is a commit, a tag or a time. Only a subscription can wait for its last commit.
    pub(crate) async fn of(
        bounds: &[ast::Expr],
        scope: &Scope,
        (store, viewer): (&Store, &Principal),
        types: &mut ParameterTypes,
        can_wait: bool,
    ) -> Result<Self> {
        let mut commits = Vec::new();
        for bound in bounds {
            let Some(value) = scope.constant(bound, &DataType::Int64, types)? else { return Ok(Self::default()) };
            let is_last = !commits.is_empty();
            commits.push(
                match value.to_string().trim().parse::<i64>().ok().filter(|_| !value.data_type().is_temporal()) {
                    Some(number) if number == 0 || (number > 0 && is_last && can_wait) => CommitId(number),
                    _ if value.is_null() => {
                        return Err(Error::invalid(
                            "changes takes a commit, a tag or a time, not NULL. Commit 0 is the start.",
                        ));
                    }
                    _ => Point::of_value(store, viewer, &value, &scope.planner.zone, scope.tags_at()).await?.commit,
                },
            );
        }
        let range = Self { after: commits.first().copied().unwrap_or_default(), last: commits.get(1).copied() };
        match range.last {
            Some(last) if last < range.after => Err(Error::invalid(format!(
                "changes cannot end at commit {last}, as it begins after commit {}.",
                range.after
            ))),
            _ => Ok(range),
        }
    }

    /// Refuses a bound at which the name meant another table. A reader who followed that table cannot go on with this one.
    pub(crate) fn check_bearer(self, definitions: &Definitions, table: &Table) -> Result<()> {
        let Some((created, _)) = definitions.versions(table.id).next() else { return Ok(()) };
        let was_other =
            |commit: &CommitId| definitions.resolve(&table.name, *commit).is_some_and(|then| then.id != table.id);
        match [self.after].into_iter().chain(self.last).filter(|commit| *commit < created).find(was_other) {
            Some(commit) => Err(Error::invalid(format!(
                "At commit {commit}, {} was another table. This one was created in commit {created}. Read it from commit 0, or the other under AS OF VERSION.",
                table.name
            ))),
            None => Ok(()),
        }
    }
}
