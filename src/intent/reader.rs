//! An open file: what its opening says about the loader, and how its bytes are best handed over.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weightfs_cache::{BLOCK_SIZE, Object};

use super::hints::{CONFIG, PIPELINE_INDEX};
use super::model::Model;
use super::{Loads, Mode, waiting};
use crate::blocks::{Blob, Demand, Gathering, Joined, Priority, Role, SMALL_FILE};
use crate::format;
use crate::origin::Result;
use crate::text::split_path;

/// How long an open waits for the first block, which shows a changed or forbidden object while an error is harmless.
const FIRST_BLOCK_WAIT: Duration = Duration::from_secs(2);
/// How long an open waits for a cached file to be checked. The check goes on, for the next open.
const CHECK_WAIT: Duration = Duration::from_secs(1);

pub struct Reader {
    pub blob: Arc<Blob>,
    loads: Arc<Loads>,
    membership: Option<(Arc<Model>, usize)>,
    pid: u32,
    demand: Demand,
    _opener: Joined,
}

impl Reader {
    pub(super) fn new(blob: Arc<Blob>, loads: Arc<Loads>, membership: Option<(Arc<Model>, usize)>, pid: u32) -> Self {
        let opener = blob.join(Role::Opener);
        if let Some((model, index)) = &membership {
            model.open(*index, &blob, pid);
        }
        Self { demand: blob.demand(), blob, loads, membership, pid, _opener: opener }
    }

    /// Fails if the file cannot be had, as far as that shows soon.
    pub async fn check(&self) -> Result<()> {
        let first_block = async {
            if !self.blob.lacks(&(0..self.blob.size().min(1))) {
                return Ok(());
            }
            let is_down = self.loads.blocks.store.outage() > FIRST_BLOCK_WAIT;
            let patience = if is_down { Duration::ZERO } else { FIRST_BLOCK_WAIT };
            tokio::time::timeout(patience, self.blob.read(0..1, |_| ())).await.unwrap_or(Ok(()))
        };
        let study = async { Ok(tokio::time::timeout(FIRST_BLOCK_WAIT, self.study()).await.is_ok()) };
        tokio::try_join!(first_block, study)?;
        self.blob.prove().await
    }

    /// Learns what the file is, and what its opening says about the loader.
    pub async fn study(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        if loads.mode == Mode::Off {
            return;
        }
        if self.membership.is_none() && !format::is_weights(path) {
            self.demand.want(0..SMALL_FILE, Priority::Urgent);
        }
        match &self.membership {
            _ if [CONFIG, PIPELINE_INDEX].contains(&split_path(path).1) => self.study_config().await,
            _ if format::is_index(path) => self.study_index().await,
            Some((model, index)) => self.study_shard(model, *index).await,
            None if format::is_setting(path) => {}
            None => loads.errands.note_small_file(&self.blob, self.pid),
        }
    }

    async fn study_config(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        loads.errands.fetch_companions(path);
        let visitor = loads.visitor(self.pid, path).await;
        loads.hints.lock().note_open(&visitor, path, Instant::now());
        if split_path(path).1 == CONFIG && !loads.blocks.settings.offline {
            loads.chores.spawn(loads.clone().follow_config(path.clone(), self.pid, visitor.program));
        }
    }

    async fn study_index(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        let Some(model) = loads.register_index(&self.blob).await else { return };
        let visitor = loads.visitor(self.pid, path).await;
        let is_for_loading = loads.hints.lock().is_index_read_for_loading(&visitor, path, Instant::now());
        loads.chores.spawn(model.note_index_read(loads.clone(), self.pid, is_for_loading));
    }

