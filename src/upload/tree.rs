//! Changes to names: directories, removals and renames. S3 has no rename, so a move is a copy and then a delete.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};

use super::draft::Fate;
use super::{Draft, Uploads};
use crate::catalog::Label;
use crate::origin::{ErrorKind, Expect, Result, StoreError, Version};
use crate::text::{below, join_path, split_path};

const MAX_RENAMED_OBJECTS: usize = 100_000;
const OBJECTS_AT_ONCE: usize = 8;

impl Uploads {
    pub fn is_directory(&self, path: &str) -> bool {
        self.directories.lock().contains(path)
    }

    /// The names in `directory` that the bucket may not have: each with its draft, or with none if it is a directory.
    pub fn children(&self, directory: &str) -> Vec<(String, Option<Arc<Draft>>)> {
        let drafts = self.all().into_iter().filter(|draft| draft.is_visible()).map(|draft| (draft.path(), Some(draft)));
        let directories: Vec<_> = self.directories.lock().iter().map(|path| (path.clone(), None)).collect();
        let inside = drafts.chain(directories).filter(|(path, _)| split_path(path).0 == directory);
        inside.map(|(path, draft)| (split_path(&path).1.to_owned(), draft)).collect()
    }

    /// Makes a directory and its ancestors last as long as the mount, even with no key below them.
    pub fn keep_directory(&self, mut path: &str) {
        while !path.is_empty() && self.directories.lock().insert(path.to_owned()) {
            self.journal.put(&directory_key(path), &path);
            path = split_path(path).0;
        }
    }

    /// The caller has made sure that it is empty.
    pub async fn remove_directory(&self, path: &str, may_have_marker: bool) -> Result<()> {
        let (store, marker) = (&self.blocks.store, join_path(path, ""));
        if may_have_marker && store.has_any(&marker, self.blocks.settings.read_timeout / 10).await? {
            store.writer()?.delete(&marker).await?;
        }
        self.keep_directory(split_path(path).0);
        self.drop_directory(path);
        self.namespace.record(path, None).await;
        Ok(())
    }

    pub async fn remove_file(&self, path: &str) -> Result<()> {
        if let Some(draft) = self.at(path) {
            let _turn = draft.turn.write().await;
            let was_never_saved = matches!(draft.record.lock().base, Expect::Nothing);
            if !was_never_saved {
                self.delete(path).await?;
            }
            if !draft.is_finished() {
                self.change(&draft, |record| record.fate = Fate::Unlinked);
            }
            return Ok(());
        }
        self.delete(path).await
    }

    /// Commits a draft straight to its new name. The caller holds its turn.
    pub async fn move_draft(&self, draft: &Draft, to: &str, expect: &Expect) -> Result<()> {
        let (from, base) = (draft.path(), draft.base());
        let version = match draft.saved_version() {
            Some(saved) => self.copy(&saved, to, expect).await?,
            None => self.upload(draft, to, expect).await?,
        };
        if let Expect::Version(_) = base {
            self.delete(&from).await?;
        }
        self.displace(to);
        self.change(draft, |record| {
            (record.path, record.base) = (to.to_owned(), Expect::Version(version));
            (record.dirty, record.fate) = (false, Fate::Live);
        });
        Ok(())
    }

    pub async fn move_object(&self, from: &Arc<Version>, to: &str, expect: &Expect) -> Result<Version> {
        let version = self.copy(from, to, expect).await?;
        self.share_cached_bytes(from, &version);
        self.delete(&from.path).await?;
        self.displace(to);
        Ok(version)
    }

    /// Copies everything before it deletes anything. Returns each old version's copy, by its old path.
    pub async fn move_directory(&self, from: &str, to: &str) -> Result<HashMap<String, (Version, Version)>> {
        let store = &self.blocks.store;
        let new_path = |path: &str| below(from, path).map(|rest| join_path(to, rest));
        let drafts: Vec<Arc<Draft>> =
            self.all().into_iter().filter(|draft| new_path(&draft.path()).is_some()).collect();
        let _turns: Vec<_> = futures::future::join_all(drafts.iter().map(|draft| draft.turn.write())).await;
        let objects =
            store.list_all(&join_path(from, ""), MAX_RENAMED_OBJECTS, self.blocks.settings.read_timeout / 10).await?;
        let too_many = || StoreError::new(ErrorKind::Rejected, "a directory of over 100,000 objects cannot be renamed");
        let copies = stream::iter(objects.ok_or_else(too_many)?).map(|old| async move {
            let new = store.writer()?.copy(&old, &new_path(&old.path).unwrap_or_default(), &Expect::Nothing).await?;
            Ok::<_, StoreError>((old.path.clone(), (old, new)))
        });
        let copies: Result<HashMap<_, _>> = copies.buffer_unordered(OBJECTS_AT_ONCE).try_collect().await;
        let copies = copies.inspect_err(|_| self.namespace.clear())?;
        let writer = store.writer()?;
        let deletions: Vec<_> = copies.keys().map(|path| writer.delete(path)).collect();
        let deleted: Result<()> = stream::iter(deletions).buffer_unordered(OBJECTS_AT_ONCE).try_collect().await;
        self.namespace.clear();
        deleted?;

        copies.values().for_each(|(old, new)| self.share_cached_bytes(&Arc::new(old.clone()), new));
        for draft in &drafts {
            self.change(draft, |record| {
                record.base = copies.get(&record.path).map_or(Expect::Nothing, |copy| Expect::Version(copy.1.clone()));
                record.path = new_path(&record.path).unwrap_or_default();
            });
        }
        let directories: Vec<String> = self.directories.lock().iter().cloned().collect();
        for (old, new) in directories.iter().filter_map(|old| Some((old, new_path(old)?))) {
            self.keep_directory(&new);
            self.drop_directory(old);
        }
        [to, split_path(from).0].into_iter().for_each(|path| self.keep_directory(path));
        self.drop_directory(from);
        Ok(copies)
    }

    async fn copy(&self, from: &Version, to: &str, expect: &Expect) -> Result<Version> {
        let outcome = self.blocks.store.writer()?.copy(from, to, expect).await;
        match &outcome {
            Ok(version) => self.namespace.record(to, Some(Arc::new(version.clone()))).await,
            Err(error) if error.kind == ErrorKind::Changed => {
                tokio::join!(self.namespace.doubt(&from.path), self.namespace.doubt(to));
            }
            Err(_) => {}
        }
        outcome
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.blocks.store.writer()?.delete(path).await?;
        self.keep_directory(split_path(path).0);
        self.namespace.record(path, None).await;
        Ok(())
    }

    /// A draft whose name has been taken by a rename is unlinked, as it would be on a local disk.
    fn displace(&self, path: &str) {
        self.at(path).inspect(|draft| self.change(draft, |record| record.fate = Fate::Unlinked));
    }

    fn share_cached_bytes(&self, old: &Arc<Version>, new: &Version) {
        let Some(object) = self.blocks.blob(old).whole_on_disk() else { return };
        if let Ok(file) = object.whole_file() {
            self.cache_as(new, Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())));
        }
        drop(object);
        self.blocks.cache.remove(&Label::new(self.blocks.store.config(), old).name(), old.size);
    }

    fn drop_directory(&self, path: &str) {
        self.journal.remove(&directory_key(path));
        self.directories.lock().remove(path);
    }
}

fn directory_key(path: &str) -> String {
    format!("directory/{}", hex::encode(&Sha256::digest(path)[..16]))
}
