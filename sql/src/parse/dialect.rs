//! sqlparser's generic dialect, with PostgreSQL's operators and with no more reserved words than that has.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::keyword;

#[derive(Debug)]
pub(super) struct Asofdb;

/// They begin a clause only before `BY`.
const BEFORE_BY: [Keyword; 3] = [Keyword::SORT, Keyword::CLUSTER, Keyword::DISTRIBUTE];
/// sqlparser reserves them for other databases' statements.
const FREE: [Keyword; 9] = [
    Keyword::EXCLUDE,
    Keyword::EXPLAIN,
    Keyword::FORMAT,
    Keyword::GLOBAL,
    Keyword::OPEN,
    Keyword::OUTPUT,
    Keyword::SETTINGS,
    Keyword::VALUES,
    Keyword::VIEW,
];

fn is_word(token: &Token, text: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(text))
}

fn is_free(word: &Keyword, parser: &Parser) -> bool {
    FREE.contains(word) || (BEFORE_BY.contains(word) && keyword(&parser.peek_token_ref().token) != Keyword::BY)
}

/// `interval` is a column's name unless a value follows it.
fn is_interval(parser: &Parser) -> bool {
    let is_unit = |token: &Token| {
        let units =
            ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"];
        units.iter().any(|unit| is_word(token, unit) || is_word(token, &format!("{unit}s")))
    };
    match parser.peek_tokens_ref::<4>().map(|token| &token.token) {
        [_, Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_) | Token::LParen, ..] => true,
        [_, Token::Minus | Token::Plus, _, unit] => is_unit(unit),
        [_, name @ Token::Word(_), unit, _] => {
            is_unit(unit) && [Keyword::AS, Keyword::FROM].iter().all(|word| keyword(name) != *word)
        }
        _ => false,
    }
}

fn comparison(token: &Token) -> Option<BinaryOperator> {
    Some(match token {
        Token::Eq => BinaryOperator::Eq,
        Token::Neq => BinaryOperator::NotEq,
        Token::Lt => BinaryOperator::Lt,
        Token::LtEq => BinaryOperator::LtEq,
        Token::Gt => BinaryOperator::Gt,
        Token::GtEq => BinaryOperator::GtEq,
        _ => return None,
    })
}

fn either_way_round(between: Expr) -> Expr {
    let Expr::Between { expr, negated, low, high } = between.clone() else { return between };
    let (op, swapped) = (
        if negated { BinaryOperator::And } else { BinaryOperator::Or },
        Expr::Between { expr, negated, low: high, high: low },
    );
    Expr::Nested(Box::new(Expr::BinaryOp { left: Box::new(between), op, right: Box::new(swapped) }))
}

/// Whether the next bracket holds a query such as `(SELECT 1) UNION …`, which sqlparser takes for an expression.
fn holds_bracketed_query(parser: &Parser) -> bool {
    let mut tokens = (parser.index()..)
        .map(|index| &parser.token_at(index).token)
        .filter(|token| !matches!(token, Token::Whitespace(_)));
    let mut depth = tokens.clone().take_while(|token| **token == Token::LParen).count();
    if depth < 2 || !matches!(tokens.nth(depth).map(keyword), Some(Keyword::SELECT | Keyword::WITH | Keyword::VALUES)) {
        return false;
    }
    while depth > 1 {
        match tokens.next() {
            Some(Token::LParen) => depth += 1,
            Some(Token::RParen) => depth -= 1,
            Some(Token::EOF) | None => return false,
            Some(_) => {}
        }
    }
    use Keyword::{EXCEPT, FETCH, INTERSECT, LIMIT, OFFSET, ORDER, UNION};
    matches!(tokens.next().map(keyword), Some(UNION | INTERSECT | EXCEPT | ORDER | LIMIT | OFFSET | FETCH))
}

macro_rules! as_generic {
    ($($name:ident),* $(,)?) => {$(
        fn $name(&self) -> bool {
            GenericDialect.$name()
        }
    )*};
}

impl Dialect for Asofdb {
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_delimited_identifier_start(&self, letter: char) -> bool {
        GenericDialect.is_delimited_identifier_start(letter)
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        letter != '#' && GenericDialect.is_identifier_start(letter)
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        GenericDialect.is_identifier_part(letter)
    }

    fn is_reserved_for_identifier(&self, _: Keyword) -> bool {
        false
    }

    fn is_column_alias(&self, word: &Keyword, parser: &mut Parser) -> bool {
        is_free(word, parser) || GenericDialect.is_column_alias(word, parser)
    }

