//! One directory's entries, and the rules that turn keys into names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::origin::{Page, Version};
use crate::text::{below, split_path};

pub const MAX_NAME_LENGTH: usize = 255;

#[derive(Clone, Debug)]
pub enum Entry {
    Directory,
    File(Arc<Version>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    Whole,
    /// The first pages of a large directory. Other names must be asked for one by one.
    Partial,
    Denied,
}

#[derive(Clone)]
pub(super) struct Listing {
    pub entries: BTreeMap<String, Entry>,
    pub coverage: Coverage,
    /// When it was asked for. `None` once it is known to be out of date.
    pub as_of: Option<Instant>,
}

impl Listing {
    pub fn new(coverage: Coverage) -> Self {
        Self { entries: BTreeMap::new(), coverage, as_of: Some(Instant::now()) }
    }

    /// The entries that the paths below `directory` imply.
    pub fn implied(directory: &str, versions: &BTreeMap<String, Version>) -> Self {
        let mut listing = Self::new(Coverage::Whole);
        let inside = versions.range(directory.to_owned()..).take_while(|(path, _)| path.starts_with(directory));
        for (rest, version) in inside.filter_map(|(path, version)| Some((below(directory, path)?, version))) {
            match rest.split_once('/') {
                Some((name, _)) => listing.add(name, Entry::Directory),
                None => listing.add(rest, Entry::File(Arc::new(version.clone()))),
            }
        }
        listing
    }

    pub fn add_page(&mut self, directory: &str, page: Page) {
        for version in page.objects {
            let path = version.path.clone();
            // Some stores list a directory's marker as an object even in its parent.
            let (path, entry) = match path.strip_suffix('/') {
                Some(marked) => (marked, Entry::Directory),
                None => (&*path, Entry::File(Arc::new(version))),
            };
            self.add_path(directory, path, entry);
        }
        for path in page.directories {
            self.add_path(directory, path.strip_suffix('/').unwrap_or(&path), Entry::Directory);
        }
    }

    fn add_path(&mut self, directory: &str, path: &str, entry: Entry) {
        if split_path(path).0 == directory && !path.starts_with('/') {
            self.add(split_path(path).1, entry);
        }
    }

    fn add(&mut self, name: &str, entry: Entry) {
        if matches!(name, "" | "." | "..") || name.len() > MAX_NAME_LENGTH || name.contains('\0') {
            tracing::debug!(name, "a key that cannot be a file name is hidden");
        } else if !matches!(self.entries.get(name), Some(Entry::Directory)) {
            // A directory wins over a file of its name, which hides one key rather than many.
            self.entries.insert(name.to_owned(), entry);
        }
    }
}
