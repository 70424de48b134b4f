//! Crashes the server at each failpoint of an upgrade from format version 1. `test_upgrade.py` checks its answers.

use std::process::Command;

use futures::{StreamExt, stream};

use crate::disk::Fault;
use crate::harness::{Rows, Server, setting};

const QUERIES: [&str; 6] = [
    "SELECT kind, tables FROM system.commits WHERE kind = 'upgrade'",
    "SELECT * FROM overdue ORDER BY 1",
    "SELECT * FROM overdue_copy VERSION AS OF 'close' ORDER BY 1",
    "SELECT * FROM late_sums ORDER BY 1",
    "SELECT * FROM spelled ORDER BY 1",
    "SELECT * FROM stuck VERSION AS OF 'close' ORDER BY 1",
];

/// With the admin's token.
fn unpacked() -> (Server, String) {
    let server = Server::on_test_disk(&[]);
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-answers.tar.gz");
    assert!(Command::new("tar").args(["-xzf", archive, "-C"]).arg(server.root()).status().unwrap().success());
    let token = std::fs::read_to_string(server.data().join("admin.token")).unwrap();
    (server, token.trim().to_owned())
}

async fn answers(server: &Server, token: &str) -> Vec<Rows> {
    let (mut client, mut all) = (server.client_with(token).await, Vec::new());
    for sql in QUERIES {
        all.push(client.run(sql).await);
    }
    client.assert_verified().await;
    all
}

/// Gives the answers after a crash and a new start, and whether the crash came only after the upgrade's commit.
async fn crash_at(failpoint: i64) -> (Vec<Rows>, bool) {
    let (mut server, token) = unpacked();
    server.set_fault(Fault::Crash, failpoint);
    server.try_launch().await;
    server.heal();
    if failpoint % 2 == 0 {
        server.lose_power()
    } else {
        server.kill()
    }
    let was_done = server.log().contains("ends the upgrade");
    server.launch().await;
    (answers(&server, &token).await, was_done)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_at_any_step_leaves_what_the_next_start_finishes() {
    let (mut whole, token) = unpacked();
    whole.launch().await;
    let expected = answers(&whole, &token).await;
    assert_eq!(expected[0].len(), 1);

    // From its commit on, an upgrade takes the steps of an erasure, so a few more are enough.
    let (mut outcomes, mut counts) = (stream::iter(0..).map(crash_at).buffered(2).enumerate(), [0, 0]);
    while counts[1] < setting("ASOFDB_FAILPOINTS_AFTER_UPGRADE", 6)
        && let Some((failpoint, (found, was_done))) = outcomes.next().await
    {
        assert_eq!(found, expected, "failpoint {failpoint}");
        counts[usize::from(was_done)] += 1;
    }
    assert!(counts[0] >= 3, "{counts:?}");
}
