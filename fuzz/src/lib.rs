//! The parsers are included by path, so that fuzzing does not build the AWS SDK.

#[path = "../../src/format/mod.rs"]
pub mod format;
#[path = "../../src/text.rs"]
pub mod text;

/// Parses `bytes` as the start and the end of a file, both of its own size and of a large one.
pub fn check_parse(bytes: &[u8]) {
    for size in [bytes.len() as u64, 1 << 40] {
        let mut visit =
            |tensor: format::Tensor<'_>| assert!(tensor.bytes.start <= tensor.bytes.end && tensor.bytes.end <= size);
        if let Err(format::Unparsed::Need(more)) =
            format::parse(&format::Excerpts { size, head: bytes, tail: bytes }, &mut visit)
        {
            let length = more.end - more.start;
            assert!(more.end <= size && length > bytes.len() as u64 && length <= format::MAX_HEADER_SIZE);
        }
    }
}
