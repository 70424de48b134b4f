//! Makes one of the servers that share a PostgreSQL catalog its writer.
//!
//! Commits do not rest on any clock: a new holder moves the catalog's serial number, and a transaction that does not follow
//! that number fails. The lease's time only says when a standby may try, and keeps a former holder away from the files.
//!
//! Files have no such fence. Snapshots and Delta versions are put with `If-None-Match`. A writer that is frozen between
//! its check of the lease and a request can still set back a Paimon hint such as `LATEST`, which the next publication
//! mends.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::open::{Backend, CatalogUrl, Database};
use super::sql::{Connection, Readers, values};
use crate::disk::WritePermit;
use crate::model::error::{Error, ErrorKind, Result};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const RENEWALS_IN_A_LEASE: u32 = 5;

/// The right to write a shared catalog, for as long as it is renewed.
#[derive(Debug)]
pub(crate) struct Lease {
    /// A name unique to this holder. Its writing connection has the same name, so that a successor can end it.
    pub(super) holder: String,
    time: Duration,
    /// When the last renewal was sent, by both clocks, since the steady one stands still while a machine is suspended.
    renewed: Mutex<(Instant, SystemTime)>,
    /// Cancelled once another server has taken the lease, or this one has given it up.
    pub ended: CancellationToken,
    /// The catalog's serial number just after the lease was taken.
    pub(crate) first_serial: i64,
    pool: Readers,
}

fn now() -> (Instant, SystemTime) {
    (Instant::now(), SystemTime::now())
}

pub(super) async fn end_sessions(connection: &mut Connection, holder: &str) -> Result<()> {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE application_name = $1 AND $1 <> '' AND usename = current_user AND pid <> pg_backend_pid()";
    connection.run(sql, values![holder]).await
}

impl WritePermit for Lease {
    fn check(&self) -> Result<()> {
        let (steady, wall) = *self.renewed.lock();
        if self.ended.is_cancelled() {
            Err(Self::lost())
        } else if steady.elapsed().max(wall.elapsed().unwrap_or_default()) >= self.time {
            Err(Error::new(ErrorKind::Unavailable, "This server has not been able to renew its lease on the catalog."))
        } else {
            Ok(())
        }
    }
}

impl Lease {
    pub(crate) fn lost() -> Error {
        Error::new(ErrorKind::Unavailable, "This server is no longer the writer: another has taken over its catalog.")
    }

