//! Starts the real binary on a temporary folder, and speaks Flight SQL to it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow_flight::FlightInfo;
use arrow_flight::error::FlightError;
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::TryStreamExt;
use sqlx::Connection;
use tempfile::TempDir;
use tonic::Status;
use tonic::transport::Channel;

pub(crate) const TOKEN: &str = "test-admin-token";
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) type Rows = Vec<Vec<String>>;

pub(crate) struct Server {
    folder: TempDir,
    environment: Vec<(&'static str, String)>,
    process: Option<Child>,
    watchdog: Option<Sender<()>>,
    address: String,
    http: String,
}

impl Server {
    pub(crate) async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// A server in which a few rows are enough to stage, spill and seal epochs.
    pub(crate) async fn start_shrunk() -> Self {
        Self::start_with(&[("ASOFDB_TEST_SHRINK_LIMITS", "1")]).await
    }

    /// The same on PostgreSQL and S3. `None` if they are not there, which `tests/services.py` sees to.
    pub(crate) async fn start_shared() -> Option<Self> {
        let (Ok(postgres), Ok(s3)) = (std::env::var("ASOFDB_TEST_POSTGRES"), std::env::var("ASOFDB_TEST_S3")) else {
            let why = "this needs PostgreSQL's initdb and SeaweedFS's weed on the path, and to be run by tests/run";
            assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "{why}");
            // `eprintln!` would be captured, and shown only on a failure.
            _ = writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name().unwrap_or_default());
            return None;
        };
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let mut admin = sqlx::PgConnection::connect(&format!("{postgres}/postgres")).await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE SCHEMA {name}"))).execute(&mut admin).await.unwrap();
        let mut server = Self::unstarted(&[
            ("ASOFDB_TEST_SHRINK_LIMITS", "1"),
            ("ASOFDB_CATALOG", &format!("{postgres}/postgres?options=-csearch_path%3D{name}")),
            ("ASOFDB_WAREHOUSE", &format!("s3://tests/{name}")),
            ("AWS_ENDPOINT_URL", &s3),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        server.launch().await;
        Some(server)
    }

    pub(crate) async fn start_replica(&self) -> Self {
        let mut replica = Self::unstarted(&[("ASOFDB_READ_ONLY", "true")]);
        replica.environment.extend(self.environment.clone());
        replica.launch().await;
        replica
    }

    pub(crate) async fn start_with(environment: &[(&'static str, &'static str)]) -> Self {
        let mut server = Self::unstarted(environment);
        server.launch().await;
        server
    }

    pub(crate) fn unstarted(environment: &[(&'static str, &str)]) -> Self {
        let environment = environment.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        Self {
            folder: TempDir::new().unwrap(),
            environment,
            process: None,
            watchdog: None,
            address: String::new(),
            http: String::new(),
        }
    }

    /// For the next launch.
    pub(crate) fn set_variable(&mut self, name: &'static str, value: &std::path::Path) {
        self.environment.push((name, value.display().to_string()));
    }

    /// It holds the data folder.
    pub(crate) fn root(&self) -> &std::path::Path {
        self.folder.path()
    }

    pub(crate) fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub(crate) async fn launch(&mut self) {
        assert!(self.try_launch().await, "it exited: {}", self.log());
    }

    /// Says whether it got as far as listening.
    pub(crate) async fn try_launch(&mut self) -> bool {
        let (log, logged) = (self.folder.path().join("log"), self.log().len());
        let process = Command::new(binary())
            .args(["serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--pg", "127.0.0.1:0", "--data"])
            .arg(self.data())
            .env_clear()
            // The host's zone must never show.
            .envs([("ASOFDB_ADMIN_TOKEN", TOKEN), ("TZ", "Asia/Tokyo")])
            .envs(self.environment.clone())
            .stdin(Stdio::null())
            .stderr(std::fs::File::options().create(true).append(true).open(&log).unwrap())
            .spawn();
        let process = self.process.insert(process.unwrap());
        self.watchdog = Some(watch(process.id()));
        // From the log, since a full disk has no room for `server.json`.
        let addresses = || {
            let log = std::fs::read_to_string(&log).unwrap();
            let (flight, http) =
                log[logged..].split_once(" on grpc://")?.1.split_once('\n')?.0.split_once(" and http://")?;
            Some((format!("http://{flight}"), http.to_owned()))
        };
        eventually("the server to start", || addresses().is_some() || process.try_wait().unwrap().is_some()).await;
        addresses().map(|found| (self.address, self.http) = found).is_some()
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub(crate) fn kill(&mut self) {
        self.watchdog = None;
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub(crate) async fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        assert!(Command::new("sh").args(["-c", "kill $0", &process.id().to_string()]).status().unwrap().success());
        eventually("the server to stop", || process.try_wait().unwrap().is_some()).await;
        self.watchdog = None;
        assert!(process.wait().unwrap().success(), "{}", self.log());
    }

    pub(crate) async fn crash_and_restart(&mut self) {
        self.kill();
        self.launch().await;
    }

    /// A new socket, with no token.
    pub(crate) async fn channel(&self) -> Channel {
        Channel::from_shared(self.address.clone()).unwrap().connect().await.unwrap()
    }

    pub(crate) async fn client(&self) -> Client {
        self.client_with(TOKEN).await
    }

    pub(crate) async fn client_with(&self, token: &str) -> Client {
        let mut flight = FlightSqlServiceClient::new(self.channel().await);
        flight.set_token(token.to_owned());
        // This client keeps no cookies, so it names a connection of its own.
        flight.set_header("cookie", format!("asofdb_session={}n", uuid::Uuid::new_v4().simple()));
        Client(flight)
    }

    /// Creates a principal, such as `AGENT scout`, and connects as it.
    pub(crate) async fn principal(&self, kind_and_name: &str) -> Client {
        self.client_with(&self.client().await.value(&format!("CREATE {kind_and_name}")).await).await
    }

    /// A connection by PostgreSQL's protocol.
    pub(crate) async fn postgres(&self, user: &str, token: &str) -> sqlx::PgConnection {
        let log = self.log();
        let address = log.rsplit_once("PostgreSQL's protocol is at ").unwrap().1.lines().next().unwrap();
        sqlx::PgConnection::connect(&format!("postgres://{user}:{token}@{address}/asofdb")).await.unwrap()
    }

    pub(crate) fn address(&self) -> &str {
        self.address.trim_start_matches("http://")
    }

    /// The text that `/healthz` gives.
    pub(crate) fn health(&self) -> String {
        let address = &self.http;
        let mut socket = std::net::TcpStream::connect(address).unwrap();
        write!(socket, "GET /healthz HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").unwrap();
        std::io::read_to_string(socket).unwrap().lines().last().unwrap().to_owned()
    }

    /// How many files a folder of the warehouse holds.
    pub(crate) fn file_count(&self, folder: &str) -> usize {
        std::fs::read_dir(self.data().join("warehouse").join(folder)).map_or(0, Iterator::count)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.log());
        }
    }
}

pub(crate) fn binary() -> String {
    std::env::var("ASOFDB_BINARY").unwrap_or(env!("CARGO_BIN_EXE_asofdb").to_owned())
}

/// Kills a server that outlives the timeout, which fails any test that waits for it. Dropping the result calls that off.
fn watch(process_id: u32) -> Sender<()> {
    let ((sender, receiver), timeout) = (channel(), Duration::from_secs(setting("ASOFDB_TEST_TIMEOUT", 600)));
    std::thread::spawn(move || {
        if receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            eprintln!("The test took more than {timeout:?}.");
            _ = Command::new("sh").args(["-c", "kill -9 $0", &process_id.to_string()]).status();
        }
    });
    sender
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[derive(Clone)]
pub(crate) struct Client(pub FlightSqlServiceClient<Channel>);

pub(crate) fn status(error: FlightError) -> Status {
    match error {
        FlightError::Tonic(status) => *status,
        other => panic!("not an answer of the server: {other}"),
    }
}

impl Client {
    pub(crate) async fn fetch(&mut self, info: FlightInfo) -> Result<Vec<RecordBatch>, Status> {
        let ticket = info.endpoint[0].ticket.clone().unwrap();
        let batches: Vec<RecordBatch> =
            self.0.do_get(ticket).await.map_err(status)?.try_collect().await.map_err(status)?;
        let announced = info.try_decode_schema().unwrap();
        batches.iter().for_each(|batch| assert_eq!(*batch.schema(), announced));
        Ok(batches)
    }

    pub(crate) async fn try_run(&mut self, sql: &str) -> Result<Rows, Status> {
        let info = self.0.execute(sql.to_owned(), None).await.map_err(status)?;
        Ok(rows(&self.fetch(info).await?))
    }

    pub(crate) async fn run(&mut self, sql: &str) -> Rows {
        self.try_run(sql).await.unwrap_or_else(|error| panic!("{sql}\n{error}"))
    }

    /// Asks until a query's first value is `expected`.
    pub(crate) async fn wait_for(&mut self, sql: &str, expected: &str) {
        let start = Instant::now();
        while self.value(sql).await != expected {
            assert!(start.elapsed() < PATIENCE, "gave up waiting for {expected} from {sql}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub(crate) async fn assert_verified(&mut self) {
        assert_eq!(self.run("CALL system.verify()").await[0][4], "[]");
    }

    pub(crate) async fn refusal(&mut self, sql: &str) -> Status {
        self.try_run(sql).await.expect_err(sql)
    }

    pub(crate) async fn value(&mut self, sql: &str) -> String {
        self.run(sql).await.remove(0).remove(0)
    }
}

pub(crate) fn rows(batches: &[RecordBatch]) -> Rows {
    let options = FormatOptions::new().with_null("NULL");
    let mut rows = Vec::new();
    for batch in batches {
        let columns: Vec<_> =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        rows.extend(
            (0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row).to_string()).collect()),
        );
    }
    rows
}

/// A test's size or seed, which a variable can change.
pub(crate) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub(crate) fn copy_folder(from: &std::path::Path, to: &std::path::Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}
