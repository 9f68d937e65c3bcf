#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weightfs_fuzz::check_parse(&[b"GGUF\x03\0\0\0", bytes].concat());
});
