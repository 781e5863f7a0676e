//! Copying one body, and not a byte beyond it.

use httparse::{EMPTY_HEADER, Status};

use super::fields::{self, Framing, MAX_FIELDS};
use crate::{Fault, Parsed, Stream, pump::copy};

const BAD_CHUNK: &str = "a malformed chunk";

/// An unstated body is an empty one here.
pub async fn forward(from: &Stream, to: &Stream, framing: Framing) -> Result<(), Fault> {
    match framing {
        Framing::Unstated => Ok(()),
        Framing::Length(length) => copy_exactly(from, to, length).await,
        Framing::Chunked => copy_chunks(from, to).await,
    }
}

async fn copy_exactly(from: &Stream, to: &Stream, length: u64) -> Result<(), Fault> {
    if copy(from, to, length).await? < length {
        return Err(Fault::Ended(from.end));
    }
    Ok(())
}

/// Sizes are written anew, with no extensions, so the next reader frames them as we did.
async fn copy_chunks(from: &Stream, to: &Stream) -> Result<(), Fault> {
    while let size @ 1.. = from.read(parse_size).await? {
        to.write_all(format!("{size:x}\r\n").as_bytes()).await?;
        copy_exactly(from, to, size).await?;
        from.read(parse_line_end).await?;
        to.write_all(b"\r\n").await?;
    }
    let trailers = from.read(parse_trailers).await?;
    to.write_all(&[b"0\r\n", &trailers[..], b"\r\n"].concat())
        .await
}

pub fn parse_size(bytes: &[u8]) -> Parsed<u64> {
    if bytes.first().is_some_and(|it| !it.is_ascii_hexdigit()) {
        return Err(BAD_CHUNK);
    }
    match httparse::parse_chunk_size(bytes) {
        Ok(Status::Partial) => Ok(None),
        // A reader with signed sizes would take a larger one for less.
        Ok(Status::Complete((length, size))) if i64::try_from(size).is_ok() => {
            Ok(Some((size, length)))
        }
        _ => Err(BAD_CHUNK),
    }
}

fn parse_line_end(bytes: &[u8]) -> Parsed<()> {
    match bytes {
        [] | [b'\r'] => Ok(None),
        [b'\r', b'\n', ..] => Ok(Some(((), 2))),
        _ => Err(BAD_CHUNK),
    }
}

pub fn parse_trailers(bytes: &[u8]) -> Parsed<Vec<u8>> {
    let mut room = [EMPTY_HEADER; MAX_FIELDS];
    match httparse::parse_headers(bytes, &mut room).map_err(|_| BAD_CHUNK)? {
        Status::Complete((length, trailers)) => Ok(Some((fields::write_theirs(trailers), length))),
        Status::Partial => Ok(None),
    }
}
