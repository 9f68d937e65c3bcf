//! How bytes go up: in parts while they are written, slowly, and across a restart.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use crate::restarts::kill_server;
use crate::support::http::Request;
use crate::support::*;

fn writable() -> Site {
    Site::writable(&["--part-size", "5MiB"])
}

fn is_part(request: &Request) -> bool {
    request.parameter("partNumber").is_some()
}

fn is_completion(request: &Request) -> bool {
    request.method == "POST" && request.parameter("uploadId").is_some()
}

fn parts_sent(site: &Site) -> Vec<String> {
    let state = site.s3.state();
    let sent = state.requests.iter().filter(|request| request.header("x-amz-copy-source").is_none());
    let mut numbers: Vec<String> =
        sent.filter_map(|request| Some(request.parameter("partNumber")?.to_owned())).collect();
    numbers.sort();
    numbers
}

#[test]
fn parts_go_up_while_the_file_is_written_and_those_written_again_are_sent_again() {
    let site = writable();
    let (mut file, mut bytes) = (File::create(site.path("a")).unwrap(), random(1, 22 * MIB));
    file.write_all(&bytes).unwrap();
    eventually("four parts sent", || parts_sent(&site) == ["1", "2", "3", "4"]);
    assert!(site.s3.keys().is_empty());
    file.write_all_at(b"again", 6 << 20).and(file.set_len(17 << 20)).and(close(file)).unwrap();
    bytes[6 * MIB..][..5].copy_from_slice(b"again");
    assert!(site.s3.get("a").unwrap() == bytes[..17 * MIB]);
    assert_eq!(parts_sent(&site), ["1", "2", "2", "3", "4", "4"]);
}

#[test]
fn an_append_sends_only_its_last_part() {
    let site = writable();
    let old = site.s3.put("a", random(1, 16 * MIB));
    assert!(site.shell("echo x >> a").status().unwrap().success());
    assert!(site.s3.get("a").unwrap() == [&old[..], b"x\n"].concat());
    assert_eq!(parts_sent(&site), ["4"]);
}

#[test]
fn early_parts_that_cannot_be_used_are_sent_afresh_and_none_are_left_behind() {
    let site = writable();
    let mishaps: [fn(&Site); 3] = [
        |site| site.s3.state().bucket.uploads.clear(),
        |site| kill_server(site),
        |site| std::fs::rename(site.path("d"), site.path("e")).unwrap(),
    ];
    site.s3.put("d/", "");
    for (case, mishap) in mishaps.into_iter().enumerate() {
        site.s3.state().requests.clear();
        let (mut file, bytes) = (File::create(site.path("d/a")).unwrap(), random(case as u64, 16 * MIB));
        file.write_all(&bytes[..11 * MIB]).unwrap();
        eventually("two parts sent", || site.s3.count(is_part) == 2);
        mishap(&site);
        file.write_all(&bytes[11 * MIB..]).and(close(file)).unwrap();
        assert!(site.s3.get(&site.s3.files()[0]).unwrap() == bytes, "case {case}");
        eventually("no parts left", || site.s3.state().bucket.uploads.is_empty());
    }
}

#[test]
fn a_slow_completion_is_awaited() {
    for fault in [Fault::Delay(25_000), Fault::LateAnswer(60_000)] {
        let site = writable();
        site.s3.fail(move |request| is_completion(request).then_some(fault));
        let bytes = random(1, 6 * MIB);
        save(site.path("a"), &bytes).unwrap();
        assert!(site.s3.get("a").unwrap() == bytes && site.s3.count(is_completion) == 1);
    }
}

#[test]
fn one_limit_on_parts_covers_all_files() {
    let site = writable();
    let most = 24.max(4 * std::thread::available_parallelism().unwrap().get());
    let waiting = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let arrivals = waiting.clone();
    site.s3.fail(move |request| {
        arrivals.lock().extend(is_part(request).then(std::time::Instant::now));
        is_part(request).then_some(Fault::Delay(3000))
    });
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let path = site.path(name);
            scope.spawn(move || {
                let file = File::create(path).unwrap();
                file.set_len((most / 2 * 5 * MIB) as u64).and(close(file)).unwrap();
            });
        }
    });
    let arrivals = waiting.lock();
    assert_eq!(arrivals.len(), most / 2 * 3);
    assert!(arrivals.windows(most + 1).all(|run| (run[most] - run[0]).as_millis() >= 3000));
}

#[test]
fn a_restart_finishes_an_upload_that_nobody_waits_for() {
    if lacks(Need::Resend) {
        return;
    }
    let site = writable();
    let mut command = site.shell("exec 3> a.bin 4<&0; { read line <&4; echo late >&3; } &");
    let mut opener = command.stdin(Stdio::piped()).spawn().unwrap();
    let childs_input = opener.stdin.take();
    opener.wait().unwrap();
    let has_come = site.s3.fail_once(Fault::Silence, |request| request.method == "PUT");
    drop(childs_input);
    has_come.recv().unwrap();
    kill_server(&site);
    eventually("the upload finished", || site.s3.get("a.bin").is_some_and(|bytes| bytes == "late\n"));
    assert!(site.status().failed_saves.is_empty());
}
