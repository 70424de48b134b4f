//! The queries that together give all of a database's history, each with a name for its file.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::{Result, unless_stalled};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{SYSTEM_SCHEMA, Table, TableName};
use asofdb_catalog::store::Store;
use futures::FutureExt;

use super::{Invocation, Procedure};
use crate::bind::references::stored_events;
use crate::parse::kind::StatementKind;
use crate::system::Kind::Text;

/// The system tables that record what happened, besides those of the trail.
const RECORDS: [&str; 12] = [
    "commits",
    "tags",
    "erasures",
    "reverts",
    "skipped",
    "contracts",
    "principals",
    "grants",
    "roles",
    "role_members",
    "policies",
    "proposal_kinds",
];
/// Of up to four bytes each, so that a file's name fits any file system.
const NAME_CHARS_MAX: usize = 50;

pub(super) static PROCEDURE: Procedure = Procedure {
    kind: StatementKind::DumpQueries,
    parameters: &[],
    required: 0,
    returns: &[("file", Text), ("query", Text)],
    run: |call| dump(call).boxed(),
};

#[derive(Default)]
struct Queries {
    /// In lower case, since some file systems ignore case.
    taken: HashSet<String>,
    all: Vec<[String; 2]>,
}

impl Queries {
    fn add(&mut self, name: &TableName, suffix: &str, at: CommitId, clauses: &str) {
        self.add_query(name, suffix, format!("AS OF VERSION {at} SELECT * FROM {}{clauses}", name.qualified()));
    }

    fn add_query(&mut self, name: &TableName, suffix: &str, query: String) {
        let safe = |sign: char| if sign.is_alphanumeric() || sign == '-' { sign } else { '_' };
        let [schema, table] =
            [&name.schema, &name.table].map(|own| String::from_iter(own.chars().take(NAME_CHARS_MAX).map(safe)));
        let numbers = [String::new()].into_iter().chain((2..).map(|number| format!(".{number}")));
        let mut files = numbers.map(|number| format!("{schema}/{table}{suffix}{number}.parquet"));
        let file = files.find(|file| self.taken.insert(file.to_lowercase())).unwrap_or_default();
        self.all.push([file, query]);
    }

    /// One query for the table as it is, and one for each earlier form of it that has something that the next lacks.
    async fn add_table(&mut self, store: &Store, definitions: &Definitions, id: TableId, head: CommitId) -> Result<()> {
        let versions: Vec<_> = definitions.versions(id).filter(|(since, _)| *since <= head).collect();
        let dropped = definitions.dropped(id).filter(|commit| *commit <= head);
        for (place, (since, table)) in versions.iter().enumerate() {
            let next = versions.get(place + 1);
            if next.is_some_and(|(_, next)| next.has_all_of(table)) {
                continue;
            }
            let ending = next.map(|(commit, _)| *commit).or(dropped);
            if let Some(last) = ending.filter(|last| table.is_register() && *last >= definitions.horizon(table))
                && store.tables().count_events_of(table, last).await? > 0
            {
                let query = format!("SELECT * FROM {}", stored_events(table, last));
                self.add_query(&table.name, &format!(".until-{last}"), query);
                continue;
            }
            let mut end = ending.map(CommitId::previous);
            // A query that was failing when it ended can no longer be mended, so it is taken as it was before that.
            if let Some(last) = end.filter(|_| !table.is_register()) {
                let state = store.tables().state_table(id)?;
                unless_stalled(state.reach(last).await)?;
                end = Some(state.last_readable(last, true)?);
            }
            let at = end.unwrap_or(head);
            let first = versions[..=place].iter().rev().take_while(|(_, own)| table.has_all_of(own)).last();
            if at >= definitions.horizon(table).max(first.map_or(*since, |(since, _)| *since)) {
                let suffix = end.map(|end| format!(".until-{end}")).unwrap_or_default();
                let name = &definitions.version(id, at).map_or(*table, |(_, then)| then).name;
                self.add(name, &suffix, at, if table.is_register() { "" } else { " FOR SYSTEM_TIME ALL" });
            }
        }
        for (by, revert) in definitions.reverts().iter().filter(|(by, own)| *by <= head && own.tables.contains(&id)) {
            let (commit, at) = (revert.commit, by.previous());
            if let Some((_, table)) = definitions.version(id, at).filter(|(_, own)| commit > definitions.horizon(own)) {
                self.add(&table.name, &format!(".reverted-{commit}"), at, &format!(" WHERE _commit = {commit}"));
            }
        }
        Ok(())
    }
}

async fn dump(Invocation { context, caller, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (head, definitions) = (caller.point(context.store()).commit, context.store().head().definitions);
    let mut queries = Queries::default();
    for table in definitions.every_table().filter(|table: &&Arc<Table>| !table.is_view()).collect::<Vec<_>>() {
        queries.add_table(context.store(), &definitions, table.id, head).await?;
    }
    for table in RECORDS {
        queries.add(&TableName { schema: SYSTEM_SCHEMA.to_owned(), table: table.to_owned() }, "", head, "");
    }
    let column =
        |place: usize| Arc::new(StringArray::from_iter_values(queries.all.iter().map(|own| &own[place]))) as ArrayRef;
    Ok(vec![column(0), column(1)])
}
