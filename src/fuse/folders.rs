//! Reading folders. An open folder holds only a cursor, so that all handles share one listing and a restarted serving
//! process can continue from the cursor.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use fuser::Errno;
use nix::libc::{DT_DIR, DT_LNK, DT_REG, DT_UNKNOWN};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::table::NodeContent;
use super::{Fs, Result, names};
use crate::journal::{Journal, RecoveredState};
use crate::namespace::Purpose;
use crate::text::join_path;
use crate::write;
use crate::write::Found;

const DOTS: [&str; 2] = [".", ".."];
/// The kernel asks for at least one page.
const REPLY_SIZE: usize = 4096;
const NAMES_IN_A_REPLY: usize = 128;

/// The names in a handle's last READDIR reply. The kernel may use only the first few, and then asks for what follows.
#[derive(Clone, Serialize, Deserialize)]
struct ReaddirCursor {
    handle: u64,
    /// The offset that the reply was for.
    offset: u64,
    /// The name before the reply, and then those in it.
    names: Vec<String>,
}

pub(super) struct Cursors {
    by_handle: Mutex<HashMap<u64, ReaddirCursor>>,
    journal: Arc<Journal>,
}

impl Cursors {
    pub fn new(journal: Arc<Journal>, inherited: &RecoveredState) -> Self {
        let by_handle = inherited.all("cursor").map(|cursor: ReaddirCursor| (cursor.handle, cursor)).collect();
        Self { by_handle: Mutex::new(by_handle), journal }
    }

    pub fn release(&self, handle: u64) {
        if self.by_handle.lock().remove(&handle).is_some() {
            self.journal.remove(&format!("cursor/{handle}"));
        }
    }

    fn name_before(&self, handle: u64, offset: u64) -> Option<String> {
        let cursors = self.by_handle.lock();
        let cursor = cursors.get(&handle)?;
        cursor.names.get(offset.checked_sub(cursor.offset)? as usize).cloned()
    }

    fn put(&self, cursor: ReaddirCursor) {
        self.journal.put(&format!("cursor/{}", cursor.handle), &cursor);
        self.by_handle.lock().insert(cursor.handle, cursor);
    }
}

/// The body of a reply to READDIR. fuser cannot say that an entry's type is unknown, which makes programs `stat` it.
#[derive(Default)]
pub(super) struct DirentBuffer(pub Vec<u8>);

impl DirentBuffer {
    /// Appends a `fuse_dirent`, and returns whether there was room.
    fn add(&mut self, inode: u64, next_offset: u64, kind: u8, name: &str) -> bool {
        let (length, kind) = ((name.len() as u32).to_ne_bytes(), u32::from(kind).to_ne_bytes());
        let mut entry =
            [&inode.to_ne_bytes()[..], &next_offset.to_ne_bytes(), &length, &kind, name.as_bytes()].concat();
        entry.resize(entry.len().next_multiple_of(8), 0);
        let has_room = self.0.len() + entry.len() <= REPLY_SIZE;
        if has_room {
            self.0.extend(entry);
        }
        has_room
    }
}

/// Called only on mounts where the kernel caches folder names. It lists the folder now, so that the open fails if
/// the folder has been removed.
pub(super) async fn opendir(fs: &Fs, caller: &Caller, id: u64) -> Result<()> {
    let (asked, node) = (Instant::now(), fs.table.lock().node(id)?.clone());
    if write::entries(&fs.tree, &node.path, "", 0, Some(asked)).await.is_ok() {
        confirm_folder(fs, id, None).await?;
        fs.threads.note_listing(caller.thread, id, asked);
    }
    Ok(())
}

/// Offsets count entries, and the cursor turns one into the name to go on from.
pub(super) async fn readdir(fs: &Fs, caller: &Caller, id: u64, handle: u64, offset: u64) -> Result<DirentBuffer> {
    let since = (offset == 0).then(|| fs.threads.take_listing(caller.thread, id));
    let (_lock, node) = names::lock_node(fs, id, Purpose::Look).await?;
    let entries = async |after: &str, most| {
        let entries = write::entries(&fs.tree, &node.path, after, most, since).await;
        entries.inspect_err(|error| tracing::warn!(directory = node.path, "cannot list: {error}"))
    };
    let first = offset.max(DOTS.len() as u64);
    let before = match (first as usize - DOTS.len(), fs.cursors.name_before(handle, first)) {
        (0, _) => String::new(),
        (_, Some(name)) => name,
        // A seek to somewhere else is served by counting.
        (passed, None) => entries("", passed).await?.pop().map(|(name, _)| name).unwrap_or_default(),
    };
    let (entries, mut reply) = (entries(&before, NAMES_IN_A_REPLY).await?, DirentBuffer::default());
    for (next, dots) in (1..).zip(DOTS).skip(offset as usize) {
        reply.add(node.inode, next, DT_DIR, dots);
    }
    fs.tree.attribute_lookup.note_folder_read(&node.path);
    let mut names = vec![before];
    for (next, (name, found)) in (first + 1..).zip(entries) {
        let kind = match &found {
            Found::Directory => DT_DIR,
            Found::Object(object) if object.is_symlink() => DT_LNK,
            Found::Object(object) if write::may_be_symlink(&fs.tree, object) => DT_UNKNOWN,
            Found::Object(_) | Found::Staged(_) => DT_REG,
        };
        if !reply.add(NodeContent::from(&found).inode_number(&join_path(&node.path, &name)), next, kind, &name) {
            break;
        }
        names.push(name);
    }
    fs.cursors.put(ReaddirCursor { handle, offset: first, names });
    Ok(reply)
}

/// Fails with ESTALE, once, if a folder whose name the kernel keeps has gone. The kernel then walks the path again.
/// Call it when the folder has just been listed.
///
/// `child` is the path that is being looked up in the folder. If the kernel knows that path, it ignores the error
/// and looks the path up again, so that lookup must fail too.
pub(super) async fn confirm_folder(fs: &Fs, id: u64, child: Option<&str>) -> Result<()> {
    let node = fs.table.lock().node(id)?.clone();
    if fs.config.keeps_folder_names() && node.is_current && write::has_folder_gone(&fs.tree, &node.path).await {
        let mut table = fs.table.lock();
        let known_child = child.and_then(|path| table.current_at(path));
        table.retire(known_child.unwrap_or(id));
        return Err(Errno::ESTALE);
    }
    Ok(())
}

/// Fails with ESTALE if the kernel has `path` cached as a folder and it no longer is one. Call it before an rmdir
/// or a rename, which the kernel may send without a new lookup.
pub(super) async fn confirm_folder_at(fs: &Fs, path: &str) -> Result<()> {
    let is_folder = fs.table.lock().has_folder_at(path);
    if is_folder && fs.config.keeps_folder_names() {
        let found = write::find(&fs.tree, path, Instant::now()).await?.value;
        if !matches!(found, Some(Found::Directory)) {
            fs.table.lock().retire_path(path);
            return Err(Errno::ESTALE);
        }
    }
    Ok(())
}
