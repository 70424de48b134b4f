//! Checks the hash chain, every file, each register's rows against their digests, and state against its registers.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Store;
use super::removal::PAGE_COMMITS;
use crate::definitions::Head;
use crate::disk::file::StoredFile;
use crate::log::RecordLog;
use crate::log::chain::{Chunk, link};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::register::Register;
use crate::register::written::WrittenRows;

const PROBLEMS_MAX: usize = 100;

/// What a check of the whole database found.
#[derive(Default)]
pub struct Verdict {
    pub commit: CommitId,
    /// The head's, as it is stored.
    pub hash: String,
    pub files: u64,
    pub rows: u64,
    /// Each names a commit or a file.
    pub problems: Vec<String>,
    /// The state tables whose files were checked, and whose rows could not be derived again to compare them.
    pub unchecked: BTreeSet<String>,
}

impl Verdict {
    fn note(&mut self, problem: impl ToString) {
        let problem = problem.to_string();
        if self.problems.len() < PROBLEMS_MAX && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }
}

fn pages(first: CommitId, last: CommitId) -> impl Iterator<Item = (CommitId, CommitId)> {
    (first.0..=last.0)
        .step_by(PAGE_COMMITS as usize)
        .map(move |start| (CommitId(start), last.min(CommitId(start + PAGE_COMMITS - 1))))
}

/// Checks all that is stored.
#[derive(Clone, Copy)]
pub struct Verifier<'a> {
    pub(super) store: &'a Store,
}

