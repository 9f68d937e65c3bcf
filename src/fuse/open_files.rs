//! What this process has attached to each handle of an object. A read finds it without taking a lock.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::OpenFile;

/// The map frees a removed value at some later time, but a file must close at once. So each value is emptied as it is
/// removed.
#[derive(Default)]
pub(super) struct OpenFiles(papaya::HashMap<u64, ArcSwapOption<OpenFile>>);

impl OpenFiles {
    pub fn get(&self, handle: u64) -> Option<Arc<OpenFile>> {
        self.0.pin().get(&handle)?.load_full()
    }

    pub fn insert(&self, handle: u64, file: Arc<OpenFile>) {
        self.0.pin().insert(handle, ArcSwapOption::new(Some(file))).map(|replaced| replaced.swap(None));
    }

    pub fn remove(&self, handle: u64) -> Option<Arc<OpenFile>> {
        self.0.pin().remove(&handle)?.swap(None)
    }

    pub fn clear(&self) {
        self.0.pin().values().for_each(|file| file.store(None));
    }
}
