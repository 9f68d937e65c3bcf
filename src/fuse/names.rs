//! Lookups, and the path locks of the paths that nodes have.

use std::ffi::OsStr;
use std::time::{Duration, Instant, SystemTime};

use fuser::{Errno, FileAttr, FileType, INodeNo};

use super::caller::Caller;
use super::table::{Node, NodeContent};
use super::{Fs, Result, attributes, folders};
use crate::namespace::versions::{LookupAnswer, symlinked};
use crate::namespace::{MAX_NAME_LENGTH, PathLock, Purpose, Timed};
use crate::origin::ErrorKind;
use crate::text::join_path;
use crate::write;
use crate::write::Found;

const MAX_KEY_LENGTH: usize = 1024;
/// How long the kernel caches a folder's name on a writable mount whose metadata TTL is zero. Any use of the folder
/// checks that it still exists, except a call that the kernel itself refuses because the name is a folder.
const FOLDER_NAME_TTL: Duration = Duration::from_secs(5);
/// The kernel cannot be told to forget the names that it has cached as missing. So it caches names only this long, and
/// invalidating a listing takes effect soon.
pub(super) const MAX_KERNEL_TTL: Duration = Duration::from_millis(250);

pub(super) struct Answer {
    /// `ino` holds the node's id instead of its inode number, or 0 for a name that does not exist.
    pub attributes: FileAttr,
    pub attributes_ttl: Duration,
    pub name_ttl: Duration,
}

pub(super) fn child_path(fs: &Fs, parent: u64, name: &OsStr) -> Result<String> {
    let path = join_path(&fs.table.lock().node(parent)?.path, name.to_str().ok_or(Errno::from_i32(nix::libc::EILSEQ))?);
    if name.len() > MAX_NAME_LENGTH || fs.config.store.source.prefix.len() + path.len() > MAX_KEY_LENGTH {
        return Err(Errno::ENAMETOOLONG);
    }
    Ok(path)
}

/// Locks a node's path. If the node is renamed during the wait, it locks the new path instead.
pub(super) async fn lock_node(fs: &Fs, id: u64, purpose: Purpose) -> Result<(PathLock, Node)> {
    loop {
        let path = fs.table.lock().node(id)?.path.clone();
        let lock = fs.tree.path_locks.take(purpose, &[&path]).await;
        let node = fs.table.lock().node(id)?.clone();
        if node.path == path {
            return Ok((lock, node));
        }
    }
}

/// Like [`lock_node`], for names that are each given with their parent's node.
pub(super) async fn lock_names<const N: usize>(
    fs: &Fs,
    names: [(u64, &OsStr); N],
    purpose: Purpose,
) -> Result<(PathLock, [String; N])> {
    let paths_now = || {
        let mut paths: [String; N] = std::array::from_fn(|_| String::new());
        for (path, (parent, name)) in paths.iter_mut().zip(names) {
            *path = child_path(fs, parent, name)?;
        }
        Ok::<_, Errno>(paths)
    };
    loop {
        let paths = paths_now()?;
        let lock = fs.tree.path_locks.take(purpose, &paths.each_ref().map(String::as_str)).await;
        if paths_now()? == paths {
            return Ok((lock, paths));
        }
    }
}

pub(super) async fn lookup(fs: &Fs, caller: &Caller, parent: u64, name: &OsStr) -> Result<Answer> {
    // Keys are UTF-8, so no other name can exist.
    let text = name.to_str().ok_or(Errno::ENOENT)?;
    let since = fs.threads.take_listing(caller.thread, parent);
    let (_lock, [path]) = lock_names(fs, [(parent, name)], Purpose::Look).await?;
    let is_retry = fs.threads.is_redirected(caller.thread, text);
    loop {
        let Timed { value: found, valid_for } = find(fs, caller, &path, since, is_retry).await?;
        if found.is_none() {
            folders::confirm_folder(fs, parent, Some(&path)).await?;
            if !is_retry
                && symlinked::is_behind_earlier_symlink(&fs.versions, &path, caller.thread, || caller.process()).await
            {
                return Err(Errno::ESTALE);
            }
        }
        let is_file = matches!(found, Some(Found::Object(_) | Found::Staged(_)));
        let is_symlink = matches!(&found, Some(Found::Object(version)) if version.is_symlink());
        // The kernel retries only once, so a retry gets a node that its open is sure to be able to use.
        let is_private = is_file && !is_symlink && (is_retry || fs.versions.is_by_earlier_route(&path, caller.thread));
        let is_kept_folder = matches!(found, Some(Found::Directory)) && fs.config.keeps_folder_names();
        let mut table = fs.table.lock();
        let staged = if let Some(Found::Staged(staged)) = &found { Some(staged.id) } else { None };
        if fs.tree.staged_at(&path).map(|staged| staged.id) != staged {
            continue;
        }
        let node = found.map(|found| table.look_up(&path, NodeContent::from(&found), is_private));
        // On a writable mount any file may become a staged file, or get another node, behind the kernel's back.
        let is_unsettled = is_file && fs.config.rights.create;
        let name_ttl = match is_unsettled || is_private {
            true => Duration::ZERO,
            false if is_kept_folder => FOLDER_NAME_TTL,
            false => valid_for.min(MAX_KERNEL_TTL),
        };
        // Build the answer under the table's lock, so that the node's staged file cannot be discarded meanwhile.
        let answer = node.map(|node| answer(fs, &node, name_ttl));
        drop(table);
        if is_unsettled && !is_symlink {
            fs.threads.note_file_lookup(caller.thread, text);
        }
        return answer.unwrap_or_else(|| {
            fs.loads.note_missing(&path, || caller.process());
            let attributes = attributes::attributes_of(fs, 0, FileType::Directory, 0, SystemTime::UNIX_EPOCH);
            Ok(Answer { attributes, attributes_ttl: name_ttl, name_ttl })
        });
    }
}

async fn find(fs: &Fs, caller: &Caller, path: &str, since: Instant, is_retry: bool) -> Result<Timed<Option<Found>>> {
    let found = write::find(&fs.tree, path, since).await.map_err(|error| {
        tracing::warn!(path, "cannot look up: {error}");
        if error.kind == ErrorKind::NotFound { Errno::EIO } else { error.into() }
    })?;
    let current = match &found.value {
        Some(Found::Object(version)) => Some(&**version),
        Some(Found::Staged(_) | Found::Directory) => return Ok(found),
        None => None,
    };
    Ok(match fs.versions.look_up(path, current, is_retry, || caller.process()).await {
        LookupAnswer::Current => found,
        LookupAnswer::PerProcess(kept) => {
            Timed { value: kept.map(Found::Object).or(found.value), valid_for: Duration::ZERO }
        }
    })
}

pub(super) fn answer(fs: &Fs, node: &Node, name_ttl: Duration) -> Result<Answer> {
    let (attributes, ttl) = attributes::attributes(fs, node)?;
    // fuser sends one number as both node id and inode number. If they differ, a TTL of zero makes the kernel fetch
    // the real inode number with GETATTR.
    let attributes_ttl = if node.id == node.inode { ttl } else { Duration::ZERO };
    Ok(Answer { attributes: FileAttr { ino: INodeNo(node.id), ..attributes }, attributes_ttl, name_ttl })
}
