//! Removing and renaming. The store has no rename, so a move is a copy and then a delete of exactly what was copied.
//!
//! The caller holds the lease of every name involved. A request may come again after a restart, when the path may hold
//! someone else's newer object, so the step after which it must not start afresh is journaled.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, StreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::state::State;
use super::{Draft, Error, Found, Lease, Result, Tree};
use crate::journal::{Inheritance, Journal};
use crate::origin::{self, ErrorKind, Expect, StoreError, Version};
use crate::text::{join_path, moved_path, split_path};

const MAX_RENAMED_OBJECTS: usize = 100_000;
const OBJECTS_AT_ONCE: usize = 16;
/// How often the copy of a folder follows an object that someone else keeps replacing.
const COPY_ATTEMPTS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
enum Step {
    Removing(Version),
    /// The new name has its object. `draft` is the id and the edition that it was made from.
    Copied {
        original: Option<Version>,
        copy: Version,
        draft: Option<(u64, u64)>,
    },
}

/// By request.
pub(super) struct Steps {
    taken: Mutex<HashMap<u64, Step>>,
    journal: Arc<Journal>,
}

impl Steps {
    pub fn new(journal: Arc<Journal>, inherited: &Inheritance) -> Self {
        Self { taken: Mutex::new(inherited.all("step").collect()), journal }
    }

    fn get(&self, request: u64) -> Option<Step> {
        self.taken.lock().get(&request).cloned()
    }

    fn put(&self, request: u64, step: Step) {
        self.journal.put(&format!("step/{request}"), &(request, &step));
        self.taken.lock().insert(request, step);
    }
}

/// A rename whose new names exist. Its old objects are still to be deleted.
#[derive(Default)]
pub struct Moved {
    from: String,
    /// Each original and its copy, by the original's path.
    copies: HashMap<String, (Version, Version)>,
    /// Objects that a draft has taken the place of.
    outdated: Vec<Version>,
    markers: Vec<String>,
    is_folder: bool,
}

impl Moved {
    pub fn copy_of(&self, old: &Version) -> Option<&Version> {
        let (original, copy) = self.copies.get(&old.path)?;
        original.same_content(old).then_some(copy)
    }
}

impl Tree {
    /// Says that the kernel has its answer, and so will not send the request again.
    pub fn note_answered(&self, request: u64) {
        if self.steps.taken.lock().remove(&request).is_some() {
            self.journal.remove(&format!("step/{request}"));
        }
    }

    pub async fn remove_file(&self, request: u64, path: &str, _: &Lease) -> Result<()> {
        let begun = if let Some(Step::Removing(version)) = self.steps.get(request) { Some(version) } else { None };
        let (stored, draft) = match self.resolve(path).await? {
            Some(Found::Object(version)) => (Some(Version::clone(&version)), None),
            Some(Found::Draft(draft)) => (draft.state().base.version().cloned(), Some(draft)),
            Some(Found::Directory) => return Err(Error::IsDirectory),
            None if begun.is_some() => return Ok(()),
            None => return Err(Error::Missing),
        };
        if begun.is_some() && !stored.as_ref().zip(begun.as_ref()).is_some_and(|(now, then)| now.same_content(then)) {
            return Ok(());
        }
        self.keep_parent(path).await?;
        if let Some(version) = stored {
            self.readers.keep(path).await;
            self.steps.put(request, Step::Removing(version.clone()));
            self.delete(&version).await?;
        }
        if let Some(draft) = draft {
            self.unlink(&draft);
        }
        self.note_removed(path);
        Ok(())
    }

    /// Gives `to` what `from` has. The caller then moves its own records, and calls [`Self::finish_move`].
    pub async fn begin_move(&self, request: Request, from: &str, to: &str, _: &Lease) -> Result<Moved> {
        if let Some(step) = self.steps.get(request.id) {
            return Ok(self.take_step(from, step));
        }
        let (source, target) = tokio::try_join!(self.resolve(from), self.resolve(to))?;
        if target.is_some() && !request.may_replace && !request.is_resent {
            return Err(Error::Exists);
        }
        let expect = match (&source, &target) {
            (None, Some(Found::Directory)) if request.is_resent => {
                return Ok(Moved { from: from.to_owned(), ..Moved::default() });
            }
            (None, _) => return Err(Error::Missing),
            (Some(Found::Directory), Some(Found::Object(_) | Found::Draft(_))) => return Err(Error::NotDirectory),
            (Some(Found::Object(_) | Found::Draft(_)), Some(Found::Directory)) => return Err(Error::IsDirectory),
            (_, Some(Found::Object(version))) => Expect::Version(Version::clone(version)),
            (_, Some(Found::Draft(draft))) => draft.state().base,
            (Some(Found::Directory), Some(Found::Directory)) if !request.is_resent => {
                self.require_empty(to).await?;
                Expect::Nothing
            }
            _ => Expect::Nothing,
        };
        let is_folder = matches!(source, Some(Found::Directory));
        if split_path(from).0 != split_path(to).0 {
            self.keep_parent(&if is_folder { join_path(from, "") } else { from.to_owned() }).await?;
        }
        self.readers.keep(from).await;
        match source {
            Some(Found::Object(version)) => self.copy_file(request.id, &version, None, to, &expect).await,
            Some(Found::Draft(draft)) => self.move_draft(request.id, &draft, to, &expect).await,
            _ => self.copy_folder(from, to, request.is_resent).await,
        }
    }

