//! Casts that round, or that go between a moment and a clock's reading.
//!
//! They become a function of ours, for two reasons. Arrow truncates, and reads clocks in UTC. And
//! the optimiser drops a cast from `CAST(x AS t) = literal` as if it could not change the value.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use asofdb_catalog::{UTC, has_offset, micros, wall_clock, with_seconds};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};

pub(super) fn rewrite(mut expr: Expr, schema: &DFSchema, zone: &str) -> Result<Transformed<Expr>> {
    let (value, to, gives_null) = match &mut expr {
        Expr::Cast(cast) => (&mut cast.expr, cast.field.data_type().clone(), false),
        Expr::TryCast(cast) => (&mut cast.expr, cast.field.data_type().clone(), true),
        _ => return Ok(Transformed::no(expr)),
    };
    let mut is_changed = false;
    if let (DataType::Timestamp(_, to_zone), Some(text)) =
        (&to, value.as_literal().and_then(ScalarValue::try_as_str).flatten())
    {
        let whole = lit(with_seconds(text).into_owned());
        // So that `TIMESTAMP '… +02:00'` still means that moment when it is read in this zone.
        **value = match to_zone.is_none() && has_offset(text) && !gives_null {
            true => datafusion::logical_expr::cast(whole, micros(Some(zone))),
            false => whole,
        };
        is_changed = true;
    }
    if !value.get_type(schema).is_ok_and(|from| is_ours(&from, &to)) {
        return Ok(Transformed::new_transformed(expr, is_changed));
    }
    let convert = Convert { to, gives_null };
    Ok(Transformed::yes(ScalarUDF::from(convert).call(vec![std::mem::take(value)])))
}

fn is_ours(from: &DataType, to: &DataType) -> bool {
    use DataType::{Boolean, Date32, Decimal128, Time32, Time64, Timestamp};
    let is_utc = |zone: &Option<Arc<str>>| zone.as_deref().is_none_or(|zone| zone == UTC);
    match (from, to) {
        (Decimal128(_, from), Decimal128(_, to)) => to < from,
        (Decimal128(_, scale), _) => to.is_integer() && *scale > 0,
        (Timestamp(from_unit, from), Timestamp(to_unit, to)) => {
            to_unit < from_unit || (from.is_some() != to.is_some() && !(is_utc(from) && is_utc(to)))
        }
        (Timestamp(..), Date32) => true,
        // These do not keep the order, and pruning would cast a file's bounds as if they did.
        (Timestamp(..), Time32(_) | Time64(_)) => true,
        (_, Boolean) => from.is_numeric(),
        (Date32, Timestamp(_, zone)) => !is_utc(zone),
        _ => from.is_floating() && to.is_integer(),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Convert {
    to: DataType,
    /// True for `TRY_CAST`.
    gives_null: bool,
}

/// A worker finds them by name. The type to give comes with the call.
pub(super) fn conversions() -> [ScalarUDF; 2] {
    [false, true].map(|gives_null| Convert { to: DataType::Null, gives_null }.into())
}

impl Convert {
    fn convert(&self, values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        let options = CastOptions { safe: self.gives_null, ..CastOptions::default() };
        let ready = match (values.data_type(), to) {
            // Between decimals, Arrow does round.
            (DataType::Decimal128(..), to) if to.is_integer() => cast(values, &DataType::Decimal128(38, 0))?,
            (from, to) if from.is_floating() && to.is_integer() => {
                let wide = cast(values, &DataType::Float64)?;
                Arc::new(wide.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even))
            }
            (DataType::Timestamp(_, Some(zone)), DataType::Timestamp(_, None)) => {
                wall_clock(&cast_with_options(values, &micros(Some(UTC)), &options)?, zone)?
            }
            (DataType::Date32, _) => cast_with_options(values, &micros(None), &options)?,
            _ => values.clone(),
        };
        Ok(cast_with_options(&ready, to, &options)?)
    }
}

impl ScalarUDFImpl for Convert {
    fn name(&self) -> &str {
        if self.gives_null { "try_convert" } else { "convert" }
    }

    /// Not the value's own name, as a cast's is: the optimiser may put both in one projection.
    fn schema_name(&self, values: &[Expr]) -> Result<String> {
        Ok(values.iter().map(|value| format!("CAST({} AS {})", value.schema_name(), self.to)).collect())
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let is_nullable = self.gives_null || args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), self.to.clone(), is_nullable)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match args.args.as_slice() {
            [ColumnarValue::Array(values)] => self.convert(values, args.return_type()).map(ColumnarValue::Array),
            [ColumnarValue::Scalar(value)] => {
                ScalarValue::try_from_array(&self.convert(&value.to_array()?, args.return_type())?, 0)
                    .map(ColumnarValue::Scalar)
            }
            _ => internal_err!("A cast takes one value"),
        }
    }
}
