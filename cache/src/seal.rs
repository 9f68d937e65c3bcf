//! Vouching for a whole object, so that the kernel may read its file with no further check.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use crc_fast::CrcAlgorithm;
use memmap2::{Advice, MmapOptions};
use nix::fcntl::{FallocateFlags, PosixFadviseAdvice, fallocate, posix_fadvise};
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};

use crate::lock::{self, Mode};
use crate::map::{self, ANY_BOOT, Seal};
use crate::{BLOCK_SIZE, Digest, Error, Object, Result};

/// Blocks that one thread reads in a row, which is enough for the kernel to read ahead.
const STRETCH: u64 = 64;
const MOST_THREADS: usize = 16;

/// For how long an object's file can be handed out unchecked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trust {
    Unchecked,
    UntilReboot,
    Durable,
}

/// What becomes of the pages that a check reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pages {
    Keep,
    /// The bytes are in memory elsewhere already.
    Drop,
}

impl Object {
    /// Reads only the seal.
    pub fn trust(&self) -> Result<Trust> {
        let metadata = self.check_size()?;
        let seal = self.map.seal().map_err(|error| self.read_failure(error))?;
        Ok(if !self.is_complete() {
            Trust::Unchecked
        } else if seal == Seal::new(&metadata, &ANY_BOOT) {
            Trust::Durable
        } else if seal == Seal::new(&metadata, &self.cache.boot) {
            Trust::UntilReboot
        } else {
            Trust::Unchecked
        })
    }

