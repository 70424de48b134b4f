//! Makes a register's columns of those that a write gives, by its types and its contract.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};

use super::Definitions;
use super::contract::shape::{check_values, default_column};
use crate::avro::schema::Record;
use crate::model::conform::{BadValue, conform};
use crate::model::error::Result;
use crate::model::table::Table;

/// Values on their way into a register, a column at a time.
#[derive(Clone)]
pub struct Intake {
    pub table: Arc<Table>,
    contract: Option<Arc<Record>>,
    /// Of times with no offset.
    pub zone: String,
}

/// One array for each of the user's columns, in its type.
pub struct Completed {
    pub columns: Vec<ArrayRef>,
    /// The places of those that a contract's defaults filled.
    pub defaulted: Vec<usize>,
}

impl From<Vec<ArrayRef>> for Completed {
    fn from(columns: Vec<ArrayRef>) -> Self {
        Self { columns, defaulted: Vec::new() }
    }
}

impl Intake {
    pub fn new(definitions: &Definitions, table: Arc<Table>, zone: &str) -> Result<Self> {
        let contract =
            table.contract().map(|binding| definitions.contract(&binding.name)?.shape(binding)).transpose()?;
        Ok(Self { table, contract: contract.map(Arc::new), zone: zone.to_owned() })
    }

    /// `given` gives the values for a column's place, unless the write leaves it out.
    pub fn complete(&self, given: impl Fn(usize) -> Option<ArrayRef>, rows: usize) -> Result<Completed, BadValue> {
        let mut completed = Completed::from(Vec::new());
        for (place, column) in self.table.user_columns().iter().enumerate() {
            let field =
                self.contract.as_ref().and_then(|record| record.fields.iter().find(|field| field.name == column.name));
            let mut values = given(place);
            if let Some(field) = field.filter(|_| values.is_none()) {
                values = default_column(field, rows)
                    .map_err(|error| BadValue::new(None, column, format!("cannot take its default: {error}")))?;
                completed.defaulted.extend(values.as_ref().map(|_| place));
            }
            let values =
                conform(&values.unwrap_or_else(|| new_null_array(&column.kind.arrow(), rows)), column, &self.zone)?;
            if let Some((row, problem)) = field.and_then(|field| check_values(&values, &field.kind)) {
                return Err(BadValue::new(Some(row), column, problem));
            }
            self.table.check_has_time(column, &values)?;
            completed.columns.push(values);
        }
        Ok(completed)
    }
}
