use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::families::{Families, Visit};
use super::family::Choice;
use super::view::View;
use crate::intent::process::Process;
use crate::origin::Version;
use crate::tree::Files;

const SHARDS: [&str; 3] = ["model-1-of-3.safetensors", "model-2-of-3.safetensors", "model-3-of-3.safetensors"];
const MODEL: [&str; 5] = ["config.json", "tokenizer.json", SHARDS[0], SHARDS[1], SHARDS[2]];
const SHELL: u32 = 2;

/// A bucket in which each file is the number of its upload.
struct Rig {
    families: Families,
    bucket: BTreeMap<&'static str, u64>,
    keeps_old_versions: bool,
    dead: BTreeSet<u32>,
    last_pid: u32,
    now: Instant,
}

impl Rig {
    fn new(keeps_old_versions: bool) -> Self {
        let (families, dead, bucket) = (Families::default(), BTreeSet::new(), MODEL.map(|name| (name, 1)).into());
        Self { families, bucket, keeps_old_versions, dead, last_pid: 10, now: Instant::now() }
    }

    fn upload(&mut self, names: &[&'static str], number: u64) {
        self.bucket.extend(names.iter().map(|&name| (name, number)));
    }

    fn start(&mut self, parent: u32) -> Process {
        self.last_pid += 1;
        let process = Process { id: self.last_pid, ancestors: vec![parent], started: self.now };
        self.now += Duration::from_millis(100);
        process
    }

    /// The upload that the process gets, or 0 if the open fails.
    fn open(&mut self, process: &Process, path: &str) -> u64 {
        self.now += Duration::from_millis(50);
        let version = |(name, &size): (&&str, &u64)| Version::new(*name, size, "e", 0);
        let view = View([(String::new(), Files::of("", self.bucket.iter().map(version)))].into());
        let is_alive = |pid| !self.dead.contains(&pid);
        let visit = Visit { scope: "", path, process, is_alive: &is_alive, now: self.now };
        let version: Arc<Version> = match self.families.choose(visit, &view) {
            Choice::Current => view.get(path).unwrap().clone(),
            Choice::Kept(old) if self.keeps_old_versions => old,
            _ => {
                self.families.fail(visit);
                return 0;
            }
        };
        self.families.take(visit, &version, &view);
        self.families.of_member("", process.id).unwrap().confirm(process.id, path, self.now);
        version.size
    }

    /// It stops at the first failure.
    fn load(&mut self, process: &Process, paths: &[&str]) -> Vec<u64> {
        paths.iter().map(|path| self.open(process, path)).take_while(|&upload| upload > 0).collect()
    }
}

#[test]
fn a_load_gets_one_version_or_fails_and_its_retry_gets_the_new_one() {
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(rng.bool());
        let changed: Vec<&str> = MODEL.into_iter().filter(|_| rng.u8(..4) > 0).collect();
        let new = |path: &str| 1 + u64::from(changed.contains(&path));
        let mut paths = MODEL.to_vec();
        rng.shuffle(&mut paths[1..]);
        if rng.bool() {
            paths = paths.into_iter().flat_map(|path| vec![path; 1 + usize::from(SHARDS.contains(&path))]).collect();
        }
        let (loader, (before, after)) = (rig.start(SHELL), paths.split_at(rng.usize(..=paths.len())));
        let mut got = rig.load(&loader, before);
        rig.upload(&changed, 2);
        if before.last() != after.first() {
            rig.now += Duration::from_secs(rng.u64(..60));
        }
        got.extend(rig.load(&loader, after));
        let all_new: Vec<u64> = paths.iter().map(|path| new(path)).collect();
        assert!(got.iter().all(|&upload| upload == 1) || all_new.starts_with(&got), "seed {seed}: {got:?}");
        assert!(got.len() == paths.len() || !rig.keeps_old_versions, "seed {seed} failed needlessly");
        let again = if rng.bool() { loader } else { rig.start(SHELL) };
        rig.now += Duration::from_secs(1);
        assert_eq!(rig.load(&again, &paths), all_new, "seed {seed}");
    }
}

#[test]
fn ranks_share_a_version_and_strangers_do_not() {
    let mut rig = Rig::new(true);
    let (engine, twin) = (rig.start(SHELL), rig.start(SHELL));
    rig.open(&engine, "config.json");
    rig.upload(&MODEL, 2);
    rig.now += Duration::from_secs(40);
    let (worker, stranger) = (rig.start(engine.id), rig.start(SHELL));
    assert_eq!(rig.load(&stranger, &MODEL), [2; 5]);
    assert_eq!(rig.load(&twin, &MODEL[..3]), [1; 3]);
    assert_eq!(rig.load(&worker, &MODEL), [1; 5]);
    let restarted = rig.start(engine.id);
    assert_eq!(rig.load(&restarted, &MODEL), [2; 5]);
}

#[test]
fn a_failed_rank_does_not_free_the_others_to_mix() {
    let mut rig = Rig::new(false);
    let ranks = [rig.start(SHELL), rig.start(SHELL)];
    ranks.iter().for_each(|rank| assert_eq!(rig.open(rank, SHARDS[0]), 1));
    rig.upload(&SHARDS, 2);
    assert_eq!(ranks.each_ref().map(|rank| rig.open(rank, SHARDS[1])), [0, 0]);
    assert_eq!(rig.load(&ranks[0], &SHARDS), [2; 3]);
}

#[test]
fn the_commands_of_a_script_are_one_load() {
    let mut rig = Rig::new(true);
    let mut cat = |path, upload| {
        rig.upload(&MODEL, upload);
        let process = rig.start(SHELL);
        let got = rig.open(&process, path);
        rig.dead.insert(process.id);
        got
    };
    assert_eq!([cat(SHARDS[0], 1), cat(SHARDS[1], 2), cat(SHARDS[2], 2), cat(SHARDS[0], 2)], [1, 1, 1, 2]);
}

#[test]
fn one_who_polls_the_settings_sees_them_change() {
    let mut rig = Rig::new(true);
    let poller = rig.start(SHELL);
    for upload in 1..4 {
        rig.upload(&MODEL, upload);
        assert_eq!(rig.load(&poller, &MODEL[..2]), [upload; 2]);
    }
}

#[test]
fn an_old_tokenizer_never_gets_new_weights() {
    let mut rig = Rig::new(true);
    let loader = rig.start(SHELL);
    rig.load(&loader, &MODEL[..2]);
    rig.upload(&MODEL, 2);
    assert_eq!([rig.open(&loader, "config.json"), rig.open(&loader, SHARDS[0])], [2, 0]);
    assert_eq!(rig.load(&loader, &MODEL), [2; 5]);
}

#[test]
fn a_refresh_spares_a_load_under_way_and_own_changes_end_one() {
    let mut rig = Rig::new(true);
    let [done, starting, writer] = [3, 4, 5].map(|parent| rig.start(parent));
    rig.load(&done, &SHARDS);
    rig.open(&starting, "config.json");
    rig.open(&writer, "config.json");
    rig.upload(&MODEL, 2);
    rig.families.note_change(SHARDS[0], &writer, &|_| true);
    rig.families.refresh("", &|_| true);
    assert_eq!([done, starting, writer].map(|process| rig.open(&process, "tokenizer.json")), [2, 1, 2]);
}
