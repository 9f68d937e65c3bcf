//! Looking a file up together with its attributes. A listing has none, so they cost a request for each file.

use std::sync::Arc;
use std::time::Instant;

use moka::sync::Cache;
use parking_lot::Mutex;

use super::{Entry, Listings, Timed};
use crate::config::MountConfig;
use crate::data::DataPath;
use crate::format;
use crate::origin::{Attributes, Result, Version};
use crate::text::split_path;

/// `ls -l` and readers of data sets go through a folder in order, so this many files are asked for ahead of them.
const FILES_AHEAD: usize = 64;
/// A program is taken to be doing that once this many files in a row have followed the one before.
const STEPS_OF_A_SCAN: usize = 2;
const REMEMBERED_FOLDERS: u64 = 1024;

/// How often a lookup lists the folder again when a HEAD request for the file disagrees with the listing.
const MAX_LISTINGS: usize = 2;

pub struct AttributeLookup {
    listings: Arc<Listings>,
    data: Arc<DataPath>,
    is_writable: bool,
    has_ttl: bool,
    scan: Mutex<Scan>,
    /// The folders that a program has read, until one of their files needs its attributes.
    read_folders: Cache<String, ()>,
}

/// A run of lookups that goes through one folder in order.
#[derive(Default)]
struct Scan {
    /// The last file that needed its attributes.
    last: String,
    steps_in_order: usize,
    /// The last path that has been asked for ahead of it.
    requested_to: String,
}

impl Scan {
    fn step_to(&mut self, path: &str, was_folder_read: bool) {
        let follows = !self.last.is_empty() && split_path(&self.last).0 == split_path(path).0 && *self.last < *path;
        if was_folder_read {
            *self = Self { steps_in_order: STEPS_OF_A_SCAN, ..Self::default() };
        } else if follows {
            self.steps_in_order += 1;
        } else {
            *self = Self::default();
        }
        path.clone_into(&mut self.last);
    }
}

impl AttributeLookup {
    pub fn new(config: &MountConfig, listings: Arc<Listings>, data: Arc<DataPath>) -> Self {
        let (is_writable, has_ttl) = (config.rights.create, !config.metadata_ttl.is_zero());
        Self {
            listings,
            data,
            is_writable,
            has_ttl,
            scan: Mutex::default(),
            read_folders: Cache::new(REMEMBERED_FOLDERS),
        }
    }

    /// Accepts a cached answer if it is within the metadata TTL, or was requested at or after `since`.
    pub async fn lookup(&self, path: &str, since: Instant) -> Result<Timed<Option<Entry>>> {
        // If the listing has expired, one HEAD request can both confirm that the file is unchanged and give its
        // attributes.
        if let Some(expired) = self.listings.expired_file(path, since)
            && self.shows_mode_and_time(&expired)
            && self.is_store_up()
            && let Some(found) = self.confirm(&expired, since).await?
        {
            return Ok(found);
        }
        let mut listed = self.listings.lookup(path, since).await?;
        for _ in 0..MAX_LISTINGS {
            let Some(Entry::File(file)) = &listed.value else { break };
            if !self.needs_request(file).await {
                let shown = if self.shows_mode_and_time(file) { file.clone() } else { without_mode_and_time(file) };
                return Ok(Timed { value: Some(Entry::File(shown)), ..listed });
            }
            self.ask_ahead(path);
            match self.confirm(file, since).await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => listed = self.listings.lookup(path, Instant::now()).await?,
                Err(error) if error.is_retryable() && file.has_unknown_type() => return Err(error),
                // The file is served without its attributes. If it may not be read, its open will say so.
                Err(_) => return Ok(Timed::for_now(listed.value)),
            }
        }
        // The file keeps being replaced. Trust a HEAD request alone, because a listing would show a symlink as a file.
        match listed.value {
            Some(Entry::File(_)) => self.listings.stat(path, Instant::now()).await,
            _ => Ok(listed),
        }
    }

    /// Says that a program has read a folder's names. If it then needs one file's attributes, it is taken to need the
    /// others' too, as `glob` does to tell files from symlinks.
    pub fn note_folder_read(&self, folder: &str) {
        self.read_folders.insert(folder.to_owned(), ());
    }

    /// Whether objects' metadata can be read. It cannot on the Hub, in a folder source, or offline.
    pub fn has_metadata(&self) -> bool {
        self.data.store.config().source.service.is_writable() && !self.data.settings.offline
    }

    /// A read-only mount leaves out the mode and time of a model's files, so that a load makes no request for them.
    fn shows_mode_and_time(&self, file: &Version) -> bool {
        self.has_metadata() && (self.is_writable || !format::is_weights(&file.path) && !format::is_setting(&file.path))
    }

    fn is_store_up(&self) -> bool {
        self.data.store.outage().is_zero()
    }

    async fn needs_request(&self, file: &Arc<Version>) -> bool {
        match file.has_unknown_type() && self.has_metadata() {
            true => self.shows_mode_and_time(file) || !self.is_json_object(file).await,
            false => file.attributes.is_none() && self.shows_mode_and_time(file) && self.is_store_up(),
        }
    }

    /// Whether the file is a model's JSON file that begins with `{`, and so is not a symlink. This costs no extra
    /// request, because the loader is about to read it anyway.
    async fn is_json_object(&self, file: &Arc<Version>) -> bool {
        if file.size == 0 || !format::is_setting(&file.path) {
            return false;
        }
        let blob = self.data.blob(file);
        (blob.is_complete() || self.is_store_up()) && blob.read(0..1, |bytes| bytes == b"{").await.unwrap_or(false)
    }

    /// Gives the file with its attributes, or `None` if it has changed since it was listed.
    async fn confirm(&self, listed: &Version, since: Instant) -> Result<Option<Timed<Option<Entry>>>> {
        let found = self.listings.stat(&listed.path, since).await?;
        if matches!(&found.value, Some(Entry::File(file)) if file.same_content(listed)) {
            return Ok(Some(found));
        }
        self.listings.invalidate(&listed.path);
        Ok(None)
    }

    fn ask_ahead(&self, path: &str) {
        let (mut scan, (folder, name)) = (self.scan.lock(), split_path(path));
        if !self.has_ttl || scan.last == path {
            return;
        }
        scan.step_to(path, self.read_folders.remove(folder).is_some());
        let is_scan = scan.steps_in_order >= STEPS_OF_A_SCAN;
        let Some(files) = self.listings.whole_listing(folder).filter(|_| is_scan) else { return };
        let requested_to = scan.requested_to.clone();
        let ahead = files.after(name).take(FILES_AHEAD).filter(|file| file.path > requested_to);
        for file in ahead.filter(|file| file.attributes.is_none() && self.shows_mode_and_time(file)) {
            scan.requested_to.clone_from(&file.path);
            let (listings, path) = (self.listings.clone(), file.path.clone());
            tokio::spawn(async move { listings.stat(&path, Instant::now()).await.map(drop) });
        }
    }
}

/// Strips the mode and time, so that `stat` shows the same whether the file was found by a listing or by a HEAD
/// request.
fn without_mode_and_time(file: &Arc<Version>) -> Arc<Version> {
    let Some(attributes) = file.attributes.as_deref() else { return file.clone() };
    Arc::new(Version::clone(file).with(Attributes { execute_bits: None, modified: None, ..attributes.clone() }))
}
