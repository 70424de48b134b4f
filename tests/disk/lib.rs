//! Preloaded into the real server, this stands between it and the system, for SQLite too.
//!
//! Every call that writes back, syncs, renames, creates a folder or removes anything in the data folder is a *failpoint*. It also
//! keeps a copy of what has been synced, which is all that a loss of power is sure to leave.
//!
//! `TEST_DISK` names a folder that holds:
//!
//! | Name | Is |
//! |---|---|
//! | `data/` | The data folder |
//! | `control` | Three 64-bit numbers: how many calls pass before the fault, the fault, and the clock's offset in seconds |
//! | `synced/file-INODE` | A file's bytes when it was last synced |
//! | `synced/folder-PATH` | A folder's entries when it was last synced, a line each: an inode or `folder`, and a name |

#![cfg(target_os = "linux")]
#![allow(clippy::missing_safety_doc)]

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

const CRASH: i64 = 1;
const FULL: i64 = 2;
const BROKEN: i64 = 3;
const ONE_SYNC_FAILS: i64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Write,
    WriteBack,
    Sync,
    Create,
    Remove,
}

struct Disk {
    data: PathBuf,
    synced: PathBuf,
    control: &'static [AtomicI64; 3],
    copying: Mutex<()>,
}

thread_local! {
    /// This library's own calls pass through it too.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn with_disk<T>(work: impl FnOnce(&Disk) -> Option<T>) -> Option<T> {
    static DISK: OnceLock<Disk> = OnceLock::new();
    if IS_INSIDE.replace(true) {
        return None;
    }
    let outcome = work(DISK.get_or_init(|| Disk::open().expect("TEST_DISK is not set up")));
    IS_INSIDE.set(false);
    outcome
}

impl Disk {
    fn open() -> io::Result<Self> {
        let root = PathBuf::from(std::env::var_os("TEST_DISK").ok_or(io::ErrorKind::NotFound)?);
        let file = fs::File::options().read(true).write(true).open(root.join("control"))?;
        // SAFETY: the file has room for the three numbers, and the mapping is never removed.
        let control = unsafe {
            &*libc::mmap(
                std::ptr::null_mut(),
                24,
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
            .cast()
        };
        let disk = Self { data: root.join("data"), synced: root.join("synced"), control, copying: Mutex::new(()) };
        if fs::create_dir(&disk.synced).is_ok() && disk.data.exists() {
            disk.sync_all(&disk.data)?;
        }
        Ok(disk)
    }

    fn sync_all(&self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| self.sync_all(&entry?.path()))?;
        }
        self.sync(path)
    }

    fn listing(&self, folder: &Path) -> PathBuf {
        let inside = folder.strip_prefix(&self.data).unwrap_or(folder);
        self.synced.join(format!("folder-{}", inside.to_string_lossy().replace('/', "+")))
    }

    /// The link keeps the inode from being given to another file.
    fn pin(&self, file: &Path) -> io::Result<u64> {
        let inode = fs::metadata(file)?.ino();
        match fs::hard_link(file, self.synced.join(format!("pin-{inode}"))) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
            _ => Ok(inode),
        }
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let (_copying, draft) = (self.copying.lock(), self.synced.join("draft"));
        if !path.is_dir() {
            // Closing any descriptor of a file drops this process's locks on it, but nothing else has the catalog open.
            fs::write(&draft, fs::read(path)?)?;
            return fs::rename(draft, self.synced.join(format!("file-{}", self.pin(path)?)));
        }
        let mut lines = String::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let what = if entry.file_type()?.is_dir() {
                Ok("folder".to_owned())
            } else {
                self.pin(&entry.path()).map(|inode| inode.to_string())
            };
            // It may have been removed meanwhile.
            lines.extend(what.map(|what| format!("{what} {}\n", entry.file_name().to_string_lossy())));
        }
        fs::write(&draft, lines).and_then(|()| fs::rename(draft, self.listing(path)))
    }

    /// The error that the call is to fail with.
    fn fault(&self, call: Call) -> Option<c_int> {
        let [countdown, fault, _] = self.control;
        let error = match (fault.load(SeqCst), call) {
            (CRASH, Call::WriteBack | Call::Sync | Call::Create | Call::Remove) => None,
            (FULL, Call::Write | Call::Create) => Some(libc::ENOSPC),
            (BROKEN, _) | (ONE_SYNC_FAILS, Call::Sync) => Some(libc::EIO),
            _ => return None,
        };
        if countdown.fetch_sub(1, SeqCst) > 0 {
            return None;
        }
        let _ = fault.compare_exchange(ONE_SYNC_FAILS, 0, SeqCst, SeqCst);
        if error.is_none() {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        error
    }
}

