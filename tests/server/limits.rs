//! Runaway statements and clients, and the limits that stop them.

use futures::TryStreamExt;
use futures::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tonic::Code;

use crate::harness::{Client, Server, TOKEN, status};
use crate::subscription::Subscriber;

/// The second gives no row for minutes, and the third reads no table.
const ENDLESS: [&str; 3] = [
    "SELECT max(a.value - b.value) FROM range(100000) a, range(100000000000) b",
    "SELECT count(*) FROM range(200000) a JOIN range(100000000000) b ON (a.value + b.value) % 2 = 3",
    "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r",
];
const OTHERS: &str = "SELECT count(*) FROM system.queries WHERE sql NOT LIKE '%system.queries%'";

#[tokio::test(flavor = "multi_thread")]
async fn endless_queries_are_stopped_by_time_by_an_admin_or_by_leaving_while_others_go_on() {
    let server = Server::start_with(&[("ASOFDB_LIMIT", "agent-run-time=2s")]).await;
    let mut admin = server.client().await;
    admin.run("CREATE TABLE t AS SELECT value AS k FROM range(100)").await;
    admin.run("CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT * FROM t").await;
    let (agent, person) = (server.principal("AGENT scout").await, server.principal("PERSON anna").await);
    for (number, sql) in ENDLESS.into_iter().enumerate() {
        let start = |client: &Client| {
            let mut client = client.clone();
            tokio::spawn(async move { client.refusal(sql).await.code() })
        };
        let (cancelled, abandoned) = (start(&person), start(&admin));
        admin.wait_for(&format!("{OTHERS} AND elapsed_seconds > 1"), "2").await;
        let timed = start(&agent);
        for key in (100 + number..110).step_by(3) {
            admin.run(&format!("INSERT INTO t VALUES ({key})")).await;
            assert_eq!(admin.value(&format!("SELECT k FROM s WHERE k = {key}")).await, key.to_string());
        }
        let id = admin.value("SELECT query_id FROM system.queries WHERE actor = 'anna'").await;
        assert_eq!(admin.run(&format!("CALL system.cancel({id})")).await, [[&id, "anna"]]);
        abandoned.abort();
        let codes: Vec<Code> = join_all([timed, cancelled]).await.into_iter().map(Result::unwrap).collect();
        assert_eq!(codes, [Code::DeadlineExceeded, Code::Cancelled], "{sql}");
        admin.wait_for(OTHERS, "0").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_at_its_limits_takes_nothing_from_others() {
    let limits = "agent-queries=1,agent-handles=3,agent-subscriptions=1,agent-connections=2,agent-query-memory=1MiB,agent-run-time=10min";
    let server = Server::start_with(&[("ASOFDB_LIMIT", limits)]).await;
    let mut admin = server.client().await;
    admin.run("CREATE TABLE t AS SELECT value AS n FROM range(300000)").await;
    let token = admin.value("CREATE AGENT scout").await;
    admin.run("GRANT SELECT ON t TO scout").await;
    let mut scout = server.client_with(&token).await;

    let join = "SELECT count(*) FROM t a JOIN t b USING (n)";
    assert_eq!(
        (scout.refusal(join).await.code(), admin.value(join).await.as_str()),
        (Code::ResourceExhausted, "300000")
    );
    let deep = format!("SELECT count(*) FROM t WHERE n = 1{}", " OR n = 0".repeat(400));
    assert_eq!((scout.refusal(&deep).await.code(), admin.value(&deep).await.as_str()), (Code::ResourceExhausted, "2"));
    // A list counts for the memory that it takes, and not for the depth of its statement.
    let list = (0..10_000).map(|number| format!("({number})")).collect::<Vec<_>>().join(", ");
    let roomy = Server::start().await;
    let mut other = roomy.principal("AGENT other").await;
    for sql in [
        format!("SELECT count(*) FROM range(30000) WHERE value IN ({list})"),
        format!("SELECT count(*) FROM (VALUES {list})"),
    ] {
        assert_eq!(
            (other.value(&sql).await.as_str(), scout.refusal(&sql).await.code()),
            ("10000", Code::ResourceExhausted)
        );
    }

    let (mut own, mut prepared) = (admin.0.prepare("SELECT 1".into(), None).await.unwrap(), Vec::new());
    for _ in 0..5 {
        prepared.push(scout.0.prepare("SELECT 1".into(), None).await.unwrap());
    }
    assert_eq!(status(prepared[0].execute().await.unwrap_err()).code(), Code::NotFound);
    assert!(prepared[4].execute().await.is_ok() && own.execute().await.is_ok());

    let follow = "SUBSCRIBE SELECT * FROM changes('t', 1)";
    let subscriber = Subscriber::of(&mut scout, follow).await;
    assert_eq!(scout.refusal(follow).await.code(), Code::ResourceExhausted);
    drop(subscriber);
    let mut second = server.client_with(&token).await;
    second.run("SELECT 1").await;
    assert!(server.client_with(&token).await.refusal("SELECT 1").await.message().contains("has 2 connections"));

    // A result that is not read keeps its turn, and the next statement waits for it.
    let info = scout.0.execute("FROM range(1000000000000)".into(), None).await.unwrap();
    let mut unread = scout.0.do_get(info.endpoint[0].ticket.clone().unwrap()).await.unwrap();
    unread.try_next().await.unwrap();
    let waiting = tokio::spawn(async move { second.value("SELECT 7").await });
    admin.wait_for("SELECT count(*) FROM system.queries WHERE state = 'waiting'", "1").await;
    drop(unread);
    assert_eq!(waiting.await.unwrap(), "7");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_left_open_expires() {
    let server =
        Server::start_with(&[("ASOFDB_LIMIT", "ticket-age=3s,handle-idle=3s,login-time=4s,server-connections=3")])
            .await;
    let mut admin = server.client().await;
    let ticket = admin.0.execute("SELECT 1".into(), None).await.unwrap();
    let mut prepared = admin.0.prepare("SELECT 1".into(), None).await.unwrap();
    let mut handshaken = server.client().await;
    handshaken.0.handshake("", TOKEN).await.unwrap();

    // The first never logs in. For the second there is no room, so it gets no greeting.
    let (mut silent, mut greeting) = (TcpStream::connect(server.address()).await.unwrap(), Vec::new());
    assert_eq!(TcpStream::connect(server.address()).await.unwrap().read_to_end(&mut greeting).await.unwrap(), 0);
    assert!(silent.read_to_end(&mut greeting).await.unwrap() > 0);

    assert_eq!(admin.fetch(ticket).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(status(prepared.execute().await.unwrap_err()).code(), Code::NotFound);
    assert_eq!(handshaken.refusal("SELECT 1").await.code(), Code::Unauthenticated);
    assert_eq!(admin.value("SELECT value FROM system.limits WHERE name = 'login-time'").await, "4.0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_statement_cannot_make_the_server_plan_or_hold_without_end() {
    let server = Server::start_with(&[("ASOFDB_LIMIT", "agent-query-memory=12MiB")]).await;
    let mut scout = server.principal("AGENT scout").await;
    let doubled = |links: usize| {
        let chain: String = (1..=links).map(|n| format!(", c{n} AS (FROM c{0} UNION ALL FROM c{0})", n - 1)).collect();
        format!("WITH c0 AS (SELECT 1 AS x){chain} SELECT count(*) FROM c{links}")
    };
    assert_eq!(scout.value(&doubled(4)).await, "16");
    assert_eq!(scout.refusal(&doubled(80)).await.code(), Code::ResourceExhausted);

    let large = "SELECT repeat('x', 5000000)";
    let first = scout.0.execute(large.into(), None).await.unwrap();
    scout.0.execute(large.into(), None).await.unwrap();
    assert_eq!(scout.refusal(large).await.code(), Code::ResourceExhausted);
    drop(scout.0.do_get(first.endpoint[0].ticket.clone().unwrap()).await.unwrap());
    server.client().await.wait_for(OTHERS, "0").await;
    scout.0.execute(large.into(), None).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_right_ends_tickets_whose_rows_are_ready() {
    let server = Server::start().await;
    let (mut admin, mut anna) = (server.client().await, server.principal("PERSON anna VALID UNTIL '2999-01-01'").await);
    admin.run("BEGIN; CREATE TABLE t (n INT); GRANT SELECT ON t TO anna; COMMIT").await;
    let ticket = anna.0.execute("SHOW CREATE TABLE t".into(), None).await.unwrap();
    admin.run("REVOKE SELECT ON t FROM anna").await;
    assert_eq!(anna.fetch(ticket).await.unwrap_err().code(), Code::PermissionDenied);

    admin.run("ALTER PERSON anna ROTATE TOKEN").await;
    assert_eq!(
        admin.value("SELECT valid_until FROM system.principals WHERE name = 'anna'").await,
        "2999-01-01T00:00:00Z"
    );
}
