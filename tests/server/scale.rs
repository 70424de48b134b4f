//! Work that must follow the question, not the size of the data.

use crate::harness::Server;

#[tokio::test(flavor = "multi_thread")]
async fn state_far_larger_than_its_buffers_is_built_and_read_in_the_least_memory() {
    let mut server = Server::start_with(&[("ASOFDB_MEMORY", "64MiB")]).await;
    let mut client = server.client().await;
    client.run("CREATE TABLE events (k BIGINT, n BIGINT, note VARCHAR)").await;
    let sum = "WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum')";
    client.run(&format!("CREATE STATE TABLE totals PRIMARY KEY (k) {sum} AS SELECT * FROM events")).await;
    // Each commit has every key twice, and is merged in several chunks.
    for _ in 0..6 {
        client.run("INSERT INTO events SELECT value * 7919 % 40000, 1, repeat('x', 40) FROM range(80000)").await;
    }
    for _ in 0..2 {
        for commit in 3..=8 {
            let each = ((commit - 2) * 2).to_string();
            let scan = format!("SELECT count(*), min(n), max(n) FROM totals VERSION AS OF {commit}");
            assert_eq!(client.run(&scan).await, [["40000", &each, &each]]);
        }
        let lookup = "SELECT count(*) FROM events e JOIN totals VERSION AS OF e._commit t USING (k)
                      WHERE e._seq % 97 = 0 AND t.n = (e._commit - 2) * 2";
        assert_eq!(client.value(lookup).await, "4950");
        client.run("CALL system.publish()").await;
        server.crash_and_restart().await;
        client = server.client().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_reads_only_its_own_blocks_and_a_scan_only_its_own_files() {
    let mut server = Server::start().await;
    let mut client = server.client().await;
    for start in [0, 100_000] {
        client.run("CREATE TABLE IF NOT EXISTS events (k BIGINT, n BIGINT, unused VARCHAR)").await;
        client
            .run(&format!(
                "INSERT INTO events SELECT value, -value, md5(value::VARCHAR) FROM range({start}, {start} + 100000)"
            ))
            .await;
    }
    client.run("CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT * FROM events").await;
    client.run("CALL system.publish()").await;
    server.crash_and_restart().await;
    let mut client = server.client().await;

    let sql =
        "EXPLAIN ANALYZE SELECT s.n FROM events e JOIN s VERSION AS OF e._commit USING (k) WHERE e.k IN (5, 50000)";
    let plan = client.run(sql).await.concat().concat();
    // Of two files, one is opened.
    for expected in ["LookupJoinExec", "keys_asked=2]", "row_groups_read=1]"] {
        assert!(plan.contains(expected), "{expected} is not in {plan}");
    }
    assert_reads_little(&plan);
    for (node, sql) in [
        ("KeyReadExec", "SELECT n FROM s WHERE k IN (70000, 90000)"),
        ("LookupJoinExec", "SELECT s.n FROM events e JOIN s USING (k) WHERE e.n = -100000"),
        ("LookupJoinExec", "SELECT n FROM s RIGHT JOIN (VALUES (110000), (-1)) v(k) ON s.k = CAST(v.k AS INT)"),
        ("LookupJoinExec", "SELECT n FROM s WHERE k IN (SELECT * FROM range(120000, 120100))"),
        ("LookupJoinExec", "SELECT 1 FROM range(130000, 130009) WHERE EXISTS (SELECT 1 FROM s WHERE k = value)"),
    ] {
        let plan = client.run(&format!("EXPLAIN ANALYZE {sql}")).await.concat().concat();
        assert!(plan.contains(node), "{plan}");
        assert_reads_little(&plan);
    }
    let plan = client.run("EXPLAIN SELECT s.n FROM events e JOIN s USING (k)").await.concat().concat();
    assert!(plan.contains("HashJoinExec"), "{plan}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_does_no_more_than_its_answer_needs() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE events AS SELECT value AS a, -value AS b FROM range(1000)").await;
    client.run("CREATE STATE TABLE s PRIMARY KEY (a, b) AS SELECT * FROM events").await;
    for _ in 0..40 {
        client.run("INSERT INTO events VALUES (0, 0)").await;
    }
    let pairs = Vec::from_iter((0..200).map(|key| format!("(a = {key} AND b = -{key})"))).join(" OR ");
    let twice =
        "WITH n AS (SELECT a, count(*) AS c FROM events GROUP BY a) SELECT c FROM n WHERE c = (SELECT max(c) FROM n)";
    let by_a = "WITH n AS (SELECT a, count(*) AS c FROM events GROUP BY a) SELECT count(x.c + y.c) FROM n x,";
    let last = client.value("SELECT count(*) FROM system.commits").await;
    let from_last = |back: i64| (last.parse::<i64>().unwrap() - back).to_string();
    for (sql, answer, node, shows) in [
        (format!("SELECT count(*) FROM s WHERE {pairs}"), "200".to_owned(), "KeyReadExec", "keys=200,"),
        (twice.to_owned(), "41".to_owned(), "SharedExec", ""),
        (format!("{by_a} n y WHERE x.a = 1 AND y.a = 2"), "1".to_owned(), "RegisterScanExec", "a@0 = 1 OR a@0 = 2"),
        (format!("{by_a} n y WHERE x.a = 1 AND y.a < 3"), "3".to_owned(), "SharedExec", ""),
        ("SELECT max(commit) FROM system.commits".to_owned(), last.clone(), "FilterExec", "(1/2)"),
        ("SELECT min(commit) FROM system.commits".to_owned(), "1".to_owned(), "FilterExec", "(1/2)"),
        (
            "SELECT c.commit AS n FROM system.commits c ORDER BY n DESC LIMIT 1 OFFSET 9".to_owned(),
            from_last(9),
            "FilterExec",
            "(10/11)",
        ),
    ] {
        assert_eq!(client.value(&sql).await, answer, "{sql}");
        let plan = client.run(&format!("EXPLAIN ANALYZE {sql}")).await.concat().concat();
        assert!(plan.lines().any(|line| line.contains(node) && line.contains(shows)), "{plan}");
    }
    let filtered = "SELECT commit FROM system.commits WHERE commit % 20 = 1 ORDER BY commit DESC LIMIT 2";
    assert_eq!(client.run(filtered).await, [["41"], ["21"]]);
}

fn assert_reads_little(plan: &str) {
    let metric = |name: &str| {
        let text = plan.split_once(name).unwrap().1.split([',', ']']).next().unwrap();
        let (number, unit) = text.split_once(' ').unwrap_or((text, ""));
        number.parse::<f64>().unwrap()
            * [("K", 1e3), ("M", 1e6)].iter().find(|(name, _)| *name == unit).map_or(1.0, |unit| unit.1)
    };
    let (read, all) = (metric("bytes_read="), metric("history_bytes="));
    assert!(read > 0.0 && read < all / 100.0, "{plan}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_merges_no_published_event_again() {
    let mut server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE events AS SELECT value AS k FROM range(10)").await;
    client.run("CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT * FROM events").await;
    client.run("INSERT INTO events VALUES (10)").await;
    client.run("CALL system.publish()").await;
    client.run("INSERT INTO events VALUES (11)").await;
    server.kill();
    // With the published events gone, any replay of them would fail.
    std::fs::remove_dir_all(server.data().join("warehouse/registers/1-events/data")).unwrap();
    server.launch().await;
    assert_eq!(server.client().await.value("SELECT count(*) FROM s").await, "12");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sort_larger_than_memory_spills_and_a_join_that_cannot_fails_alone() {
    let server = Server::start_with(&[("ASOFDB_MEMORY", "64MiB")]).await;
    let mut client = server.client().await;
    client
        .run("CREATE TABLE t AS SELECT value * 7919 % 1500000 AS a, value AS b, 0 AS c, 0 AS d FROM range(1500000)")
        .await;
    client.run("CREATE TABLE sorted AS SELECT * FROM t ORDER BY a").await;
    let refused = client.try_run("SELECT sum(x.b + y.b + x.c + y.c) FROM t x JOIN t y USING (a)").await.unwrap_err();
    assert_eq!(refused.code(), tonic::Code::ResourceExhausted, "{refused}");
    assert_eq!(client.value("SELECT count(*) FROM sorted WHERE a = _seq").await, "1500000");
}
