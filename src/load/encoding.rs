//! Gives a file's text as UTF-8. The character set is never guessed, since most bytes are valid in many of them.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use super::input::Input;
use super::{Reading, Result};

const BUFFER_BYTES: usize = 64 << 10;

/// That of a byte-order mark, else that of `--encoding`, else UTF-8.
pub(super) fn of(input: &Input, reading: &Reading) -> Result<&'static Encoding> {
    Ok(Encoding::for_bom(&input.start(3)?).map(|(encoding, _)| encoding).or(reading.encoding).unwrap_or(UTF_8))
}

struct Decoding {
    input: Box<dyn BufRead + Send>,
    decoder: Decoder,
    line: usize,
    is_done: bool,
}

/// Without any byte-order mark. Bytes that are not of `encoding` are an error, and never a replacement character.
pub(super) fn decoded(input: &Input, encoding: &'static Encoding) -> Box<dyn BufRead + Send> {
    let decoding = Decoding { input: input.read(), decoder: encoding.new_decoder(), line: 1, is_done: false };
    Box::new(BufReader::with_capacity(BUFFER_BYTES, decoding))
}

impl Read for Decoding {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.is_done {
            let bytes = self.input.fill_buf()?;
            let is_last = bytes.is_empty();
            let (outcome, read, written) = self.decoder.decode_to_utf8_without_replacement(bytes, buffer, is_last);
            self.input.consume(read);
            self.line += buffer[..written].iter().filter(|byte| **byte == b'\n').count();
            if let DecoderResult::Malformed(..) = outcome {
                return Err(io::Error::other(format!(
                    "line {} is not {}. Name the file's character set, as in --encoding windows-1252, or save it as UTF-8",
                    self.line,
                    self.decoder.encoding().name()
                )));
            }
            self.is_done = is_last;
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}
