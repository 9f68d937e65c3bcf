//! Symlinks: in the bucket, on other nodes, under a load, and for the commands that follow them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use nix::errno::Errno;

use crate::support::bucket::Etags;
use crate::support::*;

fn put_symlink(site: &Site, key: &str, target: &'static str) {
    site.s3.put_with_metadata(key, target, &[("mode", "41471")]);
}

fn shards(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect()
}

/// Each shard is a safetensors file with one byte, which is the step.
fn shard_of(step: u8) -> Vec<u8> {
    let header = format!("{:2000}", r#"{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#);
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &[step]].concat()
}

fn put_step(site: &Site, step: u8, shard_count: usize) {
    site.s3.put(&format!("step-{step}/config.json"), format!("{{\"step\": {step}}}"));
    shards(shard_count).iter().for_each(|name| drop(site.s3.put(&format!("step-{step}/{name}"), shard_of(step))));
}

fn point_latest_at(site: &Site, target: impl AsRef<std::path::Path>) {
    symlink(target, site.path("next")).and_then(|()| fs::rename(site.path("next"), site.path("latest"))).unwrap();
}

#[test]
fn a_symlink_is_made_read_renamed_and_removed_for_every_node() {
    let site = Site::writable(&[]);
    let other = site.second_node();
    site.s3.put("d/a", "bytes");
    symlink("d/a", site.path("one")).unwrap();
    assert_eq!((site.s3.get("one").unwrap(), site.s3.metadata("one", "mode").unwrap()), ("d/a".into(), "41471".into()));
    assert_eq!(errno(symlink("d/a", other.path("one"))), Some(Errno::EEXIST));
    assert_eq!(errno(symlink("x".repeat(1025), site.path("long"))), Some(Errno::ENAMETOOLONG));
    fs::rename(other.path("one"), other.path("two")).unwrap();
    assert_eq!(fs::read(site.path("two")).unwrap(), b"bytes");
    let types: Vec<bool> =
        fs::read_dir(&site.root).unwrap().map(|entry| entry.unwrap().file_type().unwrap().is_symlink()).collect();
    assert_eq!(types, [false, true]);
    fs::remove_file(site.path("two")).unwrap();
    assert_eq!(site.s3.keys(), ["d/a"]);
}

#[test]
fn a_name_changes_between_a_folder_a_symlink_and_a_file_under_another_node() {
    let site = Site::writable(&[]);
    let other = site.second_node();
    site.s3.put("real/a", "by symlink");
    site.s3.put("name/a", "in the folder");
    assert_eq!(fs::read(other.path("name/a")).unwrap(), b"in the folder");
    fs::remove_dir_all(site.path("name")).and_then(|()| symlink("real", site.path("name"))).unwrap();
    assert_eq!(fs::read(other.path("name/a")).unwrap(), b"by symlink");
    fs::remove_file(site.path("name")).and_then(|()| save(site.path("name"), b"real")).unwrap();
    assert_eq!(fs::read(other.path("name")).unwrap(), b"real");
}

#[test]
fn the_symlinks_of_other_tools_are_read_replaced_and_removed() {
    let site = Site::writable(&[]);
    site.s3.put("a", "bytes");
    site.s3.put_with_metadata("gcsfuse", "", &[("gcsfuse_symlink_target", "a")]);
    site.s3.put_with_metadata("blobfuse", "a", &[("is_symlink", "true")]);
    site.s3.put("rclone.rclonelink", "a");
    site.s3.put("moved.rclonelink", "a");
    assert_eq!(names(&site.root), ["a", "blobfuse", "gcsfuse", "moved", "rclone"]);
    for name in ["gcsfuse", "blobfuse", "rclone"] {
        assert_eq!(fs::read_link(site.path(name)).unwrap(), PathBuf::from("a"), "{name}");
    }
    site.s3.put_with_metadata("gcsfuse", "", &[("gcsfuse_symlink_target", "b")]);
    assert_eq!(fs::read_link(site.path("gcsfuse")).unwrap(), PathBuf::from("b"));
    fs::rename(site.path("moved"), site.path("rclone")).unwrap();
    assert_eq!(fs::read(site.path("rclone")).unwrap(), b"bytes");
    assert_eq!(site.s3.keys(), ["a", "blobfuse", "gcsfuse", "rclone"]);
}

