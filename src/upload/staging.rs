//! Where written bytes wait on the cache disk, and where they stay if their upload fails.
//!
//! `staging-v1/MOUNT/N` is a draft. `N.json` beside it names its key, and is left, with the draft, only by a failure.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::status::FailedSave;

const FORMAT_DIRECTORY: &str = "staging-v1";

pub struct Staging {
    directory: PathBuf,
}

impl Staging {
    pub fn new(cache_directory: &Path, mount_id: &str) -> Self {
        Self { directory: cache_directory.join(FORMAT_DIRECTORY).join(mount_id) }
    }

    pub fn path(&self, draft: u64) -> PathBuf {
        self.directory.join(draft.to_string())
    }

    pub fn open(&self, draft: u64, create: bool) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        File::options().read(true).write(true).create(create).truncate(create).mode(0o600).open(self.path(draft))
    }

    /// Written before it is needed, because there may be neither room nor a process to write it later.
    pub fn label(&self, draft: u64, url: String, reason: &str) -> io::Result<()> {
        let label = FailedSave { url, staged_file: self.path(draft), bytes: 0, reason: reason.to_owned() };
        let (next, path) = (self.path(draft).with_extension("next"), self.path(draft).with_extension("json"));
        fs::write(&next, serde_json::json!(label).to_string()).and_then(|()| fs::rename(&next, path)).inspect_err(
            |_| {
                let _ = fs::remove_file(&next);
            },
        )
    }

    pub fn remove(&self, draft: u64) {
        let _ = fs::remove_file(self.path(draft));
        let _ = fs::remove_file(self.path(draft).with_extension("json"));
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.directory);
    }

    /// The drafts under `source` that nobody is working on, from this mount and earlier ones.
    pub fn left_over(&self, source: &str) -> Vec<FailedSave> {
        let children = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = children(self.directory.parent().unwrap_or(&self.directory)).flat_map(|mount| children(&mount));
        let labels = files.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        let describe = |label: PathBuf| {
            let staged_file = label.with_extension("");
            let file = File::open(&staged_file).ok()?;
            file.try_lock_shared().ok()?;
            let save: FailedSave = serde_json::from_slice(&fs::read(label).ok()?).ok()?;
            Some(FailedSave { bytes: file.metadata().ok()?.len(), staged_file, ..save })
        };
        labels.filter_map(describe).filter(|save| save.url.starts_with(source)).take(1000).collect()
    }
}
