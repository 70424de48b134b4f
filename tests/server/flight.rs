//! The protocol, call by call, as the JDBC driver and others use it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array, Int64Array, RecordBatch, StringArray, UnionArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit, UnionFields};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::client::FlightSqlServiceClient;
use arrow_flight::sql::{
    CommandGetDbSchemas, CommandGetPrimaryKeys, CommandGetTables, CommandStatementIngest, ProstMessageExt,
};
use arrow_flight::{Action, FlightData, FlightDescriptor, HandshakeRequest};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use futures::{StreamExt, stream};
use prost::Message;
use tonic::{Code, Request};

use crate::harness::{Client, Server, TOKEN, eventually, rows, status};

fn batch(columns: Vec<ArrayRef>) -> RecordBatch {
    RecordBatch::try_from_iter(columns.into_iter().enumerate().map(|(index, column)| (format!("c{index}"), column)))
        .unwrap()
}

fn types(schema: &Schema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

#[tokio::test]
async fn nothing_is_open_without_the_token() {
    let server = Server::start().await;
    for token in [None, Some("wrong"), Some("")] {
        let mut flight = FlightSqlServiceClient::new(server.channel().await);
        token.into_iter().for_each(|token| flight.set_token(token.to_owned()));
        let errors = [
            flight.execute("SELECT 1".into(), None).await.unwrap_err(),
            flight.execute_update("CREATE TABLE t (n INT)".into(), None).await.unwrap_err(),
            flight.prepare("SELECT 1".into(), None).await.unwrap_err(),
            flight.get_catalogs().await.unwrap_err(),
            flight.do_get(arrow_flight::Ticket::new("no rows")).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| status(error).code()), [Code::Unauthenticated; 5]);
    }
}

