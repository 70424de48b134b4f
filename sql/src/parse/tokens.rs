//! Prepares a statement's tokens for sqlparser.
//!
//! Time-travel clauses are taken out here and put back on the parsed tables. That leaves the
//! dialect as it is, and shows any clause that no table claimed.
//!
//! sqlparser's own versioning swallows aliases such as `at`, and takes no tag after `VERSION AS OF`. DataFusion would
//! ignore a clause that it does not know, and return today's rows.

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::Dialect;
use std::collections::BTreeMap;
use std::ops::ControlFlow;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::limits::{Allowance, Limits};
use datafusion::sql::sqlparser::ast::{Query, TableFactor, TableVersion, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::dialect::Asofdb;
use super::spellings::respell;
use super::{Clause, Name, ValidClause, all_versions};

pub(super) const DIALECT: Asofdb = Asofdb;
const NESTING_MAX: usize = 128;

pub(super) struct Reader<'a> {
    sql: &'a str,
    pub parser: Parser<'static>,
    /// The time-travel clauses that were taken out, by where the word in front of each begins.
    clauses: BTreeMap<Location, Clauses>,
    parameter_count: usize,
}

/// What follows one table's name.
#[derive(Default)]
struct Clauses {
    system: Option<TableVersion>,
    valid: Option<ValidClause>,
}

pub(super) fn keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn parser(dialect: &'static dyn Dialect, tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(dialect).with_recursion_limit(NESTING_MAX).with_tokens_with_locations(tokens)
}

impl<'a> Reader<'a> {
    pub(super) fn new(sql: &'a str, allowance: &Allowance) -> Result<Self> {
        if sql.len() > allowance.statement_bytes {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("A statement may have {} bytes. Send large data by bulk ingest.", allowance.statement_bytes),
            ));
        }
        let mut tokens = Tokenizer::new(&DIALECT, sql).tokenize_with_location().map_err(ParserError::from)?;
        check_depth(&tokens, allowance.statement_depth)?;
        respell(&mut tokens)?;
        Self::of_tokens(sql, &DIALECT, tokens)
    }

    pub(super) fn of_tokens(
        sql: &'a str,
        dialect: &'static dyn Dialect,
        mut tokens: Vec<TokenWithSpan>,
    ) -> Result<Self> {
        let parameter_count = number_parameters(&mut tokens, Limits::PARAMETERS_MAX)?;
        let (tokens, clauses) = take_clauses(dialect, tokens)?;
        Ok(Self { sql, parser: parser(dialect, tokens), clauses, parameter_count })
    }

    /// Checks that all was read, and gives the number of parameters.
    pub(super) fn finish(mut self) -> Result<usize> {
        if self.parser.consume_token(&Token::SemiColon) {
            self.skip_semicolons();
            if self.parser.peek_token_ref().token != Token::EOF {
                return Err(Error::invalid(
                    "Send one statement at a time, or several writes as one commit: BEGIN; …; COMMIT.",
                ));
            }
        }
        if self.parser.peek_token_ref().token != Token::EOF {
            return self.expected("the end of the statement");
        }
        match self.clauses.into_keys().next() {
            Some(place) => Err(Error::invalid(format!(
                "The time-travel clause after the word{place} cannot be honoured. It belongs straight after the name of a table or view that is read, before any alias."
            ))),
            None => Ok(self.parameter_count),
        }
    }

    pub(super) fn skip_semicolons(&mut self) {
        while self.parser.consume_token(&Token::SemiColon) {}
    }

    pub(super) fn expected<T>(&self, what: &str) -> Result<T> {
        Ok(self.parser.expected_ref(what, self.parser.peek_token_ref())?)
    }

    /// Takes the next token if it is `word`, which need not be one of sqlparser's keywords.
    pub(super) fn take_word(&mut self, word: &str) -> bool {
        let is_next = matches!(&self.parser.peek_token_ref().token,
            Token::Word(next) if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word));
        if is_next {
            self.parser.advance_token();
        }
        is_next
    }

    pub(super) fn name(&mut self) -> Result<Name> {
        Name::new(&self.parser.parse_object_name(false)?)
    }

    pub(super) fn query(&mut self) -> Result<Box<Query>> {
        let mut query = self.parser.parse_query()?;
        let _ = query.visit(&mut PutBack(&mut self.clauses));
        Ok(query)
    }

    /// Reads a query to be stored, and gives its text.
    pub(super) fn query_text(&mut self) -> Result<String> {
        self.stored_text(|reader| reader.query().map(drop))
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        let mut expr = self.parser.parse_expr()?;
        let _ = expr.visit(&mut PutBack(&mut self.clauses));
        Ok(expr)
    }

    /// Gives the text of what `read` takes.
    pub(super) fn text_of(&mut self, read: fn(&mut Self) -> Result<()>) -> Result<String> {
        let start = byte_offset(self.sql, self.parser.peek_token_ref().span.start);
        read(self)?;
        // The next token marks the end, as the last of the query's own may be in a clause.
        let next = self.parser.peek_token_ref();
        let end = if next.token == Token::EOF { self.sql.len() } else { byte_offset(self.sql, next.span.start) };
        Ok(self.sql.get(start..end).unwrap_or_default().trim_end().to_owned())
    }

    /// For a statement whose query is read again from its text.
    pub(super) fn leave_clauses(&mut self) {
        self.clauses.clear();
    }

    pub(super) fn stored_text(&mut self, read: fn(&mut Self) -> Result<()>) -> Result<String> {
        let text = self.text_of(read)?;
        if self.parameter_count > 0 && has_parameter(&text) {
            return Err(Error::invalid(
                "The query of a view, a state table, a policy or a proposal kind cannot have parameters.",
            ));
        }
        Ok(text)
    }
}

