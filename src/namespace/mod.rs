//! From paths to object versions. One listing answers every lookup in a directory, misses included.

mod listing;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use weightfs_cache::Cache;

use crate::catalog;
use crate::origin::{ErrorKind, Result, Store, StoreError, Version};
use crate::text::{join_path, split_path};
use listing::{Coverage, Listing};
pub use listing::{Entry, MAX_NAME_LENGTH};

/// Entries remembered over all directories, at about 250 bytes each.
const CAPACITY: u64 = 200_000;
const MAX_DIRECTORY_ENTRIES: usize = 1_000_000;
/// A lookup reads this many pages before it asks for its one name instead.
const LOOKUP_PAGES: usize = 2;
/// How long a fresh answer is waited for when there is an older one.
const STALE_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    /// The cache is all there is.
    Offline,
    /// Names in the cache are believed while the store is down.
    Cache,
    /// The cache is shared with others, whose names are not ours to see.
    None,
}

pub struct Namespace {
    store: Arc<Store>,
    cache: Cache,
    ttl: Duration,
    patience: Duration,
    fallback: Fallback,
    slots: moka::sync::Cache<Question, Arc<Slot>>,
    catalog: OnceLock<BTreeMap<String, Version>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Question {
    Directory(String),
    /// Answered by a listing of at most that one entry.
    Path(String),
}

#[derive(Default)]
struct Slot {
    asking: Arc<tokio::sync::Mutex<()>>,
    answer: Mutex<Option<Arc<Listing>>>,
}

/// An answer, and for how much longer it may be believed.
pub struct Found {
    pub entry: Option<Entry>,
    pub valid_for: Duration,
}

impl Namespace {
    pub fn new(store: Arc<Store>, cache: Cache, ttl: Duration, patience: Duration, fallback: Fallback) -> Arc<Self> {
        let weight = |_: &Question, slot: &Arc<Slot>| {
            let entries = slot.answer.lock().as_ref().map_or(0, |listing| listing.entries.len() as u64);
            (entries + 2).min(CAPACITY / 2) as u32
        };
        let slots = moka::sync::Cache::builder().max_capacity(CAPACITY).eviction_policy(EvictionPolicy::lru());
        Arc::new(Self {
            store,
            cache,
            ttl,
            patience,
            fallback,
            slots: slots.weigher(weight).build(),
            catalog: OnceLock::new(),
        })
    }

    pub async fn lookup(self: &Arc<Self>, path: &str) -> Result<Found> {
        let (directory, name) = split_path(path);
        let mut listing = self.answer(Question::Directory(directory.to_owned()), false, name).await?;
        if listing.coverage != Coverage::Whole {
            listing = self.answer(Question::Path(path.to_owned()), false, name).await?;
        }
        Ok(Found { entry: listing.entries.get(name).cloned(), valid_for: self.time_left(&listing) })
    }

    pub async fn file(self: &Arc<Self>, path: &str) -> Result<Option<Arc<Version>>> {
        Ok(if let Some(Entry::File(version)) = self.lookup(path).await?.entry { Some(version) } else { None })
    }

    pub async fn list(self: &Arc<Self>, directory: &str) -> Result<BTreeMap<String, Entry>> {
        let listing = self.answer(Question::Directory(directory.to_owned()), true, "").await?;
        if listing.coverage == Coverage::Denied {
            return Err(StoreError::new(ErrorKind::Denied, "these credentials may not list the bucket"));
        }
        Ok(listing.entries.clone())
    }

    /// The files of a directory that is already known, after `path` in name order.
    pub fn known_files_after(&self, path: &str, most: usize) -> Vec<Arc<Version>> {
        let (directory, name) = split_path(path);
        let slot = self.slots.get(&Question::Directory(directory.to_owned()));
        let Some(listing) = slot.and_then(|slot| slot.answer.lock().clone()) else { return Vec::new() };
        let later = listing.entries.range(name.to_owned()..).skip(1).take(most);
        later
            .filter_map(|(_, entry)| if let Entry::File(version) = entry { Some(version.clone()) } else { None })
            .collect()
    }

    /// Makes the next lookup of `path` ask the store.
    pub async fn doubt(&self, path: &str) {
        self.amend(path, |listing| listing.as_of = None).await;
    }

