//! The statements that open, shape and end a transaction.

use asofdb_catalog::model::error::Result;
use datafusion::sql::sqlparser::ast::{TransactionAccessMode, TransactionIsolationLevel, TransactionMode};
use datafusion::sql::sqlparser::keywords::Keyword;

use super::tokens::Reader;

#[derive(Debug)]
pub(crate) enum Control {
    Begin(Modes),
    /// Of the one that is open.
    SetModes(Modes),
    /// Of those that follow.
    SetDefaults(Modes),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

/// `None` leaves a mode as it is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Modes {
    pub isolation: Option<TransactionIsolationLevel>,
    pub is_read_only: Option<bool>,
}

impl Reader<'_> {
    pub(super) fn skip_word_transaction(&mut self) {
        let _ = self.parser.parse_one_of_keywords(&[Keyword::TRANSACTION, Keyword::WORK]);
    }

    pub(super) fn modes(&mut self) -> Result<Modes> {
        let mut modes = Modes::default();
        for mode in self.parser.parse_transaction_modes()? {
            match mode {
                TransactionMode::IsolationLevel(level) => modes.isolation = Some(level),
                TransactionMode::AccessMode(access) => {
                    modes.is_read_only = Some(access == TransactionAccessMode::ReadOnly)
                }
            }
        }
        // One that only reads never waits and never conflicts, so this changes nothing.
        let _ = self.parser.parse_keyword(Keyword::DEFERRABLE)
            || self.parser.parse_keywords(&[Keyword::NOT, Keyword::DEFERRABLE]);
        Ok(modes)
    }

    /// Any but `BEGIN`, which may start a script.
    pub(super) fn control(&mut self) -> Result<Option<Control>> {
        use Keyword::{ABORT, AS, COMMIT, END, RELEASE, ROLLBACK, SAVEPOINT, SESSION, SET, TO, TRANSACTION};
        if self.parser.parse_keywords(&[SET, TRANSACTION]) {
            return Ok(Some(Control::SetModes(self.modes()?)));
        }
        if self.parser.peek_nth_token_ref(2).token.to_string().eq_ignore_ascii_case("characteristics")
            && self.parser.parse_keywords(&[SET, SESSION])
        {
            self.parser.advance_token();
            self.parser.expect_keywords(&[AS, TRANSACTION])?;
            return Ok(Some(Control::SetDefaults(self.modes()?)));
        }
        let Some(verb) = self.parser.parse_one_of_keywords(&[COMMIT, END, ROLLBACK, ABORT, SAVEPOINT, RELEASE]) else {
            return Ok(None);
        };
        let savepoint = |reader: &mut Self| {
            let _ = reader.parser.parse_keyword(SAVEPOINT);
            reader.identifier()
        };
        if !matches!(verb, SAVEPOINT | RELEASE) {
            self.skip_word_transaction();
        }
        Ok(Some(match verb {
            SAVEPOINT => Control::Savepoint(self.identifier()?),
            RELEASE => Control::Release(savepoint(self)?),
            COMMIT | END => Control::Commit,
            _ if self.parser.parse_keyword(TO) => Control::RollbackTo(savepoint(self)?),
            _ => Control::Rollback,
        }))
    }
}
