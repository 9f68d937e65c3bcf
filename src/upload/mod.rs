//! Staged writes and their commit. A save that returns success is in the bucket.

mod draft;
mod staging;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::blocks::Blocks;
use crate::catalog::Label;
use crate::journal::{Inheritance, Journal};
use crate::namespace::Namespace;
use crate::origin::{ErrorKind, Expect, Result, StoreError, Upload, Version};
use crate::status::FailedSave;
pub use draft::Draft;
use draft::{Fate, Record};
use staging::Staging;

pub struct Uploads {
    blocks: Arc<Blocks>,
    namespace: Arc<Namespace>,
    journal: Arc<Journal>,
    staging: Staging,
    mount_id: String,
    drafts: Mutex<BTreeMap<u64, Arc<Draft>>>,
    /// Directories that exist without any key below them.
    directories: Mutex<BTreeSet<String>>,
    pub uploaded_bytes: AtomicU64,
}

impl Uploads {
    pub fn new(
        (blocks, namespace): (Arc<Blocks>, Arc<Namespace>),
        (journal, inherited): (Arc<Journal>, &Inheritance),
        cache_directory: &Path,
    ) -> Self {
        let mount_id = inherited.get("mount-id").unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        journal.put("mount-id", &mount_id);
        let staging = Staging::new(cache_directory, &mount_id);
        let reopen = |record: Record| Some((record.id, Draft::new(staging.open(record.id, false).ok()?, record)));
        let drafts = Mutex::new(inherited.all("draft").filter_map(reopen).collect());
        let directories = Mutex::new(inherited.all("directory").collect());
        Self { blocks, namespace, journal, staging, mount_id, drafts, directories, uploaded_bytes: AtomicU64::new(0) }
    }

