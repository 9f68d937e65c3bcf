//! One open object: reading, filling and vouching for its blocks.

use std::fs::{File, Metadata};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use parking_lot::Mutex;

use crate::directory::{Paths, Shared};
use crate::lock::{self, Mode};
use crate::map::{self, ANY_BOOT, CHUNK_SIZE, CHUNKS_PER_BLOCK, Map, Seal};
use crate::{BLOCK_SIZE, Error, Result};

const ABSENT: u8 = 0;
/// The map says so, but this handle has not seen the bytes.
const RECORDED: u8 = 1;
/// Written or checked through this handle.
const SEEN: u8 = 2;
/// The kernel's limit on the pieces of one vectored write.
const MAX_PIECES: usize = 1024;
/// Bytes allocated ahead in one step, during which no other reservation proceeds.
const ALLOCATION_STEP: u64 = 128 << 20;

/// An open object. While any process has it open, it is not evicted.
///
/// Blocks are numbered from 0 and are [`BLOCK_SIZE`] long, except the last. Methods that do I/O block.
pub struct Object {
    cache: Arc<Shared>,
    paths: Paths,
    map: Map,
    data: File,
    blocks: Box<[AtomicU8]>,
    present: AtomicU64,
    sealing: Mutex<()>,
}

/// The right to fetch some blocks. Other handles are refused it until this is dropped or its process dies.
pub struct Claim {
    object: Arc<Object>,
    range: Range<u64>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock::unlock(&self.object.map.file, &self.range);
    }
}

impl Object {
    pub(crate) fn new(cache: Arc<Shared>, paths: Paths, map: Map, data: File) -> Result<Self> {
        let blocks = (0..map.header.size.div_ceil(BLOCK_SIZE)).map(|_| AtomicU8::new(ABSENT)).collect();
        let object = Self { cache, paths, map, data, blocks, present: AtomicU64::new(0), sealing: Mutex::new(()) };
        object.refresh(0..object.block_count())?;
        Ok(object)
    }

    /// Whether `block` is present, as far as this handle knows. Does no I/O.
    pub fn has(&self, block: u64) -> bool {
        self.blocks.get(block as usize).is_some_and(|state| state.load(Ordering::Acquire) != ABSENT)
    }

    /// How many bytes are present, as far as this handle knows. Does no I/O.
    pub fn cached_bytes(&self) -> u64 {
        self.present.load(Ordering::Acquire)
    }

    /// Learns which of `blocks` other handles have added.
    pub fn refresh(&self, blocks: Range<u64>) -> Result<()> {
        let presence = self.map.presence(&blocks).map_err(|error| self.read_failure(error))?;
        for (block, _) in blocks.zip(presence).filter(|&(block, present)| present && !self.has(block)) {
            self.mark(block, RECORDED);
        }
        Ok(())
    }

    /// Claims `blocks` for fetching, or returns `None` if another handle is fetching one of them.
    pub fn claim(self: &Arc<Self>, blocks: Range<u64>) -> Result<Option<Claim>> {
        let range = map::claim_range(&blocks);
        let won = lock::try_lock(&self.map.file, Mode::Exclusive, &range)?;
        Ok(won.then(|| Claim { object: self.clone(), range }))
    }

    /// Makes room for `blocks` within the limit, evicting other objects if need be. Call it before [`Self::write`].
    pub fn reserve(&self, blocks: Range<u64>) -> Result<()> {
        let bytes = self.byte_range(&blocks);
        self.check_linked()?;
        let needed = self.unallocated()?.min(bytes.end - bytes.start);
        if needed == 0 {
            return Ok(());
        }
        self.cache.spend(needed, || match self.allocate(&bytes) {
            Err(error) if error.raw_os_error() == Some(nix::libc::EOPNOTSUPP) => Ok(needed),
            outcome => outcome,
        })
    }

    /// Makes room for the whole object if that needs no eviction, after which [`Self::reserve`] never waits.
    pub fn reserve_all_if_free(&self) -> Result<()> {
        self.check_linked()?;
        for start in (0..self.map.header.size).step_by(ALLOCATION_STEP as usize) {
            let (bytes, lacking) = (start..self.map.header.size.min(start + ALLOCATION_STEP), self.unallocated()?);
            if lacking == 0 {
                break;
            }
            self.cache.spend_if_free(lacking, || self.allocate(&bytes))?;
        }
        Ok(())
    }

