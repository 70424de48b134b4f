//! The queries that together give all of a database's history, each with a name for its file.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{SYSTEM_SCHEMA, Table, TableName};
use futures::FutureExt;

use super::{Invocation, Procedure};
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
    run: |call| async move { dump(call) }.boxed(),
};

#[derive(Default)]
struct Queries {
    /// In lower case, since some file systems ignore case.
    taken: HashSet<String>,
    all: Vec<[String; 2]>,
}

impl Queries {
    fn add(&mut self, name: &TableName, suffix: &str, at: CommitId, clauses: &str) {
        let safe = |sign: char| if sign.is_alphanumeric() || sign == '-' { sign } else { '_' };
        let [schema, table] =
            [&name.schema, &name.table].map(|own| String::from_iter(own.chars().take(NAME_CHARS_MAX).map(safe)));
        let numbers = [String::new()].into_iter().chain((2..).map(|number| format!(".{number}")));
        let mut files = numbers.map(|number| format!("{schema}/{table}{suffix}{number}.parquet"));
        let file = files.find(|file| self.taken.insert(file.to_lowercase())).unwrap_or_default();
        self.all.push([file, format!("AS OF VERSION {at} SELECT * FROM {}{clauses}", name.qualified())]);
    }

    /// One query for the table as it is, and one for each earlier form of it that has something that the next lacks.
    fn add_table(&mut self, definitions: &Definitions, id: TableId, head: CommitId) {
        let versions: Vec<_> = definitions.versions(id).filter(|(since, _)| *since <= head).collect();
        let dropped = definitions.dropped(id).filter(|commit| *commit <= head);
        for (place, (since, table)) in versions.iter().enumerate() {
            let next = versions.get(place + 1);
            let end = next.map(|(commit, _)| *commit).or(dropped).map(CommitId::previous);
            let (at, is_contained) = (end.unwrap_or(head), next.is_some_and(|(_, next)| next.extends(table)));
            if !is_contained && at >= definitions.horizon(table).max(*since) {
                let suffix = end.map(|end| format!(".until-{end}")).unwrap_or_default();
                self.add(&table.name, &suffix, at, if table.is_register() { "" } else { " FOR SYSTEM_TIME ALL" });
            }
        }
        for (by, revert) in definitions.reverts().iter().filter(|(by, own)| *by <= head && own.tables.contains(&id)) {
            let (commit, at) = (revert.commit, by.previous());
            if let Some((_, table)) = definitions.version(id, at).filter(|(_, own)| commit > definitions.horizon(own)) {
                self.add(&table.name, &format!(".reverted-{commit}"), at, &format!(" WHERE _commit = {commit}"));
            }
        }
    }
}

fn dump(Invocation { context, caller, .. }: Invocation) -> Result<Vec<ArrayRef>> {
    let (head, definitions) = (caller.point(context.store()).commit, context.store().head().definitions);
    let mut queries = Queries::default();
    for table in definitions.every_table().filter(|table: &&Arc<Table>| !table.is_view()) {
        queries.add_table(&definitions, table.id, head);
    }
    for table in RECORDS {
        queries.add(&TableName { schema: SYSTEM_SCHEMA.to_owned(), table: table.to_owned() }, "", head, "");
    }
    let column =
        |place: usize| Arc::new(StringArray::from_iter_values(queries.all.iter().map(|own| &own[place]))) as ArrayRef;
    Ok(vec![column(0), column(1)])
}
