use rangemap::RangeSet;

use super::*;
use crate::origin::ErrorKind;

const BLOCKS: u64 = 160;
const PLENTY: i64 = 1 << 40;

/// Carries actions out at once, or as a test says.
struct Bench {
    plan: Plan<()>,
    now: Instant,
    pending: Vec<Action<()>>,
    stored: [RangeSet<u64>; 3],
    in_memory: [RangeSet<u64>; 3],
    fetched: u64,
}

impl Bench {
    fn new(memory_spare: i64) -> Self {
        let (mut plan, now) = (Plan::new(Limits::new(64 << 20, 2, None, memory_spare > 0)), Instant::now());
        plan.conditions = Conditions { window: 32 << 20, has_passthrough: true, ..Conditions::default() };
        plan.tick(memory_spare, 0);
        for id in 0..3 {
            plan.add(id, BLOCKS * BLOCK_SIZE - id, now);
            plan.join(id, Role::User, now);
        }
        Self { plan, now, pending: Vec::new(), stored: Default::default(), in_memory: Default::default(), fetched: 0 }
    }

    fn want_all(&mut self, owner: Owner, file: FileId) {
        self.plan.want(Want { owner, file, blocks: 0..BLOCKS }, Priority::Guess);
    }

    fn count(&self, file: FileId, state: Block) -> u64 {
        self.plan.file(file).table.count(state)
    }

    fn report(&mut self, id: FileId) {
        let (stored, in_memory) = (&self.stored[id as usize], &self.in_memory[id as usize]);
        self.plan.observe(id, 0..BLOCKS, |block| (stored.contains(&block), in_memory.contains(&block)));
    }

    /// Runs every action that `may_run` allows, until no other is left.
    fn run(&mut self, may_run: impl Fn(&Action<()>) -> bool) {
        loop {
            self.pending.extend(self.plan.actions(self.now));
            let mut is_ready = |action: &mut Action<()>| match action {
                Action::Fetch(flight) => self.plan.may_land(flight, &flight.blocks.clone()),
                _ => true,
            };
            let next = self.pending.iter_mut().position(|action| may_run(action) && is_ready(action));
            let Some(next) = next else {
                self.plan.drain_has_news = true;
                let more = self.plan.actions(self.now);
                if more.is_empty() {
                    return;
                }
                self.pending.extend(more);
                continue;
            };
            let action = self.pending.remove(next);
            self.finish(action, false);
        }
    }

    fn finish(&mut self, action: Action<()>, fails: bool) {
        let (id, now) = (action.file(), self.now);
        let (stored, in_memory) = (&mut self.stored[id as usize], &mut self.in_memory[id as usize]);
        match action {
            Action::Fetch(flight) if fails => {
                let error = StoreError::new(ErrorKind::Transient, "no answer");
                self.plan.end_flight(&flight, &flight.blocks, Some(error), now);
            }
            Action::Fetch(flight) => {
                self.fetched += flight.blocks.end - flight.blocks.start;
                flight.blocks.clone().for_each(|block| self.plan.land(id, block, (), now));
                self.plan.end_flight(&flight, &(0..0), None, now);
            }
            Action::Move(order, _) if fails => self.plan.end_move(&order, Moved::Refused, now),
            Action::Move(order, content) => {
                let length = order.blocks.end - order.blocks.start;
                assert_eq!(content.len() as u64, if order.from == Place::Heap { length } else { 0 });
                match order.to {
                    Place::Disk => stored.insert(order.blocks.clone()),
                    Place::Memory => in_memory.insert(order.blocks.clone()),
                    _ => in_memory.remove(order.blocks.clone()),
                }
                self.report(id);
                self.plan.end_move(&order, Moved::Done, now);
            }
            Action::Survey(_) => self.plan.end_survey(id, &[]),
            Action::Thin(_, runs) => {
                runs.iter().for_each(|run| in_memory.remove(run.clone()));
                self.report(id);
                self.plan.end_thinning(id, &runs, false);
            }
            Action::Discard(_) => {
                in_memory.clear();
                self.report(id);
                self.plan.end_discarding(id, false, now);
            }
            Action::End { .. } => {
                in_memory.clear();
                self.report(id);
                self.plan.end_ending(id, Some(Ending::Done), now);
            }
            Action::LetMountGo(_) | Action::Close { .. } => {}
        }
    }

    fn wait(&mut self, time: Duration, memory_spare: i64) {
        self.now += time;
        self.plan.tick(memory_spare, 0);
    }
}

fn avoids_the_disk(action: &Action<()>) -> bool {
    !matches!(action, Action::Move(Move { to: Place::Disk, .. }, _))
}

