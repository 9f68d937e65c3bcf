//! A file that is being written: its bytes on the staging disk, and its journaled state.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::early::EarlyParts;
use super::growth::HEAD_LENGTH;
use super::multipart::Heritage;
use super::state::{Stage, State};
use crate::journal::Journal;

pub(super) const JOURNAL_KIND: &str = "draft-v2";

pub struct Draft {
    pub id: u64,
    pub(super) file: Arc<File>,
    state: Mutex<State>,
    /// Held while the bytes change. It is taken before `state`.
    pub(super) body: Mutex<Body>,
    /// Fires when an upload has let go of the bytes.
    pub(super) thawed: Notify,
    pub(super) heritage: Arc<Heritage>,
    journal: Arc<Journal>,
}

/// What this process knows of the bytes. A successor starts without it.
#[derive(Default)]
pub(super) struct Body {
    /// An upload is reading the bytes below this, so only those above may change.
    pub frozen_to: u64,
    /// The bytes below this are the base's, which the store can copy.
    pub unchanged_to: u64,
    pub early: EarlyParts,
    /// When the first change that no upload has taken was made, or the last upload failed.
    pub unsaved_since: Option<Instant>,
}

impl Draft {
    pub(super) fn new(file: File, state: State, journal: Arc<Journal>) -> Arc<Self> {
        journal.put(&format!("{JOURNAL_KIND}/{}", state.id), &state);
        let unchanged_to = state.saved_version().map_or(0, |version| version.size);
        let unsaved_since = state.awaits_upload().then(Instant::now);
        Arc::new(Self {
            id: state.id,
            file: Arc::new(file),
            state: Mutex::new(state),
            body: Mutex::new(Body { unchanged_to, unsaved_since, ..Body::default() }),
            thawed: Notify::new(),
            heritage: Arc::default(),
            journal,
        })
    }

    pub fn state(&self) -> State {
        self.state.lock().clone()
    }

    pub fn stage(&self) -> Stage {
        self.state.lock().stage.clone()
    }

    pub fn path(&self) -> String {
        self.state.lock().path.clone()
    }

    pub fn is_on_path(&self) -> bool {
        self.state.lock().is_on_path()
    }

    pub fn awaits_upload(&self) -> bool {
        self.state.lock().awaits_upload()
    }

    pub fn is_log(&self) -> bool {
        let state = self.state();
        self.read(0, HEAD_LENGTH as u64).is_ok_and(|head| state.growth.is_log(&state.path, &head))
    }

    pub fn size(&self) -> io::Result<u64> {
        Ok(self.size_and_time()?.0)
    }

    pub fn size_and_time(&self) -> io::Result<(u64, SystemTime)> {
        // The kernel appends at the last size that it was told, so it must never hear of half a copy.
        let size_to_come = {
            let state = self.state.lock();
            state.base.version().filter(|_| state.stage == Stage::Opening { copies: true }).map(|base| base.size)
        };
        let metadata = self.file.metadata()?;
        Ok((size_to_come.unwrap_or(metadata.len()), metadata.modified()?))
    }

    /// Gives fewer bytes only at the end of the file.
    pub fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let _bytes_stand_still = self.body.lock();
        let mut data = vec![0; self.file.metadata()?.len().saturating_sub(offset).min(length) as usize];
        self.file.read_exact_at(&mut data, offset)?;
        Ok(data)
    }

    pub fn note_opened_to_append(&self) {
        self.update(|state| state.growth.note_opened_to_append());
    }

    /// Passes an event to the state, and journals what comes of it.
    pub(super) fn update<T>(&self, event: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let before = state.clone();
        let outcome = event(&mut state);
        if *state != before {
            self.journal.put(&format!("{JOURNAL_KIND}/{}", self.id), &*state);
        }
        outcome
    }
}