    /// Notes a change that we made ourselves.
    pub async fn record(&self, path: &str, version: Option<Arc<Version>>) {
        let name = split_path(path).1;
        let change = |listing: &mut Listing| match &version {
            Some(version) => drop(listing.entries.insert(name.to_owned(), Entry::File(version.clone()))),
            None => drop(listing.entries.remove(name)),
        };
        self.amend(path, change).await;
    }

    /// Notes that a new directory is empty, for use if the store cannot be asked.
    pub fn record_new_directory(&self, path: &str) {
        let slot = self.slots.get_with(Question::Directory(path.to_owned()), Arc::default);
        slot.answer.lock().get_or_insert_with(|| Arc::new(Listing { as_of: None, ..Listing::new(Coverage::Whole) }));
    }

    /// Forgets everything, after a change to a whole tree.
    pub fn clear(&self) {
        self.slots.invalidate_all();
    }

    async fn amend(&self, path: &str, change: impl Fn(&mut Listing)) {
        for question in [Question::Directory(split_path(path).0.to_owned()), Question::Path(path.to_owned())] {
            let Some(mut slot) = self.slots.get(&question) else { continue };
            // An answer on its way may predate the change, so let it land first, or in a slot that nobody reads.
            if tokio::time::timeout(STALE_AFTER, slot.asking.lock()).await.is_err() {
                let last = slot.answer.lock().clone();
                slot = Arc::default();
                // The store is probably down, and the last answer is all that lookups will have until it is back.
                *slot.answer.lock() = last.map(|last| Arc::new(Listing { as_of: None, ..Arc::unwrap_or_clone(last) }));
                self.slots.insert(question, slot.clone());
            }
            slot.answer.lock().iter_mut().for_each(|listing| change(Arc::make_mut(listing)));
        }
    }

    fn time_left(&self, listing: &Listing) -> Duration {
        listing.as_of.map_or(Duration::ZERO, |at| self.ttl.saturating_sub(at.elapsed()))
    }

    async fn answer(self: &Arc<Self>, question: Question, whole: bool, name: &str) -> Result<Arc<Listing>> {
        let asked = Instant::now();
        let slot = self.slots.get_with_by_ref(&question, Arc::default);
        let known = move |slot: &Slot| slot.answer.lock().clone().filter(|l| !whole || l.coverage != Coverage::Partial);
        let old = known(&slot);
        if let Some(listing) = old.as_ref().filter(|listing| !self.time_left(listing).is_zero()) {
            return Ok(listing.clone());
        }
        let waits_briefly = if self.store.outage() > STALE_AFTER { Duration::ZERO } else { STALE_AFTER };
        if let Some(old) = old.as_ref().filter(|_| waits_briefly.is_zero() && slot.asking.try_lock().is_err()) {
            return Ok(old.clone());
        }
        let (this, its_question) = (self.clone(), question.clone());
        // A task of its own, so that the answer is kept even if this caller settles for an older one.
        let mut asking = tokio::spawn(async move {
            let _turn = slot.asking.clone().lock_owned().await;
            let is_fresh = |l: &Arc<Listing>| l.as_of.is_some_and(|at| at >= asked) || !this.time_left(l).is_zero();
            if let Some(listing) = known(&slot).filter(is_fresh) {
                return Ok(listing);
            }
            // A program makes dozens of lookups, so they share one wait for an outage rather than each having its own.
            let listing = Arc::new(
                this.ask(&its_question, whole, this.patience.saturating_sub(asked.elapsed().max(this.store.outage())))
                    .await?,
            );
            if listing.coverage == Coverage::Denied
                && slot.answer.lock().as_ref().is_some_and(|old| old.coverage != Coverage::Denied)
            {
                // It was allowed a moment ago. Taking the refusal at its word would turn files into directories.
                return Err(StoreError::new(ErrorKind::Credentials, "the store now refuses a listing that it gave"));
            }
            *slot.answer.lock() = Some(listing.clone());
            if this.slots.get(&its_question).is_some_and(|current| Arc::ptr_eq(&current, &slot)) {
                this.slots.insert(its_question, slot);
            }
            Ok(listing)
        });
        let mut wait = waits_briefly;
        loop {
            let outcome = tokio::time::timeout(wait, &mut asking).await.ok();
            let failed = |error: tokio::task::JoinError| Err(StoreError::new(ErrorKind::Transient, error.to_string()));
            let failure = match outcome.map(|joined| joined.unwrap_or_else(failed)) {
                Some(Err(error)) if error.may_pass() => Some(error),
                Some(outcome) => return outcome,
                None => None,
            };
            // A slow answer is still better than an old one. Only a failing store makes the old one good enough.
            if failure.is_some() || !self.store.outage().is_zero() {
                if let Some(old) = old {
                    return Ok(old);
                }
                if let Some(listing) = self.remembered(&question, name) {
                    return Ok(listing);
                }
            }
            failure.map_or(Ok(()), Err)?;
            wait = STALE_AFTER / 4;
        }
    }

