//! Mends the tokens that sqlparser would read otherwise than PostgreSQL, whatever the dialect tells it.

use std::collections::BTreeSet;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::POSTGRES_SCHEMA;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

use super::tokens::keyword;

/// Stands for `CASCADE` at the end of `CREATE OR REPLACE`, which sqlparser would take for an alias.
pub(super) const CASCADE: Token = Token::Char('\u{e000}');

fn mark_cascades(tokens: &mut [TokenWithSpan]) {
    use Keyword::{AND, AS, BY, CREATE, FROM, JOIN, ON, OR, SELECT, WHERE};
    for statement in tokens.split_mut(|token| token.token == Token::SemiColon) {
        let [create, or, .., before, last] = statement else { continue };
        let ends_query = match &before.token {
            Token::Word(word) => ![AND, AS, BY, FROM, JOIN, ON, OR, SELECT, WHERE].contains(&word.keyword),
            other => {
                matches!(other, Token::RParen | Token::RBracket | Token::Number(..) | Token::SingleQuotedString(_))
            }
        };
        if ends_query && [&*create, or, last].map(|own| keyword(&own.token)) == [CREATE, OR, Keyword::CASCADE] {
            last.token = CASCADE;
        }
    }
}

pub(super) fn respell(tokens: &mut Vec<TokenWithSpan>) -> Result<()> {
    mend_neighbours(tokens)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    drop_catalog_names(tokens);
    mark_cascades(tokens);
    let mut respelt = Vec::with_capacity(tokens.len());
    let word_at = |place: Option<usize>| place.and_then(|place| tokens.get(place)).map(|token| keyword(&token.token));
    for (place, token) in tokens.iter().enumerate() {
        use Keyword::{AS, BOTH, CUBE, FROM, LEADING, MATERIALIZED, MINUS, NOT, ROLLUP, TOP, TRAILING, TRIM, WITH};
        let (before, after) = (place.checked_sub(1), tokens.get(place + 1).map(|after| &after.token));
        let is_before_bracket = after == Some(&Token::LParen);
        let is_name = match keyword(&token.token) {
            _ if before.is_some_and(|before| tokens[before].token == Token::Period) => !is_before_bracket,
            MINUS => true,
            TOP => !matches!(after, Some(Token::Number(..) | Token::LParen | Token::Placeholder(_))),
            CUBE | ROLLUP => !is_before_bracket && word_at(before) != Some(WITH),
            // A hint to PostgreSQL's planner, which changes no answer.
            MATERIALIZED if is_before_bracket && word_at(before) == Some(AS) => continue,
            MATERIALIZED
                if is_before_bracket && [word_at(place.checked_sub(2)), word_at(before)] == [AS, NOT].map(Some) =>
            {
                respelt.pop();
                continue;
            }
            FROM if matches!(word_at(before), Some(BOTH | LEADING | TRAILING))
                && word_at(place.checked_sub(3)) == Some(TRIM) =>
            {
                respelt.push(TokenWithSpan::new(Token::SingleQuotedString(" ".to_owned()), token.span));
                false
            }
            _ => false,
        };
        let mut token = token.clone();
        if let (Token::Word(word), true) = (&mut token.token, is_name) {
            word.keyword = Keyword::NoKeyword;
        }
        respelt.push(token);
    }
    *tokens = respelt;
    Ok(())
}

/// Tools put `pg_catalog` in front of types and collations, and write `OPERATOR(pg_catalog.~)` for `~`.
fn drop_catalog_names(tokens: &mut Vec<TokenWithSpan>) {
    let is_catalog =
        |token: &Token| matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(POSTGRES_SCHEMA));
    let mut dropped = BTreeSet::new();
    for place in (1..tokens.len()).filter(|place| is_catalog(&tokens[*place].token)) {
        let at = |offset: isize| tokens.get(place.wrapping_add_signed(offset)).map_or(&Token::EOF, |own| &own.token);
        match (keyword(at(-2)), at(-1), at(1), at(3)) {
            (Keyword::OPERATOR, Token::LParen, Token::Period, Token::RParen) => {
                dropped.extend([place - 2, place - 1, place, place + 1, place + 3])
            }
            (_, before, Token::Period, _)
                if *before == Token::DoubleColon || matches!(keyword(before), Keyword::AS | Keyword::COLLATE) =>
            {
                dropped.extend([place, place + 1])
            }
            _ => {}
        }
    }
    let mut places = 0..;
    tokens.retain(|_| places.next().is_some_and(|place| !dropped.contains(&place)));
}

/// Numbers and operators that were cut in the wrong place.
fn mend_neighbours(tokens: &mut [TokenWithSpan]) -> Result<()> {
    for place in 0..tokens.len() {
        let [TokenWithSpan { token, span }, later @ ..] = &mut tokens[place..] else { break };
        match (&mut *token, later.first_mut().map(|next| &mut next.token)) {
            (Token::Number(digits, _), Some(next @ Token::Word(_))) if !next.to_string().starts_with('"') => {
                *token = whole_number(&format!("{digits}{next}"))?;
                *next = Token::Whitespace(Whitespace::Space);
            }
            (Token::Number(digits, _), _) => digits.retain(|digit| digit != '_'),
            // Only its length tells `0x1F` from `X'1F'`.
            (Token::HexStringLiteral(digits), _) if span.end.column == span.start.column + digits.len() as u64 + 2 => {
                *token = whole_number(&format!("0x{digits}"))?;
            }
            (Token::Word(word), Some(next @ Token::Gt)) if word.quote_style.is_none() && word.value.ends_with('@') => {
                *token = Token::make_word(&word.value[..word.value.len() - 1], None);
                *next = Token::AtArrow;
            }
            (Token::Word(word), Some(next @ (Token::Gt | Token::ShiftRight)))
                if word.quote_style.is_none() && word.value.ends_with('#') =>
            {
                *token = Token::make_word(&word.value[..word.value.len() - 1], None);
                *next = if *next == Token::Gt { Token::HashArrow } else { Token::HashLongArrow };
            }
            _ => {}
        }
    }
    Ok(())
}

/// Such as `0x1F`, `0o17` or `0b101`.
fn whole_number(written: &str) -> Result<Token> {
    let plain = written.to_ascii_lowercase().replace('_', "");
    let mut radixes = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter();
    match radixes.find_map(|(prefix, radix)| u128::from_str_radix(plain.strip_prefix(prefix)?, radix).ok()) {
        Some(number) => Ok(Token::Number(number.to_string(), false)),
        None => Err(Error::invalid(format!(
            "{written} is not a number. Put a space after a number, and double quotes around a name that begins with a digit."
        ))),
    }
}
