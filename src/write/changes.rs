//! Removing and renaming. The store has no rename, so a move is a copy and then a delete of exactly what was copied.
//!
//! The caller holds the path lock of every name involved. The kernel may resend a request after a restart, when the
//! path may hold someone else's newer object. So each step after which the request must not start over is journaled.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, StreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::state::StagedState;
use super::upload::Copied;
use super::{
    Error, Found, PathLock, Result, StagedFile, Tree, folder_moves, folders, names, rename_locks, saves, upload,
};
use crate::journal::{Journal, RecoveredState};
use crate::origin::{self, Expect, Version};
use crate::text::{join_path, split_path};

pub(super) const OBJECTS_AT_ONCE: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum ChangeStep {
    Removing(Version),
    /// The new name was found free to take, and copying may have begun.
    Checked,
    /// Every object has its copy, and deleting may have begun.
    CopiedFolder,
    /// The new name has its object. `staged` is the id and the edition of the staged file that it was made from.
    Copied {
        original: Option<Version>,
        #[serde(default)]
        original_id: Option<String>,
        copy: Version,
        #[serde(rename = "draft")]
        staged: Option<(u64, u64)>,
    },
}

/// The last step that each unanswered request has reached, by request id.
pub(super) struct ChangeSteps {
    taken: Mutex<HashMap<u64, ChangeStep>>,
    journal: Arc<Journal>,
}

impl ChangeSteps {
    pub fn new(journal: Arc<Journal>, inherited: &RecoveredState) -> Self {
        Self { taken: Mutex::new(inherited.all("step").collect()), journal }
    }

    fn get(&self, request: u64) -> Option<ChangeStep> {
        self.taken.lock().get(&request).cloned()
    }

    pub fn put(&self, request: u64, step: ChangeStep) {
        self.journal.put(&format!("step/{request}"), &(request, &step));
        self.taken.lock().insert(request, step);
    }
}

/// A rename whose new names exist. Its old objects are still to be deleted.
#[derive(Default)]
pub struct Moved {
    pub(super) from: String,
    /// Each original and its copy, by the original's path.
    pub(super) copies: HashMap<String, Copied>,
    /// The object that a renamed staged file leaves under its old name. The staged file's new object counts as its
    /// copy.
    pub(super) outdated: Option<Copied>,
    pub(super) markers: Vec<String>,
    pub(super) is_folder: bool,
}

impl Moved {
    pub fn copy_of(&self, old: &Version) -> Option<&Version> {
        let Copied { original, copy, .. } = self.copies.get(&old.path)?;
        original.same_content(old).then_some(copy)
    }
}

/// Says that the kernel has its answer, and so will not send the request again.
pub fn note_answered(tree: &Tree, request: u64) {
    if tree.steps.taken.lock().remove(&request).is_some() {
        tree.journal.remove(&format!("step/{request}"));
    }
}

pub async fn remove_file(tree: &Tree, request: u64, path: &str, _: &PathLock) -> Result<()> {
    let begun = if let Some(ChangeStep::Removing(version)) = tree.steps.get(request) { Some(version) } else { None };
    let (stored, staged) = match find_reconciled(tree, path).await? {
        Some(Found::Object(version)) => (Some(Version::clone(&version)), None),
        Some(Found::Staged(staged)) => (staged.state().base.version().cloned(), Some(staged)),
        Some(Found::Directory) => return Err(Error::IsDirectory),
        None if begun.is_some() => return Ok(()),
        None => return Err(Error::Missing),
    };
    if begun.is_some() && !stored.as_ref().zip(begun.as_ref()).is_some_and(|(now, then)| now.same_content(then)) {
        return Ok(());
    }
    folders::keep_parent(tree, path).await?;
    if let Some(version) = stored {
        tree.readers.cache_open_files(path).await;
        tree.steps.put(request, ChangeStep::Removing(version.clone()));
        delete(tree, &version, None).await?;
    }
    if let Some(staged) = staged {
        unlink(tree, &staged);
    }
    folders::note_removed(tree, path);
    Ok(())
}

