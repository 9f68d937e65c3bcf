//! Lookups, attributes and directory listings.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{Errno, FileAttr, FileType, INodeNo, ReplyDirectory};

use super::caller::Caller;
use super::table::{Content, Node};
use super::{Fs, Result};
use crate::namespace::{Entry, MAX_NAME_LENGTH};
use crate::origin::{ErrorKind, Version};
use crate::text::join_path;

const MAX_KEY_LENGTH: usize = 1024;
/// A node's version never changes, so neither do its attributes.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// A directory's entries as they were when it was first read: name, inode number and kind.
pub(super) type Snapshot = Vec<(String, u64, FileType)>;

pub(super) struct Answer {
    /// With the node's id in place of its inode number, or 0 for a name that does not exist.
    pub attributes: FileAttr,
    pub attributes_ttl: Duration,
    pub name_ttl: Duration,
}

impl From<Entry> for Content {
    fn from(entry: Entry) -> Self {
        match entry {
            Entry::Directory => Self::Directory,
            Entry::File(version) => Self::Object(version),
        }
    }
}

impl Fs {
    pub(super) fn child_path(&self, parent: u64, name: &OsStr) -> Result<String> {
        let path =
            join_path(&self.table.lock().node(parent)?.path, name.to_str().ok_or(Errno::from_i32(nix::libc::EILSEQ))?);
        if name.len() > MAX_NAME_LENGTH || self.config.store.source.prefix.len() + path.len() > MAX_KEY_LENGTH {
            return Err(Errno::ENAMETOOLONG);
        }
        Ok(path)
    }

    /// What is at a path, and for how long the kernel may believe it.
    pub(super) async fn find(&self, path: &str) -> Result<(Option<Content>, Duration)> {
        if let Some(draft) = self.uploads.at(path) {
            return Ok((Some(Content::Draft(draft.id)), Duration::ZERO));
        }
        if self.uploads.is_directory(path) {
            return Ok((Some(Content::Directory), self.config.metadata_ttl.min(FOREVER)));
        }
        let found =
            self.namespace.lookup(path).await.inspect_err(|error| tracing::warn!(path, "cannot look up: {error}"));
        let found = found.map_err(|error| if error.kind == ErrorKind::NotFound { Errno::EIO } else { error.into() })?;
        Ok((found.entry.map(Content::from), found.valid_for.min(FOREVER)))
    }

    pub(super) async fn lookup(&self, caller: &Caller, parent: u64, name: &OsStr) -> Result<Answer> {
        // Keys are UTF-8, so no other name can exist.
        if let Some((id, version)) = self.pages.node_behind(name.to_str().ok_or(Errno::ENOENT)?) {
            return self.look_up_for_reading_back(id, &version);
        }
        let path = self.child_path(parent, name)?;
        let (mut content, mut name_ttl) = self.find(&path).await?;
        if let Some(started_with) = self.version_to_stay_on(&path, content.as_ref()).await {
            (content, name_ttl) = (Some(Content::Object(started_with)), Duration::ZERO);
        }
        let Some(content) = content else {
            self.loads.note_missing(&path);
            let attributes = self.attributes_of(0, &Content::Directory)?;
            return Ok(Answer { attributes, attributes_ttl: name_ttl, name_ttl });
        };
        let is_for_writer =
            matches!(content, Content::Object(_)) && self.redirected.get(&(caller.thread, path.clone())) == Some(true);
        let node = self.table.lock().look_up(&path, content, is_for_writer);
        self.answer(&node, if is_for_writer { Duration::ZERO } else { name_ttl })
    }

    fn look_up_for_reading_back(&self, id: u64, version: &Version) -> Result<Answer> {
        let mut table = self.table.lock();
        let node = table.node(id).map_err(|_| Errno::ENOENT)?;
        if node.has_stale_pages || !matches!(&node.content, Content::Object(now) if now.same_content(version)) {
            return Err(Errno::ENOENT);
        }
        let node = table.look_up_again(id)?;
        drop(table);
        self.answer(&node, Duration::ZERO)
    }

