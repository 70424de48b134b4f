//! Integer arithmetic that fails on overflow, where DataFusion's would wrap.

use std::sync::Arc;

use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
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
    let (operator, operands) = match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if is_integer(&right) && is_integer(&left) => (op, vec![*left, *right]),
        Expr::Negative(operand) if is_integer(&operand) => (Operator::Minus, vec![*operand]),
        other => return Ok(Transformed::no(other)),
    };
    let signature = Signature::any(operands.len(), Volatility::Immutable);
    Ok(Transformed::yes(ScalarUDF::from(Checked { operator, signature }).call(operands)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operator: Operator,
    signature: Signature,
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
        Ok(operands.first().cloned().unwrap_or(DataType::Null))
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let kind = args.arg_fields.first().map_or(DataType::Null, |field| field.data_type().clone());
        Ok(Arc::new(Field::new(self.name(), kind, args.arg_fields.iter().any(|field| field.is_nullable()))))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        match args.args.as_slice() {
            [operand] => apply(&ColumnarValue::Scalar(ScalarValue::new_zero(&operand.data_type())?), operand, kernel),
            [left, right] => apply(left, right, kernel),
            operands => internal_err!("{} has {} operands", self.name(), operands.len()),
        }
    }
}
