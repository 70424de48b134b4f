//! Arithmetic that fails on overflow, where DataFusion's would wrap for integers, and is slow to check for decimals.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Datum, Decimal128Array, new_empty_array};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef};
use arrow::error::ArrowError;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;

/// Replaces one operator, whose operands have been coerced to one type.
pub(super) fn checked(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let is_integer = |operand: &Expr| operand.get_type(schema).is_ok_and(|kind| kind.is_integer());
    let is_decimal = |operand: &Expr| matches!(operand.get_type(schema), Ok(DataType::Decimal128(..)));
    let (operator, operands) = match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if (is_integer(&right) && is_integer(&left)) || (is_decimal(&right) && is_decimal(&left)) => {
            (op, vec![*left, *right])
        }
        Expr::Negative(operand) if is_integer(&operand) => (Operator::Minus, vec![*operand]),
        other => return Ok(Transformed::no(other)),
    };
    let signature = Signature::any(operands.len(), Volatility::Immutable);
    Ok(Transformed::yes(ScalarUDF::from(Checked { operator, signature }).call(operands)))
}

/// A worker finds them by name.
pub(super) fn checked_operators() -> [ScalarUDF; 3] {
    let signature = Signature::variadic_any(Volatility::Immutable);
    [Operator::Plus, Operator::Minus, Operator::Multiply]
        .map(|operator| Checked { operator, signature: signature.clone() }.into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operator: Operator,
    signature: Signature,
}

impl Checked {
    fn kernel(&self) -> fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError> {
        match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        }
    }
}

/// Decimals that fit in 64 bits cannot overflow 128, and need no check. `None` for any others.
fn small_decimals(operator: Operator, left: &dyn Datum, right: &dyn Datum, kind: &DataType) -> Option<ArrayRef> {
    let DataType::Decimal128(_, scale) = *kind else { return None };
    let side = |operand: &dyn Datum| {
        let (values, is_constant) = operand.get();
        let values = values.as_primitive_opt::<Decimal128Type>()?.clone();
        let is_small = values.values().iter().fold(true, |all, value| all & (*value == i128::from(*value as i64)));
        let factor = if operator == Operator::Multiply {
            1
        } else {
            10_i64.checked_pow(scale.checked_sub(values.scale())?.try_into().ok()?)?
        };
        (is_small && !(is_constant && values.null_count() > 0)).then_some((values, is_constant, factor))
    };
    let ((left, is_left_constant, a), (right, is_right_constant, b)) = (side(left)?, side(right)?);
    fn each(left: &[i128], right: &[i128], constants: (bool, bool), combine: impl Fn(i64, i64) -> i128) -> Vec<i128> {
        match (constants, left, right) {
            ((true, false), [left], _) => right.iter().map(|right| combine(*left as i64, *right as i64)).collect(),
            ((false, true), _, [right]) => left.iter().map(|left| combine(*left as i64, *right as i64)).collect(),
            _ => left.iter().zip(right).map(|(left, right)| combine(*left as i64, *right as i64)).collect(),
        }
    }
    let (constants, product) = ((is_left_constant, is_right_constant), |a: i64, b: i64| i128::from(a) * i128::from(b));
    let b = if operator == Operator::Minus { -b } else { b };
    let values = match operator {
        Operator::Multiply => each(left.values(), right.values(), constants, product),
        _ => each(left.values(), right.values(), constants, |left, right| product(left, a) + product(right, b)),
    };
    let nulls =
        NullBuffer::union(left.nulls().filter(|_| !is_left_constant), right.nulls().filter(|_| !is_right_constant));
    Some(Arc::new(Decimal128Array::new(values.into(), nulls).with_data_type(kind.clone())))
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_sub",
            _ => "checked_mul",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, operands: &[DataType]) -> Result<DataType> {
        match operands {
            // To learn what a subquery gives for no rows, DataFusion puts an untyped NULL for each aggregate.
            _ if operands.contains(&DataType::Null) => Ok(DataType::Null),
            [left @ DataType::Decimal128(..), right] => {
                Ok(self.kernel()(&new_empty_array(left), &new_empty_array(right))?.data_type().clone())
            }
            _ => Ok(operands.first().cloned().unwrap_or(DataType::Null)),
        }
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let kind =
            self.return_type(&args.arg_fields.iter().map(|field| field.data_type().clone()).collect::<Vec<_>>())?;
        Ok(Arc::new(Field::new(self.name(), kind, args.arg_fields.iter().any(|field| field.is_nullable()))))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = self.kernel();
        match args.args.as_slice() {
            _ if args.return_type().is_null() => Ok(ColumnarValue::Scalar(ScalarValue::Null)),
            [operand] => apply(&ColumnarValue::Scalar(ScalarValue::new_zero(&operand.data_type())?), operand, kernel),
            [left, right] => apply(left, right, |left, right| {
                small_decimals(self.operator, left, right, args.return_type()).map_or_else(|| kernel(left, right), Ok)
            }),
            operands => internal_err!("{} has {} operands", self.name(), operands.len()),
        }
    }
}
