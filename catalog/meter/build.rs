//! Builds `alloc_hook.rs` with the compiler's unstable features allowed, for that file alone.

use std::env::var;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = var("OUT_DIR")?;
    let status = Command::new(var("RUSTC")?)
        .env("RUSTC_BOOTSTRAP", "alloc_hook")
        .args([
            "alloc_hook.rs",
            "--crate-name=alloc_hook",
            "--edition=2024",
            "--crate-type=rlib",
            "--target",
            &var("TARGET")?,
            "--out-dir",
            &folder,
        ])
        .status()?;
    println!("cargo::rustc-link-search={folder}\ncargo::rerun-if-changed=alloc_hook.rs");
    if status.success() { Ok(()) } else { Err("alloc_hook.rs does not compile".into()) }
}