fn path_of(descriptor: c_int) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default()
}

unsafe fn named<'a>(path: *const c_char) -> &'a Path {
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
}

/// Sets `errno` if it does.
fn fails(call: Call, path: impl FnOnce() -> PathBuf) -> bool {
    let error = with_disk(|disk| {
        (disk.control[1].load(SeqCst) != 0 && path().starts_with(&disk.data)).then(|| disk.fault(call))?
    });
    // SAFETY: it is this thread's own.
    error.map(|error| unsafe { *libc::__errno_location() = error }).is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn write(descriptor: c_int, bytes: *const c_void, count: usize) -> isize {
    if fails(Call::Write, || path_of(descriptor)) {
        -1
    } else {
        unsafe { libc::syscall(libc::SYS_write, descriptor, bytes, count) as isize }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite64(descriptor: c_int, bytes: *const c_void, count: usize, offset: i64) -> isize {
    if fails(Call::Write, || path_of(descriptor)) {
        -1
    } else {
        unsafe { libc::syscall(libc::SYS_pwrite64, descriptor, bytes, count, offset) as isize }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite(descriptor: c_int, bytes: *const c_void, count: usize, offset: i64) -> isize {
    unsafe { pwrite64(descriptor, bytes, count, offset) }
}

/// It promises nothing, so a loss of power keeps none of it.
#[unsafe(no_mangle)]
pub extern "C" fn sync_file_range(descriptor: c_int, _offset: i64, _count: i64, _flags: c_uint) -> c_int {
    if fails(Call::WriteBack, || path_of(descriptor)) { -1 } else { 0 }
}

/// The copy takes the place of a real sync.
#[unsafe(no_mangle)]
pub extern "C" fn fsync(descriptor: c_int) -> c_int {
    if fails(Call::Sync, || path_of(descriptor)) {
        return -1;
    }
    with_disk(|disk| {
        Some(path_of(descriptor)).filter(|path| path.starts_with(&disk.data)).and_then(|path| disk.sync(&path).ok())
    });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    fsync(descriptor)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    unsafe {
        if fails(Call::Create, || named(to).into()) {
            -1
        } else {
            libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to)
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mkdir(path: *const c_char, mode: libc::mode_t) -> c_int {
    let folder = unsafe { named(path) };
    if fails(Call::Create, || folder.into()) {
        return -1;
    }
    // An earlier folder of this name has left its entries.
    with_disk(|disk| (!folder.exists()).then(|| fs::remove_file(disk.listing(folder))));
    unsafe { libc::mkdirat(libc::AT_FDCWD, path, mode) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn unlinkat(folder: c_int, path: *const c_char, flags: c_int) -> c_int {
    unsafe {
        if fails(Call::Remove, || path_of(folder).join(named(path))) {
            -1
        } else {
            libc::syscall(libc::SYS_unlinkat, folder, path, flags) as c_int
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    unsafe { unlinkat(libc::AT_FDCWD, path, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    unsafe {
        let outcome = libc::syscall(libc::SYS_clock_gettime, clock, time) as c_int;
        if clock == libc::CLOCK_REALTIME {
            (*time).tv_sec += with_disk(|disk| Some(disk.control[2].load(SeqCst))).unwrap_or(0);
        }
        outcome
    }
}
