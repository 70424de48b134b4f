//! Questions about a parsed query that need no table.

use super::normalize;
use datafusion::sql::sqlparser::ast::ObjectNamePart;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Function, Ident, Select, SelectItem, SetExpr, SetOperator};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, ObjectName, Query, Visit, Visitor, visit_expressions};
use datafusion::sql::sqlparser::tokenizer::Location;

/// Where a name stands in the text, which tells the references of one query apart.
pub(crate) fn place_of(name: &ObjectName) -> Location {
    name.0.first().and_then(|part| part.as_ident()).map_or(Location::empty(), |first| first.span.start)
}

/// Whether an expression names a column, which makes its clause a lookup.
pub(crate) fn has_column(expr: &Expr) -> bool {
    let found = visit_expressions(expr, |expr| match expr {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

pub(crate) fn has_subquery(node: &impl Visit) -> bool {
    struct Finder;
    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            ControlFlow::Break(())
        }
    }
    node.visit(&mut Finder).is_break()
}

/// Whether any of its selections takes all of a table's columns.
pub(crate) fn has_wildcard(query: &Query) -> bool {
    struct Finder;
    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
            let is_wildcard = |item| matches!(item, &SelectItem::Wildcard(_) | &SelectItem::QualifiedWildcard(..));
            let has_one = select.projection.is_empty() || select.projection.iter().any(is_wildcard);
            if has_one { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    query.visit(&mut Finder).is_break()
}

/// The rows of a query that is only `VALUES`, and so needs no plan.
pub(crate) fn plain_values(query: &Query) -> Option<Vec<&[Expr]>> {
    match query {
        Query { with: None, order_by: None, limit_clause: None, fetch: None, body, pipe_operators, .. } => {
            match body.as_ref() {
                SetExpr::Values(values) if pipe_operators.is_empty() && !has_subquery(values) => {
                    Some(values.rows.iter().map(|row| row.content.as_slice()).collect())
                }
                _ => None,
            }
        }
        _ => None,
    }
}

pub(crate) fn has_except_or_intersect(query: &Query) -> bool {
    fn has_one(body: &SetExpr) -> bool {
        let SetExpr::SetOperation { op, left, right, .. } = body else { return false };
        *op != SetOperator::Union || has_one(left) || has_one(right)
    }
    struct Finder;
    impl Visitor for Finder {
        type Break = ();
        fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
            if has_one(&query.body) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    query.visit(&mut Finder).is_break()
}

const NAME_CHARS_MAX: usize = 63;

/// The table and the name of an item with no alias. A cast keeps its value's name, and other expressions go by their text.
pub(crate) fn name_of(expr: &Expr) -> (Option<String>, String) {
    let mut inner = expr;
    while let Expr::Cast { expr, .. } | Expr::Nested(expr) = inner {
        inner = expr;
    }
    match inner {
        Expr::Identifier(name) => (None, normalize(name)),
        Expr::CompoundIdentifier(parts) if let [.., table, name] = &parts[..] => {
            (std::ptr::eq(inner, expr).then(|| normalize(table)), normalize(name))
        }
        _ => {
            let mut shown = expr.clone();
            if let Expr::Function(call) = &mut shown
                && let [ObjectNamePart::Identifier(name)] = &mut call.name.0[..]
            {
                name.value = normalize(name);
            }
            // These write brackets of their own.
            if let Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } = &mut shown
                && let Expr::Nested(list) = &**right
            {
                *right = list.clone();
            }
            (None, shown.to_string().chars().take(NAME_CHARS_MAX).collect())
        }
    }
}

/// Whether it calls a function whose value goes by the statement's point, such as `now()`.
pub(crate) fn reads_clock(node: &impl Visit) -> bool {
    const CLOCKS: [&str; 11] = [
        "age",
        "current_commit",
        "current_date",
        "current_time",
        "current_timestamp",
        "localtime",
        "localtimestamp",
        "now",
        "statement_timestamp",
        "today",
        "transaction_timestamp",
    ];
    let found = visit_expressions(node, |expr| match expr {
        Expr::Function(call)
            if let Some(name) = call.name.0.last().and_then(ObjectNamePart::as_ident)
                && CLOCKS.contains(&&normalize(name)[..]) =>
        {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// Whether the clock may decide which rows or values a query gives. It does not where it only goes into a column that is
/// worked out without any condition, and that nothing else in the query names.
pub(crate) fn limits_by_clock(query: &Query) -> bool {
    let mut rest = query.clone();
    let SetExpr::Select(select) = rest.body.as_mut() else { return reads_clock(query) };
    let is_plain = |expr: &Expr| {
        let found = visit_expressions(expr, |part| match part {
            Expr::BinaryOp { op: BinaryOperator::Plus | BinaryOperator::Minus | BinaryOperator::Divide, .. }
            | Expr::Identifier(_)
            | Expr::CompoundIdentifier(_)
            | Expr::Value(_)
            | Expr::Nested(_)
            | Expr::Cast { .. }
            | Expr::Extract { .. }
            | Expr::Interval(_)
            | Expr::Function(Function { filter: None, over: None, .. }) => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        found.is_continue() && !has_subquery(expr)
    };
    let is_named = |alias: &Ident| {
        let is_alias = |part: &Expr| matches!(part, Expr::Identifier(name) if normalize(name) == normalize(alias));
        visit_expressions(query, |part| if is_alias(part) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            .is_break()
    };
    let is_cut = query.limit_clause.is_some() || query.fetch.is_some() || !query.pipe_operators.is_empty();
    select.projection.retain(|item| {
        is_cut || !matches!(item, SelectItem::ExprWithAlias { expr, alias } if is_plain(expr) && !is_named(alias))
    });
    reads_clock(&rest)
}
