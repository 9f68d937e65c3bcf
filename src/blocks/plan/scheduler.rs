//! Which blocks to ask the origin for next.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use super::file::{File, Role};
use super::spread::{self, Spread, Stretch};
use super::table::Block;
use super::{Conditions, FileId, Files, Owner};
use crate::origin::ErrorKind;
use crate::origin::fleet::CHUNK_SIZE;

const LARGEST_REQUEST: u64 = 32;
/// Beyond this many blocks, the work that a request costs is small beside the work for its bytes.
const LONG_REQUEST: u64 = 16;
/// A waiting reader gets its blocks over as many connections as this makes.
const READER_REQUEST: u64 = 2;
/// Bounds the work for each flight, where a loader wants thousands of scattered ranges.
const MOST_STRETCHES: usize = 128;

/// A reader that waits outranks all of these.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// A reader is about to wait for it.
    Urgent,
    /// Just ahead of a run of reads.
    Near,
    /// Part of a tensor that has been touched.
    Soon,
    Guess,
}

const PRIORITIES: [Priority; 4] = [Priority::Urgent, Priority::Near, Priority::Soon, Priority::Guess];

#[derive(Clone, Debug)]
pub struct Want {
    pub owner: Owner,
    pub file: FileId,
    pub blocks: Range<u64>,
}

#[derive(Clone, Debug)]
pub struct Flight {
    pub file: FileId,
    pub blocks: Range<u64>,
    /// Its part of the window, in blocks. A long request counts only for what it can have on the wire.
    share: u64,
    is_stalled: bool,
    pub is_for_reader: bool,
    /// A reader waits for it, or is about to.
    pub is_urgent: bool,
    /// Its chunk's owner in the fleet, if that is known.
    member: Option<usize>,
}

impl Flight {
    fn new(file: FileId, blocks: Range<u64>) -> Self {
        Self {
            file,
            share: blocks.end - blocks.start,
            blocks,
            is_stalled: false,
            is_for_reader: false,
            is_urgent: false,
            member: None,
        }
    }
}

pub struct Scheduler {
    most_flights: usize,
    /// Bytes a second, for guesses.
    rate_limit: Option<f64>,
    /// What readers are waiting for, and since when.
    waits: BTreeMap<Owner, (Want, Instant)>,
    /// A want stays until its blocks have arrived, so a failed flight loses nothing.
    wants: [VecDeque<Want>; PRIORITIES.len()],
    flights: usize,
    flying_blocks: u64,
    window_used: u64,
    spread: Spread,
    next_start: Option<Instant>,
    /// More is wanted than the window allows.
    pub is_full: bool,
}

impl Scheduler {
    pub fn new(most_flights: usize, rate_limit: Option<f64>) -> Self {
        Self {
            most_flights,
            rate_limit,
            waits: BTreeMap::new(),
            wants: Default::default(),
            flights: 0,
            flying_blocks: 0,
            window_used: 0,
            spread: Spread::default(),
            next_start: None,
            is_full: false,
        }
    }

    pub fn want(&mut self, want: Want, priority: Priority) {
        let wants = &mut self.wants[priority as usize];
        match wants.back_mut().filter(|last| (last.owner, last.file) == (want.owner, want.file)) {
            Some(last) if (last.blocks.start..=last.blocks.end).contains(&want.blocks.start) => {
                last.blocks.end = last.blocks.end.max(want.blocks.end);
            }
            _ => wants.push_back(want),
        }
    }

    pub fn wait(&mut self, want: Want, now: Instant) {
        self.waits.entry(want.owner).or_insert((want, now));
    }

    pub fn cancel(&mut self, owner: Owner) {
        if self.waits.remove(&owner).is_none() {
            for wants in &mut self.wants {
                wants.retain(|want| want.owner != owner);
            }
        }
    }

    pub fn is_waited_for(&self, file: FileId, blocks: &Range<u64>) -> bool {
        let overlaps = |want: &Want| want.blocks.start < blocks.end && blocks.start < want.blocks.end;
        self.waits.values().any(|(want, _)| want.file == file && overlaps(want))
    }

    pub fn is_wanted(&self, file: FileId) -> bool {
        let waits = self.waits.values().map(|(want, _)| want);
        waits.chain(self.wants.iter().flatten()).any(|want| want.file == file)
    }

    pub fn flights(&self) -> usize {
        self.flights
    }

