//! In an insert or a feed, `*` leaves out the columns that belong to the server.

use asofdb_catalog::{Result, SYSTEM_COLUMNS};
use datafusion::common::Column;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{
    Expr, GroupByExpr, Ident, Query, Select, SelectItem, SetExpr, WildcardAdditionalOptions, With,
};

use crate::parse::normalize;

/// Plans a query that is made only to learn its columns.
pub(super) type Plan<'a> = &'a dyn Fn(Query) -> Result<LogicalPlan>;

/// Spells out each `*` that gives the query's result. Subqueries keep theirs, so that the query
/// around them can still use `_commit`.
pub(super) fn drop_system_columns(query: &mut Query, plan: Plan) -> Result<()> {
    let in_scope = |body: SetExpr| plan(query_of(query.with.clone(), body));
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
        let columns = plan(probe(select, item.clone()))?.schema().columns();
        let users = columns.iter().filter(|column| !is_system(&column.name));
        items
            .extend(users.map(|column| {
                replacement(options, &column.name).unwrap_or(SelectItem::UnnamedExpr(reference(column)))
            }));
    }
    select.projection = items;
    Ok(())
}

/// A subquery that has the same column twice calls the second `_commit:1`.
pub(super) fn is_system(name: &str) -> bool {
    SYSTEM_COLUMNS.contains(&name.split_once(':').map_or(name, |(name, _)| name))
}

/// Selects `item` from the same tables as `select`, and does nothing else.
pub(super) fn probe(select: &Select, item: SelectItem) -> Select {
    Select {
        projection: vec![item],
        distinct: None,
        selection: None,
        group_by: GroupByExpr::Expressions(Vec::new(), Vec::new()),
        having: None,
        qualify: None,
        ..select.clone()
    }
}

pub(super) fn query_of(with: Option<With>, body: SetExpr) -> Query {
    Query {
        with,
        body: Box::new(body),
        order_by: None,
        limit_clause: None,
        fetch: None,
        locks: Vec::new(),
        for_clause: None,
        settings: None,
        format_clause: None,
        pipe_operators: Vec::new(),
    }
}

/// What `* REPLACE (…)` puts in place of a column.
pub(super) fn replacement(options: &WildcardAdditionalOptions, name: &str) -> Option<SelectItem> {
    let found = options.opt_replace.as_ref()?.items.iter().find(|item| normalize(&item.column_name) == name)?;
    Some(SelectItem::ExprWithAlias { expr: found.expr.clone(), alias: quoted(name) })
}

pub(super) fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(super) fn reference(column: &Column) -> Expr {
    match &column.relation {
        Some(table) => {
            Expr::CompoundIdentifier(table.to_vec().iter().chain([&column.name]).map(|part| quoted(part)).collect())
        }
        None => Expr::Identifier(quoted(&column.name)),
    }
}
