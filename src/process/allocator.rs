//! The process's allocator.

use std::ffi::{c_int, c_long};

use asofdb_meter::Metered;
use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: Metered<MiMalloc> = Metered(MiMalloc);

/// What the allocator holds back for speed is about 150 MiB under load, which matters only up to about here.
const SMALL_MEMORY_BYTES: usize = 1 << 30;

/// `mi_option_purge_delay`, which the crate does not name.
const PURGE_DELAY: c_int = 15;

unsafe extern "C" {
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// With little `--memory`, freed memory goes back to the system within 10 ms, and no huge page holds it up. Otherwise it
/// stays for ten seconds, since a short query would spend a tenth of its time on getting it back.
pub(crate) fn fit_to(memory_bytes: usize) {
    asofdb_meter::limit_process(memory_bytes);
    if memory_bytes > SMALL_MEMORY_BYTES {
        mi_option_set(PURGE_DELAY, 10_000);
    } else {
        mi_option_set(PURGE_DELAY, 10);
        #[cfg(target_os = "linux")]
        // SAFETY: it takes numbers and touches no memory. If it fails, huge pages stay in use.
        unsafe {
            libc::prctl(libc::PR_SET_THP_DISABLE, 1 as c_long, 0 as c_long, 0 as c_long, 0 as c_long);
        }
    }
}
