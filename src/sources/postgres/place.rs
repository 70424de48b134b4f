//! Where we stand in the source's log, and whether that is still the log that we have read.
//!
//! A source that is restored from its files keeps our slot, and then writes other transactions at the same places. So the last one
//! that we took is stored with the position, and must be found again.

use std::fmt;
use std::str::FromStr;

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};

use super::connection::garbled;
use super::pgoutput::{Lsn, Stamp};

#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    /// Every transaction that committed before this has been taken.
    pub reached: Lsn,
    pub last: Option<Stamp>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.reached)?;
        self.last.map_or(Ok(()), |Stamp { commit_at, time }| write!(f, " after {commit_at} {}", time.0))
    }
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(' ').collect::<Vec<_>>()[..] {
            [reached] => Ok(Self { reached: reached.parse()?, last: None }),
            [reached, "after", commit_at, time] => {
                let time = Timestamp(time.parse().map_err(|_| garbled())?);
                Ok(Self { reached: reached.parse()?, last: Some(Stamp { commit_at: commit_at.parse()?, time }) })
            }
            _ => Err(garbled()),
        }
    }
}