/// Gives `to` what `from` has. The caller then moves its own records, and calls [`finish_move`].
pub async fn begin_move(tree: &Tree, request: RenameRequest, from: &str, to: &str, _: &PathLock) -> Result<Moved> {
    let earlier = tree.steps.get(request.id);
    if let Some(step @ ChangeStep::Copied { .. }) = earlier {
        return Ok(apply_step(tree, from, step));
    }
    let (source, target) = tokio::try_join!(find_reconciled(tree, from), find_reconciled(tree, to))?;
    if matches!(&source, Some(Found::Object(version)) if version.is_placeholder()) {
        return Err(Error::Busy);
    }
    // If the target is one of rclone's symlinks, its key ends in `.rclonelink`. The new object hides that key,
    // which is deleted afterwards.
    let mut hidden = None;
    if target.is_some() && !request.may_replace && earlier.is_none() {
        return Err(Error::Exists);
    }
    let expect = match (&source, &target) {
        (None, _) if matches!(earlier, Some(ChangeStep::CopiedFolder)) => {
            return Ok(Moved { from: from.to_owned(), ..Moved::default() });
        }
        (None, _) => return Err(Error::Missing),
        (Some(Found::Directory), Some(Found::Object(_) | Found::Staged(_))) => return Err(Error::NotDirectory),
        (Some(Found::Object(_) | Found::Staged(_)), Some(Found::Directory)) => return Err(Error::IsDirectory),
        (_, Some(Found::Object(version))) if version.path != to => {
            hidden = Some(version.clone());
            Expect::Nothing
        }
        (_, Some(Found::Object(version))) => Expect::Version(Version::clone(version)),
        (_, Some(Found::Staged(staged))) => staged.state().base,
        (Some(Found::Directory), Some(Found::Directory)) if earlier.is_none() => {
            folders::require_empty(tree, to).await?;
            Expect::Nothing
        }
        _ => Expect::Nothing,
    };
    if earlier.is_none() {
        tree.steps.put(request.id, ChangeStep::Checked);
    }
    let is_folder = matches!(source, Some(Found::Directory));
    if split_path(from).0 != split_path(to).0 {
        folders::keep_parent(tree, &if is_folder { join_path(from, "") } else { from.to_owned() }).await?;
    }
    tree.readers.cache_open_files(from).await;
    let moved = match source {
        Some(Found::Object(version)) => copy_file(tree, request, (from, &version), None, to, &expect).await,
        Some(Found::Staged(staged)) => move_staged(tree, request, &staged, to, &expect).await,
        _ => folder_moves::copy_folder(tree, request.id, from, to, earlier).await,
    }?;
    if let Some(symlink) = hidden {
        delete(tree, &symlink, None).await?;
    }
    Ok(moved)
}

/// Deletes the originals. If someone else has replaced an original meanwhile, the new object stays, as if it had
/// been written after the rename. If someone else has removed a copy, its original stays and the rename fails.
pub async fn finish_move(tree: &Tree, moved: Moved, _: &PathLock) -> Result<()> {
    let copies: Vec<Copied> = moved.copies.into_values().chain(moved.outdated).collect();
    let deletions = stream::iter(copies).map(|Copied { original, original_id, copy }| async move {
        rename_locks::confirm_stored(tree, &copy.path).await?;
        rename_locks::delete_duplicate(tree, &original, original_id.as_deref()).await
    });
    let mut outcomes: Vec<_> = deletions.buffer_unordered(OBJECTS_AT_ONCE).collect().await;
    // Some stores have real folders, which must be empty to be removed.
    for marker in moved.markers.iter().rev() {
        outcomes.push(tree.data.store.writer()?.delete_marker(marker).await);
    }
    let top = join_path(&moved.from, "");
    if moved.is_folder && tree.data.store.writer()?.has_real_folders() && !moved.markers.contains(&top) {
        outcomes.push(tree.data.store.writer()?.delete_marker(&top).await);
    }
    if moved.is_folder {
        tree.listings.forget_below(&moved.from);
    }
    tree.listings.invalidate(&moved.from);
    Ok(outcomes.into_iter().collect::<origin::Result<()>>()?)
}

