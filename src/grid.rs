//! Runs a statement for a page or a tool, and gives its rows as text.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, NullArray, RecordBatch, StringArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields};
use arrow::util::display::FormatOptions;
use asofdb_catalog::model::display;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::text_types::readable_rows;
use asofdb_sql::engine::bounded::{Bounds, Gathered};
use asofdb_sql::engine::results::Query;
use asofdb_sql::engine::{Engine, Outcome};
use asofdb_sql::parse::Statement;
use asofdb_sql::session::{Caller, Setting};
use serde_json::Value;

/// `None` is NULL.
pub(crate) type Cells = Vec<Option<String>>;

/// A result with its values as text.
pub(crate) struct Grid {
    pub columns: Fields,
    pub rows: Vec<Cells>,
    /// The same rows in their own types.
    pub batches: Vec<RecordBatch>,
    pub is_cut: bool,
    pub read_id: Option<i64>,
    pub commit: Option<CommitId>,
}

/// One row of a `Grid`.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    grid: &'a Grid,
    place: usize,
}

impl<'a> Row<'a> {
    pub(crate) fn get(self, column: &str) -> Option<&'a str> {
        self.grid.rows[self.place][self.grid.columns.find(column)?.0].as_deref()
    }

    /// NULL is empty.
    pub(crate) fn text(self, column: &str) -> &'a str {
        self.get(column).unwrap_or_default()
    }

    pub(crate) fn is(self, column: &str) -> bool {
        self.get(column) == Some("true")
    }

    pub(crate) fn number<T: FromStr>(self, column: &str) -> Option<T> {
        self.get(column)?.parse().ok()
    }

    /// The items of a list of texts. NULL has none.
    pub(crate) fn list(self, column: &str) -> Vec<String> {
        let items = || {
            let (column, mut place) =
                (self.grid.columns.find(column).filter(|_| self.get(column).is_some())?.0, self.place);
            for batch in &self.grid.batches {
                if place < batch.num_rows() {
                    return cast(&batch.column(column).as_list_opt::<i32>()?.value(place), &DataType::Utf8).ok();
                }
                place -= batch.num_rows();
            }
            None
        };
        items().iter().flat_map(|items| items.as_string::<i32>().iter().flatten()).map(str::to_owned).collect()
    }
}

impl Grid {
    pub(crate) fn new(Gathered { schema, batches, is_cut, read_id, commit, .. }: Gathered) -> Result<Self> {
        let (mut rows, options) = (Vec::new(), FormatOptions::new().with_null("NULL"));
        let batches = batches.iter().map(readable_rows).collect::<Result<Vec<_>, _>>()?;
        for batch in &batches {
            let columns = batch
                .columns()
                .iter()
                .map(|column| Ok((column.logical_nulls(), display::formatter(column, &options)?)));
            let columns = columns.collect::<Result<Vec<_>>>()?;
            rows.extend((0..batch.num_rows()).map(|row| {
                let cells = columns.iter().map(|(nulls, values)| {
                    nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| values.value(row).to_string())
                });
                cells.collect()
            }));
        }
        Ok(Self { columns: schema.fields().clone(), rows, batches, is_cut, read_id, commit })
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Row<'_>> {
        (0..self.rows.len()).map(|place| Row { grid: self, place })
    }
}

fn parameter(value: &Value) -> Result<ArrayRef> {
    Ok(match value {
        Value::Null => Arc::new(NullArray::new(1)),
        Value::Bool(flag) => Arc::new(BooleanArray::from(vec![*flag])),
        Value::String(text) => Arc::new(StringArray::from(vec![text.as_str()])),
        Value::Number(number) if number.is_i64() => Arc::new(Int64Array::from(vec![number.as_i64()])),
        Value::Number(number) => Arc::new(Float64Array::from(vec![number.as_f64()])),
        Value::Array(_) | Value::Object(_) => {
            return Err(Error::invalid("A parameter is text, a number, true, false or null."));
        }
    })
}

/// A name in SQL, whatever it holds.
pub(crate) fn quoted_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Text as an SQL literal, for places where a parameter cannot stand.
pub(crate) fn quoted_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Runs statements for one caller.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub engine: &'a Arc<Engine>,
    pub caller: &'a Caller,
}

impl Asker<'_> {
    async fn start(self, statement: &Arc<Statement>, parameters: &[Value]) -> Result<Query> {
        let columns = parameters.iter().map(|value| Ok(("", parameter(value)?))).collect::<Result<Vec<_>>>()?;
        let parameters = (!columns.is_empty()).then(|| RecordBatch::try_from_iter(columns)).transpose()?;
        match self.engine.execute(self.caller, statement, parameters.as_ref()).await? {
            Outcome::Rows(query) => Ok(query),
            Outcome::Done(_) => Err(Error::internal("The statement gave no rows.")),
        }
    }

    /// For the server's own SQL.
    pub(crate) async fn open(self, sql: &str, parameters: &[Value]) -> Result<Query> {
        self.start(&self.engine.parse(self.caller, sql).await?, parameters).await
    }

    pub(crate) async fn run(self, sql: &str, parameters: &[Value], bounds: Bounds) -> Result<Grid> {
        Grid::new(self.open(sql, parameters).await?.gather(bounds).await?)
    }

    pub(crate) async fn query(
        self,
        sql: &str,
        parameters: &[Value],
        points: [Option<&str>; 2],
        bounds: Bounds,
    ) -> Result<Grid> {
        Grid::new(self.open_query(sql, parameters, points).await?.gather(bounds).await?)
    }

    /// For a user's SQL, which may only read. `as_of` is a commit, a tag or a time, and `valid_as_of` a business time.
    pub(crate) async fn open_query(
        self,
        sql: &str,
        parameters: &[Value],
        [as_of, valid_as_of]: [Option<&str>; 2],
    ) -> Result<Query> {
        let (statement, mut caller) = (self.engine.parse(self.caller, sql).await?, self.caller.clone());
        if !statement.is_query() {
            self.engine.note_if_refused(&caller.principal, &statement);
            return Err(Error::invalid("Only a query can be run here, such as SELECT, SHOW or DESCRIBE."));
        }
        for (setting, value) in [(Setting::AsOf, as_of), (Setting::ValidAsOf, valid_as_of)] {
            if let Some(value) = value {
                caller.set_for_request(self.engine.store(), setting, value).await?;
            }
        }
        Asker { caller: &caller, ..self }.start(&statement, parameters).await
    }
}
