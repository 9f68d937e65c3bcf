#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weightfs_fuzz::check_parse(&[b"PK\x03\x04", bytes].concat());
});
