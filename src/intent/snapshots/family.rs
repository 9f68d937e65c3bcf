//! The processes of one load, what they have taken, and so which version of the next file they must get.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::view::View;
use crate::format::is_weights;
use crate::intent::process::Process;
use crate::origin::Version;

/// safetensors opens each file twice in a row, and both must get one version.
const SAME_OPEN: Duration = Duration::from_millis(200);
/// The longest gap between two commands of a script, or between a config and the weights in a second load.
const PAUSE: Duration = Duration::from_secs(10);
/// Ranks of one launcher start within this time of each other.
const SAME_LAUNCH: Duration = Duration::from_secs(5);
/// The error in a process's start time.
const CLOCK_TICKS: Duration = Duration::from_millis(20);
/// A load that has opened nothing new for this long is over.
const LIFETIME: Duration = Duration::from_secs(1800);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Choice {
    /// What the folder holds now.
    Current,
    /// What it held when the load took its other files.
    Kept(Arc<Version>),
    /// No version goes with what the load has taken.
    Impossible,
}

#[derive(Clone)]
pub(super) struct Family {
    /// The latest that agreed with everything taken.
    pub view: View,
    taken: BTreeMap<String, Arc<Version>>,
    members: HashMap<u32, Member>,
    founder_started: Instant,
    began: Instant,
    last_progress: Instant,
    finished_at: Option<Instant>,
    /// One member could not go on. The others stay bound, and nobody joins.
    has_failed: bool,
    /// A member that goes back to a file starts a new load.
    is_released: bool,
}

#[derive(Clone, Default)]
struct Member {
    parent: Option<u32>,
    /// Each path, and when it was last opened a second time.
    opened: BTreeMap<String, Option<Instant>>,
    last_open: Option<(String, Instant)>,
    is_finished: bool,
}

impl Family {
    pub fn new(founder: &Process, view: &View, now: Instant) -> Self {
        Self {
            view: view.clone(),
            taken: BTreeMap::new(),
            members: HashMap::new(),
            founder_started: founder.started,
            began: now,
            last_progress: now,
            finished_at: None,
            has_failed: false,
            is_released: false,
        }
    }

    pub fn has(&self, pid: u32) -> bool {
        self.members.contains_key(&pid)
    }

    /// Whether a newcomer's open is part of this load: a rank that a member started, a rank started beside it, or the
    /// next command of a script.
    pub fn admits(&self, process: &Process, path: &str, is_alive: &dyn Fn(u32) -> bool, now: Instant) -> bool {
        if self.has_failed || self.finished_at.is_some_and(|end| process.started + CLOCK_TICKS > end) {
            return false;
        }
        if process.ancestors.iter().any(|&ancestor| self.has(ancestor)) {
            return true;
        }
        if !self.has_sibling_of(process) {
            return false;
        }
        let started_apart = process.started.max(self.founder_started) - process.started.min(self.founder_started);
        if process.started + CLOCK_TICKS < self.began && started_apart < SAME_LAUNCH {
            return self.finished_at.is_none_or(|end| now < end + PAUSE);
        }
        let goes_on = is_weights(path) && !self.taken.contains_key(path) && now < self.last_progress + PAUSE;
        goes_on && self.finished_at.is_none() && !self.is_alive(is_alive)
    }

    /// The load that a member begins by this open, if it leaves this one.
    pub fn sequel(&self, process: &Process, path: &str, view: &View, now: Instant) -> Option<Self> {
        let member = self.members.get(&process.id)?;
        if member.is_opening_twice(path, now) {
            return None;
        }
        let is_idle = now > self.last_progress + PAUSE;
        let has_changed = self.taken.get(path).is_some_and(|taken| !view.has(taken));
        let starts_over = match (member.opened.contains_key(path), is_weights(path)) {
            (true, true) => member.is_finished || self.is_released || is_idle || !self.is_one_version(),
            (true, false) => has_changed,
            (false, true) => member.is_finished && (is_idle || self.view.get(path).is_none()),
            (false, false) => false,
        };
        if !starts_over {
            return None;
        }
        // A tokenizer that was read before the config changed is still in the process, unless that load is over.
        let keeps_all_settings = !is_weights(path) && !member.is_finished && !self.is_released;
        let is_kept = |kept: &str, again: Option<Instant>| {
            !is_weights(kept) && (kept == path || keeps_all_settings || again.is_some_and(|at| now < at + PAUSE))
        };
        let mut member = Member { is_finished: false, ..member.clone() };
        member.opened.retain(|kept, again| is_kept(kept, *again));
        let mut sequel = Self::new(process, &self.view, now);
        sequel.taken = self.taken.clone();
        sequel.taken.retain(|kept, _| kept != path && member.opened.contains_key(kept));
        sequel.members.insert(process.id, member);
        Some(sequel)
    }

