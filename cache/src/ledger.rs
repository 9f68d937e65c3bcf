//! The count of bytes on disk that all users of a cache directory share.
//!
//! The count may be wrong after a crash or an outside deletion. Every scan of the directory corrects it.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::lock::{self, Mode};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Balance {
    pub used: u64,
    /// Everything ever added. It tells a scan how much arrived while it ran.
    pub charged: u64,
}

impl Balance {
    pub fn charge(&mut self, bytes: u64) {
        self.used = self.used.saturating_add(bytes);
        self.charged = self.charged.wrapping_add(bytes);
    }
}

pub(crate) struct Ledger {
    path: PathBuf,
    file: Mutex<Option<File>>,
}

impl Ledger {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::new(None) }
    }

    /// Runs `change` while no other thread or process can.
    pub fn update<T>(&self, change: impl FnOnce(&mut Balance) -> T) -> io::Result<T> {
        let mut slot = self.file.lock();
        let file = match slot.take() {
            Some(file) if file.metadata()?.nlink() > 0 => file,
            _ => OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(&self.path)?,
        };
        lock::lock(&file, Mode::Exclusive, &(0..1))?;
        let mut words = [[0; 8]; 2];
        let known = file.read_at(words.as_flattened_mut(), 0)? == 16;
        let before = Balance { used: u64::from_le_bytes(words[0]), charged: u64::from_le_bytes(words[1]) };
        let mut balance = before;
        let outcome = change(&mut balance);
        if balance != before || !known {
            file.write_all_at([balance.used.to_le_bytes(), balance.charged.to_le_bytes()].as_flattened(), 0)?;
        }
        lock::unlock(&file, &(0..1));
        *slot = Some(file);
        Ok(outcome)
    }
}
