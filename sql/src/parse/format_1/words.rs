//! The spellings of format version 1 whose new meaning shows in their words alone.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, DataType, DateTimeField, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    Value,
};
use datafusion::sql::sqlparser::parser::Parser;

use crate::parse::tokens::DIALECT;

/// Text that is only written out. It must be a whole call, or stand in brackets.
pub(super) fn written(text: String) -> Expr {
    Expr::Identifier(Ident::new(text))
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn text_of(expr: &Expr) -> Option<String> {
    if let Expr::Value(value) = expr { value.clone().into_string() } else { None }
}

/// The name and the arguments of a call, unless any is named or a `*`.
pub(super) fn parts(call: &Function) -> Option<(String, Vec<&Expr>)> {
    let FunctionArguments::List(list) = &call.args else { return None };
    let arguments = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    Some((call.name.to_string().to_lowercase(), arguments.collect::<Option<_>>()?))
}

pub(super) fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub(super) fn same_meaning(expr: &Expr) -> Option<Expr> {
    use BinaryOperator::{PGRegexIMatch, PGRegexMatch, PGRegexNotIMatch, PGRegexNotMatch};
    let binary = |left: &Expr, op, right| Expr::BinaryOp { left: Box::new(left.clone()), op, right: Box::new(right) };
    Some(match expr {
        Expr::BinaryOp { left, op: BinaryOperator::BitwiseXor, right } => {
            binary(left, BinaryOperator::PGBitwiseXor, (**right).clone())
        }
        Expr::BinaryOp {
            left,
            op: op @ (PGRegexMatch | PGRegexIMatch | PGRegexNotMatch | PGRegexNotIMatch),
            right,
        } => binary(left, op.clone(), written(same_pattern(right)?)),
        // In format 1, SIMILAR TO took a regular expression. A pattern with `%` was meant as SQL's, and gave wrong answers.
        Expr::SimilarTo { negated, expr, pattern, .. } if !text_of(pattern).is_some_and(|text| text.contains('%')) => {
            let pattern = same_pattern(pattern).map_or_else(|| (**pattern).clone(), written);
            binary(expr, if *negated { PGRegexNotMatch } else { PGRegexMatch }, pattern)
        }
        Expr::Extract { field: DateTimeField::Custom(field), .. } => in_old_type(&field.value, expr),
        Expr::Extract { field, .. } => in_old_type(&field.to_string(), expr),
        // In format 1, AT TIME ZONE kept the instant, and changed the zone that it is shown in.
        Expr::AtTimeZone { timestamp, time_zone } => {
            let kind = format!("Timestamp(Microsecond, Some({:?}))", text_of(time_zone)?);
            written(format!("arrow_cast({timestamp}, {})", quoted(&kind)))
        }
        Expr::Cast { data_type, .. } => {
            let (mut cast, whole) = (expr.clone(), without_length(data_type)?);
            if let Expr::Cast { data_type, .. } = &mut cast {
                *data_type = whole;
            }
            cast
        }
        Expr::Function(call) => same_call(call, expr)?,
        _ => return None,
    })
}

/// The type without its length or precision, which format 1 ignored in a cast.
fn without_length(kind: &DataType) -> Option<DataType> {
    use DataType::{Char, Character, CharacterVarying, Timestamp, Varchar};
    match kind {
        Char(_) | Character(_) | CharacterVarying(Some(_)) | Varchar(Some(_)) => Some(Varchar(None)),
        Timestamp(Some(_), zone) => Some(Timestamp(None, *zone)),
        _ => None,
    }
}

/// A `.` matched no line break.
fn same_pattern(pattern: &Expr) -> Option<String> {
    match text_of(pattern) {
        Some(text) => text.replace(r"\\", "").replace(r"\.", "").contains('.').then(|| quoted(&format!("(?-s){text}"))),
        None => Some(format!("('(?-s)' || ({pattern}))")),
    }
}

/// A group was `$1` or `${1}`, and `$$` a dollar sign.
fn same_replacement(replacement: &Expr) -> Option<String> {
    let Some(text) = text_of(replacement) else {
        return Some(format!(r"regexp_replace({replacement}, '\$\{{?([1-9])\}}?', '\\\1', 'g')"));
    };
    let groups = regex::Regex::new(r"\$(?:(\$)|(\d)|\{(\d)\})").ok()?;
    let same = groups.replace_all(&text, |found: &regex::Captures| match found.get(2).or(found.get(3)) {
        Some(group) if group.as_str() == "0" => r"\&".to_owned(),
        Some(group) => format!(r"\{}", group.as_str()),
        None => "$".to_owned(),
    });
    (same != text).then(|| quoted(&same))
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
    let (name, arguments) = parts(call)?;
    Some(written(match (&name[..], &arguments[..]) {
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
        (_, [_, _, ..]) if name.starts_with("regexp_") => same_search(&name, &arguments)?,
        _ => return None,
    }))
}

fn same_search(name: &str, arguments: &[&Expr]) -> Option<String> {
    let spans_lines = |flags: &&Expr| text_of(flags).is_some_and(|flags| flags.contains('s'));
    let first_option = if name == "regexp_replace" { 3 } else { 2 };
    let same = arguments.iter().enumerate().map(|(place, argument)| match place {
        1 if !arguments.iter().skip(first_option).any(spans_lines) => same_pattern(argument),
        2 if name == "regexp_replace" => same_replacement(argument),
        _ => None,
    });
    let same: Vec<Option<String>> = same.collect();
    let each = same.iter().zip(arguments).map(|(same, own)| same.clone().unwrap_or_else(|| own.to_string()));
    let call = format!("{name}({})", listed(each));
    match name {
        "regexp_count" => Some(format!("coalesce({call}, 0)")),
        _ => same.iter().any(Option::is_some).then_some(call),
    }
}

/// Puts brackets around the operands that today's dialect would tie otherwise, and says whether it did.
pub(super) fn keep_grouping(expr: &mut Expr) -> bool {
    if groups_the_same(expr) {
        return false;
    }
    let compound = operands(expr).into_iter().filter(|operand| !operands(&mut (**operand).clone()).is_empty());
    compound.map(|operand| *operand = Expr::Nested(Box::new(operand.clone()))).count() > 0
}

/// The operands that only precedence ties to the operator of `expr`. Other kinds of expression have none.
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
