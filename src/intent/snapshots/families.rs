//! The loads of each model folder, and which of them an open belongs to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::family::{Choice, Family};
use super::view::View;
use crate::intent::process::Process;
use crate::origin::Version;
use crate::text::is_within;

/// For one folder. The oldest gives way.
const MOST_FAMILIES: usize = 64;

/// One open or lookup.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    /// The model's folder, or the pipeline's.
    pub scope: &'a str,
    pub path: &'a str,
    pub process: &'a Process,
    pub is_alive: &'a dyn Fn(u32) -> bool,
    pub now: Instant,
}

/// By scope, the oldest first.
#[derive(Default)]
pub(super) struct Families(HashMap<String, Vec<Family>>);

impl Families {
    pub fn choose(&self, visit: Visit<'_>, view: &View) -> Choice {
        let Some(at) = self.position(visit) else { return Choice::Current };
        let family = &self.0[visit.scope][at];
        let sequel = family.sequel(visit.process, visit.path, view, visit.now);
        sequel.as_ref().unwrap_or(family).choose(visit.process.id, visit.path, view, visit.now)
    }

    /// Records the open. Returns whether it is the process's first of this file in its load.
    pub fn take(&mut self, visit: Visit<'_>, version: &Arc<Version>, view: &View) -> bool {
        let (Visit { process, now, .. }, position) = (visit, self.position(visit));
        let families = self.0.entry(visit.scope.to_owned()).or_default();
        let mut family = match position {
            None => Family::new(process, view, now),
            Some(at) => match families[at].sequel(process, visit.path, view, now) {
                None => return families[at].take(process, version, view, now),
                Some(sequel) => {
                    families[at].remove(process.id);
                    sequel
                }
            },
        };
        let is_first = family.take(process, version, view, now);
        families.retain(|other| !other.is_over(&|_| true, now));
        families.drain(..families.len().saturating_sub(MOST_FAMILIES));
        families.push(family);
        is_first
    }

    /// The view that the visitor's load is bound to.
    pub fn view_of(&self, visit: Visit<'_>) -> Option<&View> {
        let at = self.position(visit)?;
        Some(&self.0[visit.scope][at].view)
    }

    pub fn of_member(&mut self, scope: &str, pid: u32) -> Option<&mut Family> {
        self.0.get_mut(scope)?.iter_mut().find(|family| family.has(pid))
    }

    /// The visitor's load cannot go on, and its next open starts a new one.
    pub fn fail(&mut self, visit: Visit<'_>) {
        if let Some((at, families)) = self.position(visit).zip(self.0.get_mut(visit.scope)) {
            families[at].fail();
            families[at].remove(visit.process.id);
        }
    }

    /// Says that a version can no longer be had, so the loads that are bound to it will be tried again.
    pub fn note_gone(&mut self, version: &Version) {
        self.0.values_mut().flatten().filter(|family| family.view.has(version)).for_each(Family::fail);
    }

    pub fn has_any(&self, scope: &str) -> bool {
        self.0.contains_key(scope)
    }

    /// Whether some load is bound to a view in which `path` is not `current`.
    pub fn is_contested(&self, scope: &str, path: &str, current: Option<&Version>) -> bool {
        let differs = |family: &Family| current.map_or(family.view.get(path).is_some(), |now| !family.view.has(now));
        self.0.get(scope).is_some_and(|families| families.iter().any(differs))
    }

    pub fn has_any_around(&self, path: &str) -> bool {
        self.0.keys().any(|scope| are_nested(scope, path))
    }

    /// A process must see its own changes, whatever it was loading.
    pub fn note_change(&mut self, path: &str, process: &Process, is_alive: &dyn Fn(u32) -> bool) {
        self.retain(|scope, family| !(are_nested(scope, path) && family.is_kin(process, is_alive)));
    }

    /// Only a load that is under way keeps its version.
    pub fn refresh(&mut self, path: &str, is_alive: &dyn Fn(u32) -> bool) {
        self.retain(|scope, family| {
            if !are_nested(scope, path) {
                return true;
            }
            family.release();
            !family.is_finished() && family.is_alive(is_alive)
        });
    }

    pub fn sweep(&mut self, is_alive: &dyn Fn(u32) -> bool, now: Instant) {
        self.retain(|_, family| !family.is_over(is_alive, now));
    }

    fn retain(&mut self, mut stays: impl FnMut(&str, &mut Family) -> bool) {
        self.0.retain(|scope, families| {
            families.retain_mut(|family| stays(scope, family));
            !families.is_empty()
        });
    }

    fn position(&self, visit: Visit<'_>) -> Option<usize> {
        let families = self.0.get(visit.scope)?;
        let own = families.iter().position(|family| family.has(visit.process.id));
        own.or_else(|| {
            families.iter().rposition(|family| family.admits(visit.process, visit.path, visit.is_alive, visit.now))
        })
    }
}

fn are_nested(a: &str, b: &str) -> bool {
    is_within(a, b) || is_within(b, a)
}
