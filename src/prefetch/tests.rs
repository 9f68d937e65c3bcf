use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use serde::Deserialize;

use super::PrefetchMode;
use super::hints::{Hints, Opener};
use super::load::{Conditions, Load, LoadAction};
use super::planner::Tensors;
use super::waiting::is_worth_waiting;
use crate::format::{self, Format};
use crate::process::Process;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const LOADER: u32 = 7;

fn opener(id: u32) -> Opener {
    Opener { process: Process { id, ancestors: Vec::new(), started: Instant::now() }, program: None }
}

/// A load on a link that delivers at once.
struct Rig {
    load: Load,
    now: Instant,
    conditions: Conditions,
    fetched: Vec<RangeSet<u64>>,
    others: Vec<LoadAction>,
}

impl Rig {
    fn new(mode: PrefetchMode, sizes: &[u64], buffer_capacity: u64) -> Self {
        let now = Instant::now();
        let mut load = Load::new(mode, sizes.len(), 512 << 10, now);
        sizes.iter().enumerate().for_each(|(shard, &size)| load.set_size(shard, size, 0));
        let conditions = Conditions { rate: 1250e6, buffer_capacity };
        Self { load, now, conditions, fetched: vec![RangeSet::new(); sizes.len()], others: Vec::new() }
    }

    fn follow(&mut self) {
        for step in self.load.steps(self.conditions, self.now) {
            match step {
                LoadAction::Fetch(fetch) => self.fetched[fetch.shard].insert(fetch.bytes),
                other => self.others.push(other),
            }
        }
    }

    fn open(&mut self, shard: usize) {
        self.load.open(shard, LOADER, self.now);
        self.follow();
    }

    fn read(&mut self, shard: usize, bytes: Range<u64>, missed: bool) {
        self.load.read(shard, bytes.clone(), missed, self.now);
        self.fetched[shard].insert(bytes);
        self.follow();
    }

    fn pass(&mut self, seconds: u64, is_alive: bool) {
        for _ in 0..seconds * 10 {
            self.now += Duration::from_millis(100);
            self.load.tick(|_| is_alive, self.now);
            self.follow();
        }
    }

    fn bytes(&self) -> u64 {
        self.fetched.iter().flat_map(RangeSet::iter).map(|run| run.end - run.start).sum()
    }
}

#[derive(Deserialize)]
struct Trace {
    shards: Vec<Vec<(String, u64, u64)>>,
    /// The shards first.
    paths: Vec<String>,
    /// Milliseconds, kind, path, and a read's range or else the process.
    cold: Vec<(u64, String, usize, u64, u64)>,
    /// What the mount that made the trace went on to fetch.
    fetched: u64,
}

/// Returns the bytes asked for in all, and the shards that were known to be wanted whole once their open returned.
fn replay(trace: &Trace) -> (u64, Vec<bool>) {
    let sizes: Vec<u64> =
        trace.shards.iter().map(|tensors| tensors.iter().map(|tensor| tensor.2).max().unwrap()).collect();
    let (mut rig, mut hints) = (Rig::new(PrefetchMode::Auto, &sizes, 100 * GIB), Hints::default());
    for (shard, list) in trace.shards.iter().enumerate() {
        let mut tensors = Tensors::default();
        list.iter().for_each(|(name, start, end)| tensors.add(name, *start..*end));
        rig.load.describe(shard, sizes[shard], Some(tensors));
    }
    let (start, mut known_whole) = (rig.now, vec![None; sizes.len()]);
    for (milliseconds, kind, index, first, second) in &trace.cold {
        let (now, path, is_shard) =
            (start + Duration::from_millis(*milliseconds), &trace.paths[*index], *index < sizes.len());
        if let Some(deadline) = rig.load.deadline().filter(|&deadline| deadline <= now) {
            rig.now = deadline;
            rig.follow();
        }
        rig.now = now;
        match (&**kind, is_shard) {
            ("missing", _) => hints.note_missing(LOADER, path, now),
            ("open", false) if format::is_index(path) => {
                if hints.take_unsharded_lookup(LOADER, path, now) {
                    rig.load.unsharded_file_missed(LOADER, now);
                }
                rig.load.index_read(LOADER, now);
            }
            ("open", false) => hints.note_open(&opener(LOADER), path, now),
            ("open", true) => {
                rig.open(*index);
                let format = if path.ends_with(".bin") { Format::TorchZip } else { Format::Safetensors };
                rig.load.classified(*index, LOADER, Some(format), hints.hints_for(&opener(LOADER), path, now), now);
                rig.follow();
                known_whole[*index].get_or_insert(rig.load.is_whole(*index));
            }
            ("close", true) => rig.load.close(*index, LOADER),
            ("read" | "miss", true) => rig.read(*index, *first..*second, kind == "miss"),
            _ => {}
        }
    }
    (rig.bytes(), known_whole.into_iter().map(Option::unwrap).collect())
}