    pub fn get(&self, id: u64) -> Option<Arc<Draft>> {
        self.drafts.lock().get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Draft>> {
        self.drafts.lock().values().cloned().collect()
    }

    pub fn at(&self, path: &str) -> Option<Arc<Draft>> {
        self.drafts.lock().values().find(|draft| draft.is_visible() && draft.record.lock().path == path).cloned()
    }

    /// Starts an empty draft, which the bucket does not have yet. `id` must be new to this mount.
    pub fn start(&self, id: u64, path: &str, base: Expect, filling: bool) -> io::Result<Arc<Draft>> {
        let record = Record {
            id,
            path: path.to_owned(),
            base,
            dirty: true,
            filling,
            attempted: false,
            edition: 0,
            fate: Fate::Live,
            keep: false,
            upload: None,
        };
        let draft = Draft::new(self.staging.open(id, true)?, record);
        self.staging
            .label(id, self.url(path), "the mount ended before the file was closed")
            .inspect_err(|_| self.staging.remove(id))?;
        self.change(&draft, |_| ());
        self.drafts.lock().insert(id, draft.clone());
        Ok(draft)
    }

    /// Says that a draft has been filled with its base's bytes.
    pub fn mark_clean(&self, draft: &Draft) {
        self.change(draft, |record| (record.dirty, record.filling) = (false, false));
    }

    /// Call it before the bytes change.
    pub fn mark_dirty(&self, draft: &Draft) {
        if !draft.is_dirty() || draft.record.lock().attempted {
            self.change(draft, |record| {
                (record.dirty, record.attempted, record.edition) = (true, false, record.edition + 1)
            });
        }
    }

    pub fn spoil(&self, draft: &Draft, reason: &str) {
        if draft.is_visible() && draft.is_dirty() {
            tracing::warn!(path = draft.path(), "the file will not be uploaded: {reason}");
            self.change(draft, |record| record.fate = Fate::Spoiled);
        }
    }

    /// Keeps a draft's bytes as a failed save, without trying to upload them.
    pub fn give_up(&self, draft: &Draft, reason: &str) {
        if draft.record.lock().fate == Fate::Live && draft.is_dirty() {
            let _ = self.staging.label(draft.id, self.url(&draft.path()), reason);
            self.change(draft, |record| (record.fate, record.keep) = (Fate::Failed(reason.to_owned()), true));
        }
    }

    /// Uploads a draft if it has changed. After a failure only a call that `insists` tries again.
    pub async fn commit(&self, draft: &Draft, insists: bool) -> Result<()> {
        let _turn = draft.turn.write().await;
        let Record { path, base, fate, dirty, .. } = draft.record.lock().clone();
        match fate {
            Fate::Failed(reason) if !insists => Err(StoreError::new(ErrorKind::Transient, reason)),
            Fate::Unlinked | Fate::Finished => Ok(()),
            _ if !dirty => Ok(()),
            _ => self.upload(draft, &path, &base).await.map(drop),
        }
    }

    /// Ends a draft that has no writer left, and returns the object that has its bytes. The caller holds its turn.
    pub async fn finish(&self, draft: &Draft) -> Option<Version> {
        let Record { path, fate, keep, .. } = draft.record.lock().clone();
        self.abort_leftover_parts(draft).await;
        let saved = draft.saved_version().filter(|_| fate == Fate::Live);
        saved.iter().for_each(|version| self.cache_as(version, &self.staging.path(draft.id)));
        self.change(draft, |record| record.fate = Fate::Finished);
        if keep {
            let _ = draft.file.unlock();
            tracing::error!(path, staged_file = ?self.staging.path(draft.id), "a save failed; its bytes are kept");
        }
        saved
    }

    /// Drops a finished draft, once nothing reads it any more.
    pub fn discard(&self, draft: &Draft) {
        self.journal.remove(&format!("draft/{}", draft.id));
        self.drafts.lock().remove(&draft.id);
        if !draft.record.lock().keep {
            self.staging.remove(draft.id);
        }
    }

    pub fn failed_saves(&self) -> Vec<FailedSave> {
        self.staging.left_over(&self.url(""))
    }

    pub fn close(&self) {
        self.staging.remove_if_empty();
    }

    async fn upload(&self, draft: &Draft, path: &str, expect: &Expect) -> Result<Version> {
        if draft.record.lock().fate == Fate::Spoiled {
            return Err(StoreError::new(ErrorKind::Transient, "a write failed or its writer was killed"));
        }
        self.abort_leftover_parts(draft).await;
        self.change(draft, |record| record.attempted = true);
        let token = format!("{}-{}-{}", self.mount_id, draft.id, draft.record.lock().edition);
        let started = |id: &str| self.change(draft, |record| record.upload = Some((path.to_owned(), id.to_owned())));
        let outcome = async {
            let unreadable = |error: io::Error| StoreError::new(ErrorKind::Transient, error.to_string());
            let size = draft.file.metadata().map_err(unreadable)?.len();
            let upload = Upload { path, file: &draft.file, size, expect, token: &token, started: &started };
            self.blocks.store.writer()?.upload(upload).await
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(version) => {
                self.uploaded_bytes.fetch_add(version.size, Ordering::Relaxed);
                self.namespace.record(path, Some(Arc::new(version.clone()))).await;
            }
            Err(error) => {
                tracing::error!(path, "cannot upload: {error}");
                let _ = self.staging.label(draft.id, self.url(path), &error.message);
                if error.kind == ErrorKind::Changed {
                    self.namespace.doubt(path).await;
                }
            }
        }
        self.change(draft, |record| {
            (record.upload, record.keep) = (None, outcome.is_err());
            match &outcome {
                // A rename has more to do before the draft has moved.
                Ok(_) if record.path != path => {}
                _ if matches!(record.fate, Fate::Unlinked | Fate::Spoiled) => {}
                Ok(version) => {
                    (record.base, record.dirty, record.fate) = (Expect::Version(version.clone()), false, Fate::Live)
                }
                Err(error) => record.fate = Fate::Failed(error.message.clone()),
            }
        });
        outcome
    }

    /// A predecessor that was killed in an upload left its parts behind.
    async fn abort_leftover_parts(&self, draft: &Draft) {
        let leftover = draft.record.lock().upload.take();
        if let (Some((path, id)), Ok(writer)) = (leftover, self.blocks.store.writer()) {
            writer.abort_upload(&path, &id).await;
        }
    }

    fn cache_as(&self, version: &Version, file: &Path) {
        let label = Label::new(self.blocks.store.config(), version);
        match tokio::task::block_in_place(|| self.blocks.cache.adopt(&label.name(), &label.note(), file).map(drop)) {
            // Once it is known, the drain makes it durable.
            Ok(()) => drop(self.blocks.blob(&Arc::new(version.clone()))),
            Err(error) => tracing::debug!(path = version.path, "saved, but not cached: {error}"),
        }
    }

    fn change(&self, draft: &Draft, change: impl FnOnce(&mut Record)) {
        let mut record = draft.record.lock();
        change(&mut record);
        self.journal.put(&format!("draft/{}", draft.id), &*record);
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.blocks.store.config().source)
    }
}
