//! Writing files, and deciding which close is the one that publishes.

use std::ffi::OsStr;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::Errno;
use nix::libc::{O_ACCMODE, O_RDONLY, O_TRUNC, O_WRONLY};
use weightfs_cache::BLOCK_SIZE;

use super::caller::Caller;
use super::names::Answer;
use super::open::Opened;
use super::table::{Access, Content, Handle, Node, Table};
use super::{Fs, Result};
use crate::blocks::{Priority, Role};
use crate::origin::{ErrorKind, Expect, MAX_OBJECT_SIZE, StoreError, Version};
use crate::text::split_path;
use crate::upload::Draft;

/// ESTALE would make the kernel repeat a call against the other writer's object, and so lose their change.
pub(super) fn save_errno(error: StoreError) -> Errno {
    if error.kind == ErrorKind::Changed { Errno::EBUSY } else { error.into() }
}

impl Fs {
    pub(super) fn require(&self, right: bool) -> Result<()> {
        match (self.config.rights.create, right) {
            (false, _) => Err(Errno::EROFS),
            (_, false) => Err(Errno::EPERM),
            _ => Ok(()),
        }
    }

    pub(super) fn draft_of(&self, handle: u64) -> Result<Arc<Draft>> {
        let Access::Draft { id, .. } = self.table.lock().handle(handle)?.access else { return Err(Errno::EBADF) };
        self.uploads.get(id).ok_or(Errno::EIO)
    }

    pub(super) async fn create(&self, caller: &Caller, parent: u64, name: &OsStr) -> Result<(Answer, Opened)> {
        self.require(true)?;
        let _names_stand_still = self.moving_directory.read().await;
        let path = self.child_path(parent, name)?;
        self.uploads.keep_directory(split_path(&path).0);
        let draft = match self.uploads.get(caller.request) {
            Some(draft) => draft,
            None => self.uploads.start(caller.request, &path, Expect::Nothing, false)?,
        };
        let mut table = self.table.lock();
        let node = table.look_up(&path, Content::Draft(draft.id), false);
        let opened = open_handle(&mut table, caller, node.id, &draft, true);
        drop(table);
        Ok((self.answer(&node, Duration::ZERO)?, opened))
    }

    pub(super) async fn open_draft(&self, caller: &Caller, node: &Node, id: u64, flags: i32) -> Result<Option<Opened>> {
        let is_still_draft =
            || self.table.lock().node(node.id).is_ok_and(|node| matches!(node.content, Content::Draft(_)));

        let Some(draft) = self.uploads.get(id) else {
            return if is_still_draft() { Err(Errno::ESTALE) } else { Ok(None) };
        };
        let _turn = draft.turn.write().await;
        if draft.is_finished() {
            return if is_still_draft() { Err(Errno::ESTALE) } else { Ok(None) };
        }
        let writes = flags & O_ACCMODE != O_RDONLY || flags & O_TRUNC != 0;
        if writes && draft.saved_version().is_some() {
            self.require(if flags & O_TRUNC != 0 { self.config.rights.overwrite } else { self.config.rights.edit })?;
        }
        if flags & O_TRUNC != 0 && draft.file.metadata()?.len() > 0 {
            self.resize(&draft, 0)?;
        }
        Ok(Some(open_handle(&mut self.table.lock(), caller, node.id, &draft, writes)))
    }

    /// Turns an object's node into a draft's. Readers must keep their version, so a node in use is left to them.
    pub(super) async fn open_to_replace(
        &self,
        caller: &Caller,
        node: &Node,
        version: &Arc<Version>,
        flags: i32,
    ) -> Result<Option<Opened>> {
        let (truncates, redirection) = (flags & O_TRUNC != 0, (caller.thread, node.path.clone()));
        self.require(if truncates { self.config.rights.overwrite } else { self.config.rights.edit })?;
        let copies = !truncates || version.size == 0;
        let (draft, _turn) = {
            let mut table = self.table.lock();
            let Node { content: Content::Object(_), may_be_pushed, .. } = *table.node(node.id)? else {
                return Ok(None);
            };
            let is_taken = version.size > 0 && (may_be_pushed || table.handles_of(node.id).next().is_some());
            if is_taken || self.uploads.at(&node.path).is_some_and(|other| other.id != caller.request) {
                self.redirected.insert(redirection, true);
                return Err(Errno::ESTALE);
            }
            let draft = self.uploads.start(caller.request, &node.path, Expect::Version((**version).clone()), copies)?;
            // Nobody can have the draft yet, and nobody may see it until it holds the object's bytes.
            let turn = draft.turn.clone().try_write_owned();
            table.change(node.id, |node| (node.content, node.has_stale_pages) = (Content::Draft(draft.id), true));
            table.make_current(node.id);
            (draft, turn)
        };
        self.redirected.remove(&redirection);
        if copies {
            if let Err(errno) = self.copy_into(&draft, version).await {
                self.uploads.finish(&draft).await;
                self.uploads.discard(&draft);
                self.table.lock().change(node.id, |node| node.content = Content::Object(version.clone()));
                return Err(errno);
            }
            self.uploads.mark_clean(&draft);
        }
        Ok(Some(open_handle(&mut self.table.lock(), caller, node.id, &draft, true)))
    }

