//! The one call that stable Rust lacks. `build.rs` compiles this file by itself.

#![feature(alloc_error_hook)]

/// `hook` runs in place of the abort that follows a failed allocation. It may unwind.
pub fn set(hook: fn(std::alloc::Layout)) {
    std::alloc::set_alloc_error_hook(hook);
}
