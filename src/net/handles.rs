//! Things that clients open and may never close.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use asofdb_catalog::model::rights::Identity;
use parking_lot::Mutex;

/// Forgets what has gone unused for too long. An owner that has too many loses its own oldest, and nobody else's.
pub(crate) struct Handles<K, V> {
    idle_max: Duration,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    entries: HashMap<K, Entry<V>>,
    counts: HashMap<Identity, usize>,
}

struct Entry<V> {
    owner: Identity,
    used: Instant,
    value: V,
}

impl<K: Eq + Hash, V> State<K, V> {
    fn keep(&mut self, is_kept: impl Fn(&Entry<V>) -> bool) {
        self.entries.retain(|_, entry| is_kept(entry));
        self.entries.shrink_to_fit();
        self.counts.clear();
        self.entries.values().for_each(|entry| *self.counts.entry(entry.owner.clone()).or_default() += 1);
    }
}

impl<K: Eq + Hash, V> Handles<K, V> {
    pub(crate) fn new(idle_max: Duration) -> Self {
        Self { idle_max, state: Mutex::new(State { entries: HashMap::new(), counts: HashMap::new() }) }
    }

    pub(crate) fn insert(&self, key: K, owner: &Identity, count_max: usize, value: V) {
        Self::add(&mut self.state.lock(), key, owner, count_max, value);
    }

    /// For a key that several requests may bring at once.
    pub(crate) fn get_or_insert(&self, key: K, owner: &Identity, count_max: usize, value: V) -> V
    where
        V: Clone,
    {
        let mut state = self.state.lock();
        match state.entries.get(&key).filter(|entry| entry.used.elapsed() <= self.idle_max) {
            Some(entry) => entry.value.clone(),
            None => {
                Self::add(&mut state, key, owner, count_max, value.clone());
                value
            }
        }
    }

    fn add(state: &mut State<K, V>, key: K, owner: &Identity, count_max: usize, value: V) {
        if state.counts.get(owner).is_some_and(|count| *count >= count_max) {
            // A tenth at a time, so that a client that never closes anything costs little.
            let mut times: Vec<Instant> =
                state.entries.values().filter(|entry| entry.owner == *owner).map(|entry| entry.used).collect();
            let cutoff = *times.select_nth_unstable(count_max / 10).1;
            state.keep(|entry| entry.owner != *owner || entry.used > cutoff);
        }
        if state.entries.insert(key, Entry { owner: owner.clone(), used: Instant::now(), value }).is_none() {
            *state.counts.entry(owner.clone()).or_default() += 1;
        }
    }

    pub(crate) fn remove(&self, key: &K) -> Option<V> {
        let mut state = self.state.lock();
        let entry = state.entries.remove(key)?;
        state.counts.entry(entry.owner).and_modify(|count| *count -= 1);
        (entry.used.elapsed() <= self.idle_max).then_some(entry.value)
    }

    pub(crate) fn get(&self, key: &K) -> Option<V>
    where
        V: Clone,
    {
        let mut state = self.state.lock();
        let entry = state.entries.get_mut(key).filter(|entry| entry.used.elapsed() <= self.idle_max)?;
        entry.used = Instant::now();
        Some(entry.value.clone())
    }

    pub(crate) fn sweep(&self) {
        let mut state = self.state.lock();
        if state.entries.values().any(|entry| entry.used.elapsed() > self.idle_max) {
            state.keep(|entry| entry.used.elapsed() <= self.idle_max);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().entries.len()
    }
}
