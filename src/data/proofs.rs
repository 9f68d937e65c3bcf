//! Which versions these credentials have read from the store. In a cache that tenants share, having the bytes is no
//! right to read them.

use std::sync::{Arc, OnceLock};

type Listener = Box<dyn Fn(&str) + Send + Sync>;

pub struct Proofs {
    /// By name in the cache.
    proven: moka::sync::Cache<Arc<str>, ()>,
    /// Set if proof is required.
    on_proof: OnceLock<Listener>,
}

impl Default for Proofs {
    fn default() -> Self {
        Self { proven: moka::sync::Cache::new(100_000), on_proof: OnceLock::new() }
    }
}

impl Proofs {
    /// Requires proof from now on, starting from those of an earlier process. `report` is told of each new one.
    pub fn require(&self, earlier: Vec<String>, report: impl Fn(&str) + Send + Sync + 'static) {
        for name in earlier {
            self.proven.insert(name.into(), ());
        }
        self.on_proof.get_or_init(|| Box::new(report));
    }

    pub(super) fn is_lacking(&self, name: &str) -> bool {
        self.on_proof.get().is_some() && !self.has(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.proven.contains_key(name)
    }

    pub(super) fn add(&self, name: &str) {
        if !self.has(name)
            && self.proven.entry(name.into()).or_insert(()).is_fresh()
            && let Some(report) = self.on_proof.get()
        {
            report(name);
        }
    }
}
