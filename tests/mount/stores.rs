use std::fs;

use crate::support::bucket::{Etags, Quirks};
use crate::support::*;

#[test]
fn stores_with_quirks_are_read_and_written() {
    let quirks = [
        Quirks { etags: Etags::Missing, ..Quirks::default() },
        Quirks { etags: Etags::Weak, rejects_write_conditions: true, ..Quirks::default() },
        Quirks { ignores_range: true, ..Quirks::default() },
        Quirks { empty_pages: true, ..Quirks::default() },
        Quirks { rejects_crc: true, ..Quirks::default() },
        Quirks { rejects_crc: true, rejects_write_conditions: true, ..Quirks::default() },
        Quirks { compares_bare_etags: true, ..Quirks::default() },
        Quirks { has_plain_uploads: true, ..Quirks::default() },
        Quirks { unzipped: Some("another length"), ..Quirks::default() },
        Quirks { region: Some("eu-west-3"), ..Quirks::default() },
    ];
    for (case, quirks) in quirks.into_iter().enumerate() {
        let site = Site::new();
        *site.s3.quirks() = quirks;
        let bytes = site.s3.put("d/a", random(1, 6 * MIB + 1));
        site.mount(&["--writable", "--part-size", "5MiB"]);
        assert!(fs::read(site.path("d/a")).unwrap() == bytes, "case {case}");
        for (key, size) in [("d/a", 10), ("d/b", bytes.len())] {
            save(site.path(key), &bytes[..size]).unwrap();
            assert!(
                site.s3.get(key).unwrap() == bytes[..size] && fs::read(site.path(key)).unwrap() == bytes[..size],
                "case {case}"
            );
        }
        assert!(site.s3.state().bucket.uploads.is_empty());
    }
}

#[test]
fn a_private_ca_is_trusted_only_when_named() {
    let (s3, certificate) = S3::start_tls("127.0.0.1", 2999);
    let mut site = Site::with(s3);
    let (bundle, junk) = (site.home.path().join("ca.pem"), site.home.path().join("junk.pem"));
    fs::write(&bundle, certificate).unwrap();
    fs::write(&junk, "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n").unwrap();
    site.s3.put("a", "secret");
    assert!(site.refuse(&["mount", "models", "{}"]).contains("--ca-bundle"));
    assert!(site.refuse(&["mount", "models", "{}", "--ca-bundle", junk.to_str().unwrap()]).contains("PEM"));
    site.mount(&["--ca-bundle", bundle.to_str().unwrap()]);
    site.unmount();
    site.environment.push(("AWS_CA_BUNDLE", bundle.to_str().unwrap().into()));
    site.mount(&[]);
    assert_eq!(fs::read(site.path("a")).unwrap(), b"secret");
}

#[test]
fn the_proxy_variables_are_followed() {
    let mut site = Site::new();
    let direct = S3::start();
    site.s3.put("a", "by proxy");
    direct.put("a", "direct");
    site.environment.push(("HTTP_PROXY", site.s3.url.clone()));
    for expected in ["by proxy", "direct"] {
        site.mount(&["--endpoint-url", &direct.url]);
        assert_eq!(fs::read_to_string(site.path("a")).unwrap(), expected);
        site.unmount();
        site.environment.push(("NO_PROXY", "127.0.0.1".into()));
    }
}

#[test]
fn keys_that_are_rotated_in_their_file_are_picked_up_when_the_old_ones_are_refused() {
    let mut site = Site::new();
    let file = site.home.path().join("credentials");
    let rotate = |s3: &S3, key| {
        fs::write(&file, format!("[fleet]\naws_access_key_id={key}\naws_secret_access_key=never-log-this\n")).unwrap();
        s3.quirks().only_key = Some(key);
    };
    site.environment.push(("AWS_SHARED_CREDENTIALS_FILE", file.to_str().unwrap().into()));
    site.environment.push(("WEIGHTFS_LOG", "trace".into()));
    let bytes = site.s3.put("a", random(1, 8 * MIB));
    rotate(&site.s3, "first");
    site.mount(&["--profile", "fleet", "--prefetch", "off"]);
    let mapping = map(site.path("a"));
    rotate(&site.s3, "second");
    assert!(mapping[..] == bytes);
}

#[test]
fn mountpoints_request_settings_reach_the_store() {
    let site = Site::new();
    let flags = "--allow-overwrite --requester-pays --expected-bucket-owner 111122223333 --sse aws:kms --sse-kms-key-id k \
        --storage-class STANDARD_IA --force-path-style --metadata-ttl minimal --file-mode 0640";
    site.mount(&flags.split_whitespace().collect::<Vec<_>>());
    save(site.path("a"), b"x").unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&site.path("a").metadata().unwrap()) & 0o777, 0o640);
    let requests = site.s3.state().requests.clone();
    for request in &requests {
        assert_eq!(
            ["x-amz-request-payer", "x-amz-expected-bucket-owner"].map(|name| request.header(name).unwrap()),
            ["requester", "111122223333"]
        );
    }
    let put = requests.iter().find(|request| request.method == "PUT").unwrap();
    let names = ["x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id", "x-amz-storage-class"];
    assert_eq!(names.map(|name| put.header(name).unwrap()), ["aws:kms", "k", "STANDARD_IA"]);
}

#[test]
fn a_cap_on_throughput_holds_the_prefetch_back() {
    let site = Site::new();
    let size = site.s3.put("a.bin", random(1, 40 * MIB)).len() as u64;
    // That is 10 MB/s.
    site.mount(&["--maximum-throughput-gbps", "0.08", "--prefetch", "model", "--no-passthrough"]);
    let (start, _open) = (std::time::Instant::now(), fs::File::open(site.path("a.bin")).unwrap());
    eventually("all fetched", || {
        let fetched = site.status().counters.fetched_bytes;
        // The first block is a reader's, and each request is paid for after it has gone.
        assert!(fetched as f64 <= 10e6 * start.elapsed().as_secs_f64() + (4 * MIB) as f64, "{fetched}");
        fetched >= size
    });
}
