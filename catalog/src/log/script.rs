//! The statements of one transaction, gathered so that many reach the database at once. Sending each by itself takes
//! longer than running it.

use std::borrow::Cow;
use std::fmt::Write;

use super::sql::{Connection, Value};
use crate::model::error::Result;

/// How many statements are sent as one. They are few, so that the same text comes again and stays prepared.
const STATEMENTS_AT_ONCE: usize = 16;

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
pub(crate) struct Script(Vec<Statement>);

impl Script {
    /// Its parameters are `$1`, `$2` and so on.
    pub(crate) fn add(&mut self, sql: impl Into<Cow<'static, str>>, values: Vec<Value>) {
        self.0.push(Statement { sql: sql.into(), values });
    }

    pub(crate) fn followed_by(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub(crate) async fn run(mut self, connection: &mut Connection) -> Result<()> {
        let is_postgres = connection.is_postgres();
        self.0.retain(|statement| !(is_postgres && statement.sql.starts_with("PRAGMA")));
        let mut statements = self.0.into_iter().peekable();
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
