//! `ALTER TABLE`.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::{ColumnDef, DataType};
use datafusion::sql::sqlparser::keywords::Keyword::{
    ADD, ALTER, COLUMN, DATA, DROP, EXISTS, IF, NOT, NULL, RENAME, SET, TABLE, TBLPROPERTIES, TO, TYPE,
};

use super::tokens::Reader;
use super::{Options, Write};

/// One change in an `ALTER TABLE`.
#[derive(Debug)]
pub(crate) enum Alteration {
    Add { column: Box<ColumnDef>, if_not_exists: bool },
    Drop { column: String, if_exists: bool },
    Rename { column: String, to: String },
    Widen { column: String, to: DataType },
    AllowNull { column: String },
    Set(Options),
}

impl Reader<'_> {
    /// After `ALTER`.
    pub(super) fn alter(&mut self) -> Result<Write> {
        if self.take_word("VIEW") {
            let (if_exists, name) = (self.parser.parse_keywords(&[IF, EXISTS]), self.name()?);
            if !self.parser.parse_keyword(SET) {
                return self.expected("SET ('past' = 'open'), as CREATE OR REPLACE makes any other change");
            }
            return Ok(Write::AlterView { name, if_exists, options: self.option_list()? });
        }
        self.take_word("REGISTER");
        if !self.parser.parse_keyword(TABLE) {
            return Err(Error::unsupported(
                "ALTER takes a register, a VIEW, a SOURCE, a PERSON, a MODULE or an AGENT. For a state table, use CREATE OR REPLACE.",
            ));
        }
        let if_exists = self.parser.parse_keywords(&[IF, EXISTS]);
        Ok(Write::Alter { name: self.name()?, if_exists, alterations: self.separated(Self::alteration)? })
    }

    fn alteration(&mut self) -> Result<Alteration> {
        let verb = self.parser.expect_one_of_keywords(&[ADD, DROP, RENAME, ALTER, SET])?;
        if verb == RENAME && self.parser.parse_keyword(TO) {
            return Err(Error::unsupported("A table cannot be renamed. Create a view of it under the new name."));
        }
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
                    Alteration::Widen { column, to: self.parser.parse_data_type()? }
                }
                _ => return self.expected("TYPE or DROP NOT NULL, since rows that are stored cannot be changed"),
            },
        })
    }
}
