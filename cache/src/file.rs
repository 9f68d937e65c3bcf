//! One open object: reading and filling its blocks.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;

use super::eviction;
use super::seal::{Trust, check_blocks, seal};
use crate::directory::{Paths, Shared};
use crate::map::{self, ANY_BOOT, CHUNK_SIZE, CHUNKS_PER_BLOCK, Map, Seal};
use crate::{BLOCK_SIZE, Bitmap, Claim, Digest, Error, Result};

/// The alignment of `O_DIRECT` writes. It suits every common disk.
const SECTOR: usize = 4096;
/// How many bytes are allocated ahead in one step. Other reservations wait while a step runs.
const ALLOCATION_STEP: u64 = 128 << 20;

/// An open object. While any process has it open, it is not evicted.
///
/// Blocks are numbered from 0 and are [`BLOCK_SIZE`] long, except the last. Methods that do I/O block.
pub struct CacheFile {
    pub(crate) cache: Arc<Shared>,
    pub(crate) paths: Paths,
    pub(crate) map: Map,
    pub(crate) data: File,
    /// The data file opened with `O_DIRECT`. `None` if the filesystem does not support that.
    direct: OnceLock<Option<File>>,
    blocks: Box<[AtomicBool]>,
    present: AtomicU64,
    /// The blocks that were written through this handle.
    pub(crate) written: Bitmap,
    pub(crate) trusts_own_writes: AtomicBool,
    /// The lock for sealing. Its value is true once a check has found that the object does not have the expected
    /// digest.
    pub(crate) sealing: Mutex<bool>,
}

impl CacheFile {
    pub(crate) fn new(cache: Arc<Shared>, paths: Paths, map: Map, data: File) -> Result<Self> {
        let blocks = (0..map.header.size.div_ceil(BLOCK_SIZE)).map(|_| AtomicBool::new(false)).collect();
        let (direct, present, sealing) = (OnceLock::new(), AtomicU64::new(0), Mutex::default());
        let (written, trusts_own_writes) = (Bitmap::new(map.header.size.div_ceil(BLOCK_SIZE)), AtomicBool::new(false));
        let object = Self { cache, paths, map, data, direct, blocks, present, written, trusts_own_writes, sealing };
        object.refresh(0..object.block_count())?;
        Ok(object)
    }

    /// Whether `block` is present, as far as this handle knows. Does no I/O.
    pub fn has(&self, block: u64) -> bool {
        self.blocks.get(block as usize).is_some_and(|state| state.load(Ordering::Acquire))
    }

    /// How many bytes are present, as far as this handle knows. Does no I/O.
    pub fn cached_bytes(&self) -> u64 {
        self.present.load(Ordering::Acquire)
    }

    /// Learns which of `blocks` other handles have added.
    pub fn refresh(&self, blocks: Range<u64>) -> Result<()> {
        let presence = self.map.presence(&blocks).map_err(|error| self.read_failure(error))?;
        for (block, is_present) in blocks.zip(presence) {
            if is_present {
                self.mark(block, true);
            }
        }
        Ok(())
    }

    /// Claims `blocks` for fetching, or returns `None` if another handle is fetching one of them.
    pub fn claim(&self, blocks: Range<u64>) -> Result<Option<Claim>> {
        Claim::new(&self.map.file, map::claim_range(&blocks))
    }

    /// Makes room for `blocks` within the limit, evicting other objects if need be. Call it before [`Self::write`].
    pub fn reserve(&self, blocks: Range<u64>) -> Result<()> {
        let bytes = self.byte_range(&blocks);
        self.check_linked()?;
        let needed = self.unallocated()?.min(bytes.end - bytes.start);
        if needed == 0 {
            return Ok(());
        }
        eviction::spend(&self.cache, needed, || {
            if eviction::can_allocate(&self.cache) { self.allocate(&bytes) } else { Ok(needed) }
        })
    }

    /// Makes room for the whole object if that needs no eviction, after which [`Self::reserve`] never waits.
    pub fn reserve_all_if_free(&self) -> Result<()> {
        self.check_linked()?;
        for start in (0..self.map.header.size).step_by(ALLOCATION_STEP as usize) {
            let (bytes, lacking) = (start..self.map.header.size.min(start + ALLOCATION_STEP), self.unallocated()?);
            if lacking == 0 || !eviction::can_allocate(&self.cache) {
                break;
            }
            eviction::spend_if_free(&self.cache, lacking, || self.allocate(&bytes))?;
        }
        Ok(())
    }

