//! SQLite or PostgreSQL. Statements are written once, in SQL that both understand.

use std::borrow::Cow;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{
    Arguments, AssertSqlSafe, Column, ColumnIndex, Connection as _, Decode, Encode, FromRow, PgConnection, PgPool,
    Postgres, SqliteConnection, SqlitePool, Transaction, Type, TypeInfo, query, query_as_with, query_with, raw_sql,
};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::script::Script;
use crate::model::error::{Error, ErrorKind, Result};

const COPIED_ROWS_AT_ONCE: usize = 256;
/// A connection that has gone silent would otherwise be waited for until the system gives it up.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(30);
const VACUUM_TIME_MAX: Duration = Duration::from_secs(15 * 60);

async fn within<T>(time: Duration, answer: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let silent = |_| Error::new(ErrorKind::Unavailable, format!("The catalog database gave no answer in {time:?}"));
    Ok(timeout(time, answer).await.map_err(silent)??)
}

pub(crate) async fn answered<T>(answer: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    within(ANSWER_TIME_MAX, answer).await
}

/// A pooled connection with a statement under way. If it is dropped, the connection leaves the pool: going back would
/// wait for the statement, and take up a place in the pool meanwhile.
struct Busy(Option<PoolConnection<Postgres>>);

impl Drop for Busy {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

/// A parameter of a statement. Even NULL has a type, as PostgreSQL needs one.
pub(crate) enum Value {
    Number(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

macro_rules! values {
    ($($value:expr),*) => { vec![$($crate::log::sql::Value::from($value)),*] };
}
pub(crate) use values;

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<Option<i64>> for Value {
    fn from(number: Option<i64>) -> Self {
        Self::Number(number)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(Some(text))
    }
}

impl From<&String> for Value {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&[u8]> for Value {
    fn from(bytes: &[u8]) -> Self {
        Some(bytes).into()
    }
}

impl From<Option<&[u8]>> for Value {
    fn from(bytes: Option<&[u8]>) -> Self {
        Self::Bytes(bytes.map(<[u8]>::to_vec))
    }
}

fn arguments<D: sqlx::Database>(values: Vec<Value>) -> Result<D::Arguments>
where
    Option<i64>: for<'a> Encode<'a, D> + Type<D>,
    Option<String>: for<'a> Encode<'a, D> + Type<D>,
    Option<Vec<u8>>: for<'a> Encode<'a, D> + Type<D>,
{
    // PostgreSQL refuses NUL in text. Only the message of a skipped event can have one.
    let storable = |text: String| if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text };
    let mut arguments = D::Arguments::default();
    for value in values {
        let added = match value {
            Value::Number(number) => arguments.add(number),
            Value::Text(text) => arguments.add(text.map(storable)),
            Value::Bytes(bytes) => arguments.add(bytes),
        };
        added.map_err(sqlx::Error::Encode)?;
    }
    Ok(arguments)
}

fn values_of<R: sqlx::Row>(row: R) -> sqlx::Result<Vec<Value>>
where
    usize: ColumnIndex<R>,
    i64: for<'a> Decode<'a, R::Database> + Type<R::Database>,
    String: for<'a> Decode<'a, R::Database> + Type<R::Database>,
    Vec<u8>: for<'a> Decode<'a, R::Database> + Type<R::Database>,
{
    let each = row.columns().iter().enumerate().map(|(place, column)| match column.type_info().name() {
        "TEXT" | "VARCHAR" => row.try_get(place).map(Value::Text),
        "BLOB" | "BYTEA" => row.try_get(place).map(Value::Bytes),
        _ => row.try_get(place).map(Value::Number),
    });
    each.collect()
}

pub(crate) trait Row: for<'a> FromRow<'a, SqliteRow> + for<'a> FromRow<'a, PgRow> + Send + Unpin {}

impl<T: for<'a> FromRow<'a, SqliteRow> + for<'a> FromRow<'a, PgRow> + Send + Unpin> Row for T {}

/// The connections through which the catalog is read.
#[derive(Debug)]
pub(crate) enum Readers {
    Sqlite(SqlitePool),
    Postgres(PgPool),
    /// Every statement sees the same moment.
    Snapshot(Box<Mutex<Transaction<'static, Postgres>>>),
}

impl Readers {
    pub(crate) async fn rows<T: Row>(&self, sql: &'static str, values: Vec<Value>) -> Result<Vec<T>> {
        Ok(match self {
            Self::Sqlite(pool) => query_as_with(sql, arguments::<sqlx::Sqlite>(values)?).fetch_all(pool).await?,
            Self::Postgres(pool) => {
                let mut busy = Busy(None);
                let connection = &mut **busy.0.insert(pool.acquire().await?);
                let rows = answered(query_as_with(sql, arguments::<Postgres>(values)?).fetch_all(connection)).await?;
                drop(busy.0.take());
                rows
            }
            Self::Snapshot(open) => {
                let mut open = open.lock().await;
                answered(query_as_with(sql, arguments::<Postgres>(values)?).fetch_all(&mut **open)).await?
            }
        })
    }

    pub(crate) async fn row<T: Row>(&self, sql: &'static str, values: Vec<Value>) -> Result<T> {
        Ok(self.rows(sql, values).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    pub(crate) async fn column<T>(&self, sql: &'static str, values: Vec<Value>) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.rows::<(T,)>(sql, values).await?.into_iter().map(|(value,)| value).collect())
    }

    pub(crate) async fn value<T>(&self, sql: &'static str, values: Vec<Value>) -> Result<T>
    where
        (T,): Row,
    {
        self.row::<(T,)>(sql, values).await.map(|(value,)| value)
    }

    /// Copies all rows of `table` into the table of the same name in `to`.
    pub(crate) async fn copy_table(&self, table: &'static str, to: &mut Connection) -> Result<()> {
        let (sql, mut open) = (AssertSqlSafe(format!("SELECT * FROM {table}")), None);
        let rows: BoxStream<sqlx::Result<Vec<Value>>> = match self {
            Self::Sqlite(pool) => query(sql).fetch(pool).map(|row| values_of(row?)).boxed(),
            Self::Postgres(pool) => query(sql).fetch(pool).map(|row| values_of(row?)).boxed(),
            Self::Snapshot(shared) => {
                query(sql).fetch(&mut ***open.insert(shared.lock().await)).map(|row| values_of(row?)).boxed()
            }
        };
        let mut parts = rows.try_chunks(COPIED_ROWS_AT_ONCE);
        while let Some(part) = parts.try_next().await.map_err(|error| error.1)? {
            let mut script = Script::default();
            for row in part {
                let places: Vec<String> = (1..=row.len()).map(|place| format!("${place}")).collect();
                script.add(format!("INSERT INTO {table} VALUES ({})", places.join(", ")), row);
            }
            script.run(to).await?;
        }
        Ok(())
    }

    pub(crate) async fn close(&self) {
        match self {
            Self::Sqlite(pool) => pool.close().await,
            Self::Postgres(pool) => _ = timeout(Duration::from_secs(1), pool.close()).await,
            Self::Snapshot(_) => {}
        }
    }
}

/// One connection that may write to the catalog database.
pub(crate) enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

impl Connection {
    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(crate) async fn run(&mut self, sql: impl Into<Cow<'static, str>>, values: Vec<Value>) -> Result<()> {
        let sql = AssertSqlSafe(sql.into());
        match self {
            Self::Sqlite(own) => _ = query_with(sql, arguments::<sqlx::Sqlite>(values)?).execute(own).await?,
            Self::Postgres(own) => _ = answered(query_with(sql, arguments::<Postgres>(values)?).execute(own)).await?,
        }
        Ok(())
    }

    /// Several statements, with no parameters.
    pub(crate) async fn run_all(&mut self, sql: impl Into<String>) -> Result<()> {
        let sql: String = sql.into();
        let time = if sql.starts_with("VACUUM") { VACUUM_TIME_MAX } else { ANSWER_TIME_MAX };
        let sql = raw_sql(AssertSqlSafe(sql));
        match self {
            Self::Sqlite(own) => _ = sqlx::Executor::execute(own, sql).await?,
            Self::Postgres(own) => _ = within(time, sqlx::Executor::execute(own, sql)).await?,
        }
        Ok(())
    }

    pub(crate) async fn rows<T: Row>(&mut self, sql: &'static str, values: Vec<Value>) -> Result<Vec<T>> {
        Ok(match self {
            Self::Sqlite(own) => query_as_with(sql, arguments::<sqlx::Sqlite>(values)?).fetch_all(own).await?,
            Self::Postgres(own) => answered(query_as_with(sql, arguments::<Postgres>(values)?).fetch_all(own)).await?,
        })
    }

    pub(crate) async fn row<T: Row>(&mut self, sql: &'static str, values: Vec<Value>) -> Result<T> {
        Ok(self.rows(sql, values).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Rolls back what it had begun.
    pub(crate) async fn close(self) -> Result<()> {
        match self {
            Self::Sqlite(own) => own.close().await?,
            Self::Postgres(own) => answered(own.close()).await?,
        }
        Ok(())
    }
}
