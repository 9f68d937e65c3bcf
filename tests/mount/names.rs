use std::fs;

use nix::errno::Errno;

use crate::support::*;

#[test]
fn odd_keys_are_shown_or_hidden_one_by_one() {
    let site = Site::new();
    let longest = "x".repeat(255);
    let shown = ["a b", "a+b", "100%", "%41", "#?&=", "new\nline", "模型", "tab\t<&>", "-rf", "...", &longest];
    for name in shown {
        site.s3.put(&format!("d/{name}"), name.to_owned());
    }
    for key in [
        "d/",
        "d//hidden",
        "d/./hidden",
        "d/../hidden",
        "d/.",
        "/hidden",
        &format!("d/{longest}x"),
        "d/both",
        "d/both/inner",
        "d/marked/",
    ] {
        site.s3.put(key, "");
    }
    site.mount(&[]);
    let mut expected = [&shown[..], &["both", "marked"]].concat();
    expected.sort();
    assert_eq!(
        (names(site.path("d")), names(&site.root)),
        (expected.iter().map(|name| name.to_string()).collect(), vec!["d".to_owned()])
    );
    for name in shown {
        assert_eq!(fs::read_to_string(site.path("d").join(name)).unwrap(), name);
    }
    assert_eq!((names(site.path("d/both")), names(site.path("d/marked"))), (vec!["inner".to_owned()], vec![]));
    assert_eq!(errno(fs::metadata(site.path(&format!("d/{longest}x")))), Some(Errno::ENAMETOOLONG));
}

#[test]
fn a_directory_of_100000_keys_is_listed_whole_but_not_for_one_lookup() {
    let site = Site::new();
    (0..100_000).for_each(|n| drop(site.s3.put(&format!("{n:06}"), "x")));
    site.mount(&[]);
    assert_eq!(fs::read(site.path("099999")).unwrap(), b"x");
    assert_eq!(errno(fs::metadata(site.path("100000"))), Some(Errno::ENOENT));
    assert!(site.s3.state().requests.len() < 12);
    assert!(names(&site.root).into_iter().eq((0..100_000).map(|n| format!("{n:06}"))));
}

#[test]
fn no_request_leaves_the_prefix() {
    let site = Site::new();
    for key in ["team/a/x", "team2/x", "team", "other"] {
        site.s3.put(key, "x");
    }
    site.mount(&["--prefix", "team/", "--writable"]);
    assert_eq!(names(&site.root), ["a"]);
    fs::rename(site.path("a"), site.path("b")).unwrap();
    assert_eq!(fs::read(site.path("b/x")).unwrap(), b"x");
    assert!(
        site.s3
            .state()
            .requests
            .iter()
            .all(|request| request.parameter("prefix").unwrap_or(&request.key).starts_with("team/"))
    );
}

#[test]
fn with_no_right_to_list_known_paths_open() {
    let site = Site::new();
    site.s3.put("a/b/c", "found");
    site.s3.quirks().denies_listing = true;
    let output = site.run(&["mount", "models", "{}"]);
    assert!(output.status.success() && text(&output.stderr).contains("warning: listing"));
    assert_eq!(fs::read(site.path("a/b/c")).unwrap(), b"found");
    assert!(site.path("a/unknown").is_dir());
    assert_eq!(errno(fs::read_dir(site.path("a")).unwrap().next().unwrap()), Some(Errno::EACCES));
}

#[test]
fn denied_and_archived_objects_fail_at_open_with_eacces() {
    let site = Site::new();
    ["denied", "archived"].iter().for_each(|key| drop(site.s3.put(key, "x")));
    site.s3.quirks().denied = vec!["denied"];
    site.s3.quirks().archived = vec!["archived"];
    site.mount(&[]);
    assert_eq!(["denied", "archived"].map(|key| errno(fs::File::open(site.path(key)))), [Some(Errno::EACCES); 2]);
    assert!(site.log().contains("InvalidObjectState"));
}

#[test]
fn a_stat_of_a_folder_does_not_hide_what_is_uploaded_before_the_first_look_inside() {
    let site = Site::new();
    site.s3.put("d/old", "x");
    site.mount(&[]);
    for (folder, key) in [("", "new"), ("d", "d/new")] {
        assert!(site.path(folder).is_dir());
        site.s3.put(key, "y");
        assert_eq!(fs::read(site.path(key)).unwrap(), b"y");
    }
}
