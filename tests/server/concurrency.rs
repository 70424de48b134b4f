//! Many clients at once, and crashes among them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;

use crate::harness::{Client, Server, eventually, setting};

async fn create_ledger(client: &mut Client) {
    client.run("BEGIN; CREATE TABLE debits (id INT, account INT, n INT); CREATE TABLE credits (id INT, account INT, n INT); COMMIT").await;
    client
        .run(
            "CREATE STATE TABLE balance PRIMARY KEY (account)
             WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum') AS
             SELECT account, n FROM credits UNION ALL SELECT account, -n FROM debits",
        )
        .await;
}

fn transfer(id: usize) -> String {
    let (from, to) = (id % 7, id % 11);
    format!(
        "BEGIN; INSERT INTO debits VALUES ({id}, {from}, {id}); INSERT INTO credits VALUES ({id}, {to}, {id}); COMMIT"
    )
}

/// Zero if the registers and the state are all at the same whole commit.
const IMBALANCE: &str = "SELECT count(*) FROM (
    SELECT account FROM (SELECT account, n FROM balance UNION ALL SELECT account, -n FROM credits UNION ALL SELECT account, n FROM debits)
    GROUP BY account HAVING sum(n) <> 0
    UNION ALL SELECT 0 FROM balance HAVING sum(n) <> 0)";

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_reads_one_commit_and_a_time_keeps_its_answer() {
    let server = Server::start_shrunk().await;
    let mut reader = server.client().await;
    create_ledger(&mut reader).await;
    let next = AtomicUsize::new(0);
    let write = async || {
        let mut writer = server.client().await;
        while let id @ ..600 = next.fetch_add(1, Ordering::SeqCst) {
            writer.run(&transfer(id)).await;
        }
    };
    let read = async {
        let mut answers = Vec::new();
        while next.load(Ordering::SeqCst) < 600 {
            assert_eq!(reader.value(IMBALANCE).await, "0");
            answers.extend(reader.run("AS OF now() SELECT now(), count(*) FROM debits").await);
        }
        answers
    };
    let (_, answers) = tokio::join!(join_all((0..4).map(|_| write())), read);

    assert!(!answers.is_empty());
    for answer in answers {
        assert_eq!(reader.value(&format!("AS OF '{}' SELECT count(*) FROM debits", answer[0])).await, answer[1]);
    }
    let log = "SELECT count(*), max(commit), bool_and(is_later) FROM
               (SELECT commit, committed_at > lag(committed_at) OVER (ORDER BY commit) AS is_later FROM system.commits)";
    assert_eq!(reader.run(log).await, [["602", "602", "true"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn acknowledged_commits_survive_kill_9_and_none_is_half_there() {
    kill_under_writers(Server::start_shrunk().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_holds_on_postgres_and_s3() {
    if let Some(server) = Server::start_shared().await {
        kill_under_writers(server).await;
    }
}

async fn kill_under_writers(mut server: Server) {
    create_ledger(&mut server.client().await).await;
    let (next, mut acknowledged) = (Arc::new(AtomicUsize::new(0)), Vec::new());
    for round in 1..=setting("ASOFDB_KILL_ROUNDS", 4) as usize {
        let mut writers = Vec::new();
        for _ in 0..4 {
            let (mut client, next) = (server.client().await, next.clone());
            writers.push(tokio::spawn(async move {
                let mut done = Vec::new();
                loop {
                    let id = next.fetch_add(1, Ordering::SeqCst);
                    match client.0.execute(transfer(id), None).await {
                        Ok(_) => done.push(id.to_string()),
                        Err(_) => return done,
                    }
                }
            }));
        }
        eventually("writes", || next.load(Ordering::SeqCst) > round * 150).await;
        server.kill();
        acknowledged.extend(join_all(writers).await.into_iter().flat_map(Result::unwrap));
        server.launch().await;

        let mut client = server.client().await;
        let stored = client
            .run("SELECT id FROM debits FULL JOIN credits USING (id) GROUP BY id HAVING count(*) = 1")
            .await
            .concat();
        let stored: std::collections::HashSet<String> = stored.into_iter().collect();
        assert!(acknowledged.iter().all(|id| stored.contains(id)));
        assert_eq!(client.value(IMBALANCE).await, "0");
    }
    assert!(acknowledged.len() > 500);
    server.client().await.assert_verified().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scripts_are_run_again_instead_of_acting_on_stale_state() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE tickets AS SELECT 'last' AS k, 0 AS n").await;
    client.run("CREATE STATE TABLE counter PRIMARY KEY (k) AS SELECT * FROM tickets").await;
    client.run("CREATE VIEW upcoming AS SELECT k, n + 1 AS n FROM counter").await;
    let draw = async || {
        let mut client = server.client().await;
        for _ in 0..8 {
            client.run("BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO tickets SELECT * FROM upcoming; COMMIT").await;
        }
    };
    join_all((0..4).map(|_| draw())).await;
    assert_eq!(client.run("SELECT count(*), count(DISTINCT n), max(n) FROM tickets").await, [["33", "33", "32"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn publishing_that_is_abandoned_and_repeated_doubles_no_row() {
    use sqlx::Connection;
    let mut server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t WITH ('freshness' = '1 day') AS VALUES (1), (2), (3)").await;

    // While the catalog is locked, the writer waits on one commit and both publications queue.
    let catalog = sqlx::sqlite::SqliteConnectOptions::new().filename(server.data().join("catalog.db"));
    let mut lock = sqlx::SqliteConnection::connect_with(&catalog).await.unwrap();
    sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut lock).await.unwrap();
    let start = |sql: &'static str| {
        let mut client = client.clone();
        tokio::spawn(async move { client.run(sql).await })
    };
    // All that were ever there, since a publication abandoned before it is queued removes its own.
    let (folder, mut seen) = (server.data().join("warehouse/registers/1-t/metadata"), std::collections::HashSet::new());
    let mut metadata_files = || {
        seen.extend(std::fs::read_dir(&folder).into_iter().flatten().flatten().map(|file| file.file_name()));
        seen.len()
    };
    let waiting = start("CREATE SCHEMA s");
    let abandoned = start("CALL system.publish()");
    eventually("the first publication", || metadata_files() >= 3).await;
    // Leaves it time to sync those files and join the queue.
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    abandoned.abort();
    let repeated = start("CALL system.publish()");
    eventually("the second publication", || metadata_files() >= 6).await;
    lock.close().await.unwrap();
    join_all([waiting, repeated]).await.into_iter().for_each(|outcome| drop(outcome.unwrap()));

    server.crash_and_restart().await;
    assert_eq!(server.client().await.value("SELECT count(*) FROM t").await, "3");
}
