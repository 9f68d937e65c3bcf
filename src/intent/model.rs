//! One model being loaded: its shards, and the demands that carry out its [`Load`].

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::habits::Lesson;
use super::load::{Load, Step, Surroundings};
use super::planner::{Fetch, Tensors};
use super::stopwatch::{Readers, Stopwatch};
use super::summary::Summary;
use super::{Loads, header};
use crate::blocks::{Blob, Blocks, Demand, Holdup, Meter, Pushing};
use crate::format::Format;
use crate::origin::Version;
use crate::status::{ModelStatus, ShardStatus};

const HEADERS_AT_ONCE: usize = 32;

pub(super) struct Model {
    pub name: String,
    pub paths: Vec<String>,
    blocks: Arc<Blocks>,
    state: Mutex<State>,
    /// Each shard's format, once its header has been read.
    formats: Vec<OnceCell<Option<Format>>>,
    meter: Arc<Meter>,
    stopwatch: Mutex<Stopwatch>,
    started: Instant,
}

struct State {
    load: Load,
    shards: Vec<Shard>,
    fetched_when_active: u64,
    is_fetching: bool,
    is_reported: bool,
}

#[derive(Default)]
struct Shard {
    version: Option<Arc<Version>>,
    /// From the first prefetch to the last close, so that a model cannot evict its own unread shards.
    held: Option<Held>,
}

struct Held {
    blob: Arc<Blob>,
    demand: Demand,
    trickle: Option<Demand>,
    recall: Option<Demand>,
    pushing: Pushing,
    is_streaming: bool,
}

impl Held {
    fn new(blob: Arc<Blob>) -> Self {
        Self {
            demand: blob.demand(),
            blob,
            trickle: None,
            recall: None,
            pushing: Pushing::Nothing,
            is_streaming: false,
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.pushing != Pushing::Nothing {
            self.blob.set_pushing(Pushing::Nothing);
        }
    }
}

impl Model {
    pub fn new(name: String, paths: Vec<String>, load: Load, blocks: Arc<Blocks>) -> Self {
        let shards = paths.iter().map(|_| Shard::default()).collect();
        let state = Mutex::new(State { load, shards, fetched_when_active: 0, is_fetching: false, is_reported: false });
        let formats = paths.iter().map(|_| OnceCell::new()).collect();
        let stopwatch = Mutex::new(Stopwatch::start(blocks.clone()));
        Self { name, paths, blocks, state, formats, meter: Arc::default(), stopwatch, started: Instant::now() }
    }

    pub fn ask<T>(&self, question: impl FnOnce(&Load) -> T) -> T {
        question(&self.state.lock().load)
    }

    /// Tells the load something about a shard, and carries out what it wants in return.
    pub fn tell(&self, shard: Option<usize>, event: impl FnOnce(&mut Load, Instant)) {
        let surroundings =
            Surroundings { rate: self.blocks.store.link.rate(), available_memory: self.blocks.room().available };
        let mut state = self.state.lock();
        let now = Instant::now();
        event(&mut state.load, now);
        let mut concerned: BTreeSet<usize> = shard.into_iter().collect();
        for step in state.load.steps(surroundings, now) {
            tracing::trace!(model = self.name, ?step, "plan");
            match step {
                Step::Fetch(Fetch { shard, bytes, priority }) => {
                    concerned.insert(shard);
                    if let Some(held) = self.hold(&mut state.shards[shard]) {
                        held.demand.want(bytes, priority);
                    }
                }
                Step::Trickle(Fetch { shard, bytes, priority }) => {
                    concerned.insert(shard);
                    if let Some(held) = self.hold(&mut state.shards[shard]) {
                        held.trickle.get_or_insert_with(|| held.blob.demand()).want(bytes, priority);
                    }
                }
                Step::Resume => {
                    concerned.extend(0..self.paths.len());
                    for held in state.shards.iter_mut().filter_map(|shard| shard.held.as_mut()) {
                        held.trickle = None;
                    }
                }
                Step::Recall(Fetch { shard, bytes, priority }) => {
                    if let Some(held) = self.hold(&mut state.shards[shard]) {
                        held.recall.get_or_insert_with(|| held.blob.demand()).want(bytes, priority);
                    }
                }
                Step::Recant => {
                    for held in state.shards.iter_mut().filter_map(|shard| shard.held.as_mut()) {
                        held.recall = None;
                    }
                }
                Step::Abandon => state.shards.iter_mut().for_each(|shard| shard.held = None),
            }
        }
        for index in concerned {
            state.pass_on_manner(index);
        }
    }