    /// The data file, if it holds the whole object and can be read with no further check.
    ///
    /// A file whose size, inode and modification time match its seal is returned at once. Any other is read and
    /// checked first.
    pub fn whole_file(&self) -> Result<BorrowedFd<'_>> {
        self.seal(Pages::Keep)?;
        Ok(self.data.as_fd())
    }

    /// Has every process check the whole object against `digest` before it seals it. Call it before writing bytes
    /// that may be wrong.
    pub fn expect(&self, digest: &Digest) -> Result<()> {
        Ok(digest.put_beside(&self.paths)?)
    }

    /// Checks every present block, forgets the bad ones, and returns how many those were.
    pub fn verify(&self) -> Result<u64> {
        self.check_blocks(Pages::Keep)
    }

    /// Flushes a whole object to the disk, so that it needs no checking after a reboot.
    pub fn make_durable(&self) -> Result<()> {
        self.make_durable_with(Pages::Keep)
    }

    /// Like [`Self::make_durable`], with a choice about the pages of any check that it needs.
    pub fn make_durable_with(&self, pages: Pages) -> Result<()> {
        self.seal(pages)?;
        let before = self.check_size()?;
        if self.trust()? == Trust::Durable {
            return Ok(());
        }
        if let Err(error) = self.data.sync_data().and_then(|()| self.map.file.sync_data()) {
            // The kernel now counts the unwritten pages as clean, and the next sync would succeed.
            let _ = self.map.set_seal(Seal::BROKEN);
            self.damaged();
            return Err(error.into());
        }
        let _sealing = self.sealing.lock();
        if self.map.seal()? == Seal::new(&before, &self.cache.boot) {
            self.map.set_seal(Seal::new(&before, &ANY_BOOT))?;
        }
        Ok(())
    }

    /// Frees blocks of an object in a cache in memory. Returns false if the file has ever been handed out, since a
    /// mapping of it would show the hole.
    pub fn release(&self, blocks: Range<u64>) -> Result<bool> {
        if !self.cache.is_in_memory {
            return Ok(false);
        }
        let _sealing = self.sealing.lock();
        let _turn = lock::hold(&self.map.file, Mode::Exclusive, map::SEALING)?;
        if ![Seal::NONE, Seal::THINNED].contains(&self.map.seal()?) {
            return Ok(false);
        }
        self.map.set_seal(Seal::THINNED)?;
        self.map.set_presence(&blocks, false)?;
        blocks.clone().for_each(|block| self.mark(block, false));
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (start, length) = (blocks.start * BLOCK_SIZE, (blocks.end - blocks.start) * BLOCK_SIZE);
        fallocate(&self.data, punch, start as i64, length as i64).map_err(std::io::Error::from)?;
        Ok(true)
    }

    /// Records the data file's present content as the object's.
    pub(crate) fn record_existing_data(&self) -> Result<()> {
        let before = self.check_size()?;
        self.for_each_stretch(|blocks, buffer| {
            for block in blocks {
                let bytes = self.byte_range(&(block..block + 1));
                buffer.resize((bytes.end - bytes.start) as usize, 0);
                self.data.read_exact_at(buffer, bytes.start)?;
                self.record(block..block + 1, &map::checksums_of(&[buffer]))?;
            }
            Ok(())
        })?;
        Ok(self.map.set_seal(Seal::new(&before, &self.cache.boot))?)
    }

    fn seal(&self, pages: Pages) -> Result<()> {
        if self.trust()? != Trust::Unchecked {
            return Ok(());
        }
        let mut was_unexpected = self.sealing.lock();
        if *was_unexpected {
            return Err(Error::Unexpected);
        }
        let is_in_memory = self.cache.is_in_memory;
        let _turn = is_in_memory.then(|| lock::hold(&self.map.file, Mode::Exclusive, map::SEALING)).transpose()?;
        if !self.is_complete() {
            return Err(Error::Absent);
        }
        if self.trust()? != Trust::Unchecked {
            return Ok(());
        }
        // Taken before the check, so that a change during it breaks the seal.
        let before = self.check_size()?;
        // Nothing outside can reach a cache in memory, so its bytes are as they were written unless some were released.
        let is_untouched = is_in_memory && self.map.seal()? == Seal::NONE;
        let expected = Digest::beside(&self.paths);
        // Another process that has found the object wrong has removed its digest with it.
        self.check_linked()?;
        let bad_blocks = match (expected, Digest::in_name(&self.map.header.name)) {
            (Some(expected), _) => {
                let outcome = self.check_content(&expected, pages, Error::Unexpected);
                *was_unexpected = matches!(outcome, Err(Error::Unexpected));
                outcome?
            }
            _ if is_untouched => 0,
            (_, Some(named)) if !is_in_memory => self.check_content(&named, pages, Error::Mismatch)?,
            _ => self.check_blocks(pages)?,
        };
        if bad_blocks > 0 || !self.is_complete() {
            return Err(Error::Absent);
        }
        match self.map.set_seal(Seal::new(&before, &self.cache.boot)) {
            // Only the seal keeps a file that has been handed out from being thinned.
            Err(error) if is_in_memory => Err(error.into()),
            // On a read-only disk the check is simply repeated next time.
            _ => Ok(()),
        }
    }

    /// Returns how many blocks were bad.
    fn check_blocks(&self, pages: Pages) -> Result<u64> {
        let bad = AtomicU64::new(0);
        self.for_each_stretch(|blocks, buffer| {
            bad.fetch_add(self.check_stretch(blocks, buffer, pages, |_| ())?, Ordering::Relaxed);
            Ok(())
        })?;
        Ok(bad.into_inner())
    }

    /// Like [`Self::check_blocks`]. If all are good but do not add up to `expected`, it fails with `mismatch`.
    fn check_content(&self, expected: &Digest, pages: Pages, mismatch: Error) -> Result<u64> {
        let (bad, found) = match expected.algorithm.as_crc() {
            Some(algorithm) => self.check_with_crc(algorithm, pages)?,
            None => self.check_with_sha256(pages)?,
        };
        if bad == 0 && self.is_complete() && !found.ends_with(&expected.bytes) {
            self.discard();
            return Err(mismatch);
        }
        Ok(bad)
    }

    fn check_with_crc(&self, algorithm: CrcAlgorithm, pages: Pages) -> Result<(u64, Vec<u8>)> {
        let (bad, stretches) = (AtomicU64::new(0), Mutex::new(BTreeMap::new()));
        self.for_each_stretch(|blocks, buffer| {
            let mut crc = crc_fast::Digest::new(algorithm);
            let bad_here = self.check_stretch(blocks.clone(), buffer, pages, |bytes| crc.update(bytes))?;
            bad.fetch_add(bad_here, Ordering::Relaxed);
            stretches.lock().insert(blocks.start, crc);
            Ok(())
        })?;
        let mut whole = crc_fast::Digest::new(algorithm);
        stretches.into_inner().values().for_each(|stretch| whole.combine(stretch));
        Ok((bad.into_inner(), whole.finalize().to_be_bytes().to_vec()))
    }

    /// On one thread, because a SHA-256 cannot be shared out.
    fn check_with_sha256(&self, pages: Pages) -> Result<(u64, Vec<u8>)> {
        let (mut sha256, mut buffer, mut bad) = (Sha256::new(), Vec::new(), 0);
        for start in (0..self.block_count()).step_by(STRETCH as usize) {
            let blocks = start..self.block_count().min(start + STRETCH);
            bad += self.check_stretch(blocks, &mut buffer, pages, |bytes| sha256.update(bytes))?;
        }
        Ok((bad, sha256.finalize().to_vec()))
    }

    fn check_stretch(
        &self,
        blocks: Range<u64>,
        buffer: &mut Vec<u8>,
        pages: Pages,
        mut take: impl FnMut(&[u8]),
    ) -> Result<u64> {
        if pages == Pages::Keep && self.is_complete() {
            self.read_into_huge_pages(&blocks);
        }
        let mut bad = 0;
        for block in blocks.clone().filter(|&block| self.has(block)) {
            match self.read(self.byte_range(&(block..block + 1)), buffer) {
                Ok(bytes) => take(bytes),
                Err(Error::Absent) => bad += 1,
                Err(error) => return Err(error),
            }
        }
        if pages == Pages::Drop {
            let (start, length) = (blocks.start * BLOCK_SIZE, STRETCH * BLOCK_SIZE);
            let _ = posix_fadvise(&self.data, start as i64, length as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
        Ok(bad)
    }

    /// Plain reads would fill the page cache with smaller pages, which take twice as long to map. It is only advice,
    /// and nothing is read through the mapping.
    fn read_into_huge_pages(&self, blocks: &Range<u64>) {
        let bytes = self.byte_range(blocks);
        let length = (bytes.end - bytes.start) as usize;
        if let Ok(mapping) = MmapOptions::new().offset(bytes.start).len(length).map_raw_read_only(&self.data) {
            let _ = mapping.advise(Advice::HugePage).and_then(|()| mapping.advise(Advice::PopulateRead));
        }
    }

    /// Shares the object out over the processors. Each has a buffer of its own.
    fn for_each_stretch(&self, work: impl Fn(Range<u64>, &mut Vec<u8>) -> Result<()> + Sync) -> Result<()> {
        let next = AtomicU64::new(0);
        let take_stretches = || {
            let mut buffer = Vec::new();
            loop {
                let start = next.fetch_add(STRETCH, Ordering::Relaxed);
                if start >= self.block_count() {
                    return Ok(());
                }
                work(start..self.block_count().min(start + STRETCH), &mut buffer)?;
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
        let threads = self.block_count().div_ceil(STRETCH).min(cores as u64);
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(take_stretches)).collect();
            take_stretches()?;
            helpers.into_iter().try_for_each(|helper| helper.join().expect("a check does not panic"))
        })
    }
}
