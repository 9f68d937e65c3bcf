//! `weightfs inspect`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::stream::{self, StreamExt};
use serde::Serialize;

use super::output::{self, percent};
use super::target::{Target, run_async};
use crate::blocks::Blocks;
use crate::format::{self, Format};
use crate::intent::examine::{Contents, Finding, HEADERS_AT_ONCE, Problem};
use crate::intent::selection::files_of;
use crate::options::{CacheOptions, StoreOptions};
use crate::origin::Version;
use crate::text::{printable, size};

/// Describe a model from its headers, and say what is wrong with it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weightfs inspect s3://models/llama
  weightfs inspect /mnt/models/llama/model.safetensors --tensors

The exit status is 1 if the checkpoint has a problem.")]
pub struct Arguments {
    /// A model's folder, index or file: a URL or a path on a mount
    target: String,
    /// List every tensor; this is the default for a single file
    #[arg(long)]
    tensors: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOptions,
    #[command(flatten)]
    cache: CacheOptions,
}

#[derive(Serialize)]
struct Report {
    target: String,
    shards: Vec<Shard>,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Shard {
    path: String,
    format: Option<Format>,
    bytes: u64,
    cached_bytes: u64,
    tensors: Vec<Tensor>,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    offset: u64,
    bytes: u64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut target = Target::resolve(&arguments.target, &arguments.store, &arguments.cache)?;
    // A look at headers must not evict anybody's model, so it adds nothing to the cache.
    target.config.cache.limit = Some(0);
    let report =
        run_async(async move { examine(&target).await.with_context(|| format!("cannot inspect {}", target.url())) })?;
    if arguments.json {
        output::json(&report)?
    } else {
        show(&report, arguments.tensors || report.shards.len() == 1)
    }
    ensure!(report.problems.is_empty(), "the checkpoint is broken");
    Ok(())
}

async fn examine(target: &Target) -> anyhow::Result<Report> {
    let blocks = target.connect().await?;
    let files = files_of(&blocks, &target.path).await?;
    let mut contents = Contents::read(&blocks, &target.path, &files).await?;
    let mut problems = std::mem::take(&mut contents.bad_indexes);
    problems.append(&mut contents.missing);
    let reads: Vec<_> = files.iter().map(|file| read_shard(&blocks, &contents, file)).collect();
    let mut shards = Vec::new();
    for (shard, problem) in
        stream::iter(reads).buffered(HEADERS_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten()
    {
        problems.extend(problem);
        shards.push(shard);
    }
    ensure!(!shards.is_empty() || !problems.is_empty(), "it holds no weight files");
    Ok(Report { target: target.url(), shards, problems })
}

async fn read_shard(
    blocks: &Arc<Blocks>,
    contents: &Contents,
    file: &Arc<Version>,
) -> Option<(Shard, Option<Problem>)> {
    let (blob, mut tensors) = (blocks.blob(file), Vec::new());
    let cached_bytes = blob.cached_bytes();
    let mut collect = |format::Tensor { name, dtype, shape, bytes }: format::Tensor<'_>| {
        let (name, dtype, shape) = (name.to_owned(), dtype.to_owned(), shape.to_vec());
        tensors.push(Tensor { name, dtype, shape, offset: bytes.start, bytes: bytes.end - bytes.start });
    };
    let Finding { format, problem } = contents.look_into(&blob, &mut collect).await?;
    tensors.retain(|_| format.is_some());
    tensors.sort_by_key(|tensor| tensor.offset);
    Some((Shard { path: file.path.clone(), format, bytes: file.size, cached_bytes, tensors }, problem))
}

fn show(report: &Report, with_tensors: bool) {
    let rows = report.shards.iter().map(|shard| {
        let format = shard.format.map_or("other".to_owned(), |format| format!("{format:?}").to_lowercase());
        [
            format,
            shard.tensors.len().to_string(),
            size(shard.bytes),
            percent(shard.cached_bytes, shard.bytes),
            shard.path.clone(),
        ]
    });
    output::table(["FORMAT", "TENSORS", "SIZE", "CACHED", "SHARD"], rows);
    let tensors = || report.shards.iter().flat_map(|shard| &shard.tensors);
    let mut dtypes = BTreeMap::<&str, (u64, u64)>::new();
    for tensor in tensors().filter(|tensor| !tensor.dtype.is_empty()) {
        let (count, bytes) = dtypes.entry(&tensor.dtype).or_default();
        (*count, *bytes) = (*count + 1, bytes.saturating_add(tensor.bytes));
    }
    if with_tensors && tensors().next().is_some() {
        say!("");
        output::table(
            ["DTYPE", "SHAPE", "SIZE", "TENSOR"],
            tensors().map(|t| [t.dtype.clone(), format!("{:?}", t.shape), size(t.bytes), t.name.clone()]),
        );
    }
    dtypes.iter().for_each(|(dtype, (count, bytes))| say!("{}: {count} tensors, {}", printable(dtype), size(*bytes)));
    report.problems.iter().for_each(|Problem { path, problem }| say!("PROBLEM {}: {problem}", printable(path)));
}