    pub fn is_flying(&self) -> bool {
        self.flights > 0
    }

    pub fn is_idle(&self) -> bool {
        self.flights == 0 && self.waits.is_empty() && self.wants.iter().all(VecDeque::is_empty)
    }

    /// Under a rate limit, when the next guess may start.
    pub fn next_start(&self) -> Option<Instant> {
        self.next_start
    }

    /// A flight that waits for room takes nothing from the link, so others may use its part of the window.
    pub fn set_stalled(&mut self, flight: &mut Flight, is_stalled: bool) {
        match (std::mem::replace(&mut flight.is_stalled, is_stalled), is_stalled) {
            (false, true) => self.window_used -= flight.share,
            (true, false) => self.window_used += flight.share,
            _ => {}
        }
    }

    pub fn end(&mut self, flight: &Flight) {
        self.flights -= 1;
        if let Some(member) = flight.member {
            self.spread.end(member);
        }
        self.flying_blocks -= flight.blocks.end - flight.blocks.start;
        if !flight.is_stalled {
            self.window_used -= flight.share;
        }
    }

    /// `room_for` says how many more blocks of a file there is a place for, or
    /// `None` if the files after it have to wait too.
    pub fn next<P>(
        &mut self,
        files: &mut Files<P>,
        conditions: &Conditions,
        now: Instant,
        room_for: impl Fn(&Files<P>, FileId) -> Option<u64>,
    ) -> Option<Flight> {
        let mut flight =
            self.next_for_reader(files, now).or_else(|| self.next_guess(files, conditions, now, room_for))?;
        if conditions.fleet_members > 0 && files[&flight.file].size > CHUNK_SIZE {
            flight.blocks = spread::missing_of_chunk(&files[&flight.file], flight.blocks.start);
            flight.share = flight.blocks.end - flight.blocks.start;
            flight.member = spread::owner(&files[&flight.file], flight.blocks.start);
        }
        if let Some(member) = flight.member {
            self.spread.begin(member);
        }
        let length = flight.blocks.end - flight.blocks.start;
        self.flights += 1;
        self.flying_blocks += length;
        self.window_used += flight.share;
        if let Some(limit) = self.rate_limit {
            let start = self.next_start.map_or(now, |next| next.max(now));
            self.next_start = Some(start + Duration::from_secs_f64((length * BLOCK_SIZE) as f64 / limit));
        }
        let file = files.get_mut(&flight.file)?;
        file.flights += 1;
        file.set(flight.blocks.clone(), Block::Flying);
        Some(flight)
    }

    fn next_for_reader<P>(&self, files: &Files<P>, now: Instant) -> Option<Flight> {
        if self.flights >= self.most_flights + self.most_flights / 4 {
            return None;
        }
        self.waits.values().find_map(|(want, since)| {
            let file = files.get(&want.file)?;
            // The reader is about to hear of that failure.
            if file.failure.as_ref().is_some_and(|failure| failure.at >= *since && now < failure.at + failure.pause) {
                return None;
            }
            let run = file.table.first(&[Block::Absent, Block::Lost], &want.blocks)?;
            let blocks = run.start..run.end.min(run.start + READER_REQUEST);
            Some(Flight { is_for_reader: true, is_urgent: true, ..Flight::new(want.file, blocks) })
        })
    }

    fn next_guess<P>(
        &mut self,
        files: &Files<P>,
        conditions: &Conditions,
        now: Instant,
        room_for: impl Fn(&Files<P>, FileId) -> Option<u64>,
    ) -> Option<Flight> {
        let window = conditions.window / BLOCK_SIZE;
        self.is_full = false;
        if self.next_start.is_some_and(|next| now < next) {
            return None;
        }
        for priority in PRIORITIES {
            let allowed = if priority == Priority::Urgent { window + window / 4 } else { window };
            let mut index = 0;
            while let Some(want) = self.wants[priority as usize].get_mut(index) {
                let Some(file) = files.get(&want.file).filter(|file| advance(want, file, priority)) else {
                    self.wants[priority as usize].remove(index);
                    continue;
                };
                index += 1;
                let run = file.table.first(missing_states(file, priority), &want.blocks);
                let Some(run) = run.filter(|_| is_ready(file, now)) else { continue };
                let id = want.file;
                if self.flights >= self.most_flights || self.window_used >= allowed {
                    self.is_full = true;
                    return None;
                }
                // A file that cannot take more is passed over, which spreads a fast link over several.
                let room = room_for(files, id)?;
                if room == 0 {
                    continue;
                }
                let is_urgent = priority == Priority::Urgent;
                if let Some(span) = Spread::span(conditions.fleet_members).filter(|_| !is_urgent)
                    && let usual = self.flights as u64 / conditions.fleet_members
                    && let Some((id, block)) = self.spread.pick(files, &self.stretches(files, span, now), usual)
                    && room_for(files, id) == Some(u64::MAX)
                {
                    return Some(Flight::new(id, block..block + 1));
                }
                return Some(Flight { is_urgent, ..self.carve(id, file, run, window, room) });
            }
        }
        None
    }

