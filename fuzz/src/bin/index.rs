#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    use weightfs_fuzz::format::{choose_weights, index_shards, shard_set};
    let shards = index_shards(bytes).unwrap_or_default();
    assert!(shards.iter().all(|path| !path.starts_with('/') && path.split('/').all(|part| part != "..")));
    let files: Vec<(&str, u64)> = shards.iter().map(|path| (path.as_str(), 1)).collect();
    assert_eq!(choose_weights(&files).len(), files.len());
    assert!(shards.iter().take(2).filter_map(|path| shard_set(path)).all(|set| set.paths().len() <= 10_001));
});
