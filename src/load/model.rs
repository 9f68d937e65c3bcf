//! One model being loaded: its shards, its planner and its progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Loads, header};
use crate::fetch::{Blob, Fetcher};
use crate::format::Format;
use crate::origin::Version;
use crate::prefetch::{Fetch, Planner, Priority, Tensors};
use crate::status::{ModelStatus, ShardStatus};
use crate::text;

const HEADERS_AT_ONCE: usize = 32;
const BUILDING_SHOWS_AFTER: Duration = Duration::from_millis(20);
/// How much of the link is spent on a model before any of its shards is opened.
const HEAD_START: Duration = Duration::from_millis(1500);

pub(super) struct Model {
    pub name: String,
    pub paths: Vec<String>,
    pub state: Mutex<State>,
    /// Each shard's format, once its header has been read.
    formats: Vec<OnceCell<Option<Format>>>,
    pub fetched: Arc<AtomicU64>,
    started: Instant,
}

pub(super) struct State {
    pub planner: Planner,
    pub shards: Vec<Shard>,
    pub last_active: Instant,
    fetched_when_active: u64,
    reported: bool,
    has_head_start: bool,
}

#[derive(Default)]
pub(super) struct Shard {
    pub version: Option<Arc<Version>>,
    /// Held from the first prefetch to the last close, so that a model cannot evict its own unread shards.
    pub blob: Option<Arc<Blob>>,
    /// The process behind each open handle.
    pub openers: Vec<u32>,
    pub was_opened: bool,
    /// Closed, or opened again. safetensors opens each file twice, and both must get one version.
    pub was_taken: bool,
    cached: u64,
    /// Plans made before the shard had been looked up.
    deferred: Vec<Fetch>,
}

impl Shard {
    pub fn let_go(&mut self) {
        self.cached = self.cached_bytes();
        self.blob = None;
    }

    fn cached_bytes(&self) -> u64 {
        self.blob.as_ref().map_or(self.cached, |blob| blob.cached_bytes())
    }
}

impl Model {
    pub fn new(name: String, paths: Vec<String>, planner: Planner) -> Self {
        let (shards, started) = (paths.iter().map(|_| Shard::default()).collect(), Instant::now());
        let state = State {
            planner,
            shards,
            last_active: started,
            fetched_when_active: 0,
            reported: false,
            has_head_start: false,
        };
        let formats = paths.iter().map(|_| OnceCell::new()).collect();
        Self { name, paths, state: Mutex::new(state), formats, fetched: Arc::default(), started }
    }

    /// Looks up every shard and reads its header, so that no open has to wait for that.
    pub async fn survey(self: Arc<Self>, loads: Arc<Loads>) {
        let survey_shard = async |index: usize| {
            let Some(version) = self.look_up(&loads, index).await else { return };
            let blob = self.blob(&loads.fetcher, &version);
            self.format(&loads.fetcher, index, &blob).await;
            let deferred = std::mem::take(&mut self.state.lock().shards[index].deferred);
            self.carry_out(&loads.fetcher, &mut self.state.lock(), deferred);
        };
        futures::stream::iter(0..self.paths.len()).for_each_concurrent(HEADERS_AT_ONCE, survey_shard).await;
    }

    pub async fn fetch_whole(self: Arc<Self>, loads: Arc<Loads>) {
        self.look_up_all(&loads).await;
        self.plan(&loads.fetcher, |planner| planner.expect_whole_model(0));
    }

    /// Uses the time in which a loader builds its empty model. A reader of headers goes on to a shard at once.
    pub async fn take_head_start(self: Arc<Self>, loads: Arc<Loads>) {
        tokio::join!(self.look_up_all(&loads), tokio::time::sleep(BUILDING_SHOWS_AFTER));
        let mut state = self.state.lock();
        if state.shards.iter().any(|shard| shard.was_opened) {
            return;
        }
        let mut left = (loads.fetcher.store.link.rate() * HEAD_START.as_secs_f64()) as u64;
        let plan = state.shards.iter().enumerate().map_while(|(shard, found)| {
            let length = found.version.as_ref()?.size.min(left);
            left -= length;
            (length > 0).then_some(Fetch { shard, bytes: 0..length, priority: Priority::Guess })
        });
        let plan = plan.collect();
        state.has_head_start = true;
        self.carry_out(&loads.fetcher, &mut state, plan);
    }

    pub fn has_head_start(&self) -> bool {
        self.state.lock().has_head_start
    }

    /// Plans for shards that are not known yet would be carried out in no order.
    async fn look_up_all(&self, loads: &Loads) {
        let look_up = async |index: usize| drop(self.look_up(loads, index).await);
        futures::stream::iter(0..self.paths.len()).for_each_concurrent(HEADERS_AT_ONCE, look_up).await;
    }