impl Verifier<'_> {
    /// `expected` is a commit's hash, as it was noted earlier. Writers go on meanwhile.
    pub async fn verify(self, expected: Option<(CommitId, blake3::Hash)>) -> Result<Verdict> {
        let _past = self.store.past.read().await;
        self.store.log.settle().await?;
        let head = self.store.head();
        let mut verdict = Verdict { commit: head.commit, ..Verdict::default() };
        for damage in self.store.database.damage().await? {
            verdict.note(self.store.database.error(damage));
        }
        self.verify_chain(&mut verdict).await.unwrap_or_else(|error| verdict.note(error));
        if let Some((commit, hash)) = expected {
            match self.store.database.hash(commit).await? {
                Some(found) if found == hash => {}
                Some(found) => {
                    verdict.note(format!("Commit {commit} has the hash {found}, and not the one that was expected."))
                }
                None => verdict.note(format!("Commit {commit} is missing: the log ends at commit {}.", head.commit)),
            }
        }
        let registers: Vec<_> = self.store.live.registers.read().values().cloned().collect();
        for register in registers {
            self.verify_register_files(&register, &mut verdict).await.unwrap_or_else(|error| verdict.note(error));
            self.verify_rows(&register, &mut verdict).await.unwrap_or_else(|error| verdict.note(error));
        }
        self.verify_state(&head, &mut verdict).await.map(|()| verdict)
    }

    async fn verify_chain(self, verdict: &mut Verdict) -> Result<()> {
        let mut previous = self.store.database.hash(CommitId(0)).await?;
        for (first, last) in pages(CommitId::FIRST, verdict.commit) {
            let (mut covered, mut entries) = (
                self.store.database.covered(first, last).await?,
                self.store.database.commits(first, last).await?.into_iter().peekable(),
            );
            let mut indexed = BTreeSet::new();
            for table in self.store.head().definitions.every_table().map(|table| table.id).collect::<Vec<_>>() {
                indexed.extend(
                    self.store
                        .database
                        .table_commits(table, first, last)
                        .await?
                        .into_iter()
                        .map(|commit| (CommitId(commit), table)),
                );
            }
            for commit in (first.0..=last.0).map(CommitId) {
                let (entry, (definitions, chunks)) =
                    (entries.next_if(|entry| entry.commit == commit), covered.remove(&commit).unwrap_or_default());
                match (&entry, previous) {
                    (None, _) => verdict.note(format!("Commit {commit} is missing from the log.")),
                    (Some(entry), Some(previous)) if link(previous, entry, &definitions, &chunks) != entry.hash => {
                        verdict.note(format!(
                            "Commit {commit} does not have its hash: its entry, a definition or a digest was changed."
                        ));
                    }
                    (Some(entry), _) if !entry.tables.iter().all(|(table, _)| indexed.contains(&(commit, *table))) => {
                        verdict.note(format!("Commit {commit} is missing from the index of its tables."))
                    }
                    _ => {}
                }
                previous = entry.map(|entry| entry.hash);
            }
        }
        verdict.hash = previous.map(|hash| hash.to_string()).unwrap_or_default();
        Ok(())
    }

    /// `held` stay on disk meanwhile.
    async fn verify_files(
        self,
        held: Vec<Arc<StoredFile>>,
        mut paths: BTreeSet<String>,
        verdict: &mut Verdict,
    ) -> Result<()> {
        paths.extend(held.iter().map(|file| file.relative.clone()));
        verdict.files += paths.len() as u64;
        let folder = self.store.folder.clone();
        let problems: Vec<Error> =
            spawn_blocking(move || paths.iter().filter_map(|path| folder.verify(path).err()).collect()).await?;
        problems.into_iter().for_each(|problem| verdict.note(problem));
        Ok(())
    }

    async fn verify_register_files(self, register: &Arc<Register>, verdict: &mut Verdict) -> Result<()> {
        let (_upkeep, own, folder) = (register.upkeep.lock().await, register.clone(), self.store.folder.clone());
        let named = spawn_blocking(move || own.format_files(&folder)).await?.map_err(|error| verdict.note(error));
        self.verify_files(register.stored_files(), named.unwrap_or_default(), verdict).await?;
        let own = register.clone();
        spawn_blocking(move || own.check_summaries()).await?.into_iter().for_each(|problem| verdict.note(problem));
        Ok(())
    }

    async fn verify_rows(self, register: &Arc<Register>, verdict: &mut Verdict) -> Result<()> {
        let (name, mut rows) = (register.definition(0)?.name.clone(), WrittenRows::all(register));
        let stray = |at: Position| format!("{name} has rows of commit {} that the commit did not write.", at.commit);
        for (first, last) in pages(register.horizon().next(), verdict.commit) {
            let chunks = self.store.database.chunks(register.id, (first, last), verdict.commit).await?;
            let times = self
                .store
                .live
                .timeline
                .times_of(&chunks.iter().map(|chunk| chunk.first.commit.0).collect::<Vec<_>>())
                .await?;
            let read = move || {
                let each = chunks
                    .into_iter()
                    .map(|chunk: Chunk| Ok((rows.skip_to(chunk.first)?, rows.contents(&chunk)?, chunk)));
                (each.collect::<Result<Vec<_>>>(), rows)
            };
            let found;
            (found, rows) = spawn_blocking(read).await?;
            for ((skipped, contents, chunk), time) in found?.into_iter().zip(times) {
                skipped.into_iter().for_each(|at| verdict.note(stray(at)));
                verdict.rows += contents.rows;
                if !chunk.has_contents(contents.hash) || contents.times.into_iter().flatten().any(|own| own.0 != time) {
                    verdict.note(format!(
                        "The rows of {name} in commit {} are not those that it wrote.",
                        chunk.first.commit
                    ));
                }
            }
        }
        let end = Position::end_of(verdict.commit);
        spawn_blocking(move || rows.skip_to(end)).await??.into_iter().for_each(|at| verdict.note(stray(at)));
        Ok(())
    }

    async fn verify_state(self, head: &Head, verdict: &mut Verdict) -> Result<()> {
        let mut names = BTreeSet::new();
        for history in self.store.live.all_histories() {
            let (name, end) =
                (head.definitions.last_name(history.table()).clone(), head.definitions.end_of(history.table()));
            let difference = history.first_difference(end.map_or(head.commit, CommitId::previous)).await;
            self.verify_files(history.stored_files(), BTreeSet::new(), verdict).await?;
            match difference {
                Ok(None) => {}
                Ok(Some(commit)) => verdict.note(format!("{name} at commit {commit} is not what its registers give.")),
                Err(error) if error.kind() == ErrorKind::Stalled => _ = verdict.unchecked.insert(name.to_string()),
                Err(error) => verdict.note(error),
            }
            names.insert(name);
        }
        let mut outcomes = Vec::new();
        for name in names {
            outcomes.push(self.store.publishing().paimon_table(&name).await?.verify().await?);
        }
        for table in head.definitions.every_table().map(|table| table.id).collect::<Vec<_>>() {
            if let Some(exposed) = self.store.publishing().exposed_table(table).await? {
                outcomes.push(exposed.verify().await?);
            }
        }
        for (files, problems) in outcomes {
            verdict.files += files;
            problems.into_iter().for_each(|problem| verdict.note(problem));
        }
        Ok(())
    }
}
