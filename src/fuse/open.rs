//! Opening objects for reading, and choosing between passthrough and FUSE reads.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fuser::{Errno, FopenFlags};
use parking_lot::Mutex;
use weightfs_cache::{BLOCK_SIZE, Object};

use super::caller::Caller;
use super::table::{Access, Content, Handle, Node, Table};
use super::{Fs, OpenFile, Result};
use crate::fetch::Blob;
use crate::memory;
use crate::origin::{ErrorKind, Version};
use crate::prefetch::Priority;

/// How long an open waits for the first block, which shows a changed or forbidden object while an error is harmless.
const FIRST_BLOCK_WAIT: Duration = Duration::from_secs(2);
/// An open waits for passthrough only if the file should be complete within this time.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Up to this many bytes a second, pushing leaves even a small machine time for the loader.
const PUSH_KEEPS_UP: f64 = 350e6;

pub(super) struct Opened {
    pub handle: u64,
    pub flags: FopenFlags,
    pub backing: Option<u32>,
}

impl Opened {
    pub fn new(handle: &Handle, keeps_pages: bool) -> Self {
        let (flags, backing) = match handle.access {
            Access::Cached if keeps_pages => (FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH, None),
            Access::Cached => (FopenFlags::FOPEN_NOFLUSH, None),
            // By passthrough, O_DIRECT would go to the cache disk even for bytes that are in memory.
            Access::Passthrough { backing, direct: true } => (FopenFlags::FOPEN_DIRECT_IO, Some(backing)),
            Access::Passthrough { backing, .. } => (FopenFlags::FOPEN_NOFLUSH, Some(backing)),
            Access::Draft { .. } => (FopenFlags::FOPEN_DIRECT_IO, None),
        };
        Self { handle: handle.id, flags, backing }
    }
}

impl OpenFile {
    fn count_as_reader(&self) {
        self.reading.get_or_init(|| self.reader.blob.readers.join());
    }
}

impl Fs {
    pub(super) async fn open(self: &Arc<Self>, caller: &Caller, id: u64, flags: i32) -> Result<Opened> {
        if let Ok(handle) = self.table.lock().handle(caller.request) {
            return Ok(Opened::new(handle, false));
        }
        let writes = flags & nix::libc::O_ACCMODE != nix::libc::O_RDONLY || flags & nix::libc::O_TRUNC != 0;
        loop {
            let node = self.table.lock().node(id)?.clone();
            // Either gives `None` if the node became the other kind meanwhile.
            let opened = match &node.content {
                Content::Directory => return Err(Errno::EISDIR),
                Content::Draft(draft) => self.open_draft(caller, &node, *draft, flags).await?,
                Content::Object(version) if writes => self.open_to_replace(caller, &node, version, flags).await?,
                Content::Object(version) => {
                    self.open_object(caller, &node, version, flags & nix::libc::O_DIRECT != 0).await?
                }
            };
            if let Some(opened) = opened {
                return Ok(opened);
            }
        }
    }

    async fn open_object(
        &self,
        caller: &Caller,
        node: &Node,
        version: &Arc<Version>,
        is_direct: bool,
    ) -> Result<Option<Opened>> {
        let (start, opener) = (Instant::now(), caller.process());
        let is_kept_for_a_load =
            self.loads.version_in_use(&version.path).is_some_and(|kept| kept.same_content(version));
        let file = self.attach(version, opener);
        let blob = &file.reader.blob;
        caller.unless_killed(self.check_access(&file)).await?;
        if !is_kept_for_a_load || blob.is_stale() {
            self.redirect_if_superseded(caller, version).await?;
        }
        if self.passthrough.is_on()
            && !is_direct
            && file.reader.is_whole()
            && self.table.lock().handles_of(node.id).next().is_none()
        {
            tokio::select! {
                () = self.wait_until_cached(blob, file.reader.is_last_shard()) => {}
                () = caller.interrupt.notified() => {}
            }
        }
        self.fetcher.note_wait(start.elapsed());
        // Small files gain nothing from passthrough, and FUSE reads are checked against their checksums.
        let is_candidate = self.passthrough.is_on() && blob.is_complete() && blob.size() >= BLOCK_SIZE;
        let whole = is_candidate.then(|| tokio::task::block_in_place(|| blob.whole_object())).flatten();

        let mut table = self.table.lock();
        let Node { content: Content::Object(_), has_stale_pages, .. } = *table.node(node.id)? else { return Ok(None) };
        let access = self.choose_access(&mut table, caller, node, whole.as_ref(), is_direct)?;
        if access == Access::Cached {
            let has_direct_reader = is_direct || table.handles_of(node.id).any(|handle| handle.is_direct);
            self.set_pushing(blob, node.id, !has_direct_reader);
            file.count_as_reader();
            if !blob.is_complete() && self.config.rights.create {
                table.change(node.id, |node| node.may_be_pushed = true);
            }
            if has_stale_pages {
                table.change(node.id, |node| node.has_stale_pages = false);
            }
        } else {
            self.passthrough.note_open();
            *file.backing.lock() = whole;
        }
        let handle = Handle {
            id: caller.request,
            node: node.id,
            access,
            opener,
            is_direct,
            is_closed: false,
            writers: Vec::new(),
        };
        self.open_files.lock().insert(handle.id, file.clone());
        table.put_handle(handle.clone());
        Ok(Some(Opened::new(&handle, !has_stale_pages)))
    }

