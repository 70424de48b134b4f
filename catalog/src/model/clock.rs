//! The one source of time.

use std::fmt;
use std::sync::atomic::{AtomicI64, Ordering};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// Microseconds since 1970 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_timestamp_micros(self.0) {
            Some(time) => time.format("%Y-%m-%d %H:%M:%S%.f+00:00").fmt(f),
            None => write!(f, "{} microseconds from 1970", self.0),
        }
    }
}

/// The source of the present time. It may step backwards: commit times increase regardless.
pub trait Clock: Send + Sync + 'static {
    fn now(&self) -> Timestamp;

    /// How far the machine's clock has jumped ahead of this one.
    fn ignored_micros(&self) -> i64 {
        0
    }
}

/// The machine's own clock.
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp(Utc::now().timestamp_micros())
    }
}

/// Clocks that differ by less count as agreeing. A step by NTP is mostly far smaller.
pub const CLOCK_SLACK_MICROS: i64 = 60_000_000;

/// The machine's clock, without its jumps ahead. Commit times never go back, so one commit at such a time would move all later ones.
pub struct SteadyClock {
    /// The most that the machine's clock has been ahead of `uptime_micros`, jumps aside.
    offset: AtomicI64,
}

/// It goes on while the machine sleeps, which `Instant` does not.
fn uptime_micros() -> i64 {
    #[cfg(target_os = "linux")]
    const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    unsafe { libc::clock_gettime(CLOCK, &raw mut time) };
    time.tv_sec * 1_000_000 + time.tv_nsec / 1_000
}

impl Default for SteadyClock {
    fn default() -> Self {
        Self { offset: AtomicI64::new(SystemClock.now().0 - uptime_micros()) }
    }
}

impl SteadyClock {
    /// The machine's time, and the jump that is in it.
    fn read(&self) -> (i64, i64) {
        let (machine, uptime) = (SystemClock.now().0, uptime_micros());
        match machine - uptime - self.offset.load(Ordering::Relaxed) {
            jump if jump > CLOCK_SLACK_MICROS => (machine, jump),
            _ => {
                self.offset.fetch_max(machine - uptime, Ordering::Relaxed);
                (machine, 0)
            }
        }
    }
}

impl Clock for SteadyClock {
    fn now(&self) -> Timestamp {
        let (machine, jump) = self.read();
        Timestamp(machine - jump)
    }

    fn ignored_micros(&self) -> i64 {
        self.read().1
    }
}
