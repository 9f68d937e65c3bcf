use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::demo::checkpoint;

type Found = Vec<(String, Range<u64>)>;

/// Gives the parser only what it asks for.
fn parse_whole(bytes: &[u8]) -> Result<(Format, Found), Unparsed> {
    let (mut head, mut tail, mut found) = (0, 0, Vec::new());
    loop {
        let file = Excerpts { size: bytes.len() as u64, head: &bytes[..head], tail: &bytes[bytes.len() - tail..] };
        match parse(&file, &mut |tensor| found.push((tensor.name.to_owned(), tensor.bytes))) {
            Err(Unparsed::Need(range)) if range.start == 0 && range.end as usize > head => head = range.end as usize,
            Err(Unparsed::Need(range)) => {
                assert!(bytes.len() - range.start as usize > tail && found.is_empty(), "it asked for what it has");
                tail = bytes.len() - range.start as usize;
            }
            outcome => return outcome.map(|layout| (layout.format, found)),
        }
    }
}

fn gguf(tensors: &[(String, u64)]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &(tensors.len() as u64).to_le_bytes(), &1u64.to_le_bytes()].concat();
    bytes.extend(
        [string("tokens"), vec![9, 0, 0, 0, 8, 0, 0, 0], 2u64.to_le_bytes().into(), string("a"), string("b")].concat(),
    );
    let mut offset = 0u64;
    for (name, size) in tensors {
        bytes.extend(
            [&string(name)[..], &[1, 0, 0, 0], &size.to_le_bytes(), &[24, 0, 0, 0], &offset.to_le_bytes()].concat(),
        );
        offset += size.next_multiple_of(32);
    }
    bytes.resize(bytes.len().next_multiple_of(32) + offset as usize, 0);
    bytes
}

fn zip(tensors: &[(String, u64)]) -> Vec<u8> {
    let (mut bytes, mut directory) = (Vec::new(), Vec::new());
    let entries = tensors.iter().map(|(name, size)| (format!("m/data/{name}"), *size));
    for (name, size) in [("m/data.pkl".to_owned(), 9)].into_iter().chain(entries) {
        let lengths = [&(name.len() as u16).to_le_bytes()[..], &[12, 0, 0, 0]].concat();
        let sizes = [(size as u32).to_le_bytes(); 2].concat();
        let zip64_offset = [&[1, 0, 8, 0][..], &(bytes.len() as u64).to_le_bytes()].concat();
        directory.extend(
            [&b"PK\x01\x02"[..], &[0; 16], &sizes, &lengths, &[0; 8], &[255; 4], name.as_bytes(), &zip64_offset]
                .concat(),
        );
        bytes.extend([&b"PK\x03\x04"[..], &[0; 26], name.as_bytes(), &vec![0; size as usize]].concat());
    }
    [&bytes[..], &directory, b"PK\x05\x06", &[0; 12], &(bytes.len() as u32).to_le_bytes(), &[0; 2]].concat()
}

fn tensors() -> impl Strategy<Value = Vec<(String, u64)>> {
    prop::collection::btree_map("[a-z0-9.\"\\\\é]{1,12}", 0..300u64, 1..8).prop_map(|map| map.into_iter().collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_tensor_is_found_with_its_size(tensors in tensors()) {
        for (format, bytes) in [(Format::Safetensors, checkpoint::safetensors(&tensors, 0)), (Format::Gguf, gguf(&tensors))] {
            let (recognised, found) = parse_whole(&bytes).unwrap();
            let sizes: Vec<_> = found.into_iter().map(|(name, range)| (name, range.end - range.start)).collect();
            prop_assert_eq!((recognised, &sizes), (format, &tensors));
        }
        let bytes = zip(&tensors);
        let (_, found) = parse_whole(&bytes).unwrap();
        prop_assert_eq!(found.len(), tensors.len());
        prop_assert!(found.iter().all(|(_, range)| bytes[range.start as usize..].starts_with(b"PK\x03\x04")));
    }

    #[test]
    fn a_damaged_file_yields_nothing_outside_itself(
        tensors in tensors(),
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..6),
        cut in any::<Option<prop::sample::Index>>(),
    ) {
        for mut bytes in [checkpoint::safetensors(&tensors, 0), gguf(&tensors), zip(&tensors)] {
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            let found = parse_whole(&bytes).map(|parsed| parsed.1).unwrap_or_default();
            prop_assert!(found.iter().all(|(_, range)| range.start <= range.end && range.end <= bytes.len() as u64));
        }
    }

    #[test]
    fn an_index_names_nothing_outside_its_directory(name in "[./a]{0,7}") {
        let shards = index_shards(format!("\u{feff}{{\"weight_map\":{{\"t\":\"{name}\"}}}}").as_bytes()).unwrap_or_default();
        prop_assert_eq!(shards.is_empty(), name.trim_start_matches("./").split('/').any(|part| ["", ".", ".."].contains(&part)));
    }
}

#[test]
fn shard_names_lead_to_their_set() {
    let paths = |path| shard_set(path).map(|set| set.paths());
    assert_eq!(
        paths("m/a.fp16-00002-of-00002.gguf").unwrap(),
        ["m/a.fp16-00001-of-00002.gguf", "m/a.fp16-00002-of-00002.gguf"]
    );
    assert_eq!(paths("a-10-of-10.bin").unwrap()[0], "a-1-of-10.bin");
    assert_eq!(
        ["a-3-of-2.bin", "1-of-2/a.bin", "best-of-2.bin", "a-1-of-99999999.bin"].map(paths),
        [None, None, None, None]
    );
}

#[test]
fn one_weight_format_is_chosen_in_each_folder() {
    let chosen = |paths: &[&'static str]| -> Vec<_> {
        paths.iter().zip(choose_weights(paths)).filter(|p| p.1).map(|p| *p.0).collect()
    };
    let hub = [
        "config.json",
        "model.safetensors",
        "consolidated.safetensors",
        "pytorch_model.bin",
        "original/params.json",
        "onnx/model.onnx",
    ];
    assert_eq!(chosen(&hub), hub[..2]);
    let pipeline = [
        "model_index.json",
        "unet/w.safetensors",
        "vae/w.fp16.bin",
        "unet/w.fp16.safetensors",
        "unet/w.bin",
        "all.safetensors",
    ];
    assert_eq!(chosen(&pipeline), pipeline[..3]);
}
