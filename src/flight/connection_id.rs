//! The name by which a client finds its connection again on any socket. It is no credential.
//!
//! Each reply gives it in a cookie, which JDBC keeps, and at the end of a new bearer token, which ADBC takes. Its last letter
//! says what the connection would lose if the server forgot it, so one that has nothing to lose outlives a restart.

use std::fmt;
use tonic::metadata::MetadataMap;
use uuid::Uuid;

pub(super) const COOKIE: &str = "asofdb_session";
/// Stands between a token and the name.
pub(super) const SEPARATOR: char = '~';

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holds {
    Nothing,
    UncitedReads,
    Settings,
}

const LETTERS: [(Holds, &str); 3] = [(Holds::Nothing, "n"), (Holds::UncitedReads, "r"), (Holds::Settings, "s")];

#[derive(Clone, Copy)]
pub(super) struct ConnectionId {
    pub id: Uuid,
    pub holds: Holds,
}

impl ConnectionId {
    fn parse(text: &str) -> Option<Self> {
        let mut readings = LETTERS.into_iter().filter_map(|(holds, letter)| Some((holds, text.strip_suffix(letter)?)));
        let (holds, id) = readings.next()?;
        Some(Self { id: id.parse().ok()?, holds })
    }

    pub(super) fn in_cookie(headers: &MetadataMap) -> Option<Self> {
        let cookies = headers.get_all("cookie").iter().filter_map(|header| header.to_str().ok());
        let mut pairs = cookies.flat_map(|header| header.split(';'));
        pairs.find_map(|pair| Self::parse(pair.trim().strip_prefix(COOKIE)?.strip_prefix('=')?))
    }

    /// The token itself, and the name at its end if it has one.
    pub(super) fn split_off(token: &str) -> (&str, Option<Self>) {
        let parts = token.rsplit_once(SEPARATOR).and_then(|(own, name)| Some((own, Some(Self::parse(name)?))));
        parts.unwrap_or((token, None))
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = LETTERS.iter().find(|(holds, _)| *holds == self.holds).map_or("", |(_, letter)| letter);
        write!(f, "{}{letter}", self.id.simple())
    }
}
