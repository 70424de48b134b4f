//! Prometheus metrics. They are read from the server's own state at each request.

use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_sql::system::sources::shows_source;

use crate::net::app::App;

#[derive(Default)]
struct Page(String);

impl Page {
    /// A name that ends in `_total` is a counter.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP asofdb_{name} {help}\n# TYPE asofdb_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(labels, value)| format!("asofdb_{name}{labels} {value}\n")));
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help, [(String::new(), value)]);
    }
}

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", pairs.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).join(","))
}

/// Tables show only to a principal that can read them.
pub(super) async fn render(app: &App, principal: &Principal) -> Result<String> {
    let (store, mut page) = (app.engine.store(), Page::default());
    let (head, running, tallies) = (store.head(), app.engine.running_count(), app.engine.tallies());
    page.one("commits_total", "The number of the latest commit.", head.commit.0 as f64);
    let is_wrong = f64::from(u8::from(store.clock_trouble().is_some()));
    page.one("clock_wrong", "1 while the server's time and the machine's disagree.", is_wrong);
    page.one("statements_running", "Statements and subscriptions that are running or waiting.", running as f64);
    let each = || {
        tallies.iter().map(|((kind, is_ok), tally)| {
            (labels([("kind", kind), ("outcome", if *is_ok { "ok" } else { "error" })]), tally)
        })
    };
    page.family(
        "statements_total",
        "Statements that have ended.",
        each().map(|(labels, tally)| (labels, tally.count as f64)),
    );
    page.family(
        "statement_seconds_total",
        "The time that they took.",
        each().map(|(labels, tally)| (labels, tally.time.as_secs_f64())),
    );
    page.one("query_memory_bytes", "Memory that queries have reserved.", store.runtime().memory_pool.reserved() as f64);
    let open = (app.open_counts)().into_iter().map(|(kind, count)| (labels([("kind", kind)]), count as f64));
    page.family("open", "What Flight SQL clients have open.", open);

    let sources =
        head.definitions.sources(head.commit).filter(|(name, _)| shows_source(&head.definitions, principal, name));
    let lags: Vec<_> = sources.map(|(name, own)| (labels([("source", name)]), app.engine.lag_of(name, own))).collect();
    let seconds = lags.iter().filter_map(|(name, lag)| Some((name.clone(), lag.behind?.as_secs_f64())));
    page.family("source_lag_seconds", "How long ago a source last had nothing that is not here.", seconds);
    let late = lags.iter().map(|(name, lag)| (name.clone(), f64::from(u8::from(lag.is_late))));
    page.family("source_late", "1 while a source is past its freshness.", late);

    let (skipped, mut tables) = (store.commits().skipped_counts().await?, Vec::new());
    let readable = head
        .definitions
        .tables(head.commit)
        .filter(|table| head.definitions.allows(principal, Privilege::Select, table));
    for table in readable.filter(|table| !table.is_view() && !store.tables().is_unused(table.id)).collect::<Vec<_>>() {
        let name = labels([("schema", &table.name.schema), ("table", &table.name.table)]);
        tables.push((name, table.history(), store.publishing().status(table, head.commit, true).await?));
    }
    let lags = tables.iter().map(|(name, _, status)| (name.clone(), status.lag.unwrap_or_default().as_secs_f64()));
    page.family("table_lag_seconds", "The age of the oldest commit that a table's files lack.", lags);
    let late =
        tables.iter().map(|(name, _, status)| (name.clone(), f64::from(u8::from(status.late_because.is_some()))));
    page.family("table_late", "1 while a table is past its freshness.", late);
    let counts = tables
        .iter()
        .filter_map(|(name, history, _)| Some((name.clone(), skipped.get(&(*history)?).copied().unwrap_or(0) as f64)));
    page.family("skipped_events_total", "Events that a state table could not process.", counts);
    Ok(page.0)
}
