//! One version for each load: its config, index, tokenizer and shards as one listing had them, whatever is prefetched.
//!
//! `family`, `families` and `view` are the rules, which do no I/O. This file asks the store what they need to know.

mod families;
mod family;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::hints::PIPELINE_INDEX;
use super::process::{Process, is_alive};
use crate::data::DataPath;
use crate::format;
use crate::origin::Version;
use crate::text::{join_path, split_path};
use crate::tree::{Files, Listings};
use families::{Families, Visit};
use family::Choice;
use view::View;

const MOST_COMPONENTS: usize = 32;
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// A partly cached file may be opened on the word of a listing of this age, or of four round trips if that is longer.
const RECENT: Duration = Duration::from_millis(150);
const SWEEP: Duration = Duration::from_secs(5);

pub struct Snapshots {
    listings: Arc<Listings>,
    data: Arc<DataPath>,
    families: Mutex<Families>,
}

pub enum Refusal {
    /// The load needs another version, which a new lookup will give.
    LookAgain,
    /// The load cannot finish in one version. The process's next open starts a new load.
    Mixture,
}

/// Leave to open a version. It counts as taken from now on, and is given back unless [`Self::confirm`] is called.
pub struct Ticket {
    /// The bucket has a newer version, which this load must not get.
    pub is_kept: bool,
    entry: Option<TicketEntry>,
}

struct TicketEntry {
    snapshots: Arc<Snapshots>,
    scope: String,
    path: String,
    pid: u32,
    is_first: bool,
}

/// What a lookup should answer.
pub enum Sight {
    Usual,
    /// Processes differ on this name, so the kernel must not remember it. It may hold the version for this one.
    Contested(Option<Arc<Version>>),
}

