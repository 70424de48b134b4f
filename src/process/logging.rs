//! The log, which holds no token and no value from a row.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// `ASOFDB_LOG` overrides `default`, for asofdb's own lines.
pub(crate) fn start(default: &str) {
    let wanted = EnvFilter::try_from_env("ASOFDB_LOG").unwrap_or_else(|_| default.into());
    // Below this level, libraries log headers, SQL and plans.
    let is_safe = filter_fn(|line| line.target().starts_with("asofdb") || *line.level() == Level::ERROR);
    let output =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry().with(wanted).with(is_safe).with(output).init();

    // A panic's message often quotes the value that caused it.
    std::panic::set_hook(Box::new(|panic| match panic.location() {
        Some(place) => tracing::error!("a thread panicked at {place}"),
        None => tracing::error!("a thread panicked"),
    }));
}
