//! The calls of the JDBC driver, in its order and with its expectations.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Schema, TimeUnit, UInt32Type};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::{
    CommandGetCrossReference, CommandGetExportedKeys, CommandGetImportedKeys, CommandGetTables, CommandGetXdbcTypeInfo,
};
use arrow_flight::{Action, HandshakeRequest, IpcMessage};
use futures::stream;
use tonic::{Code, Request};

use crate::harness::{Client, Server, TOKEN, rows, status};

fn names(schema: &Schema) -> String {
    schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>().join(" ")
}

/// With a token, the driver handshakes, keeps the cookie, and goes on sending the token itself.
async fn connect(server: &Server, cookie: Option<&str>) -> (Client, String) {
    let mut request = Request::new(stream::iter([HandshakeRequest::default()]));
    request.metadata_mut().insert("authorization", format!("Bearer {TOKEN}").parse().unwrap());
    let response = FlightServiceClient::new(server.channel().await).handshake(request).await.unwrap();
    let cookie = cookie.unwrap_or(response.metadata().get("set-cookie").unwrap().to_str().unwrap());
    let mut client = server.client().await;
    client.0.set_header("cookie", cookie);
    (client, cookie.to_owned())
}

/// `SetSessionOptionsRequest` with one text option, encoded by hand from Flight.proto.
fn session_option(name: &str, value: &str) -> Action {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    Action::new(
        "SetSessionOptions",
        field(1, &[field(1, name.as_bytes()), field(2, &field(1, value.as_bytes()))].concat()),
    )
}

#[tokio::test]
async fn connecting_binding_and_reading_the_past() {
    let server = Server::start().await;
    let (mut client, cookie) = connect(&server, None).await;
    let mut replies = client.0.do_action(session_option("catalog", "asofdb")).await.unwrap();
    assert!(replies.message().await.unwrap().unwrap().body.is_empty());
    assert_eq!(
        status(client.0.do_action(session_option("catalog", "other")).await.unwrap_err()).code(),
        Code::NotFound
    );

    // An empty dataset schema sends a statement down the update path.
    for (sql, count) in
        [("CREATE TABLE t (n INT)", 0), ("INSERT INTO t VALUES (1), (2)", 2), ("SET TIME ZONE '+08:00'", 0)]
    {
        let mut statement = client.0.prepare(sql.into(), None).await.unwrap();
        assert!(statement.dataset_schema().unwrap().fields().is_empty());
        assert_eq!(statement.execute_update().await.unwrap(), count);
        statement.close().await.unwrap();
    }
    let create = client.0.prepare("CREATE AGENT scout".into(), None).await.unwrap();
    assert_eq!(names(create.dataset_schema().unwrap()), "token");
    assert_eq!(client.value("SELECT current_commit()").await, "2");

    let mut query =
        client.0.prepare("SELECT min(n), max(_recorded_at) FROM t FOR SYSTEM_TIME AS OF ?".into(), None).await.unwrap();
    let parameters = Arc::new(query.parameter_schema().unwrap().clone());
    assert_eq!(parameters.field(0).data_type(), &DataType::Utf8);
    client.run("CALL system.publish()").await;
    let now = Arc::new(StringArray::from(vec![client.value("SELECT CAST(now() AS VARCHAR)").await]));
    query.set_parameters(RecordBatch::try_new(parameters, vec![now]).unwrap()).unwrap();
    let info = query.execute().await.unwrap();
    assert!(matches!(&info.endpoint[..], [only] if only.location.is_empty()));
    let batches = client.fetch(info).await.unwrap();
    assert_eq!(
        (batches[0].schema_ref().as_ref(), rows(&batches)[0][0].as_str()),
        (query.dataset_schema().unwrap(), "1")
    );
    assert_eq!(batches[0].column(1).data_type(), &DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())));

    // The cookie carries a setting to a new socket, to no other connection, and is no credential.
    client.run("SET as_of = 1").await;
    let [mut same, mut other] = [connect(&server, Some(&cookie)).await.0, connect(&server, None).await.0];
    assert_eq!([same.value("SELECT count(*) FROM t").await, other.value("SELECT count(*) FROM t").await], ["0", "2"]);
    let mut scout = server.principal("AGENT scout").await;
    scout.0.set_header("cookie", cookie);
    assert_eq!(
        [scout.value("SHOW as_of").await, scout.value("SELECT name FROM system.principals").await],
        ["NULL", "scout"]
    );
    other.0.set_header("schema", "system");
    assert_eq!(other.value("SELECT count(*) FROM commits").await, "3");
}