    /// Deletes the originals. One that someone else has replaced meanwhile stays, as if it had come after the rename.
    pub async fn finish_move(&self, moved: Moved, _: &Lease) -> Result<()> {
        let originals = moved.copies.into_values().map(|(original, _)| original).chain(moved.outdated);
        let deletions = stream::iter(originals.collect::<Vec<_>>()).map(|original| async move {
            self.delete(&original).await.or_else(|error| if error.is_mismatch() { Ok(()) } else { Err(error) })
        });
        let mut outcomes: Vec<_> = deletions.buffer_unordered(OBJECTS_AT_ONCE).collect().await;
        // Some stores have real folders, which must be empty to be removed.
        for marker in moved.markers.iter().rev() {
            outcomes.push(self.blocks.store.writer()?.delete_marker(marker).await);
        }
        if moved.is_folder {
            self.listings.forget_below(&moved.from);
        }
        self.listings.doubt(&moved.from);
        Ok(outcomes.into_iter().collect::<origin::Result<()>>()?)
    }

    async fn move_draft(&self, request: u64, draft: &Arc<Draft>, to: &str, expect: &Expect) -> Result<Moved> {
        let state = draft.state();
        if let Some(saved) = state.saved_version() {
            return self.copy_file(request, saved, Some((draft.id, state.edition)), to, expect).await;
        }
        let published = self.publish(draft, to, expect).await?;
        let step = Step::Copied {
            original: state.base.version().cloned(),
            copy: published.version.clone(),
            draft: Some((draft.id, published.edition)),
        };
        self.steps.put(request, step.clone());
        Ok(self.take_step(&state.path, step))
    }

    async fn copy_file(
        &self,
        request: u64,
        original: &Version,
        draft: Option<(u64, u64)>,
        to: &str,
        expect: &Expect,
    ) -> Result<Moved> {
        self.readers.keep(to).await;
        let copy = self.copy(original, to, expect).await.inspect_err(|_| {
            self.listings.doubt(&original.path);
            self.listings.doubt(to);
        })?;
        self.note_written(&copy, expect);
        let step = Step::Copied { original: Some(original.clone()), copy, draft };
        self.steps.put(request, step.clone());
        Ok(self.take_step(&original.path, step))
    }

    /// Brings drafts, listings and the cache into line with a file's copy. It may be done twice.
    fn take_step(&self, from: &str, step: Step) -> Moved {
        let mut moved = Moved { from: from.to_owned(), ..Moved::default() };
        let Step::Copied { original, copy, draft } = step else { return moved };
        let moving = draft.and_then(|(id, edition)| Some((self.drafts.get(id)?, edition)));
        let is_displaced = |other: &Arc<Draft>| draft.is_none_or(|(id, _)| id != other.id);
        if let Some(displaced) = self.drafts.at(&copy.path).filter(is_displaced) {
            self.unlink(&displaced);
        }
        if let Some((draft, edition)) = moving.filter(|(draft, _)| draft.path() == from) {
            self.settle(&draft, &copy, edition);
        }
        self.note_removed(from);
        self.times.touch(split_path(&copy.path).0);
        match original {
            Some(original) if draft.is_none() => {
                tokio::task::block_in_place(|| self.blocks.share(&original, &copy));
                moved.copies.insert(from.to_owned(), (original, copy));
            }
            original => moved.outdated.extend(original),
        }
        moved
    }

