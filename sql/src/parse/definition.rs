//! `CREATE` and `DROP`.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::ColumnDef;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::spellings::CASCADE;
use super::tokens::{Reader, keyword};
use super::{Contents, Options, StateDefinition, ViewDefinition, Write};

#[derive(Clone, Copy, PartialEq)]
enum Object {
    Table,
    Register,
    State,
    Materialized,
    View,
    Schema,
    ProposalKind,
}

impl Reader<'_> {
    fn object(&mut self, verb: &str) -> Result<Object> {
        let kinds = [("REGISTER", Object::Register), ("STATE", Object::State)];
        if let Some((_, kind)) = kinds.into_iter().find(|(word, _)| self.take_word(word)) {
            self.parser.expect_keyword_is(Keyword::TABLE)?;
            return Ok(kind);
        }
        if self.take_words(["MATERIALIZED", "VIEW"])? {
            return Ok(Object::Materialized);
        } else if self.take_words(["PROPOSAL", "KIND"])? {
            return Ok(Object::ProposalKind);
        }
        let word = self.parser.next_token();
        match keyword(&word.token) {
            Keyword::TABLE => Ok(Object::Table),
            Keyword::VIEW => Ok(Object::View),
            Keyword::SCHEMA => Ok(Object::Schema),
            _ => Err(Error::unsupported(format!(
                "{verb} {} is not a statement of asofdb. {verb} takes REGISTER TABLE, STATE TABLE, MATERIALIZED VIEW, VIEW, SCHEMA, SOURCE, PROPOSAL KIND, POLICY, ROLE, PERSON, MODULE or AGENT.",
                word.to_string().to_uppercase()
            ))),
        }
    }

    pub(super) fn create(&mut self) -> Result<Write> {
        let or_replace = self.parser.parse_keywords(&[Keyword::OR, Keyword::REPLACE]);
        if self.take_word("POLICY") {
            return self.policy(or_replace).map(Write::CreatePolicy);
        } else if !or_replace && self.take_word("ROLE") {
            let if_not_exists = self.parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
            return Ok(Write::CreateRole { name: self.identifier()?, if_not_exists });
        }
        let object = self.object("CREATE")?;
        let if_not_exists = self.parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
        match object {
            Object::ProposalKind => self.proposal_kind(or_replace, if_not_exists).map(Write::CreateProposalKind),
            Object::View => {
                let name = self.name()?;
                let has_columns = self.parser.peek_token_ref().token == Token::LParen;
                let columns = if has_columns { self.column_names()? } else { Vec::new() };
                let options = self.options()?;
                self.parser.expect_keyword_is(Keyword::AS)?;
                let (sql, cascades) = (self.query_text()?, self.parser.consume_token(&CASCADE));
                Ok(Write::CreateView(ViewDefinition {
                    name,
                    if_not_exists,
                    or_replace,
                    columns,
                    options,
                    sql,
                    cascades,
                }))
            }
            Object::Schema | Object::Table | Object::Register if or_replace => Err(Error::unsupported(
                "Only a view or a state table can be replaced. Drop this, then create it again.",
            )),
            Object::Schema => Ok(Write::CreateSchema { name: self.identifier()?, if_not_exists }),
            Object::State | Object::Materialized => {
                let (name, is_materialized) = (self.name()?, object == Object::Materialized);
                let key = match self.parser.parse_keywords(&[Keyword::PRIMARY, Keyword::KEY]) {
                    true => self.column_names()?,
                    false if is_materialized => Vec::new(),
                    false => return self.expected("PRIMARY KEY (…) after the state table's name"),
                };
                let options = self.options()?;
                self.parser.expect_keyword_is(Keyword::AS)?;
                let sql = self.query_text()?;
                Ok(Write::CreateState(StateDefinition {
                    name,
                    if_not_exists,
                    or_replace,
                    is_materialized,
                    key,
                    options,
                    sql,
                    cascades: self.parser.consume_token(&CASCADE),
                }))
            }
            Object::Table | Object::Register => {
                let name = self.name()?;
                let (contents, options) = if self.parser.peek_token_ref().token == Token::LParen {
                    (Contents::Columns(self.bracketed(Self::column)?), self.options()?)
                } else {
                    let options = self.options()?;
                    match self.parser.parse_keyword(Keyword::AS) {
                        true => (Contents::Query(self.query()?), options),
                        false if options.contains_key("contract") => (Contents::Contract, options),
                        false => return self.expected("a list of columns, or AS and a query"),
                    }
                };
                Ok(Write::CreateRegister { name, if_not_exists, options, contents })
            }
        }
    }

    pub(super) fn column(&mut self) -> Result<ColumnDef> {
        use Keyword::{CHECK, CONSTRAINT, FOREIGN, KEY, PRIMARY, UNIQUE};
        let [first, second] = self.parser.peek_tokens_ref().map(|token| &token.token);
        match (keyword(first), keyword(second)) {
            (PRIMARY | FOREIGN, KEY) | (CONSTRAINT, _) => {}
            (UNIQUE | CHECK, _) if *second == Token::LParen => {}
            _ => return Ok(self.parser.parse_column_def()?),
        }
        Err(Error::invalid(
            "A register keeps every row, so NOT NULL is its only constraint. For one row a key, derive a state table from it.",
        ))
    }

    pub(super) fn options(&mut self) -> Result<Options> {
        if self.parser.parse_keyword(Keyword::WITH) { self.option_list() } else { Ok(Options::new()) }
    }

    pub(super) fn option_list(&mut self) -> Result<Options> {
        let mut options = Options::new();
        let pairs = self.bracketed(|reader| {
            let name = reader.option_text()?;
            reader.parser.expect_token(&Token::Eq)?;
            Ok((name, reader.option_text()?))
        })?;
        for (name, value) in pairs {
            if options.insert(name.clone(), value).is_some() {
                return Err(Error::invalid(format!("The option '{name}' is given twice.")));
            }
        }
        Ok(options)
    }

    fn option_text(&mut self) -> Result<String> {
        let token = self.parser.next_token();
        match token.token {
            Token::SingleQuotedString(text) | Token::Number(text, _) => Ok(text),
            Token::Word(word) => Ok(word.value),
            _ => Ok(self.parser.expected("an option, as in 'freshness' = '1 minute'", token)?),
        }
    }

    pub(super) fn drop(&mut self) -> Result<Write> {
        if let Some(word) = ["POLICY", "ROLE"].into_iter().find(|word| self.take_word(word)) {
            let (if_exists, name) = (self.parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]), self.identifier()?);
            if word == "ROLE" {
                return Ok(Write::DropRole { name, if_exists });
            }
            self.parser.expect_keyword_is(Keyword::ON)?;
            return Ok(Write::DropPolicy { name, table: self.name()?, if_exists });
        }
        let object = self.object("DROP")?;
        let if_exists = self.parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
        let kinds: &[&str] = match object {
            Object::Table => &["register", "state", "materialized_view"],
            Object::Register => &["register"],
            Object::State => &["state", "materialized_view"],
            Object::Materialized => &["materialized_view"],
            Object::View | Object::Schema | Object::ProposalKind => &["view"],
        };
        Ok(match object {
            Object::Schema => Write::DropSchema { name: self.identifier()?, if_exists, cascades: self.cascades() },
            // Nothing depends on a kind.
            Object::ProposalKind => {
                Write::DropProposalKind { name: (self.identifier()?, self.cascades()).0, if_exists }
            }
            _ => Write::Drop { names: self.separated(Self::name)?, if_exists, kinds, cascades: self.cascades() },
        })
    }

    pub(super) fn cascades(&mut self) -> bool {
        self.parser.parse_one_of_keywords(&[Keyword::CASCADE, Keyword::RESTRICT]) == Some(Keyword::CASCADE)
    }
}
