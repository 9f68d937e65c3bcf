//! Opening objects for reading, and choosing between passthrough and FUSE reads.

use std::sync::Arc;
use std::time::Instant;

use fuser::{Errno, FopenFlags};
use parking_lot::Mutex;
use weightfs_cache::Object;

use super::caller::Caller;
use super::table::{Access, Content, Handle, Node, Table};
use super::{Fs, OpenFile, Result};
use crate::blocks::Role;
use crate::origin::{ErrorKind, Version};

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

impl Fs {
    pub(super) async fn open(self: &Arc<Self>, caller: &Caller, id: u64, flags: i32) -> Result<Opened> {
        if let Ok(handle) = self.table.lock().handle(caller.request) {
            return Ok(Opened::new(handle, false));
        }
        if self.pages.is_own_open(id, flags) {
            return self.open_for_reading_back(caller, id);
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
        let mut whole = None;
        if self.passthrough.is_on() {
            let may_gather = !is_direct && self.table.lock().handles_of(node.id).next().is_none();
            whole = tokio::select! {
                whole = file.reader.await_whole_file(may_gather) => whole,
                () = caller.interrupt.notified() => None,
            };
        }
        self.blocks.note_wait(start.elapsed());

        let mut table = self.table.lock();
        let Node { content: Content::Object(_), has_stale_pages, .. } = *table.node(node.id)? else { return Ok(None) };
        let access = self.choose_access(&mut table, caller, node, whole.as_ref(), is_direct)?;
        if access == Access::Cached {
            if self.serve_by_reads(&file, node.id, is_direct) && self.config.rights.create {
                table.change(node.id, |node| node.may_be_pushed = true);
            }
            if has_stale_pages {
                table.change(node.id, |node| node.has_stale_pages = false);
            }
        } else {
            self.passthrough.note_open();
            *file.backing.lock() = whole;
        }
        let handle = Handle { is_direct, ..Handle::new(caller.request, node.id, access, opener) };
        self.open_files.lock().insert(handle.id, file.clone());
        table.put_handle(handle.clone());
        Ok(Some(Opened::new(&handle, !has_stale_pages)))
    }

    /// It is in the table, so that no open by passthrough overlaps it. Reads through it that miss the page cache fail.
    fn open_for_reading_back(&self, caller: &Caller, node: u64) -> Result<Opened> {
        let mut table = self.table.lock();
        if table.backing_of(node).is_some() || !matches!(table.node(node)?.content, Content::Object(_)) {
            return Err(Errno::EBUSY);
        }
        let handle = Handle { is_own: true, ..Handle::new(caller.request, node, Access::Cached, 0) };
        table.put_handle(handle.clone());
        Ok(Opened::new(&handle, true))
    }

    /// Returns whether blocks may be pushed to the node.
    fn serve_by_reads(&self, file: &OpenFile, node: u64, is_direct: bool) -> bool {
        let blob = &file.reader.blob;
        let role = match is_direct {
            true => Some(blob.join(Role::DirectReader)),
            false => blob.read_through(self.pages.of_node(node, blob.version.clone())),
        };
        let may_be_pushed = role.is_some() && !is_direct;
        *file.reading.lock() = role;
        may_be_pushed
    }

    pub(super) fn attach(&self, version: &Arc<Version>, opener: u32) -> Arc<OpenFile> {
        Arc::new(OpenFile {
            reader: self.loads.open(version, opener),
            backing: Mutex::default(),
            reading: Mutex::default(),
            timed_out: Mutex::default(),
        })
    }

    async fn check_access(&self, file: &OpenFile) -> Result<()> {
        let path = &file.reader.blob.version.path;
        let Err(error) = file.reader.check().await else { return Ok(()) };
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
        if !self.blocks.store.is_superseded(version) || self.redirected.contains_key(&redirection) {
            return Ok(());
        }
        self.namespace.doubt(&version.path).await;
        self.redirected.insert(redirection, false);
        Err(Errno::ESTALE)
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

    pub(super) fn release(self: &Arc<Self>, id: u64) {
        let mut table = self.table.lock();
        let Some(handle) = table.remove_handle(id) else { return };
        let (_file, was_last) = (self.open_files.lock().remove(&id), table.handles_of(handle.node).next().is_none());
        match handle.access {
            Access::Draft { id, .. } => self.release_draft(id),
            Access::Passthrough { backing, .. } if was_last => self.passthrough.unregister(backing),
            _ => {}
        }
        drop(table);
    }

    /// Ties a predecessor's handles to their models and cache files again.
    pub(super) fn resume_reads(self: &Arc<Self>) {
        let handles: Vec<Handle> = self.table.lock().handles().cloned().collect();
        for handle in handles {
            if let (Ok(file), Access::Passthrough { .. }) = (self.open_file(handle.id), handle.access) {
                *file.backing.lock() = file.reader.whole_file();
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
            (&table.node(handle.node)?.content, handle.is_own || matches!(handle.access, Access::Draft { .. }))
        else {
            return Err(Errno::EBADF);
        };
        let _runtime = self.runtime.enter();
        let file = self.attach(version, handle.opener);
        // A predecessor on a writable mount has recorded whether the node may be pushed to.
        let may_push = handle.is_direct || !self.config.rights.create || table.node(handle.node)?.may_be_pushed;
        if handle.access == Access::Cached && may_push {
            self.serve_by_reads(&file, handle.node, handle.is_direct);
        }
        let studied = file.clone();
        self.runtime.spawn(async move { studied.reader.study().await });
        Ok(self.open_files.lock().entry(id).or_insert(file).clone())
    }
}
