//! Rewrites SQL that format version 1 stored, so that it keeps its meaning.
//!
//! That version read sqlparser's generic dialect, and took DataFusion's meanings. Only spellings that now mean something
//! else are rewritten. An answer that was wrong is not kept.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, DataType, DateTimeField, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments,
    Ident, ObjectNamePart, Select, SelectItem, TableFactor, TimezoneInfo, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::inspect::name_of;
use super::tokens::{DIALECT, Reader};
use super::{Body, all_versions};

/// What becomes of casts to text and to `TIMESTAMP`, whose change of meaning depends on the type that they are given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Casts {
    AsWritten,
    /// `arrow_cast`, which gives what they gave.
    Arrow,
}

/// Takes a query, with any `AS OF` or `SUBSCRIBE` in front. The text stays as it is unless something must change.
pub(crate) fn respelled(sql: &str, casts: Casts) -> String {
    try_respelling(sql, casts).unwrap_or_else(|| sql.to_owned())
}

fn try_respelling(sql: &str, casts: Casts) -> Option<String> {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().ok()?;
    // `0x1F` was bytes, and `1_000` a 1 with an alias. Writing the query out again settles both.
    let has_changed =
        tokens.windows(2).any(|pair| matches!((&pair[0].token, &pair[1].token), (Token::Number(..), Token::Word(_))))
            || tokens.iter().any(|token| matches!(token.token, Token::HexStringLiteral(_)));
    let (front, mut query) = match Reader::of_tokens(sql, &GenericDialect, tokens).ok()?.body().ok()? {
        Body::Query { query, point: None, explain: None } => (String::new(), query),
        Body::Query { query, point: Some(point), explain: None } => {
            (format!("AS OF {}{} ", if point.is_version { "VERSION " } else { "" }, point.expr), query)
        }
        Body::Subscribe(query) => ("SUBSCRIBE ".to_owned(), query),
        _ => return None,
    };
    let mut respeller = Respeller { casts, has_changed, names: Vec::new() };
    let _ = query.visit(&mut respeller);
    respeller.has_changed.then(|| format!("{front}{query}"))
}

struct Respeller {
    casts: Casts,
    has_changed: bool,
    /// For each open `SELECT`, the names that its items had.
    names: Vec<Vec<Option<String>>>,
}

fn own_name(item: &SelectItem) -> Option<String> {
    if let SelectItem::UnnamedExpr(expr) = item { Some(name_of(expr).1) } else { None }
}

impl VisitorMut for Respeller {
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
        if let Some(same) = self.same_meaning(expr) {
            (*expr, self.has_changed) = (same, true);
        }
        if !groups_the_same(expr) {
            for operand in operands(expr).into_iter().filter(|operand| !operands(&mut (**operand).clone()).is_empty()) {
                (*operand, self.has_changed) = (Expr::Nested(Box::new(operand.clone())), true);
            }
        }
        ControlFlow::Continue(())
    }
}

