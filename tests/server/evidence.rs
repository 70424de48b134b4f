//! Receipts, citing them, and what the evidence shows later.

use futures::TryStreamExt;
use tonic::Code;

use crate::harness::{Rows, Server, eventually};
use crate::proposals::{OWED, Office, PROPOSE, assert_refused};
use crate::subscription::Subscriber;

const VERDICTS: &str = "SELECT row_count, reproduced, changed_since, erased FROM evidence(1) ORDER BY position";

fn has_uncited_rows(server: &Server) -> bool {
    let mut files = server.data().join("spill").read_dir().unwrap();
    files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("reads-"))
}

fn citing(ids: &str) -> String {
    format!("CALL system.propose('release', 'order', evidence => [{ids}])")
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rows_that_were_sent_outlast_commits_a_replace_compaction_and_a_crash() {
    for server in [Server::start().await, Server::start_shrunk().await] {
        let mut office = Office::open(server).await;
        office.admin.run("CREATE VIEW large AS SELECT * FROM balance WHERE owed > 50").await;
        office.admin.run("GRANT SELECT ON large TO scout").await;
        office.admin.run("CALL system.create_tag('before')").await;
        office.agent.run("SET TIME ZONE 'Asia/Kolkata'").await;
        // Each with whether a later invoice or time changes it. That says nothing of a read of the past.
        let reads = [
            (OWED, "true"),
            ("SELECT * FROM large", "true"),
            ("SELECT customer, now(), [customer, NULL], {n: 1.50} FROM balance ORDER BY 1", "true"),
            ("SELECT * FROM invoices i JOIN balance b ON i.customer = b.customer ORDER BY amount", "true"),
            ("SELECT * FROM balance WHERE customer = 'nobody'", "false"),
            ("SELECT * FROM balance VERSION AS OF 'before' ORDER BY 1", "NULL"),
            ("AS OF VERSION current_commit() - 1 SELECT count(*) FROM changes('invoices')", "NULL"),
            ("SELECT * FROM changes('balance')", "NULL"),
            ("SELECT count(*) FROM system.commits", "NULL"),
            ("SELECT max(commit) FROM system.commits, balance WHERE customer = 'birch'", "false"),
        ];
        let (mut sent, mut ids) = (Vec::new(), Vec::new());
        for (sql, _) in reads {
            sent.push(office.agent.run(sql).await);
            ids.push(office.agent.value("SELECT last_read_id()").await);
        }
        office.agent.run(&citing(&ids.join(", "))).await;

        for sql in [
            "INSERT INTO invoices VALUES ('acme', 7)",
            "CREATE OR REPLACE VIEW large AS SELECT customer FROM balance WHERE owed > 5000",
            "CREATE OR REPLACE STATE TABLE balance PRIMARY KEY (customer) AS SELECT customer, CAST(amount AS DECIMAL(22,2)) AS owed FROM invoices",
            "CALL system.compact()",
            "CALL system.create_tag('after')",
            "DROP AGENT scout",
        ] {
            office.admin.run(sql).await;
        }
        office.server.crash_and_restart().await;
        office.connect().await;
        office.anna.run("SET TIME ZONE 'Asia/Kolkata'").await;
        let verdicts = office.anna.run(VERDICTS).await;
        assert_eq!(verdicts.len(), reads.len());
        for (position, ((sql, has_changed), (rows, verdict))) in (1..).zip(reads.iter().zip(sent.iter().zip(verdicts)))
        {
            assert_eq!(&office.anna.run(&format!("SELECT * FROM evidence_rows(1, {position})")).await, rows, "{sql}");
            assert_eq!(verdict, [&rows.len().to_string(), "true", has_changed, "false"], "{sql}");
        }
        assert_eq!(office.admin.value("SELECT owed FROM evidence_rows_now(1, 1)").await, "7.00");
        assert_eq!(office.admin.value("AS OF VERSION 'after' SELECT count(*) FROM system.reads").await, "10");
        assert_refused(&mut office.anna, "FROM evidence_rows(1, 11)", Code::NotFound, "cites 10 reads").await;
        office.server.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_cannot_forge_or_borrow_evidence() {
    let mut office = Office::open(Server::start().await).await;
    let mut rival = office.server.principal("AGENT rival").await;
    office.agent.run(OWED).await;
    let read = office.agent.value("SELECT last_read_id()").await;
    assert_refused(&mut rival, &citing(&read), Code::FailedPrecondition, "cannot be cited").await;
    assert_refused(&mut office.anna, &citing(&read), Code::FailedPrecondition, "cannot be cited").await;
    assert_refused(&mut office.agent, &citing("999"), Code::FailedPrecondition, "cannot be cited").await;

    let unfetched = office.agent.0.execute(OWED.into(), None).await.unwrap();
    let id = serde_json::from_slice::<serde_json::Value>(&unfetched.app_metadata).unwrap()["read_id"].to_string();
    assert_eq!(unfetched.clone().try_decode_schema().unwrap().metadata["read_id"], id);
    assert_refused(&mut office.agent, &citing(&id), Code::FailedPrecondition, "cannot be cited").await;

    // Another connection's reads are cited only by name, and a proposal uses up those of its own.
    let mut second = office.another_agent_connection().await;
    assert_refused(&mut second, PROPOSE, Code::InvalidArgument, "evidence => []").await;
    second.run(&citing(&read)).await;
    office.agent.run(PROPOSE).await;
    let another = "CALL system.propose('release', 'another order')";
    assert_refused(&mut office.agent, another, Code::InvalidArgument, "has read nothing").await;
    assert_eq!(
        office.admin.run("SELECT unnest(read_ids) FROM system.proposals").await.concat(),
        [read.clone(), read.clone()]
    );

    office.server.crash_and_restart().await;
    office.connect().await;
    assert!(!has_uncited_rows(&office.server));
    office.anna.run("CALL system.reject(1)").await;
    assert_refused(&mut office.agent, &citing(&read), Code::FailedPrecondition, "Read again").await;
    office.agent.run(OWED).await;
    assert!(office.agent.value("SELECT last_read_id()").await.parse::<i64>().unwrap() > id.parse().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_can_be_cited_only_for_a_while() {
    let mut office = Office::open(Server::start_with(&[("ASOFDB_LIMIT", "citable-time=3s")]).await).await;
    office.agent.run(OWED).await;
    assert!(has_uncited_rows(&office.server));
    eventually("the rows to be let go", || !has_uncited_rows(&office.server)).await;
    assert_refused(&mut office.agent, PROPOSE, Code::FailedPrecondition, "Read again").await;
    assert_eq!(office.propose(OWED, "").await, "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_leaves_a_receipt_even_if_it_fails_or_is_abandoned() {
    let mut office = Office::open(Server::start().await).await;
    office.agent.refusal("SELECT CAST(customer AS INT) FROM balance").await;
    let endless = office.agent.0.execute("SELECT value FROM balance, range(100000000000)".into(), None).await.unwrap();
    office.agent.0.do_get(endless.endpoint[0].ticket.clone().unwrap()).await.unwrap().try_next().await.unwrap();
    office.admin.wait_for("SELECT count(*) FROM system.reads", "2").await;
    for order in ["ASC", "DESC"] {
        office.agent.run(&format!("SELECT * FROM balance ORDER BY customer {order}")).await;
    }
    office.agent.run("SELECT customer, owed + 1 FROM balance").await;
    office.admin.run(OWED).await;
    office.server.stop().await;

    office.server.launch().await;
    office.connect().await;
    let receipts =
        "SELECT actor, row_count > 0, is_cut, count(*) OVER (PARTITION BY digest) FROM system.reads ORDER BY read_id";
    let receipts: Vec<String> = office.admin.run(receipts).await.iter().map(|row| row.join(" ")).collect();
    assert_eq!(
        receipts,
        ["scout false true 1", "scout true true 1", "scout true false 2", "scout true false 2", "scout true false 1"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_read_keeps_its_rows_even_if_it_would_not_give_them_again() {
    let mut office = Office::open(Server::start().await).await.with_open_books().await;
    for rows in ["owed + value AS n FROM balance, range(5001)", "random() FROM balance, range(5001)"] {
        office.agent.run(&format!("SELECT {rows}")).await;
    }
    office.agent.run(PROPOSE).await;
    let verdicts = [["10002", "true", "false", "false"], ["10002", "false", "false", "false"]];
    assert_eq!(office.anna.run(VERDICTS).await, verdicts);
    office.admin.run("INSERT INTO invoices VALUES ('acme', 7)").await;
    assert_eq!(office.anna.run("SELECT count(*), max(n) FROM evidence_rows(1, 1)").await, [["10002", "5100.00"]]);
    assert_eq!(office.anna.value("SELECT count(*) FROM evidence_rows(1, 2)").await, "10002");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_delivery_of_a_subscription_is_a_read_of_the_past() {
    let mut office = Office::open(Server::start().await).await.with_open_books().await;
    let mut subscriber = Subscriber::of(
        &mut office.agent,
        "SUBSCRIBE SELECT owed FROM changes('balance', current_commit()) WHERE _kind = '+U'",
    )
    .await;
    let mut sent = Vec::<Rows>::new();
    for amount in [1, 2] {
        office.admin.run(&format!("INSERT INTO invoices VALUES ('acme', {amount}), ('birch', 1)")).await;
        sent.push(
            subscriber.through(office.admin.value("SELECT max(_commit) FROM invoices").await.parse().unwrap()).await,
        );
    }
    office.agent.run(PROPOSE).await;
    office.admin.run("INSERT INTO invoices VALUES ('acme', 4)").await;
    assert_eq!(office.anna.run(VERDICTS).await, [["2", "true", "NULL", "false"]; 2]);
    assert_eq!(sent[1], [["103.00"], ["7.00"]]);
    assert_eq!(office.anna.run("FROM evidence_rows(1, 2)").await, sent[1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn evidence_needs_select_on_what_was_read_or_approve() {
    let mut office = Office::open(Server::start().await).await;
    let (mut auditor, mut rival) =
        (office.server.principal("PERSON auditor").await, office.server.principal("AGENT rival").await);
    office.agent.run(OWED).await;
    office.propose("SELECT count(*) FROM invoices", ", evidence => [last_read_id() - 1, last_read_id()]").await;
    office.admin.run("GRANT SELECT ON balance TO auditor, rival").await;

    assert_eq!(auditor.value("FROM evidence_rows(1, 1)").await, "100.00");
    for sql in
        ["FROM evidence(1)", "FROM evidence_rows(1, 2)", "FROM evidence_rows_now(1, 2)", "FROM check_proposal(1)"]
    {
        for client in [&mut auditor, &mut rival, &mut office.billing] {
            assert_eq!(client.refusal(sql).await.code(), Code::PermissionDenied, "{sql}");
        }
        office.anna.run(sql).await;
        office.agent.run(sql).await;
    }
    assert_eq!(rival.refusal("FROM evidence_rows(1, 1)").await.code(), Code::PermissionDenied);
    office.anna.run("CALL system.reject(1)").await;
    assert_eq!(office.anna.value("FROM evidence_rows(1, 2)").await, "2");
    assert_refused(&mut office.anna, "FROM evidence_rows_now(1, 2)", Code::PermissionDenied, "while it is open").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_order_of_files_changes_no_verdict_and_no_row() {
    let mut office = Office::open(Server::start().await).await;
    office.admin.run("BEGIN; CREATE TABLE big (id BIGINT, f DOUBLE); GRANT SELECT ON big TO scout; COMMIT").await;
    for start in [0, 8000, 16000] {
        office.admin.run("CALL system.publish()").await;
        office
            .admin
            .run(&format!("INSERT INTO big SELECT value, 1 / (value + 7e0) FROM range({start}, {start} + 8000)"))
            .await;
    }
    for sql in [
        "SELECT id % 3, sum(f) FROM big WHERE id >= 0 GROUP BY 1",
        "SELECT * FROM big WHERE id >= 0 LIMIT 5",
        "FROM system.queries",
    ] {
        office.agent.run(sql).await;
    }
    office.agent.run(PROPOSE).await;
    let mut sent = office.agent.run("SELECT id FROM big WHERE id >= 0 LIMIT 11000").await;
    sent.sort();
    office.agent.run(&citing("last_read_id()")).await;

    office.admin.run("INSERT INTO big VALUES (-1, 0)").await;
    let verdicts = "SELECT reproduced, changed_since FROM evidence(1) ORDER BY position";
    for round in 0..6 {
        assert_eq!(office.anna.run(verdicts).await, [["true", "false"], ["true", "false"], ["NULL", "NULL"]]);
        let mut rows = office.anna.run("FROM evidence_rows(2, 1)").await;
        rows.sort();
        assert!(rows == sent, "other rows than were sent");
        if round == 2 {
            office.admin.run("CALL system.compact()").await;
        }
    }
    office.admin.run("INSERT INTO big VALUES (0, 1e-9)").await;
    assert_eq!(office.anna.run(verdicts).await[..2], [["true", "true"], ["true", "false"]]);
}