#[tokio::test]
async fn a_handshake_takes_padded_and_unpadded_passwords_and_bearer_tokens() {
    let server = Server::start().await;
    let credentials = format!("user5:{TOKEN}");
    assert_ne!(STANDARD.encode(&credentials), STANDARD_NO_PAD.encode(&credentials));
    let handshake = async |header: String| {
        let mut request = Request::new(stream::iter([HandshakeRequest::default()]));
        request.metadata_mut().insert("authorization", header.parse().unwrap());
        FlightServiceClient::new(server.channel().await).handshake(request).await
    };
    for header in [
        format!("Basic {}", STANDARD.encode(&credentials)),
        format!("Basic {}", STANDARD_NO_PAD.encode(&credentials)),
        format!("Bearer {TOKEN}"),
    ] {
        let response = handshake(header).await.unwrap();
        let bearer = response.metadata().get("authorization").unwrap().to_str().unwrap();
        let mut client = server.client().await;
        client.0.set_token(bearer.strip_prefix("Bearer ").unwrap().to_owned());
        assert_eq!(client.value("SELECT 1").await, "1");
    }
    let refused = handshake(format!("Basic {}", STANDARD.encode("admin:wrong"))).await;
    assert_eq!(refused.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn settings_stay_on_their_connection() {
    let server = Server::start().await;
    let (mut first, mut second) = (server.client().await, server.client().await);
    first.run("CREATE TABLE t AS SELECT 1 AS n").await;
    first.run("INSERT INTO t VALUES (2)").await;
    first.run("SET as_of = 1").await;
    let count = "SELECT count(*) FROM t";
    assert_eq!([first.value(count).await, second.value(count).await], ["1", "2"]);

    // Two handshakes on one socket are two connections.
    let channel = server.channel().await;
    let [mut third, mut fourth] = [(); 2].map(|()| Client(FlightSqlServiceClient::new(channel.clone())));
    third.0.handshake("", TOKEN).await.unwrap();
    fourth.0.handshake("", TOKEN).await.unwrap();
    third.run("SET as_of = 1").await;
    assert_eq!([third.value(count).await, fourth.value(count).await], ["1", "2"]);

    // A header is the connection's default.
    fourth.0.set_header("as_of", "1");
    assert_eq!(fourth.value(count).await, "1");
    fourth.run("SET as_of = 2").await;
    assert_eq!(fourth.value(count).await, "2");
    fourth.run("RESET as_of").await;
    assert_eq!(fourth.try_run("INSERT INTO t VALUES (3)").await.unwrap_err().code(), Code::FailedPrecondition);

    third.0.do_action(Action::new("CloseSession", "")).await.unwrap();
    assert_eq!(third.try_run(count).await.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn a_write_happens_once_when_executed_and_not_when_prepared_or_fetched() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (n INT)").await;
    let mut insert = client.0.prepare("INSERT INTO t VALUES (1)".into(), None).await.unwrap();
    let call = client.0.prepare("CALL system.create_tag('x')".into(), None).await.unwrap();
    assert!(insert.dataset_schema().unwrap().fields().is_empty());
    assert_eq!(types(call.dataset_schema().unwrap()), [DataType::Utf8, DataType::Int64]);
    assert_eq!(client.value("SELECT current_commit()").await, "1");

    let info = insert.execute().await.unwrap();
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
    for _ in 0..2 {
        assert!(client.fetch(info.clone()).await.unwrap().is_empty());
    }
    assert_eq!(insert.execute_update().await.unwrap(), 1);
    assert_eq!(client.0.execute_update("INSERT INTO t VALUES (2), (3)".into(), None).await.unwrap(), 2);
    assert_eq!(client.run("SELECT count(*), current_commit() FROM t").await, [["4", "4"]]);
}

#[tokio::test]
async fn a_ticket_reads_the_commit_that_was_pinned_when_it_was_made() {
    let server = Server::start_shrunk().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t AS SELECT value % 10 AS k, value AS n FROM range(500)").await;
    client.run("CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT * FROM t").await;
    let info = client.0.execute("SELECT count(*), max(s.n) FROM t JOIN s USING (k)".into(), None).await.unwrap();
    for sql in ["INSERT INTO t VALUES (1, 9000)", "CALL system.publish()", "DROP TABLE s, t"] {
        client.run(sql).await;
    }
    assert_eq!(rows(&client.fetch(info.clone()).await.unwrap()), [["500", "499"]]);
    assert_eq!(client.fetch(info).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn parameters_are_announced_in_order_in_types_that_jdbc_can_bind() {
    use DataType::{Float64, Int64, Timestamp, Utf8};
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (n INT NOT NULL, s VARCHAR, d DECIMAL(9,2), at TIMESTAMPTZ)").await;
    client.run("CREATE STATE TABLE s PRIMARY KEY (n) AS SELECT * FROM t").await;
    let time = Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
    let row = [Float64, Utf8, Float64, time];
    for (sql, expected) in [
        ("INSERT INTO t VALUES (?, ?, ?, ?), (?, ?, ?, ?), (?, ?, ?, ?)", [&row[..], &row, &row].concat()),
        ("BEGIN; INSERT INTO t (s, n) VALUES (?, ?); INSERT INTO t (n) SELECT ?; COMMIT", vec![Utf8, Float64, Float64]),
        ("SELECT * FROM t FOR SYSTEM_TIME AS OF ? WHERE s = ? LIMIT ?", vec![Utf8, Utf8, Int64]),
        ("AS OF VERSION ? SELECT CAST(? AS INT), ?", vec![Int64, Float64, Utf8]),
        ("SELECT * FROM t JOIN s VERSION AS OF t._commit - ? ON s.n = ?", vec![Float64, Float64]),
        ("CALL system.create_tag(at_commit => ?, name => ?)", vec![Int64, Utf8]),
    ] {
        let prepared = client.0.prepare(sql.into(), None).await.unwrap();
        assert_eq!(types(prepared.parameter_schema().unwrap()), expected, "{sql}");
        assert!(prepared.parameter_schema().unwrap().fields().iter().all(|field| field.is_nullable()));
    }
    let unknown = client.0.prepare("SELECT nope FROM t WHERE n = ?".into(), None).await.unwrap_err();
    assert_eq!(status(unknown).code(), Code::InvalidArgument);
}

#[tokio::test]
async fn many_rows_of_parameters_are_one_commit_and_unions_are_unwrapped() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (n INT, s VARCHAR)").await;
    let kinds = UnionFields::try_new(
        [0, 1],
        [Field::new("text", DataType::Utf8, true), Field::new("int", DataType::Int64, true)],
    );
    let children: Vec<ArrayRef> = vec![Arc::new(StringArray::from(vec!["7"])), Arc::new(Int64Array::from(vec![8]))];
    let union = UnionArray::try_new(kinds.unwrap(), vec![0, 1].into(), Some(vec![0, 0].into()), children).unwrap();
    let values = batch(vec![Arc::new(union), Arc::new(StringArray::from(vec!["it's", "?"]))]);

    let mut insert = client.0.prepare("INSERT INTO t VALUES ($1, $2), (0, upper($2))".into(), None).await.unwrap();
    assert_eq!(
        status(insert.execute().await.unwrap_err()).message(),
        "The statement has 2 parameters, and 0 were bound."
    );
    insert.set_parameters(values.clone()).unwrap();
    assert_eq!(insert.execute_update().await.unwrap(), 4);
    let stored = client.run("SELECT n, s, _commit FROM t ORDER BY _seq").await;
    assert_eq!(stored, [["7", "it's", "2"], ["0", "IT'S", "2"], ["8", "?", "2"], ["0", "?", "2"]]);

    let mut select = client.0.prepare("SELECT s FROM t WHERE n = ? AND s = ?".into(), None).await.unwrap();
    select.set_parameters(values.slice(1, 1)).unwrap();
    assert_eq!(rows(&client.fetch(select.execute().await.unwrap()).await.unwrap()), [["?"]]);
}

#[tokio::test]
async fn results_come_in_plain_types_and_messages_that_clients_accept() {
    let server = Server::start().await;
    let mut client = server.client().await;
    let sql = "SELECT 'a'::VARCHAR, arrow_cast('b', 'Dictionary(Int32, Utf8)'), row_number() OVER (), ['c'::VARCHAR]";
    let info = client.0.execute(sql.into(), None).await.unwrap();
    let batches = client.fetch(info).await.unwrap();
    assert_eq!(
        types(&batches[0].schema()),
        [DataType::Utf8, DataType::Utf8, DataType::Int64, DataType::new_list(DataType::Utf8, true)]
    );

    // This client refuses messages above 4 MiB, and the large rows are all together.
    let sql = "SELECT repeat('x', CASE WHEN value < 6 THEN 2000000 ELSE 1 END) FROM range(5000)";
    let info = client.0.execute(sql.into(), None).await.unwrap();
    let batches = client.fetch(info).await.unwrap();
    let bytes: usize =
        batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>()).flatten().map(str::len).sum();
    assert_eq!(bytes, 12_004_994);

    let late = client.try_run("SELECT 1 / (50000 - value) FROM range(60000)").await.unwrap_err();
    assert_eq!(
        (late.code(), late.message()),
        (Code::InvalidArgument, "Division by zero. nullif(divisor, 0) gives NULL instead.")
    );
    let long = client.try_run(&format!("SELECT \"{}\"", "é".repeat(20_000))).await.unwrap_err();
    assert_eq!(long.code(), Code::InvalidArgument);
}

#[tokio::test]
async fn listings_follow_the_connections_point() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE old (a INT, b INT)").await;
    client.run("BEGIN; CREATE SCHEMA s; CREATE TABLE s.young (n INT); COMMIT").await;
    client.run("CREATE STATE TABLE keyed PRIMARY KEY (b, a) AS SELECT * FROM old").await;
    let names = async |client: &mut Client| {
        let request = CommandGetTables { table_types: vec!["BASE TABLE".into()], ..Default::default() };
        let (tables, schemas) =
            (client.0.get_tables(request).await, client.0.get_db_schemas(CommandGetDbSchemas::default()).await);
        let (tables, schemas) =
            (client.fetch(tables.unwrap()).await.unwrap(), client.fetch(schemas.unwrap()).await.unwrap());
        let tables = rows(&tables).into_iter().map(|row| row[2].clone());
        tables.chain(rows(&schemas).into_iter().map(|row| row[1].clone())).collect::<Vec<_>>()
    };
    assert_eq!(names(&mut client).await, ["keyed", "old", "young", "public", "s", "system"]);
    client.run("SET as_of = 1").await;
    assert_eq!(names(&mut client).await, ["keyed", "old", "public", "system"]);

    let key = client.0.get_primary_keys(CommandGetPrimaryKeys { table: "keyed".into(), ..Default::default() }).await;
    let key = rows(&client.fetch(key.unwrap()).await.unwrap());
    assert_eq!(key, [["asofdb", "public", "keyed", "b", "NULL", "1"], ["asofdb", "public", "keyed", "a", "NULL", "2"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_ingest_holds_up_no_writer_and_commits_nothing_if_it_is_cancelled() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (c0 INT)").await;
    // Larger than tonic's default limit for a message.
    let large = batch(vec![Arc::new(Int32Array::from_iter_values(0..1_500_000))]);
    let mut messages: Vec<FlightData> =
        arrow_flight::utils::batches_to_flight_data(&large.schema(), vec![large]).unwrap();
    let command = CommandStatementIngest { table: "t".into(), ..Default::default() };
    messages[0].flight_descriptor = Some(FlightDescriptor::new_cmd(command.as_any().encode_to_vec()));

    let (mut uploader, endless) = (client.clone(), stream::iter(messages).chain(stream::pending()));
    let upload = tokio::spawn(async move { uploader.0.do_put(endless).await.map(drop) });
    eventually("a staged file", || server.file_count("staging") == 1).await;
    client.run("INSERT INTO t VALUES (1)").await;
    upload.abort();
    eventually("the staged file to go", || server.file_count("staging") == 0).await;
    assert_eq!(client.run("SELECT count(*), current_commit() FROM t").await, [["1", "2"]]);
}

#[tokio::test]
async fn the_deepest_statements_are_answered_or_refused_and_the_server_goes_on() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t AS SELECT 1 AS n").await;
    let chain = |part: &str, count: usize| part.repeat(count);
    assert_eq!(client.value(&format!("SELECT count(*) FROM t WHERE n = 1{}", chain(" OR n = 0", 1200))).await, "1");
    assert_eq!(client.value(&format!("SELECT count(*) FROM t WHERE n IN (1{})", chain(", 0", 10_000))).await, "1");
    client.run(&format!("INSERT INTO t VALUES (1){}", chain(", (-2)", 9_999))).await;
    for sql in [
        format!("SELECT 1 WHERE true{}", chain(" OR true", 200_000)),
        format!("SELECT {}1{}", chain("(", 50_000), chain(")", 50_000)),
        format!("SELECT 1, 2{}", chain(" UNION ALL SELECT 1, 2", 50_000)),
        format!("SELECT 1 FROM t{}", chain(", t", 50_000)),
        format!("SELECT 1 FROM range(1){}", chain(", range(1)", 50_000)),
    ] {
        assert_eq!(client.try_run(&sql).await.unwrap_err().code(), Code::ResourceExhausted, "{}", &sql[..40]);
    }
    assert_eq!(client.value("SELECT count(*) FROM t").await, "10001");
}

#[tokio::test]
async fn computed_columns_are_named_by_their_text() {
    let server = Server::start().await;
    let sql = "SELECT value, value::INT, value + 0.5, COUNT(*), now() FROM range(1) GROUP BY 1";
    let schema = server.client().await.0.execute(sql.into(), None).await.unwrap().try_decode_schema().unwrap();
    let names: Vec<&String> = schema.fields().iter().map(|field| field.name()).collect();
    assert_eq!(names, ["value", "value_1", "value + 0.5", "count(*)", "now()"]);
}
