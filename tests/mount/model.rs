//! Random operations against a plain in-memory reference. `WEIGHTFS_SEEDS=200` runs more of them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use bytes::Bytes;

use crate::restarts::kill_server;
use crate::support::*;

const FAULTS: [Fault; 4] = [Fault::Status(500), Fault::Status(503), Fault::Truncate, Fault::NoAnswer];

#[test]
fn the_mount_agrees_with_a_map() {
    let with_kills = !lacks(Need::Resend);
    for seed in 0..std::env::var("WEIGHTFS_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        run(seed, with_kills);
    }
}

fn run(seed: u64, with_kills: bool) {
    let (site, mut rng) = (Site::new(), fastrand::Rng::with_seed(seed));
    site.s3.quirks().versioned = true;
    let mut flags = vec!["--writable", "--max-cache-size", "14", "--max-staging-size", "40", "--part-size", "5MiB"];
    flags.extend((seed % 2 == 1).then_some("--no-passthrough"));
    site.mount(&flags);
    let (mut files, mut open) = (BTreeMap::<String, Bytes>::new(), Vec::<(File, Bytes)>::new());
    for step in 0..200 {
        let [name, other] = [(); 2].map(|()| format!("f{}", rng.u8(..5)));
        let largest = [100, MIB, 7 * MIB][rng.usize(..3)];
        let (path, content) = (site.path(&name), Bytes::from(random(rng.u64(..), rng.usize(1..largest))));
        let operation = rng.u8(..20);
        println!("seed {seed}, step {step}: operation {operation} on {name}, {other}, {}", content.len());
        match (operation, files.get(&name).cloned()) {
            (0 | 1, _) => {
                files.insert(name.clone(), site.s3.put(&name, content));
            }
            (2 | 3, _) => {
                save(&path, &content).unwrap();
                files.insert(name, content);
            }
            (4, _) => {
                let file = File::create(site.path("temporary")).unwrap();
                file.write_all_at(&content, 0)
                    .and_then(|()| fs::rename(site.path("temporary"), &path))
                    .and(close(file))
                    .unwrap();
                files.insert(name, content);
            }
            (5, _) => site.s3.fail_every(rng.u32(4..9), FAULTS[rng.usize(..FAULTS.len())]),
            (6, _) => site.s3.heal(),
            (7, _) if rng.bool() && with_kills => kill_server(&site),
            (7, _) => {
                open.clear();
                site.unmount();
                site.mount(&flags);
            }
            (8, _) => drop(site.succeed(&["cache", "prune"])),
            (9, _) => assert!(names(&site.root).iter().eq(files.keys())),
            (10..=12, _) if !open.is_empty() => {
                let (file, expected) = open.swap_remove(rng.usize(..open.len()));
                assert!(read_at(&file, 0, expected.len()).unwrap() == expected);
            }
            (_, None) => assert!(!path.exists()),
            (13, Some(_)) => {
                fs::remove_file(&path).unwrap();
                files.remove(&name);
            }
            (14, Some(bytes)) => {
                fs::rename(&path, site.path(&other)).unwrap();
                files.remove(&name);
                files.insert(other, bytes);
            }
            (15, Some(bytes)) => {
                let (file, at, mut changed) =
                    (File::options().write(true).open(&path).unwrap(), rng.usize(..=bytes.len()), bytes.to_vec());
                file.write_all_at(&content, at as u64).and(close(file)).unwrap();
                changed.splice(at..bytes.len().min(at + content.len()), content);
                files.insert(name, changed.into());
            }
            (16 | 17, Some(bytes)) if open.len() < 4 => open.push((File::open(&path).unwrap(), bytes)),
            (_, Some(bytes)) => {
                let (mapping, at) = (map(&path), rng.usize(..bytes.len()));
                assert!(mapping.len() == bytes.len() && mapping[at..] == bytes[at..]);
            }
        }
        assert!(
            site.s3.keys().iter().eq(files.keys())
                && files.iter().all(|(key, bytes)| site.s3.get(key).as_ref() == Some(bytes))
        );
    }
}
