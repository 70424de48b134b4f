//! End-to-end tests. They are one binary, because each would link DataFusion again.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod clock;
mod concurrency;
#[cfg(target_os = "linux")]
mod disk;
mod evidence;
#[cfg(target_os = "linux")]
mod failpoints;
mod flight;
mod harness;
mod iceberg_reader;
mod jdbc;
mod layers;
mod limits;
mod model;
mod naive_state;
mod paimon_reader;
mod proposals;
mod replay;
mod rights;
mod rights_matrix;
mod scale;
#[cfg(target_os = "linux")]
mod simulation;
mod slt;
mod subscription;
#[cfg(target_os = "linux")]
mod upgrade;
#[cfg(target_os = "linux")]
mod wrong_clock;