    /// Waits out the load's timers.
    pub async fn await_deadline(&self) {
        if let Some(deadline) = self.ask(Load::deadline) {
            tokio::time::sleep_until(deadline.into()).await;
            self.tell(None, |_, _| ());
        }
    }

    pub fn open(&self, index: usize, blob: &Arc<Blob>, pid: u32) {
        blob.set_meter(self.meter.clone());
        let mut state = self.state.lock();
        state.load.set_size(index, blob.size(), blob.cached_bytes());
        state.shards[index].version = Some(blob.version.clone());
        state.shards[index].held.get_or_insert_with(|| Held::new(blob.clone()));
        state.load.open(index, pid, Instant::now());
        drop(state);
        self.tell(Some(index), |_, _| ());
    }

    pub fn close(&self, index: usize, pid: u32) {
        let mut state = self.state.lock();
        state.load.close(index, pid);
        state.take_stock(index);
    }

    pub fn version(&self, index: usize) -> Option<Arc<Version>> {
        self.state.lock().shards[index].version.clone()
    }

    /// Returns whether anything is still being fetched for it.
    pub fn tick(&self, is_alive: impl Fn(u32) -> bool) -> bool {
        self.tell(None, |load, now| load.tick(is_alive, now));
        let is_at_work = self.time();
        let (mut state, fetched) = (self.state.lock(), self.meter.fetched());
        if std::mem::replace(&mut state.fetched_when_active, fetched) != fetched || is_at_work {
            state.load.last_active = Instant::now();
        }
        (0..self.paths.len()).for_each(|index| state.take_stock(index));
        let mut held = state.shards.iter().filter_map(|shard| shard.held.as_ref());
        state.is_fetching = !self.blocks.is_idle() && held.any(|held| held.blob.is_wanted());
        state.is_fetching
    }

    /// Looks up every shard and reads its header, so that no open has to wait for that.
    pub async fn survey(self: Arc<Self>, loads: Arc<Loads>) {
        let survey_shard = async |index: usize| {
            if let Some(version) = self.look_up(&loads, index).await {
                self.format(index, &self.blob(&version)).await;
            }
        };
        futures::stream::iter(0..self.paths.len()).for_each_concurrent(HEADERS_AT_ONCE, survey_shard).await;
    }

    /// Plans for shards that are not known yet would be carried out in no order.
    pub async fn look_up_all(&self, loads: &Loads) {
        let look_up = async |index: usize| drop(self.look_up(loads, index).await);
        futures::stream::iter(0..self.paths.len()).for_each_concurrent(HEADERS_AT_ONCE, look_up).await;
    }

    pub fn take_lesson(&self) -> Option<Lesson> {
        self.state.lock().load.take_lesson()
    }

    pub async fn note_index_read(self: Arc<Self>, loads: Arc<Loads>, pid: u32, is_for_loading: bool) {
        let read_at = Instant::now();
        self.look_up_all(&loads).await;
        self.tell(None, |load, _| load.index_read(pid, is_for_loading, read_at));
        self.await_deadline().await;
    }

    /// Reads a shard's header, once, and tells the load.
    pub async fn format(&self, index: usize, blob: &Arc<Blob>) -> Option<Format> {
        let describe = async {
            self.state.lock().load.set_size(index, blob.size(), blob.cached_bytes());
            if blob.is_complete() {
                self.tell(Some(index), |load, _| load.describe_as_cached(index, blob.size()));
                return None;
            }
            let mut tensors = Tensors::default();
            let layout = header::read_layout(blob, &mut |tensor| tensors.add(tensor.name, tensor.bytes)).await;
            if let Ok(Err(reason)) = &layout {
                tracing::debug!(path = self.paths[index], "served as plain bytes: {reason}");
            }
            let format = layout.ok().and_then(Result::ok).map(|layout| layout.format);
            self.tell(Some(index), |load, _| load.describe(index, blob.size(), format.map(|_| tensors)));
            format
        };
        *self.formats[index].get_or_init(|| describe).await
    }

