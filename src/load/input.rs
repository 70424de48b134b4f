//! A file's bytes, which can be read again and again, whether they came from a pipe or are compressed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use asofdb_catalog::definitions::loads::LoadedFile;
use flate2::read::MultiGzDecoder;

use super::Result;

const BUFFER_BYTES: usize = 64 << 10;
/// Parquet must be decompressed to disk. It is compressed already, so only a file made to fill the disk grows more.
pub(super) const UNPACKED_TIMES_MAX: u64 = 200;

/// A file or standard input, which can be read more than once.
#[derive(Clone)]
pub(crate) struct Input {
    pub label: String,
    pub bytes: u64,
    file: Arc<File>,
    is_gzip: bool,
    /// How far the latest reader has got.
    position: Arc<AtomicU64>,
}

struct Reader(Arc<File>, u64, Arc<AtomicU64>);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read_at(buffer, self.1)?;
        self.1 += count as u64;
        self.2.store(self.1, Ordering::Relaxed);
        Ok(count)
    }
}

fn copy(mut from: impl Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut from, &mut file).map(|_| file)
}

impl Input {
    /// `-` is standard input.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let is_stdin = path.as_os_str() == "-";
        let label = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
        let open = || {
            let file = if is_stdin { copy(io::stdin().lock())? } else { File::open(path)? };
            let file = if file.metadata()?.is_file() { file } else { copy(file)? };
            let mut start = [0; 2];
            file.read_at(&mut start, 0)?;
            Ok::<_, io::Error>((file.metadata()?.len(), Arc::new(file), start == [0x1f, 0x8b]))
        };
        let (bytes, file, is_gzip) = open().map_err(|cause| format!("{label}: {cause}"))?;
        Ok(Self { label, bytes, file, is_gzip, position: Arc::default() })
    }

    /// Under the same name.
    pub(super) fn with_contents(&self, file: File) -> Result<Self> {
        Ok(Self { bytes: file.metadata()?.len(), file: Arc::new(file), is_gzip: false, ..self.clone() })
    }

    /// Reads it all. Neither its name nor gzip changes its digest.
    pub(crate) fn identify(&self) -> Result<LoadedFile> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.read()).map_err(|cause| format!("{}: {}", self.label, unreadable(cause)))?;
        let name = self.label.rsplit('/').next().unwrap_or_default().replace(char::is_control, "\u{fffd}");
        Ok(LoadedFile { name, digest: hasher.finalize().to_hex().to_string() })
    }

    pub(super) fn read(&self) -> Box<dyn BufRead + Send> {
        let reader = Reader(self.file.clone(), 0, self.position.clone());
        match self.is_gzip {
            true => Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(reader))),
            false => Box::new(BufReader::with_capacity(BUFFER_BYTES, reader)),
        }
    }

    pub(super) fn start(&self, bytes: u64) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        self.read().take(bytes).read_to_end(&mut start).map_err(unreadable)?;
        Ok(start)
    }

    pub(super) fn position(&self) -> u64 {
        self.position.load(Ordering::Relaxed)
    }

    /// For a format that is not read from start to end.
    pub(super) fn unpacked(&self) -> Result<File> {
        if !self.is_gzip {
            return Ok(self.file.try_clone()?);
        }
        let bytes_max = self.bytes.saturating_mul(UNPACKED_TIMES_MAX);
        match copy(self.read().take(bytes_max)).map_err(unreadable)? {
            file if file.metadata()?.len() < bytes_max => Ok(file),
            _ => Err(format!("it grows to more than {UNPACKED_TIMES_MAX} times its size. Decompress it first.").into()),
        }
    }

    /// In lower case, and the one before any `.gz`.
    pub(super) fn extension(&self) -> String {
        let name = self.label.to_lowercase();
        name.trim_end_matches(".gz").rsplit_once('.').map(|(_, extension)| extension.to_owned()).unwrap_or_default()
    }
}

pub(super) fn unreadable(cause: io::Error) -> String {
    match cause.kind() {
        // Only our own readers give this kind, and they say what is wrong.
        io::ErrorKind::Other => format!("{cause}."),
        _ => format!("it is cut short or damaged: {cause}."),
    }
}
