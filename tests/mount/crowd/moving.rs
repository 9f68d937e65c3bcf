//! Folders that anyone renames, while anyone saves into them files that nobody removes.

use std::fs;

use nix::errno::Errno;
use parking_lot::Mutex;

use crate::support::*;

pub struct Folders {
    /// The last acknowledged number of each file. Its bytes follow from its name and a number.
    saved: Mutex<Vec<(String, u64)>>,
}

fn bytes_of(name: &str, number: u64) -> Vec<u8> {
    format!("{name} {number}\0").repeat(99).into_bytes()
}

impl Folders {
    pub fn new(s3: &S3) -> Self {
        for key in ["moving/", "moving/first/", "moving/second/"] {
            s3.put(key, "");
        }
        Self { saved: Mutex::default() }
    }

    pub fn act(&self, site: &Site, rng: &mut fastrand::Rng) {
        let Some(folder) = rng.choice(names(site.path("moving"))) else { return };
        let (folder, name) = (site.path("moving").join(folder), format!("{:x}", rng.u64(..)));
        if rng.u8(..3) == 0 {
            let outcome = errno(fs::rename(folder, site.path("moving").join(name)));
            return assert!(matches!(outcome, None | Some(Errno::ENOENT | Errno::EBUSY)), "{outcome:?}");
        }
        // A second save meets a rename that has already listed or copied the first.
        for number in 0..rng.u64(1..3) {
            match errno(save(folder.join(&name), &bytes_of(&name, number))) {
                None => self.saved.lock().push((name.clone(), number)),
                Some(Errno::ENOENT | Errno::EBUSY) => {}
                Some(errno) => panic!("a save into {folder:?} gave {errno}"),
            }
        }
    }

    /// Replaces an object wherever it is now, or makes one.
    pub fn write_from_outside(&self, s3: &S3, rng: &mut fastrand::Rng) {
        let keys: Vec<String> =
            s3.keys().into_iter().filter(|key| key.starts_with("moving/") && key != "moving/").collect();
        let Some(key) = rng.choice(keys) else { return };
        let (folder, name) = key.rsplit_once('/').unwrap();
        let name = if name.starts_with("outside") { name.to_owned() } else { format!("outside-{}", rng.u32(..)) };
        let mut saved = self.saved.lock();
        let number = saved.len() as u64;
        s3.put(&format!("{folder}/{name}"), bytes_of(&name, number));
        saved.push((name, number));
    }

    pub fn check(&self, s3: &S3) {
        let latest: std::collections::BTreeMap<String, u64> = self.saved.lock().iter().cloned().collect();
        for (name, number) in latest {
            let mut found = s3.files().into_iter().filter(|key| key.ends_with(&format!("/{name}")));
            // A save that reported a conflict may have landed all the same.
            let is_as_new = |key: String| (number..=number + 1).any(|n| s3.get(&key).unwrap() == bytes_of(&name, n));
            assert!(found.any(is_as_new), "save {number} of {name} is lost");
        }
    }
}
