//! What a whole object should add up to. The digest lies in the object's name or beside its files, so that whichever
//! process seals it checks it.

use std::io::{self, Write};
use std::{fmt, fs};

use crc_fast::CrcAlgorithm;
use sha2::{Digest as _, Sha256};

use crate::directory::{Paths, private_file};

const PREFIX: &str = "weightfs-sha256:";
const ALGORITHMS: [(Algorithm, &str, usize); 4] = [
    (Algorithm::Crc32, "crc32", 4),
    (Algorithm::Crc32c, "crc32c", 4),
    (Algorithm::Crc64Nvme, "crc64nvme", 8),
    (Algorithm::Sha256, "sha256", 32),
];

/// A way in which stores sum up a whole object.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Sha256,
}

/// The digest of a whole object.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest {
    pub(crate) algorithm: Algorithm,
    pub(crate) bytes: Vec<u8>,
}

impl Algorithm {
    pub(crate) fn as_crc(self) -> Option<CrcAlgorithm> {
        match self {
            Self::Crc32 => Some(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => Some(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64Nvme => Some(CrcAlgorithm::Crc64Nvme),
            Self::Sha256 => None,
        }
    }
}

impl Digest {
    /// `bytes` are big-endian. Gives `None` if they are too many or too few for `algorithm`.
    pub fn new(algorithm: Algorithm, bytes: Vec<u8>) -> Option<Self> {
        let fits = ALGORITHMS.iter().any(|&(known, _, length)| known == algorithm && length == bytes.len());
        fits.then_some(Self { algorithm, bytes })
    }

    pub(crate) fn in_name(name: &str) -> Option<Self> {
        let (digits, _scope) = name.strip_prefix(PREFIX)?.split_once(' ')?;
        Self::new(Algorithm::Sha256, hex::decode(digits).ok()?)
    }

    pub(crate) fn beside(paths: &Paths) -> Option<Self> {
        Self::parse(&fs::read_to_string(&paths.digest).ok()?)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, digits) = text.split_once(':')?;
        let (algorithm, ..) = ALGORITHMS.into_iter().find(|&(_, known, _)| known == name)?;
        Self::new(algorithm, hex::decode(digits).ok()?)
    }

    pub(crate) fn matches(&self, content: &[u8]) -> bool {
        match self.algorithm.as_crc() {
            Some(algorithm) => crc_fast::checksum(algorithm, content).to_be_bytes().ends_with(&self.bytes),
            None => self.bytes == Sha256::digest(content)[..],
        }
    }

    /// The file is not truncated, so that a process which is sealing never finds it empty.
    pub(crate) fn put_beside(&self, paths: &Paths) -> io::Result<()> {
        if Self::beside(paths).is_some() {
            return Ok(());
        }
        let text = self.to_string();
        let mut file = private_file().write(true).create(true).open(&paths.digest)?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)
    }
}

/// As `ALGORITHM:HEX`.
impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (_, name, _) = ALGORITHMS[self.algorithm as usize];
        write!(formatter, "{name}:{}", hex::encode(&self.bytes))
    }
}

/// The name for an object with this SHA-256, in hex. Objects of different `scope` share no blocks.
pub fn name_by_content(sha256: &str, scope: &str) -> String {
    format!("{PREFIX}{sha256} {scope}")
}

/// Whether an object of this name may hold `content`, which is all of it.
pub fn fits_name(name: &str, content: &[u8]) -> bool {
    Digest::in_name(name).is_none_or(|expected| expected.matches(content))
}
