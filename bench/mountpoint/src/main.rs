//! Mountpoint for the benchmarks. Its program is not published as a crate, so this starts its library with the flags that
//! race.py gives and, for the rest, the defaults that Mountpoint documents.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use mountpoint_s3_client::S3CrtClient;
use mountpoint_s3_client::config::{AddressingStyle, S3ClientAuthConfig};
use mountpoint_s3_client::user_agent::UserAgent;
use mountpoint_s3_fs::data_cache::{CacheLimit, DataCacheConfig, DiskDataCacheConfig};
use mountpoint_s3_fs::fs::{CacheConfig, TimeToLive};
use mountpoint_s3_fs::fuse::config::{FuseOptions, FuseSessionConfig, MountPoint};
use mountpoint_s3_fs::memory::{CandidateSize, PagedPool, effective_total_memory};
use mountpoint_s3_fs::s3::config::{ClientConfig, MemoryLimitSetting, PartConfig, Region, TargetThroughputSetting};
use mountpoint_s3_fs::s3::{Bucket, Prefix, S3Path, S3Personality};
use mountpoint_s3_fs::{MountpointConfig, Runtime, S3FilesystemConfig, Superblock, SuperblockConfig};

const PART_SIZE: usize = 8 << 20;
const CACHE_BLOCK_SIZE: usize = 1 << 20;
const FUSE_THREADS: usize = 16;
const PERCENT_OF_MEMORY: usize = 95;

#[derive(Parser)]
struct Arguments {
    bucket: String,
    directory: PathBuf,
    #[arg(long)]
    endpoint_url: String,
    #[arg(long)]
    cache: Option<PathBuf>,
    #[arg(long, default_value = "minimal")]
    metadata_ttl: TimeToLive,
    // These three are required, because it works in no other way.
    #[arg(short, long, required = true)]
    foreground: bool,
    #[arg(long, required = true)]
    read_only: bool,
    #[arg(long, required = true)]
    force_path_style: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let memory = effective_total_memory() as usize / 100 * PERCENT_OF_MEMORY;
    let sizes = [CACHE_BLOCK_SIZE, PART_SIZE].map(CandidateSize::new);
    let pool = PagedPool::config().with_candidate_sizes(sizes).with_memory_limit(memory).build();
    let client = connect(arguments.endpoint_url, memory, pool.clone())?;

    let cache_config = CacheConfig::new(arguments.metadata_ttl);
    let names = Superblock::new(
        client.clone(),
        S3Path::new(Bucket::new(arguments.bucket)?, Prefix::new("")?),
        SuperblockConfig { cache_config: cache_config.clone(), s3_personality: S3Personality::Standard },
    );
    let disk_cache_config = arguments.cache.map(|cache_directory| DiskDataCacheConfig {
        cache_directory,
        block_size: CACHE_BLOCK_SIZE as u64,
        limit: CacheLimit::default(),
    });
    let options = FuseOptions { read_only: true, ..FuseOptions::default() };
    let mount = MountpointConfig::new(
        FuseSessionConfig::new(MountPoint::new(arguments.directory)?, options, FUSE_THREADS)?,
        S3FilesystemConfig { cache_config, read_only: true, ..S3FilesystemConfig::default() },
        DataCacheConfig { disk_cache_config, express_cache_config: None },
    )?;
    let runtime = Runtime::new(client.event_loop_group());
    mount.create_fuse_session(names, client, runtime, pool)?.join()
}

fn connect(endpoint_url: String, memory: usize, pool: PagedPool) -> Result<S3CrtClient> {
    let config = ClientConfig {
        region: Region::new_user_specified("us-east-1".to_owned()),
        endpoint_url: Some(endpoint_url),
        addressing_style: AddressingStyle::Path,
        dual_stack: false,
        transfer_acceleration: false,
        auth_config: S3ClientAuthConfig::Default,
        requester_pays: false,
        expected_bucket_owner: None,
        throughput_target: TargetThroughputSetting::Default,
        bind: None,
        part_config: PartConfig::with_part_size(PART_SIZE).validate(MemoryLimitSetting::Default(memory))?,
        user_agent: UserAgent::new(None),
        tls_config: None,
    };
    config.create_client(pool, None)
}