    /// What the cache shows of a directory, if it shows `name`. It cannot show that a name is absent.
    fn remembered(&self, question: &Question, name: &str) -> Option<Arc<Listing>> {
        let directory = match question {
            Question::Directory(directory) => directory,
            Question::Path(path) => split_path(path).0,
        };
        let listing = (self.fallback == Fallback::Cache).then(|| self.cached_listing(directory))?;
        listing.entries.contains_key(name).then(|| Arc::new(Listing { as_of: None, ..listing }))
    }

    fn cached_listing(&self, directory: &str) -> Listing {
        let read = || catalog::cached_versions(&self.cache, self.store.config());
        tokio::task::block_in_place(|| Listing::implied(directory, self.catalog.get_or_init(read)))
    }

    async fn ask(&self, question: &Question, whole: bool, limit: Duration) -> Result<Listing> {
        match question {
            Question::Directory(directory) if self.fallback == Fallback::Offline => Ok(self.cached_listing(directory)),
            Question::Directory(directory) => match self.ask_directory(directory, whole, limit).await {
                Err(error) if error.kind == ErrorKind::Denied => Ok(Listing::new(Coverage::Denied)),
                outcome => outcome,
            },
            Question::Path(path) => {
                let (entry, coverage) = self.ask_path(path, limit).await?;
                let mut listing = Listing::new(coverage);
                listing.entries.extend(entry.map(|entry| (split_path(path).1.to_owned(), entry)));
                Ok(listing)
            }
        }
    }

    async fn ask_directory(&self, directory: &str, whole: bool, limit: Duration) -> Result<Listing> {
        let (mut listing, mut token) = (Listing::new(Coverage::Partial), None);
        for _ in 0..if whole { MAX_DIRECTORY_ENTRIES / 100 } else { LOOKUP_PAGES } {
            let mut page = self.store.list(&join_path(directory, ""), false, 1000, token.as_deref(), limit).await?;
            token = page.next.take();
            listing.add_page(directory, page);
            if token.is_none() {
                return Ok(Listing { coverage: Coverage::Whole, ..listing });
            }
            if listing.entries.len() > MAX_DIRECTORY_ENTRIES {
                break;
            }
        }
        let too_many = || StoreError::new(ErrorKind::Rejected, format!("{directory} has over a million entries"));
        if whole { Err(too_many()) } else { Ok(listing) }
    }

    async fn ask_path(&self, path: &str, limit: Duration) -> Result<(Option<Entry>, Coverage)> {
        let inside = join_path(path, "");
        let (object, children) = tokio::join!(self.store.head(path, limit), self.store.has_any(&inside, limit));
        match (object, children) {
            (_, Ok(true)) => Ok((Some(Entry::Directory), Coverage::Whole)),
            (_, Err(error)) if error.kind != ErrorKind::Denied => Err(error),
            (Ok(version), _) => Ok((Some(Entry::File(Arc::new(version))), Coverage::Whole)),
            // With no right to list, nothing tells a directory from a name that does not exist.
            (Err(error), Err(_)) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Denied) => {
                let coverage = if error.kind == ErrorKind::Denied { Coverage::Denied } else { Coverage::Whole };
                Ok((Some(Entry::Directory), coverage))
            }
            (Err(error), _) if error.kind == ErrorKind::NotFound => Ok((None, Coverage::Whole)),
            (Err(error), _) => Err(error),
        }
    }
}
