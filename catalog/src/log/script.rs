//! The statements of one transaction, gathered so that many reach SQLite's thread at once. Sending each by itself takes
//! longer than running it.

use std::fmt::Write;

use sqlx::sqlite::SqliteArguments;
use sqlx::{Arguments, AssertSqlSafe, Encode, Sqlite, SqliteConnection, Type, query_with};

use crate::{Error, Result};

/// Few enough that the same text comes again, and stays prepared.
const STATEMENTS_AT_ONCE: usize = 16;

#[derive(Default)]
struct Part {
    sql: String,
    values: SqliteArguments,
    statements: usize,
}

#[derive(Default)]
pub(super) struct Script {
    full: Vec<Part>,
    open: Part,
    failure: Option<Error>,
}

impl Script {
    /// Its parameters are `$1`, `$2` and so on, and are bound next.
    pub(super) fn add(&mut self, sql: &'static str) -> &mut Self {
        if self.open.statements == STATEMENTS_AT_ONCE {
            self.full.push(std::mem::take(&mut self.open));
        }
        let (Part { sql: all, values, statements }, mut pieces) = (&mut self.open, sql.split('$'));
        all.extend(pieces.next());
        for piece in pieces {
            let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
            let number = piece[..piece.len() - rest.len()].parse().unwrap_or(0) + values.len();
            let _ = write!(all, "${number}{rest}");
        }
        all.push(';');
        *statements += 1;
        self
    }

    pub(super) fn bind<'a>(&mut self, value: impl Encode<'a, Sqlite> + Type<Sqlite>) -> &mut Self {
        if let Err(cause) = self.open.values.add(value) {
            self.failure = Some(sqlx::Error::Encode(cause).into());
        }
        self
    }

    pub(super) async fn run(self, connection: &mut SqliteConnection) -> Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        for Part { sql, values, .. } in self.full.into_iter().chain([self.open]) {
            query_with(AssertSqlSafe(sql), values).execute(&mut *connection).await?;
        }
        Ok(())
    }
}
