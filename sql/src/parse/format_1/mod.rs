//! Rewrites SQL that format version 1 stored, so that it keeps its meaning.
//!
//! That version read sqlparser's generic dialect, and took DataFusion's meanings. Only spellings that now mean something
//! else are rewritten. An answer that was wrong is not kept.
//!
//! Where the meaning depends on a type, the planner is asked: a cast that leaves the plan as it is was there already.

mod typed;
mod words;

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, ObjectNamePart, Query, Select, SelectItem, TableFactor, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use self::typed::RULES;
use super::Points;
use super::inspect::name_of;
use super::tokens::Reader;
use super::{Body, all_versions};

/// An expression, by its place in a walk of the query, and one of the `RULES`.
type Site = (usize, usize);

/// Takes a query, with any `AS OF` or `SUBSCRIBE` in front. The text stays as it is unless something must change.
pub(crate) async fn respelled<Planned: Future<Output = Option<LogicalPlan>>>(
    sql: &str,
    plan: impl Fn(String) -> Planned,
) -> String {
    let Some(stored) = Stored::read(sql) else { return sql.to_owned() };
    let shown = |plan: Option<LogicalPlan>| plan.map(|plan| plan.display_indent_schema().to_string());
    let mut candidates = Vec::new();
    let plain = stored.written(&mut |site, expr| {
        candidates.extend(RULES[site.1](expr).map(|rewrite| (site, rewrite)));
        None
    });
    let Some(as_it_is) = shown(plan(plain.clone()).await) else { return plain };
    let with = |at: Site, text: &str| plan(stored.written(&mut |site, _| (site == at).then(|| text.to_owned())));

    let mut needed = HashSet::new();
    for (site, rewrite) in candidates {
        let mut has_type = rewrite.if_same_as.is_empty();
        for cast in &rewrite.if_same_as {
            has_type = has_type || shown(with(site, cast).await).as_ref() == Some(&as_it_is);
        }
        if has_type && shown(with(site, &rewrite.text).await).as_ref() != Some(&as_it_is) {
            needed.insert(site);
        }
    }
    let typed = stored.written(&mut |site, expr| Some(RULES[site.1](expr).filter(|_| needed.contains(&site))?.text));
    if !needed.is_empty() && plan(typed.clone()).await.is_some() { typed } else { plain }
}

/// The same, for only the spellings whose meaning depends on no type.
pub(crate) fn respelled_words(sql: &str) -> String {
    Stored::read(sql).map_or_else(|| sql.to_owned(), |stored| stored.written(&mut |_, _| None))
}

struct Stored<'a> {
    sql: &'a str,
    front: String,
    query: Box<Query>,
    /// `0x1F` was bytes, and `1_000` a 1 with an alias. Writing the query out again settles both.
    has_old_numbers: bool,
}

/// Gives the text to put in place of an expression, if any.
type Edit<'a> = &'a mut dyn FnMut(Site, &Expr) -> Option<String>;

impl<'a> Stored<'a> {
    fn read(sql: &'a str) -> Option<Self> {
        let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().ok()?;
        let has_old_numbers = tokens.iter().any(|token| matches!(token.token, Token::HexStringLiteral(_)))
            || tokens
                .windows(2)
                .any(|two| matches!((&two[0].token, &two[1].token), (Token::Number(..), Token::Word(_))));
        let (front, query) = match Reader::of_tokens(sql, &GenericDialect, tokens).ok()?.body().ok()? {
            Body::Query { query, points: Points { system: None, valid: None }, explain: None } => {
                (String::new(), query)
            }
            Body::Query { query, points: Points { system: Some(point), valid: None }, explain: None } => {
                (format!("AS OF {}{} ", if point.is_version { "VERSION " } else { "" }, point.expr), query)
            }
            Body::Subscribe(query) => ("SUBSCRIBE ".to_owned(), query),
            _ => return None,
        };
        Some(Self { sql, front, query, has_old_numbers })
    }

    fn written(&self, edit: Edit) -> String {
        let mut query = self.query.clone();
        let mut respeller = Respeller { edit, place: 0, has_changed: self.has_old_numbers, names: Vec::new() };
        let _ = query.visit(&mut respeller);
        if respeller.has_changed { format!("{}{query}", self.front) } else { self.sql.to_owned() }
    }
}

struct Respeller<'a> {
    edit: Edit<'a>,
    place: usize,
    has_changed: bool,
    /// For each open `SELECT`, the names that its items had.
    names: Vec<Vec<Option<String>>>,
}

fn own_name(item: &SelectItem) -> Option<String> {
    if let SelectItem::UnnamedExpr(expr) = item { Some(name_of(expr).1) } else { None }
}

impl VisitorMut for Respeller<'_> {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        self.names.push(select.projection.iter().map(own_name).collect());
        ControlFlow::Continue(())
    }

    /// A column with no alias is named by its text, and must keep that name.
    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        for (item, before) in select.projection.iter_mut().zip(self.names.pop().unwrap_or_default()) {
            if let (Some(name), SelectItem::UnnamedExpr(expr)) =
                (before.filter(|name| own_name(item).as_ref() != Some(name)), &item)
            {
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
            }
        }
        ControlFlow::Continue(())
    }

    /// sqlparser would write a time-travel clause after the alias, where we do not read it.
    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, version, .. } = factor
            && let (Some(version), Some(ObjectNamePart::Identifier(last))) = (version.take(), name.0.last_mut())
        {
            let clause = if version == all_versions() { "FOR SYSTEM_TIME ALL".to_owned() } else { version.to_string() };
            *last = Ident::new(format!("{last} {}", clause.trim_start()));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Some(same) = words::same_meaning(expr) {
            (*expr, self.has_changed) = (same, true);
        }
        self.has_changed |= words::keep_grouping(expr);
        for rule in 0..RULES.len() {
            if let Some(text) = (self.edit)((self.place, rule), expr) {
                (*expr, self.has_changed) = (words::written(text), true);
            }
        }
        self.place += 1;
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_means_the_same_keeps_its_form() {
        let sql =
            "select a+b*2, CAST(id AS VARCHAR) -- as typed\nfrom t version as of 3 where name like 'a^%' and not b = 1";
        assert_eq!(respelled_words(sql), sql);
    }

    #[test]
    fn a_spelling_keeps_its_meaning_and_a_column_its_name() {
        for (old, new) in [
            (
                "SELECT a ^ b FROM t VERSION AS OF 'june' AS x",
                r#"SELECT a # b AS "a ^ b" FROM t VERSION AS OF 'june' AS x"#,
            ),
            ("SELECT a & 1 ^ b + 1 AS x", "SELECT a & 1 # b + 1 AS x"),
            ("SELECT a | 1 ^ b AS x", "SELECT a | (1 # b) AS x"),
            (
                "AS OF VERSION 3 SELECT p IS DISTINCT FROM q AND r AS x",
                "AS OF VERSION 3 SELECT p IS DISTINCT FROM (q AND r) AS x",
            ),
            ("SELECT name SIMILAR TO 'a.c' AS x, 0x1F AS y", "SELECT name ~ '(?-s)a.c' AS x, X'1F' AS y"),
            ("SELECT regexp_replace(name, '(a)', '$1''$$') AS x", r"SELECT regexp_replace(name, '(a)', '\1''$') AS x"),
        ] {
            assert_eq!(respelled_words(old), new);
        }
    }
}