/// What a change will meet at `path`, once it is known whether an earlier save of a staged file there has succeeded.
async fn find_reconciled(tree: &Tree, path: &str) -> Result<Option<Found>> {
    let found = names::find_for_change(tree, path).await?;
    if let Some(Found::Staged(staged)) = &found {
        saves::reconcile(tree, staged).await?;
    }
    Ok(found)
}

async fn move_staged(
    tree: &Tree,
    request: RenameRequest,
    staged: &Arc<StagedFile>,
    to: &str,
    expect: &Expect,
) -> Result<Moved> {
    let state = staged.state();
    if let Some(saved) = state.saved_version() {
        return copy_file(tree, request, (&state.path, saved), Some((staged.id, state.edition)), to, expect).await;
    }
    let original_id = match state.base.version() {
        Some(base) => upload::id_at(tree, &base.path).await?,
        None => None,
    };
    let published = saves::publish(tree, staged, to, expect, request.may_replace).await?;
    let step = ChangeStep::Copied {
        original_id,
        original: state.base.version().cloned(),
        copy: published.version.clone(),
        staged: Some((staged.id, published.edition)),
    };
    tree.steps.put(request.id, step.clone());
    Ok(apply_step(tree, &state.path, step))
}

async fn copy_file(
    tree: &Tree,
    request: RenameRequest,
    (from, original): (&str, &Version),
    staged: Option<(u64, u64)>,
    to: &str,
    expect: &Expect,
) -> Result<Moved> {
    tree.readers.cache_open_files(to).await;
    let Copied { original_id, copy, .. } =
        upload::copy(tree, request.id, original, (to, expect), Default::default(), request.may_replace)
            .await
            .inspect_err(|_| {
                tree.listings.invalidate(from);
                tree.listings.invalidate(to);
            })?;
    saves::note_written(tree, &copy, expect);
    let step = ChangeStep::Copied { original: Some(original.clone()), original_id, copy, staged };
    tree.steps.put(request.id, step.clone());
    Ok(apply_step(tree, from, step))
}

/// Brings staged files, listings and the cache into line with a file's copy. It may be done twice.
fn apply_step(tree: &Tree, from: &str, step: ChangeStep) -> Moved {
    let mut moved = Moved { from: from.to_owned(), ..Moved::default() };
    let ChangeStep::Copied { original, original_id, copy, staged } = step else { return moved };
    let moving = staged.and_then(|(id, edition)| Some((tree.staged_files.get(id)?, edition)));
    let is_displaced = |other: &Arc<StagedFile>| staged.is_none_or(|(id, _)| id != other.id);
    if let Some(displaced) = tree.staged_files.at(&copy.path).filter(is_displaced) {
        unlink(tree, &displaced);
    }
    if let Some((staged, edition)) = moving.filter(|(staged, _)| staged.path() == from) {
        saves::record_upload(tree, &staged, &copy, edition);
    }
    folders::note_removed(tree, from);
    tree.times.touch(split_path(&copy.path).0);
    match original {
        Some(original) if staged.is_none() => {
            tokio::task::block_in_place(|| tree.data.share(&original, &copy));
            moved.copies.insert(original.path.clone(), Copied { original, original_id, copy });
        }
        original => moved.outdated = original.map(|original| Copied { original, original_id, copy }),
    }
    moved
}

pub(super) async fn delete(tree: &Tree, version: &Version, id: Option<&str>) -> origin::Result<()> {
    let outcome = tree.data.store.writer()?.delete(version, id).await;
    match &outcome {
        Ok(()) => tokio::task::block_in_place(|| tree.data.forget(version)),
        Err(_) => tree.listings.invalidate(&version.path),
    }
    outcome
}

fn unlink(tree: &Tree, staged: &StagedFile) {
    staged.update(StagedState::unlink);
    saves::note_left_path(tree, staged);
}

/// A rename as the kernel asks for it.
#[derive(Clone, Copy)]
pub struct RenameRequest {
    /// The request's id, which stays the same when the kernel resends the request.
    pub id: u64,
    pub may_replace: bool,
}
