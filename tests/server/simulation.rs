//! Mixes writers, readers, views, schema changes, conversions, reverts, upkeep, erasure, retention, wide rows, a failing
//! disk, flipped bits, a clock that steps back, crashes and power loss, on the real server.
//!
//! A seed fixes the steps, though not how threads interleave. `ASOFDB_SIMULATION_SEEDS` is how many to run, from
//! `ASOFDB_SIMULATION_FIRST` on. Each run adds a fresh one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use futures::future::{join_all, join3};
use futures::{StreamExt, stream};
use tonic::Code;

use crate::disk::Fault;
use crate::harness::{Client, Rows, Server, setting};
use crate::naive_state::text;

const ROUNDS: usize = 12;
const TOTALS: &str = "CREATE OR REPLACE STATE TABLE totals PRIMARY KEY (who)
    WITH ('merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum', 'freshness' = '50 milliseconds')
    AS SELECT who, CAST(amount AS BIGINT) AS amount FROM a";
/// Its few keys are changed all the time, and each change copies a note that may be larger than a step of a merge.
const NOTES: &str = "CREATE STATE TABLE notes PRIMARY KEY (who) WITH ('merge-engine' = 'partial-update') AS SELECT who, batch, note FROM b";
/// Running totals, which keep a base when events are retired.
const SUMS: &str = "SELECT who, sum(batch) AS batches FROM a GROUP BY who";
const LEADERS: &str = "SELECT who, amount, count(b.batch) AS batches, max(b.batch) AS latest
    FROM totals LEFT JOIN b USING (who) GROUP BY who, amount ORDER BY amount DESC, who LIMIT 3";

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, end: i64) -> i64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % end as u64) as i64
    }
}

/// One script: the amounts 1 to `rows` for one person in `a`, and a row in `b`.
struct Batch {
    who: String,
    rows: i64,
    /// The length of its note in `b`, if that has one.
    note: Option<i64>,
    is_acknowledged: bool,
    /// Once it is known to have happened.
    commit: Option<i64>,
    reverted_by: Option<i64>,
}

impl Batch {
    fn counts_at(&self, commit: i64) -> bool {
        self.commit <= Some(commit) && self.reverted_by.is_none_or(|by| by > commit)
    }
}

/// What a query of the past once gave. Each row begins with its person.
struct Answer {
    sql: String,
    commit: i64,
    is_of_register: bool,
    rows: Rows,
}

struct World {
    random: Random,
    server: Server,
    /// But for those that are known not to have happened.
    batches: BTreeMap<i64, Batch>,
    answers: Vec<Answer>,
    /// Those who write now, and those who were erased.
    people: Vec<String>,
    erased: BTreeSet<String>,
    /// How many are known to have happened.
    reverts: usize,
    head: i64,
    horizon: i64,
    last_id: i64,
    clock_offset: i64,
    has_flipped_bit: bool,
}

fn sorted(mut rows: Rows) -> Rows {
    rows.sort();
    rows
}

/// Asks about a commit, or about this very moment, which later commits must stay clear of.
async fn ask(mut client: Client, commit: Option<i64>, is_of_register: bool) -> Option<Answer> {
    let point = match commit {
        Some(commit) => format!("VERSION {commit}"),
        None => format!("'{}'", client.try_run("SELECT now()").await.ok()?[0][0]),
    };
    let commit = client.try_run(&format!("AS OF {point} SELECT current_commit()")).await.ok()?[0][0].parse().unwrap();
    let sql = format!("AS OF {point} SELECT * FROM {}", if is_of_register { "a" } else { "totals" });
    Some(Answer { rows: sorted(client.try_run(&sql).await.ok()?), sql, commit, is_of_register })
}

