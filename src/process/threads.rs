//! The threads that do the work.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

/// Enough for the deepest statement that the limits allow. Only what is used takes memory.
const STACK_BYTES: usize = 128 << 20;
const WAKE_EVERY: Duration = Duration::from_millis(50);

/// More threads than cores, so that long queries leave some for short ones and for commits.
fn builder(threads_per_core: usize) -> Builder {
    let mut builder = Builder::new_multi_thread();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    builder.worker_threads(cores * threads_per_core).thread_stack_size(STACK_BYTES).enable_all();
    builder
}

pub(crate) fn main_runtime() -> io::Result<Runtime> {
    builder(4).build().and_then(kept_awake)
}

/// A worker that goes from watching sockets and timers straight into long work, such as planning, wakes no other to watch them
/// (tokio-rs/tokio#4730). A task from outside does.
fn kept_awake(runtime: Runtime) -> io::Result<Runtime> {
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("waker".to_owned()).spawn(move || {
        loop {
            std::thread::sleep(WAKE_EVERY);
            handle.spawn(async {});
        }
    })?;
    Ok(runtime)
}

/// Threads of their own, which get only the time that people and writers leave.
pub(crate) fn agent_runtime() -> io::Result<Handle> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    let runtime = match RUNTIME.get() {
        Some(runtime) => runtime,
        None => builder(2)
            .thread_name("agents")
            .on_thread_start(lower_priority)
            .build()
            .and_then(kept_awake)
            .map(|new| RUNTIME.get_or_init(|| new))?,
    };
    Ok(runtime.handle().clone())
}

/// Elsewhere than on Linux, the call would slow the whole process.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes a number and touches no memory. If it fails, the thread keeps its priority.
    unsafe {
        libc::nice(10);
    }
}
