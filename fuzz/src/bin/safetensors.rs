#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weightfs_fuzz::check_parse(&[&(bytes.len() as u64).to_le_bytes(), bytes, &[0; 64]].concat());
});