    pub fn choose(&self, pid: u32, path: &str, view: &View, now: Instant) -> Choice {
        let member = self.members.get(&pid);
        let is_again = member.is_some_and(|member| member.opened.contains_key(path));
        let is_second_of_two = member.is_some_and(|member| member.is_opening_twice(path, now));
        // One who polls a setting, or a single file of weights, has to see it change.
        let is_free = is_again && !is_second_of_two;
        let mut binding = self.taken.values().filter(|taken| !is_free || taken.path != path);
        if binding.all(|taken| view.has(taken)) || is_again && !is_weights(path) {
            return Choice::Current;
        }
        if !self.is_one_version() {
            return if is_weights(path) { Choice::Impossible } else { Choice::Current };
        }
        match self.view.get(path) {
            _ if self.view.agrees_on(view, path) => Choice::Current,
            Some(old) => Choice::Kept(old.clone()),
            None => Choice::Impossible,
        }
    }

    /// Returns whether it is the process's first open of the file.
    pub fn take(&mut self, process: &Process, version: &Arc<Version>, view: &View, now: Instant) -> bool {
        let path = &version.path;
        self.taken.insert(path.clone(), version.clone());
        if self.taken.values().all(|taken| view.has(taken)) {
            self.view = view.clone();
        }
        let member = self.members.entry(process.id).or_default();
        member.parent = process.parent();
        let is_first = !member.opened.contains_key(path);
        member.opened.insert(path.clone(), (!is_first).then_some(now));
        if is_first {
            self.last_progress = now;
        }
        is_first
    }

    /// Says that the open has succeeded, which can be long after [`Self::take`].
    pub fn confirm(&mut self, pid: u32, path: &str, now: Instant) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        if !member.is_opening_twice(path, now) {
            member.last_open = Some((path.to_owned(), now));
        }
        if is_weights(path) && !member.is_finished {
            self.last_progress = now;
            member.is_finished = self.view.is_loaded_by(|path| member.opened.contains_key(path));
            self.finished_at = self.finished_at.or(member.is_finished.then_some(now));
        }
    }

    /// Undoes a first open that has failed.
    pub fn withdraw(&mut self, pid: u32, path: &str) {
        if let Some(member) = self.members.get_mut(&pid) {
            member.opened.remove(path);
        }
        if !self.members.values().any(|member| member.opened.contains_key(path)) {
            self.taken.remove(path);
        }
    }

    pub fn remove(&mut self, pid: u32) {
        self.members.remove(&pid);
    }

    pub fn fail(&mut self) {
        (self.has_failed, self.is_released) = (true, true);
    }

    pub fn release(&mut self) {
        self.is_released = true;
    }

    pub fn is_finished(&self) -> bool {
        self.members.values().all(|member| member.is_finished)
    }

    /// Whether a change by this process is the load's own doing.
    pub fn is_kin(&self, process: &Process, is_alive: &dyn Fn(u32) -> bool) -> bool {
        process.lineage().any(|pid| self.has(pid)) || self.has_sibling_of(process) && !self.is_alive(is_alive)
    }

    pub fn is_alive(&self, is_alive: &dyn Fn(u32) -> bool) -> bool {
        self.members.keys().any(|&pid| pid == 0 || is_alive(pid))
    }

    pub fn is_over(&self, is_alive: &dyn Fn(u32) -> bool, now: Instant) -> bool {
        let idle = now.saturating_duration_since(self.last_progress);
        self.members.is_empty() || idle > LIFETIME || idle > PAUSE && !self.is_alive(is_alive)
    }

    fn is_one_version(&self) -> bool {
        self.taken.values().all(|taken| self.view.has(taken))
    }

    fn has_sibling_of(&self, process: &Process) -> bool {
        process.parent().is_some() && self.members.values().any(|member| member.parent == process.parent())
    }
}

impl Member {
    fn is_opening_twice(&self, path: &str, now: Instant) -> bool {
        is_weights(path) && self.last_open.as_ref().is_some_and(|(last, at)| last == path && now < *at + SAME_OPEN)
    }
}
