//! Crashes the server at each failpoint of a statement in turn, and fails its disk.
//!
//! Every other crash also loses power. With `ASOFDB_FAILPOINTS_TWICE=1`, each failpoint has both kinds.

use std::path::Path;

use tonic::Code;

use crate::disk::Fault;
use crate::harness::{Client, Rows, Server, TOKEN, binary, copy_folder, setting};

const SECRET: &str = "Ingeborg";
const SETUP: [&str; 8] = [
    "CREATE TABLE t (id BIGINT, who VARCHAR, amount BIGINT) WITH ('event-id' = 'id', 'freshness' = '1 day')",
    "CREATE STATE TABLE s PRIMARY KEY (who) WITH ('merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum', 'freshness' = '1 day') AS SELECT who, amount FROM t",
    "INSERT INTO t VALUES (1, 'Ingeborg', 1), (2, 'b', 2)",
    "CALL system.publish()",
    "INSERT INTO t VALUES (3, 'b', 4)",
    "CALL system.publish()",
    "INSERT INTO t VALUES (4, 'Ingeborg', 8)",
    "CALL system.publish()",
];
const INSERT: &str = "INSERT INTO t VALUES (5, 'c', 16)";
const LOAD: &str = "INSERT INTO t SELECT value, repeat('d', 500000), 1 FROM range(10, 13)";
const ERASE: &str = "CALL system.erase('t', 'who = ''Ingeborg''', 'asked')";

async fn answers(client: &mut Client) -> Vec<Rows> {
    let mut all = Vec::new();
    for point in ["", "AS OF VERSION 5"] {
        for query in ["id, left(who, 9), _commit FROM t", "left(who, 9), amount FROM s"] {
            all.push(client.run(&format!("{point} SELECT {query} ORDER BY 1")).await);
        }
    }
    all
}

/// Short values are not compressed beyond recognition.
fn holds_secret(path: &Path) -> bool {
    match path.is_dir() {
        true => path.read_dir().unwrap().any(|entry| holds_secret(&entry.unwrap().path())),
        false => std::fs::read(path).unwrap_or_default().windows(SECRET.len()).any(|bytes| bytes == SECRET.as_bytes()),
    }
}

async fn prepared(more: &[&str]) -> Server {
    let mut server = Server::start().await;
    let mut client = server.client().await;
    for sql in SETUP.iter().chain(more) {
        client.run(sql).await;
    }
    server.kill();
    server
}

async fn copy_of(template: &Server) -> Server {
    let mut server = Server::on_test_disk(&[]);
    copy_folder(&template.data(), &server.data());
    server.launch().await;
    server
}

/// After any crash, the answers are those from before the statement or after it. Gives how many failpoints it has.
async fn crash_at_each_failpoint(more: &[&str], sql: &str) -> i64 {
    let template = prepared(more).await;
    let whole = copy_of(&template).await;
    let mut client = whole.client().await;
    let before = answers(&mut client).await;
    client.run(sql).await;
    let (after, is_erasure) = (answers(&mut client).await, sql == ERASE);
    assert!(holds_secret(&template.data()));

    let kinds = 1 + setting("ASOFDB_FAILPOINTS_TWICE", 0) as i64;
    for round in 0.. {
        let (failpoint, mut server) = (round / kinds, copy_of(&template).await);
        let mut client = server.client().await;
        server.set_fault(Fault::Crash, failpoint);
        let is_acknowledged = client.try_run(sql).await.is_ok();
        let has_crashed = server.heal();
        assert!(is_acknowledged || has_crashed, "{sql} failed by itself");
        if round % 2 == 0 || !has_crashed {
            server.lose_power()
        } else {
            server.kill()
        }
        assert!(!(is_erasure && is_acknowledged && holds_secret(&server.data())), "failpoint {failpoint}");

        server.launch().await;
        let mut client = server.client().await;
        let found = answers(&mut client).await;
        assert!(found == after || (found == before && !is_acknowledged), "failpoint {failpoint}: {found:?}");
        if is_erasure && found == after {
            client.wait_for("SELECT bool_and(is_finished) FROM system.erasures", "true").await;
            assert!(!holds_secret(&server.data()), "failpoint {failpoint}");
        }
        client.run("CALL system.publish()").await;
        assert_eq!(client.run("CALL system.verify()").await[0][4], "[]", "failpoint {failpoint}");
        if !has_crashed {
            return failpoint;
        }
    }
    unreachable!()
}

