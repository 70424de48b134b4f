//! Things that clients open and may never close.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Forgets what has gone unused for too long, and when full, what has gone unused longest.
pub(super) struct Handles<K, V> {
    count_max: usize,
    idle_max: Duration,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    entries: HashMap<K, (Instant, V)>,
    swept: Instant,
}

impl<K: Eq + Hash, V> Handles<K, V> {
    pub(super) fn new(count_max: usize, idle_max: Duration) -> Self {
        Self { count_max, idle_max, state: Mutex::new(State { entries: HashMap::new(), swept: Instant::now() }) }
    }

    pub(super) fn insert(&self, key: K, value: V) {
        let mut state = self.state.lock();
        if state.swept.elapsed() > self.idle_max {
            state.entries.retain(|_, (used, _)| used.elapsed() <= self.idle_max);
            state.swept = Instant::now();
        }
        if state.entries.len() >= self.count_max {
            // A tenth at a time, so that a client that never closes anything costs little.
            let mut times: Vec<Instant> = state.entries.values().map(|(used, _)| *used).collect();
            let (_, cutoff, _) = times.select_nth_unstable(self.count_max / 10);
            state.entries.retain(|_, (used, _)| *used > *cutoff);
        }
        state.entries.insert(key, (Instant::now(), value));
    }

    pub(super) fn remove(&self, key: &K) -> Option<V> {
        let (used, value) = self.state.lock().entries.remove(key)?;
        (used.elapsed() <= self.idle_max).then_some(value)
    }

    pub(super) fn get(&self, key: &K) -> Option<V>
    where
        V: Clone,
    {
        let mut state = self.state.lock();
        let (used, value) = state.entries.get_mut(key).filter(|(used, _)| used.elapsed() <= self.idle_max)?;
        *used = Instant::now();
        Some(value.clone())
    }
}