    pub fn summary(&self) -> Summary {
        let state = self.state.lock();
        let shards = self.paths.iter().zip(&state.shards).enumerate().map(|(index, (path, shard))| ShardStatus {
            path: path.clone(),
            bytes: shard.version.as_ref().map_or(0, |version| version.size),
            cached_bytes: shard.held.as_ref().map_or(state.load.cached_bytes(index), |held| held.blob.cached_bytes()),
            in_memory_bytes: 0,
        });
        let shards: Vec<ShardStatus> = shards.collect();
        let mut status = ModelStatus {
            name: self.name.clone(),
            is_running: !state.load.has_finished(Instant::now()) || state.is_fetching,
            bytes: shards.iter().map(|shard| shard.bytes).sum(),
            cached_bytes: shards.iter().map(|shard| shard.cached_bytes).sum(),
            seconds: state.load.last_active.saturating_duration_since(self.started).as_secs_f64(),
            shards,
            ..ModelStatus::default()
        };
        let versions = state.shards.iter().map(|shard| shard.version.clone()).collect();
        drop(state);
        status.set_fetched(self.meter.fetched_from_fleet(), self.meter.fetched());
        status.from_cache_bytes = status.cached_bytes.saturating_sub(status.fetched_bytes);
        status.diagnosis = self.stopwatch.lock().diagnose(status.seconds);
        Summary { status, versions }
    }

    /// Gives the load's status once, unless it was only a look at the headers.
    pub fn take_report(&self) -> Option<ModelStatus> {
        let status = self.summary().status;
        let mut state = self.state.lock();
        let was_loaded = state.load.has_begun() && status.loaded_bytes() > (status.shards.len() as u64) << 21;
        (was_loaded && !std::mem::replace(&mut state.is_reported, true)).then_some(status)
    }

    /// Returns whether the loader is seen to be at work on its cached part, or is waiting for the rest.
    fn time(&self) -> bool {
        let state = self.state.lock();
        let blobs: Vec<_> = state.shards.iter().filter_map(|shard| Some(shard.held.as_ref()?.blob.clone())).collect();
        let mut readers = Readers::default();
        if state.load.has_begun() && !state.is_reported {
            readers.cached_bytes =
                (state.load.bytes() - state.load.missing_bytes()).saturating_sub(self.meter.fetched());
            readers.processes.clone_from(state.load.loaders());
            // A FUSE read is done by this process.
            readers.processes.extend(state.load.is_asking(Instant::now()).then(std::process::id));
        }
        drop(state);
        let has_read = self.stopwatch.lock().sample(&blobs, &self.meter, &readers);
        has_read || self.blocks.holdup(&blobs).is_some_and(|holdup| holdup != Holdup::Disk)
    }

    async fn look_up(&self, loads: &Loads, index: usize) -> Option<Arc<Version>> {
        let found = loads.listings.file(&self.paths[index]).await.ok()??;
        let mut state = self.state.lock();
        if state.shards[index].version.is_none() {
            state.load.set_size(index, found.size, 0);
        }
        Some(state.shards[index].version.get_or_insert(found).clone())
    }

    fn blob(&self, version: &Arc<Version>) -> Arc<Blob> {
        let blob = self.blocks.blob(version);
        blob.set_meter(self.meter.clone());
        blob
    }

    fn hold<'s>(&self, shard: &'s mut Shard) -> Option<&'s mut Held> {
        let version = shard.version.as_ref()?;
        Some(shard.held.get_or_insert_with(|| Held::new(self.blob(version))))
    }
}

impl State {
    /// Tells a shard's blob how it is being read, where that has changed.
    fn pass_on_manner(&mut self, index: usize) {
        let Some(held) = &mut self.shards[index].held else { return };
        if held.pushing != self.load.pushing(index) {
            held.pushing = self.load.pushing(index);
            held.blob.set_pushing(held.pushing);
        }
        if self.load.is_larger_than_memory() && !std::mem::replace(&mut held.is_streaming, true) {
            held.demand.set_streaming();
        }
    }

    /// Notes how much of a shard is here, and lets go of one that has served its purpose.
    fn take_stock(&mut self, index: usize) {
        let Some(held) = &self.shards[index].held else { return };
        self.load.set_size(index, held.blob.size(), held.blob.cached_bytes());
        if self.load.is_done_with(index) && (self.load.is_larger_than_memory() || !held.blob.is_wanted()) {
            self.shards[index].held = None;
        }
    }
}
