//! With the server stopped, iceberg-datafusion reads a register's files.

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::prelude::SessionContext;
use iceberg::TableIdent;
use iceberg::io::FileIO;
use iceberg::table::StaticTable;
use iceberg_datafusion::IcebergStaticTableProvider;

use crate::harness::{Rows, Server, rows};

async fn stop_and_read(mut server: Server, table: &str, sql: &str) -> Rows {
    let mut client = server.client().await;
    client.run("CALL system.publish()").await;
    let location = client.value(&format!("SELECT location FROM system.tables WHERE table_name = '{table}'")).await;
    drop(client);
    server.stop().await;

    let name = TableIdent::from_strs(["public", table]).unwrap();
    let files = StaticTable::from_metadata_file(&location, name, FileIO::new_with_fs()).await.unwrap();
    let provider = IcebergStaticTableProvider::try_new_from_table(files.into_table()).await.unwrap();
    let context = SessionContext::new();
    context.register_table(table, Arc::new(provider)).unwrap();
    rows(&context.sql(sql).await.unwrap().collect().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn small_and_staged_commits_over_several_snapshots() {
    let server = Server::start_shrunk().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (n BIGINT NOT NULL, s VARCHAR, d DECIMAL(9,2))").await;
    for _ in 0..3 {
        client.run("INSERT INTO t VALUES (-1, NULL, -0.05)").await;
        client.run("INSERT INTO t SELECT value, repeat('z', 70) || value, value FROM range(100)").await;
        client.run("CALL system.publish('t')").await;
    }
    let sql = "SELECT n, d, _commit, _seq FROM t WHERE n < 0 OR s > repeat('z', 70) || '98' ORDER BY _commit";
    let served = client.run(sql).await;
    assert_eq!(served.len(), 6);
    drop(client);
    assert_eq!(stop_and_read(server, "t", sql).await, served);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_retail_control_totals() {
    let folder = std::env::var_os("ASOFDB_TEST_DATA").map(PathBuf::from);
    let folder = folder.unwrap_or_else(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared/data"));
    let file = folder.join("online_retail.parquet");
    if !file.exists() {
        assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "{} is missing", file.display());
        // Past the test runner, which hides what passing tests print.
        use std::io::Write;
        writeln!(std::io::stderr(), "skipped the retail control totals: {} is missing", file.display()).unwrap();
        return;
    }
    let server = Server::start().await;
    let mut load = std::process::Command::new(env!("CARGO_BIN_EXE_asofdb"));
    let loaded = load.env_clear().args(["load", "retail"]).arg(file).arg("--data").arg(server.data()).output().unwrap();
    assert!(loaded.status.success(), "{loaded:?}");
    let sql = "SELECT count(*), count(DISTINCT invoiceno), count(DISTINCT customerid), count(DISTINCT stockcode),
                      count(*) - count(customerid), sum(quantity), sum(quantity * unitprice) FROM retail";
    let totals = ["541909", "25900", "4372", "4070", "135080", "5176450", "9747747.934"];
    assert_eq!(stop_and_read(server, "retail", sql).await, [totals]);
}
