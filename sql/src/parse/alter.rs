//! `ALTER TABLE`.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::{ColumnDef, DataType, Expr};
use datafusion::sql::sqlparser::keywords::Keyword::{
    ADD, ALTER, COLUMN, DATA, DROP, EXISTS, IF, NOT, NULL, RENAME, SET, TABLE, TBLPROPERTIES, TO, TYPE, USING,
};

use super::tokens::Reader;
use super::{Options, Write};

/// One change in an `ALTER TABLE`.
#[derive(Debug)]
pub(crate) enum Alteration {
    Add { column: Box<ColumnDef>, if_not_exists: bool },
    Drop { column: String, if_exists: bool },
    Rename { column: String, to: String },
    Retype { column: String, to: DataType, using: Option<Box<Expr>> },
    AllowNull { column: String },
    Set(Options),
}

impl Reader<'_> {
    /// After `ALTER`.
    pub(super) fn alter(&mut self) -> Result<Write> {
        let word = ["REGISTER", "STATE", "MATERIALIZED"].into_iter().find(|word| self.take_word(word));
        let is_derived = word.is_some_and(|word| word != "REGISTER");
        let is_view = self.take_word("VIEW");
        if !is_view && !self.parser.parse_keyword(TABLE) {
            return Err(Error::unsupported("ALTER takes a TABLE, a VIEW, a SOURCE, a PERSON, a MODULE or an AGENT."));
        }
        let (if_exists, name) = (self.parser.parse_keywords(&[IF, EXISTS]), self.name()?);
        if self.parser.parse_keywords(&[RENAME, TO]) {
            let to = self.name()?;
            if to.schema.is_some() && to.schema != name.schema {
                return Err(Error::invalid("A table stays in its schema. Give the new name without one."));
            }
            let kinds: &[&str] = match word {
                Some("REGISTER") => &["register"],
                Some("STATE") => &["state", "materialized_view"],
                Some(_) => &["materialized_view"],
                None if is_view => &["view", "materialized_view"],
                None => &["register", "state", "materialized_view", "view"],
            };
            Ok(Write::Rename { name, if_exists, kinds, to: to.table })
        } else if is_derived {
            self.expected("RENAME TO, as CREATE OR REPLACE makes any other change")
        } else if !is_view {
            Ok(Write::Alter {
                name,
                if_exists,
                alterations: self.separated(Self::alteration)?,
                cascades: self.cascades(),
            })
        } else if self.parser.parse_keyword(SET) {
            Ok(Write::AlterView { name, if_exists, options: self.option_list()? })
        } else {
            self.expected("RENAME TO or SET ('past' = 'open'), as CREATE OR REPLACE makes any other change")
        }
    }

    fn alteration(&mut self) -> Result<Alteration> {
        let verb = self.parser.expect_one_of_keywords(&[ADD, DROP, RENAME, ALTER, SET])?;
        let _ = self.parser.parse_keyword(if verb == SET { TBLPROPERTIES } else { COLUMN });
        Ok(match verb {
            SET => Alteration::Set(self.option_list()?),
            ADD => Alteration::Add {
                if_not_exists: self.parser.parse_keywords(&[IF, NOT, EXISTS]),
                column: Box::new(self.column()?),
            },
            DROP => {
                Alteration::Drop { if_exists: self.parser.parse_keywords(&[IF, EXISTS]), column: self.identifier()? }
            }
            RENAME => {
                let column = self.identifier()?;
                self.parser.expect_keyword_is(TO)?;
                Alteration::Rename { column, to: self.identifier()? }
            }
            _ => match self.identifier()? {
                column if self.parser.parse_keywords(&[DROP, NOT, NULL]) => Alteration::AllowNull { column },
                column if self.parser.parse_keyword(TYPE) || self.parser.parse_keywords(&[SET, DATA, TYPE]) => {
                    let to = self.parser.parse_data_type()?;
                    let using = self.parser.parse_keyword(USING).then(|| self.parser.parse_expr()).transpose()?;
                    Alteration::Retype { column, to, using: using.map(Box::new) }
                }
                _ => return self.expected("TYPE or DROP NOT NULL"),
            },
        })
    }
}
