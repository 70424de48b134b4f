//! Works out a value such as `random()` once for each row, however often an expression names it.
//!
//! Upstream: apache/datafusion#25457 (`BETWEEN`) and #25477 (`COALESCE`).

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use asofdb_catalog::model::error::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::create_physical_expr;

use super::value::Value;

/// What `build` makes of `values`, which it may name any number of times.
pub(crate) fn once(mut values: Vec<Value>, build: impl FnOnce(Vec<Value>) -> Result<Value>) -> Result<Value> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    // Each argument of the call, beside what stands for it in the body.
    let mut inputs = Vec::new();
    for value in values.iter_mut().filter(|value| value.expr.is_volatile()) {
        let (id, field) = (COUNT.fetch_add(1, Ordering::Relaxed).to_string(), Field::new("", value.kind.clone(), true));
        let stand_in = Expr::Placeholder(Placeholder { id, field: Some(Arc::new(field)) });
        inputs.push((stand_in.clone(), std::mem::replace(&mut value.expr, stand_in)));
    }
    let Value { expr, kind } = build(values)?;
    if inputs.is_empty() {
        return Ok(Value { expr, kind });
    }
    let body = expr.transform_down(|expr| match expr {
        Expr::Column(_)
        | Expr::OuterReferenceColumn(..)
        | Expr::Placeholder(_)
        | Expr::ScalarSubquery(_)
        | Expr::InSubquery(_) => {
            let place = inputs.iter().position(|(stand_in, _)| *stand_in == expr).unwrap_or(inputs.len());
            inputs.extend((place == inputs.len()).then(|| (expr.clone(), expr)));
            Ok(Transformed::new(
                Expr::Column(Column::new_unqualified(place.to_string())),
                true,
                TreeNodeRecursion::Jump,
            ))
        }
        other => Ok(Transformed::no(other)),
    });
    let function = ScalarUDF::from(Once { body: body?.data, gives: kind.clone() });
    Ok(Value { expr: function.call(inputs.into_iter().map(|(_, input)| input).collect()), kind })
}

/// Its body names the arguments by their places.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Once {
    body: Expr,
    gives: DataType,
}

impl ScalarUDFImpl for Once {
    fn name(&self) -> &str {
        "once"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Volatile));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.gives.clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let fields =
            args.args.iter().enumerate().map(|(place, value)| Field::new(place.to_string(), value.data_type(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        let columns = args.args.iter().map(|value| value.to_array(args.number_rows)).collect::<Result<_, _>>()?;
        let rows = RecordBatchOptions::new().with_row_count(Some(args.number_rows));
        let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?;
        create_physical_expr(&self.body, &DFSchema::try_from(schema)?, &ExecutionProps::new())?.evaluate(&batch)
    }
}
