//! What the log has made durable, as readers see it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::group::Group;
use crate::definitions::source::SourceChange;
use crate::definitions::{DefinitionChange, Definitions, Head};
use crate::log::progress::Progress;
use crate::log::timeline::Timeline;
use crate::model::error::{Error, Result};
use crate::model::ids::TableId;
use crate::register::Register;
use crate::state::history::History;
use crate::state::history::table::StateTable;

/// The head and every table, as readers see them. Dropped tables stay here, since earlier points still read them.
pub(crate) struct Live {
    pub head: watch::Sender<Head>,
    pub timeline: Arc<Timeline>,
    pub registers: RwLock<BTreeMap<TableId, Arc<Register>>>,
    pub states: RwLock<BTreeMap<TableId, Arc<StateTable>>>,
    /// The definitions of the last erasure, from just before it changes any table. The head gets them just after.
    pub erasing: RwLock<Arc<Definitions>>,
    pub new_registers: Uncommitted<Register>,
    pub new_states: Uncommitted<StateTable>,
    /// By source. A replica keeps none.
    pub progress: RwLock<BTreeMap<String, Progress>>,
}

/// Tables that a transaction creates, and whose rows its later definitions will read. Their commit takes them over.
pub(crate) struct Uncommitted<T>(Mutex<BTreeMap<TableId, Weak<T>>>);

impl<T> Default for Uncommitted<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Uncommitted<T> {
    pub(crate) fn get(&self, id: TableId, new: impl FnOnce() -> T) -> Arc<T> {
        let mut all = self.0.lock();
        all.retain(|_, table| table.strong_count() > 0);
        let table = all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(new()));
        all.insert(id, Arc::downgrade(&table));
        table
    }

    fn take(&self, id: TableId) -> Option<Arc<T>> {
        self.0.lock().remove(&id)?.upgrade()
    }
}

impl Live {
    pub(crate) fn head(&self) -> Head {
        self.head.borrow().clone()
    }

    pub(crate) fn register(&self, id: TableId) -> Result<Arc<Register>> {
        let register = self.registers.read().get(&id).cloned();
        register.ok_or_else(|| Error::internal(format!("There is no register with id {}.", id.0)))
    }

    pub(crate) fn all_histories(&self) -> Vec<Arc<History>> {
        let generations: Vec<_> = self.states.read().values().map(|state| state.generations()).collect();
        generations.iter().flat_map(|all| all.iter().map(|(_, history)| history.clone())).collect()
    }

    pub(crate) fn announce_erasures(&self, definitions: &Arc<Definitions>) {
        if self.erasing.read().last_erasure() < definitions.last_erasure() {
            *self.erasing.write() = definitions.clone();
        }
    }

    /// Makes a durable group visible. The head moves last, so whoever sees it finds the rest.
    pub(crate) fn apply(&self, group: Group) -> Result<()> {
        let (mut times, mut has_removals) = (Vec::new(), false);
        self.announce_erasures(&group.definitions);
        for commit in group.commits {
            for change in &commit.definitions {
                has_removals |= matches!(
                    change,
                    DefinitionChange::Erase(_)
                        | DefinitionChange::Retire(_)
                        | DefinitionChange::Upgrade(_)
                        | DefinitionChange::AcceptSkipped { .. }
                        | DefinitionChange::Source {
                            change: SourceChange::Unseen { .. } | SourceChange::Copied(_),
                            ..
                        }
                );
                match change {
                    DefinitionChange::Retire(retirement) => {
                        self.register(retirement.table)?.set_horizon(retirement.horizon)
                    }
                    DefinitionChange::Create(table) if table.is_register() => {
                        let register = Register::new(table.clone(), commit.entry.commit);
                        let register = match self.new_registers.take(table.id) {
                            Some(early) => {
                                early.become_like(register);
                                early
                            }
                            None => Arc::new(register),
                        };
                        self.registers.write().insert(table.id, register);
                    }
                    DefinitionChange::Replace(table) if table.is_register() => {
                        self.register(table.id)?.alter(table.clone(), commit.entry.commit)
                    }
                    _ => {}
                }
            }
            for publication in commit.publications {
                self.register(publication.table)?.rewritten(publication, commit.entry.commit, &group.definitions);
            }
            for history in commit.histories {
                history.require(group.definitions.removals(history.table()));
                let (id, early) = (history.table().id, self.new_states.take(history.table().id));
                self.states.write().entry(id).or_insert(early.unwrap_or_default()).add(commit.entry.commit, history);
            }
            for rows in commit.appends {
                self.register(rows.table.id)?.append(rows, commit.entry.commit, commit.entry.time)?;
            }
            times.push(commit.entry.time);
        }
        for publication in group.published {
            self.register(publication.table)?.published(publication);
        }
        if has_removals {
            History::require_of_all(&self.all_histories(), &group.definitions);
        }
        if !times.is_empty() {
            self.head.send_modify(|head| {
                times.into_iter().for_each(|time| self.timeline.push(time));
                let (commit, time) = self.timeline.last();
                *head = Head { commit, time, definitions: group.definitions };
            });
        }
        for (source, progress) in group.progress {
            match progress {
                Some(progress) => self.progress.write().insert(source, progress),
                None => self.progress.write().remove(&source),
            };
        }
        Ok(())
    }
}
