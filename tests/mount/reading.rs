use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::errno::Errno;

use crate::support::*;

/// The most that hedges can have added. A busy machine causes a few.
fn hedged_bytes(site: &Site) -> usize {
    let requests = site.s3.state().requests.clone();
    let ranges = requests.iter().filter_map(|request| request.header("range")?["bytes=".len()..].split_once('-'));
    let longest =
        ranges.map(|(first, last)| last.parse::<usize>().unwrap() + 1 - first.parse::<usize>().unwrap()).max();
    site.status().counters.hedges as usize * longest.unwrap_or(0)
}

#[test]
fn files_of_every_size_read_back_cold_warm_and_after_a_remount() {
    for flags in [&[][..], &["--no-passthrough"], &["--prefetch", "off"], &["--max-cache-size", "0"]] {
        let site = Site::new();
        let sizes = [0, 1, 4095, 4097, MIB - 1, MIB, MIB + 1, 9 * MIB + 17];
        let objects = sizes.map(|size| site.s3.put(&format!("d/{size}"), random(size as u64, size)));
        for pass in 0..2 {
            site.mount(flags);
            for (size, bytes) in sizes.iter().zip(&objects) {
                assert!(fs::read(site.path(&format!("d/{size}"))).unwrap() == *bytes, "{size} {flags:?}");
                assert!(*size == 0 || map(site.path(&format!("d/{size}")))[..] == *bytes);
            }
            let (sent, all) = (site.s3.take_sent(), sizes.iter().sum::<usize>());
            let (least, most) = match pass {
                // With no cache, the second open of each may fetch it again.
                _ if flags.contains(&"0") => (all, 2 * all),
                0 => (all, all),
                _ => (0, 0),
            };
            assert!((least..=most + hedged_bytes(&site)).contains(&sent), "{sent} {flags:?}");
            site.unmount();
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn shared_mappings_direct_reads_and_many_threads_agree() {
    let site = Site::new();
    let bytes = site.s3.put("a", random(1, 24 * MIB + 5));
    site.mount(&[]);
    for _cold_then_warm in 0..2 {
        let direct = direct(site.path("a"));
        let file = File::open(site.path("a")).unwrap();
        // SAFETY: the file never changes.
        let shared = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        std::thread::scope(|scope| {
            for mut rng in (0..32).map(fastrand::Rng::with_seed) {
                let (direct, file, shared, bytes) = (&direct, &file, &shared, &bytes);
                scope.spawn(move || {
                    for _ in 0..10 {
                        let (at, length) = (rng.usize(..22 * MIB), rng.usize(1..2 * MIB));
                        assert!(shared[at..at + length] == bytes[at..at + length]);
                        assert!(
                            read_at(if rng.bool() { direct } else { file }, at, length).unwrap()
                                == bytes[at..at + length]
                        );
                    }
                });
            }
        });
        assert_eq!(direct.read_at(&mut [0; 4096], 24 * MIB as u64).unwrap(), 5);
        assert!(shared[..] == bytes);
    }
}

#[test]
fn a_cached_file_gets_passthrough_beside_an_older_mapping_and_keeps_its_inode() {
    if lacks(Need::Passthrough) {
        return;
    }
    let site = Site::new();
    let bytes = site.s3.put("a", random(2, 8 * MIB));
    site.mount(&[]);
    let (inode, cold) = (fs::metadata(site.path("a")).unwrap().ino(), map(site.path("a")));
    assert!(cold[..] == bytes);
    site.wait_until_drained();
    let (before, warm) = (site.status(), File::open(site.path("a")).unwrap());
    assert!(read_at(&warm, 0, bytes.len()).unwrap() == bytes && cold[..] == bytes);
    assert_eq!([warm.metadata().unwrap().ino(), fs::metadata(site.path("a")).unwrap().ino()], [inode; 2]);
    let after = site.status();
    assert_eq!((after.passthrough, after.counters.passthrough_opens), (true, 1));
    assert_eq!(after.counters.served_bytes, before.counters.served_bytes);
}

#[test]
fn without_passthrough_a_cached_file_is_served_and_the_log_says_why_once() {
    let site = Site::new();
    let bytes = site.s3.put("a", random(2, 8 * MIB));
    site.succeed(&["warm", "s3://models/a"]);
    site.mount(&["--no-passthrough"]);
    (0..2).for_each(|_| assert!(map(site.path("a"))[..] == bytes));
    assert_eq!((site.status().counters.passthrough_opens, site.log().matches("passthrough is off").count()), (0, 1));
}

#[test]
fn a_descriptor_can_be_reopened_through_proc_after_its_file_is_cached() {
    let site = Site::new();
    let bytes = site.s3.put("a", random(3, 6 * MIB));
    site.mount(&[]);
    let file = File::open(site.path("a")).unwrap();
    read_at(&file, 0, bytes.len()).unwrap();
    for _ in 0..2 {
        assert!(fs::read(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file))).unwrap() == bytes);
    }
}

#[test]
fn two_mounts_on_one_cache_fetch_each_byte_once() {
    let first = Site::new();
    let second = Site::with(first.s3.clone());
    let bytes = first.s3.put("a", random(4, 48 * MIB));
    first.s3.state().latency = std::time::Duration::from_millis(20);
    let sites = [&first, &second];
    sites.iter().for_each(|site| site.mount(&["--cache", first.cache().to_str().unwrap()]));
    std::thread::scope(|scope| sites.map(|site| scope.spawn(|| assert!(map(site.path("a"))[..] == bytes))).map(drop));
    let (sent, hedged) = (first.s3.take_sent(), sites.map(hedged_bytes).iter().sum::<usize>());
    assert!((bytes.len()..=bytes.len() + hedged).contains(&sent), "{sent}");
}

#[test]
fn a_model_larger_than_the_cache_streams_through_within_the_limit() {
    let site = Site::new();
    let objects = ["a", "b", "c"].map(|name| (name, site.s3.put(name, random(name.as_bytes()[0].into(), 40 * MIB))));
    site.mount(&["--max-cache-size", "16", "--memory-target", "32"]);
    for (name, bytes) in objects {
        assert!(map(site.path(name))[..] == bytes);
        assert!(
            site.cache_files("data").iter().map(|path| path.metadata().map_or(0, |m| m.blocks() * 512)).sum::<u64>()
                <= 16 << 20
        );
    }
    assert!(site.s3.take_sent() < 150 * MIB);
}

#[test]
fn a_shard_streams_once_while_the_next_one_waits_in_memory() {
    let site = Site::new();
    let shards = [1, 2].map(|n| format!("model-0000{n}-of-00002.bin"));
    let contents = [0, 1].map(|n| site.s3.put(&shards[n], random(n as u64, 96 * MIB)));
    site.mount(&["--prefetch", "model", "--max-cache-size", "1", "--memory-target", "64"]);
    for (name, bytes) in shards.iter().zip(contents) {
        assert!(map(site.path(name))[..] == bytes);
    }
    let sent = site.s3.take_sent();
    assert!(sent < 230 * MIB, "{sent} bytes were sent");
}

#[test]
fn a_read_only_mount_refuses_every_change() {
    let site = Site::new();
    site.s3.put("a", "x");
    site.mount(&[]);
    let a = site.path("a");
    for outcome in [
        save(&a, b""),
        save(site.path("b"), b""),
        fs::remove_file(&a),
        fs::create_dir(site.path("d")),
        fs::rename(&a, site.path("b")),
    ] {
        assert_eq!(errno(outcome), Some(Errno::EROFS));
    }
}

#[test]
fn the_serving_process_keeps_to_its_memory_target() {
    let site = Site::new();
    let bytes = site.s3.put("a.bin", random(1, 400 * MIB));
    // Blocks have nowhere to go, and their reader takes none until the prefetch has had its way.
    site.mount(&[
        "--memory-target",
        "64",
        "--max-cache-size",
        "0",
        "--max-borrowed-memory",
        "0",
        "--prefetch",
        "model",
    ]);
    let status = format!("/proc/{}/status", site.status().pid);
    let own_mib = || {
        let text = fs::read_to_string(&status).unwrap();
        text.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
    };
    let (file, mut most) = (direct(site.path("a.bin")), 0);
    eventually("the heap filled", || site.status().memory.undrained_bytes >= 4 << 20);
    for at in (0..400).map(|block| block * MIB) {
        assert!(read_at(&file, at, MIB).unwrap() == bytes[at..at + MIB]);
        most = own_mib().max(most);
    }
    assert!(most <= 64, "{most} MiB");
}