    /// Stores whole blocks, from `first_block` on, given in any number of pieces.
    ///
    /// Writes of 2 MiB at even blocks get huge pages in the page cache, which makes later mappings faster.
    pub fn write(&self, first_block: u64, pieces: &[&[u8]]) -> Result<()> {
        let length: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
        let blocks = first_block..first_block + length.div_ceil(BLOCK_SIZE);
        let mut offset = first_block * BLOCK_SIZE;
        if self.byte_range(&blocks) != (offset..offset + length) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a write must cover whole blocks").into());
        }
        // Writing to a truncated file would grow it again, with holes where data was.
        self.check_linked()?;
        let mut slices: Vec<IoSlice<'_>> = pieces.iter().filter(|p| !p.is_empty()).map(|p| IoSlice::new(p)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let batch = &rest[..rest.len().min(MAX_PIECES)];
            let written = nix::sys::uio::pwritev(&self.data, batch, offset as i64).map_err(io::Error::from)?;
            offset += written as u64;
            IoSlice::advance_slices(&mut rest, written);
        }
        // The write has just drawn the bytes into the processor's cache.
        self.record(blocks, &map::checksums_of(pieces))
    }

    /// Reads `bytes` into `buffer` and returns them, after checking them against their checksums.
    pub fn read<'b>(&self, bytes: Range<u64>, buffer: &'b mut Vec<u8>) -> Result<&'b [u8]> {
        if bytes.is_empty() {
            return Ok(&[]);
        }
        let mut blocks = bytes.start / BLOCK_SIZE..bytes.end.div_ceil(BLOCK_SIZE);
        if bytes.end > self.map.header.size || !blocks.all(|block| self.has(block)) {
            return Err(Error::Absent);
        }
        let chunks = bytes.start / CHUNK_SIZE..bytes.end.div_ceil(CHUNK_SIZE);
        let start = chunks.start * CHUNK_SIZE;
        let length = ((chunks.end * CHUNK_SIZE).min(self.map.header.size) - start) as usize;
        if buffer.len() < length {
            buffer.resize(length, 0);
        }
        let buffer = &mut buffer[..length];
        self.data.read_exact_at(buffer, start).map_err(|error| self.read_failure(error))?;
        let expected = self.map.checksums(&chunks).map_err(|error| self.read_failure(error))?;
        for ((chunk, found), expected) in chunks.zip(buffer.chunks(CHUNK_SIZE as usize)).zip(expected) {
            if map::checksum(found) != expected {
                self.forget(chunk / CHUNKS_PER_BLOCK);
                return Err(Error::Absent);
            }
        }
        Ok(&buffer[(bytes.start - start) as usize..(bytes.end - start) as usize])
    }

    /// The data file, if it holds the whole object and can be read with no further check.
    ///
    /// A file whose size, inode and modification time match its seal is returned at once. Otherwise the blocks
    /// that this handle cannot vouch for are read and checked first.
    pub fn whole_file(&self) -> Result<BorrowedFd<'_>> {
        let _sealing = self.sealing.lock();
        let metadata = self.check_size()?;
        if !self.is_complete() {
            return Err(Error::Absent);
        }
        let seal = self.map.seal().map_err(|error| self.read_failure(error))?;
        let current = Seal::new(&metadata, &self.cache.boot);
        if seal != current && seal != Seal::new(&metadata, &ANY_BOOT) {
            // A broken seal or a hole means that something else has changed the file, so nothing seen still counts.
            let first_hole = lseek(&self.data, 0, Whence::SeekHole).map_or(0, |offset| offset as u64);
            let suspect = seal != Seal::NONE || first_hole < metadata.len();
            tracing::debug!(path = ?self.paths.data, suspect, "sealing a whole object");
            if self.check_blocks(if suspect { RECORDED..SEEN + 1 } else { RECORDED..SEEN })? > 0 {
                return Err(Error::Absent);
            }
            // On a read-only disk the check is simply repeated next time.
            let _ = self.map.set_seal(current);
        }
        Ok(self.data.as_fd())
    }

    /// Checks every present block, forgets the bad ones, and returns how many those were.
    pub fn verify(&self) -> Result<u64> {
        self.check_blocks(RECORDED..SEEN + 1)
    }

    /// Flushes a whole object to the disk, so that it needs no checking after a reboot.
    pub fn make_durable(&self) -> Result<()> {
        self.whole_file()?;
        let before = self.check_size()?;
        if self.map.seal()? != Seal::new(&before, &ANY_BOOT) {
            self.data.sync_data()?;
            self.map.file.sync_data()?;
            let _sealing = self.sealing.lock();
            if self.map.seal()? == Seal::new(&before, &self.cache.boot) {
                self.map.set_seal(Seal::new(&before, &ANY_BOOT))?;
            }
        }
        Ok(())
    }

    /// Records the data file's present content as the object's.
    pub(crate) fn record_existing_data(&self) -> Result<()> {
        let mut buffer = vec![0; BLOCK_SIZE as usize];
        for block in 0..self.block_count() {
            let bytes = self.byte_range(&(block..block + 1));
            let buffer = &mut buffer[..(bytes.end - bytes.start) as usize];
            self.data.read_exact_at(buffer, bytes.start)?;
            self.record(block..block + 1, &map::checksums_of(&[buffer]))?;
        }
        Ok(())
    }

    /// Puts a reservation into the file's block count, where every scan sees it, and returns what that added.
    fn allocate(&self, bytes: &Range<u64>) -> io::Result<u64> {
        let (before, length) = (self.data.metadata()?.blocks(), bytes.end - bytes.start);
        fallocate(&self.data, FallocateFlags::FALLOC_FL_KEEP_SIZE, bytes.start as i64, length as i64)?;
        Ok(self.data.metadata()?.blocks().saturating_sub(before) * 512)
    }

    fn unallocated(&self) -> io::Result<u64> {
        Ok(self.map.header.size.saturating_sub(self.data.metadata()?.blocks() * 512))
    }

    fn record(&self, blocks: Range<u64>, checksums: &[u32]) -> Result<()> {
        self.map.set_checksums(blocks.start * CHUNKS_PER_BLOCK, checksums)?;
        self.map.set_presence(&blocks, true)?;
        blocks.for_each(|block| self.mark(block, SEEN));
        Ok(())
    }

    fn check_blocks(&self, states: Range<u8>) -> Result<u64> {
        let (mut buffer, mut bad) = (Vec::new(), 0);
        for (block, state) in (0..).zip(&self.blocks) {
            if states.contains(&state.load(Ordering::Acquire)) {
                match self.read(self.byte_range(&(block..block + 1)), &mut buffer) {
                    Ok(_) => drop(state.compare_exchange(RECORDED, SEEN, Ordering::AcqRel, Ordering::Acquire)),
                    Err(Error::Absent) => bad += 1,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(bad)
    }

    fn forget(&self, block: u64) {
        tracing::warn!(path = ?self.paths.data, block, "a cached block failed its checksum and will be fetched again");
        // Other handles still count the block as present. This makes them check before they vouch for it.
        let _ = self.map.set_seal(Seal::BROKEN);
        // Should the map refuse the change, the next reader finds the same mismatch.
        let _ = self.map.set_presence(&(block..block + 1), false);
        self.mark(block, ABSENT);
    }

    fn mark(&self, block: u64, state: u8) {
        let bytes = self.byte_range(&(block..block + 1));
        match (self.blocks[block as usize].swap(state, Ordering::AcqRel), state) {
            (ABSENT, RECORDED | SEEN) => self.present.fetch_add(bytes.end - bytes.start, Ordering::AcqRel),
            (RECORDED | SEEN, ABSENT) => self.present.fetch_sub(bytes.end - bytes.start, Ordering::AcqRel),
            _ => 0,
        };
    }

    fn check_size(&self) -> Result<Metadata> {
        let metadata = self.data.metadata()?;
        if metadata.len() == self.map.header.size { Ok(metadata) } else { Err(self.damaged()) }
    }

    fn check_linked(&self) -> Result<()> {
        let map = self.map.file.metadata()?;
        let intact = self.check_size()?.nlink() > 0 && map.nlink() > 0 && map.len() == self.map.header.file_length();
        if intact { Ok(()) } else { Err(self.damaged()) }
    }

    fn read_failure(&self, error: io::Error) -> Error {
        if error.kind() == io::ErrorKind::UnexpectedEof { self.damaged() } else { error.into() }
    }

    /// Unlinks the files rather than repairing them: the kernel may have the old data file mapped into a reader,
    /// who must never see zeros where the missing part was.
    fn damaged(&self) -> Error {
        self.cache.discard(&self.paths, &self.map.file);
        Error::Damaged
    }

    fn is_complete(&self) -> bool {
        self.cached_bytes() == self.map.header.size
    }

    fn block_count(&self) -> u64 {
        self.blocks.len() as u64
    }

    fn byte_range(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.map.header.size)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.cache.note_closed(&self.map.file);
    }
}
