//! Bound values, and the types that a prepared statement announces for them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Schema};
use asofdb_catalog::model::column::{Column, UTC};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::text_types::{JSON, UUID, from_client, with_plain_bytes};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, LogicalPlan};

/// The metadata of a parameter that is a whole number by its use, and is announced as a `DOUBLE`. JDBC cuts each value to the
/// announced type without a word, and sends this back with it.
const WHOLE: &str = "asofdb:whole";
/// The same for a decimal, which JDBC would take only in exactly the announced scale. Its value is that scale.
const DECIMAL: &str = "asofdb:decimal";
/// A decimal is announced as a `DOUBLE` if that holds all its digits, or if it has no more than so many after the point.
const DOUBLE_DIGITS: u8 = 15;
const MONEY_SCALE_MAX: i8 = 4;
/// From here on a `DOUBLE` may have been rounded.
const EXACT_END: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
const ARITHMETIC: [&str; 5] = ["add", "subtract", "multiply", "divide", "remainder"];

/// A row for each run of a statement, in columns named `$1`, `$2` and so on.
#[derive(Clone, Debug)]
pub(crate) struct Parameters(pub RecordBatch);

impl Parameters {
    /// Binds by position. Values keep the types that they were sent in.
    pub(crate) fn bind(count: usize, sent: Option<&RecordBatch>) -> Result<Self> {
        let (columns, rows) = match sent {
            Some(sent) if sent.num_columns() > 0 => (sent.columns(), sent.num_rows()),
            _ => (&[][..], 1),
        };
        if columns.len() != count {
            return Err(Error::invalid(format!(
                "The statement has {count} parameters, and {} were bound.",
                columns.len()
            )));
        }
        let sent_fields = sent.into_iter().flat_map(|sent| sent.schema_ref().fields());
        let columns = columns.iter().zip(sent_fields).map(|(values, field)| match from_client(field) {
            _ if field.metadata().contains_key(WHOLE) => as_whole(values),
            _ if let Some(scale) = field.metadata().get(DECIMAL) => as_decimal(values, scale.parse().unwrap_or(0)),
            own if matches!(*own.data_type(), JSON | UUID) => {
                let is_json = *own.data_type() == JSON;
                let texts = conform(values, &Column::from_fields(&[own.with_name("?")].to_vec().into())?[0], UTC)?;
                Ok(if is_json { cast(&cast(&texts, &DataType::Utf8View)?, &JSON)? } else { texts })
            }
            _ => plain(values),
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let fields = columns.iter().enumerate().map(|(index, column)| field(index, column.data_type().clone()));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        Ok(Self(RecordBatch::try_new_with_options(
            schema,
            columns,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?))
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Self> + '_ {
        (0..self.0.num_rows()).map(|row| Self(self.0.slice(row, 1)))
    }

    /// The values of a statement that can run only once.
    pub(crate) fn only_row(&self) -> Result<&[ArrayRef]> {
        if self.0.num_rows() != 1 {
            return Err(Error::invalid(format!(
                "This statement takes one row of parameters, and {} were bound. Only INSERT takes many.",
                self.0.num_rows()
            )));
        }
        Ok(self.0.columns())
    }
}

/// A value as an integer, if it is a whole number. Text counts too, since some clients bind everything as text.
pub(crate) fn whole_number(value: &ScalarValue) -> Option<i64> {
    let kind = value.data_type();
    (kind.is_integer() || kind.is_string() || kind.is_decimal())
        .then(|| value.to_array().ok())
        .flatten()
        .and_then(|array| arrow::util::display::array_value_to_string(&array, 0).ok()?.trim().parse().ok())
}

fn field(index: usize, kind: DataType) -> Field {
    Field::new(format!("${}", index + 1), kind, true)
}

/// Makes integers of the numbers again, unless one has a fraction.
fn as_whole(column: &ArrayRef) -> Result<ArrayRef> {
    let Some(numbers) = column.as_primitive_opt::<Float64Type>() else { return plain(column) };
    if let Some(large) = numbers.iter().flatten().find(|number| number.abs() >= EXACT_END) {
        return Err(Error::invalid(format!(
            "The parameter {large} is too large to have come unrounded. Bind it as text, to CAST(CAST(? AS VARCHAR) AS BIGINT)."
        )));
    }
    let is_whole = numbers.iter().flatten().all(|number| number.fract() == 0.0);
    Ok(if is_whole { cast(column, &DataType::Int64)? } else { column.clone() })
}

/// Makes decimals of the numbers again, each with the fewest digits that give its `DOUBLE`.
fn as_decimal(column: &ArrayRef, scale: i32) -> Result<ArrayRef> {
    let Some(numbers) = column.as_primitive_opt::<Float64Type>() else { return plain(column) };
    let is_long = |number: &f64| {
        let digits = format!("{number:e}").bytes().take_while(|byte| *byte != b'e').filter(u8::is_ascii_digit).count();
        digits > DOUBLE_DIGITS.into() || number.abs() * 10_f64.powi(scale) >= 1e15
    };
    if let Some(large) = numbers.iter().flatten().find(is_long) {
        return Err(Error::invalid(format!(
            "The parameter {large} has too many digits to have come unrounded. Bind it as text, to CAST(? AS VARCHAR)."
        )));
    }
    let texts: StringArray = numbers.iter().map(|number| number.map(|number| number.to_string())).collect();
    let scale = texts.iter().flatten().filter_map(|text| Some(text.split_once('.')?.1.len())).max().unwrap_or(0);
    let kind = i8::try_from(scale)
        .ok()
        .filter(|scale| *scale <= 20)
        .map(|scale| DataType::Decimal128(18 + scale as u8, scale));
    Ok(kind.map_or(Ok(column.clone()), |kind| {
        cast_with_options(&texts, &kind, &CastOptions { safe: false, ..Default::default() })
    })?)
}

/// Unwraps dictionaries, and the unions that some clients send.
fn plain(column: &ArrayRef) -> Result<ArrayRef> {
    match column.data_type() {
        DataType::Dictionary(_, values) => plain(&cast(column, values)?),
        DataType::Union(..) if !column.is_empty() => {
            let unwrap = |row| match ScalarValue::try_from_array(column, row)? {
                ScalarValue::Union(value, ..) => Ok(value.map_or(ScalarValue::Null, |(_, value)| *value)),
                value => Ok(value),
            };
            let values = (0..column.len()).map(unwrap).collect::<Result<Vec<_>>>()?;
            let kinds = values.iter().filter(|value| !value.is_null()).map(ScalarValue::data_type);
            // Text can hold whatever the rows mix, and is parsed to the type that is needed.
            let kind = kinds.reduce(|a, b| if a == b { a } else { DataType::Utf8 }).unwrap_or(DataType::Null);
            let convert =
                |value: &ScalarValue| if value.is_null() { ScalarValue::try_from(&kind) } else { value.cast_to(&kind) };
            Ok(ScalarValue::iter_to_array(values.iter().map(convert).collect::<Result<Vec<_>, _>>()?)?)
        }
        kind => Ok(cast(column, &with_plain_bytes(kind))?),
    }
}

/// What each parameter's use says about its type. The first use decides.
#[derive(Debug, Default)]
pub(crate) struct ParameterTypes {
    kinds: HashMap<String, DataType>,
    /// Those that stand in an `AS OF`.
    pub points: HashSet<String>,
}

impl ParameterTypes {
    pub(crate) fn note(&mut self, expr: &Expr, expected: Option<&DataType>) {
        if let (Expr::Placeholder(Placeholder { id, field: None }), Some(kind)) = (expr, expected) {
            self.kinds.entry(id.clone()).or_insert_with(|| kind.clone());
        }
        let _ = expr.apply(|expr| {
            // A whole number in arithmetic is noted as an `INTEGER`, so that its announced type takes a fraction too.
            if let Expr::ScalarFunction(call) = expr
                && ARITHMETIC.contains(&call.name())
            {
                for argument in &call.args {
                    if let Expr::Placeholder(Placeholder { id, field: Some(field) }) = argument
                        && field.data_type().is_integer()
                    {
                        self.kinds.entry(id.clone()).or_insert(DataType::Int32);
                    }
                }
            }
            if let Expr::Placeholder(Placeholder { id, field: Some(field) }) = expr {
                // Every string type is announced as `Utf8`, the one that all clients know.
                let kind = if field.data_type().is_string() { DataType::Utf8 } else { field.data_type().clone() };
                self.kinds.entry(id.clone()).or_insert(kind);
            }
            Ok(TreeNodeRecursion::Continue)
        });
    }

    pub(crate) fn note_plan(&mut self, plan: &LogicalPlan) {
        let _ = plan.apply(|node| {
            node.apply_expressions(|expr| {
                self.note(expr, None);
                Ok(TreeNodeRecursion::Continue)
            })
        });
    }

    /// One whose use shows no type is text.
    pub(crate) fn kinds(&self, count: usize) -> Vec<DataType> {
        (1..=count).map(|number| self.kinds.get(&format!("${number}")).cloned().unwrap_or(DataType::Utf8)).collect()
    }

    /// The parameters' types, as announced over Flight SQL.
    pub(crate) fn schema(&self, count: usize) -> Schema {
        let double =
            |index, key: &str, value| field(index, DataType::Float64).with_metadata([(key.to_owned(), value)].into());
        let announced = |(index, kind)| match kind {
            // JDBC would shift a timestamp by the offset of its JVM's zone.
            DataType::Timestamp(..) if self.points.contains(&format!("${}", index + 1)) => field(index, DataType::Utf8),
            DataType::Int32 => double(index, WHOLE, String::new()),
            DataType::Decimal128(precision, scale) if precision <= DOUBLE_DIGITS || scale <= MONEY_SCALE_MAX => {
                double(index, DECIMAL, scale.to_string())
            }
            DataType::Float32 => field(index, DataType::Float64),
            DataType::List(item) if item.data_type().is_integer() => {
                field(index, DataType::new_list(DataType::Int64, true))
            }
            other => field(index, other),
        };
        Schema::new(self.kinds(count).into_iter().enumerate().map(announced).collect::<Fields>())
    }
}
