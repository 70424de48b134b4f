//! The statements that only PostgreSQL's protocol has, as they work on its messages: `COPY`, cursors, and resets.

use std::collections::BTreeMap;

use arrow::datatypes::Schema;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::table::quoted_name;
use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, SetExpr};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::Reader;
use super::transaction::Control;
use super::{Body, Name, Statement, normalize};

const VERBS: [&str; 9] = ["CREATE", "COPY", "DECLARE", "FETCH", "MOVE", "CLOSE", "DEALLOCATE", "DISCARD", "UNLISTEN"];

#[derive(Debug)]
pub enum Command {
    CopyIn {
        schema: Option<String>,
        table: String,
        columns: Vec<String>,
        format: CopyFormat,
    },
    /// Of a whole table, the server's own columns are left out, so that it can be copied in again.
    CopyOut {
        query: String,
        is_whole_table: bool,
        format: CopyFormat,
    },
    Declare {
        name: String,
        is_binary: bool,
        outlives_transaction: bool,
        query: String,
    },
    /// No count means all. `MOVE` sends no rows.
    Fetch {
        name: String,
        count: Option<u64>,
        sends_rows: bool,
    },
    /// No name means all, as for `DEALLOCATE`.
    Close(Option<String>),
    Deallocate(Option<String>),
    DiscardAll,
    CreateIndex,
    /// It clears what asofdb does not have. This is its tag.
    Nothing(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyKind {
    Text,
    Csv,
    Binary,
}

#[derive(Clone, Debug)]
pub struct CopyFormat {
    pub kind: CopyKind,
    pub delimiter: u8,
    pub quote: u8,
    pub escape: u8,
    pub null: String,
    pub has_header: bool,
}

impl Command {
    /// `None` for any other statement.
    pub fn parse(sql: &str, allowance: &Allowance) -> Result<Option<Self>> {
        // Most statements are none of these, and are spared a second reading.
        let start = sql.trim_start();
        let begins = |word: &str| start.get(..word.len()).is_some_and(|own| own.eq_ignore_ascii_case(word));
        if !VERBS.into_iter().chain(["--", "/*"]).any(begins) {
            return Ok(None);
        }
        let mut reader = Reader::new(sql, allowance)?;
        let Some(verb) = VERBS.into_iter().find(|verb| reader.take_word(verb)) else { return Ok(None) };
        let command = match verb {
            "CREATE" => return reader.index(),
            "COPY" => reader.copy()?,
            "DECLARE" => reader.declare()?,
            "FETCH" | "MOVE" => reader.fetch(verb == "FETCH")?,
            "CLOSE" => Self::Close(reader.one_or_all()?),
            "DEALLOCATE" => {
                reader.take_word("PREPARE");
                Self::Deallocate(reader.one_or_all()?)
            }
            "DISCARD" if reader.take_word("ALL") => Self::DiscardAll,
            _ => {
                reader.parser.advance_token();
                Self::Nothing(verb)
            }
        };
        reader.finish().map(|_| Some(command))
    }
}

impl Statement {
    /// What PostgreSQL would say that it has done, less any count of rows.
    pub fn tag(&self) -> String {
        match &self.body {
            Body::Query { .. } | Body::Subscribe(_) | Body::Describe(_) | Body::ExplainState(_) => "SELECT",
            Body::Show(_) | Body::ShowCreate(_) => "SHOW",
            Body::Call(_) => "CALL",
            Body::Set { .. } | Body::Transaction(Control::SetModes(_) | Control::SetDefaults(_)) => "SET",
            Body::Transaction(Control::Begin(_)) => "BEGIN",
            Body::Transaction(Control::Commit) | Body::Write { is_script: true, .. } => "COMMIT",
            Body::Transaction(Control::Rollback | Control::RollbackTo(_)) => "ROLLBACK",
            Body::Transaction(Control::Savepoint(_)) => "SAVEPOINT",
            Body::Transaction(Control::Release(_)) => "RELEASE",
            Body::IssueToken(request) => ["ALTER ROLE", "CREATE ROLE"][usize::from(request.is_new)],
            Body::Source(source) => return source.kind().to_string().to_uppercase(),
            Body::Write { steps, .. } => {
                let kind = steps.first().map(|step| step.kind().to_string()).unwrap_or_default();
                return kind.replace("register", "table").replace("state", "table").to_uppercase();
            }
        }
        .to_owned()
    }

    /// The names of its columns. PostgreSQL names a call by its function alone, and programs ask for `count`.
    pub fn postgres_names(&self, columns: &Schema) -> Vec<String> {
        let mut names: Vec<String> = columns.fields().iter().map(|own| own.name().clone()).collect();
        let Body::Query { query, explain: None, .. } = &self.body else { return names };
        call_names(query, names.len()).into_iter().for_each(|(place, name)| names[place] = name);
        names
    }

    pub fn gives_rows(&self) -> bool {
        !matches!(self.body, Body::Write { .. } | Body::Set { .. } | Body::Transaction(_))
    }

    /// Whether running it only plans its rows, so that this may be done to learn their types.
    pub fn only_reads(&self) -> bool {
        self.is_query() || matches!(self.body, Body::Subscribe(_))
    }

    pub fn ends_transaction(&self) -> bool {
        matches!(self.body, Body::Transaction(Control::Commit | Control::Rollback))
    }
}

/// The places of those among a query's `count` columns that are calls with no alias, and their functions.
pub(crate) fn call_names(query: &Query, count: usize) -> BTreeMap<usize, String> {
    let mut body = &*query.body;
    let items = loop {
        body = match body {
            SetExpr::Select(select) => break &select.projection,
            SetExpr::Query(inner) => &inner.body,
            SetExpr::SetOperation { left, .. } => left,
            _ => return BTreeMap::new(),
        };
    };
    // Places are known up to the first `*`, and after the last.
    let is_one = |item: &&SelectItem| !matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
    let (first, last) = (items.iter().take_while(is_one), items.iter().rev().take_while(is_one));
    let placed = (0..count).zip(first).chain((0..count).rev().zip(last));
    BTreeMap::from_iter(placed.filter_map(|(place, item)| match item {
        SelectItem::UnnamedExpr(expr) => Some((place, called(expr)?)),
        _ => None,
    }))
}

fn called(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Function(call) => call.name.0.last()?.as_ident().map(normalize),
        Expr::Extract { .. } => Some("extract".to_owned()),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => called(expr),
        _ => None,
    }
}

impl Reader<'_> {
    /// An index that is not `UNIQUE` changes no answer, and pandas makes one with each table.
    fn index(mut self) -> Result<Option<Command>> {
        if !self.take_word("INDEX") {
            return Ok(None);
        }
        self.inner_text()?;
        self.finish().map(|_| Some(Command::CreateIndex))
    }

