//! Changes to the bucket: staged files, uploads, renames and folders.
//!
//! A [`Tree`] is the store's names with this mount's unsaved files laid over them. Every change, apart from a write to
//! an open file, takes a [`PathLock`] on the paths that it touches.

mod changes;
mod early;
pub mod failed;
mod folder_moves;
mod folders;
mod log_detector;
mod multipart;
mod names;
mod placeholders;
mod readers;
mod rename_locks;
mod retry;
mod saves;
mod set_attributes;
mod staged_file;
mod staged_files;
mod staging;
mod state;
mod symlinks;
mod upload;
mod writes;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

pub use changes::{RenameRequest, begin_move, finish_move, note_answered, remove_file};
pub use folders::{make_folder, remove_folder};
pub use log_detector::{is_known_log, may_be_log};
pub use names::{
    Found, continuation_of, entries, find, find_for_change, has_folder_gone, known_time, may_be_symlink, time_of,
};
pub use placeholders::{put_placeholder, remove_placeholder, remove_placeholder_of};
pub use readers::{Readers, Reading};
pub use retry::{Retried, mark_superseded_saves, retry_failed_saves};
pub use saves::{
    cache_saved, forget_staged, keep_if_failed, keep_without_upload, lock_staged, mark_ended, mark_partial,
    mark_superseded, save,
};
pub use set_attributes::{AttributeChange, set_attributes, set_staged_attributes};
pub use staged_file::StagedFile;
pub use state::Stage;
use state::{FirstJournalRecord, StagedState};
pub use symlinks::{make_symlink, read_symlink};
pub use writes::{Edit, OpenMode, Position, edit, fill_staged, mark_opened, place_staged, prepare_staged, try_edit};

use crate::config::{MountConfig, Rights};
use crate::data::DataPath;
use crate::journal::{Journal, RecoveredState};
use crate::namespace::{AttributeLookup, Entry, Listings, PathLock, PathLocks, Purpose, Times, is_lock};
use crate::origin::StoreError;
use crate::status::FailedSave;

#[derive(Debug)]
pub enum Error {
    Missing,
    Exists,
    NotEmpty,
    IsDirectory,
    NotDirectory,
    TooLarge,
    /// Another node has created the file with `O_EXCL`, and has not closed it.
    Busy,
    /// The mount's flags do not allow it.
    Forbidden,
    Store(StoreError),
    Staging(io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Staging(error)
    }
}

pub struct Tree {
    pub path_locks: PathLocks,
    pub listings: Arc<Listings>,
    pub readers: Readers,
    data: Arc<DataPath>,
    journal: Arc<Journal>,
    staged_files: staged_files::StagedFiles,
    local_folders: folders::LocalFolders,
    times: Times,
    steps: changes::ChangeSteps,
    staging: staging::Staging,
    upload_pool: Arc<multipart::UploadPool>,
    rights: Rights,
    pub attribute_lookup: AttributeLookup,
    symlink_targets: symlinks::SymlinkTargets,
    mount_id: String,
    /// What the tokens of this process's rename locks begin with.
    lock_owner: String,
    mounted_at: SystemTime,
    uploaded_bytes: AtomicU64,
    runtime: tokio::runtime::Handle,
}

impl Tree {
    /// Must be called inside the runtime's context.
    pub fn start(
        config: &MountConfig,
        data: Arc<DataPath>,
        journal: Arc<Journal>,
        inherited: &RecoveredState,
    ) -> Arc<Self> {
        let mount_id = inherited.get("mount-id").unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        journal.put("mount-id", &mount_id);
        let mounted_at = inherited.get("mounted-at").unwrap_or_else(SystemTime::now);
        journal.put("mounted-at", &mounted_at);
        let listings = Listings::new(config, &data);
        let tree = Arc::new(Self {
            path_locks: PathLocks::default(),
            attribute_lookup: AttributeLookup::new(config, listings.clone(), data.clone()),
            listings,
            readers: Readers::default(),
            staged_files: staged_files::StagedFiles::default(),
            local_folders: folders::LocalFolders::new(journal.clone(), inherited),
            times: Times::default(),
            steps: changes::ChangeSteps::new(journal.clone(), inherited),
            staging: staging::Staging::new(config, data.cache.clone(), &mount_id),
            upload_pool: multipart::UploadPool::new(
                data.store.clone(),
                data.settings.cores,
                journal.clone(),
                inherited,
            ),
            rights: config.rights,
            symlink_targets: symlinks::SymlinkTargets::default(),
            uploaded_bytes: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
            lock_owner: format!("{mount_id}-{:x}-", fastrand::u64(..)),
            mount_id,
            mounted_at,
            data,
            journal,
        });
        if config.rights.create {
            tree.take_over_staged_files(inherited);
            tree.staging.find_failed_saves();
            tokio::spawn(saves::publish_logs(tree.clone()));
        }
        tree
    }

    pub fn has_staged_file_at(&self, path: &str) -> bool {
        self.staged_files.at(path).is_some()
    }

    pub fn staged(&self, id: u64) -> Option<Arc<StagedFile>> {
        self.staged_files.get(id)
    }

    pub fn staged_at(&self, path: &str) -> Option<Arc<StagedFile>> {
        self.staged_files.at(path)
    }

    pub fn staged_files(&self) -> Vec<Arc<StagedFile>> {
        self.staged_files.all()
    }

    pub fn failed_saves(&self) -> Vec<FailedSave> {
        self.staging.failed_saves()
    }

    pub fn staging_room(&self) -> u64 {
        self.staging.room()
    }

    pub fn uploaded_bytes(&self) -> u64 {
        self.uploaded_bytes.load(Ordering::Relaxed)
    }

    /// Call it once every staged file has been discarded.
    pub async fn close(&self) {
        self.staging.remove_directory_if_empty();
        self.upload_pool.await_aborts().await;
    }

    fn token(&self, state: &StagedState) -> String {
        format!("{}{}", self.token_prefix(state.id), state.edition)
    }

    fn token_prefix(&self, request: u64) -> String {
        format!("{}-{request}-", self.mount_id)
    }

    fn take_over_staged_files(&self, inherited: &RecoveredState) {
        for mut record in inherited.all::<FirstJournalRecord>("draft") {
            if let Some((path, id)) = record.upload.take() {
                self.upload_pool.abort(path, id, None);
            }
            let state = StagedState::from(record);
            let released_key = format!("draft/{}", state.id);
            self.reopen(state);
            self.journal.remove(&released_key);
        }
        for state in inherited.all::<StagedState>(staged_file::JOURNAL_KIND) {
            self.reopen(state);
        }
    }

    fn reopen(&self, mut state: StagedState) {
        if self.staged_files.get(state.id).is_some() {
            return;
        }
        let file = match self.staging.reopen(state.id) {
            Ok(file) => file,
            Err(error) => {
                if state.is_on_path() {
                    tracing::error!(path = state.path, "a file that was being written is lost: {error}");
                }
                return self.journal.remove(&format!("{}/{}", staged_file::JOURNAL_KIND, state.id));
            }
        };
        // A second hard link means that the cache has adopted the file, so no writer may change its bytes any more.
        if file.metadata().is_ok_and(|file| file.nlink() > 1) {
            state.supersede();
        }
        let staged = StagedFile::new(file, state, self.journal.clone());
        self.staged_files.insert(&staged);
        saves::note_left_path(self, &staged);
    }
}