impl World {
    async fn new(seed: u64) -> Self {
        let mut server =
            Server::on_test_disk(&[("ASOFDB_TEST_SHRINK_LIMITS", "1"), ("ASOFDB_LIMIT", "grace-period=100ms")]);
        server.launch().await;
        let mut client = server.client().await;
        client.run("BEGIN; CREATE TABLE a (who VARCHAR, batch BIGINT, amount INT) WITH ('freshness' = '50 milliseconds', 'event-id' = 'batch, amount');
            CREATE TABLE b (who VARCHAR, batch BIGINT, note VARCHAR); CREATE TABLE ticks (tick INT); COMMIT").await;
        let views = format!("CREATE MATERIALIZED VIEW sums AS {SUMS}; CREATE MATERIALIZED VIEW leaders AS {LEADERS}");
        client.run(&format!("BEGIN; {TOTALS}; {NOTES}; COMMIT")).await;
        client.run(&format!("BEGIN; {views}; COMMIT")).await;
        let (people, batches, answers, erased) =
            ((0..4).map(|number| format!("person-{number}")).collect(), BTreeMap::new(), Vec::new(), BTreeSet::new());
        Self {
            random: Random(seed),
            server,
            batches,
            answers,
            people,
            erased,
            reverts: 0,
            head: 3,
            horizon: 0,
            last_id: 100,
            clock_offset: 0,
            has_flipped_bit: false,
        }
    }

    fn new_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    fn kept_commit(&mut self) -> i64 {
        self.horizon.max(1) + self.random.below(self.head - self.horizon.max(1) + 1)
    }

    /// A statement to run beside the writers.
    fn chore(&mut self) -> String {
        let id = self.new_id();
        match self.random.below(16) {
            0 | 1 => "CALL system.publish()".to_owned(),
            2 | 3 => "CALL system.compact()".to_owned(),
            4 => "CALL system.expire_snapshots(older_than => now())".to_owned(),
            5 => format!("ALTER TABLE a ADD COLUMN extra_{id} VARCHAR"),
            6 => "ALTER TABLE a ALTER COLUMN amount TYPE BIGINT".to_owned(),
            7 if self.horizon == 0 => TOTALS.to_owned(),
            8 => format!("CALL system.create_tag('tag_{id}', {})", self.head),
            9 | 10 => {
                let who = std::mem::replace(&mut self.people[self.random.below(4) as usize], format!("person-{id}"));
                let erase = |table: &str| {
                    format!("CALL system.erase({table}, predicate => 'who = ''{who}''', reason => '{who}');")
                };
                let base = if self.horizon > 0 {
                    erase("state => 'totals'") + &erase("state => 'sums'")
                } else {
                    String::new()
                };
                format!("BEGIN; {} {} {base} COMMIT", erase("'a'"), erase("'b'"))
            }
            11 | 12 => {
                let counting = self.batches.values().filter(|batch| batch.reverted_by.is_none());
                let commits: Vec<i64> = counting.filter_map(|batch| batch.commit).collect();
                match commits.get(self.random.below(commits.len().max(1) as i64) as usize) {
                    Some(commit) if *commit > self.horizon => format!("CALL system.revert({commit}, 'a mistake')"),
                    _ => "SELECT 1".to_owned(),
                }
            }
            13 | 14 => {
                let to = ["DECIMAL(18,0)", "BIGINT"][self.random.below(2) as usize];
                format!("ALTER TABLE b ALTER batch TYPE {to} USING batch CASCADE")
            }
            _ => format!("RETIRE {}", self.kept_commit()),
        }
    }

    async fn round(&mut self) {
        let (mut client, mut chore) = (self.server.client().await, self.chore());
        if let Some(commit) = chore.strip_prefix("RETIRE ") {
            let time = client.value(&format!("SELECT committed_at FROM system.commits WHERE commit = {commit}")).await;
            chore = if commit.parse::<i64>().unwrap() > 3 {
                format!("CALL system.retire_history('a', '{time}')")
            } else {
                "SELECT 1".to_owned()
            };
        }
        if self.random.below(6) == 0 {
            self.clock_offset -= [1, 90, 7200][self.random.below(3) as usize];
            self.server.set_clock_offset(self.clock_offset);
        }
        let mut writes = Vec::new();
        for _ in 0..=self.random.below(3) {
            let (id, who) = (self.new_id(), self.people[self.random.below(4) as usize].clone());
            let rows = if self.random.below(3) == 0 { 30 + self.random.below(30) } else { 1 + self.random.below(3) };
            let note = (self.random.below(5) == 0).then(|| self.random.below(300_000));
            let length = text(note);
            let sql = format!(
                "BEGIN; INSERT INTO a (who, batch, amount) SELECT '{who}', {id}, value FROM generate_series(1, {rows});
                INSERT INTO b VALUES ('{who}', {id}, repeat('n', {length})); COMMIT"
            );
            self.batches.insert(id, Batch { who, rows, note, is_acknowledged: false, commit: None, reverted_by: None });
            let mut client = client.clone();
            writes.push(async move { (id, client.try_run(&sql).await) });
        }
        let asks =
            [Some(self.kept_commit()), None].map(|commit| ask(client.clone(), commit, self.random.below(2) == 0));
        let fault =
            [Fault::None, Fault::None, Fault::Crash, Fault::Crash, Fault::Full, Fault::Broken, Fault::OneSyncFails]
                [self.random.below(7) as usize];
        let calls_max = [4, 30, 120][self.random.below(3) as usize];
        self.server.set_fault(fault, self.random.below(calls_max));

        let (written, answers, done) = join3(join_all(writes), join_all(asks), client.try_run(&chore)).await;
        let has_struck = self.server.heal();
        for (id, outcome) in written {
            match outcome {
                Ok(_) => self.batches.get_mut(&id).unwrap().is_acknowledged = true,
                Err(refusal) if !has_struck => panic!("a write failed by itself: {refusal}"),
                Err(refusal) if fault == Fault::Crash || refusal.code() == Code::Unknown => {}
                Err(_) => drop(self.batches.remove(&id)),
            }
        }
        if done.is_ok() && chore.contains("system.revert") {
            self.reverts += 1;
        }
        if let Err(refusal) = done
            && !has_struck
        {
            let rules = ["would be retired", "cannot be retired without that"];
            assert!(rules.iter().any(|rule| refusal.message().contains(rule)), "{chore}: {refusal}");
        }
        self.answers.extend(answers.into_iter().flatten());
        drop(client);
        match self.random.below(if has_struck && fault == Fault::Crash { 2 } else { 12 }) {
            0 => self.server.kill(),
            1 => self.server.lose_power(),
            2 => self.server.stop().await,
            _ => return,
        }
        if self.random.below(3) == 0 {
            // A base cannot be derived again, and `totals` and `sums` have one after any retirement.
            self.flip_a_bit(if self.horizon == 0 && !chore.contains("retire") { "" } else { "notes" });
        }
        self.server.launch().await;
    }

    /// In one of the history files with `table` in their names.
    fn flip_a_bit(&mut self, table: &str) {
        let files = std::fs::read_dir(self.server.data().join("warehouse/history")).into_iter().flatten();
        let files: Vec<_> = files.flatten().filter(|file| file.file_name().to_string_lossy().contains(table)).collect();
        let Some(file) = files.get(self.random.below(files.len().max(1) as i64) as usize) else { return };
        let mut bytes = std::fs::read(file.path()).unwrap();
        let place = self.random.below(bytes.len().max(1) as i64) as usize;
        bytes.get_mut(place).into_iter().for_each(|byte| *byte ^= 1 << self.random.below(8));
        std::fs::write(file.path(), bytes).unwrap();
        self.has_flipped_bit = true;
    }

    /// The only error that it may meet is one that a rebuild mends.
    async fn read(&self, client: &mut Client, sql: &str) -> Rows {
        match client.try_run(sql).await {
            Ok(rows) => sorted(rows),
            Err(refusal) => {
                assert!(self.has_flipped_bit && refusal.message().contains("system.rebuild"), "{sql}: {refusal}");
                client.run("CALL system.rebuild()").await;
                sorted(client.run(sql).await)
            }
        }
    }

    /// Learns how the unknown outcomes went, and compares all the rest.
    async fn check(&mut self, answers_max: usize) {
        let mut client = self.server.client().await;
        client.run("INSERT INTO ticks VALUES (1)").await;
        client.wait_for("SELECT count(*) FROM system.erasures WHERE NOT is_finished", "0").await;
        self.head = client.value("SELECT current_commit()").await.parse().unwrap();
        let horizon = client
            .value("SELECT coalesce(horizon, 0) FROM system.tables WHERE table_name = 'a'")
            .await
            .parse()
            .unwrap();
        let erased: BTreeSet<String> =
            client.run("SELECT reason FROM system.erasures").await.concat().into_iter().collect();
        assert!(horizon >= self.horizon && erased.is_superset(&self.erased), "an erasure or a retirement was undone");
        (self.horizon, self.erased) = (horizon, erased);

        let number = |text: &String| text.parse::<i64>().unwrap();
        let found: BTreeMap<i64, i64> = client
            .run("SELECT batch, _commit FROM b")
            .await
            .iter()
            .map(|row| (number(&row[0]), number(&row[1])))
            .collect();
        self.batches.retain(|id, batch| {
            !self.erased.contains(&batch.who)
                && (batch.is_acknowledged || batch.commit.is_some() || found.contains_key(id))
        });
        let reverts = client.run("SELECT DISTINCT reverted_commit, commit FROM system.reverts").await;
        let reverts: BTreeMap<i64, i64> = reverts.iter().map(|row| (number(&row[0]), number(&row[1]))).collect();
        assert!(reverts.len() >= std::mem::replace(&mut self.reverts, reverts.len()), "a revert was undone");
        for batch in self.batches.values_mut() {
            batch.reverted_by = batch.commit.and_then(|commit| reverts.get(&commit).copied());
        }
        let counts = |batch: &Batch| batch.reverted_by.is_none();
        assert_eq!(
            Vec::from_iter(found.keys()),
            Vec::from_iter(self.batches.iter().filter(|(_, batch)| counts(batch)).map(|(id, _)| id)),
            "a write was lost, or a refused one was kept"
        );
        let (mut events, mut totals) = (Rows::new(), BTreeMap::<_, i64>::new());
        for (id, batch) in self.batches.iter_mut().filter(|(_, batch)| counts(batch)) {
            let (commit, sum) = (*batch.commit.get_or_insert(found[id]), batch.rows * (batch.rows + 1) / 2);
            events
                .extend((commit > horizon).then(|| [*id, commit, batch.rows, sum].map(|own| own.to_string()).to_vec()));
            *totals.entry(batch.who.clone()).or_default() += sum;
        }
        assert_eq!(
            sorted(client.run("SELECT batch, _commit, count(*), sum(amount) FROM a GROUP BY 1, 2").await),
            sorted(events)
        );
        assert_eq!(
            self.read(&mut client, "FROM totals").await,
            Rows::from_iter(totals.into_iter().map(|(who, sum)| vec![who, sum.to_string()]))
        );
        let (mut in_order, mut notes) = (Vec::from_iter(&self.batches), BTreeMap::<_, (i64, Option<i64>)>::new());
        in_order.sort_by_key(|(_, batch)| batch.commit);
        for (id, batch) in in_order.into_iter().filter(|(_, batch)| counts(batch)) {
            let row = notes.entry(batch.who.clone()).or_default();
            *row = (*id, batch.note.or(row.1));
        }
        assert_eq!(
            self.read(&mut client, "SELECT who, batch, length(note) FROM notes").await,
            Rows::from_iter(notes.into_iter().map(|(who, (id, note))| vec![who, id.to_string(), text(note)]))
        );

        for commit in [self.head, self.kept_commit().max(3)] {
            let (at, mut sums) = (format!("AS OF VERSION {commit}"), BTreeMap::<_, i64>::new());
            for (id, batch) in self.batches.iter().filter(|(_, batch)| batch.counts_at(commit)) {
                *sums.entry(batch.who.clone()).or_default() += id * batch.rows;
            }
            let sums = Rows::from_iter(sums.into_iter().map(|(who, sum)| vec![who, sum.to_string()]));
            assert_eq!(self.read(&mut client, &format!("{at} FROM sums")).await, sums, "{at}");
            let leaders = self.read(&mut client, &format!("{at} {LEADERS}")).await;
            assert_eq!(self.read(&mut client, &format!("{at} FROM leaders")).await, leaders, "{at}");
        }

        self.answers.retain(|answer| answer.commit >= horizon);
        for answer in self.answers.iter().rev().take(answers_max) {
            let is_kept = |row: &&Vec<String>| {
                !self.erased.contains(&row[0]) && (!answer.is_of_register || number(&row[row.len() - 3]) > horizon)
            };
            assert_eq!(
                self.read(&mut client, &answer.sql).await,
                Rows::from_iter(answer.rows.iter().filter(is_kept).cloned()),
                "{}",
                answer.sql
            );
        }
        if std::mem::take(&mut self.has_flipped_bit) {
            client.run("CALL system.rebuild()").await;
        }
    }
}

async fn simulate(seed: u64) {
    let mut world = World::new(seed).await;
    for _ in 0..ROUNDS {
        world.round().await;
        world.check(2).await;
    }
    world.server.lose_power();
    world.server.launch().await;
    world.check(usize::MAX).await;
    let mut client = world.server.client().await;
    client.run("CALL system.publish()").await;
    client.assert_verified().await;
    assert!(!world.server.log().contains("panicked"));
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_nothing_is_half_there_and_the_past_stands() {
    let first = setting("ASOFDB_SIMULATION_FIRST", 1);
    let fresh = uuid::Uuid::new_v4().as_u64_pair().1 >> 32 & 0xfff_ffff;
    // `eprintln!` would be captured, and shown only on a failure.
    _ = writeln!(std::io::stderr(), "the simulation's fresh seed: ASOFDB_SIMULATION_FIRST={fresh}");
    let seeds = stream::iter((first..first + setting("ASOFDB_SIMULATION_SEEDS", 7)).chain([fresh]));
    let outcomes = seeds.map(async |seed| (seed, tokio::spawn(simulate(seed)).await)).buffer_unordered(3);
    let failed: Vec<u64> = outcomes.filter_map(async |(seed, outcome)| outcome.err().map(|_| seed)).collect().await;
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