    async fn copy_into(&self, draft: &Draft, version: &Arc<Version>) -> Result<()> {
        let blob = self.blocks.blob(version);
        blob.prove().await?;
        let (demand, _opener) = (blob.demand(), blob.join(Role::Opener));
        demand.want(0..version.size, Priority::Soon);
        for start in (0..version.size).step_by(BLOCK_SIZE as usize) {
            let bytes = start..version.size.min(start + BLOCK_SIZE);
            let copied = blob.read(bytes.clone(), |data| self.store_bytes(draft, start, data)).await;
            blob.note_served(bytes);
            if copied.as_ref().is_err_and(|error| error.kind == ErrorKind::Changed) {
                self.namespace.doubt(&version.path).await;
            }
            copied??;
        }
        Ok(())
    }

    /// The caller holds the draft's turn.
    pub(super) fn write(&self, handle: u64, draft: &Draft, owner: Option<u64>, offset: u64, data: &[u8]) -> Result<()> {
        if offset.saturating_add(data.len() as u64) > MAX_OBJECT_SIZE {
            return Err(Errno::EFBIG);
        }
        let mut table = self.table.lock();
        if let Some((owner, handle)) =
            owner.zip(table.handle(handle).ok()).filter(|(owner, h)| !h.writers.contains(owner))
        {
            let writers = handle.writers.iter().copied().take(64).chain([owner]).collect();
            let handle = Handle { writers, ..handle.clone() };
            table.put_handle(handle);
        }
        drop(table);
        self.uploads.mark_dirty(draft);
        self.store_bytes(draft, offset, data)
            .inspect_err(|_| self.uploads.spoil(draft, "the staging disk is full or failing"))
    }

    /// A save matters more than cached copies, so those make way for it.
    fn store_bytes(&self, draft: &Draft, offset: u64, data: &[u8]) -> Result<()> {
        loop {
            let Err(error) = draft.file.write_all_at(data, offset) else { return Ok(()) };
            let (cache, is_full) = (&self.blocks.cache, error.kind() == std::io::ErrorKind::StorageFull);
            let used = cache.usage().used;
            if !is_full || cache.trim(used.saturating_sub(256 * BLOCK_SIZE)).used >= used {
                return Err(error.into());
            }
        }
    }

    fn resize(&self, draft: &Draft, size: u64) -> Result<()> {
        if size > MAX_OBJECT_SIZE {
            return Err(Errno::EFBIG);
        }
        if draft.file.metadata()?.len() != size {
            self.uploads.mark_dirty(draft);
        }
        Ok(draft.file.set_len(size)?)
    }

    pub(super) async fn truncate(
        self: &Arc<Self>,
        caller: &Caller,
        id: u64,
        handle: Option<u64>,
        size: u64,
    ) -> Result<()> {
        if let Some(handle) = handle {
            let draft = self.draft_of(handle)?;
            let _turn = draft.turn.read().await;
            return self.resize(&draft, size);
        }
        let handle = self.open(caller, id, if size == 0 { O_WRONLY | O_TRUNC } else { O_WRONLY }).await?.handle;
        let outcome = async {
            let draft = self.draft_of(handle)?;
            let resized = {
                let _turn = draft.turn.read().await;
                self.resize(&draft, size)
            };
            let has_other_writer = self.is_written_by_another(&draft, handle);
            if resized.is_ok() && !has_other_writer { self.commit(&draft, false).await } else { resized }
        };
        let outcome = outcome.await;
        self.release(handle);
        outcome
    }

