//! A folder that one client alone changes, from either node. Every call must succeed, and agree with a map.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use crate::support::*;

pub struct Folder {
    client: u64,
    /// Its name changes with each rename.
    generation: u32,
    exists: bool,
    files: BTreeMap<String, Vec<u8>>,
    /// With its node, and the bytes that it had when it was opened.
    reader: Option<(File, usize, Vec<u8>)>,
}

impl Folder {
    pub fn new(client: u64) -> Self {
        Self { client, generation: 0, exists: false, files: BTreeMap::new(), reader: None }
    }

    pub fn act(&mut self, site: &Site, node: usize, rng: &mut fastrand::Rng) {
        let folder = site.path(&self.name());
        if !std::mem::replace(&mut self.exists, true) {
            fs::create_dir(&folder).unwrap();
        }
        // Without versioning, only the node that makes a change can keep the old bytes for its readers.
        if let Some((file, _, bytes)) = self.reader.take_if(|(_, its_node, _)| *its_node != node) {
            assert!(read_at(&file, 0, bytes.len()).unwrap() == bytes);
        }
        let [name, other] = [(); 2].map(|()| format!("f{}", rng.u8(..3)));
        let size = if rng.u8(..12) == 0 { rng.usize(MIB..5 * MIB) } else { rng.usize(1..9000) };
        let (path, bytes) = (folder.join(&name), random(rng.u64(..), size));
        match (rng.u8(..14), self.files.get(&name).cloned()) {
            (0, _) => {
                self.generation += 1;
                fs::rename(&folder, site.path(&self.name())).unwrap();
            }
            (1, _) => {
                let mut file = File::create(&path).unwrap();
                self.generation += 1;
                file.write_all(&bytes).and(fs::rename(&folder, site.path(&self.name()))).and(close(file)).unwrap();
                self.files.insert(name, bytes);
            }
            (2, _) => {
                let mut file = File::create(folder.join(".tmp")).unwrap();
                file.write_all(&bytes).and(fs::rename(folder.join(".tmp"), &path)).and(close(file)).unwrap();
                self.files.insert(name, bytes);
            }
            (3, _) => assert!(names(&folder).iter().eq(self.files.keys())),
            (4, Some(_)) => {
                fs::remove_dir_all(&folder).unwrap();
                (self.exists, self.files) = (false, BTreeMap::new());
            }
            (5, Some(_)) => {
                fs::remove_file(&path).unwrap();
                self.files.remove(&name);
            }
            (6, Some(old)) => {
                fs::rename(&path, folder.join(&other)).unwrap();
                self.files.remove(&name);
                self.files.insert(other, old);
            }
            (7, Some(old)) => {
                let mut file = File::options().append(true).open(&path).unwrap();
                file.write_all(&bytes).and(close(file)).unwrap();
                self.files.insert(name, [old, bytes].concat());
            }
            (8, Some(mut old)) => {
                self.reader = None;
                let (file, offset) = (File::options().write(true).open(&path).unwrap(), rng.usize(..=old.len()));
                file.write_all_at(&bytes, offset as u64).and(close(file)).unwrap();
                old.splice(offset..old.len().min(offset + size), bytes);
                self.files.insert(name, old);
            }
            (9, Some(old)) => self.reader = Some((File::open(&path).unwrap(), node, old)),
            (10 | 11, Some(old)) => assert!(fs::read(&path).unwrap() == old),
            (_, old) => {
                assert_eq!(path.exists(), old.is_some());
                save(&path, &bytes).unwrap();
                self.files.insert(name, bytes);
            }
        }
    }

    pub fn check(self, s3: &S3) {
        if let Some((file, _, bytes)) = &self.reader {
            assert!(read_at(file, 0, bytes.len()).unwrap() == *bytes);
        }
        let stored = s3.files().into_iter().filter(|key| key.starts_with(&format!("own-{}-", self.client)));
        let expected = self.files.iter().map(|(name, bytes)| (format!("{}/{name}", self.name()), bytes.clone()));
        assert!(stored.map(|key| (key.clone(), s3.get(&key).unwrap().to_vec())).eq(expected));
    }

    fn name(&self) -> String {
        format!("own-{}-{}", self.client, self.generation)
    }
}
