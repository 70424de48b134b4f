//! The statements of one transaction, gathered so that many reach the database at once. Sending each by itself takes
//! longer than running it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;

use super::sql::{Connection, Value};
use crate::model::error::Result;

/// How many statements are sent as one. They are few, so that the same text comes again and stays prepared.
const STATEMENTS_AT_ONCE: usize = 16;
/// SQLite searches through a statement's parameters for each one, so many more would be slower.
const ROWS_AT_ONCE: usize = 8;

struct Statement {
    sql: Cow<'static, str>,
    values: Vec<Value>,
}

impl Statement {
    /// PostgreSQL prepares only one statement at a time, so several are joined as the parts of a `WITH`. Those parts
    /// run in any order, which is safe only for plain inserts.
    fn only_adds_a_row(&self) -> bool {
        self.sql.starts_with("INSERT") && !self.sql.contains("ON CONFLICT")
    }

    /// Appends the statement to `all`, and renumbers its parameters to follow those already in `values`.
    fn append_to(self, all: &mut String, values: &mut Vec<Value>) {
        let mut pieces = self.sql.split('$');
        all.extend(pieces.next());
        for piece in pieces {
            let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
            let number = piece[..piece.len() - rest.len()].parse().unwrap_or(0) + values.len();
            let _ = write!(all, "${number}{rest}");
        }
        values.extend(self.values);
    }
}

/// Statements that wait to be run in order.
#[derive(Default)]
pub(crate) struct Script {
    statements: Vec<Statement>,
    /// By table. They go in before any of the statements runs.
    rows: BTreeMap<&'static str, Vec<Vec<Value>>>,
}

impl Script {
    /// Its parameters are `$1`, `$2` and so on.
    pub(crate) fn add(&mut self, sql: impl Into<Cow<'static, str>>, values: Vec<Value>) {
        self.statements.push(Statement { sql: sql.into(), values });
    }

    /// For a row that no statement minds being there early. Many then go in at once.
    pub(crate) fn add_row(&mut self, table: &'static str, row: Vec<Value>) {
        self.rows.entry(table).or_default().push(row);
    }

    fn into_statements(self) -> Vec<Statement> {
        let mut all = Vec::new();
        for (table, rows) in self.rows {
            let (width, mut rows) = (rows.first().map_or(0, Vec::len), rows.into_iter());
            // Two sizes, so that their texts stay prepared.
            for count in [ROWS_AT_ONCE, 1] {
                let row = |number: usize| {
                    (1..=width).map(|place| format!("${}", number * width + place)).collect::<Vec<_>>().join(", ")
                };
                let text =
                    || format!("INSERT INTO {table} VALUES ({})", (0..count).map(row).collect::<Vec<_>>().join("), ("));
                let texts =
                    std::iter::repeat_n((rows.len() >= count).then(text).unwrap_or_default(), rows.len() / count);
                all.extend(
                    texts.map(|sql| Statement {
                        sql: sql.into(),
                        values: rows.by_ref().take(count).flatten().collect(),
                    }),
                );
            }
        }
        all.extend(self.statements);
        all
    }

    pub(crate) fn followed_by(self, other: Self) -> Self {
        let statements = self.into_statements().into_iter().chain(other.into_statements());
        Self { statements: statements.collect(), ..Self::default() }
    }

    pub(crate) async fn run(self, connection: &mut Connection) -> Result<()> {
        let (is_postgres, mut statements) = (connection.is_postgres(), self.into_statements());
        statements.retain(|statement| !(is_postgres && statement.sql.starts_with("PRAGMA")));
        let mut statements = statements.into_iter().peekable();
        while let Some(mut last) = statements.next() {
            let (mut sql, mut values) = (String::new(), Vec::new());
            for number in 1..STATEMENTS_AT_ONCE {
                let can_join = |next: &Statement| !is_postgres || (last.only_adds_a_row() && next.only_adds_a_row());
                let Some(next) = statements.next_if(can_join) else { break };
                if is_postgres {
                    let _ = write!(sql, "{} part{number} AS (", if number == 1 { "WITH" } else { "," });
                }
                std::mem::replace(&mut last, next).append_to(&mut sql, &mut values);
                sql.push(if is_postgres { ')' } else { ';' });
            }
            last.append_to(&mut sql, &mut values);
            connection.run(sql, values).await?;
        }
        Ok(())
    }
}
