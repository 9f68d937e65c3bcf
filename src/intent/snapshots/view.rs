//! A model's files as the listings of one moment had them: one folder, or a pipeline or a repository and its subfolders.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::format;
use crate::origin::Version;
use crate::text::split_path;
use crate::tree::Files;

/// By folder.
#[derive(Clone, Default)]
pub(super) struct View(pub BTreeMap<String, Files>);

impl View {
    pub fn get(&self, path: &str) -> Option<&Arc<Version>> {
        let (folder, name) = split_path(path);
        self.0.get(folder)?.get(name)
    }

    pub fn has(&self, version: &Version) -> bool {
        self.get(&version.path).is_some_and(|listed| listed.same_content(version))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.0.keys().eq(other.0.keys()) && self.0.values().zip(other.0.values()).all(|(a, b)| a.is_same(b))
    }

    pub fn agrees_on(&self, other: &Self, path: &str) -> bool {
        self.get(path).map_or(other.get(path).is_none(), |version| other.has(version))
    }

    /// Whether `path` belongs with other files. Adapters that merely share a folder do not, nor do settings alone.
    pub fn ties_to_others(&self, path: &str) -> bool {
        let has =
            |is_of_kind: fn(&str) -> bool| self.0.values().flat_map(Files::all).any(|file| is_of_kind(&file.path));
        format::shard_set(path).is_some() || has(format::is_setting) && has(format::is_weights)
    }

    /// Whether `is_opened` holds for all parts of some weights, in each folder that has any.
    pub fn is_loaded_by(&self, is_opened: impl Fn(&str) -> bool) -> bool {
        self.0.values().all(|files| {
            let weights: Vec<&str> = files.all().map(|file| &*file.path).filter(|p| format::is_weights(p)).collect();
            let (opened, others): (Vec<&str>, Vec<&str>) = weights.iter().partition(|path| is_opened(path));
            let is_whole = |part: &&str| !others.iter().any(|other| format::are_parts_of_one(part, other));
            // Weights beside a pipeline's components are extras.
            let is_optional = weights.is_empty() || files.get(crate::intent::hints::PIPELINE_INDEX).is_some();
            is_optional || opened.iter().any(is_whole)
        })
    }
}
