//! Caching a model ahead of its loader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::stream::{self, StreamExt, TryStreamExt};

use crate::blocks::{Blob, Blocks, Keeping, Priority};
use crate::format;
use crate::origin::{ErrorKind, Store, Version};
use crate::text::{self, below, join_path, split_path};

const MAX_FILES: usize = 20_000;
/// How often progress is reported.
const PROGRESS: Duration = Duration::from_millis(25);

/// The files at or below `path`. An index or a shard stands for its whole set.
pub async fn files_of(blocks: &Arc<Blocks>, path: &str) -> anyhow::Result<Vec<Arc<Version>>> {
    let (store, limit) = (&blocks.store, blocks.settings.read_timeout);
    let inside = match store.list_all(&join_path(path, ""), MAX_FILES, limit).await {
        Err(error) if error.kind == ErrorKind::Denied && !path.is_empty() => Vec::new(),
        listed => listed?.with_context(|| format!("it holds over {MAX_FILES} files; name one model's folder"))?,
    };
    let files: Vec<_> = inside.into_iter().filter(|version| !version.path.ends_with('/')).map(Arc::new).collect();
    if !files.is_empty() {
        return Ok(files);
    }
    let named = existing(store, path, limit).await?.context("there is no such file or folder in the bucket")?;
    let mut paths = format::shard_set(path).map(|set| set.paths()).unwrap_or_default();
    if format::is_index(path) {
        paths = super::header::read_index(&blocks.blob(&named)).await?.unwrap_or_default();
    }
    let others = paths.iter().filter(|other| *other != path).map(|other| existing(store, other, limit));
    let others: Vec<_> = stream::iter(others.collect::<Vec<_>>()).buffered(32).try_collect().await?;
    let mut files: Vec<_> = others.into_iter().flatten().chain([named]).collect();
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

async fn existing(store: &Store, path: &str, limit: Duration) -> anyhow::Result<Option<Arc<Version>>> {
    if path.is_empty() {
        return Ok(None);
    }
    match store.head(path, limit).await {
        Ok(version) => Ok(Some(Arc::new(version))),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A file's path as seen from the target `path`.
pub fn relative<'v>(path: &str, version: &'v Version) -> &'v str {
    below(path, &version.path).unwrap_or(split_path(&version.path).1)
}

/// Leaves out the weights that a loader would not pick.
pub fn without_duplicates(path: &str, files: Vec<Arc<Version>>) -> Vec<Arc<Version>> {
    let chosen = format::choose_weights(&files.iter().map(|version| relative(path, version)).collect::<Vec<_>>());
    files.into_iter().zip(chosen).filter_map(|(version, chosen)| chosen.then_some(version)).collect()
}

/// Refuses files that cannot all be in the cache together with what is pinned.
pub fn ensure_room(blocks: &Blocks, blobs: &[Arc<Blob>]) -> anyhow::Result<()> {
    let (cache, total) = (&blocks.cache, blobs.iter().map(|blob| blob.size()).sum::<u64>());
    let pinned =
        cache.list().into_iter().filter(|entry| entry.pinned && !blobs.iter().any(|blob| blob.name() == entry.name));
    let room = cache.usage().limit.saturating_sub(pinned.map(|entry| entry.cached_bytes).sum());
    let (total_text, room_text) = (text::size(total), text::size(room));
    ensure!(
        total <= room,
        "it takes {total_text} and the cache has room for {room_text}; raise --max-cache-size, or unpin something"
    );
    Ok(())
}

/// Returns when every blob is whole and durable on the disk. `progress` is told how many bytes are there.
pub async fn fill(blobs: &[Arc<Blob>], mut progress: impl FnMut(u64)) -> anyhow::Result<()> {
    let start = Instant::now();
    let keepers: Vec<_> =
        tokio::task::block_in_place(|| blobs.iter().map(|blob| (blob.keep(), blob.demand())).collect());
    let mut unfinished: Vec<_> = blobs.iter().zip(&keepers).collect();
    loop {
        progress(blobs.iter().map(|blob| blob.stored_bytes()).sum());
        let mut still_unfinished = Vec::new();
        for (blob, keeper) in unfinished {
            if let Some(error) = blob.failure_since(start) {
                return Err(error).with_context(|| format!("cannot read {}", blob.version.path));
            }
            match blob.keeping() {
                Keeping::Done => continue,
                Keeping::UnderWay => {}
                Keeping::Unwanted => keeper.1.want(0..u64::MAX, Priority::Guess),
                Keeping::DiskRefuses => bail!(
                    "the cache disk is full, failing, or taken by models in use; free some space or choose another --cache"
                ),
            }
            still_unfinished.push((blob, keeper));
        }
        unfinished = still_unfinished;
        if unfinished.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(PROGRESS).await;
    }
}