#[test]
fn a_listing_and_a_load_make_no_request_for_attributes() {
    let site = Site::new();
    put_step(&site, 1, 3);
    site.s3.put("step-1/README.md", "text");
    site.mount(&[]);
    assert_eq!(names(site.path("step-1")).len(), 5);
    for name in ["config.json".to_owned()].into_iter().chain(shards(3)) {
        fs::read(site.path(&format!("step-1/{name}"))).unwrap();
    }
    assert_eq!(site.s3.count(|request| request.method == "HEAD"), 0);
}

#[test]
fn the_attributes_of_a_folders_files_are_asked_for_together_once_it_has_been_read() {
    let site = Site::new();
    for key in ["a", "b", "c", "d/a", "d/b", "d/c"] {
        site.s3.put(key, "");
    }
    site.mount(&[]);
    let heads = || site.s3.count(|request| request.method == "HEAD");
    fs::metadata(site.path("d/a")).unwrap();
    site.wait_until_idle();
    assert_eq!(heads(), 1);

    assert_eq!(names(site.path("")), ["a", "b", "c", "d"]);
    assert_eq!(names(site.path("d")).len(), 3, "`glob` reads a subfolder before it goes on to the files");
    fs::metadata(site.path("a")).unwrap();
    eventually("the other files asked for", || heads() == 4);
}

#[test]
fn a_load_through_a_symlink_that_is_replaced_gets_one_version() {
    for (new_count, is_absolute) in [(3, false), (2, false), (3, true)] {
        let site = Site::writable(&[]);
        let reader = site.second_node();
        let target = |name: &str| if is_absolute { reader.path(name) } else { name.into() };
        let step_of = |name: &str| *fs::read(reader.path(&format!("latest/{name}"))).unwrap().last().unwrap();
        let config = || fs::read_to_string(reader.path("latest/config.json")).unwrap();
        put_step(&site, 1, 3);
        put_step(&site, 2, new_count);
        point_latest_at(&site, target("step-1"));
        assert_eq!((config(), step_of(&shards(3)[0])), ("{\"step\": 1}".into(), 1));

        point_latest_at(&site, target("step-2"));
        assert_eq!([1, 2].map(|index| step_of(&shards(3)[index])), [1, 1]);
        assert_eq!(fs::read_link(reader.path("latest")).unwrap(), target("step-2"));
        assert_eq!(fs::read(reader.path(&format!("step-2/{}", shards(new_count)[1]))).unwrap(), shard_of(2));
        assert_eq!(config(), "{\"step\": 2}");
        assert!(shards(new_count).iter().all(|name| step_of(name) == 2));

        point_latest_at(&site, target("step-1"));
        assert_eq!(config(), "{\"step\": 1}");
        assert!(shards(3).iter().all(|name| step_of(name) == 1));
    }
}

#[test]
fn threads_that_open_shards_around_a_switch_get_one_version() {
    let site = Site::writable(&[]);
    site.s3.quirks().etags = Etags::OfContent;
    let reader = site.second_node();
    let read = |name: &str| fs::read(reader.path(&format!("latest/{name}"))).unwrap();
    for step in 1..=2 {
        put_step(&site, step, 2);
        site.s3.put(&format!("step-{step}/config.json"), "{}");
    }
    point_latest_at(&site, "step-1");
    read("config.json");
    let key = format!("step-1/{}", shards(2)[0]);
    let has_come = site.s3.fail_once(Fault::Delay(700), move |request| request.method == "GET" && request.key == key);
    std::thread::scope(|scope| {
        let first = scope.spawn(|| read(&shards(2)[0]));
        has_come.recv().unwrap();
        point_latest_at(&site, "step-2");
        assert!(read(&shards(2)[1]) == shard_of(1) && first.join().unwrap() == shard_of(1));
    });
}

