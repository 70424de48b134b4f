//! In an insert or a feed, `*` leaves out the columns that belong to the server.

use asofdb_catalog::{Result, SYSTEM_COLUMNS};
use datafusion::common::Column;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{Expr, GroupByExpr, Ident, Query, Select, SelectItem, SetExpr, Values};

use crate::parse::normalize;

/// Spells out each `*` that gives the query's result. Subqueries keep theirs, so that the query
/// around them can still use `_commit`. `plan` tells which columns a `*` stands for.
pub(super) fn drop_system_columns(query: &mut Query, plan: &dyn Fn(Query) -> Result<LogicalPlan>) -> Result<()> {
    let shell = Query {
        with: query.with.clone(),
        body: Box::new(SetExpr::Values(Values { explicit_row: false, value_keyword: false, rows: Vec::new() })),
        order_by: None,
        limit_clause: None,
        fetch: None,
        locks: Vec::new(),
        for_clause: None,
        settings: None,
        format_clause: None,
        pipe_operators: Vec::new(),
    };
    let in_scope = |body: SetExpr| plan(Query { body: Box::new(body), ..shell.clone() });
    let mut pending = vec![query.body.as_mut()];
    while let Some(body) = pending.pop() {
        match body {
            SetExpr::SetOperation { left, right, .. } => pending.extend([left.as_mut(), right.as_mut()]),
            SetExpr::Query(inner) => drop_system_columns(inner, &|probe| in_scope(SetExpr::Query(Box::new(probe))))?,
            SetExpr::Select(select) => spell_out(select, &|probe| in_scope(SetExpr::Select(Box::new(probe))))?,
            _ => {}
        }
    }
    Ok(())
}

fn spell_out(select: &mut Select, plan: &dyn Fn(Select) -> Result<LogicalPlan>) -> Result<()> {
    let mut items = Vec::new();
    for item in std::mem::take(&mut select.projection) {
        let (SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options)) = &item else {
            items.push(item);
            continue;
        };
        let probe = Select {
            projection: vec![item.clone()],
            distinct: None,
            selection: None,
            group_by: GroupByExpr::Expressions(Vec::new(), Vec::new()),
            having: None,
            qualify: None,
            ..select.clone()
        };
        let columns = plan(probe)?.schema().columns();
        for column in columns.iter().filter(|column| !SYSTEM_COLUMNS.contains(&column.name.as_str())) {
            let mut replacements = options.opt_replace.iter().flat_map(|replace| &replace.items);
            items.push(match replacements.find(|replacement| normalize(&replacement.column_name) == column.name) {
                Some(replacement) => {
                    SelectItem::ExprWithAlias { expr: replacement.expr.clone(), alias: quoted(&column.name) }
                }
                None => SelectItem::UnnamedExpr(reference(column)),
            });
        }
    }
    select.projection = items;
    Ok(())
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

fn reference(column: &Column) -> Expr {
    match &column.relation {
        Some(table) => {
            Expr::CompoundIdentifier(table.to_vec().iter().chain([&column.name]).map(|part| quoted(part)).collect())
        }
        None => Expr::Identifier(quoted(&column.name)),
    }
}