    /// Copies everything before anything is deleted. If that fails, the copies are taken back.
    async fn copy_folder(&self, from: &str, to: &str, is_resent: bool) -> Result<Moved> {
        let listed = self.blocks.store.list_all(&join_path(from, ""), MAX_RENAMED_OBJECTS, self.patience).await?;
        let too_many = || StoreError::new(ErrorKind::Rejected, "a directory of over 100,000 objects cannot be renamed");
        let (markers, objects): (Vec<_>, Vec<_>) = listed.ok_or_else(too_many)?.into_iter().partition(is_marker);
        let markers = markers.into_iter().map(|marker| marker.path).collect();
        let mut moved = Moved { from: from.to_owned(), markers, is_folder: true, ..Moved::default() };
        let mut outcome = self.copy_objects(objects, to, is_resent, &mut moved).await;
        if outcome.is_ok() {
            outcome = self.copy_markers(to, &moved).await;
        }
        self.listings.forget_below(to);
        if let Err(error) = outcome {
            for (_, copy) in moved.copies.values() {
                if self.delete(copy).await.is_err_and(|error| error.may_pass()) {
                    break;
                }
            }
            self.listings.doubt(to);
            return Err(error.into());
        }
        for draft in self.drafts.below(from, usize::MAX) {
            let Some(path) = moved_path(&draft.path(), from, to) else { continue };
            let copy = draft.state().base.version().and_then(|base| moved.copy_of(base));
            draft.body.lock().early = Default::default();
            self.staging.relabel_as_open(draft.id, &path);
            self.drafts.relocate(&draft, |state| state.move_along(path, copy));
        }
        for folder in self.local_folders.within(from) {
            self.local_folders.add(&moved_path(&folder, from, to).unwrap_or_default());
            self.local_folders.remove(&folder);
        }
        for (original, copy) in moved.copies.values() {
            tokio::task::block_in_place(|| self.blocks.share(original, copy));
        }
        self.listings.record(to, Some(super::Entry::Directory));
        self.note_removed(from);
        self.times.touch(split_path(to).0);
        self.times.carry_over(from, to);
        Ok(moved)
    }

    /// After a failure it starts no more copies, and lets those under way finish so that they can be taken back.
    async fn copy_objects(
        &self,
        objects: Vec<Version>,
        to: &str,
        is_resent: bool,
        moved: &mut Moved,
    ) -> origin::Result<()> {
        let failure = Mutex::new(None);
        let from = moved.from.clone();
        let copies = stream::iter(objects).take_while(|_| std::future::ready(failure.lock().is_none()));
        let mut copies = copies.map(|object| self.copy_latest(object, &from, to)).buffer_unordered(OBJECTS_AT_ONCE);
        while let Some(outcome) = copies.next().await {
            match outcome {
                Ok(pair) => moved.copies.extend(pair.map(|pair| (pair.0.path.clone(), pair))),
                // The first try has copied it, and the copy has been saved over since.
                Err(error) if is_resent && error.is_mismatch() => {}
                Err(error) => *failure.lock() = Some(error),
            }
        }
        failure.lock().take().map_or(Ok(()), Err)
    }

    /// Follows an object that was replaced after it was listed. Gives `None` if it was deleted.
    async fn copy_latest(
        &self,
        mut original: Version,
        from: &str,
        to: &str,
    ) -> origin::Result<Option<(Version, Version)>> {
        let path = moved_path(&original.path, from, to).unwrap_or_default();
        let mut attempts = 0;
        loop {
            attempts += 1;
            let error = match self.copy(&original, &path, &Expect::Nothing).await {
                Err(error) if error.is_mismatch() && attempts < COPY_ATTEMPTS => error,
                outcome => return Ok(Some((original, outcome?))),
            };
            match self.blocks.store.writer()?.written_at(&original.path).await? {
                None => return Ok(None),
                Some(latest) if latest.version.same_content(&original) => return Err(error),
                Some(latest) => original = latest.version,
            }
        }
    }

    async fn copy_markers(&self, to: &str, moved: &Moved) -> origin::Result<()> {
        for marker in &moved.markers {
            let marker = moved_path(marker, &moved.from, to).unwrap_or_default();
            self.mark(marker.strip_suffix('/').unwrap_or(&marker), None, "").await?;
        }
        if moved.markers.is_empty() && moved.copies.is_empty() {
            self.mark(to, None, "").await?;
        }
        Ok(())
    }

    async fn delete(&self, version: &Version) -> origin::Result<()> {
        let outcome = self.blocks.store.writer()?.delete(version).await;
        match &outcome {
            Ok(()) => tokio::task::block_in_place(|| self.blocks.forget(version)),
            Err(_) => self.listings.doubt(&version.path),
        }
        outcome
    }

    fn unlink(&self, draft: &Draft) {
        draft.update(State::unlink);
        self.note_left_path(draft);
    }
}

/// A rename as the kernel asks for it.
#[derive(Clone, Copy)]
pub struct Request {
    /// The same when it is resent.
    pub id: u64,
    pub is_resent: bool,
    pub may_replace: bool,
}

fn is_marker(object: &Version) -> bool {
    object.path.ends_with('/') && object.size == 0
}
