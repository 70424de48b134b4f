//! Principals, policies, `GRANT`, `REVOKE` and `COMMENT ON`.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{PrincipalKind, Privilege};
use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::Reader;
use super::{Body, Name, Write, normalize};

const KINDS: [(&str, PrincipalKind); 3] =
    [("PERSON", PrincipalKind::Person), ("MODULE", PrincipalKind::Module), ("AGENT", PrincipalKind::Agent)];
const PRIVILEGES: [Privilege; 8] = [
    Privilege::Select,
    Privilege::Insert,
    Privilege::Propose,
    Privilege::Approve,
    Privilege::CarryOut,
    Privilege::Admin,
    Privilege::Create,
    Privilege::Audit,
];

/// `CREATE` or `ALTER … ROTATE TOKEN`.
#[derive(Debug)]
pub(crate) struct TokenRequest {
    pub kind: PrincipalKind,
    pub name: String,
    pub is_new: bool,
    pub if_not_exists: bool,
    pub settings: Settings,
}

/// What a statement says of a principal. An inner `None` is NULL.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub valid_until: Option<Box<Expr>>,
    pub identified_by: Option<Option<String>>,
    pub owner: Option<Option<String>>,
    pub version: Option<Option<String>>,
}

impl TokenRequest {
    pub(crate) fn gives_token(&self) -> bool {
        !self.is_new || !matches!(self.settings.identified_by, Some(Some(_)))
    }
}

#[derive(Debug)]
pub(crate) struct PolicyDefinition {
    pub name: String,
    pub or_replace: bool,
    pub table: Name,
    pub to: Vec<String>,
    pub condition: String,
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
                settings: self.settings()?,
            }));
        } else {
            match self.settings()? {
                Settings { valid_until: None, identified_by: None, owner: None, version: None } => {
                    return self.expected("ROTATE TOKEN, VALID UNTIL, IDENTIFIED BY, OWNER or VERSION");
                }
                settings => Write::AlterPrincipal { kind, name, settings },
            }
        };
        Ok(Body::Write { steps: vec![step.into()], is_script: false, is_serializable: false })
    }

    pub(super) fn take_words(&mut self, [first, second]: [&str; 2]) -> Result<bool> {
        match self.take_word(first) {
            true if !self.take_word(second) => self.expected(second),
            is_there => Ok(is_there),
        }
    }

    fn settings(&mut self) -> Result<Settings> {
        let mut settings = Settings::default();
        loop {
            if settings.valid_until.is_none() && self.take_words(["VALID", "UNTIL"])? {
                settings.valid_until = Some(Box::new(self.parser.parse_expr()?));
            } else if settings.identified_by.is_none() && self.take_words(["IDENTIFIED", "BY"])? {
                settings.identified_by = Some(self.or_null(Self::text)?);
            } else if settings.owner.is_none() && self.take_word("OWNER") {
                self.take_word("TO");
                settings.owner = Some(self.or_null(Self::identifier)?);
            } else if settings.version.is_none() && self.take_word("VERSION") {
                settings.version = Some(self.or_null(Self::text)?);
            } else {
                return Ok(settings);
            }
        }
    }

    fn or_null(&mut self, read: fn(&mut Self) -> Result<String>) -> Result<Option<String>> {
        if self.parser.parse_keyword(Keyword::NULL) { Ok(None) } else { read(self).map(Some) }
    }

    fn condition(&mut self) -> Result<String> {
        self.stored_text(|reader| reader.expression().map(drop))
    }

    /// After `POLICY`.
    pub(super) fn policy(&mut self, or_replace: bool) -> Result<PolicyDefinition> {
        let name = self.identifier()?;
        self.parser.expect_keyword_is(Keyword::ON)?;
        let table = self.name()?;
        if self.parser.parse_keyword(Keyword::FOR) && !self.parser.parse_keyword(Keyword::SELECT) {
            return self.expected("SELECT, as a policy limits only reading");
        }
        let to = if self.parser.parse_keyword(Keyword::TO) { self.separated(Self::identifier)? } else { Vec::new() };
        self.parser.expect_keyword_is(Keyword::USING)?;
        Ok(PolicyDefinition { name, or_replace, table, to, condition: self.in_brackets(Self::condition)? })
    }

    /// Whether a list of names leads straight to `TO` or `FROM`, and is no right on the database.
    fn is_at_roles(&self) -> bool {
        let token = |place| self.parser.peek_nth_token_ref(place).token.to_string().to_uppercase();
        let after = (1..).step_by(2).map(token).find(|token| token != ",").unwrap_or_default();
        ["TO", "FROM"].contains(&&*after) && !PRIVILEGES.iter().any(|right| right.to_string() == token(0))
    }

    fn text(&mut self) -> Result<String> {
        match self.parser.peek_token_ref().token {
            Token::SingleQuotedString(_) => Ok(self.parser.parse_literal_string()?),
            _ => self.expected("text in single quotes"),
        }
    }

    /// After `GRANT` or `REVOKE`. No privileges means all that apply.
    pub(super) fn rights(&mut self, is_grant: bool) -> Result<Write> {
        let before_members = if is_grant { Keyword::TO } else { Keyword::FROM };
        if self.is_at_roles() || self.take_word("ROLE") {
            let roles = self.separated(Self::identifier)?;
            self.parser.expect_keyword_is(before_members)?;
            return Ok(Write::Membership { is_grant, roles, members: self.separated(Self::identifier)? });
        }
        let mut privileges = Vec::new();
        if self.parser.parse_keyword(Keyword::ALL) {
            self.take_word("PRIVILEGES");
        } else {
            privileges = self.separated(|reader| {
                match PRIVILEGES.into_iter().find(|right| reader.take_word(&right.to_string())) {
                    Some(privilege) => Ok(privilege),
                    None => {
                        reader.expected("SELECT, INSERT, PROPOSE, APPROVE, CARRY_OUT, CREATE, AUDIT, ADMIN or a role")
                    }
                }
            })?;
        }
        let targets = if matches!(privileges.first(), Some(Privilege::Admin | Privilege::Audit)) {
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
        let limit = (is_grant && self.parser.parse_keyword(Keyword::WHERE)).then(|| self.condition()).transpose()?;
        self.parser.expect_keyword_is(before_members)?;
        Ok(Write::Rights { is_grant, privileges, targets, limit, principals: self.separated(Self::identifier)? })
    }

    /// After `COMMENT`.
    pub(super) fn comment(&mut self) -> Result<Write> {
        self.parser.expect_keyword_is(Keyword::ON)?;
        let target = self.commented()?;
        self.parser.expect_keyword_is(Keyword::IS)?;
        let text = self.or_null(Self::text)?;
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