    fn one_or_all(&mut self) -> Result<Option<String>> {
        (!self.take_word("ALL")).then(|| self.identifier()).transpose()
    }

    /// The text from here to the end, or to the bracket that closes the one before.
    fn inner_text(&mut self) -> Result<String> {
        self.text_of(|reader| {
            let mut depth = 0_usize;
            loop {
                match reader.parser.peek_token_ref().token {
                    Token::EOF | Token::SemiColon => return Ok(()),
                    Token::RParen if depth == 0 => return Ok(()),
                    Token::RParen => depth -= 1,
                    Token::LParen => depth += 1,
                    _ => {}
                }
                reader.parser.advance_token();
            }
        })
        .inspect(|_| self.leave_clauses())
    }

    fn declare(&mut self) -> Result<Command> {
        let (name, is_binary) = (self.identifier()?, self.take_word("BINARY"));
        let _ = self.take_word("INSENSITIVE") || self.take_word("ASENSITIVE");
        if !self.take_words(["NO", "SCROLL"])? && self.take_word("SCROLL") {
            return Err(Error::unsupported("A cursor streams its rows, and so cannot SCROLL."));
        }
        self.parser.expect_keyword_is(Keyword::CURSOR)?;
        let outlives_transaction = !self.take_words(["WITHOUT", "HOLD"])? && self.take_words(["WITH", "HOLD"])?;
        self.parser.expect_keyword_is(Keyword::FOR)?;
        Ok(Command::Declare { name, is_binary, outlives_transaction, query: self.inner_text()? })
    }

    fn fetch(&mut self, sends_rows: bool) -> Result<Command> {
        if ["PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD"].into_iter().any(|word| self.take_word(word)) {
            return Err(Error::unsupported("A cursor only goes forward. Give a count, NEXT or ALL."));
        }
        let _ = self.take_word("FORWARD") || self.take_word("NEXT");
        let count = match self.parser.peek_token_ref().token {
            Token::Number(..) => Some(self.parser.parse_literal_uint()?),
            _ => (!self.take_word("ALL")).then_some(1),
        };
        let _ = self.take_word("FROM") || self.take_word("IN");
        Ok(Command::Fetch { name: self.identifier()?, count, sends_rows })
    }

