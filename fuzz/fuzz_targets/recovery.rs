#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| haip_fuzz::checks::recovery(bytes));