    pub(super) fn attach(&self, version: &Arc<Version>, opener: u32) -> Arc<OpenFile> {
        Arc::new(OpenFile {
            reader: self.loads.open(version, opener),
            backing: Mutex::default(),
            reading: OnceLock::new(),
            timed_out: Mutex::default(),
        })
    }

    async fn check_access(&self, file: &OpenFile) -> Result<()> {
        let (blob, path) = (&file.reader.blob, &file.reader.blob.version.path);
        let first_block = async {
            if blob.is_complete() {
                return Ok(());
            }
            let is_down = self.fetcher.store.outage() > FIRST_BLOCK_WAIT;
            let read = self.fetcher.read(blob, 0..1, |_| ());
            tokio::time::timeout(if is_down { Duration::ZERO } else { FIRST_BLOCK_WAIT }, read).await.unwrap_or(Ok(()))
        };
        let checks = async {
            let study = tokio::time::timeout(FIRST_BLOCK_WAIT, file.reader.study());
            tokio::try_join!(first_block, async { Ok(study.await.is_ok()) })?;
            if self.config.is_volume { self.fetcher.prove(blob).await } else { Ok(()) }
        };
        let Err(error) = checks.await else { return Ok(()) };
        if error.kind == ErrorKind::Changed {
            self.namespace.doubt(path).await;
        } else {
            tracing::warn!(path, "cannot open: {error}");
        }
        Err(error.into())
    }

    /// The kernel still believes in a version that the store has said is old. ESTALE makes it ask again.
    async fn redirect_if_superseded(&self, caller: &Caller, version: &Version) -> Result<()> {
        let redirection = (caller.thread, version.path.clone());
        if !self.fetcher.store.is_superseded(version) || self.redirected.contains_key(&redirection) {
            return Ok(());
        }
        self.namespace.doubt(&version.path).await;
        self.redirected.insert(redirection, false);
        Err(Errno::ESTALE)
    }

    async fn wait_until_cached(&self, blob: &Arc<Blob>, is_last_shard: bool) {
        let (start, missing) = (Instant::now(), blob.size() - blob.cached_bytes());
        let fits = || blob.size() <= memory::page_cache_room().min(self.fetcher.cache.usage().limit);
        if missing == 0
            || self.fetcher.is_disk_slow()
            || missing as f64 > self.fetcher.store.link.rate() * LONGEST_WAIT.as_secs_f64()
            || !fits()
        {
            return;
        }
        tokio::task::block_in_place(|| self.fetcher.settle(blob));
        self.fetcher.want(blob, 0..blob.size(), Priority::Soon);
        loop {
            let changed = blob.changed.notified();
            let is_hopeless = blob.is_bypassing_disk() && start.elapsed() > Duration::from_millis(20)
                || self.fetcher.is_disk_slow()
                || blob.failure_since(start).is_some()
                || self.fetcher.store.outage() > FIRST_BLOCK_WAIT;
            // The loader's work on earlier shards overlaps the next download. For the last one it can only overlap this.
            let is_better_pushed = is_last_shard && self.fetcher.store.link.rate() < PUSH_KEEPS_UP;
            if blob.is_complete() || is_hopeless || is_better_pushed || start.elapsed() > LONGEST_WAIT * 3 / 2 {
                return;
            }
            let _ = tokio::time::timeout(Duration::from_millis(20), changed).await;
        }
    }