    fn copy(&mut self) -> Result<Command> {
        let no_files = || Error::denied("COPY reaches no file of the server. Use STDIN or STDOUT, or \\copy in psql.");
        if self.parser.consume_token(&Token::LParen) {
            let query = self.inner_text()?;
            self.parser.expect_token(&Token::RParen)?;
            self.parser.expect_keyword_is(Keyword::TO)?;
            self.take_word("STDOUT").then_some(()).ok_or_else(no_files)?;
            return Ok(Command::CopyOut { query, is_whole_table: false, format: self.copy_format()? });
        }
        let name = self.name()?;
        let has_columns = self.parser.peek_token_ref().token == Token::LParen;
        let columns = if has_columns { self.column_names()? } else { Vec::new() };
        let is_in = self.parser.expect_one_of_keywords(&[Keyword::FROM, Keyword::TO])? == Keyword::FROM;
        self.take_word(if is_in { "STDIN" } else { "STDOUT" }).then_some(()).ok_or_else(no_files)?;
        let (Name { schema, table }, format) = (name, self.copy_format()?);
        if is_in {
            return Ok(Command::CopyIn { schema, table, columns, format });
        }
        let quoted = |names: &mut dyn Iterator<Item = &String>, between| {
            names.map(|name| quoted_name(name)).collect::<Vec<_>>().join(between)
        };
        let columns = if has_columns { quoted(&mut columns.iter(), ", ") } else { "*".to_owned() };
        let query = format!("SELECT {columns} FROM {}", quoted(&mut schema.iter().chain([&table]), "."));
        Ok(Command::CopyOut { query, is_whole_table: !has_columns, format })
    }

    /// In brackets, or in the older form without them.
    fn copy_format(&mut self) -> Result<CopyFormat> {
        self.take_word("WITH");
        let (is_bracketed, mut options) = (self.parser.consume_token(&Token::LParen), Vec::new());
        while let Token::Word(word) = &self.parser.peek_token_ref().token {
            let name = word.value.to_lowercase();
            self.parser.advance_token();
            self.take_word("AS");
            let value = match self.parser.peek_token().token {
                Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => Some(text),
                Token::Word(word) if is_bracketed => Some(word.value),
                Token::Number(digits, _) => Some(digits),
                _ => None,
            };
            value.iter().for_each(|_| self.parser.advance_token());
            options.push((name, value.unwrap_or_default()));
            let _ = self.parser.consume_token(&Token::Comma);
        }
        if is_bracketed {
            self.parser.expect_token(&Token::RParen)?;
        }
        CopyFormat::of(&options)
    }
}

impl CopyFormat {
    fn of(options: &[(String, String)]) -> Result<Self> {
        let (mut kind, mut has_header, mut null) = (CopyKind::Text, false, None);
        let [mut delimiter, mut quote, mut escape] = [None; 3];
        for (name, value) in options {
            let byte = || match value.as_bytes() {
                [byte] if !b"\r\n".contains(byte) => Ok(Some(*byte)),
                _ => Err(Error::invalid(format!("COPY takes one ASCII character as its {name}."))),
            };
            match (name.as_str(), value.to_lowercase().as_str()) {
                ("format", "text") => kind = CopyKind::Text,
                ("format", "csv") | ("csv", _) => kind = CopyKind::Csv,
                ("format", "binary") | ("binary", _) => kind = CopyKind::Binary,
                ("header", "" | "true" | "on" | "1") => has_header = true,
                ("header", "false" | "off" | "0") => has_header = false,
                ("delimiter", _) => delimiter = byte()?,
                ("quote", _) => quote = byte()?,
                ("escape", _) => escape = byte()?,
                ("null", _) => null = Some(value.clone()),
                ("encoding", "utf8" | "utf-8") | ("freeze", _) => {}
                _ => {
                    return Err(Error::unsupported(format!(
                        "COPY has no option {name} {value}. It takes FORMAT text, csv or binary, HEADER, DELIMITER, NULL, QUOTE and ESCAPE, and reads UTF-8."
                    )));
                }
            }
        }
        let (is_csv, quote) = (kind == CopyKind::Csv, quote.unwrap_or(b'"'));
        let delimiter = delimiter.unwrap_or(if is_csv { b',' } else { b'\t' });
        if if is_csv { delimiter == quote } else { delimiter.is_ascii_alphanumeric() || delimiter == b'\\' } {
            return Err(Error::invalid(format!("{} cannot be the delimiter of this format.", char::from(delimiter))));
        }
        let null = null.unwrap_or_else(|| if is_csv { "" } else { "\\N" }.to_owned());
        Ok(Self { kind, delimiter, quote, escape: escape.unwrap_or(quote), null, has_header })
    }
}
