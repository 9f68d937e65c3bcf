//! Counting those who have a lasting interest in something, however each of them ends.

use std::sync::Arc;

#[derive(Default)]
pub struct Tally(Arc<()>);

/// Counts until it is dropped.
pub struct Counted {
    _tally: Arc<()>,
}

impl Tally {
    pub fn join(&self) -> Counted {
        Counted { _tally: self.0.clone() }
    }

    pub fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