    async fn study_shard(&self, model: &Arc<Model>, index: usize) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        let (format, visitor) = tokio::join!(model.format(index, &self.blob), loads.visitor(self.pid, path));
        let (clues, mut is_first) = (loads.hints.lock().clues_for(&visitor, path, Instant::now()), false);
        model.tell(Some(index), |load, now| {
            is_first = load.note_program(visitor.program.as_ref(), clues);
            load.studied(index, self.pid, format, clues, now);
        });
        if is_first {
            loads.recant_other_formats(model, &visitor.process);
            if let Some(program) = visitor.program.filter(|_| format.is_some()) {
                loads.chores.spawn(loads.clone().follow_first_shard(model.clone(), self.pid, program));
            }
        }
        model.await_deadline().await;
    }

    pub fn note_read(&self, bytes: &Range<u64>) {
        let Some((model, index)) = &self.membership else { return };
        let (missed, arrived_from) = (self.blob.lacks(bytes), self.blob.arrived_from(bytes.start));
        tracing::trace!(path = self.blob.version.path, start = bytes.start, end = bytes.end, missed, "read");
        model.tell(Some(*index), |load, now| load.read(*index, bytes.clone(), missed, arrived_from, now));
    }

    /// The file that the kernel can read in our place, if there is one now.
    pub fn whole_file(&self) -> Option<Arc<Object>> {
        // Small files gain nothing from passthrough, and FUSE reads are checked against their checksums.
        if self.blob.size() < BLOCK_SIZE || !self.blob.is_complete() || self.must_be_watched() {
            return None;
        }
        let is_in_memory = self.blob.gathering() == Gathering::Done && !self.loads.blocks.settings.is_cache_in_memory;
        let in_memory = (is_in_memory && self.may_map_memory()).then(|| self.blob.whole_in_memory());
        in_memory.flatten().or_else(|| self.blob.sealed_on_disk())
    }

    /// Like [`Self::whole_file`], but waits for the file to arrive if `may_gather` and that pays, or to be checked.
    pub async fn await_whole_file(&self, may_gather: bool) -> Option<Arc<Object>> {
        let is_cache_in_memory = self.loads.blocks.settings.is_cache_in_memory;
        let is_whole = self.membership.as_ref().is_some_and(|(model, index)| model.ask(|load| load.is_whole(*index)));
        let is_lacking = matches!(self.blob.gathering(), Gathering::Lacking(_));
        if may_gather && is_whole && is_lacking && (is_cache_in_memory || self.may_map_memory()) {
            self.gather().await;
        }
        if let Some(whole) = tokio::task::block_in_place(|| self.whole_file()) {
            return Some(whole);
        }
        let check =
            (self.blob.size() >= BLOCK_SIZE && !self.must_be_watched()).then(|| self.blob.check_on_disk())??;
        let patience = if is_cache_in_memory { Duration::MAX } else { CHECK_WAIT };
        tokio::time::timeout(patience, check).await.ok()?.ok()?
    }

    async fn gather(&self) {
        let (start, _gatherer) = (Instant::now(), self.blob.join(Role::Gatherer));
        let Gathering::Lacking(at_first) = self.blob.gathering() else { return };
        let demand = self.blob.demand();
        demand.want(0..self.blob.size(), Priority::Soon);
        loop {
            let changed = self.blob.changed();
            let Gathering::Lacking(lacking) = self.blob.gathering() else { return };
            let is_failing =
                self.blob.failure_since(start).is_some() || self.loads.blocks.store.outage() > FIRST_BLOCK_WAIT;
            if is_failing || !waiting::is_worth_waiting(start.elapsed(), at_first.saturating_sub(lacking), lacking) {
                return;
            }
            let _ = tokio::time::timeout(waiting::OBSERVATION / 4, changed).await;
        }
    }

    fn must_be_watched(&self) -> bool {
        self.membership.as_ref().is_some_and(|(model, index)| model.ask(|load| load.needs_to_see_reads(*index)))
    }

    fn may_map_memory(&self) -> bool {
        match &self.membership {
            Some((model, _)) => {
                let (bytes, missing) = model.ask(|load| (load.bytes(), load.missing_bytes()));
                let loaders = model.ask(|load| load.loaders().clone());
                self.loads.promise_room(&model.name, bytes, missing, loaders)
            }
            None => self.loads.promise_room(&self.blob.version.path, self.blob.size(), 0, [self.pid].into()),
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        tracing::trace!(path = self.blob.version.path, pid = self.pid, "close");
        if let Some((model, index)) = &self.membership {
            model.close(*index, self.pid);
        }
    }
}
