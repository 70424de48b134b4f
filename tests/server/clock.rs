//! Commit times under a clock that stands still or steps back. The engine runs in this process,
//! so that the test can be its clock.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use asofdb_catalog::log::placement::Placement;
use asofdb_catalog::model::clock::{Clock, Timestamp};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::store::open::{StoreOptions, Usage};
use asofdb_sql::engine::{Engine, Outcome};
use asofdb_sql::session::Caller;
use futures::TryStreamExt;
use tokio::runtime::Handle;

use crate::harness::rows;

/// 2026-10-21 09:00:00 UTC.
const NINE: i64 = 1_792_573_200_000_000;
const MINUTE: i64 = 60_000_000;

struct SetClock(AtomicI64);

impl Clock for SetClock {
    fn now(&self) -> Timestamp {
        Timestamp(self.0.load(Ordering::SeqCst))
    }
}

impl SetClock {
    fn set(&self, minutes_past_nine: i64) {
        self.0.store(NINE + minutes_past_nine * MINUTE, Ordering::SeqCst);
    }
}

async fn open(folder: &Path, clock: &Arc<SetClock>) -> Arc<Engine> {
    let limits = Limits::for_memory(1 << 30);
    Engine::open(
        StoreOptions {
            folder: folder.to_owned(),
            placement: Placement::default(),
            limits,
            clock: clock.clone(),
            admin_token: None,
            usage: Usage::Serve,
        },
        Handle::current(),
    )
    .await
    .unwrap()
}

async fn run(engine: &Arc<Engine>, sql: &str) -> Vec<String> {
    let caller = Caller::new(engine.store().logins().admin().unwrap(), Arc::default());
    match engine.execute(&caller, &engine.parse(&caller, sql).await.unwrap(), None).await.unwrap() {
        Outcome::Rows(query) => {
            rows(&query.run().unwrap().map_ok(|part| part.rows).try_collect::<Vec<_>>().await.unwrap()).concat()
        }
        Outcome::Done(_) => Vec::new(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn commit_times_increase_whatever_the_clock_does() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), Arc::new(SetClock(NINE.into())));
    let engine = open(folder.path(), &clock).await;
    run(&engine, "CREATE TABLE t (n INT)").await;
    for minutes in [0, -30, 1] {
        clock.set(minutes);
        run(&engine, "INSERT INTO t VALUES (1)").await;
    }
    assert_eq!(
        run(&engine, "SELECT committed_at FROM system.commits ORDER BY commit").await,
        ["2026-10-21T09:00:00Z", "2026-10-21T09:00:00.000001Z", "2026-10-21T09:00:00.000002Z", "2026-10-21T09:01:00Z"]
    );
    clock.set(-30);
    assert_eq!(run(&engine, "SELECT count(*) FROM t FOR SYSTEM_TIME AS OF now()").await, ["3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answered_time_stays_closed_across_a_restart_and_a_step_back() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), Arc::new(SetClock(NINE.into())));
    let question = "SELECT count(*) FROM t FOR SYSTEM_TIME AS OF '2026-10-21 09:14Z'";
    let mut engine = open(folder.path(), &clock).await;
    run(&engine, "CREATE TABLE t AS SELECT 1 AS n").await;
    clock.set(20);
    assert_eq!(run(&engine, question).await, ["1"]);

    engine.shut_down().await.unwrap();
    clock.set(5);
    engine = open(folder.path(), &clock).await;
    run(&engine, "INSERT INTO t VALUES (2)").await;
    assert_eq!(run(&engine, question).await, ["1"]);
    assert_eq!(run(&engine, "SELECT count(*) FROM t").await, ["2"]);
}

/// Commit times are kept in pages of 4,096, and only the last is in memory.
#[tokio::test(flavor = "multi_thread")]
async fn times_find_their_commits_in_a_long_log() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), Arc::new(SetClock(NINE.into())));
    let mut engine = open(folder.path(), &clock).await;
    run(&engine, "CREATE TABLE t (k INT, n BIGINT)").await;
    let sum = "WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum')";
    run(&engine, &format!("CREATE STATE TABLE s PRIMARY KEY (k) {sum} AS SELECT * FROM t")).await;
    for _ in 0..82 {
        futures::future::join_all((0..100).map(|_| run(&engine, "INSERT INTO t VALUES (1, 1)"))).await;
    }
    for _ in 0..2 {
        let each =
            "SELECT count(*) FROM t JOIN s FOR SYSTEM_TIME AS OF t._recorded_at USING (k) WHERE s.n = t._commit - 2";
        assert_eq!(run(&engine, each).await, ["8200"]);
        for commit in [4096, 4097, 8192, 8193] {
            let time = format!("'2026-10-21 09:00:00.{:06}Z'", commit - 1);
            assert_eq!(run(&engine, &format!("AS OF {time} SELECT current_commit()")).await, [commit.to_string()]);
            assert_eq!(run(&engine, &format!("AS OF VERSION {commit} SELECT now() = {time}")).await, ["true"]);
        }
        engine.shut_down().await.unwrap();
        engine = open(folder.path(), &clock).await;
    }
}