/// Text that is only written out. It must be a whole call, or stand in brackets.
fn written(text: String) -> Expr {
    Expr::Identifier(Ident::new(text))
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn text_of(expr: &Expr) -> Option<String> {
    if let Expr::Value(value) = expr { value.clone().into_string() } else { None }
}

impl Respeller {
    fn same_meaning(&self, expr: &Expr) -> Option<Expr> {
        Some(match expr {
            Expr::BinaryOp { left, op: BinaryOperator::BitwiseXor, right } => {
                Expr::BinaryOp { left: left.clone(), op: BinaryOperator::PGBitwiseXor, right: right.clone() }
            }
            // It took a regular expression. A pattern with `%` was meant as SQL's, and gave wrong answers.
            Expr::SimilarTo { negated, expr, pattern, .. }
                if !text_of(pattern).is_some_and(|text| text.contains('%')) =>
            {
                let op = if *negated { BinaryOperator::PGRegexNotMatch } else { BinaryOperator::PGRegexMatch };
                Expr::BinaryOp { left: expr.clone(), op, right: pattern.clone() }
            }
            Expr::Extract { field: DateTimeField::Custom(field), .. } => in_old_type(&field.value, expr),
            Expr::Extract { field, .. } => in_old_type(&field.to_string(), expr),
            // It kept the instant, and changed the zone that it is shown in.
            Expr::AtTimeZone { timestamp, time_zone } => {
                let kind = format!("Timestamp(Microsecond, Some({:?}))", text_of(time_zone)?);
                written(format!("arrow_cast({timestamp}, {})", quoted(&kind)))
            }
            Expr::Cast { kind, expr, data_type, .. } => self.same_cast(kind, expr, data_type)?,
            Expr::Function(call) => same_call(call, expr)?,
            _ => return None,
        })
    }

    fn same_cast(&self, kind: &CastKind, value: &Expr, target: &DataType) -> Option<Expr> {
        use DataType::{Char, Character, CharacterVarying, String, Text, Timestamp, Varchar};
        use TimezoneInfo::{Tz, WithTimeZone};
        let may_fail = matches!(kind, CastKind::TryCast | CastKind::SafeCast);
        let (plain, arrow) = if may_fail { ("TRY_CAST", "arrow_try_cast") } else { ("CAST", "arrow_cast") };
        let is_arrow = self.casts == Casts::Arrow;
        Some(written(match target {
            Char(_) | Character(_) | CharacterVarying(_) | String(_) | Text | Varchar(_) if is_arrow => {
                format!("{arrow}({value}, 'Utf8View')")
            }
            // A length cut nothing.
            Char(_) | Character(_) | CharacterVarying(Some(_)) | Varchar(Some(_)) => {
                format!("{plain}({value} AS VARCHAR)")
            }
            // Nor did a precision.
            Timestamp(Some(_), Tz | WithTimeZone) => format!("{plain}({value} AS TIMESTAMPTZ)"),
            Timestamp(None, Tz | WithTimeZone) => return None,
            Timestamp(..) if is_arrow => format!("{arrow}({value}, 'Timestamp(Microsecond, None)')"),
            Timestamp(Some(_), _) => format!("{plain}({value} AS TIMESTAMP)"),
            _ => return None,
        }))
    }
}

/// A part of a date was a whole number, but for the epoch.
fn in_old_type(field: &str, part: &Expr) -> Expr {
    written(match field.to_lowercase() {
        field if field == "epoch" => format!("CAST({part} AS DOUBLE)"),
        field if field.contains("second") => format!("CAST(trunc({part}) AS INTEGER)"),
        _ => format!("CAST({part} AS INTEGER)"),
    })
}

fn same_call(call: &Function, whole: &Expr) -> Option<Expr> {
    let FunctionArguments::List(list) = &call.args else { return None };
    let arguments = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    let arguments: Vec<&Expr> = arguments.collect::<Option<_>>()?;
    Some(written(match (&call.name.to_string().to_lowercase()[..], &arguments[..]) {
        ("date_part" | "datepart", [field, _]) => return Some(in_old_type(&text_of(field)?, whole)),
        ("from_unixtime", [seconds]) => format!("(to_timestamp({seconds}) AT TIME ZONE 'UTC')"),
        ("array_sort" | "list_sort", [list]) => format!("array_sort({list}, 'ASC')"),
        ("array_remove" | "list_remove", [list, value]) => format!("array_remove_n({list}, {value}, 1)"),
        ("array_replace" | "list_replace", [list, old, new]) => format!("array_replace_n({list}, {old}, {new}, 1)"),
        ("encode", [_, form]) if text_of(form)?.eq_ignore_ascii_case("base64") => {
            format!(r"translate({whole}, E'=\n', '')")
        }
        // Within a list function it is still one list, and not rows.
        ("generate_series", _) => format!("array_concat({whole})"),
        ("regexp_replace", [text, pattern, replacement, flags @ ..]) => {
            let replacement = text_of(replacement).filter(|text| text.contains('$'))?;
            let groups = regex::Regex::new(r"\$(?:(\$)|(\d)|\{(\d)\})").ok()?;
            let replacement =
                groups.replace_all(&replacement, |found: &regex::Captures| match found.get(2).or(found.get(3)) {
                    Some(group) if group.as_str() == "0" => r"\&".to_owned(),
                    Some(group) => format!(r"\{}", group.as_str()),
                    None => "$".to_owned(),
                });
            let flags: String = flags.iter().map(|flag| format!(", {flag}")).collect();
            format!("regexp_replace({text}, {pattern}, {}{flags})", quoted(&replacement))
        }
        _ => return None,
    }))
}

/// Those that only precedence ties to an operator. Nothing else has any.
fn operands(expr: &mut Expr) -> Vec<&mut Expr> {
    match expr {
        Expr::BinaryOp { left, right, .. }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right)
        | Expr::Like { expr: left, pattern: right, .. }
        | Expr::ILike { expr: left, pattern: right, .. }
        | Expr::SimilarTo { expr: left, pattern: right, .. } => vec![left, right],
        Expr::Between { expr, low, high, .. } => vec![expr, low, high],
        Expr::UnaryOp { expr, .. }
        | Expr::IsNull(expr)
        | Expr::IsNotNull(expr)
        | Expr::IsTrue(expr)
        | Expr::IsNotTrue(expr)
        | Expr::IsFalse(expr)
        | Expr::IsNotFalse(expr)
        | Expr::InList { expr, .. } => vec![expr],
        _ => Vec::new(),
    }
}

/// Whether today's dialect reads the operators of `expr` into the same tree.
fn groups_the_same(expr: &Expr) -> bool {
    fn strip(expr: &mut Expr) {
        let value = || Expr::value(Value::Null);
        if let Expr::InList { list, .. } = expr {
            *list = vec![value()];
        }
        match operands(expr) {
            all if all.is_empty() => *expr = value(),
            all => all.into_iter().for_each(strip),
        }
    }
    let mut operators = expr.clone();
    strip(&mut operators);
    let read = Parser::new(&DIALECT).try_with_sql(&operators.to_string()).and_then(|mut parser| parser.parse_expr());
    read.is_ok_and(|read| read == operators)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_means_the_same_keeps_its_form() {
        let sql =
            "select a+b*2, CAST(id AS VARCHAR) -- as typed\nfrom t version as of 3 where name like 'a^%' and not b = 1";
        assert_eq!(respelled(sql, Casts::AsWritten), sql);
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
            ("SELECT name SIMILAR TO 'a.c' AS x, 0x1F AS y", "SELECT name ~ 'a.c' AS x, X'1F' AS y"),
            ("SELECT regexp_replace(name, '(a)', '$1''$$') AS x", r"SELECT regexp_replace(name, '(a)', '\1''$') AS x"),
        ] {
            assert_eq!(respelled(old, Casts::AsWritten), new);
        }
    }
}
