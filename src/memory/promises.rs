//! Room that is kept free for loaders, counted over every mount of the machine.
//!
//! A file of the memory tier cannot be taken back while a loader maps it, where the kernel would simply drop the pages
//! of a local file. So one is handed out only if the loader could still make its own copies.

use std::io;

use super::Room;
use super::roster::{Entry, Roster};

/// A loader may keep the weights as they were saved, and again after a cast.
const PRIVATE_COPIES: u64 = 2;

/// One load's claim. It ends when dropped.
#[derive(Default)]
pub struct Promise(Option<Entry>);

impl Promise {
    /// Claims room for the copies of a model, and says whether that leaves room for its files too, of which `to_come`
    /// bytes are not in memory yet. The claim stands either way, so that no other load takes that room.
    pub fn renew(&mut self, model_bytes: u64, to_come: u64) -> io::Result<bool> {
        let roster = Roster::open("promises")?;
        self.0 = None;
        let promised_to_others = roster.members::<u64>()?.into_iter().fold(0, u64::saturating_add);
        let copies = model_bytes.saturating_mul(PRIVATE_COPIES);
        let wanted = copies.saturating_add(to_come);
        let fits = wanted.saturating_add(promised_to_others) <= Room::measure().spare.max(0) as u64;
        self.0 = Some(roster.add(if fits { &wanted } else { &copies })?);
        Ok(fits)
    }
}
