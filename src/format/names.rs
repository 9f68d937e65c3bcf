//! What file names say: which shards belong together, and which files are the same weights again.

use std::collections::{BTreeMap, BTreeSet};

use crate::text::split_path;

pub const MAX_SHARDS: usize = 10_000;

/// In the order in which loaders prefer them.
const WEIGHT_EXTENSIONS: &[&str] = &[
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "pdparams",
    "onnx",
    "onnx_data",
    "h5",
    "msgpack",
    "ot",
    "tflite",
];
/// Folders in which hub repositories keep the same weights for other runtimes.
const DUPLICATE_FOLDERS: &[&str] = &["original", "onnx", "openvino", "coreml", "metal", "tflite"];
const VARIANTS: &[&str] = &["fp16", "bf16", "fp32", "fp8", "non_ema", "ema"];

/// The files that a name such as `model-00002-of-00004.safetensors` belongs with.
pub struct ShardSet<'a> {
    before: &'a str,
    digits: usize,
    /// From `-of-` on.
    after: &'a str,
    first: usize,
    count: usize,
}

impl ShardSet<'_> {
    /// The same for all members.
    pub fn pattern(&self) -> String {
        format!("{}*{}", self.before, self.after)
    }

    pub fn paths(&self) -> Vec<String> {
        let Self { before, digits, after, .. } = *self;
        (self.first..=self.count).map(|number| format!("{before}{number:0digits$}{after}")).collect()
    }
}

pub fn shard_set(path: &str) -> Option<ShardSet<'_>> {
    let (start, after) = path.split_at(path.rfind("-of-").filter(|&at| !path[at..].contains('/'))?);
    let before = start.trim_end_matches(|c: char| c.is_ascii_digit());
    let count: usize = after[4..].split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    let written = &start[before.len()..];
    let number: usize = written.parse().ok()?;
    let digits = if written.starts_with('0') || written.len() > 4 { written.len() } else { 1 };
    let first = number.min(1);
    (number <= count && count <= MAX_SHARDS).then_some(ShardSet { before, digits, after, first, count })
}

fn format_rank(path: &str) -> Option<usize> {
    let (stem, extension) = split_path(path).1.rsplit_once('.')?;
    // Trainers leave small pickles with these names beside the weights.
    let is_setting = ["training_args", "scheduler", "rng_state", "scaler"].iter().any(|name| stem.starts_with(name));
    WEIGHT_EXTENSIONS.iter().position(|known| *known == extension).filter(|_| !is_setting)
}

pub fn is_weights(path: &str) -> bool {
    format_rank(path).is_some()
}

/// Says for each path whether a loader would read it: everything but weights in other formats and variants.
/// Paths are below the model's directory.
pub fn choose_weights(paths: &[&str]) -> Vec<bool> {
    let rank = |path: &str| {
        let name = split_path(path).1;
        let is_variant = name.split(['.', '-']).skip(1).any(|part| VARIANTS.contains(&part));
        Some((format_rank(path)?, is_variant, name.starts_with("consolidated")))
    };
    let mut best = BTreeMap::new();
    for (path, rank) in paths.iter().filter_map(|path| Some((path, rank(path)?))) {
        let slot = best.entry(split_path(path).0).or_insert(rank);
        *slot = rank.min(*slot);
    }
    // A pipeline's components are in folders. Weights beside them are the same again in one file.
    let pipelines: BTreeSet<&str> =
        paths.iter().map(|path| split_path(path)).filter(|split| split.1 == "model_index.json").map(|s| s.0).collect();
    let in_duplicate_folder = |path: &str| {
        let mut folders = std::iter::successors(Some(split_path(path).0), |f| (!f.is_empty()).then(|| split_path(f).0));
        folders.any(|f| DUPLICATE_FOLDERS.contains(&split_path(f).1) && best.contains_key(split_path(f).0))
    };
    let is_chosen =
        |path: &str, rank| best.get(split_path(path).0) == Some(&rank) && !pipelines.contains(split_path(path).0);
    paths.iter().map(|path| !in_duplicate_folder(path) && rank(path).is_none_or(|rank| is_chosen(path, rank))).collect()
}
