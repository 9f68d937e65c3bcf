//! `*.index.json`: which files make up a model.

use std::collections::BTreeSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};

use super::{MAX_SHARDS, Unparsed};

pub const MAX_INDEX_SIZE: u64 = 64 << 20;

#[derive(Deserialize)]
struct Index {
    #[serde(deserialize_with = "distinct_values")]
    weight_map: BTreeSet<String>,
}

/// Variants put their name after `index`, as in `diffusion_pytorch_model.safetensors.index.fp16.json`.
pub fn is_index(name: &str) -> bool {
    name.ends_with(".json") && name.contains(".index.")
}

/// The shards that an index names, sorted, as paths below its own directory.
pub fn index_shards(json: &[u8]) -> Result<Vec<String>, Unparsed> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    if json.starts_with(b"version https://git-lfs") {
        return Err(Unparsed::LfsPointer);
    }
    let index: Index = serde_json::from_slice(json)
        .map_err(|_| Unparsed::Malformed("not UTF-8 JSON with a weight_map that names at most 10,000 files"))?;
    let shards: BTreeSet<&str> = index.weight_map.iter().map(|name| name.trim_start_matches("./")).collect();
    if shards.iter().any(|name| name.split('/').any(|part| matches!(part, "" | "." | ".."))) {
        return Err(Unparsed::Malformed("a shard's path leaves the index's directory"));
    }
    Ok(shards.into_iter().map(str::to_owned).collect())
}

fn distinct_values<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    struct Values;
    impl<'de> Visitor<'de> for Values {
        type Value = BTreeSet<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a table of file names")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut names = BTreeSet::new();
            while let Some((_, name)) = map.next_entry::<IgnoredAny, String>()? {
                if name.len() > 1024 || names.insert(name) && names.len() > MAX_SHARDS {
                    return Err(A::Error::custom("too many or too long"));
                }
            }
            Ok(names)
        }
    }
    deserializer.deserialize_map(Values)
}
