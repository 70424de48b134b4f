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
const ROWS_AT_ONCE: usize = 16;

enum Statement {
    Text(Cow<'static, str>, Vec<Value>),
    /// New rows for a table.
    Rows(&'static str, Vec<Vec<Value>>),
}

impl Statement {
    fn starts_with(&self, word: &str) -> bool {
        matches!(self, Self::Text(sql, _) if sql.starts_with(word))
    }

    /// PostgreSQL prepares only one statement at a time, so several are joined as the parts of a `WITH`. Those parts
    /// run in any order, which is safe only for plain inserts.
    fn only_adds_rows(&self) -> bool {
        match self {
            Self::Text(sql, _) => sql.starts_with("INSERT") && !sql.contains("ON CONFLICT"),
            Self::Rows(..) => true,
        }
    }

    /// Appends the statement to `all`, and numbers its parameters to follow those already in `values`.
    fn append_to(self, all: &mut String, values: &mut Vec<Value>) {
        match self {
            Self::Text(sql, own) => {
                let mut pieces = sql.split('$');
                all.extend(pieces.next());
                for piece in pieces {
                    let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
                    let number = piece[..piece.len() - rest.len()].parse().unwrap_or(0) + values.len();
                    let _ = write!(all, "${number}{rest}");
                }
                values.extend(own);
            }
            Self::Rows(table, rows) => {
                all.extend(["INSERT INTO ", table, " VALUES "]);
                for row in rows {
                    all.push('(');
                    for value in row {
                        values.push(value);
                        let _ = write!(all, "${},", values.len());
                    }
                    all.pop();
                    all.push_str("),");
                }
                all.pop();
            }
        }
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
        self.statements.push(Statement::Text(sql.into(), values));
    }

    /// For a row that no statement minds being there early. Many then go in at once.
    pub(crate) fn add_row(&mut self, table: &'static str, row: Vec<Value>) {
        self.rows.entry(table).or_default().push(row);
    }

    fn into_statements(self) -> Vec<Statement> {
        let mut all = Vec::new();
        for (table, rows) in self.rows {
            let mut rows = rows.into_iter();
            while rows.len() > 0 {
                all.push(Statement::Rows(table, rows.by_ref().take(ROWS_AT_ONCE).collect()));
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
        statements.retain(|statement| !(is_postgres && statement.starts_with("PRAGMA")));
        let mut statements = statements.into_iter().peekable();
        while let Some(mut last) = statements.next() {
            let (mut sql, mut values) = (String::new(), Vec::new());
            for number in 1..STATEMENTS_AT_ONCE {
                let can_join = |next: &Statement| !is_postgres || (last.only_adds_rows() && next.only_adds_rows());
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
