//! What is fetched before a program asks, by who it is and by what it did last time.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::prefetch::{put_model, shard_name};
use crate::support::*;

/// Reads the config itself, says so, and goes on to the shards a moment after its input ends.
const ENGINE: &str = r#"read -r config < "$2/config.json"; echo; read -r go
[ -e "$HOME/tokenizer-only" ] && exit
sleep 0.3
for shard in "$2"/*.safetensors; do exec 3< "$shard"; cat <&3 > /dev/null; done"#;

/// Returns once it has read the config.
pub fn start(site: &Site, name: &str, folder: &str) -> Child {
    let script = site.home.path().join(name);
    fs::write(&script, ENGINE).unwrap();
    let mut command = Command::new("sh");
    command.arg(script).arg("serve").arg(site.path(folder)).env("HOME", site.home.path());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

fn copy_model(site: &Site, folder: &str) {
    for key in site.s3.keys().iter().filter(|key| key.starts_with("m/")) {
        site.s3.put(&format!("{folder}{}", &key[1..]), site.s3.get(key).unwrap());
    }
}

fn is_cached(site: &Site, folder: &str) -> bool {
    let is_whole = |model: &weightfs::status::ModelStatus| model.bytes > 48 << 20 && model.cached_bytes == model.bytes;
    site.status().models.iter().any(|model| model.name.starts_with(folder) && is_whole(model))
}

fn fetches_no_weights(site: &Site) -> bool {
    site.wait_until_idle();
    site.s3.take_sent() < MIB
}

fn has_habits(site: &Site) -> bool {
    fs::read_dir(site.cache().join("habits-v1")).is_ok_and(|mut files| files.next().is_some())
}

#[test]
fn an_engine_finds_one_format_of_its_weights_waiting() {
    let site = Site::new();
    put_model(&site.s3, 0);
    site.mount(&[]);
    let mut engine = start(&site, "vllm", "m");
    eventually("the model cached", || is_cached(&site, "m"));
    assert!(engine.wait().unwrap().success() && site.s3.take_sent() < 49 * MIB);
}

#[test]
fn a_loader_that_looks_for_one_file_before_the_index_gets_the_whole_model_at_its_first_shard() {
    for is_from_pretrained in [true, false] {
        let site = Site::new();
        put_model(&site.s3, 0);
        site.mount(&[]);
        fs::read(site.path("m/config.json")).unwrap();
        assert!(!is_from_pretrained || !site.path("m/model.safetensors").exists());
        fs::read(site.path("m/model.safetensors.index.json")).unwrap();
        // `from_pretrained` builds its empty model here.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let _shard = fs::File::open(site.path(&shard_name(1))).unwrap();
        if is_from_pretrained {
            eventually("the model cached", || is_cached(&site, "m"));
        } else {
            site.wait_until_idle();
            assert!(site.s3.take_sent() <= 4 * MIB);
        }
    }
}

#[test]
fn another_program_is_learnt_and_unlearnt_across_mounts() {
    let site = Site::new();
    put_model(&site.s3, 0);
    ["second", "third"].iter().for_each(|folder| copy_model(&site, folder));
    site.mount(&[]);
    let mut first = start(&site, "job", "m");
    assert!(fetches_no_weights(&site));
    assert!(first.wait().unwrap().success());
    site.unmount();
    eventually("a habit kept", || has_habits(&site));

    site.mount(&[]);
    site.s3.take_sent();
    fs::read(site.path("second/config.json")).unwrap();
    assert!(fetches_no_weights(&site), "this process is another program");
    fs::write(site.home.path().join("tokenizer-only"), "").unwrap();
    let mut second = start(&site, "job", "second");
    eventually("the model cached", || is_cached(&site, "second"));
    second.wait().unwrap();
    eventually("the habit dropped", || !has_habits(&site));

    site.s3.take_sent();
    let mut third = start(&site, "job", "third");
    assert!(fetches_no_weights(&site));
    third.wait().unwrap();
}

#[test]
fn the_model_mode_starts_at_the_config() {
    let site = Site::new();
    put_model(&site.s3, 0);
    site.mount(&["--prefetch", "model"]);
    fs::read(site.path("m/config.json")).unwrap();
    eventually("the model cached", || is_cached(&site, "m"));
}

#[test]
fn one_process_reading_the_config_says_nothing_of_another() {
    let site = Site::new();
    put_model(&site.s3, 0);
    site.mount(&[]);
    assert!(site.shell("cat m/config.json").output().unwrap().status.success());
    let _open = [1, 2].map(|n| map(site.path(&shard_name(n))));
    site.wait_until_idle();
    assert!(site.s3.take_sent() <= 4 * MIB);
}

#[test]
fn a_config_brings_its_small_companions() {
    let site = Site::new();
    put_model(&site.s3, 0);
    let companions = ["m/tokenizer.json", "m/generation_config.json", "m/merges.txt"];
    companions.iter().chain(&["m/README.md"]).for_each(|key| drop(site.s3.put(key, "{}")));
    site.mount(&[]);
    fs::read(site.path("m/config.json")).unwrap();
    let count = |key: &str| site.s3.count(|request| request.key == key);
    eventually("the companions fetched", || companions.map(count) == [1; 3]);
    site.wait_until_drained();
    companions.iter().for_each(|key| drop(fs::read(site.path(key)).unwrap()));
    assert_eq!((companions.map(count), count("m/README.md")), ([1; 3], 0));
}

#[test]
fn small_files_are_fetched_ahead_of_one_who_reads_them_in_turn() {
    let site = Site::new();
    let files: Vec<_> = (0..40).map(|n| site.s3.put(&format!("{n:02}.json"), random(n, 2000))).collect();
    site.mount(&[]);
    assert!(site.shell("for name in 0*; do cat $name; done").output().unwrap().stdout == files[..10].concat());
    eventually("the rest fetched", || {
        site.s3.count(|request| request.method == "GET" && request.key == "39.json") == 1
    });
    site.wait_until_drained();
    assert!(site.shell("cat *").output().unwrap().stdout == files.concat());
    assert_eq!(site.s3.take_sent(), 40 * 2000);
}

#[test]
fn a_shard_of_a_dataset_brings_no_other() {
    for name in ["train-#-of-00008.parquet", "shard-#-of-00008.npz", "data-#-of-00008.safetensors"] {
        let site = Site::new();
        let key = |number: u64| name.replace('#', &format!("{number:05}"));
        (0..8).for_each(|number| drop(site.s3.put(&key(number), random(number, 5 * MIB))));
        site.mount(&[]);
        fs::read(site.path(&key(1))).unwrap();
        site.wait_until_idle();
        assert_eq!(site.s3.take_sent(), 5 * MIB, "{name}");
    }
}
