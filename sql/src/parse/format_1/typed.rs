//! The spellings of format version 1 whose meaning has changed only for some types.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, TimezoneInfo,
    Value,
};

use super::words::{listed, parts, written};

const NAN: &str = "CAST('NaN' AS DOUBLE)";
const INFINITY: &str = "CAST('Infinity' AS DOUBLE)";
const INTEGERS: [&str; 4] = ["BIGINT", "INTEGER", "SMALLINT", "TINYINT"];

/// New text for an expression, left out where it would give the same plan. Each text is a whole call, or is in brackets.
pub(super) struct Rewrite {
    /// The expression with a cast in it. If there are any, the rewrite is only for where one changes nothing.
    pub if_same_as: Vec<String>,
    pub text: String,
}

/// The rules apply in this order, the second to the result of the first.
pub(super) const RULES: [fn(&Expr) -> Option<Rewrite>; 2] = [of_operation, of_text];

fn always(text: String) -> Option<Rewrite> {
    Some(Rewrite { if_same_as: Vec::new(), text })
}

/// `around` writes the expression with other text in place of `operand`.
fn where_typed(operand: &Expr, kinds: &[&str], around: impl Fn(String) -> String, text: String) -> Option<Rewrite> {
    Some(Rewrite { if_same_as: kinds.iter().map(|kind| around(format!("CAST({operand} AS {kind})"))).collect(), text })
}

/// A value that becomes text, by a cast or without one, took Arrow's form.
fn of_text(expr: &Expr) -> Option<Rewrite> {
    match expr {
        Expr::Value(_) | Expr::Nested(_) => None,
        _ => where_typed(expr, &["VARCHAR"], |cast| cast, format!("arrow_cast({expr}, 'Utf8View')")),
    }
}

fn of_operation(expr: &Expr) -> Option<Rewrite> {
    match expr {
        Expr::BinaryOp { left, op, right } => of_operator(left, op, right),
        Expr::Cast { kind, expr, data_type, .. } => {
            of_cast(expr, data_type, matches!(kind, CastKind::TryCast | CastKind::SafeCast))
        }
        Expr::TypedString(typed) => of_cast(&Expr::Value(typed.value.clone()), &typed.data_type, false),
        // A decimal kept its scale. For any other number, the sum has the type of the result.
        Expr::Ceil { expr: number, .. } | Expr::Floor { expr: number, .. } => {
            always(format!("cast_to_type({expr}, ({number}) + {expr})"))
        }
        Expr::Function(call) => of_call(call),
        _ => None,
    }
}

fn is_null(expr: &Expr) -> bool {
    matches!(expr, Expr::Value(value) if value.value == Value::Null)
}

fn of_operator(left: &Expr, operator: &BinaryOperator, right: &Expr) -> Option<Rewrite> {
    let (with_left, with_right) =
        (|new| format!("({new} {operator} {right})"), |new| format!("({left} {operator} {new})"));
    let is_not_zero = right.to_string().parse::<f64>().is_ok_and(|number| number != 0.0);
    match operator {
        // A float gave an infinity or NaN.
        BinaryOperator::Divide | BinaryOperator::Modulo if !is_not_zero => {
            let factor = if *operator == BinaryOperator::Divide { INFINITY } else { NAN };
            let text = format!("CASE WHEN ({right}) = 0 THEN ({left}) * {factor} ELSE {left} {operator} {right} END");
            where_typed(right, &["DOUBLE", "REAL"], with_right, text)
        }
        // Format 1 shifted in the wider of the two types.
        BinaryOperator::PGBitwiseShiftLeft => {
            let text = with_left(format!("CAST({left} AS BIGINT)"));
            if is_not_zero { always(text) } else { where_typed(right, &["BIGINT"], with_right, text) }
        }
        // NULL was one more element.
        BinaryOperator::StringConcat if is_null(left) || is_null(right) => Some(Rewrite {
            if_same_as: vec![format!("array_concat({left}, {right})")],
            text: format!("array_{}({left}, {right})", if is_null(right) { "append" } else { "prepend" }),
        }),
        _ => None,
    }
}

fn of_cast(value: &Expr, target: &DataType, may_fail: bool) -> Option<Rewrite> {
    let (plain, arrow) = if may_fail { ("TRY_CAST", "arrow_try_cast") } else { ("CAST", "arrow_cast") };
    match target {
        // Format 1 took the offset in a text into account.
        DataType::Timestamp(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            always(format!("{arrow}({value}, 'Timestamp(Microsecond, None)')"))
        }
        // Text became a list of one element.
        DataType::Array(_) if !matches!(value, Expr::Value(_) | Expr::Array(_)) => {
            let around = |value| format!("{plain}({value} AS {target})");
            where_typed(value, &["VARCHAR"], around, around(format!("[{value}]")))
        }
        _ => None,
    }
}

fn of_call(call: &Function) -> Option<Rewrite> {
    let (name, arguments) = parts(call)?;
    let first = *arguments.first()?;
    let with_first = |text: String| {
        let mut call = call.clone();
        if let FunctionArguments::List(list) = &mut call.args {
            list.args[0] = FunctionArg::Unnamed(FunctionArgExpr::Expr(written(text)));
        }
        call.to_string()
    };
    let as_double = with_first(format!("CAST({first} AS DOUBLE)"));
    let logarithm =
        |of: &Expr| format!("CASE WHEN ({of}) < 0 THEN {NAN} WHEN ({of}) = 0 THEN -{INFINITY} ELSE {call} END");
    match (&name[..], &arguments[..]) {
        ("avg" | "mean", [_]) => where_typed(first, &INTEGERS, with_first, as_double),
        ("trunc", _) => always(as_double),
        // A half went away from zero.
        ("round", [_]) => where_typed(first, &["DOUBLE"], with_first, format!("round({first}, 0)")),
        ("to_hex", [_]) => always(with_first(format!("CAST({first} AS BIGINT)"))),
        // A boolean was a whole word.
        ("concat" | "concat_ws", _) => Some(Rewrite {
            if_same_as: vec![format!("CAST({call} AS VARCHAR)")],
            text: format!("{name}({})", listed(arguments.iter().map(|value| format!("CAST({value} AS VARCHAR)")))),
        }),
        ("array_to_string" | "list_to_string" | "array_join" | "list_join", _) => {
            let kinds = ["TIMESTAMP[]", "TIMESTAMPTZ[]", "INTERVAL[]", "BOOLEAN[]"];
            where_typed(first, &kinds, with_first, with_first(format!("arrow_cast({first}, 'List(Utf8View)')")))
        }
        // These gave NaN or an infinity, and now fail.
        ("sqrt", [_]) => always(format!("CASE WHEN ({first}) < 0 THEN {NAN} ELSE {call} END")),
        ("asin" | "acos", [_]) => always(format!("CASE WHEN abs({first}) > 1 THEN {NAN} ELSE {call} END")),
        ("ln" | "log" | "log2" | "log10", [.., number]) => always(logarithm(number)),
        _ => None,
    }
}