impl Snapshots {
    pub fn start(listings: Arc<Listings>, data: Arc<DataPath>) -> Arc<Self> {
        let snapshots = Arc::new(Self { listings, data, families: Mutex::default() });
        let sweeper = snapshots.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP).await;
                sweeper.families.lock().sweep(&is_alive, Instant::now());
            }
        });
        snapshots
    }

    /// Decides whether a process may open a version. `is_last_try` says that the kernel will not look the name up again.
    pub async fn admit(
        self: &Arc<Self>,
        version: &Arc<Version>,
        pid: u32,
        is_last_try: bool,
    ) -> Result<Ticket, Refusal> {
        let (path, free) = (&*version.path, Ticket { is_kept: false, entry: None });
        if !is_part_of_a_model(path) {
            return Ok(free);
        }
        let (process, scope) = (Process::of(pid), self.scope_of(path));
        self.make_sure_of_the_rest(version, &process).await;
        let Some(view) = self.view_for(scope, path, &process, Some(version)).await else { return Ok(free) };
        let (choice, entry) = {
            let (visit, mut families) = (visit(scope, path, &process), self.families.lock());
            let choice = families.choose(visit, &view);
            let is_right = match &choice {
                Choice::Current => view.has(version),
                Choice::Kept(old) => old.same_content(version),
                Choice::Impossible => false,
            };
            let is_in_a_load = families.view_of(visit).is_some();
            match is_right {
                false if !is_last_try => return Err(Refusal::LookAgain),
                // The file has changed again since its lookup, which is no fault of the load's.
                false if is_in_a_load && choice == Choice::Current => return Err(Refusal::LookAgain),
                false if is_in_a_load => {
                    families.fail(visit);
                    return Err(self.mixture(path));
                }
                _ if !is_right || !is_in_a_load && !view.ties_to_others(path) => return Ok(free),
                _ => {}
            }
            let is_first = families.take(visit, version, &view);
            (choice, TicketEntry { snapshots: self.clone(), scope: scope.into(), path: path.into(), pid, is_first })
        };
        let ticket = Ticket { is_kept: choice != Choice::Current, entry: Some(entry) };
        if ticket.is_kept && !self.can_be_had(version).await {
            if !is_last_try {
                return Err(Refusal::LookAgain);
            }
            self.families.lock().fail(visit(scope, path, &process));
            return Err(self.mixture(path));
        }
        Ok(ticket)
    }

    /// `current` is what the listing has at `path`. Finding the process is costly, and rarely needed.
    pub async fn look_up(&self, path: &str, current: Option<&Version>, pid: impl FnOnce() -> u32) -> Sight {
        if !is_part_of_a_model(path) {
            return Sight::Usual;
        }
        let scope = self.scope_of(path);
        if !self.families.lock().is_contested(scope, path, current) {
            return Sight::Usual;
        }
        let process = Process::of(pid());
        let Some(view) = self.view_for(scope, path, &process, current).await else { return Sight::Contested(None) };
        let choice = self.families.lock().choose(visit(scope, path, &process), &view);
        match choice {
            Choice::Kept(old) if self.can_be_had(&old).await => Sight::Contested(Some(old)),
            // With no file to open, the missing name is the load's failure.
            Choice::Kept(_) if current.is_none() => {
                self.families.lock().fail(visit(scope, path, &process));
                Sight::Contested(None)
            }
            _ => Sight::Contested(None),
        }
    }

    /// Says that a read has failed because the store no longer has this version.
    pub fn note_gone(&self, version: &Version) {
        self.families.lock().note_gone(version);
    }

    /// Says that a process is changing `path` through this mount.
    pub fn note_change(&self, path: &str, pid: impl FnOnce() -> u32) {
        if self.families.lock().has_any_around(path) {
            let process = Process::of(pid());
            self.families.lock().note_change(path, &process, &is_alive);
        }
    }

    pub fn refresh(&self, path: &str) {
        self.families.lock().refresh(path, &is_alive);
    }

    /// A component belongs to its pipeline while anyone is loading that, and a repository's folders to the repository.
    fn scope_of<'p>(&self, path: &'p str) -> &'p str {
        let folder = split_path(path).0;
        let (above, name) = split_path(folder);
        let is_component = !folder.is_empty()
            && (self.is_repository(above) || self.families.lock().has_any(above))
            && self.listings.known_files(above).is_some_and(|files| self.components(above, &files).contains(&name));
        if is_component { above } else { folder }
    }

    fn is_repository(&self, folder: &str) -> bool {
        self.data.store.config().source.repository_of(&join_path(folder, "")) == Some(folder)
    }

    fn components<'f>(&self, folder: &str, files: &'f Files) -> Vec<&'f str> {
        let is_whole = files.get(PIPELINE_INDEX).is_some() || self.is_repository(folder);
        files.subfolders().take(if is_whole { MOST_COMPONENTS } else { 0 }).collect()
    }

    /// Known listings will do while they agree with the node and with the load. Otherwise all are asked for together.
    async fn view_for(&self, scope: &str, path: &str, process: &Process, node: Option<&Version>) -> Option<View> {
        let asked = Instant::now();
        let view = self.view(scope, None).await?;
        let is_as_the_node = node.map_or(view.get(path).is_none(), |version| view.has(version));
        let is_of_one_moment = view.0.len() == 1 || {
            let families = self.families.lock();
            families.view_of(visit(scope, path, process)).is_some_and(|bound| bound.is_same(&view))
        };
        let view = if is_as_the_node && is_of_one_moment { view } else { self.view(scope, Some(asked)).await? };
        view.0.contains_key(split_path(path).0).then_some(view)
    }

    async fn view(&self, scope: &str, since: Option<Instant>) -> Option<View> {
        let files = self.listings.files(scope, since).await?;
        let components = self.components(scope, &files).into_iter();
        let asking = components.map(|name| join_path(scope, name)).map(|folder| async move {
            let files = self.listings.files(&folder, since).await?;
            Some((folder, files))
        });
        let components = futures::future::join_all(asking.collect::<Vec<_>>()).await;
        Some(View(components.into_iter().flatten().chain([(scope.to_owned(), files)]).collect()))
    }

    /// An open learns that a file is gone by fetching its first block. Where that block is cached and others are not,
    /// a listing or a recent read has to tell, or the news would come as SIGBUS. A commit's files never go.
    async fn make_sure_of_the_rest(&self, version: &Arc<Version>, process: &Process) {
        if !format::is_weights(&version.path) || self.data.settings.offline || version.commit.is_some() {
            return;
        }
        let blob = self.data.blob(version);
        if blob.is_complete() || blob.lacks(&(0..1)) {
            return;
        }
        let (folder, now) = (split_path(&version.path).0.to_owned(), Instant::now());
        let oldest = RECENT.max(4 * self.data.store.link.latency());
        let since = (now - oldest).max(process.started);
        if self.data.store.has_confirmed(version, since) {
            return;
        }
        let files = self.listings.files(&folder, Some(since)).await;
        // Asking ahead of time spares the next open its wait.
        if files.and_then(|files| files.as_of()).is_some_and(|asked| asked < now - oldest / 2) {
            let listings = self.listings.clone();
            tokio::spawn(async move { listings.files(&folder, Some(now - oldest / 2)).await });
        }
    }

    async fn can_be_had(&self, version: &Arc<Version>) -> bool {
        self.data.blob(version).is_complete()
            || !self.data.settings.offline && self.data.store.probe(version, PROBE_PATIENCE).await.is_ok()
    }

    fn mixture(&self, path: &str) -> Refusal {
        tracing::warn!(path, "the model was replaced during a load, and its old version is gone; load it again");
        Refusal::Mixture
    }
}

impl Ticket {
    pub fn confirm(mut self) {
        if let Some(TicketEntry { snapshots, scope, path, pid, .. }) = self.entry.take()
            && let Some(family) = snapshots.families.lock().of_member(&scope, pid)
        {
            family.confirm(pid, &path, Instant::now());
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(TicketEntry { snapshots, scope, path, pid, is_first: true }) = &self.entry
            && let Some(family) = snapshots.families.lock().of_member(scope, *pid)
        {
            family.withdraw(*pid, path);
        }
    }
}

fn is_part_of_a_model(path: &str) -> bool {
    format::is_weights(path) || format::is_setting(path)
}

fn visit<'a>(scope: &'a str, path: &'a str, process: &'a Process) -> Visit<'a> {
    Visit { scope, path, process, is_alive: &is_alive, now: Instant::now() }
}