#[tokio::test]
async fn server_info_has_exactly_the_keys_and_types_that_the_driver_knows() {
    let server = Server::start().await;
    let mut client = server.client().await;
    let info = client.0.get_sql_info(Vec::new()).await.unwrap();
    let batch = client.fetch(info).await.unwrap().remove(0);
    let (keys, values) = (batch.column(0).as_primitive::<UInt32Type>(), batch.column(1).as_union());
    let sent: BTreeMap<u32, i8> =
        keys.values().iter().zip(values.type_ids()).map(|(key, kind)| (*key, *kind)).collect();
    // By the union's members: text, bool, int64, int32, list of text, and map.
    let expected: [Vec<u32>; 6] = [
        vec![0, 1, 2, 504, 513, 514, 529, 530, 531],
        [3, 515, 516, 523, 524, 527, 532, 536, 537, 539, 556, 563, 565, 566]
            .into_iter()
            .chain(518..=521)
            .chain(572..=576)
            .collect(),
        (541..=555).chain(557..=562).collect(),
        vec![8, 522, 525, 526, 528, 533, 534, 535, 538, 540, 564, 567],
        (508..=512).collect(),
        vec![517],
    ];
    assert_eq!(
        sent,
        (0..).zip(expected).flat_map(|(kind, keys)| keys.into_iter().map(move |key| (key, kind))).collect()
    );

    // After the keywords come the functions, which must exist.
    for list in values.child(4).as_list::<i32>().iter().skip(1).flatten() {
        for name in list.as_string::<i32>().iter().flatten() {
            let outcome = client.try_run(&format!("SELECT \"{}\"(1)", name.to_lowercase())).await;
            assert!(!outcome.is_err_and(|error| error.message().contains("Invalid function")), "{name}");
        }
    }
}

#[tokio::test]
async fn metadata_has_the_specifications_schemas() {
    let server = Server::start().await;
    let mut client = server.client().await;
    client.run("CREATE TABLE t (name VARCHAR NOT NULL, amount DECIMAL(9,2))").await;
    client.run("BEGIN; CREATE VIEW v AS SELECT row_number() OVER () AS place FROM t; COMMENT ON COLUMN t.amount IS 'With tax'; COMMIT").await;
    let tables = |include_schema| CommandGetTables {
        db_schema_filter_pattern: Some("pub%".into()),
        include_schema,
        ..Default::default()
    };
    let plain = client.0.get_tables(tables(false)).await.unwrap();
    assert_eq!(
        rows(&client.fetch(plain).await.unwrap()),
        [["asofdb", "public", "t", "TABLE"], ["asofdb", "public", "v", "VIEW"]]
    );

    let full = client.0.get_tables(tables(true)).await.unwrap();
    let full = client.fetch(full).await.unwrap().remove(0);
    assert_eq!(names(&full.schema()), "catalog_name db_schema_name table_name table_type table_schema");
    let [t, v] = [0, 1]
        .map(|row| Schema::try_from(IpcMessage(full.column(4).as_binary::<i32>().value(row).to_vec().into())).unwrap());
    assert_eq!(
        (t.field(0).data_type(), t.field(0).is_nullable(), v.field(0).data_type()),
        (&DataType::Utf8, false, &DataType::Int64)
    );
    let result = client.0.execute("SELECT amount FROM t".into(), None).await.unwrap().try_decode_schema().unwrap();
    for (field, remarks) in [(t.field(1), Some("With tax")), (result.field(0), None)] {
        let shown = ["TYPE_NAME", "PRECISION", "SCALE", "REMARKS"]
            .map(|key| field.metadata().get(&format!("ARROW:FLIGHT:SQL:{key}")).map(String::as_str));
        assert_eq!(shown, [Some("DECIMAL"), Some("9"), Some("2"), remarks]);
    }

    let key_columns = "pk_catalog_name pk_db_schema_name pk_table_name pk_column_name fk_catalog_name fk_db_schema_name \
                       fk_table_name fk_column_name key_sequence fk_key_name pk_key_name update_rule delete_rule";
    for info in [
        client.0.get_exported_keys(CommandGetExportedKeys::default()).await,
        client.0.get_imported_keys(CommandGetImportedKeys::default()).await,
        client.0.get_cross_reference(CommandGetCrossReference::default()).await,
    ] {
        assert_eq!(names(&info.as_ref().unwrap().clone().try_decode_schema().unwrap()), key_columns);
        assert!(client.fetch(info.unwrap()).await.unwrap().is_empty());
    }
    let kinds = client.0.get_table_types().await.unwrap();
    assert_eq!(rows(&client.fetch(kinds).await.unwrap()), [["TABLE"], ["VIEW"]]);
    let types = client.0.get_xdbc_type_info(CommandGetXdbcTypeInfo::default()).await.unwrap();
    for row in rows(&client.fetch(types).await.unwrap()) {
        assert_eq!(client.value(&format!("SELECT CAST(NULL AS {})", row[0])).await, "NULL");
    }
}

