//! Where asofdb's expressions mean something else than DataFusion's would.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::with_seconds;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast, lit};
use datafusion::optimizer::{Analyzer, AnalyzerRule};

use super::overflow::checked;

pub(super) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(Rewrite::BeforeCoercion));
    rules.push(Arc::new(Rewrite::AfterCoercion));
    rules
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Rewrite {
    BeforeCoercion,
    AfterCoercion,
}

impl Rewrite {
    pub(super) fn expr(self, expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        expr.transform_up(|expr| match self {
            Self::BeforeCoercion => floats_win(expr, schema),
            Self::AfterCoercion => checked(expr, schema)?.transform_data(|expr| Ok(times_need_no_seconds(expr))),
        })
    }
}

impl AnalyzerRule for Rewrite {
    fn name(&self) -> &str {
        match self {
            Self::BeforeCoercion => "floats_win",
            Self::AfterCoercion => "checked_arithmetic",
        }
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(self.expr(expr, &schema)?.update_data(|expr| name.restore(expr)))
            })
        });
        Ok(rewritten?.data)
    }
}

/// Where a float meets a decimal, as in `price > 0.5`, DataFusion casts the float to a decimal,
/// which rounds small values and fails on large ones. SQL does the reverse.
fn floats_win(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let operands: Vec<&Expr> = match &expr {
        Expr::BinaryExpr(binary) if !binary.op.is_logic_operator() => vec![&binary.left, &binary.right],
        Expr::Between(between) => vec![&between.expr, &between.low, &between.high],
        Expr::InList(list) => list.list.iter().chain([list.expr.as_ref()]).collect(),
        Expr::Case(case) => {
            case.when_then_expr.iter().map(|(_, then)| then).chain(&case.else_expr).map(AsRef::as_ref).collect()
        }
        Expr::ScalarFunction(call) if ["coalesce", "greatest", "least", "nullif", "nvl"].contains(&call.name()) => {
            call.args.iter().collect()
        }
        _ => return Ok(Transformed::no(expr)),
    };
    let kind = |operand: &Expr| operand.get_type(schema).unwrap_or(DataType::Null);
    let kinds: Vec<DataType> = operands.into_iter().map(kind).collect();
    if !kinds.iter().any(DataType::is_floating) || !kinds.iter().any(DataType::is_decimal) {
        return Ok(Transformed::no(expr));
    }
    expr.map_children(|operand| match kind(&operand).is_decimal() {
        true => Ok(Transformed::yes(cast(operand, DataType::Float64))),
        false => Ok(Transformed::no(operand)),
    })
}

fn times_need_no_seconds(mut expr: Expr) -> Transformed<Expr> {
    if let Expr::Cast(cast) = &mut expr
        && matches!(cast.field.data_type(), DataType::Timestamp(..))
        && let Some(text) = cast.expr.as_literal().and_then(ScalarValue::try_as_str).flatten()
        && let Cow::Owned(whole) = with_seconds(text)
    {
        *cast.expr = lit(whole);
        return Transformed::yes(expr);
    }
    Transformed::no(expr)
}