    async fn look_up(&self, loads: &Loads, index: usize) -> Option<Arc<Version>> {
        let found = loads.namespace.file(&self.paths[index]).await.ok()??;
        Some(self.state.lock().shards[index].version.get_or_insert(found).clone())
    }

    pub fn blob(&self, fetcher: &Fetcher, version: &Arc<Version>) -> Arc<Blob> {
        let blob = fetcher.blob(version);
        *blob.meter.lock() = self.fetched.clone();
        blob
    }

    /// Reads a shard's header, once, and tells the planner.
    pub async fn format(&self, fetcher: &Fetcher, index: usize, blob: &Arc<Blob>) -> Option<Format> {
        let describe = async {
            self.state.lock().shards[index].cached = blob.cached_bytes();
            if blob.is_complete() {
                self.plan(fetcher, |planner| planner.describe_as_cached(index, blob.size()));
                return None;
            }
            let mut tensors = Tensors::default();
            let layout = header::read_layout(fetcher, blob, &mut |tensor| tensors.add(tensor.name, tensor.bytes)).await;
            if let Ok(Err(reason)) = &layout {
                tracing::debug!(path = self.paths[index], "served as plain bytes: {reason}");
            }
            let format = layout.ok().and_then(Result::ok).map(|layout| layout.format);
            self.plan(fetcher, |planner| planner.describe(index, blob.size(), format.map(|_| tensors)));
            format
        };
        *self.formats[index].get_or_init(|| describe).await
    }

    /// Tells the planner something, and queues what it wants in return.
    pub fn plan(&self, fetcher: &Fetcher, event: impl FnOnce(&mut Planner)) {
        let mut state = self.state.lock();
        state.last_active = Instant::now();
        state.planner.set_rate(fetcher.store.link.rate());
        event(&mut state.planner);
        let plan = state.planner.take_plan();
        self.carry_out(fetcher, &mut state, plan);
    }

    fn carry_out(&self, fetcher: &Fetcher, state: &mut State, plan: Vec<Fetch>) {
        for fetch in plan {
            tracing::trace!(path = self.paths[fetch.shard], ?fetch, "plan");
            let (is_whole, shard) = (state.planner.is_whole(fetch.shard), &mut state.shards[fetch.shard]);
            let Some(version) = &shard.version else {
                shard.deferred.push(fetch);
                continue;
            };
            let blob = shard.blob.get_or_insert_with(|| self.blob(fetcher, version));
            blob.push_everything.fetch_or(is_whole, Ordering::Relaxed);
            match fetch.priority {
                // With no disk there is little room to fetch ahead, and it must go to where the reader is.
                Priority::Urgent if blob.is_bypassing_disk() => fetcher.want_first(blob, fetch.bytes, fetch.priority),
                priority => fetcher.want(blob, fetch.bytes, priority),
            }
        }
    }

    /// For how long nothing has been opened, read or fetched.
    pub fn idle_time(&self) -> Duration {
        let (mut state, fetched) = (self.state.lock(), self.fetched.load(Ordering::Relaxed));
        if std::mem::replace(&mut state.fetched_when_active, fetched) != fetched {
            state.last_active = Instant::now();
        }
        state.last_active.elapsed()
    }

    pub fn status(&self) -> ModelStatus {
        let state = self.state.lock();
        let shards = self.paths.iter().zip(&state.shards).map(|(path, shard)| ShardStatus {
            path: path.clone(),
            bytes: shard.version.as_ref().map_or(0, |version| version.size),
            cached_bytes: shard.cached_bytes(),
        });
        let shards: Vec<ShardStatus> = shards.collect();
        ModelStatus {
            name: self.name.clone(),
            bytes: shards.iter().map(|shard| shard.bytes).sum(),
            cached_bytes: shards.iter().map(|shard| shard.cached_bytes).sum(),
            fetched_bytes: self.fetched.load(Ordering::Relaxed),
            seconds: (state.last_active - self.started).as_secs_f64(),
            shards,
        }
    }

    /// Writes the load's one log line, unless it was only a look at the headers.
    pub fn report(&self) {
        let ModelStatus { name, bytes, cached_bytes, fetched_bytes, seconds, shards } = self.status();
        let (mut state, loaded) = (self.state.lock(), cached_bytes.max(fetched_bytes).min(bytes));
        let was_loaded = state.shards.iter().any(|shard| shard.was_opened) && loaded > (shards.len() as u64) << 21;
        if was_loaded && !std::mem::replace(&mut state.reported, true) {
            let from_cache = format!("{}%", loaded.saturating_sub(fetched_bytes) * 100 / loaded);
            let (rate, seconds) =
                (text::rate(fetched_bytes as f64 / seconds.max(0.001)), (seconds * 100.0).round() / 100.0);
            tracing::info!(model = name, bytes = loaded, seconds, rate, from_cache, "model loaded");
        }
    }
}
