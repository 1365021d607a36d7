//! Restarts on the embedded store after the data or the clock has gone wrong.

mod undecodable;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod wall_clock;
