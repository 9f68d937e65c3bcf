//! What is published of a file whose writer never closes it.

use std::fs::File;
use std::io::Write;

use crate::support::*;

#[test]
fn a_killed_writers_log_is_published_and_its_half_checkpoint_is_only_listed() {
    let site = Site::writable(&[]);
    for key in ["train.log", "records", "config.json", "last.ckpt"] {
        site.s3.put(key, "old\n");
    }
    for (script, key, expected) in [
        ("exec > train.log; printf 'new\\0'", "train.log", Some("new\0")),
        ("exec >> records; printf '\\0'", "records", Some("old\n\0")),
        ("exec > metrics.csv; echo 1,2", "metrics.csv", Some("1,2\n")),
        ("exec > config.json; echo '{'", "config.json", Some("old\n")),
        ("exec >> last.ckpt; echo half", "last.ckpt", Some("old\n")),
        ("exec > state; printf 'PK\\3\\4'", "state", None),
        ("exec > new.safetensors; echo text", "new.safetensors", None),
    ] {
        site.shell(&format!("{script}; kill -9 $$")).status().unwrap();
        assert_eq!(site.s3.get(key).map(|bytes| text(&bytes)).as_deref(), expected, "{script}");
    }
    let mut listed: Vec<String> = site.status().failed_saves.into_iter().map(|save| save.url).collect();
    listed.sort();
    assert_eq!(
        listed,
        ["config.json", "last.ckpt", "new.safetensors", "state"].map(|key| format!("s3://models/{key}"))
    );
}

#[test]
fn an_open_log_is_published_while_it_grows_and_a_checkpoint_is_not() {
    let site = Site::writable(&[]);
    let mut log = File::create(site.path("out")).unwrap();
    let mut checkpoint = File::create(site.path("model.pt")).unwrap();
    log.write_all(b"step 1\n").and(checkpoint.write_all(b"half")).unwrap();
    let has_come = site.s3.fail_once(Fault::Delay(1500), |request| request.method == "PUT");
    has_come.recv_timeout(std::time::Duration::from_secs(30)).unwrap();
    log.write_all(b"step 2\n").unwrap();
    assert!(site.s3.keys().is_empty(), "the write waited for the upload");
    eventually("the log published", || site.s3.get("out").is_some());
    assert_eq!((site.s3.keys(), site.s3.get("out").unwrap()), (vec!["out".into()], "step 1\n".into()));
    close(log).unwrap();
    assert_eq!(site.s3.get("out").unwrap(), "step 1\nstep 2\n");
}

#[test]
fn a_log_whose_upload_failed_is_tried_again_at_its_close() {
    let site = Site::writable(&[]);
    let mut log = File::create(site.path("a.log")).unwrap();
    site.s3.fail(|request| (request.method == "PUT").then_some(Fault::Status(403)));
    assert!(log.write_all(b"one ").and_then(|()| log.sync_all()).is_err());
    site.s3.heal();
    log.write_all(b"two").and(close(log)).unwrap();
    site.wait_until_saved();
    assert!(site.s3.get("a.log").unwrap() == "one two" && site.status().failed_saves.is_empty());
}

#[test]
fn a_log_stays_one_through_kills_of_the_serving_process() {
    if lacks(Need::Resend) {
        return;
    }
    let site = Site::writable(&[]);
    let mut writer = site.shell("exec > a.log; n=0; while echo $n; do n=$((n+1)); done").spawn().unwrap();
    for _ in 0..30 {
        std::thread::sleep(std::time::Duration::from_millis(20));
        crate::restarts::kill_server(&site);
    }
    writer.kill().and_then(|()| writer.wait()).unwrap();
    let log = text(&site.s3.get("a.log").unwrap());
    assert!(log.len() > 99 && log.lines().enumerate().all(|(number, line)| line == number.to_string()));
}
