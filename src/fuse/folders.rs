//! Reading folders. An open folder holds no listing, only its place, so that all share one and a successor can go on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use fuser::{FileType, INodeNo, ReplyDirectory};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::table::Content;
use super::{Fs, Result};
use crate::journal::{Inheritance, Journal};
use crate::text::join_path;
use crate::tree::Purpose;

const DOTS: [&str; 2] = [".", ".."];
const NAMES_IN_A_REPLY: usize = 128;

/// The last reply. The kernel may use any first part of it, and then asks for what comes after that.
#[derive(Clone, Serialize, Deserialize)]
struct Cursor {
    handle: u64,
    /// The offset that the reply was for.
    offset: u64,
    /// The name before the reply, and then those in it.
    names: Vec<String>,
}

pub(super) struct Cursors {
    by_handle: Mutex<HashMap<u64, Cursor>>,
    journal: Arc<Journal>,
}

impl Cursors {
    pub fn new(journal: Arc<Journal>, inherited: &Inheritance) -> Self {
        let by_handle = inherited.all("cursor").map(|cursor: Cursor| (cursor.handle, cursor)).collect();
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

    fn put(&self, cursor: Cursor) {
        self.journal.put(&format!("cursor/{}", cursor.handle), &cursor);
        self.by_handle.lock().insert(cursor.handle, cursor);
    }
}

impl Fs {
    /// Offsets count entries, and the cursor turns one into the name to go on from.
    pub(super) async fn readdir(&self, id: u64, handle: u64, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let since = (offset == 0).then(Instant::now);
        let (_lease, node) = self.lease_node(id, Purpose::Look).await?;
        let entries = async |after: &str, most| {
            let entries = self.tree.entries(&node.path, after, most, since).await;
            entries.inspect_err(|error| tracing::warn!(directory = node.path, "cannot list: {error}"))
        };
        let first = offset.max(DOTS.len() as u64);
        let before = match (first as usize - DOTS.len(), self.cursors.name_before(handle, first)) {
            (0, _) => String::new(),
            (_, Some(name)) => name,
            // A seek to somewhere else is served by counting.
            (passed, None) => entries("", passed).await?.pop().map(|(name, _)| name).unwrap_or_default(),
        };
        let entries = entries(&before, NAMES_IN_A_REPLY).await?;
        for (next, dots) in (1..).zip(DOTS).skip(offset as usize) {
            if reply.add(INodeNo(node.inode), next, FileType::Directory, dots) {
                return Ok(());
            }
        }
        let mut names = vec![before];
        for (next, (name, found)) in (first + 1..).zip(entries) {
            let content = Content::from(&found);
            if reply.add(INodeNo(content.inode_number(&join_path(&node.path, &name))), next, content.kind(), &name) {
                break;
            }
            names.push(name);
        }
        self.cursors.put(Cursor { handle, offset: first, names });
        Ok(())
    }
}