#[tokio::test(flavor = "multi_thread")]
async fn of_a_commit() {
    assert!(crash_at_each_failpoint(&[], INSERT).await >= 1);
    assert!(crash_at_each_failpoint(&[], LOAD).await >= 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_publishing() {
    assert!(crash_at_each_failpoint(&[INSERT], "CALL system.publish()").await >= 30);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_compaction() {
    assert!(crash_at_each_failpoint(&[], "CALL system.compact()").await >= 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_erasure() {
    assert!(crash_at_each_failpoint(&[], ERASE).await >= 50);
}

#[tokio::test(flavor = "multi_thread")]
async fn power_loss_drops_what_was_not_synced() {
    let mut server = copy_of(&prepared(&[]).await).await;
    std::fs::write(server.data().join("unsynced"), "x").unwrap();
    server.lose_power();
    assert!(!server.data().join("unsynced").exists() && server.data().join("catalog.db").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_go_on_while_the_disk_fails_and_writes_come_back() {
    let template = prepared(&[]).await;
    for (fault, cause) in [(Fault::Full, ["full", "No space"]), (Fault::Broken, ["I/O error", "Input/output error"])] {
        let mut server = copy_of(&template).await;
        let mut client = server.client().await;
        let before = answers(&mut client).await;
        server.set_fault(fault, 0);
        for sql in [INSERT, LOAD, "CALL system.compact()", ERASE, "CREATE TABLE other (id INT)"] {
            let refusal = client.refusal(sql).await;
            assert!(cause.iter().any(|cause| refusal.message().contains(cause)), "{sql}: {refusal}");
            assert_eq!(answers(&mut client).await, before, "{sql}");
        }
        server.heal();
        client.run(INSERT).await;
        server.lose_power();
        server.launch().await;
        let mut client = server.client().await;
        assert_eq!(client.run("SELECT count(*), max(_commit) FROM t").await, [["5", "6"]]);
        client.assert_verified().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_sync_is_an_unknown_outcome_that_is_settled_before_the_next_commit() {
    let mut server = copy_of(&prepared(&[]).await).await;
    let mut client = server.client().await;
    server.set_fault(Fault::OneSyncFails, 0);
    let refusal = client.refusal(INSERT).await;
    assert!(refusal.code() == Code::Unknown && refusal.message().contains("may or may not"), "{refusal}");
    client.run("INSERT INTO t VALUES (6, 'e', 32)").await;
    let settled = answers(&mut client).await;
    server.lose_power();
    server.launch().await;
    assert_eq!(answers(&mut server.client().await).await, settled);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_starts_on_a_full_disk_and_can_be_backed_up_to_another() {
    let mut server = copy_of(&prepared(&[INSERT]).await).await;
    let before = answers(&mut server.client().await).await;
    server.stop().await;
    server.set_fault(Fault::Full, 0);
    server.launch().await;
    let mut client = server.client().await;
    assert_eq!(answers(&mut client).await, before);
    assert!(client.refusal("INSERT INTO t VALUES (6, 'e', 32)").await.message().contains("full"));

    let mut backup = Server::unstarted(&[]);
    let mut command = std::process::Command::new(binary());
    command.args(["backup", "--token", TOKEN, "--url", &format!("grpc://{}", server.address())]).arg(backup.data());
    assert!(command.status().unwrap().success());
    backup.launch().await;
    assert_eq!(answers(&mut backup.client().await).await, before);

    server.heal();
    client.run("INSERT INTO t VALUES (6, 'e', 32)").await;
    client.assert_verified().await;
}
