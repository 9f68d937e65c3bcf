//! Buffers that are used again, so that the kernel need not clear new pages for every block. They start at page
//! boundaries, as writes past the page cache must.

use std::io;
use std::sync::Arc;

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

pub(super) struct Buffers {
    size: usize,
    unused: Mutex<Vec<MmapMut>>,
}

/// Goes back to its pool when dropped.
pub struct Buffer {
    memory: Option<MmapMut>,
    length: usize,
    pool: Arc<Buffers>,
}

impl Buffers {
    pub fn new(size: u64) -> Arc<Self> {
        Arc::new(Self { size: size as usize, unused: Mutex::default() })
    }

    /// `length` is at most the pool's size.
    pub fn take(self: &Arc<Self>, length: u64) -> io::Result<Buffer> {
        let pooled = self.unused.lock().pop();
        let memory = match pooled {
            Some(memory) => memory,
            None => {
                let memory = MmapMut::map_anon(self.size)?;
                // The kernel pins each page for a write past the page cache, and fewer pages make that cheaper.
                let _ = memory.advise(Advice::HugePage);
                memory
            }
        };
        Ok(Buffer { memory: Some(memory), length: length as usize, pool: self.clone() })
    }

    pub fn free_unused(&self) {
        self.unused.lock().clear();
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[..self.length])
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |memory| &mut memory[..self.length])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.unused.lock().extend(self.memory.take());
    }
}
