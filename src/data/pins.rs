//! The bound on pinned buffers, over all mounts of the machine.
//!
//! The kernel can drop the pages of a local file, but a buffer that a loader maps by passthrough stays for as long as
//! the loader likes. No estimate of what loaders will need later is safe, so the bound is a fixed share of the memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use weightfs_cache::Buffer;

use super::object::Object;
use crate::memory::{ProcessRegistry, Registration};

/// By default, one part in this many of the memory may be pinned.
pub(super) const PINNED_SHARE: u64 = 16;
const REGISTRY: &str = "pinned";

/// The sizes of pinned buffers, by device and inode. Two processes may list one buffer.
type PinnedSizes = BTreeMap<(u64, u64), u64>;

/// What this process has told the others.
#[derive(Default)]
pub(super) struct Pins(Mutex<(PinnedSizes, Option<Registration>)>);

impl Pins {
    /// Pins `buffer` if all that is pinned on the machine then stays within `limit`.
    pub fn try_pin(&self, buffer: &Buffer, size: u64, limit: u64, objects: &[Arc<Object>]) -> io::Result<Option<File>> {
        let mut published = self.0.lock();
        let registry = ProcessRegistry::open(REGISTRY)?;
        let mut own = still_pinned(objects);
        publish(&mut published, own.clone(), &registry)?;
        own.insert(buffer.identity()?, size);
        let mut all = own.clone();
        all.extend(registry.members::<Vec<((u64, u64), u64)>>()?.into_iter().flatten());
        if all.values().sum::<u64>() > limit {
            return Ok(None);
        }
        let file = buffer.pin()?;
        publish(&mut published, own, &registry)?;
        Ok(Some(file))
    }

    /// Unpins the buffers that their loaders have let go of, and counts those that a killed process left pinned.
    pub fn update(&self, objects: &[Arc<Object>]) {
        // An open that is pinning a buffer does the same.
        let Some(mut published) = self.0.try_lock() else { return };
        let own = still_pinned(objects);
        if own != published.0
            && let Err(error) = ProcessRegistry::open(REGISTRY).and_then(|all| publish(&mut published, own, &all))
        {
            tracing::debug!("cannot tell other mounts what is pinned: {error}");
        }
    }

    /// The bytes of the pinned buffers that this process has open.
    pub fn bytes(&self) -> u64 {
        self.0.lock().0.values().sum()
    }
}

fn still_pinned(objects: &[Arc<Object>]) -> PinnedSizes {
    let mut sizes = PinnedSizes::new();
    for (object, buffer) in objects.iter().filter_map(|object| Some((object, object.buffer()?))) {
        if buffer.unpin_if_unused() && buffer.blocks().is_full() {
            // Passthrough has hidden the reads.
            object.note_served(&(0..object.label.size));
        }
        if let Some(Ok(identity)) = buffer.is_pinned().then(|| buffer.identity()) {
            sizes.insert(identity, object.label.size);
        }
    }
    sizes
}

fn publish(
    published: &mut (PinnedSizes, Option<Registration>),
    sizes: PinnedSizes,
    registry: &ProcessRegistry,
) -> io::Result<()> {
    if sizes != published.0 {
        let registration = registry.add(&sizes.iter().collect::<Vec<_>>())?;
        *published = (sizes, Some(registration));
    }
    Ok(())
}