#[test]
fn a_disk_that_takes_nothing_holds_up_no_fetch_and_drains_later() {
    let mut bench = Bench::new(PLENTY);
    bench.want_all(11, 0);
    bench.run(avoids_the_disk);
    assert_eq!((bench.count(0, Block::Borrowed), bench.plan.is_draining(bench.now)), (BLOCKS, true));
    bench.run(|_| true);
    assert_eq!((bench.count(0, Block::Stored), bench.fetched), (BLOCKS, BLOCKS));
    assert!(bench.in_memory[0].is_empty() && !bench.plan.is_draining(bench.now));
}

#[test]
fn with_no_memory_tier_a_reader_passes_a_stuck_disk_by_and_an_unread_file_waits() {
    let mut bench = Bench::new(0);
    bench.plan.join(1, Role::Opener, bench.now);
    bench.plan.join(1, Role::PageReader, bench.now);
    bench.plan.set_pushing(1, Pushing::Everything);
    bench.want_all(11, 0);
    bench.want_all(11, 1);
    bench.run(avoids_the_disk);
    assert_eq!(bench.count(1, Block::Pushed), BLOCKS);
    assert!(bench.count(0, Block::Absent) > 0);
    bench.run(|_| true);
    assert_eq!(
        (bench.count(0, Block::Stored), bench.count(1, Block::Stored), bench.fetched),
        (BLOCKS, BLOCKS, 2 * BLOCKS)
    );
}

#[test]
fn blocks_far_from_a_reader_wait_in_memory_until_it_comes_near() {
    let mut bench = Bench::new(PLENTY);
    bench.plan.join(0, Role::Opener, bench.now);
    bench.plan.join(0, Role::PageReader, bench.now);
    bench.plan.set_pushing(0, Pushing::NearReaders);
    bench.want_all(11, 0);
    bench.run(avoids_the_disk);
    assert_eq!(bench.count(0, Block::Borrowed), BLOCKS);
    bench.plan.want(Want { owner: 11, file: 0, blocks: 100..120 }, Priority::Near);
    bench.run(avoids_the_disk);
    assert_eq!((bench.count(0, Block::Pushed), bench.fetched), (20, BLOCKS));
}

#[test]
fn what_the_kernel_drops_before_the_drain_is_fetched_again_only_if_it_is_little() {
    for (dropped, is_mended) in [(3, true), (BLOCKS - 1, false)] {
        let mut bench = Bench::new(0);
        bench.plan.join(0, Role::PageReader, bench.now);
        bench.plan.set_pushing(0, Pushing::Everything);
        bench.want_all(11, 0);
        bench.run(avoids_the_disk);
        let Some(Action::Move(order, _)) = bench.pending.pop() else { panic!("nothing drains") };
        bench.plan.end_move(&order, Moved::Evicted(std::iter::once(0..dropped).collect()), bench.now);
        bench.run(|_| true);
        assert_eq!((bench.plan.file(0).is_stored(), bench.plan.is_draining(bench.now)), (is_mended, false));
        assert_eq!(bench.fetched, BLOCKS + if is_mended { dropped } else { 0 });
    }
}

#[test]
fn a_waiting_reader_goes_ahead_of_a_full_window() {
    let mut bench = Bench::new(PLENTY);
    bench.want_all(11, 0);
    bench.run(|_| false);
    assert!(bench.plan.is_window_full());
    bench.plan.wait(Want { owner: 12, file: 1, blocks: 9..10 }, bench.now);
    let actions = bench.plan.actions(bench.now);
    assert!(matches!(&actions[..], [Action::Fetch(flight)] if flight.file == 1 && flight.blocks == (9..10)));
}

#[test]
fn a_want_outlives_a_failed_flight_and_not_its_owner() {
    let mut bench = Bench::new(PLENTY);
    bench.want_all(11, 0);
    bench.want_all(12, 1);
    bench.run(|_| false);
    bench.plan.cancel(12);
    for action in std::mem::take(&mut bench.pending) {
        bench.finish(action, true);
    }
    bench.run(|_| true);
    assert_eq!(bench.fetched, 0, "it pauses after a failure");
    bench.wait(FIRST_PAUSE, PLENTY);
    bench.run(|_| true);
    assert_eq!((bench.count(0, Block::Stored), bench.count(1, Block::Absent)), (BLOCKS, BLOCKS));
}

