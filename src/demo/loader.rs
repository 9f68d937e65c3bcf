//! Loading as safetensors does, through a private mapping, and checking every byte.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::sys;

const PIECE: usize = 1 << 20;

/// A file's path in the model, and the checksum of each MiB of it.
pub struct Expected {
    pub path: String,
    pub size: u64,
    checksums: Vec<u32>,
}

impl Expected {
    pub fn read(directory: &Path, path: &str) -> std::io::Result<Self> {
        let (file, mut checksums, mut piece) = (File::open(directory.join(path))?, Vec::new(), Vec::new());
        while (&file).take(PIECE as u64).read_to_end(&mut piece)? > 0 {
            checksums.push(crc_fast::crc32_iscsi(&piece));
            piece.clear();
        }
        Ok(Self { path: path.to_owned(), size: file.metadata()?.len(), checksums })
    }
}

/// Returns the bytes read and the time taken. It stops early at `limit`.
pub fn load(directory: &Path, files: &[Expected], limit: Duration) -> anyhow::Result<(u64, Duration)> {
    let (start, mut loaded) = (Instant::now(), 0);
    for file in files {
        let mapping = sys::map_file(File::open(directory.join(&file.path))?)?;
        ensure!(mapping.len() as u64 == file.size, "{} has the wrong size", file.path);
        for (piece, &checksum) in mapping.chunks(PIECE).zip(&file.checksums) {
            if start.elapsed() > limit {
                return Ok((loaded, start.elapsed()));
            }
            ensure!(crc_fast::crc32_iscsi(piece) == checksum, "{} has wrong bytes", file.path);
            loaded += piece.len() as u64;
        }
    }
    Ok((loaded, start.elapsed()))
}
