//! Bytes on their way from memory to the disk, and who owns the fetching of them.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::prefetch::{put_model, shard_name};
use crate::restarts::kill_server;
use crate::support::*;

const WAYS: [&[&str]; 4] = [&[], &["--no-passthrough"], &["--max-borrowed-memory", "0"], &["--loader-copies", "0"]];

/// By the format in docs/cache.md.
fn is_every_large_file_durable(site: &Site) -> bool {
    let is_large = |map: &&std::path::PathBuf| map.with_extension("data").metadata().unwrap().len() >= MIB as u64;
    let maps = site.cache_files("map");
    !maps.is_empty() && maps.iter().filter(is_large).all(|map| fs::read(map).unwrap()[56..88] == [b'*'; 32])
}

#[test]
fn a_model_drains_becomes_durable_and_leaves_no_memory_borrowed() {
    for flags in WAYS {
        let site = Site::new();
        let shards = put_model(&site.s3, 0);
        site.mount(&[flags, &["--prefetch", "model"]].concat());
        (1..=3).for_each(|n| assert!(map(site.path(&shard_name(n)))[..] == shards[n - 1], "{flags:?}"));
        site.wait_until_drained();
        assert!(is_every_large_file_durable(&site), "{flags:?}");
        eventually("the memory given back", || site.status().memory.borrowed_bytes < MIB as u64);
        site.unmount();
        site.mount(&["--offline"]);
        (1..=3).for_each(|n| assert!(map(site.path(&shard_name(n)))[..] == shards[n - 1], "{flags:?}"));
    }
}

#[test]
fn an_unmount_straight_after_a_load_loses_nothing() {
    for flags in WAYS {
        let site = Site::new();
        let bytes = site.s3.put("a", random(1, 80 * MIB));
        site.mount(flags);
        assert!(map(site.path("a"))[..] == bytes);
        site.unmount();
        assert!(is_every_large_file_durable(&site), "{flags:?}");
        site.mount(&["--offline"]);
        assert!(map(site.path("a"))[..] == bytes, "{flags:?}");
    }
}

#[test]
fn warm_returns_only_when_even_small_files_are_durable() {
    let site = Site::new();
    put_model(&site.s3, 0);
    site.succeed(&["warm", "s3://models/m"]);
    let maps = site.cache_files("map");
    assert!(maps.len() == 5 && maps.iter().all(|map| fs::read(map).unwrap()[56..88] == [b'*'; 32]));
}

#[test]
fn a_saved_file_and_one_sealed_in_another_boot_become_durable() {
    let site = Site::new();
    let bytes = random(1, 3 * MIB);
    site.mount(&["--writable"]);
    save(site.path("a"), &bytes).unwrap();
    eventually("the save durable", || is_every_large_file_durable(&site));
    site.unmount();
    File::options().write(true).open(&site.cache_files("map")[0]).unwrap().write_all_at(&[b'0'; 32], 56).unwrap();
    site.mount(&[]);
    assert!(fs::read(site.path("a")).unwrap() == bytes);
    eventually("durable again", || is_every_large_file_durable(&site));
    assert_eq!(site.s3.take_sent(), 0);
}

#[test]
fn kills_during_loads_and_drains_give_no_wrong_byte() {
    if lacks(Need::Resend) {
        return;
    }
    for flags in &WAYS[..2] {
        let site = Site::new();
        let objects: Vec<_> = (0..6).map(|n| site.s3.put(&n.to_string(), random(n, 40 * MIB))).collect();
        site.mount(&[flags, &["--prefetch", "model"][..]].concat());
        let mut mappings = Vec::new();
        for (n, bytes) in objects.iter().enumerate() {
            mappings.push(map(site.path(&n.to_string())));
            assert!(mappings[n][..20 * MIB] == bytes[..20 * MIB]);
            kill_server(&site);
        }
        assert!(mappings.iter().zip(&objects).all(|(mapping, bytes)| mapping[..] == *bytes));
        drop(mappings);
        site.wait_until_drained();
        (0..6).for_each(|n| assert!(map(site.path(&n.to_string()))[..] == objects[n]));
        site.unmount();
        site.succeed(&["cache", "verify"]);
    }
}

#[test]
fn prefetch_ends_with_a_killed_loader_and_outlasts_failures_for_a_living_one() {
    for is_killed in [true, false] {
        let site = Site::new();
        let size = site.s3.put("a", random(1, 24 * MIB)).len() as u64;
        // With passthrough, the open would wait for the file.
        site.mount(&["--prefetch", "model", "--read-timeout", "1", "--no-passthrough"]);
        let is_healed = Arc::new(AtomicBool::new(false));
        let heals = is_healed.clone();
        site.s3.fail(move |request| {
            let is_later_block = request.header("range").is_some_and(|range| !range.starts_with("bytes=0-"));
            (is_later_block && !heals.load(Ordering::Relaxed)).then_some(Fault::Status(503))
        });
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 3<\"$0\"; echo; exec sleep 60"]).arg(site.path("a"));
        let mut loader = shell.stdout(Stdio::piped()).spawn().unwrap();
        loader.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        eventually("a flight given up", || site.log().contains("cannot read from the store"));
        if is_killed {
            loader.kill().unwrap();
            eventually("the prefetch ended", || site.status().is_idle);
        }
        is_healed.store(true, Ordering::Relaxed);
        site.wait_until_drained();
        let cached = site.json(&["cache", "list"])["objects"][0]["cached_bytes"].as_u64().unwrap();
        loader.kill().unwrap();
        loader.wait().unwrap();
        assert_eq!(cached == size, !is_killed, "{cached} bytes are cached");
    }
}

