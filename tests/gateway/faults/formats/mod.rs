//! The data that a gateway of each stored format left at a `kill -9`, in `tests/stored/`. Every later gateway must open it.

mod disk;
mod redis;
mod scenario;
