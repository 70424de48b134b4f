//! Questions about a parsed query that need no table.

use super::normalize;
use datafusion::sql::sqlparser::ast::ObjectNamePart;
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