#[test]
fn prefetches_in_flight_end_with_their_loader() {
    let site = Site::new();
    site.s3.put("a", random(1, 200 * MIB));
    site.mount(&["--prefetch", "model", "--no-passthrough"]);
    site.s3
        .fail(|request| request.header("range").filter(|range| !range.starts_with("bytes=0-")).map(|_| Fault::Crawl));
    assert!(site.shell("head -c 1 a").output().unwrap().status.success());
    eventually("the prefetch ended", || site.status().is_idle);
    assert!(site.status().counters.fetched_bytes < 100 * MIB as u64);
}

#[test]
fn the_limit_stays_with_the_cache_and_looking_evicts_nothing() {
    let site = Site::new();
    put_model(&site.s3, 0);
    site.s3.put("other", random(1, 8 * MIB));
    site.succeed(&["warm", "s3://models/other", "--max-cache-size", "9"]);
    site.succeed(&["inspect", "s3://models/m/model.safetensors.index.json", "--max-cache-size", "1"]);
    site.succeed(&["doctor", "--max-cache-size", "1"]);
    assert_eq!(site.cache_files("data").iter().map(|data| data.metadata().unwrap().size()).sum::<u64>(), 8 << 20);
    site.mount(&[]);
    assert_eq!(site.status().cache.limit_bytes, 9 << 20);
    site.succeed(&["warm", "s3://models/other", "--max-cache-size", "1TiB"]);
    assert_eq!(site.status().cache.limit_bytes, 1 << 40);
}

#[test]
fn a_buffer_that_two_mounts_have_pinned_is_given_back() {
    if lacks(Need::Passthrough) {
        return;
    }
    let first = Site::new();
    let (sites, bytes) = ([&first, &Site::with(first.s3.clone())], first.s3.put("a.bin", random(1, 16 * MIB)));
    let cache = first.cache();
    // With no room on the disk, both have to map the buffer.
    let flags = ["--prefetch", "model", "--max-cache-size", "0", "--cache", cache.to_str().unwrap()];
    sites.iter().for_each(|site| site.mount(&flags));
    let mappings = sites.map(|site| map(site.path("a.bin")));
    assert!(mappings.iter().all(|mapping| mapping[..] == bytes));
    assert_eq!(sites.map(|site| site.status().memory.pinned_bytes), [16 << 20; 2]);
    drop(mappings);
    first.succeed(&["warm", "s3://models/a.bin", "--max-cache-size", "1GiB"]);
    eventually("the memory given back", || first.status().memory.borrowed_bytes < MIB as u64);
}

#[test]
fn a_complete_file_gets_passthrough_at_every_moment_of_its_way_to_the_disk() {
    if lacks(Need::Passthrough) {
        return;
    }
    let site = Site::new();
    let bytes = site.s3.put("a.bin", random(1, MIB).repeat(256));
    site.mount(&["--prefetch", "model"]);
    assert!(read_at(&File::open(site.path("a.bin")).unwrap(), 0, MIB).unwrap() == bytes[..MIB]);
    // An open pins the buffer, so the next one waits until part of the buffer has been freed.
    loop {
        let is_durable = is_every_large_file_durable(&site);
        eventually("the pin ended", || site.status().memory.pinned_bytes == 0);
        if site.status().memory.borrowed_bytes < 256 << 20 {
            assert!(read_at(&File::open(site.path("a.bin")).unwrap(), 0, MIB).unwrap() == bytes[..MIB]);
        }
        assert_eq!(site.status().counters.served_bytes, 0);
        if is_durable {
            break;
        }
    }
}

#[test]
fn a_stopped_process_that_has_claimed_blocks_holds_up_no_write_back() {
    let site = Site::new();
    let bytes = site.s3.put("a", random(1, 8 * MIB));
    site.mount(&["--prefetch", "off"]);
    let file = File::open(site.path("a")).unwrap();
    site.wait_until_drained();
    let cache = weightfs_cache::Cache::open(&site.cache(), None).unwrap();
    let _claim = cache.existing(&cache.list()[0].name, 8 << 20).unwrap().claim(0..8).unwrap().unwrap();
    assert!(read_at(&file, 0, 8 * MIB).unwrap() == bytes);
    eventually("the file durable", || is_every_large_file_durable(&site));
}