    fn is_table_alias(&self, word: &Keyword, parser: &mut Parser) -> bool {
        is_free(word, parser) || GenericDialect.is_table_alias(word, parser)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        PostgreSqlDialect {}.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let precedence = match &parser.peek_token_ref().token {
            Token::Tilde | Token::TildeAsterisk | Token::ExclamationMarkTilde | Token::ExclamationMarkTildeAsterisk => {
                Precedence::PgOther
            }
            Token::DoubleTilde | Token::DoubleTildeAsterisk => Precedence::PgOther,
            Token::ExclamationMarkDoubleTilde | Token::ExclamationMarkDoubleTildeAsterisk => Precedence::PgOther,
            token if is_word(token, "isnull") || is_word(token, "notnull") => Precedence::Is,
            token if keyword(token) == Keyword::COLLATE => return None,
            _ => return PostgreSqlDialect {}.get_next_precedence(parser),
        };
        Some(Ok(self.prec_value(precedence)))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        match &parser.peek_token_ref().token {
            Token::LParen if holds_bracketed_query(parser) => {
                parser.advance_token();
                Some(
                    parser
                        .parse_query()
                        .and_then(|query| parser.expect_token(&Token::RParen).and(Ok(Expr::Subquery(query)))),
                )
            }
            // As in PostgreSQL, a unary minus binds more tightly than `^`.
            Token::Minus => {
                parser.advance_token();
                let operand = parser.parse_subexpr(self.prec_value(Precedence::AtTz));
                Some(operand.map(|operand| Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(operand) }))
            }
            token if keyword(token) == Keyword::INTERVAL && !is_interval(parser) => {
                Some(parser.parse_identifier().map(Expr::Identifier))
            }
            _ => None,
        }
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        use Keyword::{BETWEEN, DISTINCT, FROM, IS, NOT, SYMMETRIC};
        let left = || Box::new(left.clone());
        let right = |parser: &mut Parser| parser.parse_subexpr(precedence).map(Box::new);
        let [_, quantifier, bracket] = parser.peek_tokens_ref().map(|token| token.token.clone());
        if let (Some(compare_op), word @ (Keyword::ANY | Keyword::SOME | Keyword::ALL), Token::LParen) =
            (comparison(&parser.peek_token_ref().token), keyword(&quantifier), bracket)
        {
            (0..2).for_each(|_| parser.advance_token());
            // The bracket alone, whatever kind of query it holds.
            return Some(parser.parse_prefix().map(Box::new).map(|right| match word {
                Keyword::ALL => Expr::AllOp { left: left(), compare_op, right },
                _ => Expr::AnyOp { left: left(), compare_op, right, is_some: word == Keyword::SOME },
            }));
        }
        // sqlparser would take a following AND into the right side.
        if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            return Some(right(parser).map(|right| Expr::IsDistinctFrom(left(), right)));
        }
        if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            return Some(right(parser).map(|right| Expr::IsNotDistinctFrom(left(), right)));
        }
        let [first, second, third] = parser.peek_tokens_ref().map(|token| keyword(&token.token));
        if let [BETWEEN, SYMMETRIC, _] | [NOT, BETWEEN, SYMMETRIC] = [first, second, third] {
            let negated = parser.parse_keyword(NOT);
            let _ = parser.parse_keywords(&[BETWEEN, SYMMETRIC]);
            return Some(parser.parse_between(*left(), negated).map(either_way_round));
        }
        let token = parser.next_token().token;
        let op = match token {
            Token::Caret => BinaryOperator::PGExp,
            Token::Sharp => BinaryOperator::PGBitwiseXor,
            _ if is_word(&token, "isnull") => return Some(Ok(Expr::IsNull(left()))),
            _ if is_word(&token, "notnull") => return Some(Ok(Expr::IsNotNull(left()))),
            _ => {
                parser.prev_token();
                return None;
            }
        };
        Some(right(parser).map(|right| Expr::BinaryOp { left: left(), op, right }))
    }

    fn supports_numeric_literal_underscores(&self) -> bool {
        true
    }

    fn supports_order_by_all(&self) -> bool {
        true
    }

    // Some of these let a clause be parsed only so that it can be refused by name.
    as_generic!(
        allow_extract_custom,
        allow_extract_single_quotes,
        support_map_literal_syntax,
        supports_array_typedef_with_brackets,
        supports_bitwise_shift_operators,
        supports_comma_separated_trim,
        supports_connect_by,
        supports_cte_without_as,
        supports_dictionary_syntax,
        supports_empty_projections,
        supports_extract_comma_syntax,
        supports_filter_during_aggregation,
        supports_from_first_select,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_interval_options,
        supports_left_associative_joins_without_parens,
        supports_limit_comma,
        supports_named_fn_args_with_assignment_operator,
        supports_nested_comments,
        supports_parens_around_table_factor,
        supports_pipe_operator,
        supports_prewhere,
        supports_projection_trailing_commas,
        supports_select_wildcard_except,
        supports_select_wildcard_exclude,
        supports_select_wildcard_ilike,
        supports_select_wildcard_rename,
        supports_select_wildcard_replace,
        supports_string_escape_constant,
        supports_struct_literal,
        supports_unicode_string_literal,
        supports_values_as_table_factor,
        supports_window_clause_named_window_reference,
        supports_window_function_null_treatment_arg,
    );
}
