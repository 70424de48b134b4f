//! A query with its point and its time zone, as a form or a link carries them.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::engine::results::Query;
use asofdb_sql::session::Setting;

use crate::grid::Asker;
use crate::web::parts;
use crate::web::visit::Visit;

#[derive(Clone, Copy, Default)]
pub(super) struct Question<'a> {
    pub sql: &'a str,
    pub time: &'a str,
    /// A commit, a tag or a time.
    pub version: &'a str,
    pub valid: &'a str,
    pub zone: &'a str,
    /// What the present was for the first page, so that later pages and the download agree with it.
    pub pin: &'a str,
}

impl<'a> Question<'a> {
    pub(super) fn of(visit: &'a Visit) -> Self {
        let [time, version, valid, pin] =
            ["time", "version", "valid", "pin"].map(|name| visit.fields.text(name).trim());
        let zone = visit.fields.get("zone").map_or(visit.zone.name.as_str(), str::trim);
        Self { sql: visit.fields.text("sql"), time, version, valid, zone, pin }
    }

    pub(super) fn fields(self) -> Vec<(&'static str, &'a str)> {
        let Self { sql, time, version, valid, zone, pin } = self;
        let all = [("sql", sql), ("time", time), ("version", version), ("valid", valid), ("zone", zone), ("pin", pin)];
        all.into_iter().filter(|(_, text)| !text.is_empty()).collect()
    }

    /// A link that fills the box, and runs nothing.
    pub(super) fn address(self) -> String {
        parts::link("/sql", &self.fields())
    }

    /// A link that runs it, for this sign-in alone. Otherwise any site could make a visitor run any query.
    pub(super) fn running_address(self, visit: &Visit, skip: &str) -> String {
        parts::link("/sql", &[&self.fields()[..], &[("skip", skip), ("run", &visit.seal(&self.address()))]].concat())
    }

    pub(super) fn may_run(self, visit: &Visit) -> bool {
        visit.has_seal("run", &self.address())
    }

    pub(super) fn is_about_the_present(self) -> bool {
        self.time.is_empty() && self.version.is_empty()
    }

    pub(super) async fn open(self, visit: &Visit) -> Result<Query> {
        if !self.time.is_empty() && !self.version.is_empty() {
            return Err(Error::invalid("Give a time, or a commit or tag, but not both."));
        }
        let mut caller = visit.asker().caller.clone();
        caller.set_for_request(visit.store(), Setting::TimeZone, self.zone).await?;
        let asker = Asker { caller: &caller, ..visit.asker() };
        let [time, version, valid, pin] =
            [self.time, self.version, self.valid, self.pin].map(|text| Some(text).filter(|text| !text.is_empty()));
        let as_of = time.or(version);
        // The past of a view may be closed to a reader who has its present. The status line then tells the later commit.
        if as_of.is_none()
            && pin.is_some()
            && let Ok(query) = asker.open_query(self.sql, &[], [pin, valid]).await
        {
            return Ok(query);
        }
        asker.open_query(self.sql, &[], [as_of, valid]).await.map_err(|error| match error.to_string() {
            // The picker of a time has no offset.
            message if time.is_some() && message.contains("Give an offset") => {
                Error::new(error.kind(), format!("{message} The field for an exact time takes one."))
            }
            _ => error,
        })
    }
}
