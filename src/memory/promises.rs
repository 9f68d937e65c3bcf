//! Room that is kept free for loaders, counted over every mount of the machine.
//!
//! A file of the memory tier cannot be taken back while a loader maps it, where the kernel would simply drop the pages
//! of a local file. So one is handed out only if the loader could still make its own copies.

use std::io;

use super::Room;
use super::roster::{Entry, Roster};

/// One load's claim. It ends when dropped.
#[derive(Default)]
pub struct Promise(Option<Entry>);

impl Promise {
    /// Claims room for `copies` bytes of a loader's own, and says whether that leaves room for the model's files too,
    /// of which `to_come` bytes are not in memory yet. The claim stands either way, so that no other load takes it.
    pub fn renew(&mut self, copies: u64, to_come: u64) -> io::Result<bool> {
        let roster = Roster::open("promises")?;
        self.0 = None;
        let promised_to_others = roster.members::<u64>()?.into_iter().fold(0, u64::saturating_add);
        let wanted = copies.saturating_add(to_come);
        let fits = wanted.saturating_add(promised_to_others) <= Room::measure().spare.max(0) as u64;
        self.0 = Some(roster.add(if fits { &wanted } else { &copies })?);
        Ok(fits)
    }
}