    /// Stores whole blocks, from `first_block` on. They are written with `O_DIRECT` if `bytes` is aligned in memory.
    /// The first block, if it comes alone, goes through the page cache, because it is a header or a small file, which
    /// the next open will read again.
    pub fn write(&self, first_block: u64, bytes: &[u8]) -> Result<()> {
        let blocks = self.begin_write(first_block, bytes.len() as u64)?;
        let offset = first_block * BLOCK_SIZE;
        let open_direct = || {
            let path = format!("/proc/self/fd/{}", self.data.as_raw_fd());
            File::options().write(true).custom_flags(nix::libc::O_DIRECT).open(path).ok()
        };
        let aligned = if blocks.end > 1 { bytes.len() - bytes.len() % SECTOR } else { 0 };
        let direct = (aligned > 0).then(|| self.direct.get_or_init(open_direct).as_ref()).flatten();
        let written = match direct.map(|file| file.write_all_at(&bytes[..aligned], offset)) {
            Some(Ok(())) => aligned,
            Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => return Err(error.into()),
            _ => 0,
        };
        self.data.write_all_at(&bytes[written..], offset + written as u64)?;
        self.record(blocks.clone(), &map::checksums_of(bytes))?;
        blocks.for_each(|block| _ = self.written.set(block, true));
        Ok(())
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
        self.read_checked(start, &mut buffer[..length])?;
        Ok(&buffer[(bytes.start - start) as usize..(bytes.end - start) as usize])
    }

    /// Moves a sealed object's data file out of the cache, to a path on the same filesystem.
    pub fn move_to(self, path: &std::path::Path) -> Result<()> {
        self.whole_file()?;
        std::fs::rename(&self.paths.data, path)?;
        self.discard();
        Ok(())
    }

    /// Removes the object although it is in use. Those who have it open or mapped keep what they have.
    pub fn discard(&self) {
        eviction::discard(&self.cache, &self.paths, &self.map.file);
    }

    fn read_checked(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        let chunks = start / CHUNK_SIZE..(start + buffer.len() as u64).div_ceil(CHUNK_SIZE);
        self.data.read_exact_at(buffer, start).map_err(|error| self.read_failure(error))?;
        let expected = self.map.checksums(&chunks).map_err(|error| self.read_failure(error))?;
        for ((chunk, found), expected) in chunks.zip(buffer.chunks(CHUNK_SIZE as usize)).zip(expected) {
            if map::checksum(found) != expected {
                self.forget(chunk / CHUNKS_PER_BLOCK);
                return Err(Error::Absent);
            }
        }
        Ok(())
    }