#[tokio::test]
async fn types_that_the_driver_misreads_are_replaced() {
    let server = Server::start().await;
    let mut client = server.client().await;
    for (value, kind, expected) in [
        ("'a'", "LargeUtf8", "Utf8"),
        ("'a'", "BinaryView", "Binary"),
        ("4000000000", "UInt32", "Int64"),
        ("1.5e0", "Float16", "Float32"),
        ("1.5", "Decimal32(5, 1)", "Decimal128(5, 1)"),
        ("1.5", "Decimal64(12, 1)", "Decimal128(12, 1)"),
        ("[1]", "ListView(Int64)", "List(Int64)"),
        ("'a'", r#"RunEndEncoded("run_ends": non-null Int32, "values": Utf8)"#, "Utf8"),
    ] {
        let info = client.0.execute(format!("SELECT arrow_cast({value}, '{kind}')"), None).await.unwrap();
        assert_eq!(client.fetch(info).await.unwrap()[0].column(0).data_type().to_string(), expected, "{kind}");
    }
    assert_eq!(client.refusal("SELECT arrow_cast(18446744073709551615, 'UInt64')").await.code(), Code::InvalidArgument);
}

#[tokio::test]
async fn show_create_gives_statements_that_make_the_same_tables() {
    let [first, second] = [Server::start().await, Server::start().await];
    let (mut original, mut copy) = (first.client().await, second.client().await);
    for (kind, name, rest) in [
        (
            "TABLE",
            r#""a ""b""#,
            r#"("Select" INT NOT NULL, "from" DECIMAL(9,2)[], s STRUCT<"x y" INT>) WITH ('freshness' = '2 hours')"#,
        ),
        (
            "STATE TABLE",
            "k",
            r#"PRIMARY KEY ("Select") WITH ('merge-engine' = 'aggregation', 'fields.t.aggregate-function' = 'listagg',
               'fields.t.list-agg-delimiter' = '''') AS SELECT "Select", 'x' AS t FROM "a ""b""#,
        ),
        ("VIEW", r#""order""#, r#"("N") AS SELECT * FROM k"#),
    ] {
        original.run(&format!("CREATE {kind} {name} {rest}")).await;
        let shown = original.run(&format!("SHOW CREATE {kind} {name}")).await;
        copy.run(&shown[0][3]).await;
        assert_eq!(copy.run(&format!("SHOW CREATE {kind} {name}")).await, shown);
        assert_eq!(copy.run(&format!("DESCRIBE {name}")).await, original.run(&format!("DESCRIBE {name}")).await);
    }
}