    /// The kernel fails an open whose mode differs from the node's other opens. ESTALE makes it look the name up
    /// again, once, and a new node can then be opened the other way while old mappings go on.
    fn choose_access(
        &self,
        table: &mut Table,
        caller: &Caller,
        node: &Node,
        whole: Option<&Arc<Object>>,
        direct: bool,
    ) -> Result<Access> {
        let sibling = table.handles_of(node.id).next().map(|handle| handle.id);
        let is_same_file = |whole: &Arc<Object>| {
            let sibling = sibling.and_then(|id| self.open_files.lock().get(&id)?.backing.lock().clone());
            sibling.is_some_and(|sibling| Arc::ptr_eq(&sibling, whole))
        };
        let redirection = (caller.thread, node.path.clone());
        let may_redirect = self.redirected.remove(&redirection).is_none() && table.node(node.id)?.is_current;
        match (table.backing_of(node.id), whole) {
            (Some(backing), Some(whole)) if is_same_file(whole) => return Ok(Access::Passthrough { backing, direct }),
            (Some(_), _) => {}
            (None, Some(whole)) if sibling.is_none() => {
                return Ok(self
                    .passthrough
                    .register(whole)
                    .map_or(Access::Cached, |backing| Access::Passthrough { backing, direct }));
            }
            (None, Some(_)) if may_redirect => {}
            (None, _) => return Ok(Access::Cached),
        }
        table.retire(node.id);
        self.redirected.insert(redirection, false);
        Err(Errno::ESTALE)
    }

    fn set_pushing(&self, blob: &Blob, node: u64, wanted: bool) {
        blob.set_sink(None);
        if wanted && !blob.is_complete() && blob.size() > BLOCK_SIZE {
            blob.set_sink(self.pusher.sink(node, blob.size()));
        }
    }

    pub(super) fn release(self: &Arc<Self>, id: u64) {
        let mut table = self.table.lock();
        let Some(handle) = table.remove_handle(id) else { return };
        let (file, was_last) = (self.open_files.lock().remove(&id), table.handles_of(handle.node).next().is_none());
        match (handle.access, &file) {
            (Access::Draft { id, .. }, _) => self.release_draft(id),
            (Access::Passthrough { backing, .. }, _) if was_last => self.passthrough.unregister(backing),
            (Access::Cached, Some(file)) if was_last => {
                file.reader.blob.set_sink(None);
                if self.passthrough.is_on() && file.reader.blob.is_complete() && file.reader.blob.size() >= BLOCK_SIZE {
                    self.drop_pages(handle.node);
                }
            }
            _ => {}
        }
        drop(table);
    }

    /// The next open gets passthrough, so the node's own copy of the pages is wasted memory.
    fn drop_pages(self: &Arc<Self>, node: u64) {
        let fs = self.clone();
        self.runtime.spawn(async move {
            // Freeing pages takes processor time that the rest of the load can use better.
            while !fs.fetcher.is_idle() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            let is_unused = {
                let table = fs.table.lock();
                table.handles_of(node).all(|handle| handle.access != Access::Cached)
            };
            if is_unused {
                fs.pusher.drop_pages(node);
            }
        });
    }

    /// Ties a predecessor's handles to their models and cache files again.
    pub(super) fn resume_reads(self: &Arc<Self>) {
        let handles: Vec<Handle> = self.table.lock().handles().cloned().collect();
        for handle in handles {
            if let (Ok(file), Access::Passthrough { .. }) = (self.open_file(handle.id), handle.access) {
                *file.backing.lock() = file.reader.blob.whole_object();
            }
        }
    }

    pub(super) fn open_file(&self, id: u64) -> Result<Arc<OpenFile>> {
        if let Some(file) = self.open_files.lock().get(&id) {
            return Ok(file.clone());
        }
        let table = self.table.lock();
        let handle = table.handle(id)?;
        let (Content::Object(version), false) =
            (&table.node(handle.node)?.content, matches!(handle.access, Access::Draft { .. }))
        else {
            return Err(Errno::EBADF);
        };
        let _runtime = self.runtime.enter();
        let file = self.attach(version, handle.opener);
        if handle.access == Access::Cached {
            file.count_as_reader();
        }
        let studied = file.clone();
        self.runtime.spawn(async move { studied.reader.study().await });
        Ok(self.open_files.lock().entry(id).or_insert(file).clone())
    }
}
