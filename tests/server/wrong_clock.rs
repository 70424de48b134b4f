//! A machine whose clock is a year ahead for a while.

use crate::harness::{Client, Server, eventually};

const YEAR_SECONDS: i64 = 365 * 86_400;

async fn started() -> (Server, Client, String) {
    let mut server = Server::on_test_disk(&[]);
    server.launch().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t AS SELECT 1 AS n").await;
    let token = client.value("CREATE MODULE billing VALID UNTIL now() + INTERVAL '30 days'").await;
    (server, client, token)
}

fn true_time() -> String {
    chrono::Utc::now().to_rfc3339()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_jump_ahead_is_not_followed() {
    let (server, mut client, token) = started().await;
    server.set_clock_offset(YEAR_SECONDS);
    client.run("INSERT INTO t VALUES (2)").await;
    assert_eq!(server.client_with(&token).await.value("SELECT 1").await, "1");
    eventually("the log to tell", || server.log().contains("clock has jumped ahead")).await;
    assert!(server.health().contains("clock has jumped ahead"));

    server.set_clock_offset(0);
    assert_eq!(client.value(&format!("AS OF '{}' SELECT count(*) FROM t", true_time())).await, "2");
    assert_eq!(server.health(), "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_that_are_stamped_ahead_make_the_times_that_would_mislead_errors() {
    let (mut server, mut client, token) = started().await;
    let early = client.value("SELECT committed_at FROM system.commits WHERE commit = 1").await;
    server.kill();
    server.set_clock_offset(YEAR_SECONDS);
    server.launch().await;
    server.client().await.run("INSERT INTO t VALUES (2)").await;
    server.set_clock_offset(0);

    for _ in 0..2 {
        let mut client = server.client().await;
        let refusal = client.refusal(&format!("AS OF '{}' SELECT count(*) FROM t", true_time())).await;
        assert!(refusal.message().contains("Commit 3 is stamped"), "{refusal}");
        for (point, count) in [(format!("'{early}'"), "1"), ("VERSION 3".to_owned(), "2"), ("now()".to_owned(), "2")] {
            assert_eq!(client.value(&format!("AS OF {point} SELECT count(*) FROM t")).await, count);
        }
        assert_eq!(server.client_with(&token).await.value("SELECT 1").await, "1");
        assert!(server.health().contains("Commit times are ahead"));
        eventually("the log to tell", || server.log().contains("Commit times are ahead")).await;
        server.crash_and_restart().await;
    }
}
