//! Records which configs and pipeline indexes each process has opened, and which weights it has looked for in vain. That
//! shows what kind of loader it is before it reads any weights.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::program::Program;
use crate::format::{CONFIG, PIPELINE_INDEX};
use crate::process::Process;
use crate::text::{join_path, split_path};

const REMEMBERED_PATHS: usize = 4096;
/// An engine can take minutes to start.
const EVENT_COUNTS_FOR: Duration = Duration::from_secs(600);

/// By process and path.
type Events = HashMap<(u32, String), Event>;

struct Event {
    at: Instant,
    program: Option<String>,
}

#[derive(Default)]
pub(super) struct Hints {
    opened: Events,
    missing: Events,
}

/// What is known about a process when it opens a shard.
#[derive(Clone, Copy, Default)]
pub(super) struct LoaderHints {
    /// How long ago the config was read.
    pub since_config: Option<Duration>,
    pub is_part_of_a_pipeline: bool,
    pub is_engine: bool,
}

/// A process, and the program that it runs if that is known.
#[derive(Clone)]
pub(super) struct Opener {
    pub process: Process,
    pub program: Option<Program>,
}

impl Opener {
    fn program_name(&self) -> Option<&str> {
        self.program.as_ref().map(|program| &*program.name)
    }
}

impl Hints {
    /// Records the open of a config or a pipeline's index. A program opens those many times, so the earlier time is
    /// kept unless it is halfway to expiring.
    pub fn note_open(&mut self, opener: &Opener, path: &str, now: Instant) {
        let key = (opener.process.id, path.to_owned());
        if self.opened.get(&key).is_none_or(|event| now > event.at + EVENT_COUNTS_FOR / 2) {
            remember(&mut self.opened, key, Event { at: now, program: opener.program_name().map(str::to_owned) });
        }
    }

    /// Records a lookup of weights that do not exist.
    pub fn note_missing(&mut self, pid: u32, path: &str, now: Instant) {
        remember(&mut self.missing, (pid, path.to_owned()), Event { at: now, program: None });
    }

    /// Whether the process has looked for the weights in one file since it last opened their index. `from_pretrained`
    /// does so, and then takes them all. A pipeline stage goes straight to the index.
    pub fn take_unsharded_lookup(&mut self, pid: u32, index: &str, now: Instant) -> bool {
        let event = index.strip_suffix(".index.json").and_then(|path| self.missing.remove(&(pid, path.to_owned())));
        event.is_some_and(|event| now < event.at + EVENT_COUNTS_FOR)
    }

    pub fn hints_for(&self, opener: &Opener, path: &str, now: Instant) -> LoaderHints {
        let folder = split_path(path).0;
        let pipeline_index = join_path(split_path(folder).0, PIPELINE_INDEX);
        LoaderHints {
            since_config: self.since_open(opener, &join_path(folder, CONFIG), now),
            is_part_of_a_pipeline: self.since_open(opener, &pipeline_index, now).is_some(),
            is_engine: opener.program.as_ref().is_some_and(|program| program.is_engine),
        }
    }

    /// A process's own reads count, and those of an ancestor that is the same program.
    fn since_open(&self, opener: &Opener, path: &str, now: Instant) -> Option<Duration> {
        let events = opener.process.lineage().filter_map(|pid| {
            let event = self.opened.get(&(pid, path.to_owned()))?;
            let is_kin = event.program.is_some() && event.program.as_deref() == opener.program_name();
            (pid == opener.process.id || is_kin).then_some(event)
        });
        events.map(|event| now.saturating_duration_since(event.at)).filter(|&age| age < EVENT_COUNTS_FOR).max()
    }
}

fn remember(events: &mut Events, key: (u32, String), event: Event) {
    if events.len() >= REMEMBERED_PATHS {
        let mut times: Vec<Instant> = events.values().map(|event| event.at).collect();
        let median = *times.select_nth_unstable(REMEMBERED_PATHS / 2).1;
        events.retain(|_, event| event.at > median);
    }
    events.insert(key, event);
}
