//! The real load, scheduler, tiers and link estimate on a machine that does not exist, in virtual time.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use weightfs_cache::BLOCK_SIZE;

use super::Mode;
use super::load::{Load, Step, Surroundings};
use crate::blocks::plan::{Action, Block, Ending, Flight, Limits, Move, Moved, Place, Plan, Role, Want};
use crate::origin::Link;

const STEP: Duration = Duration::from_millis(2);
const LATENCY: Duration = Duration::from_millis(30);
/// All in bytes a second.
const CONNECTION: f64 = 90e6;
const ONE_PUSH: f64 = 2e9;
const ONE_FILE_IN_MEMORY: f64 = 5e9;
const READING_PAGES: f64 = 25e9;
const READING_BY_FUSE: f64 = 2e9;
const READER: u64 = 1001;
const DEMAND: u64 = 1002;

struct Machine {
    cores: usize,
    memory: u64,
    memory_target: u64,
    link: f64,
    disk: f64,
}

struct Transfer {
    flight: Flight,
    rest: Range<u64>,
    starts: Instant,
    received: f64,
}

#[derive(Clone, Default)]
struct Shard {
    stored: RangeSet<u64>,
    in_memory: RangeSet<u64>,
    in_page_cache: RangeSet<u64>,
}

struct World {
    machine: Machine,
    now: Instant,
    plan: Plan<()>,
    load: Load,
    link: Link,
    blocks_in_shard: u64,
    shards: Vec<Shard>,
    /// The page cache drops its oldest.
    pushed: VecDeque<(usize, Range<u64>)>,
    pushed_blocks: u64,
    borrowed_blocks: u64,
    transfers: Vec<Transfer>,
    jobs: Vec<(Instant, Action<()>)>,
    disk_free_at: Instant,
    /// The loader's shard and block.
    position: (usize, u64),
}

impl World {
    fn new(machine: Machine, shards: usize, shard_bytes: u64) -> Self {
        let (now, blocks_in_shard) = (Instant::now(), shard_bytes / BLOCK_SIZE);
        let mut plan = Plan::new(Limits::new(machine.memory_target, machine.cores, None, true));
        let mut load = Load::new(Mode::Model, shards, 512 << 10, now);
        for shard in 0..shards {
            plan.add(shard as u64, blocks_in_shard * BLOCK_SIZE, now);
            plan.join(shard as u64, Role::User, now);
            load.set_size(shard, blocks_in_shard * BLOCK_SIZE, 0);
            load.describe(shard, blocks_in_shard * BLOCK_SIZE, None);
        }
        Self {
            machine,
            now,
            plan,
            load,
            link: Link::default(),
            blocks_in_shard,
            shards: vec![Shard::default(); shards],
            pushed: VecDeque::new(),
            pushed_blocks: 0,
            borrowed_blocks: 0,
            transfers: Vec::new(),
            jobs: Vec::new(),
            disk_free_at: now,
            position: (0, 0),
        }
    }

    /// Returns the share of the time that the link was busy, and the bytes fetched over those needed.
    fn run(mut self) -> (f64, f64) {
        let (start, needed) = (self.now, (self.shards.len() as u64 * self.blocks_in_shard * BLOCK_SIZE) as f64);
        self.open(0);
        for step in 0.. {
            if self.position.0 == self.shards.len() {
                break;
            }
            assert!(
                (self.now - start).as_secs_f64() < 3.0 * needed / self.machine.link,
                "stuck at {:?}",
                self.position
            );
            if step % 25 == 0 {
                let available = self.machine.memory - self.borrowed_blocks * BLOCK_SIZE;
                self.plan.tick(available as i64 - self.machine.memory as i64 / 16, self.machine.memory);
            }
            // A move takes less than a step.
            for _ in 0..4 {
                self.decide();
                self.now += STEP / 4;
                self.finish_jobs();
            }
            self.receive();
            self.read();
        }
        let busy = needed / self.machine.link / (self.now - start).as_secs_f64();
        (busy, self.link.bytes.load(Ordering::Relaxed) as f64 / needed)
    }

    fn open(&mut self, shard: usize) {
        self.plan.join(shard as u64, Role::Opener, self.now);
        self.plan.join(shard as u64, Role::PageReader, self.now);
        self.load.open(shard, 1, self.now);
        self.plan.set_pushing(shard as u64, self.load.pushing(shard));
    }

