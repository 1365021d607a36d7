//! The checks of the property tests, for the fuzz targets.

#[path = "../tests/gateway/properties/checks.rs"]
pub mod checks;
#[path = "../tests/gateway/properties/journal.rs"]
mod journal;