#[test]
fn a_shard_that_only_the_earlier_target_has_opens_while_another_reader_holds_it() {
    let site = Site::writable(&[]);
    let reader = site.second_node();
    let read = |name: &str| fs::read(reader.path(&format!("latest/{name}")));
    put_step(&site, 1, 3);
    put_step(&site, 2, 2);
    let (key, bytes) = (format!("step-1/{}", shards(3)[1]), random(1, 24 << 20));
    site.s3.put(&key, bytes.clone());
    point_latest_at(&site, "step-1");
    let mut held = fs::File::open(reader.path(&key)).unwrap();
    std::io::copy(&mut held, &mut std::io::sink()).unwrap();
    reader.wait_until_drained();
    read("config.json").and_then(|_| read(&shards(3)[0])).unwrap();
    point_latest_at(&site, "step-2");
    assert!(read(&shards(3)[1]).unwrap() == bytes);
}

#[test]
fn a_symlink_is_refused_as_the_source_of_a_mount() {
    let site = Site::new();
    put_step(&site, 1, 2);
    put_symlink(&site, "latest", "step-1");
    assert!(
        site.refuse(&["mount", "s3://models/latest", "{}"]).contains("latest is a symlink; mount the folder above")
    );
}

#[test]
fn a_load_whose_earlier_target_has_gone_gets_one_error() {
    let site = Site::writable(&[]);
    let reader = site.second_node();
    let read = |name: &str| fs::read(reader.path(&format!("latest/{name}")));
    (1..=2).for_each(|step| put_step(&site, step, 2));
    point_latest_at(&site, "step-1");
    read("config.json").and_then(|_| read(&shards(2)[0])).unwrap();
    point_latest_at(&site, "step-2");
    fs::remove_dir_all(site.path("step-1")).unwrap();
    assert_eq!(errno(read(&shards(2)[1])), Some(Errno::ESTALE));
    assert!(shards(2).iter().all(|name| read(name).unwrap() == shard_of(2)));
}

#[test]
fn a_model_that_was_warmed_through_symlinks_loads_offline() {
    let site = Site::new();
    site.s3.put("hub/models--a--b/blobs/1", "{}");
    site.s3.put("hub/models--a--b/blobs/2", shard_of(7));
    put_symlink(&site, "hub/models--a--b/snapshots/c/config.json", "../../blobs/1");
    site.s3.put("hub/models--a--b/snapshots/c/model.safetensors.rclonelink", "../../blobs/2");
    put_symlink(&site, "latest", "hub/models--a--b/snapshots/c");
    assert_eq!(site.json(&["inspect", "s3://models/latest"])["shards"][0]["path"], "latest/model.safetensors");
    site.succeed(&["warm", "s3://models/latest"]);
    site.mount(&["--offline"]);
    assert_eq!(fs::read(site.path("latest/model.safetensors")).unwrap(), shard_of(7));
    assert_eq!(names(site.path("latest")), ["config.json", "model.safetensors"]);
}

#[test]
fn pull_follows_symlinks_within_its_source_and_never_out_of_it() {
    let site = Site::new();
    site.s3.put("private/key", "secret");
    site.s3.put("m/real/w", shard_of(1));
    for (key, target) in [
        ("m/model.safetensors", "real/w"),
        ("m/alias", "real"),
        ("m/real/loop", ".."),
        ("m/leak", "../private/key"),
        ("m/leaks", "../private"),
        ("m/system", "/etc/passwd"),
        ("m/dangling", "nothing"),
    ] {
        put_symlink(&site, key, target);
    }
    let copy = site.home.path().join("copy");
    let pulled = site.json(&["pull", "s3://models/m", copy.to_str().unwrap()]);
    assert_eq!(pulled["files"], serde_json::json!(["alias/w", "model.safetensors", "real/w"]));
    assert_eq!(fs::read(copy.join("model.safetensors")).unwrap(), shard_of(1));
    put_symlink(&site, "m/config.json", "../private/key");
    assert!(site.refuse(&["warm", "s3://models/m"]).contains("m/config.json leads out of the source"));
}