    /// FLUSH comes with every close of every copy of a descriptor. Only the opener's last one ends the save.
    pub(super) async fn flush(&self, caller: &Caller, id: u64, owner: u64) -> Result<()> {
        let (handle, inodes) = {
            let table = self.table.lock();
            let handle = table.handle(id)?.clone();
            let inodes = [handle.node, table.node(handle.node)?.inode];
            (handle, inodes)
        };
        let Access::Draft { writes: true, .. } = handle.access else { return Ok(()) };
        let draft = self.draft_of(id)?;
        let is_visible = caller.thread != 0 && handle.opener != 0;
        let is_opener =
            if is_visible { caller.process() == handle.opener } else { handle.writers.first() == Some(&owner) };
        // Of a process that we cannot see, nothing is known until it has written.
        let may_be_opener = is_opener || !is_visible && handle.writers.is_empty();
        if !(may_be_opener || handle.writers.contains(&owner)) {
            return Ok(());
        }
        let is_bystander = || handle.writers.is_empty() && self.is_written_by_another(&draft, id);
        if draft.is_dirty() && caller.is_dying().await {
            if is_bystander() {
                return Ok(());
            }
            self.uploads.spoil(&draft, "its writer was killed");
            return Err(Errno::EINTR);
        }
        let is_handed_on = handle.writers.is_empty() && caller.has_child_that_writes(inodes);
        if !is_opener || is_handed_on || caller.still_writes(inodes) {
            return Ok(());
        }
        let publishes = !is_bystander();
        // Its release comes later, in the background, and must not hold up the next writer's close.
        self.table.lock().put_handle(Handle { is_closed: true, ..handle });
        if publishes { self.commit(&draft, false).await } else { Ok(()) }
    }

    pub(super) async fn fsync(&self, handle: u64) -> Result<()> {
        let Ok(draft) = self.draft_of(handle) else { return Ok(()) };
        self.commit(&draft, true).await
    }

    async fn commit(&self, draft: &Draft, insists: bool) -> Result<()> {
        if draft.is_dirty() && draft.is_visible() {
            self.keep_for_readers(&draft.path()).await;
        }
        self.uploads.commit(draft, insists).await.map_err(save_errno)?;
        self.loads.forget(&draft.path());
        Ok(())
    }

    /// Whether another handle has it open to write. Its close, not ours, says that the file is whole.
    fn is_written_by_another(&self, draft: &Draft, own_handle: u64) -> bool {
        let (table, access) = (self.table.lock(), Access::Draft { id: draft.id, writes: true });
        let mut others = table.handles().filter(|handle| handle.access == access && handle.id != own_handle);
        others.any(|other| !other.is_closed)
    }

    fn writers_of(&self, id: u64) -> usize {
        self.table.lock().handles().filter(|handle| handle.access == Access::Draft { id, writes: true }).count()
    }

    pub(super) fn release_draft(self: &Arc<Self>, id: u64) {
        let (fs, Some(draft)) = (self.clone(), self.uploads.get(id)) else { return };
        self.tasks.spawn_on(async move { fs.end_draft(&draft).await }, &self.runtime);
    }

    async fn end_draft(&self, draft: &Draft) {
        if self.writers_of(draft.id) > 0 {
            return;
        }
        // What a child or a shared mapping wrote after the opener's close. Nobody is left to hear of a failure.
        let _ = self.commit(draft, false).await;
        let _turn = draft.turn.write().await;
        if self.writers_of(draft.id) > 0 {
            return;
        }
        let saved = if draft.is_finished() { draft.saved_version() } else { self.uploads.finish(draft).await };
        let mut table = self.table.lock();
        for node in table.nodes_of_draft(draft.id) {
            match &saved {
                Some(version) => table.change(node, |node| {
                    (node.content, node.has_stale_pages) = (Content::Object(Arc::new(version.clone())), true);
                }),
                None => table.retire(node),
            }
        }
        if !table.handles().any(|handle| matches!(handle.access, Access::Draft { id, .. } if id == draft.id)) {
            self.uploads.discard(draft);
        }
    }

    /// Ends the drafts that a predecessor had no time to. One that no close has published stays unpublished.
    pub(super) fn resume_writes(self: &Arc<Self>) {
        for draft in self.uploads.all().into_iter().filter(|draft| self.writers_of(draft.id) == 0) {
            if let Some(base) = draft.being_filled_from().map(Arc::new) {
                let mut table = self.table.lock();
                for node in table.nodes_of_draft(draft.id) {
                    table.change(node, |node| node.content = Content::Object(base.clone()));
                }
                self.uploads.discard(&draft);
                continue;
            }
            let fs = self.clone();
            self.tasks.spawn(async move {
                // The request that was making it may be about to be resent.
                tokio::time::sleep(Duration::from_secs(1)).await;
                if fs.writers_of(draft.id) == 0 && !fs.pending.lock().contains_key(&draft.id) {
                    fs.uploads.give_up(&draft, "the serving process was killed before the file was uploaded");
                    fs.end_draft(&draft).await;
                }
            });
        }
    }
}

fn open_handle(table: &mut Table, caller: &Caller, node: u64, draft: &Draft, writes: bool) -> Opened {
    let access = Access::Draft { id: draft.id, writes };
    let handle = Handle::new(caller.request, node, access, caller.process());
    table.put_handle(handle.clone());
    Opened::new(&handle, false)
}
