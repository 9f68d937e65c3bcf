//! A file that is being written.

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::origin::{Expect, Version};

pub struct Draft {
    pub id: u64,
    pub file: Arc<File>,
    pub(super) record: Mutex<Record>,
    /// Held shared by writes, and exclusively by whatever needs the bytes to stand still.
    pub turn: Arc<tokio::sync::RwLock<()>>,
}

/// What a successor process needs to know of a draft.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub id: u64,
    pub path: String,
    /// What the bucket holds at the path, as far as this draft knows.
    pub base: Expect,
    /// Whether the bytes differ from the base.
    pub dirty: bool,
    /// Whether the base's bytes are still being copied in.
    pub filling: bool,
    /// Whether an upload of this edition has been tried, and so may have landed.
    pub attempted: bool,
    /// Goes up when bytes that the store may have seen change, so that each state has a token of its own.
    pub edition: u64,
    pub fate: Fate,
    /// Its last upload failed, so its bytes stay on the disk whatever else happens to it.
    pub keep: bool,
    /// A multipart upload that was started and has not been completed or aborted: its path and id.
    pub upload: Option<(String, String)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Fate {
    Live,
    /// Its name was removed or taken. It is never uploaded.
    Unlinked,
    /// A writer was killed, or a write failed, so the bytes may be half of something.
    Spoiled,
    /// An upload failed. Only fsync and rename try again.
    Failed(String),
    /// Its last writer has gone, and its bytes will not change again.
    Finished,
}

impl Draft {
    pub(super) fn new(file: File, record: Record) -> Arc<Self> {
        // The lock tells a draft in use from one that a failure left behind.
        let _ = file.try_lock();
        Arc::new(Self { id: record.id, file: Arc::new(file), record: Mutex::new(record), turn: Default::default() })
    }

    pub fn path(&self) -> String {
        self.record.lock().path.clone()
    }

    pub fn base(&self) -> Expect {
        self.record.lock().base.clone()
    }

    pub fn is_dirty(&self) -> bool {
        self.record.lock().dirty
    }

    /// The object that is being copied into it.
    pub fn being_filled_from(&self) -> Option<Version> {
        let record = self.record.lock();
        if let (Expect::Version(version), true) = (&record.base, record.filling) { Some(version.clone()) } else { None }
    }

    pub fn is_finished(&self) -> bool {
        self.record.lock().fate == Fate::Finished
    }

    /// Whether lookups of its path should lead to it.
    pub fn is_visible(&self) -> bool {
        matches!(self.record.lock().fate, Fate::Live | Fate::Failed(_))
    }

    /// The object that holds exactly these bytes.
    pub fn saved_version(&self) -> Option<Version> {
        let record = self.record.lock();
        if let (Expect::Version(version), false) = (&record.base, record.dirty) { Some(version.clone()) } else { None }
    }
}

#[test]
fn a_released_journal_gives_its_draft() {
    let records: Vec<Record> = crate::journal::released().1.all("draft").collect();
    let [record] = &records[..] else { panic!("{} drafts", records.len()) };
    assert!(record.path == "folder/draft" && record.dirty && record.fate == Fate::Live);
}
