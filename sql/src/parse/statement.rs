//! Queries, scripts, inserts, calls and settings.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::{Expr, TransactionIsolationLevel, Value};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::{DIALECT, Reader, keyword};
use super::transaction::Control;
use super::{Body, Call, Clause, Explain, Name, Points, Step, Write, normalize};

const LISTINGS: [(&str, &str); 2] = [
    ("tables", "SELECT * EXCLUDE (comment) FROM information_schema.tables WHERE kind <> 'system' ORDER BY 2, 3"),
    ("schemas", "SELECT schema_name FROM information_schema.schemata ORDER BY 1"),
];
/// The settings that SQL names in words of their own.
const SPELT_OUT: [(&[Keyword], &str); 3] = [
    (&[Keyword::TIME, Keyword::ZONE], "time_zone"),
    (&[Keyword::TRANSACTION, Keyword::ISOLATION, Keyword::LEVEL], "transaction_isolation"),
    (&[Keyword::NAMES], "client_encoding"),
];

impl Reader<'_> {
    pub(super) fn next_keyword(&self) -> Keyword {
        keyword(&self.parser.peek_token_ref().token)
    }

    fn is_at_query(&self) -> bool {
        let starts = [Keyword::SELECT, Keyword::WITH, Keyword::VALUES, Keyword::FROM];
        starts.contains(&self.next_keyword()) || self.parser.peek_token_ref().token == Token::LParen
    }

    pub(super) fn body(&mut self) -> Result<Body> {
        self.skip_semicolons();
        if self.take_word("SUBSCRIBE") {
            return if self.is_at_query() {
                self.query().map(Body::Subscribe)
            } else {
                self.expected("a query, as in SUBSCRIBE SELECT * FROM changes('stock', 10)")
            };
        }
        if let Some(control) = self.control()? {
            return Ok(Body::Transaction(control));
        }
        match self.next_keyword() {
            _ if self.parser.peek_token_ref().token == Token::EOF => Err(Error::invalid("The statement is empty.")),
            _ if self.is_at_query() => self.read(),
            Keyword::AS | Keyword::VALID | Keyword::EXPLAIN => self.read(),
            Keyword::BEGIN | Keyword::START => self.script(),
            Keyword::CALL => self.call().map(Body::Call),
            Keyword::CREATE | Keyword::ALTER | Keyword::DROP if self.is_before_principal() => self.principal(),
            Keyword::CREATE | Keyword::ALTER | Keyword::DROP if self.is_before_source() => {
                self.source().map(Body::Source)
            }
            Keyword::DESCRIBE | Keyword::DESC => {
                self.parser.advance_token();
                let _ = self.parser.parse_keyword(Keyword::TABLE);
                self.name().map(Body::Describe)
            }
            Keyword::SET | Keyword::RESET | Keyword::SHOW => self.setting(),
            _ => {
                let write = self.write()?;
                // Nobody can have used a register that is only now created, so its copy needs no check.
                let is_serializable = !matches!(write, Write::CreateRegister { .. });
                Ok(Body::Write { steps: vec![write.into()], is_script: false, is_serializable })
            }
        }
    }

    fn read(&mut self) -> Result<Body> {
        let mut points = Points::default();
        self.statement_points(&mut points)?;
        let explain = self.parser.parse_keyword(Keyword::EXPLAIN).then(|| Explain {
            analyze: self.parser.parse_keyword(Keyword::ANALYZE),
            verbose: self.parser.parse_keyword(Keyword::VERBOSE),
        });
        self.statement_points(&mut points)?;
        let has_points = points.system.is_some() || points.valid.is_some();
        match (self.is_at_query(), explain) {
            (true, _) => Ok(Body::Query { query: self.query()?, points, explain }),
            (false, Some(explain)) => {
                match (!explain.analyze && !has_points && self.next_keyword() == Keyword::CREATE)
                    .then(|| self.write())
                    .transpose()?
                {
                    Some(Write::CreateState(definition)) => Ok(Body::ExplainState(definition)),
                    _ => Err(Error::invalid("EXPLAIN takes a query, or CREATE MATERIALIZED VIEW.")),
                }
            }
            (false, None) => Err(Error::invalid(
                "AS OF goes in front of a query only. The past cannot be written; to read it in a write, put a clause on each table.",
            )),
        }
    }

    /// `AS OF` and `VALID AS OF`, in either order.
    fn statement_points(&mut self, points: &mut Points) -> Result<()> {
        use Keyword::{AS, OF, VALID, VERSION};
        loop {
            if points.system.is_none() && self.parser.parse_keywords(&[AS, OF]) {
                let is_version = self.parser.parse_keyword(VERSION);
                points.system = Some(Clause { is_version, expr: Box::new(self.parser.parse_expr()?) });
            } else if points.valid.is_none() && self.parser.parse_keywords(&[VALID, AS, OF]) {
                points.valid = Some(Box::new(self.parser.parse_expr()?));
            } else {
                return Ok(());
            }
        }
    }

    fn script(&mut self) -> Result<Body> {
        self.parser.advance_token();
        self.skip_word_transaction();
        let modes = self.modes()?;
        if let [Token::EOF, _] | [Token::SemiColon, Token::EOF] =
            self.parser.peek_tokens_ref().map(|token| &token.token)
        {
            return Ok(Body::Transaction(Control::Begin(modes)));
        }
        if modes.is_read_only == Some(true) {
            return Err(Error::invalid("A script can only write, so it cannot be READ ONLY."));
        }
        // A script reads one commit, which is as much as the weaker levels promise.
        let is_serializable = modes.isolation.is_none_or(|level| level == TransactionIsolationLevel::Serializable);
        let mut steps = Vec::new();
        loop {
            if self.parser.peek_token_ref().token != Token::EOF {
                self.parser.expect_token(&Token::SemiColon)?;
            }
            self.skip_semicolons();
            match self.next_keyword() {
                _ if self.parser.peek_token_ref().token == Token::EOF => {
                    return Err(Error::invalid(
                        "BEGIN has no COMMIT. Send the whole script as one statement, or else BEGIN by itself.",
                    ));
                }
                Keyword::COMMIT | Keyword::END => break,
                Keyword::ROLLBACK => return Err(Error::invalid("A script must end in COMMIT. Nothing was run.")),
                Keyword::CALL => match self.call()? {
                    call if call.name.table == "carry_out" => steps.push(Step::CarryOut(call)),
                    call if call.name.table == "erase" => steps.push(Step::Erase(call)),
                    _ => {
                        return Err(Error::invalid(
                            "A script can only write, and the procedures that it can call are system.carry_out and system.erase.",
                        ));
                    }
                },
                Keyword::AS
                | Keyword::VALID
                | Keyword::BEGIN
                | Keyword::EXPLAIN
                | Keyword::SELECT
                | Keyword::WITH
                | Keyword::SET
                | Keyword::RESET
                | Keyword::SHOW => {
                    return self.expected("INSERT, CREATE, DROP or COMMIT, as a script can only write");
                }
                _ if matches!(self.next_keyword(), Keyword::CREATE | Keyword::ALTER | Keyword::DROP)
                    && self.is_before_principal() =>
                {
                    match self.principal()? {
                        Body::Write { steps: more, .. } => steps.extend(more),
                        Body::IssueToken(request) if !request.gives_token() => {
                            steps.push(Write::CreatePrincipal(request).into())
                        }
                        _ => {
                            return Err(Error::invalid(
                                "A script gives no rows, so it would lose the token. Send that statement by itself.",
                            ));
                        }
                    }
                }
                Keyword::CREATE | Keyword::ALTER | Keyword::DROP if self.is_before_source() => {
                    return Err(Error::invalid(
                        "A source is changed outside this database too. Send that statement by itself.",
                    ));
                }
                _ => steps.push(self.write()?.into()),
            }
        }
        self.parser.advance_token();
        self.skip_word_transaction();
        Ok(Body::Write { steps, is_script: true, is_serializable })
    }

    pub(super) fn write(&mut self) -> Result<Write> {
        let first = self.parser.next_token();
        let verb = match keyword(&first.token) {
            Keyword::INSERT if self.parser.parse_keyword(Keyword::OVERWRITE) => "INSERT OVERWRITE",
            Keyword::INSERT => return self.insert(),
            Keyword::CREATE => return self.create(),
            Keyword::DROP => return self.drop(),
            Keyword::ALTER => return self.alter(),
            verb @ (Keyword::GRANT | Keyword::REVOKE) => return self.rights(verb == Keyword::GRANT),
            Keyword::COMMENT => return self.comment(),
            Keyword::UPDATE => "UPDATE",
            Keyword::DELETE => "DELETE",
            Keyword::MERGE => "MERGE",
            Keyword::TRUNCATE => "TRUNCATE",
            Keyword::NoKeyword => return Ok(self.parser.expected("a statement", first)?),
            _ => {
                return Err(Error::unsupported(format!(
                    "{} is not a statement of asofdb.",
                    first.to_string().to_uppercase()
                )));
            }
        };
        let _ = self.parser.parse_one_of_keywords(&[Keyword::FROM, Keyword::INTO, Keyword::TABLE]);
        let table = self.name()?;
        while !matches!(self.parser.peek_token_ref().token, Token::SemiColon | Token::EOF) {
            self.parser.advance_token();
        }
        Ok(Write::Mutate { verb, table })
    }

    /// After `INSERT`: the register, and any columns that are named.
    pub(super) fn insert_target(&mut self) -> Result<(Name, Vec<String>)> {
        self.parser.expect_keyword_is(Keyword::INTO)?;
        let table = self.name()?;
        let has_columns = matches!(
            self.parser.peek_tokens_ref().map(|token| &token.token),
            [Token::LParen, Token::Word(_), Token::Comma | Token::RParen]
        );
        Ok((table, if has_columns { self.column_names()? } else { Vec::new() }))
    }

    fn insert(&mut self) -> Result<Write> {
        let ((table, columns), query) = (self.insert_target()?, self.query()?);
        match self.next_keyword() {
            Keyword::ON => Err(Error::invalid("A register keeps every row and has no key, so ON CONFLICT is refused.")),
            Keyword::RETURNING => Err(Error::unsupported("INSERT has no RETURNING.")),
            _ => Ok(Write::Insert { table, columns, query }),
        }
    }

    pub(super) fn identifier(&mut self) -> Result<String> {
        Ok(normalize(&self.parser.parse_identifier()?))
    }

    pub(super) fn column_names(&mut self) -> Result<Vec<String>> {
        self.bracketed(Self::identifier)
    }

    /// `(item, item, …)`, with at least one.
    pub(super) fn bracketed<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.parser.expect_token(&Token::LParen)?;
        let items = self.separated(item)?;
        self.parser.expect_token(&Token::RParen)?;
        Ok(items)
    }

    pub(super) fn separated<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.parser.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn call(&mut self) -> Result<Call> {
        self.parser.advance_token();
        let name = self.name()?;
        if self.parser.consume_tokens(&[Token::LParen, Token::RParen]) {
            return Ok(Call { name, arguments: Vec::new() });
        }
        let arguments = self.bracketed(|reader| {
            let mut name = None;
            if reader.parser.peek_nth_token_ref(1).token == Token::RArrow {
                name = Some(reader.identifier()?);
                reader.parser.advance_token();
            }
            Ok((name, reader.parser.parse_expr()?))
        })?;
        Ok(Call { name, arguments })
    }

    fn setting(&mut self) -> Result<Body> {
        let verb = keyword(&self.parser.next_token().token);
        if verb == Keyword::SHOW && self.parser.parse_keyword(Keyword::CREATE) {
            let _ = ["REGISTER", "STATE", "MATERIALIZED"].iter().any(|word| self.take_word(word));
            self.parser.expect_one_of_keywords(&[Keyword::TABLE, Keyword::VIEW])?;
            return self.name().map(Body::ShowCreate);
        }
        if verb == Keyword::SHOW && self.parser.parse_keyword(Keyword::COLUMNS) {
            self.parser.expect_one_of_keywords(&[Keyword::FROM, Keyword::IN])?;
            return self.name().map(Body::Describe);
        }
        let is_local = verb == Keyword::SET && self.parser.parse_keyword(Keyword::LOCAL);
        let is_login = self.parser.parse_keywords(&[Keyword::SESSION, Keyword::AUTHORIZATION]);
        let _ = self.parser.parse_keyword(Keyword::SESSION);
        let name = match SPELT_OUT.iter().find(|(words, _)| self.parser.parse_keywords(words)) {
            _ if is_login => "session_authorization".to_owned(),
            Some((_, name)) => (*name).to_owned(),
            None => {
                let parts = self.parser.parse_object_name(false)?.0.into_iter();
                parts.filter_map(|part| Some(part.as_ident()?.value.to_lowercase())).collect::<Vec<_>>().join(".")
            }
        };
        if let Some((_, sql)) = LISTINGS.iter().find(|(listed, _)| verb == Keyword::SHOW && name == *listed) {
            let query = Parser::new(&DIALECT).try_with_sql(sql)?.parse_query()?;
            return Ok(Body::Query { query, points: Points::default(), explain: None });
        }
        if verb == Keyword::SHOW {
            return Ok(Body::Show(name));
        }
        let _ =
            verb == Keyword::SET && (self.parser.consume_token(&Token::Eq) || self.parser.parse_keyword(Keyword::TO));
        if verb == Keyword::RESET || self.parser.parse_keyword(Keyword::DEFAULT) {
            return Ok(Body::Set { name, values: Vec::new(), is_local });
        }
        let values = self.separated(|reader| {
            Ok(match reader.parser.parse_expr()? {
                Expr::Identifier(word) => Expr::value(Value::SingleQuotedString(normalize(&word))),
                value => value,
            })
        })?;
        Ok(Body::Set { name, values, is_local })
    }
}