    fn decide(&mut self) {
        let surroundings = Surroundings { rate: self.link.rate(), available_memory: self.machine.memory };
        for step in self.load.steps(surroundings, self.now) {
            let Step::Fetch(fetch) = step else { panic!("{step:?}") };
            let blocks = fetch.bytes.start / BLOCK_SIZE..fetch.bytes.end.div_ceil(BLOCK_SIZE);
            self.plan.want(Want { owner: DEMAND, file: fetch.shard as u64, blocks }, fetch.priority);
        }
        if self.load.is_larger_than_memory() {
            self.plan.set_streaming(DEMAND);
        }
        self.plan.conditions.window = self.link.window();
        for action in self.plan.actions(self.now) {
            match action {
                Action::Fetch(flight) => {
                    let (rest, starts) = (flight.blocks.clone(), self.now + LATENCY);
                    self.transfers.push(Transfer { flight, rest, starts, received: 0.0 });
                }
                Action::Move(ref order, _) => {
                    let ends = self.end_of(order);
                    self.jobs.push((ends, action));
                }
                _ => self.jobs.push((self.now, action)),
            }
        }
        self.link.set_busy(self.plan.is_window_full());
    }

    fn end_of(&mut self, order: &Move) -> Instant {
        let bytes = ((order.blocks.end - order.blocks.start) * BLOCK_SIZE) as f64;
        match order.to {
            Place::Disk => {
                self.disk_free_at =
                    self.disk_free_at.max(self.now) + Duration::from_secs_f64(bytes / self.machine.disk);
                self.disk_free_at
            }
            // Two writes to one file take turns.
            Place::Memory => self.now + Duration::from_secs_f64(2.0 * bytes / ONE_FILE_IN_MEMORY),
            _ => self.now + Duration::from_secs_f64(bytes / ONE_PUSH),
        }
    }

    fn receive(&mut self) {
        let pair = (2 * BLOCK_SIZE) as f64;
        let is_receiving = |transfer: &Transfer| transfer.starts < self.now && transfer.received < pair;
        let receiving = self.transfers.iter().filter(|transfer| is_receiving(transfer)).count();
        let share = CONNECTION.min(self.machine.link / receiving as f64) * STEP.as_secs_f64();
        for transfer in &mut self.transfers {
            if is_receiving(transfer) {
                transfer.received += share;
            }
            let due = transfer.rest.start..transfer.rest.end.min((transfer.rest.start + 2) & !1);
            let bytes = (due.end - due.start) * BLOCK_SIZE;
            if transfer.received < bytes as f64 {
                continue;
            }
            if !self.plan.may_land(&mut transfer.flight, &transfer.rest) {
                continue;
            }
            due.clone().for_each(|block| self.plan.land(transfer.flight.file, block, (), self.now));
            (transfer.rest.start, transfer.received) = (due.end, transfer.received - bytes as f64);
            self.link.bytes.fetch_add(bytes, Ordering::Relaxed);
            self.link.note_stride(None, self.now);
            if transfer.rest.is_empty() {
                self.plan.end_flight(&transfer.flight, &transfer.rest, None, self.now);
            }
        }
        self.transfers.retain(|transfer| !transfer.rest.is_empty());
    }

    fn finish_jobs(&mut self) {
        let now = self.now;
        for (_, action) in self.jobs.extract_if(.., |(ends, _)| *ends <= now).collect::<Vec<_>>() {
            let (id, all) = (action.file(), 0..self.blocks_in_shard);
            match action {
                Action::Move(order, _) => {
                    let outcome = self.carry(&order);
                    self.report(id, order.blocks.clone());
                    self.plan.end_move(&order, outcome, now);
                }
                Action::Survey(_) => {
                    let evicted: Vec<_> = self.shards[id as usize].in_page_cache.gaps(&all).collect();
                    self.plan.end_survey(id, &evicted);
                }
                Action::Thin(_, runs) => {
                    runs.iter().for_each(|run| self.free(id, run));
                    self.plan.end_thinning(id, &runs, false);
                }
                Action::Discard(_) => {
                    self.free(id, &all);
                    self.plan.end_discarding(id, false, now);
                }
                Action::End { .. } => {
                    self.free(id, &all);
                    self.plan.end_ending(id, Some(Ending::Done), now);
                }
                _ => {}
            }
        }
        while (self.pushed_blocks + self.borrowed_blocks) * BLOCK_SIZE > self.machine.memory {
            let (shard, blocks) = self.pushed.pop_front().expect("the memory tier alone has filled the memory");
            self.pushed_blocks -= blocks.end - blocks.start;
            self.shards[shard].in_page_cache.remove(blocks);
        }
    }

