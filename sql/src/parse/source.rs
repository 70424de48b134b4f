//! `CREATE SOURCE`, `ALTER SOURCE` and `DROP SOURCE`, and keeping passwords out of a statement's text.

use std::fmt;

use asofdb_catalog::definitions::source::{MissingRows, Pattern};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::table::DEFAULT_SCHEMA;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::kind::StatementKind;
use super::tokens::{DIALECT, Reader};
use super::{Body, Name, Options};

/// Its URL and its options may hold a password.
pub(crate) struct SourceStatement {
    pub name: String,
    pub action: SourceAction,
}

pub(crate) enum SourceAction {
    /// With no `tables`, it takes all.
    Create {
        if_not_exists: bool,
        url: String,
        tables: Option<Vec<Pattern>>,
        /// Of Kafka, with the register that takes its records.
        topic: Option<(String, Name)>,
        options: Options,
    },
    Pause,
    Resume,
    /// `ADD TABLE` or `DROP TABLE`.
    Choose {
        tables: Vec<Pattern>,
        is_wanted: bool,
    },
    CopyAgain(Option<Vec<Pattern>>, Option<MissingRows>),
    Set(Options),
    Drop {
        if_exists: bool,
        keeps_slot: bool,
    },
}

impl SourceStatement {
    pub(crate) fn kind(&self) -> StatementKind {
        match self.action {
            SourceAction::Create { .. } => StatementKind::CreateSource,
            SourceAction::Drop { .. } => StatementKind::DropSource,
            _ => StatementKind::AlterSource,
        }
    }
}

impl fmt::Debug for SourceStatement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.name)
    }
}

/// The parser's own words might quote a password.
fn wrong_options(_: Error) -> Error {
    Error::invalid("Write the options as in ('freshness' = '1 minute', 'password' = '…'), each only once.")
}

impl Reader<'_> {
    pub(super) fn is_before_source(&self) -> bool {
        self.parser.peek_nth_token_ref(1).token.to_string().eq_ignore_ascii_case("SOURCE")
    }

    pub(super) fn source(&mut self) -> Result<SourceStatement> {
        let verb = self.next_keyword();
        self.parser.advance_token();
        self.parser.advance_token();
        let is_optional = match verb {
            Keyword::CREATE => self.parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]),
            Keyword::DROP => self.parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]),
            _ => false,
        };
        let name = self.identifier()?;
        let action = match verb {
            Keyword::CREATE => self.new_source(is_optional)?,
            Keyword::DROP => {
                SourceAction::Drop { if_exists: is_optional, keeps_slot: self.take_words(["KEEP", "SLOT"])? }
            }
            _ => self.source_alteration()?,
        };
        Ok(SourceStatement { name, action })
    }

    fn new_source(&mut self, if_not_exists: bool) -> Result<SourceAction> {
        // No error may quote the URL.
        let wrong = || {
            Error::invalid(
                "Write CREATE SOURCE name FROM POSTGRES 'postgresql://user:password@host/db', or FROM KAFKA 'host:9092' TOPIC 'topic' INTO register.",
            )
        };
        let text = |reader: &mut Self, is_due: bool| match (is_due, reader.parser.next_token().token) {
            (true, Token::SingleQuotedString(text)) => Ok(text),
            _ => Err(wrong()),
        };
        let has_from = self.take_word("FROM");
        let is_kafka = self.take_word("KAFKA");
        let is_known = is_kafka || self.take_word("POSTGRES") || self.take_word("POSTGRESQL");
        let (url, mut tables, mut topic) = (text(self, has_from && is_known)?, None, None);
        if is_kafka {
            let has_topic = self.take_word("TOPIC");
            let name = text(self, has_topic)?;
            topic = Some((name, self.take_word("INTO").then(|| self.name()).ok_or_else(wrong)??));
        } else if self.take_words(["FOR", "TABLES"])? {
            tables = Some(self.bracketed(Self::pattern)?);
        }
        Ok(SourceAction::Create { if_not_exists, url, tables, topic, options: self.options().map_err(wrong_options)? })
    }

    fn source_alteration(&mut self) -> Result<SourceAction> {
        Ok(if self.take_word("PAUSE") {
            SourceAction::Pause
        } else if self.take_word("RESUME") {
            SourceAction::Resume
        } else if self.take_word("SET") {
            SourceAction::Set(self.option_list().map_err(wrong_options)?)
        } else if self.take_words(["COPY", "AGAIN"])? {
            let is_all = matches!(self.parser.peek_token_ref().token, Token::SemiColon | Token::EOF);
            let tables = (!is_all).then(|| self.separated(Self::pattern)).transpose()?;
            let missing = match self.take_words(["ADD", "MISSING"])? {
                true => Some(MissingRows::Add),
                false => self.take_words(["SKIP", "MISSING"])?.then_some(MissingRows::Skip),
            };
            SourceAction::CopyAgain(tables, missing)
        } else if let Some(verb) = self.parser.parse_one_of_keywords(&[Keyword::ADD, Keyword::DROP]) {
            self.parser.expect_keyword_is(Keyword::TABLE)?;
            SourceAction::Choose { tables: self.separated(Self::pattern)?, is_wanted: verb == Keyword::ADD }
        } else {
            return self.expected("PAUSE, RESUME, ADD TABLE, DROP TABLE, COPY AGAIN or SET");
        })
    }

    fn pattern(&mut self) -> Result<Pattern> {
        let first = self.identifier()?;
        Ok(match self.parser.consume_token(&Token::Period) {
            false => Pattern { schema: DEFAULT_SCHEMA.to_owned(), table: Some(first) },
            true if self.parser.consume_token(&Token::Mul) => Pattern { schema: first, table: None },
            true => Pattern { schema: first, table: Some(self.identifier()?) },
        })
    }
}

/// Reads a list such as `outbox, logs.*`, which may be empty.
pub(crate) fn patterns(text: &str) -> Result<Vec<Pattern>> {
    let mut reader = Reader::new(text, &Allowance::widest())?;
    let patterns = if text.trim().is_empty() { Vec::new() } else { reader.separated(Reader::pattern)? };
    reader.finish().map(|_| patterns)
}

impl Body {
    pub(super) fn may_hold_password(&self) -> bool {
        match self {
            Self::Source(_) => true,
            Self::Call(call) if call.name.table == StatementKind::Approve.name() => {
                call.arguments.len() > 5 || call.arguments.iter().any(|(name, _)| name.as_deref() == Some("password"))
            }
            Self::Call(call) => call.name.table == StatementKind::ProposeChange.name(),
            _ => false,
        }
    }
}

/// A statement with only its words and brackets.
pub(super) fn without_texts(sql: &str) -> String {
    let shown = |token: Token| match token {
        Token::Whitespace(_) => " ".to_owned(),
        Token::Word(word) if word.quote_style.is_none() => word.value,
        Token::Comma | Token::Eq | Token::LParen | Token::RParen | Token::Period | Token::Mul | Token::RArrow => {
            token.to_string()
        }
        _ => "…".to_owned(),
    };
    Tokenizer::new(&DIALECT, sql).tokenize().unwrap_or_default().into_iter().map(shown).collect()
}
