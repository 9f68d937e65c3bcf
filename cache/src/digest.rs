//! Objects that are named by their content. The name carries the digest, so every process checks it before a seal.

use sha2::{Digest, Sha256};

const PREFIX: &str = "weightfs-sha256:";

/// The name for an object with this SHA-256, in hex. Objects of different `scope` share no blocks.
pub fn name_by_content(sha256: &str, scope: &str) -> String {
    format!("{PREFIX}{sha256} {scope}")
}

/// Whether an object of this name may hold `content`, which is all of it.
pub fn fits_name(name: &str, content: &[u8]) -> bool {
    sha256_in(name).is_none_or(|expected| expected == hex::encode(Sha256::digest(content)))
}

pub(crate) fn sha256_in(name: &str) -> Option<&str> {
    Some(name.strip_prefix(PREFIX)?.split_once(' ')?.0)
}
