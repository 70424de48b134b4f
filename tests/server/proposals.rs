//! A proposal's life: who may see, decide and carry it out, and when.

use futures::future::join_all;
use tonic::Code;

use crate::harness::{Client, Rows, Server};
use crate::subscription::Subscriber;

pub(crate) const OWED: &str = "SELECT owed FROM balance WHERE customer = 'acme'";
pub(crate) const PROPOSE: &str =
    "CALL system.propose(kind => 'release', subject => 'order 1042', reason => 'within the limit')";

/// A database in which acme owes 100, and those who work with it.
pub(crate) struct Office {
    pub server: Server,
    tokens: Vec<String>,
    pub admin: Client,
    pub agent: Client,
    pub anna: Client,
    pub billing: Client,
}

impl Office {
    pub(crate) async fn open(server: Server) -> Self {
        let mut admin = server.client().await;
        admin.run("BEGIN; CREATE TABLE invoices (customer VARCHAR, amount DECIMAL(12,2)); CREATE TABLE released (id INT); COMMIT").await;
        admin
            .run(
                "CREATE STATE TABLE balance PRIMARY KEY (customer)
                 WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum')
                 AS SELECT customer, amount AS owed FROM invoices",
            )
            .await;
        admin.run("INSERT INTO invoices VALUES ('acme', 100), ('birch', 5)").await;
        let mut tokens = Vec::new();
        for principal in ["AGENT scout", "PERSON anna", "MODULE billing"] {
            tokens.push(admin.value(&format!("CREATE {principal}")).await);
        }
        admin.run("BEGIN; GRANT SELECT ON balance, invoices TO scout; GRANT APPROVE ON PROPOSAL 'release' TO anna;
                 GRANT CARRY_OUT ON PROPOSAL 'release' TO billing; GRANT INSERT ON released, invoices TO billing; COMMIT").await;
        let mut office =
            Self { server, tokens, agent: admin.clone(), anna: admin.clone(), billing: admin.clone(), admin };
        office.connect().await;
        office
    }

    pub(crate) async fn connect(&mut self) {
        self.admin = self.server.client().await;
        self.agent = self.another_agent_connection().await;
        self.anna = self.server.client_with(&self.tokens[1]).await;
        self.billing = self.server.client_with(&self.tokens[2]).await;
    }

    pub(crate) async fn another_agent_connection(&self) -> Client {
        self.server.client_with(&self.tokens[0]).await
    }

    /// Lets the approver see the reads that are cited by default.
    pub(crate) async fn with_open_books(mut self) -> Self {
        self.admin.run("GRANT SELECT ON balance, invoices TO anna").await;
        self
    }

    /// Reads, and proposes with any further arguments.
    pub(crate) async fn propose(&mut self, read: &str, more: &str) -> String {
        self.agent.run(read).await;
        // Each has its own rule, or it would count as a retry of the last.
        self.agent.value(&format!("{}, rule => last_read_id()::VARCHAR{more})", PROPOSE.trim_end_matches(')'))).await
    }

    async fn statuses(&mut self) -> Vec<String> {
        self.admin.run("SELECT status FROM system.inbox ORDER BY proposal_id").await.concat()
    }
}

pub(crate) async fn assert_refused(client: &mut Client, sql: &str, code: Code, words: &str) {
    let error = client.refusal(sql).await;
    assert!(error.code() == code && error.message().contains(words), "{sql}\n{error}");
}

fn carry_out(id: &str) -> String {
    format!("BEGIN; CALL system.carry_out(proposal_id => {id}); INSERT INTO released VALUES ({id}); COMMIT")
}

#[tokio::test(flavor = "multi_thread")]
async fn from_read_to_carrying_out_and_the_trail_travels_and_streams() {
    let mut office = Office::open(Server::start().await).await;
    let mut subscriber =
        Subscriber::of(&mut office.anna, "SUBSCRIBE SELECT status FROM changes('system.inbox', 0) WHERE _kind <> '-U'")
            .await;
    assert_eq!(office.propose(OWED, ", payload => '{}', risk => 'low'").await, "1");
    assert_refused(&mut office.billing, &carry_out("1"), Code::FailedPrecondition, "only an approved one").await;
    let decided = office.anna.run("CALL system.approve(proposal_id => 1, note => 'checked')").await.concat().remove(2);
    office.billing.run(&carry_out("1")).await;
    assert_refused(&mut office.billing, &carry_out("1"), Code::FailedPrecondition, "carried out already").await;
    assert_refused(&mut office.anna, "CALL system.reject(1)", Code::FailedPrecondition, "approved by anna already")
        .await;

    let released = office.admin.value("SELECT max(_commit) FROM released").await;
    assert_eq!(subscriber.through(released.parse().unwrap()).await.concat(), ["open", "approved", "approved"]);
    office.server.crash_and_restart().await;
    office.connect().await;
    let log = "SELECT proposer, decision, decided_by, note, proposed_at < decided_at, carried_out_commit FROM system.decision_log";
    assert_eq!(office.anna.run(log).await, [["scout", "approved", "anna", "checked", "true", &released]]);
    assert_eq!(
        office.anna.value(&format!("SELECT status FROM system.inbox VERSION AS OF {decided} - 1")).await,
        "open"
    );
    assert_eq!(office.propose(OWED, "").await, "2");
    office.server.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nobody_writes_the_trail_or_decides_their_own_proposal() {
    let mut office = Office::open(Server::start().await).await;
    office.propose(OWED, "").await;
    for sql in ["CALL system.approve(1)", "CALL system.reject(1)", "CALL system.carry_out(1)", &carry_out("1")] {
        assert_refused(&mut office.agent, sql, Code::PermissionDenied, "is an agent").await;
    }
    assert_refused(&mut office.billing, PROPOSE, Code::PermissionDenied, "is a module").await;
    assert_refused(
        &mut office.admin,
        "GRANT APPROVE ON PROPOSAL 'release' TO scout",
        Code::InvalidArgument,
        "no agent",
    )
    .await;
    for sql in [
        "INSERT INTO system.decisions (proposal_id, decision) VALUES (1, 'approved')",
        "INSERT INTO system.reads (read_id) VALUES (99)",
        "DROP TABLE system.carry_outs",
        "DROP TABLE system.kept_reads",
        "CREATE OR REPLACE VIEW system.decision_log AS SELECT 1 AS n",
        "CREATE OR REPLACE STATE TABLE system.inbox PRIMARY KEY (id) AS SELECT * FROM released",
        "COMMENT ON TABLE system.inbox IS 'mine'",
    ] {
        assert_refused(&mut office.admin, sql, Code::InvalidArgument, "server").await;
    }
    assert_refused(
        &mut office.admin,
        "GRANT INSERT ON SCHEMA system TO billing",
        Code::InvalidArgument,
        "does not apply",
    )
    .await;

    assert_refused(&mut office.anna, PROPOSE, Code::InvalidArgument, "evidence => []").await;
    assert_eq!(office.anna.value("CALL system.propose('release', 'mine', evidence => [])").await, "2");
    assert_refused(&mut office.anna, "CALL system.approve(2)", Code::PermissionDenied, "another person").await;
    assert_eq!(office.statuses().await, ["open", "open"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_sees_only_its_own_part_of_the_trail() {
    let mut office = Office::open(Server::start().await).await;
    let mut rival = office.server.principal("AGENT rival").await;
    let mut auditor = office.server.principal("PERSON auditor").await;
    office.propose(OWED, "").await;
    office.anna.run("CALL system.approve(1)").await;
    rival.run("CALL system.propose('other', 'secret', evidence => [])").await;

    let subjects = async |client: &mut Client| {
        let mut all = Vec::new();
        for from in [
            "system.proposals",
            "system.decision_log",
            "changes('system.proposals')",
            "system.inbox FOR SYSTEM_TIME ALL",
        ] {
            all.push(client.run(&format!("SELECT DISTINCT subject FROM {from} ORDER BY 1")).await.concat().join(", "));
        }
        all.dedup();
        all
    };
    for client in [&mut office.agent, &mut office.anna, &mut office.billing] {
        assert_eq!(subjects(client).await, ["order 1042"]);
    }
    assert_eq!(
        (subjects(&mut rival).await, subjects(&mut auditor).await),
        (vec!["secret".to_owned()], vec![String::new()])
    );
    assert_eq!(
        rival
            .run("SELECT * FROM system.reads WHERE actor <> 'rival' UNION ALL BY NAME SELECT * FROM system.decisions")
            .await,
        Rows::new()
    );
    // The cast would fail on a hidden row, and quote it.
    assert_eq!(auditor.value("SELECT count(*) FROM system.proposals WHERE CAST(subject AS INT) = 1").await, "0");
    assert_refused(&mut rival, "CALL system.withdraw(1)", Code::PermissionDenied, "There is no proposal 1").await;
    assert_refused(&mut rival, "EXPLAIN ANALYZE SELECT * FROM system.inbox", Code::PermissionDenied, "hidden").await;
    assert_refused(
        &mut rival,
        "FROM range(3) JOIN system.inbox VERSION AS OF value ON proposal_id = value",
        Code::PermissionDenied,
        "lookup",
    )
    .await;
    assert_refused(&mut office.admin, "GRANT SELECT ON system.inbox TO rival", Code::InvalidArgument, "only its own")
        .await;

    office.admin.run("GRANT SELECT ON SCHEMA system TO auditor").await;
    assert_eq!(subjects(&mut auditor).await, ["order 1042, secret"]);
    assert_eq!(auditor.refusal("FROM system.kept_reads").await.code(), Code::NotFound);
    office.admin.run("DROP AGENT rival").await;
    assert_eq!(subjects(&mut office.server.principal("AGENT rival").await).await, [""]);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_those_who_act_at_once_one_wins() {
    let mut office = Office::open(Server::start().await).await;
    let race = async |clients: [&Client; 2], statements: [String; 2]| {
        let attempts = (0..8).map(|turn| {
            let (mut client, sql) = (clients[turn % 2].clone(), statements[turn % 2].clone());
            tokio::spawn(async move { client.try_run(&sql).await.map_err(|error| error.code()) })
        });
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(attempts).await.into_iter().map(Result::unwrap).partition(Result::is_ok);
        assert!(lost.iter().all(|outcome| *outcome == Err(Code::FailedPrecondition)), "{lost:?}");
        won.into_iter().flatten().flatten().collect::<Rows>()
    };
    let proposing = "CALL system.propose('release', 'same', evidence => [])".to_owned();
    assert_eq!(race([&office.agent; 2], [proposing.clone(), proposing]).await.concat(), ["1"; 8]);
    let each = (2..=8).map(|number| {
        let mut agent = office.agent.clone();
        async move { agent.value(&format!("CALL system.propose('release', '{number}', evidence => [])")).await }
    });
    let mut ids = [vec!["1".to_owned()], join_all(each).await].concat();
    ids.sort();
    assert_eq!(ids, ["1", "2", "3", "4", "5", "6", "7", "8"]);
    for id in &ids[..4] {
        let won = race(
            [&office.anna, &office.admin],
            [format!("CALL system.approve({id})"), format!("CALL system.reject({id})")],
        )
        .await;
        let decisions = office
            .admin
            .run(&format!("SELECT proposal_id, decision, _commit FROM system.decisions WHERE proposal_id = {id}"))
            .await;
        assert_eq!((won.len(), won), (1, decisions));
    }
    for id in &ids[4..] {
        office.anna.run(&format!("CALL system.approve({id})")).await;
        race([&office.billing, &office.admin], [carry_out(id), carry_out(id)]).await;
    }
    assert_eq!(office.admin.run("SELECT id FROM released ORDER BY id").await.concat(), ids[4..]);
}

#[tokio::test(flavor = "multi_thread")]
async fn changed_evidence_stops_an_approval_and_holds_while_adds_a_check() {
    let mut office = Office::open(Server::start().await).await;
    let holds = ", holds_while => 'SELECT owed < 500 FROM balance WHERE customer IN (''acme'')'";
    for more in ["", "", holds, holds, holds] {
        office.propose(OWED, more).await;
    }
    office.admin.run("INSERT INTO invoices VALUES ('birch', 1)").await;
    office.anna.run("CALL system.approve(1)").await;
    office.admin.run("INSERT INTO invoices VALUES ('acme', 1)").await;
    assert_refused(&mut office.anna, "CALL system.approve(2)", Code::FailedPrecondition, "has changed").await;
    office.anna.run("CALL system.approve(2, accept_changed => true)").await;
    assert_eq!(office.anna.run("SELECT holds, changed_since FROM check_proposal(3)").await, [["true", "true"]]);
    assert_refused(&mut office.anna, "CALL system.approve(3)", Code::FailedPrecondition, "has changed").await;
    office.anna.run("CALL system.approve(3, accept_changed => true)").await;
    office.anna.run("CALL system.approve(4, accept_changed => true)").await;
    let accepted = office.anna.run("SELECT accept_changed FROM system.decisions ORDER BY proposal_id").await;
    assert_eq!(accepted.concat(), ["false", "true", "true", "true"]);

    // Carrying one out uses up what the others rely on.
    office.billing.run("BEGIN; CALL system.carry_out(3); INSERT INTO invoices VALUES ('acme', 400); COMMIT").await;
    assert_refused(&mut office.billing, &carry_out("4"), Code::FailedPrecondition, "holds_while is not true").await;
    assert_refused(&mut office.anna, "CALL system.approve(5)", Code::FailedPrecondition, "holds_while is not true")
        .await;
    office.admin.run("INSERT INTO invoices VALUES ('acme', -400)").await;
    assert_refused(&mut office.billing, &carry_out("4"), Code::FailedPrecondition, "is open").await;
    office.anna.run("CALL system.approve(4, accept_changed => true)").await;
    office.billing.run(&carry_out("4")).await;
    office.admin.run("REVOKE SELECT ON balance FROM scout").await;
    assert_refused(&mut office.anna, "CALL system.approve(5)", Code::FailedPrecondition, "holds_while is not true")
        .await;

    for (condition, words) in [
        ("SELECT true FROM released", "no table released"),
        ("SELECT 1", "BOOLEAN"),
        ("DROP TABLE released", "BOOLEAN"),
    ] {
        let error = office
            .agent
            .refusal(&format!("CALL system.propose('release', 'x', evidence => [], holds_while => '{condition}')"))
            .await;
        assert!(error.message().contains(words), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn proposals_are_withdrawn_superseded_or_expire() {
    let mut office = Office::open(Server::start().await).await;
    for more in
        ["", "", ", supersedes => 2, expires_at => '2999-01-01'", ", expires_at => now() + INTERVAL '3 seconds'"]
    {
        office.propose(OWED, more).await;
    }
    assert_refused(&mut office.anna, "CALL system.withdraw(1)", Code::PermissionDenied, "Only scout").await;
    assert_refused(
        &mut office.anna,
        "CALL system.propose('release', 'x', evidence => [], supersedes => 1)",
        Code::PermissionDenied,
        "Only scout",
    )
    .await;
    office.agent.run("CALL system.withdraw(1)").await;
    office.server.crash_and_restart().await;
    office.connect().await;
    office.admin.wait_for("SELECT status FROM system.inbox WHERE proposal_id = 4", "expired").await;
    assert_eq!(office.statuses().await, ["withdrawn", "superseded", "open", "expired"]);
    for (id, words) in [(1, "withdrawn"), (2, "superseded"), (4, "expired")] {
        assert_refused(&mut office.anna, &format!("CALL system.approve({id})"), Code::FailedPrecondition, words).await;
    }
    let again = "CALL system.propose('release', 'x', evidence => [], ";
    assert_refused(&mut office.agent, &format!("{again}supersedes => 2)"), Code::FailedPrecondition, "superseded")
        .await;
    assert_refused(
        &mut office.agent,
        &format!("{again}expires_at => '2020-01-01')"),
        Code::InvalidArgument,
        "has passed",
    )
    .await;
}