#[test]
fn recorded_loads_get_what_they_got_when_they_were_recorded() {
    let (never, after_one, always) = ([false; 5], [false, true, true, true, true], [true; 5]);
    for (name, known_whole) in [
        ("load_file", after_one),
        ("numpy", after_one),
        ("ranks", after_one),
        ("direct", after_one),
        ("transformers", always),
        ("torch_bin", always),
        ("stage", never),
        ("headers", never),
    ] {
        let json = std::fs::read(format!("{}/tests/traces/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let trace: Trace = serde_json::from_slice(&json).unwrap();
        let (bytes, found_whole) = replay(&trace);
        // The mount also fetched headers, and how far it looked ahead followed its estimate of the network.
        assert!(bytes.abs_diff(trace.fetched) < trace.fetched / 12 + 8 * MIB, "{name}: {bytes} for {}", trace.fetched);
        assert_eq!(found_whole, known_whole, "{name}");
    }
}

#[test]
fn a_reader_of_headers_that_looks_for_the_same_files_as_from_pretrained_gets_no_weights() {
    for (pause_ms, has_read_config, expected) in [(2, true, 0), (80, false, 0), (80, true, 3 * GIB)] {
        let (mut rig, mut hints) = (Rig::new(PrefetchMode::Auto, &[GIB; 3], 100 * GIB), Hints::default());
        if has_read_config {
            hints.note_open(&opener(LOADER), "config.json", rig.now);
        }
        rig.load.unsharded_file_missed(LOADER, rig.now);
        rig.now += Duration::from_millis(pause_ms);
        for shard in 0..3 {
            rig.open(shard);
            // Waiting for a header is no pause of the program's.
            rig.now += Duration::from_millis(40);
            let loader_hints = hints.hints_for(&opener(LOADER), "shard", rig.now);
            rig.load.classified(shard, LOADER, Some(Format::Safetensors), loader_hints, rig.now);
            rig.load.close(shard, LOADER);
            rig.follow();
        }
        assert_eq!(rig.bytes(), expected, "after {pause_ms} ms");
    }
}

#[test]
fn a_close_that_arrives_just_after_the_next_open_is_no_sign_of_a_whole_load() {
    for (is_closed_in_time, expected) in [(true, 0), (false, 3 * GIB)] {
        let mut rig = Rig::new(PrefetchMode::Auto, &[GIB; 3], 100 * GIB);
        let mut hints = Hints::default();
        hints.note_open(&opener(LOADER), "config.json", rig.now);
        (0..2).for_each(|shard| rig.open(shard));
        rig.load.classified(
            1,
            LOADER,
            Some(Format::Safetensors),
            hints.hints_for(&opener(LOADER), "b", rig.now),
            rig.now,
        );
        if is_closed_in_time {
            rig.load.close(0, LOADER);
        }
        rig.now = rig.load.deadline().unwrap();
        rig.follow();
        assert_eq!(rig.bytes(), expected);
    }
}

#[test]
fn a_load_lasts_while_its_process_or_a_mapping_does_and_the_next_starts_afresh() {
    let mut rig = Rig::new(PrefetchMode::Model, &[GIB; 2], 100 * GIB);
    rig.open(0);
    rig.pass(60, false);
    rig.load.close(0, LOADER);
    rig.pass(60, true);
    assert_eq!(rig.others, []);
    rig.pass(2, false);
    assert_eq!(rig.others, [LoadAction::Abandon]);
    rig.fetched.iter_mut().for_each(RangeSet::clear);
    rig.open(1);
    assert_eq!(rig.bytes(), 2 * GIB);
}

#[test]
fn a_miss_in_what_had_arrived_asks_for_what_follows_it_again() {
    let mut rig = Rig::new(PrefetchMode::Model, &[GIB], 100 * GIB);
    rig.open(0);
    rig.fetched[0].clear();
    rig.read(0, 0..MIB, true);
    assert_eq!(rig.bytes(), MIB, "one read is no run");
    (1..4).for_each(|at| rig.read(0, at * MIB..(at + 1) * MIB, true));
    assert_eq!(rig.bytes(), 17 * 4 * MIB);
}

#[test]
fn an_open_judges_its_wait_only_by_what_it_has_seen() {
    let after = |seconds, arrived, lacking| is_worth_waiting(Duration::from_secs(seconds), arrived, lacking);
    assert!(after(1, 0, 50 * GIB) && after(2, 2 * GIB, 14 * GIB));
    assert!(!after(2, 2 * GIB, 48 * GIB) && !after(3, 0, MIB) && !after(30, 50 * GIB, MIB));
}