#[test]
fn memory_is_given_back_from_drained_blocks_first_and_from_open_files_last() {
    let mut bench = Bench::new(PLENTY);
    bench.plan.join(2, Role::Opener, bench.now);
    (0..3).for_each(|file| bench.want_all(11, file));
    bench.run(avoids_the_disk);
    bench.run(|action| matches!(action, Action::Move(order, _) if order.file == 0));
    assert_eq!([0, 1, 2].map(|file| bench.count(file, Block::Borrowed)), [0, BLOCKS, BLOCKS]);
    let mut owe = |blocks: u64| {
        bench.wait(Duration::from_secs(3), -((blocks * BLOCK_SIZE) as i64));
        bench.run(|action| matches!(action, Action::Thin(..)));
        bench.in_memory.each_ref().map(|blocks| blocks.iter().map(|run| run.end - run.start).sum::<u64>())
    };
    assert_eq!(owe(BLOCKS), [0, BLOCKS, BLOCKS]);
    assert_eq!(owe(32), [0, BLOCKS - 32, BLOCKS]);
    assert!(owe(BLOCKS)[2] < BLOCKS);
}

#[test]
fn the_drain_leaves_busy_processors_to_a_load_but_not_for_ever() {
    let mut bench = Bench::new(PLENTY);
    bench.plan.conditions.are_processors_busy = true;
    bench.want_all(11, 0);
    for second in 0..33 {
        bench.plan.join(0, Role::Opener, bench.now);
        bench.run(|_| true);
        assert!(second > 29 || bench.count(0, Block::Stored) == 0);
        bench.wait(Duration::from_secs(1), PLENTY);
    }
    assert_eq!(bench.count(0, Block::Stored), BLOCKS);
}

#[test]
fn after_any_events_everything_kept_reaches_the_disk_and_everything_is_let_go() {
    const ROLES: [Role; 4] = [Role::Opener, Role::PageReader, Role::DirectReader, Role::Gatherer];
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut bench, mut joined) = (Bench::new([0, PLENTY][seed as usize % 2]), Vec::new());
        for owner in 10..310 {
            let (file, start) = (rng.u64(..3), rng.u64(..BLOCKS));
            let want = Want { owner, file, blocks: start..rng.u64(start + 1..=BLOCKS) };
            match rng.u8(..20) {
                0 => bench
                    .plan
                    .want(want, [Priority::Urgent, Priority::Near, Priority::Soon, Priority::Guess][rng.usize(..4)]),
                1 => bench.plan.wait(Want { blocks: start..start + 1, ..want }, bench.now),
                2 | 3 => bench.plan.cancel(rng.u64(10..=owner)),
                4 => {
                    joined.push((file, ROLES[rng.usize(..ROLES.len())]));
                    bench.plan.join(file, joined[joined.len() - 1].1, bench.now);
                }
                5 => joined.pop().into_iter().for_each(|(file, role)| bench.plan.leave(file, role, bench.now)),
                6 => bench
                    .plan
                    .set_pushing(file, [Pushing::Nothing, Pushing::NearReaders, Pushing::Everything][rng.usize(..3)]),
                7 => bench.plan.note_served(file, start * BLOCK_SIZE..want.blocks.end * BLOCK_SIZE),
                8 => bench.wait(Duration::from_millis(rng.u64(..3000)), rng.i64(-20..80) << 20),
                _ if bench.pending.is_empty() => {}
                _ => {
                    let action = bench.pending.swap_remove(rng.usize(..bench.pending.len()));
                    bench.finish(action, rng.u8(..10) == 0);
                }
            }
            bench.run(|_| false);
            let held: u64 = (0..3).map(|file| bench.count(file, Block::Held)).sum();
            let contents: usize = (0..3).map(|file| bench.plan.file(file).held.len()).sum();
            assert_eq!((bench.plan.tiers.held, contents as u64), (held, held), "seed {seed}");
        }
        (10..310).for_each(|owner| bench.plan.cancel(owner));
        joined.into_iter().for_each(|(file, role)| bench.plan.leave(file, role, bench.now));
        bench.run(|_| true);
        bench.plan.join(0, Role::Keeper, bench.now);
        // A keeper asks again for what had to make room.
        for _ in 0..2 {
            bench.wait(LONGEST_PAUSE, 0);
            bench.want_all(310, 0);
            bench.run(|_| true);
        }
        assert_eq!((bench.count(0, Block::Stored), bench.plan.file(0).ending), (BLOCKS, Ending::Done), "seed {seed}");
        bench.plan.leave(0, Role::Keeper, bench.now);
        (0..3).for_each(|file| bench.plan.leave(file, Role::User, bench.now));
        for _ in 0..3 {
            bench.wait(LONGEST_PAUSE, 0);
            bench.run(|_| true);
        }
        assert!(bench.plan.is_empty() && bench.in_memory.iter().all(RangeSet::is_empty), "seed {seed}");
    }
}