    fn carry(&mut self, order: &Move) -> Moved {
        let (shard, blocks) = (&mut self.shards[order.file as usize], order.blocks.clone());
        if order.from == Place::Kernel && shard.in_page_cache.gaps(&blocks).next().is_some() {
            return Moved::Evicted(shard.in_page_cache.gaps(&(blocks.start..self.blocks_in_shard)).take(1).collect());
        }
        match order.to {
            Place::Disk => shard.stored.insert(blocks),
            Place::Memory => {
                self.borrowed_blocks += blocks.end - blocks.start;
                shard.in_memory.insert(blocks);
            }
            _ => {
                self.fill_page_cache(order.file as usize, blocks.clone());
                if order.from == Place::Memory {
                    self.free(order.file, &blocks);
                }
            }
        }
        Moved::Done
    }

    fn fill_page_cache(&mut self, shard: usize, blocks: Range<u64>) {
        for new in self.shards[shard].in_page_cache.gaps(&blocks).collect::<Vec<_>>() {
            self.pushed_blocks += new.end - new.start;
            self.shards[shard].in_page_cache.insert(new.clone());
            self.pushed.push_back((shard, new));
        }
    }

    fn free(&mut self, id: u64, blocks: &Range<u64>) {
        let in_memory = &mut self.shards[id as usize].in_memory;
        self.borrowed_blocks -= blocks.clone().filter(|block| in_memory.contains(block)).count() as u64;
        in_memory.remove(blocks.clone());
        self.report(id, blocks.clone());
    }

    fn report(&mut self, id: u64, blocks: Range<u64>) {
        let shard = &self.shards[id as usize];
        self.plan.observe(id, blocks, |block| (shard.stored.contains(&block), shard.in_memory.contains(&block)));
    }

    /// The loader reads each shard in turn, from its start to its end.
    fn read(&mut self) {
        let mut time_left = STEP.as_secs_f64();
        while time_left > 0.0 && self.position.0 < self.shards.len() {
            let (shard, block) = self.position;
            let (id, bytes) = (shard as u64, block * BLOCK_SIZE..(block + 1) * BLOCK_SIZE);
            if self.shards[shard].in_page_cache.contains(&block) {
                time_left -= BLOCK_SIZE as f64 / READING_PAGES;
            } else {
                let is_at_hand =
                    matches!(self.plan.file(id).table.get(block), Block::Held | Block::Borrowed | Block::Stored);
                if !self.plan.is_waited_for(id, &(block..block + 1)) {
                    self.load.read(shard, bytes.clone(), !is_at_hand, 0, self.now);
                }
                if !is_at_hand {
                    return self.plan.wait(Want { owner: READER, file: id, blocks: block..block + 1 }, self.now);
                }
                self.plan.note_served(id, bytes);
                self.fill_page_cache(shard, block..block + 1);
                time_left -= BLOCK_SIZE as f64 / READING_BY_FUSE;
            }
            if self.plan.is_waited_for(id, &(block..block + 1)) {
                self.plan.cancel(READER);
            }
            self.position.1 += 1;
            if self.position.1 == self.blocks_in_shard {
                self.plan.leave(id, Role::PageReader, self.now);
                self.plan.leave(id, Role::Opener, self.now);
                self.load.close(shard, 1);
                self.position = (shard + 1, 0);
                if shard + 1 < self.shards.len() {
                    self.open(shard + 1);
                }
            }
        }
    }
}

const GB: u64 = 1_000_000_000;

#[track_caller]
fn expect_busy_link(machine: Machine, shards: usize, shard_bytes: u64) {
    let (busy, bytes) = World::new(machine, shards, shard_bytes).run();
    println!("the link was {:.1}% busy, and carried {bytes:.3} times the model", busy * 100.0);
    assert!(busy >= 0.95 && bytes <= 1.01);
}

fn large_machine() -> Machine {
    Machine { cores: 64, memory: 256 * GB, memory_target: 4 << 30, link: 12.5e9, disk: 1e9 }
}

#[test]
fn a_link_of_100_gigabits_stays_busy_through_700_gb_in_5_gb_shards() {
    expect_busy_link(large_machine(), 140, 5 * GB);
}

#[test]
fn a_link_of_100_gigabits_stays_busy_through_700_gb_in_50_gb_shards() {
    expect_busy_link(large_machine(), 14, 50 * GB);
}

#[test]
fn one_file_of_50_gb_streams_through_6_gb_of_memory_past_a_slow_disk() {
    expect_busy_link(
        Machine { cores: 2, memory: 6 * GB, memory_target: 256 << 20, link: 1.25e9, disk: 125e6 },
        1,
        50 * GB,
    );
}
