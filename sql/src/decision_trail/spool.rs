//! One agent's reads of the last hour, on disk until a proposal cites them. A restart forgets them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::{NamedTempFile, TempPath};

/// A spool is split into about this many files, so that old reads can be dropped by deleting the oldest file.
const SEGMENTS: u32 = 8;

#[derive(Default)]
pub(super) struct Spool {
    segments: VecDeque<Segment>,
}

struct Segment {
    /// The file is opened only when it is needed, so that many agents do not use up the file descriptors.
    path: TempPath,
    started: Instant,
    bytes: u64,
    entries: Vec<Entry>,
}

struct Entry {
    read_id: i64,
    offset: u64,
    /// The lengths of the receipt, and of the rows that follow it in the file.
    lengths: [u32; 2],
    written: Instant,
}

impl Spool {
    pub(super) fn add(
        &mut self,
        folder: &Path,
        (age_max, bytes_max): (Duration, usize),
        read_id: i64,
        parts: [&[u8]; 2],
    ) -> io::Result<()> {
        let has_room = |last: &Segment| {
            last.bytes < bytes_max as u64 / u64::from(SEGMENTS) && last.started.elapsed() < age_max / SEGMENTS
        };
        let mut segment = match self.segments.pop_back_if(|last| has_room(last)) {
            Some(last) => last,
            None => {
                let path = NamedTempFile::with_prefix_in("reads-", folder)?.into_temp_path();
                Segment { path, started: Instant::now(), bytes: 0, entries: Vec::new() }
            }
        };
        let mut record = Vec::new();
        parts.iter().try_for_each(|part| record.write_all(part))?;
        let outcome =
            File::options().write(true).open(&segment.path).and_then(|file| file.write_all_at(&record, segment.bytes));
        if outcome.is_ok() {
            let lengths = parts.map(|part| part.len() as u32);
            segment.entries.push(Entry { read_id, offset: segment.bytes, lengths, written: Instant::now() });
            segment.bytes += record.len() as u64;
        }
        self.segments.push_back(segment);
        while self.segments.len() > 1
            && self.segments.iter().map(|segment| segment.bytes).sum::<u64>() > bytes_max as u64
        {
            self.segments.pop_front();
        }
        outcome
    }

    /// Newest first, as a proposal mostly cites what was just read.
    pub(super) fn find(&self, read_id: i64, age_max: Duration) -> io::Result<Option<[Vec<u8>; 2]>> {
        let mut entries = self
            .segments
            .iter()
            .rev()
            .flat_map(|segment| segment.entries.iter().rev().map(move |entry| (segment, entry)));
        let found = entries.find(|(_, entry)| entry.read_id == read_id);
        let Some((segment, entry)) = found.filter(|(_, entry)| entry.written.elapsed() <= age_max) else {
            return Ok(None);
        };
        let (file, mut parts) = (File::open(&segment.path)?, entry.lengths.map(|length| vec![0; length as usize]));
        file.read_exact_at(&mut parts[0], entry.offset)?;
        file.read_exact_at(&mut parts[1], entry.offset + u64::from(entry.lengths[0]))?;
        Ok(Some(parts))
    }

    /// Deletes the segments whose reads are all too old to cite, and says whether any segment is left.
    pub(super) fn sweep(&mut self, age_max: Duration) -> bool {
        self.segments.retain(|segment| segment.entries.last().is_some_and(|entry| entry.written.elapsed() <= age_max));
        !self.segments.is_empty()
    }
}