/// The offsets at which the table that starts at `place` begins, at which its name ends, and at which its arguments and
/// clauses end.
pub(crate) fn reference_offsets(sql: &str, place: Location) -> Result<[usize; 3]> {
    let start = byte_offset(sql, place);
    let mut rest = Parser::new(&DIALECT).try_with_sql(&sql[start..])?;
    let end = |rest: &Parser| {
        let read = (0..rest.index()).rev().map(|index| rest.token_at(index));
        let last = read.filter(|token| !matches!(token.token, Token::Whitespace(_) | Token::EOF)).take(1);
        last.fold(start, |start, token| start + byte_offset(&sql[start..], token.span.end))
    };
    rest.parse_object_name(false)?;
    let name_end = end(&rest);
    if rest.consume_token(&Token::LParen) {
        rest.parse_optional_args()?;
    }
    read_clauses(&mut rest).map(|_| [start, name_end, end(&rest)])
}

fn has_parameter(sql: &str) -> bool {
    let tokens = Tokenizer::new(&DIALECT, sql).tokenize().unwrap_or_default();
    tokens.iter().any(|token| matches!(token, Token::Placeholder(_)))
}

/// sqlparser counts lines and characters from 1.
pub(super) fn byte_offset(text: &str, location: Location) -> usize {
    let line_start: usize =
        text.split_inclusive('\n').take(location.line.saturating_sub(1) as usize).map(str::len).sum();
    let within = text[line_start..].char_indices().nth(location.column.saturating_sub(1) as usize);
    within.map_or(text.len(), |(offset, _)| line_start + offset)
}

struct PutBack<'a>(&'a mut BTreeMap<Location, Clauses>);

impl VisitorMut for PutBack<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, version, with_hints, args: None, .. } = factor
            && let Some(last) = name.0.last().and_then(|part| part.as_ident())
            && let Some(Clauses { system, valid }) = self.0.remove(&last.span.start)
        {
            *version = system;
            with_hints.extend(valid.map(ValidClause::into_hint));
        }
        ControlFlow::Continue(())
    }
}

fn take_clauses(
    dialect: &'static dyn Dialect,
    tokens: Vec<TokenWithSpan>,
) -> Result<(Vec<TokenWithSpan>, BTreeMap<Location, Clauses>)> {
    let mut parser = parser(dialect, tokens);
    let (mut clauses, mut taken, mut has_from) = (BTreeMap::new(), Vec::new(), false);
    loop {
        parser.advance_token();
        let before = parser.get_current_token();
        let (place, word) = (before.span.start, keyword(&before.token));
        has_from |= word == Keyword::FROM;
        match before.token {
            Token::EOF => break,
            // After anything else, `version AS of` is a column and its alias.
            Token::Word(_) | Token::RParen if !matches!(word, Keyword::SELECT | Keyword::DISTINCT) => {}
            _ => continue,
        }
        let [first, second, third] = parser.peek_tokens_ref().map(|token| &token.token);
        if has_from && [first, second].map(keyword) == [Keyword::AS, Keyword::OF] && is_value(third) {
            return Err(Error::invalid(
                "After a table, write FOR SYSTEM_TIME AS OF a time, VERSION AS OF a commit or a tag, or FOR VALID_TIME AS OF. AS OF alone goes at the start of a query.",
            ));
        }
        let (start, own) = (parser.index(), read_clauses(&mut parser)?);
        if parser.index() > start {
            clauses.insert(place, own);
            taken.push(start..parser.index());
        }
    }
    let mut tokens = parser.into_tokens();
    for range in taken.into_iter().rev() {
        tokens.drain(range.start..range.end.min(tokens.len()));
    }
    Ok((tokens, clauses))
}

