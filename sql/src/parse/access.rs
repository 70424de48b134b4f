//! Principals, `GRANT`, `REVOKE` and `COMMENT ON`.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{PrincipalKind, Privilege};
use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::Reader;
use super::{Body, Name, Write, normalize};

const KINDS: [(&str, PrincipalKind); 3] =
    [("PERSON", PrincipalKind::Person), ("MODULE", PrincipalKind::Module), ("AGENT", PrincipalKind::Agent)];
const PRIVILEGES: [Privilege; 6] = [
    Privilege::Select,
    Privilege::Insert,
    Privilege::Propose,
    Privilege::Approve,
    Privilege::CarryOut,
    Privilege::Admin,
];

/// `CREATE` or `ALTER … ROTATE TOKEN`.
#[derive(Debug)]
pub(crate) struct TokenRequest {
    pub kind: PrincipalKind,
    pub name: String,
    pub is_new: bool,
    pub if_not_exists: bool,
    pub valid_until: Option<Box<Expr>>,
}

/// What a right or a comment is on.
#[derive(Debug)]
pub(crate) enum Target {
    Database,
    Schema(String),
    Table(Name),
    Column(Name, String),
    Proposal(String),
}

impl Reader<'_> {
    pub(super) fn is_before_principal(&self) -> bool {
        let second = self.parser.peek_nth_token_ref(1).token.to_string();
        KINDS.iter().any(|(word, _)| second.eq_ignore_ascii_case(word))
    }

    /// `CREATE`, `ALTER` or `DROP` of a person, a module or an agent.
    pub(super) fn principal(&mut self) -> Result<Body> {
        let verb = self.next_keyword();
        self.parser.advance_token();
        let Some((_, kind)) = KINDS.into_iter().find(|(word, _)| self.take_word(word)) else {
            return self.expected("PERSON, MODULE or AGENT");
        };
        let is_new = verb == Keyword::CREATE;
        let if_not_exists = is_new && self.parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
        let if_exists = verb == Keyword::DROP && self.parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
        let name = self.identifier()?;
        let step = if verb == Keyword::DROP {
            Write::DropPrincipal { kind, name, if_exists }
        } else if is_new || self.take_words(["ROTATE", "TOKEN"])? {
            return Ok(Body::IssueToken(TokenRequest {
                kind,
                name,
                is_new,
                if_not_exists,
                valid_until: self.valid_until()?,
            }));
        } else if let Some(time) = self.valid_until()? {
            Write::SetValidUntil { kind, name, time }
        } else {
            return self.expected("ROTATE TOKEN or VALID UNTIL");
        };
        Ok(Body::Write { steps: vec![step.into()], is_script: false, is_serializable: false })
    }

    pub(super) fn take_words(&mut self, [first, second]: [&str; 2]) -> Result<bool> {
        match self.take_word(first) {
            true if !self.take_word(second) => self.expected(second),
            is_there => Ok(is_there),
        }
    }

    fn valid_until(&mut self) -> Result<Option<Box<Expr>>> {
        Ok(self.take_words(["VALID", "UNTIL"])?.then(|| self.parser.parse_expr().map(Box::new)).transpose()?)
    }

    fn text(&mut self) -> Result<String> {
        match self.parser.peek_token_ref().token {
            Token::SingleQuotedString(_) => Ok(self.parser.parse_literal_string()?),
            _ => self.expected("text in single quotes"),
        }
    }

    /// After `GRANT` or `REVOKE`. No privileges means all that apply.
    pub(super) fn rights(&mut self, is_grant: bool) -> Result<Write> {
        let mut privileges = Vec::new();
        if self.parser.parse_keyword(Keyword::ALL) {
            self.take_word("PRIVILEGES");
        } else {
            privileges = self.separated(|reader| {
                match PRIVILEGES.into_iter().find(|right| reader.take_word(&right.to_string())) {
                    Some(privilege) => Ok(privilege),
                    None => reader.expected("SELECT, INSERT, PROPOSE, APPROVE, CARRY_OUT or ADMIN"),
                }
            })?;
        }
        let targets = if privileges == [Privilege::Admin] {
            vec![Target::Database]
        } else {
            self.parser.expect_keyword_is(Keyword::ON)?;
            let _ = self.parser.parse_keywords(&[Keyword::ALL, Keyword::TABLES, Keyword::IN]);
            let is_proposal = matches!(self.parser.peek_nth_token_ref(1).token, Token::SingleQuotedString(_));
            if self.parser.parse_keyword(Keyword::SCHEMA) {
                self.separated(|reader| reader.identifier().map(Target::Schema))?
            } else if is_proposal && self.take_word("PROPOSAL") {
                self.separated(|reader| reader.text().map(Target::Proposal))?
            } else {
                let _ = self.parser.parse_one_of_keywords(&[Keyword::TABLE, Keyword::VIEW]);
                self.separated(|reader| reader.name().map(Target::Table))?
            }
        };
        self.parser.expect_keyword_is(if is_grant { Keyword::TO } else { Keyword::FROM })?;
        Ok(Write::Rights { is_grant, privileges, targets, principals: self.separated(Self::identifier)? })
    }

    /// After `COMMENT`.
    pub(super) fn comment(&mut self) -> Result<Write> {
        self.parser.expect_keyword_is(Keyword::ON)?;
        let target = self.commented()?;
        self.parser.expect_keyword_is(Keyword::IS)?;
        let text = if self.parser.parse_keyword(Keyword::NULL) { None } else { Some(self.text()?) };
        Ok(Write::Comment { target, text: text.filter(|text| !text.is_empty()) })
    }

    fn commented(&mut self) -> Result<Target> {
        if self.take_word("PROPOSAL") {
            self.take_word("KIND");
            return self.identifier().map(Target::Proposal);
        }
        let _ = ["REGISTER", "STATE", "MATERIALIZED"].iter().any(|word| self.take_word(word));
        Ok(
            match self.parser.expect_one_of_keywords(&[
                Keyword::TABLE,
                Keyword::VIEW,
                Keyword::COLUMN,
                Keyword::SCHEMA,
            ])? {
                Keyword::SCHEMA => Target::Schema(self.identifier()?),
                Keyword::COLUMN => {
                    let ObjectName(mut parts) = self.parser.parse_object_name(false)?;
                    let column =
                        parts.pop().filter(|_| !parts.is_empty()).and_then(|part| part.as_ident().map(normalize));
                    let column = column
                        .ok_or_else(|| Error::invalid("Name the column with its table, as in payments.amount."))?;
                    Target::Column(Name::new(&ObjectName(parts))?, column)
                }
                _ => Target::Table(self.name()?),
            },
        )
    }
}