    /// A load in progress keeps the shards that it started with, for as long as they can be had.
    async fn version_to_stay_on(&self, path: &str, current: Option<&Content>) -> Option<Arc<Version>> {
        let old = self.loads.version_in_use(path)?;
        match current {
            Some(Content::Object(new)) if new.same_content(&old) => return None,
            Some(Content::Draft(_) | Content::Directory) => return None,
            _ => {}
        }
        let is_cached = self.blocks.blob(&old).is_complete();
        (is_cached || self.blocks.store.probe(&old, Duration::from_secs(5)).await.is_ok()).then_some(old)
    }

    pub(super) fn answer(&self, node: &Node, name_ttl: Duration) -> Result<Answer> {
        let (attributes, ttl) = self.attributes(node)?;
        // fuser sends one number as both id and inode. Where they differ, the kernel has to ask for the rest again.
        let attributes_ttl = if node.id == node.inode { ttl } else { Duration::ZERO };
        Ok(Answer { attributes: FileAttr { ino: INodeNo(node.id), ..attributes }, attributes_ttl, name_ttl })
    }

    pub(super) fn getattr(&self, id: u64) -> Result<(FileAttr, Duration)> {
        let node = self.table.lock().node(id)?.clone();
        self.attributes(&node)
    }

    fn attributes(&self, node: &Node) -> Result<(FileAttr, Duration)> {
        // On a writable mount, a writer can turn the node into a draft.
        let ttl = if self.config.rights.create { Duration::ZERO } else { FOREVER };
        Ok((self.attributes_of(node.inode, &node.content)?, ttl))
    }

    fn attributes_of(&self, inode: u64, content: &Content) -> Result<FileAttr> {
        let (size, time) = match content {
            Content::Directory => (0, self.mounted_at),
            Content::Object(version) => {
                (version.size, SystemTime::UNIX_EPOCH + Duration::from_secs(version.modified.max(0) as u64))
            }
            Content::Draft(id) => {
                let draft = self.uploads.get(*id).ok_or(Errno::ESTALE)?;
                // The kernel appends at the last size that it was told, so it must never hear of half a copy.
                let (base, metadata) = (draft.being_filled_from(), draft.file.metadata()?);
                (base.map_or(metadata.len(), |base| base.size), metadata.modified()?)
            }
        };
        let kind = kind_of(content);
        Ok(FileAttr {
            ino: INodeNo(inode),
            size,
            blocks: size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm: if kind == FileType::Directory { self.config.dir_mode } else { self.config.file_mode },
            // For a directory, 1 says that its subdirectories have not been counted.
            nlink: 1,
            uid: self.config.uid,
            gid: self.config.gid,
            rdev: 0,
            blksize: 1 << 17,
            flags: 0,
        })
    }

    pub(super) async fn entries(&self, directory: &str) -> Result<BTreeMap<String, Content>> {
        let listed = self
            .namespace
            .list(directory)
            .await
            .inspect_err(|error| tracing::warn!(directory, "cannot list: {error}"))?;
        let local = self.uploads.children(directory).into_iter();
        let local =
            local.map(|(name, draft)| (name, draft.map_or(Content::Directory, |draft| Content::Draft(draft.id))));
        Ok(listed.into_iter().map(|(name, entry)| (name, entry.into())).chain(local).collect())
    }

    /// Offsets count entries in name order, so a successor with a listing of its own can carry on.
    pub(super) async fn readdir(&self, id: u64, handle: u64, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let known = self.open_directories.lock().get(&handle).cloned().filter(|_| offset > 0);
        let snapshot = match known {
            Some(snapshot) => snapshot,
            None => {
                let node = self.table.lock().node(id)?.clone();
                let dots = [".", ".."].map(|name| (name.to_owned(), node.inode, FileType::Directory));
                let entries = self.entries(&node.path).await?.into_iter().map(|(name, content)| {
                    let inode = content.inode_number(&join_path(&node.path, &name));
                    (name, inode, kind_of(&content))
                });
                let snapshot = Arc::new(dots.into_iter().chain(entries).collect::<Snapshot>());
                self.open_directories.lock().insert(handle, snapshot.clone());
                snapshot
            }
        };
        for (next, (name, inode, kind)) in (offset + 1..).zip(snapshot.get(offset as usize..).unwrap_or_default()) {
            if reply.add(INodeNo(*inode), next, *kind, name) {
                break;
            }
        }
        Ok(())
    }
}

fn kind_of(content: &Content) -> FileType {
    if let Content::Directory = content { FileType::Directory } else { FileType::RegularFile }
}
