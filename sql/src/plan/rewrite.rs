//! The analyzer's rules for where an expression means something else than in DataFusion.

use std::sync::Arc;

use asofdb_catalog::UTC;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{Analyzer, AnalyzerRule};

use super::{casts, coercion, membership, overflow};

pub(super) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(Rewrite::BeforeCoercion));
    rules.push(Arc::new(Rewrite::AfterCoercion));
    rules
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rewrite {
    /// May change an expression's type.
    BeforeCoercion,
    AfterCoercion,
}

impl Rewrite {
    pub(super) fn expr(self, expr: Expr, schema: &DFSchema, zone: &str) -> Result<Transformed<Expr>> {
        expr.transform_up(|expr| match self {
            Self::BeforeCoercion => coercion::operands(expr, schema),
            Self::AfterCoercion => {
                overflow::checked(expr, schema)?.transform_data(|expr| casts::rewrite(expr, schema, zone))
            }
        })
    }
}

impl AnalyzerRule for Rewrite {
    fn name(&self) -> &str {
        match self {
            Self::BeforeCoercion => "common_types",
            Self::AfterCoercion => "checked_arithmetic_and_casts",
        }
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        let zone = options.execution.time_zone.as_deref().unwrap_or(UTC);
        let mut has_retyped = false;
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
            let under_its_name = |expr: Expr| {
                let name = names.save(&expr);
                Ok(self.expr(expr, &schema, zone)?.update_data(|expr| name.restore(expr)))
            };
            let node = node.map_expressions(|expr| match expr {
                Expr::GroupingSet(_) => expr.map_children(under_its_name),
                expr => under_its_name(expr),
            })?;
            if *self == Self::AfterCoercion {
                return node.transform_data(|node| match node {
                    LogicalPlan::Filter(_) => {
                        node.map_expressions(|condition| membership::with_nulls(condition, &schema))
                    }
                    other => Ok(Transformed::no(other)),
                });
            }
            let node = node.transform_data(coercion::inputs)?;
            has_retyped |= node.transformed;
            if has_retyped { node.map_data(LogicalPlan::recompute_schema) } else { Ok(node) }
        });
        Ok(rewritten?.data)
    }
}
