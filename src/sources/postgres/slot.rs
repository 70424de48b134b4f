//! What the source keeps for us: one replication slot, and two publications.

use std::time::Duration;

use asofdb_catalog::definitions::source::Settings;
use asofdb_catalog::model::error::{ErrorKind, Result};

use super::connection::Connection;
use super::pgoutput::Lsn;
use super::survey::{Found, SENDS_GENERATED, Survey, quoted};

const HAS_FAILOVER_SLOTS: u32 = 170_000;
/// We give way to the source's own work, and try again.
const GIVE_WAY: &str = "SET LOCAL lock_timeout = '500ms'";
const DROP_TRIES: usize = 50;

pub(super) fn name(settings: &Settings) -> String {
    format!("asofdb_{}", settings.id)
}

/// Publishing only inserts is safe for any table.
pub(super) fn publication(settings: &Settings, is_register_only: bool) -> String {
    format!("{}{}", name(settings), if is_register_only { "_inserts" } else { "" })
}

/// How the slot stands.
pub(super) enum Slot {
    /// It has all that came after this.
    Kept(Lsn),
    /// It cannot be read, for this reason.
    Lost(&'static str),
}

pub(super) async fn inspect(connection: &mut Connection, settings: &Settings) -> Result<Slot> {
    let (name, inserts) = (name(settings), publication(settings, true));
    let sql = format!(
        "SELECT slot_name, confirmed_flush_lsn, wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
                (SELECT count(*) FROM pg_publication WHERE pubname IN ('{name}', '{inserts}'))
         FROM (SELECT) AS one LEFT JOIN pg_replication_slots s ON slot_name = '{name}'"
    );
    Ok(match connection.row::<4>(&sql).await?.each_ref().map(String::as_str) {
        ["", ..] | [_, "", ..] => Slot::Lost("is gone"),
        [_, _, "t", _] => Slot::Lost("was given up by PostgreSQL, as it had fallen too far behind"),
        [_, confirmed, _, "2"] => Slot::Kept(confirmed.parse()?),
        _ => Slot::Lost("has lost its publication"),
    })
}

/// A slot can only read publications that were there before it.
pub(super) async fn create_publications(connection: &mut Connection, settings: &Settings) -> Result<()> {
    for (is_register_only, operations) in [(false, "insert, update, delete, truncate"), (true, "insert")] {
        let name = publication(settings, is_register_only);
        let generated = if connection.version >= SENDS_GENERATED { ", publish_generated_columns = stored" } else { "" };
        if connection.rows(&format!("SELECT FROM pg_publication WHERE pubname = '{name}'")).await?.is_empty() {
            let options = format!("publish = '{operations}', publish_via_partition_root{generated}");
            connection.run(&format!("CREATE PUBLICATION {name} WITH ({options})")).await?;
        }
    }
    Ok(())
}

/// Waits for the transactions that are running at the source.
pub(super) async fn create(connection: &mut Connection, settings: &Settings) -> Result<Lsn> {
    let failover = if connection.version >= HAS_FAILOVER_SLOTS { ", failover => true" } else { "" };
    let sql = format!("SELECT lsn FROM pg_create_logical_replication_slot('{}', 'pgoutput'{failover})", name(settings));
    connection.value(&sql).await?.parse()
}

/// Ends what an earlier follower has left. A copy that waits for its slot does not notice that its client has gone.
pub(super) async fn end_copies(connection: &mut Connection, settings: &Settings) {
    let own = format!("FROM pg_replication_slots WHERE starts_with(slot_name, '{}_')", name(settings));
    let _ = connection.run(&format!("SELECT pg_terminate_backend(active_pid) {own}")).await;
}

pub(super) async fn drop_slot(connection: &mut Connection, settings: &Settings) -> Result<()> {
    let own = format!("FROM pg_replication_slots WHERE slot_name = '{}'", name(settings));
    let mut outcome = Ok(());
    for _ in 0..DROP_TRIES {
        // A connection of ours may not have noticed yet that we have left it.
        let _ = connection.run(&format!("SELECT pg_terminate_backend(active_pid) {own}")).await;
        outcome = connection.run(&format!("SELECT pg_drop_replication_slot(slot_name) {own}")).await;
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Precondition) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    outcome
}

pub(super) async fn drop_publications(connection: &mut Connection, settings: &Settings) -> Result<()> {
    let names = [false, true].map(|is_register_only| publication(settings, is_register_only));
    connection.run(&format!("DROP PUBLICATION IF EXISTS {}", names.join(", "))).await
}

pub(super) fn is_published(survey: &Survey, found: &Found, settings: &Settings) -> bool {
    let own = publication(settings, settings.is_register_only(&found.name));
    survey.members.iter().any(|member| member.oid == found.oid && member.publication == own)
}

/// The statements that leave the publications with just the tables that can be followed, each with the table that it adds.
pub(super) fn corrections<'a>(survey: &'a Survey, settings: &Settings) -> Vec<(String, Option<&'a Found>)> {
    let fit: Vec<&Found> =
        survey.tables.iter().filter(|found| survey.objection_to(found, settings).is_none()).collect();
    let own = |found: &Found| publication(settings, settings.is_register_only(&found.name));
    let surplus = survey.members.iter().filter(|member| {
        !member.is_whole || !fit.iter().any(|found| found.oid == member.oid && own(found) == member.publication)
    });
    let drops = surplus.map(|member| (format!("{} DROP TABLE ONLY {}", member.publication, member.name), None));
    let missing = fit.iter().filter(|found| !is_published(survey, found, settings));
    let adds = missing.map(|found| (format!("{} ADD TABLE ONLY {}", own(found), quoted(&found.name)), Some(*found)));
    drops.chain(adds).map(|(change, found)| (format!("{GIVE_WAY}; ALTER PUBLICATION {change}"), found)).collect()
}
