//! Kubelet sends a socket's path as `:authority`, which the HTTP/2 library refuses. This takes the header out.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_LENGTH: usize = 24;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
/// HTTP/2's default limit on a frame. gRPC's headers are far smaller.
const MAX_HEADERS: usize = 16_384;

pub fn without_authority(client: UnixStream) -> DuplexStream {
    let (server, ours) = tokio::io::duplex(64 << 10);
    tokio::spawn(async move {
        let ((from_client, mut to_client), (mut from_server, to_server)) =
            (client.into_split(), tokio::io::split(ours));
        tokio::select! {
            _ = filter(from_client, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    server
}

async fn filter(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let malformed = || io::Error::from(io::ErrorKind::InvalidData);
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    let (mut decoder, mut encoder) = (loona_hpack::Decoder::new(), loona_hpack::Encoder::new());
    let (mut block, mut ends_stream) = (Vec::new(), 0);
    loop {
        let mut header = [0; 9];
        from.read_exact(&mut header).await?;
        let (kind, flags) = (header[3], header[4]);
        let mut payload = vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
        from.read_exact(&mut payload).await?;
        match kind {
            HEADERS => {
                let padding = if flags & PADDED != 0 { payload.first().copied().unwrap_or(0).into() } else { 0 };
                let start = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
                block = payload.get(start..payload.len().saturating_sub(padding)).ok_or_else(malformed)?.to_vec();
                ends_stream = flags & END_STREAM;
            }
            CONTINUATION if block.len() < MAX_HEADERS => block.append(&mut payload),
            CONTINUATION => return Err(malformed()),
            _ => {
                to.write_all(&[&header[..], &payload].concat()).await?;
                continue;
            }
        }
        if flags & END_HEADERS != 0 {
            let fields = decoder.decode(&block).map_err(|_| malformed())?;
            let kept = encoder.encode(
                fields.iter().filter(|(name, _)| name != b":authority").map(|(name, value)| (&name[..], &value[..])),
            );
            let length = (kept.len() as u32).to_be_bytes();
            to.write_all(&[&length[1..], &[HEADERS, END_HEADERS | ends_stream], &header[5..], &kept].concat()).await?;
        }
    }
}
