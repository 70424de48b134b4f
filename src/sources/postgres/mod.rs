//! PostgreSQL, by logical replication. `follower` has the way in which it is followed.

mod address;
mod connection;
mod copy;
mod follower;
mod pending;
mod pgoutput;
mod place;
mod route;
mod series;
mod shape;
mod slot;
mod stream;
mod survey;
mod tables;
mod values;

use std::time::Duration;

use asofdb_catalog::definitions::source::Pattern;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_sql::context::sources::Access;

pub(super) use self::address::Address;
use self::connection::Connection;
pub(super) use self::follower::follow;
use self::survey::Survey;

/// For an answer that takes the source no work.
const PATIENCE: Duration = Duration::from_secs(30);
/// For a copy, and for a new slot, which waits for the transactions that are running.
const LONG_PATIENCE: Duration = Duration::from_secs(600);
const FIRST_VERSION: u32 = 150_000;

/// Each row is a thing to change. A copy needs a second slot and a second sender while it lasts.
const REQUIREMENTS: &str = "
    SELECT advice FROM (VALUES
      (false, pg_is_in_recovery(), 'It is a standby, so give the URL of its primary.'),
      (false, current_setting('wal_level') <> 'logical', 'Run ALTER SYSTEM SET wal_level = logical, and restart it.'),
      (true, current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) < 2,
       'Raise max_replication_slots until two are free, and restart it.'),
      (true, current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) < 2,
       'Raise max_wal_senders until two are free, and restart it.'),
      (true, NOT has_database_privilege(current_database(), 'CREATE'),
       format('Run GRANT CREATE ON DATABASE %I TO %I, for our publications.', current_database(), current_user)),
      (false, NOT EXISTS (SELECT FROM pg_roles WHERE CASE rolname WHEN current_user THEN rolreplication OR rolsuper
                                                     ELSE rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER') END),
       format('Run ALTER ROLE %I REPLICATION.', current_user))
    ) AS requirements (is_for_new, is_unmet, advice) WHERE is_unmet";

pub(super) async fn check(source: Access<'_>, named: &[Pattern], is_new: bool) -> Result<()> {
    let (mut connection, settings) = (Connection::open(source, false, PATIENCE).await?, source.settings);
    if connection.version < FIRST_VERSION {
        let major = connection.version / 10_000;
        return Err(Error::unsupported(format!("The source is PostgreSQL {major}. It must be 15 or later.")));
    }
    let mut advice = connection.rows(&format!("{REQUIREMENTS} AND ({is_new} OR NOT is_for_new)")).await?.concat();
    let survey = Survey::of(&mut connection, settings, None).await?;
    let alone = settings.register_only.iter().filter(|own| is_new && own.table.is_some());
    let all = (is_new && named.is_empty() && !survey.tables.is_empty()).then_some(None);
    for pattern in named.iter().chain(alone).map(Some).chain(all) {
        let matching = survey.tables.iter().filter(|found| pattern.is_none_or(|own| own.matches(&found.name)));
        let objections =
            matching.map(|found| Some(format!("{}: {}", found.name, survey.objection_to(found, settings)?)));
        match (objections.collect::<Option<Vec<String>>>(), pattern) {
            (Some(none), Some(pattern)) if none.is_empty() => {
                advice.push(format!("It has no table {pattern} to follow."))
            }
            (objections, _) => advice.extend(objections.into_iter().flatten().take(3)),
        }
    }
    if !advice.is_empty() {
        return Err(Error::new(
            ErrorKind::Precondition,
            format!("The source cannot be followed yet. {}", advice.join(" ")),
        ));
    }
    Connection::open(source, true, PATIENCE).await.map(drop)
}

pub(super) async fn reach(source: Access<'_>) -> Result<()> {
    Connection::open(source, false, PATIENCE).await.map(drop)
}

pub(super) async fn release(source: Access<'_>) -> Result<()> {
    let mut connection = Connection::open(source, false, PATIENCE).await?;
    slot::end_copies(&mut connection, source.settings).await;
    slot::drop_slot(&mut connection, source.settings).await?;
    slot::drop_publications(&mut connection, source.settings).await
}