    fn begin_write(&self, first_block: u64, length: u64) -> Result<Range<u64>> {
        let blocks = first_block..first_block + length.div_ceil(BLOCK_SIZE);
        let offset = first_block * BLOCK_SIZE;
        if self.byte_range(&blocks) != (offset..offset + length) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a write must cover whole blocks").into());
        }
        // Writing to a truncated file would grow it again, with holes where data was.
        self.check_linked()?;
        Ok(blocks)
    }

    /// Reserves `bytes` with `fallocate`, so that every scan sees them in the file's block count. Returns how many
    /// bytes that added.
    fn allocate(&self, bytes: &Range<u64>) -> io::Result<u64> {
        let (before, length) = (self.data.metadata()?.blocks(), bytes.end - bytes.start);
        fallocate(&self.data, FallocateFlags::FALLOC_FL_KEEP_SIZE, bytes.start as i64, length as i64)?;
        let added = self.data.metadata()?.blocks().saturating_sub(before) * 512;
        Ok(added)
    }

    fn unallocated(&self) -> io::Result<u64> {
        Ok(self.map.header.size.saturating_sub(self.data.metadata()?.blocks() * 512))
    }

    pub(crate) fn record(&self, blocks: Range<u64>, checksums: &[u32]) -> Result<()> {
        self.map.set_checksums(blocks.start * CHUNKS_PER_BLOCK, checksums)?;
        self.map.set_presence(&blocks, true)?;
        blocks.for_each(|block| self.mark(block, true));
        Ok(())
    }

    fn forget(&self, block: u64) {
        self.mark(block, false);
        if self.map.presence(&(block..block + 1)).is_ok_and(|presence| !presence[0]) {
            // Another handle has found the same fault.
            return;
        }
        tracing::warn!(path = ?self.paths.data, block, "a cached block failed its checksum and will be fetched again");
        // Other handles still count the block as present. Breaking the seal makes them check the file before they trust
        // it.
        let _ = self.map.set_seal(Seal::BROKEN);
        // Should the map refuse the change, the next reader finds the same mismatch.
        let _ = self.map.set_presence(&(block..block + 1), false);
    }

    pub(crate) fn mark(&self, block: u64, is_present: bool) {
        let bytes = self.byte_range(&(block..block + 1));
        match (self.blocks[block as usize].swap(is_present, Ordering::AcqRel), is_present) {
            (false, true) => self.present.fetch_add(bytes.end - bytes.start, Ordering::AcqRel),
            (true, false) => self.present.fetch_sub(bytes.end - bytes.start, Ordering::AcqRel),
            _ => 0,
        };
    }

    pub(crate) fn check_size(&self) -> Result<Metadata> {
        let metadata = self.data.metadata()?;
        if metadata.len() == self.map.header.size { Ok(metadata) } else { Err(self.damaged()) }
    }

    pub(crate) fn check_linked(&self) -> Result<()> {
        let map = self.map.file.metadata()?;
        let intact = self.check_size()?.nlink() > 0 && map.nlink() > 0 && map.len() == self.map.header.file_length();
        if intact { Ok(()) } else { Err(self.damaged()) }
    }

    pub(crate) fn read_failure(&self, error: io::Error) -> Error {
        if error.kind() == io::ErrorKind::UnexpectedEof { self.damaged() } else { error.into() }
    }

    /// Unlinks the files rather than repairing them: the kernel may have the old data file mapped into a reader,
    /// who must never see zeros where the missing part was.
    pub(crate) fn damaged(&self) -> Error {
        self.discard();
        Error::Damaged
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.cached_bytes() == self.map.header.size
    }

    pub(crate) fn block_count(&self) -> u64 {
        self.blocks.len() as u64
    }

    pub(crate) fn byte_range(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.map.header.size)
    }

    /// How far the file can be trusted. This reads only the seal, and checks no data.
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
        seal(self, None, &drop)?;
        Ok(self.data.as_fd())
    }

    /// Has every process check the whole object against `digest` before it seals it. Call it before writing bytes
    /// that may be wrong.
    pub fn expect(&self, digest: &Digest) -> Result<()> {
        Ok(digest.put_beside(&self.paths)?)
    }

    /// Lets sealing skip the check of blocks that were written through this handle, unless it has a digest to compute.
    pub fn trust_own_writes(&self) {
        self.trusts_own_writes.store(true, Ordering::Relaxed);
    }

    pub fn expected_digest(&self) -> Option<Digest> {
        Digest::beside(&self.paths)
    }

    /// Checks every present block, forgets the bad ones, and returns how many those were.
    pub fn verify(&self) -> Result<u64> {
        check_blocks(self, &drop)
    }

    /// Flushes a whole object to the disk, so that it needs no checking after a reboot. If it has to be checked first,
    /// `on_checked` is called with each run of blocks that has passed, and is now in the page cache.
    ///
    /// If the caller has already checked the object's bytes against its digest, `verified` holds the
    /// [`crate::block_checksum`] of each block. If the file has the same checksums, the digest is not computed again.
    pub fn make_durable(&self, verified: Option<&[u64]>, on_checked: impl Fn(Range<u64>) + Sync) -> Result<()> {
        seal(self, verified, &on_checked)?;
        let before = self.check_size()?;
        if self.trust()? == Trust::Durable {
            return Ok(());
        }
        if let Err(error) = self.data.sync_data().and_then(|()| self.map.file.sync_data()) {
            // After a failed sync the kernel counts the unwritten pages as clean, and the next sync would succeed. So
            // discard the object.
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
}

/// The data file. Only a sealed one may be read without [`CacheFile::read`].
impl AsFd for CacheFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.data.as_fd()
    }
}

impl Drop for CacheFile {
    fn drop(&mut self) {
        eviction::note_closed(&self.cache, &self.map.file);
    }
}