    /// The first `span` blocks that are wanted, short of the urgent ones, from the first missing one on.
    fn stretches<P>(&self, files: &Files<P>, mut span: u64, now: Instant) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> = Vec::new();
        for priority in [Priority::Near, Priority::Soon, Priority::Guess] {
            for want in &self.wants[priority as usize] {
                let is_steady = |file: &&File<P>| is_ready(file, now) && !file.needs_survey && !file.is_surveying;
                let Some(file) = files.get(&want.file).filter(is_steady) else { continue };
                let is_covered = |known: &Stretch| known.file == want.file && known.blocks.end == want.blocks.end;
                if stretches.iter().any(is_covered) {
                    continue;
                }
                // What has arrived of later wants still counts, so that the span does not leave the first one behind.
                let missing_states = missing_states(file, priority);
                let start = match file.table.first(missing_states, &want.blocks) {
                    _ if !stretches.is_empty() => want.blocks.start,
                    Some(run) => run.start,
                    None => continue,
                };
                let blocks = start..want.blocks.end.min(start + span);
                span -= blocks.end - blocks.start;
                stretches.push(Stretch { file: want.file, blocks, missing_states });
                if span == 0 || stretches.len() == MOST_STRETCHES {
                    return stretches;
                }
            }
        }
        stretches
    }

    /// Requests arrive side by side, so long ones would keep a reader waiting for the next block. They are for files
    /// that nobody reads yet, and shrink as the backlog ends so that no connection finishes alone.
    fn carve<P>(&self, id: FileId, file: &File<P>, run: Range<u64>, window: u64, room: u64) -> Flight {
        // Small enough that the window spreads over many connections.
        let usual = window.div_ceil(32).min(8).max(window / self.most_flights as u64).clamp(1, LARGEST_REQUEST);
        let is_read = file.has(Role::PageReader) || file.has(Role::DirectReader);
        let size = if is_read { usual } else { (usual * 4).min(LONG_REQUEST).max(usual) };
        let size = size.min(self.backlog() / 24).min(room).max(1);
        // Ending on an even block keeps the next request's writes aligned to huge pages.
        let end = if size > 1 { (run.start + size) & !1 } else { run.start + 1 };
        let blocks = run.start..end.min(run.end);
        Flight { share: usual.min(blocks.end - blocks.start), ..Flight::new(id, blocks) }
    }

    fn backlog(&self) -> u64 {
        let wants = self.wants.iter().flat_map(|wants| wants.iter().take(64));
        wants.map(|want| want.blocks.end - want.blocks.start).sum::<u64>().max(self.flying_blocks)
    }
}

fn missing_states<P>(file: &File<P>, priority: Priority) -> &'static [Block] {
    if matches!(priority, Priority::Urgent | Priority::Near) || file.has(Role::Keeper) {
        &[Block::Absent, Block::Lost]
    } else {
        &[Block::Absent]
    }
}

/// Moves a want's start past what has arrived. Returns whether anything is left of it.
fn advance<P>(want: &mut Want, file: &File<P>, priority: Priority) -> bool {
    if file.failure.as_ref().is_some_and(|failure| failure.error.kind == ErrorKind::Changed) {
        return false;
    }
    if file.needs_survey || file.is_surveying {
        return true;
    }
    let missing = file.table.first(missing_states(file, priority), &want.blocks);
    let flying = file.table.first(&[Block::Flying], &want.blocks);
    want.blocks.start = missing.into_iter().chain(flying).map(|run| run.start).min().unwrap_or(want.blocks.end);
    !want.blocks.is_empty()
}

fn is_ready<P>(file: &File<P>, now: Instant) -> bool {
    file.failure.as_ref().is_none_or(|failure| now >= failure.at + failure.pause)
}
