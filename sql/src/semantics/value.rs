//! An expression with its type. Constants are worked out as they are built.
//!
//! Upstream: apache/datafusion#12604 (expressions that carry their types).

use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema};
use asofdb_catalog::model::error::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{Expr, Volatility, lit};
use datafusion::physical_expr::create_physical_expr;

/// An expression and its type.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Value {
    pub expr: Expr,
    pub kind: DataType,
}

impl Value {
    pub(crate) fn new(expr: Expr, kind: DataType) -> Self {
        Self { expr: fold(expr).data, kind }
    }

    pub(crate) fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { kind: value.data_type(), expr: lit(value) }
    }

    pub(crate) fn condition(expr: Expr) -> Self {
        Self::new(expr, DataType::Boolean)
    }

    pub(crate) fn null(kind: &DataType) -> Result<Self> {
        Ok(Self::literal(ScalarValue::try_from(kind)?))
    }

    pub(crate) fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub(crate) fn constant_text(&self) -> Option<&str> {
        self.constant()?.try_as_str()?
    }

    pub(crate) fn constant_integer(&self) -> Option<i64> {
        match self.constant().filter(|_| self.kind.is_integer())?.cast_to(&DataType::Int64).ok()? {
            ScalarValue::Int64(number) => number,
            _ => None,
        }
    }

    /// A parameter whose value is not bound yet, and whose use has not shown its type.
    pub(crate) fn is_open_parameter(&self) -> bool {
        matches!(&self.expr, Expr::Placeholder(parameter) if parameter.field.is_none())
    }

    /// `NULL`, quoted text or an open parameter: it takes the type of whatever it meets.
    pub(crate) fn is_untyped(&self) -> bool {
        self.kind.is_null() || self.is_open_parameter() || (self.kind == DataType::Utf8 && self.constant().is_some())
    }
}

/// The value of one node whose operands are constants. One that fails is left for a row that needs it.
pub(crate) fn fold(expr: Expr) -> Transformed<Expr> {
    let is_foldable = match &expr {
        Expr::ScalarFunction(call) => call.func.signature().volatility == Volatility::Immutable,
        Expr::BinaryExpr(_) | Expr::Cast(_) | Expr::Case(_) | Expr::InList(_) | Expr::Like(_) => true,
        Expr::Not(_) | Expr::Negative(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => true,
        _ => false,
    };
    let stop_at_variable = |child: &Expr| {
        Ok(if child.as_literal().is_some() { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
    };
    let is_constant = is_foldable && matches!(expr.apply_children(stop_at_variable), Ok(TreeNodeRecursion::Continue));
    match is_constant.then(|| evaluate(&expr)) {
        Some(Ok(value)) => Transformed::yes(lit(value)),
        _ => Transformed::no(expr),
    }
}

fn evaluate(expr: &Expr) -> Result<ScalarValue> {
    static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
    let mut properties = ExecutionProps::new();
    properties.config_options = Some(OPTIONS.clone());
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?;
    match create_physical_expr(expr, &DFSchema::empty(), &properties)?.evaluate(&row)? {
        datafusion::logical_expr::ColumnarValue::Scalar(value) => Ok(value),
        datafusion::logical_expr::ColumnarValue::Array(values) => Ok(ScalarValue::try_from_array(&values, 0)?),
    }
}
