//! `CREATE PROPOSAL KIND`.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::ColumnDef;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::Name;
use super::tokens::Reader;

/// Each clause is the text of a query.
#[derive(Clone, Debug, Default)]
pub(crate) struct KindDefinition {
    pub name: String,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDef>,
    pub holds_while: Option<String>,
    pub approvals: Option<String>,
    pub valid_for: Option<String>,
    /// With the register and the columns that the rows go into.
    pub carry_out: Option<(Name, Vec<String>, String)>,
}

impl Reader<'_> {
    /// After `KIND`.
    pub(super) fn proposal_kind(&mut self, or_replace: bool, if_not_exists: bool) -> Result<KindDefinition> {
        let mut kind = KindDefinition { name: self.identifier()?, or_replace, if_not_exists, ..Default::default() };
        if self.parser.peek_token_ref().token == Token::LParen {
            kind.columns = self.bracketed(|reader| Ok(reader.parser.parse_column_def()?))?;
        }
        loop {
            let (clause, is_repeated) = if self.take_words(["HOLDS", "WHILE"])? {
                ("HOLDS WHILE", kind.holds_while.replace(self.in_brackets(Self::condition_text)?).is_some())
            } else if self.take_word("APPROVALS") {
                ("APPROVALS", kind.approvals.replace(self.value_as_query()?).is_some())
            } else if self.take_words(["VALID", "FOR"])? {
                ("VALID FOR", kind.valid_for.replace(self.value_as_query()?).is_some())
            } else if self.take_words(["CARRY", "OUT"])? {
                ("CARRY OUT", kind.carry_out.replace(self.in_brackets(Self::stored_insert)?).is_some())
            } else if matches!(self.parser.peek_token_ref().token, Token::SemiColon | Token::EOF) {
                return Ok(kind);
            } else {
                return self.expected("HOLDS WHILE, APPROVALS, VALID FOR or CARRY OUT");
            };
            if is_repeated {
                return Err(Error::invalid(format!("{clause} is given twice.")));
            }
        }
    }

    pub(super) fn in_brackets<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<T> {
        self.parser.expect_token(&Token::LParen)?;
        let inner = read(self)?;
        self.parser.expect_token(&Token::RParen)?;
        Ok(inner)
    }

    fn condition_text(&mut self) -> Result<String> {
        if [Keyword::SELECT, Keyword::WITH].contains(&self.next_keyword()) {
            self.query_text()
        } else {
            self.value_as_query()
        }
    }

    fn value_as_query(&mut self) -> Result<String> {
        self.stored_text(|reader| reader.expression().map(drop)).map(|text| format!("SELECT {text}"))
    }

    fn stored_insert(&mut self) -> Result<(Name, Vec<String>, String)> {
        if !self.parser.parse_keyword(Keyword::INSERT) {
            return self.expected("an INSERT");
        }
        let (register, columns) = self.insert_target()?;
        Ok((register, columns, self.query_text()?))
    }
}
