use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};

use crate::support::*;

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

const HARMS: [fn(&Path); 5] = [
    |path| fs::remove_file(path).unwrap(),
    |path| writable(path).set_len(100).unwrap(),
    |path| writable(path).set_len(100).and_then(|()| writable(path).set_len(6 << 20)).unwrap(),
    |path| writable(path).write_all_at(&[7; 300], path.metadata().unwrap().len() - 300).unwrap(),
    |path| {
        fallocate(
            writable(path),
            FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
            0,
            2 << 20,
        )
        .unwrap()
    },
];

#[test]
fn damage_between_opens_costs_a_refetch() {
    for flags in [&[][..], &["--no-passthrough"]] {
        let site = Site::new();
        site.mount(&[&["--metadata-ttl", "minimal"], flags].concat());
        for (case, (extension, harm)) in ["data", "map"].iter().flat_map(|e| HARMS.map(|harm| (e, harm))).enumerate() {
            let bytes = site.s3.put(&case.to_string(), random(case as u64, 6 * MIB));
            site.wait_until_closed();
            site.succeed(&["cache", "prune"]);
            site.succeed(&["warm", &format!("s3://models/{case}")]);
            site.cache_files(extension).iter().for_each(|path| harm(path));
            assert!(map(site.path(&case.to_string()))[..] == bytes, "case {case} {flags:?}");
        }
    }
}

#[test]
fn damage_under_an_open_file_costs_a_refetch() {
    let site = Site::new();
    site.mount(&["--metadata-ttl", "minimal", "--prefetch", "off"]);
    let everything: fn(&Path) = |path| drop(fs::remove_dir_all(path.ancestors().nth(4).unwrap()));
    for (case, harm) in HARMS.into_iter().chain([everything]).enumerate() {
        let bytes = site.s3.put(&case.to_string(), random(case as u64, 6 * MIB));
        let file = File::open(site.path(&case.to_string())).unwrap();
        site.cache_files("data").iter().for_each(|path| harm(path));
        assert!(read_at(&file, 0, 6 * MIB).unwrap() == bytes, "case {case}");
        assert!(fs::read(site.path(&case.to_string())).unwrap() == bytes, "case {case}");
    }
}

#[test]
fn verify_finds_rot_that_left_no_other_trace() {
    let site = Site::new();
    let bytes = site.s3.put("a", random(1, 3 * MIB));
    site.succeed(&["warm", "s3://models/a"]);
    let data = writable(&site.cache_files("data")[0]);
    let modified = data.metadata().unwrap().modified().unwrap();
    data.write_all_at(&[!bytes[MIB]], 1 << 20).and_then(|()| data.set_modified(modified)).unwrap();
    assert!(site.refuse(&["cache", "verify"]).contains("1 blocks were damaged"));
    site.s3.take_sent();
    site.mount(&[]);
    assert!(fs::read(site.path("a")).unwrap() == bytes);
    assert_eq!(site.s3.take_sent(), MIB);
}
