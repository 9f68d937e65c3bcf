//! Making, removing and renaming names. A request may come twice after a restart, so each can be repeated.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use fuser::{Errno, RenameFlags};
use futures::future::OptionFuture;

use super::caller::Caller;
use super::names::Answer;
use super::table::{Access, Content};
use super::write::save_errno;
use super::{Fs, Result};
use crate::intent::warm;
use crate::origin::{Expect, Version};
use crate::text::{below, split_path};

/// How long a save is held up so that readers of the version that it replaces can keep theirs.
const KEEP_FOR_READERS: Duration = Duration::from_secs(600);

impl Fs {
    pub(super) fn mkdir(&self, parent: u64, name: &OsStr) -> Result<Answer> {
        self.require(true)?;
        let path = self.child_path(parent, name)?;
        self.uploads.keep_directory(&path);
        self.namespace.record_new_directory(&path);
        let node = self.table.lock().look_up(&path, Content::Directory, false);
        self.answer(&node, Duration::ZERO)
    }

    pub(super) async fn rmdir(&self, parent: u64, name: &OsStr) -> Result<()> {
        let path = self.child_path(parent, name)?;
        self.require(self.config.rights.delete || self.uploads.is_directory(&path))?;
        self.require_empty(&path).await?;
        self.uploads.remove_directory(&path, self.config.rights.delete).await.map_err(save_errno)?;
        self.table.lock().retire_path(&path);
        Ok(())
    }

    pub(super) async fn unlink(&self, parent: u64, name: &OsStr) -> Result<()> {
        self.require(self.config.rights.delete)?;
        let path = self.child_path(parent, name)?;
        self.keep_for_readers(&path).await;
        self.uploads.remove_file(&path).await.map_err(save_errno)?;
        self.loads.forget(&path);
        self.table.lock().retire_path(&path);
        Ok(())
    }

    pub(super) async fn rename(&self, caller: &Caller, from: &str, to: &str, flags: RenameFlags) -> Result<()> {
        self.require(self.config.rights.edit)?;
        if !(flags - RenameFlags::RENAME_NOREPLACE).is_empty() {
            return Err(Errno::EINVAL);
        }
        self.uploads.keep_directory(split_path(to).0);
        // One rename at a time holds turns, so that two cannot each wait for the other's.
        let replacing = if self.uploads.at(to).is_some() { Some(self.replacing_draft.lock().await) } else { None };
        let displaced = self.uploads.at(to).filter(|_| replacing.is_some() && from != to);
        let _its_turn = OptionFuture::from(displaced.as_ref().map(|draft| draft.turn.write())).await;
        self.keep_for_readers(from).await;
        loop {
            let target = self.find(to).await?.0;
            let expect = match &target {
                Some(Content::Object(version)) => Expect::Version((**version).clone()),
                Some(Content::Draft(id)) => self.uploads.get(*id).map_or(Expect::Nothing, |draft| draft.base()),
                Some(Content::Directory) | None => Expect::Nothing,
            };
            self.keep_for_readers(to).await;
            match self.find(from).await?.0 {
                None if caller.is_resent && target.is_some() => self.move_nodes(from, to, |old| match &expect {
                    Expect::Version(copy) if copy.size == old.size => Some(copy.clone()),
                    _ => None,
                }),
                None => return Err(Errno::ENOENT),
                Some(Content::Directory) => {
                    if target.is_some() && !caller.is_resent {
                        self.require_empty(to).await?;
                    }
                    let _no_new_files = self.moving_directory.write().await;
                    let copies = self.uploads.move_directory(from, to).await.map_err(save_errno)?;
                    let copy_of = |old: &Version| copies.get(&old.path).filter(|copy| copy.0.same_content(old));
                    self.move_nodes(from, to, |old| copy_of(old).map(|copy| copy.1.clone()));
                }
                Some(Content::Object(version)) => {
                    let copy = self.uploads.move_object(&version, to, &expect).await.map_err(save_errno)?;
                    self.move_nodes(from, to, |old| old.same_content(&version).then(|| copy.clone()));
                }
                Some(Content::Draft(id)) => {
                    let Some(draft) = self.uploads.get(id) else { continue };
                    // Held until the nodes have moved too, so that the draft cannot end in between.
                    let _turn = draft.turn.write().await;
                    if draft.is_finished() {
                        continue;
                    }
                    self.uploads.move_draft(&draft, to, &expect).await.map_err(save_errno)?;
                    self.move_nodes(from, to, |_| None);
                }
            }
            return Ok(());
        }
    }

    fn move_nodes(&self, from: &str, to: &str, copy_of: impl Fn(&Version) -> Option<Version>) {
        [from, to].into_iter().for_each(|path| self.loads.forget(path));
        let mut table = self.table.lock();
        for node in table.rename(from, to, copy_of) {
            // The old key is gone, so readers are attached to the new one at their next read.
            for handle in table.handles_of(node).filter(|handle| handle.access == Access::Cached) {
                self.open_files.lock().remove(&handle.id);
            }
        }
    }

    async fn require_empty(&self, directory: &str) -> Result<()> {
        if self.entries(directory).await?.is_empty() { Ok(()) } else { Err(Errno::ENOTEMPTY) }
    }

    /// Caches what is open at or below `path` before we replace it, since the bucket may keep no old versions.
    pub(super) async fn keep_for_readers(&self, path: &str) {
        let open: Vec<_> = self.open_files.lock().values().map(|file| Arc::clone(&file.reader.blob)).collect();
        for blob in open.into_iter().filter(|blob| {
            (blob.version.path == path || below(path, &blob.version.path).is_some())
                && blob.stored_bytes() < blob.size()
        }) {
            let blobs = [blob];
            let kept = tokio::time::timeout(KEEP_FOR_READERS, warm::fill(&blobs, |_| ())).await;
            if !matches!(kept, Ok(Ok(()))) {
                tracing::warn!(path, "the version being replaced could not be cached for those who have it open");
            }
        }
    }
}
