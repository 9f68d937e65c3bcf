//! A command's subject: a URL, or a path on a mount, which stands for one with that mount's settings.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use super::output;
use crate::config::MountConfig;
use crate::daemon::{control, mounts};
use crate::options::{CacheOptions, StoreOptions};
use crate::origin::{Access, Service, Source, Variables, is_hub_offline};

pub struct Target {
    /// Its source has no prefix.
    pub config: MountConfig,
    /// A key, or a prefix without its last slash.
    pub path: String,
}

impl Target {
    pub fn resolve(text: &str, store: &StoreOptions, cache: &CacheOptions) -> anyhow::Result<Self> {
        let (mut config, inside) = if text.contains("://") {
            let source: Source = text.parse().map_err(anyhow::Error::msg)?;
            let (store, cache, read_timeout) = (store.resolve(source)?, cache.resolve()?, Duration::from_secs(120));
            (MountConfig { store, cache, read_timeout, ..MountConfig::default() }, String::new())
        } else {
            let (mounted, inside) = mounts::locate(Path::new(text))
                .context("give a URL, such as s3://BUCKET/PREFIX or hf://ORG/REPO, or a path on a mount")?;
            let mut config = control::config(&mounted)?;
            // Another mount may have changed the cache's limit since.
            config.cache.limit =
                Some(control::status(&mounted)?.cache.limit_bytes).filter(|_| config.cache.limit.is_some());
            config.store.fleet = store.fleet.resolve()?.or(config.store.fleet);
            (config, inside)
        };
        let path = format!("{}{inside}", std::mem::take(&mut config.store.source.prefix));
        Ok(Self { config, path: path.trim_end_matches('/').to_owned() })
    }

    pub fn url(&self) -> String {
        format!("{}{}", self.config.store.source, self.path)
    }

    pub fn require_network(&self) -> anyhow::Result<()> {
        let is_forbidden = self.config.store.source.service == Service::Hub && is_hub_offline(&Variables::of_process());
        anyhow::ensure!(!is_forbidden, "HF_HUB_OFFLINE forbids asking the Hub; unset it");
        Ok(())
    }

    /// Fails within seconds if the store cannot be used, where a read would go on trying for minutes.
    pub async fn connect(&self) -> anyhow::Result<std::sync::Arc<crate::data::DataPath>> {
        self.require_network()?;
        // A command has no loader to stay ahead of, so it fetches at the pace of the disk.
        let data =
            MountConfig { offline: false, most_borrowed: Some(0), ..self.config.clone() }.start_data_path().await?;
        if let Access::Throttled(reason) = data.store.check(&self.path).await? {
            output::complain(&format!("waiting: {reason}"));
        }
        Ok(data)
    }
}

/// Runs `work` as a task, which may block in place.
pub fn run_async<T: Send + 'static>(
    work: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    crate::sys::tune_process();
    let runtime = Box::leak(Box::new(tokio::runtime::Runtime::new()?));
    runtime.block_on(runtime.spawn(work))?
}