    /// Gives `None` if it took the lease, and otherwise the time at which the present holder's lease ends.
    async fn try_to_take(&mut self, connection: &mut Connection, seat: Option<&str>) -> Result<Option<String>> {
        let (seat, sql) = (
            seat.unwrap_or(&self.holder),
            "SELECT holder, ends_at::text, ends_at < clock_timestamp() OR seat IS NOT DISTINCT FROM $1 FROM lease",
        );
        let (previous, ends_at, is_free): (String, String, bool) = connection.row(sql, values![seat]).await?;
        if !is_free {
            return Ok(Some(ends_at));
        }
        // The previous holder may be frozen in the middle of a transaction, whose locks would hold this server up.
        end_sessions(connection, &previous).await?;
        *self.renewed.lock() = now();
        // The serial number moves by two, since the previous holder's last transaction may or may not have moved it by one.
        let sql = "WITH taken AS (
                     UPDATE lease SET holder = $1, seat = $2, address = NULL, ends_at = clock_timestamp() + $3 * interval '1 ms'
                     WHERE ends_at < clock_timestamp() OR seat = $2 RETURNING 1)
                   UPDATE head SET serial = serial + 2 WHERE EXISTS (SELECT FROM taken) RETURNING serial";
        let taken: Vec<(i64,)> =
            connection.rows(sql, values![&self.holder, seat, self.time.as_millis() as i64]).await?;
        taken.iter().for_each(|(serial,)| self.first_serial = *serial);
        Ok(taken.is_empty().then_some(ends_at))
    }

    async fn take(&mut self, url: &CatalogUrl, seat: Option<&str>, mut standby: Option<impl FnMut()>) -> Result<()> {
        let (mut kept, mut first_seen) = (None, None);
        loop {
            let attempt = async {
                let mut connection = match kept.take() {
                    Some(connection) => connection,
                    None => url.connect("asofdb").await?,
                };
                self.try_to_take(&mut connection, seat).await.map(|outcome| (outcome, connection))
            };
            match (attempt.await, &mut standby) {
                (Ok((None, connection)), _) => return connection.close().await,
                (Ok((Some(ends_at), _)), None) if first_seen.as_ref().is_some_and(|first| *first != ends_at) => {
                    let message = format!(
                        "Another server writes to {url}. Stop it, or start this one with --standby or --read-only."
                    );
                    return Err(Error::new(ErrorKind::Precondition, message));
                }
                (Ok((Some(ends_at), connection)), standby) => {
                    if first_seen.is_none() {
                        tracing::info!("waiting for the lease of {url}, which another server holds");
                        standby.iter_mut().for_each(|on_waiting| on_waiting());
                    }
                    (kept, first_seen) = (Some(connection), Some(ends_at));
                    sleep(LOOK_EVERY).await;
                }
                (Err(error), None) => return Err(error),
                (Err(error), Some(_)) => {
                    tracing::error!("{error}");
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        let (sent, sql) = (
            now(),
            "UPDATE lease SET ends_at = clock_timestamp() + $2 * interval '1 ms' WHERE holder = $1 RETURNING holder",
        );
        let renewal = self.pool.column::<String>(sql, values![&self.holder, self.time.as_millis() as i64]);
        match timeout(self.time / 2, renewal).await.map_err(|_| sqlx::Error::PoolTimedOut)??.len() {
            0 => self.ended.cancel(),
            _ => *self.renewed.lock() = sent,
        }
        Ok(())
    }

    async fn keep(self: Arc<Self>) {
        let renewals = async {
            loop {
                sleep(self.time / RENEWALS_IN_A_LEASE).await;
                self.renew().await.unwrap_or_else(|error| tracing::error!("cannot renew the lease: {error}"));
            }
        };
        self.ended.run_until_cancelled(renewals).await;
    }

    /// Stores the writer's address, so that replicas can give it to the clients that they turn away.
    pub(crate) async fn announce(&self, address: &str) -> Result<()> {
        let sql = "UPDATE lease SET address = $2 WHERE holder = $1 RETURNING holder";
        self.pool.column::<String>(sql, values![&self.holder, address]).await.map(drop)
    }

    /// Lets a standby take over at once. If this fails, the lease runs out.
    pub(crate) async fn give_up(&self) {
        self.ended.cancel();
        let sql = "UPDATE lease SET holder = '', ends_at = '-infinity' WHERE holder = $1 RETURNING holder";
        let _ = timeout(RETRY_AFTER, self.pool.column::<String>(sql, values![&self.holder])).await;
    }
}

impl Database {
    /// Takes the lease of a PostgreSQL catalog. `seat` names a lock that this process holds, so an earlier holder with
    /// the same seat is dead, and is not waited for. With `standby`, it waits for as long as it takes, and calls
    /// `standby` when the wait begins. Without, it fails if the holder is alive.
    pub(crate) async fn take_lease(
        &mut self,
        time: Duration,
        seat: Option<&str>,
        standby: Option<impl FnMut()>,
    ) -> Result<()> {
        let Backend::Postgres(url) = &self.backend else { return Ok(()) };
        let holder = format!("asofdb writer {}", uuid::Uuid::new_v4());
        let (ended, pool) = (CancellationToken::new(), Readers::Postgres(url.pool(1)));
        let mut lease = Lease { holder, time, renewed: now().into(), ended, first_serial: 0, pool };
        lease.take(url, seat, standby).await?;
        let lease = Arc::new(lease);
        tokio::spawn(lease.clone().keep());
        self.lease = Some(lease);
        Ok(())
    }
}
