//! The cache's objects, grouped into the models that they are part of.

use std::collections::{BTreeMap, BTreeSet};

use aws_smithy_types::date_time::{DateTime, Format};

use super::Row;
use crate::cli::output::{self, percent};
use crate::format;
use crate::text::{size, split_path};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group<'a> {
    model: String,
    endpoint: Option<&'a str>,
    /// How many later versions of its files are cached.
    later_versions: usize,
    is_unpinned: bool,
}

pub(super) fn show(rows: &[Row]) {
    let has_several_stores = rows.iter().map(|row| &row.endpoint).collect::<BTreeSet<_>>().len() > 1;
    let lines = groups(rows).into_iter().map(|(group, files)| {
        let (bytes, cached) = (files.iter().map(|row| row.bytes).sum(), files.iter().map(|row| row.cached_bytes).sum());
        let uploaded = DateTime::from_secs(files.iter().map(|row| row.modified).max().unwrap_or(0));
        let store = group.endpoint.filter(|_| has_several_stores).map(|endpoint| format!(" at {endpoint}"));
        [
            size(bytes),
            percent(cached, bytes),
            files.len().to_string(),
            output::ago(files.iter().map(|row| row.last_used).max().unwrap_or(0)),
            uploaded.fmt(Format::DateTime).unwrap_or_default(),
            if group.later_versions == 0 { "" } else { "replaced" }.to_owned(),
            if group.is_unpinned { "" } else { "pinned" }.to_owned(),
            group.model + &store.unwrap_or_default(),
        ]
    });
    output::table(["SIZE", "CACHED", "FILES", "USED", "UPLOADED", "", "", "MODEL"], lines);
}

fn groups(rows: &[Row]) -> BTreeMap<Group<'_>, Vec<&Row>> {
    let described: BTreeSet<&str> =
        rows.iter().filter(|row| format::is_setting(&row.url)).map(|row| split_path(&row.url).0).collect();
    let mut latest_first: Vec<&Row> = rows.iter().collect();
    latest_first.sort_by_key(|row| std::cmp::Reverse((row.modified, row.last_used)));
    let (mut groups, mut seen) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for row in latest_first {
        let (folder, endpoint) = (split_path(&row.url).0, row.endpoint.as_deref());
        // In a folder with no config, such as one of ComfyUI, each checkpoint is a model.
        let model = match format::is_weights(&row.url) && !described.contains(folder) {
            true => format::shard_set(&row.url).map_or(row.url.clone(), |set| set.pattern()),
            false => format!("{folder}/"),
        };
        let later_versions = seen.entry((endpoint, &row.url)).or_insert(0);
        let group = Group { model, endpoint, later_versions: *later_versions, is_unpinned: !row.pinned };
        groups.entry(group).or_default().push(row);
        *later_versions += 1;
    }
    groups
}