fn read_clauses(parser: &mut Parser) -> Result<Clauses> {
    use Keyword::{ALL, AS, FOR, OF, SYSTEM_TIME, TIMESTAMP, VERSION};
    let mut clauses = Clauses::default();
    loop {
        let next = parser.peek_tokens_ref::<4>().map(|token| &token.token);
        let is_valid = matches!(next[1], Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("VALID_TIME"));
        let (words, kind) = match next.map(keyword) {
            [FOR, kind, AS, OF] if is_valid || matches!(kind, SYSTEM_TIME | TIMESTAMP | VERSION) => (4, kind),
            [kind @ (TIMESTAMP | VERSION), AS, OF, _] => (3, kind),
            [FOR, kind, ALL, _] if is_valid || kind == SYSTEM_TIME => (3, ALL),
            [FOR, kind, ..] if is_valid || kind == SYSTEM_TIME => {
                let name = next[1].to_string().to_uppercase();
                return Err(Error::unsupported(format!("FOR {name} can only be followed by AS OF or ALL.")));
            }
            _ => return Ok(clauses),
        };
        (0..words).for_each(|_| parser.advance_token());
        let expr = (kind != ALL).then(|| parser.parse_expr().map(Box::new)).transpose()?;
        let system = |expr| Clause { is_version: kind == VERSION, expr }.into_version();
        let is_repeated = match is_valid {
            true => clauses.valid.replace(expr.map_or(ValidClause::All, ValidClause::AsOf)).is_some(),
            false => clauses.system.replace(expr.map_or_else(all_versions, system)).is_some(),
        };
        if is_repeated {
            return Err(Error::invalid("A table takes one clause for system time, and one for business time."));
        }
    }
}

fn is_value(token: &Token) -> bool {
    matches!(token, Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_))
}

/// Turns each `?` into `$1`, `$2` and so on, and gives the highest number.
fn number_parameters(tokens: &mut [TokenWithSpan], count_max: usize) -> Result<usize> {
    let (mut marks, mut highest) = (0, 0);
    for token in tokens {
        let Token::Placeholder(name) = &mut token.token else { continue };
        let number = match name.strip_prefix('$').and_then(|number| number.parse().ok()) {
            Some(number @ 1..) => {
                highest = usize::max(highest, number);
                number
            }
            _ if name == "?" => {
                marks += 1;
                marks
            }
            _ => return Err(Error::invalid(format!("{name} is not a parameter. Write ? or $1."))),
        };
        *name = format!("${number}");
    }
    match (marks, highest) {
        (1.., 1..) => Err(Error::invalid("Write all parameters as ?, or all as $1, $2 and so on.")),
        _ if marks + highest > count_max => {
            Err(Error::new(ErrorKind::Exhausted, format!("A statement may have {count_max} parameters.")))
        }
        _ => Ok(marks + highest),
    }
}

/// A chain such as `a OR b OR c …` is parsed by a loop, but gives a tree that later steps recurse
/// through. This bounds the depth of that tree from above, before there is one.
fn check_depth(tokens: &[TokenWithSpan], depth_max: usize) -> Result<()> {
    #[derive(Default)]
    struct Level {
        /// Operators in the list item being read, and the deepest bracket within it.
        operators: usize,
        inner: usize,
        /// Set operations and joins, whose chains go on across commas.
        chain: usize,
        deepest: usize,
    }
    let (mut level, mut outer) = (Level::default(), Vec::new());
    for TokenWithSpan { token, .. } in tokens {
        match (token, keyword(token)) {
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, Keyword::CASE) => {
                level.operators += usize::from(*token == Token::LBracket);
                outer.push(std::mem::take(&mut level));
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, Keyword::END) => {
                if let Some(parent) = outer.pop() {
                    level = Level { inner: parent.inner.max(level.deepest + 1), ..parent };
                }
            }
            (Token::SemiColon, _) => (level.operators, level.inner, level.chain) = (0, 0, 0),
            (Token::Comma, _) | (_, Keyword::WHEN) => (level.operators, level.inner) = (0, 0),
            (Token::VerticalBarRightAngleBracket, _)
            | (_, Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS | Keyword::JOIN) => {
                level = Level { chain: level.chain + 4, operators: 0, inner: 0, ..level };
            }
            (Token::Word(_), Keyword::NoKeyword)
            | (
                Token::Whitespace(_)
                | Token::Period
                | Token::Number(..)
                | Token::SingleQuotedString(_)
                | Token::Placeholder(_),
                _,
            ) => {}
            _ => level.operators += 1,
        }
        level.deepest = level.deepest.max(level.operators + level.inner + level.chain);
        if level.deepest + outer.len() > depth_max {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("The statement chains or nests more than {depth_max} operators. Use IN for a long list."),
            ));
        }
    }
    Ok(())
}

/// `sql` without the texts that `is_hit` picks, or `None` if it has none. `is_hit` also learns whether the text is a literal,
/// as against a comment or a quoted name.
pub(crate) fn without_texts(sql: &str, is_hit: impl Fn(&str, bool) -> bool) -> Result<Option<String>> {
    let tokens = Tokenizer::new(&DIALECT, sql).tokenize_with_location().map_err(ParserError::from)?;
    let mut edited = None;
    for TokenWithSpan { token, span } in tokens.iter().rev() {
        let text = token.to_string();
        let (stand_in, is_literal) = match token {
            Token::Whitespace(_) => ("\n", false),
            Token::Word(word) if word.quote_style.is_some() => ("\"erased\"", false),
            Token::DollarQuotedString(_) => ("'erased'", true),
            _ if text.ends_with('\'') => ("'erased'", true),
            _ => continue,
        };
        if is_hit(&text, is_literal) {
            let range = byte_offset(sql, span.start)..byte_offset(sql, span.end);
            edited.get_or_insert_with(|| sql.to_owned()).replace_range(range, stand_in);
        }
    }
    Ok(edited)
}
