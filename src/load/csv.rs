//! CSV records. The `csv` crate does not say whether a field was quoted, which tells empty text from NULL, and it lets
//! an open quote swallow the rest of a file.

use std::io::BufRead;

use asofdb_catalog::model::limits::Limits;
use clap::ValueEnum;

use super::input::unreadable;
use super::{COLUMNS_MAX, Result};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Quoting {
    /// Quotes enclose a field, and a quote within them is written twice
    Csv,
    /// A quote is part of the text
    None,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Cell {
    pub text: String,
    pub is_quoted: bool,
}

#[derive(Clone)]
pub(super) struct Record {
    pub line: u64,
    pub cells: Vec<Cell>,
}

impl Record {
    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.text.trim().is_empty()).count()
    }

    /// The number of fields up to the last that is filled.
    pub(super) fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.text.trim().is_empty()).map_or(0, |last| last + 1)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    Plain,
    Quoted,
    /// After a quote within quotes, which closes them unless another follows.
    Closing,
    Closed,
}

pub(super) struct Records {
    input: Box<dyn BufRead + Send>,
    delimiter: u8,
    quoting: Quoting,
    line: u64,
    was_return: bool,
}

impl Records {
    /// `input` is UTF-8.
    pub(super) fn new(
        mut input: Box<dyn BufRead + Send>,
        delimiter: u8,
        quoting: Quoting,
        lines_above: u64,
    ) -> Result<Self> {
        let (mut line, mut was_return) = (1, false);
        // By the byte, since a title may have a quote that it never closes.
        while line <= lines_above
            && let Some(byte) = input.fill_buf().map_err(unreadable)?.first().copied()
        {
            line += u64::from(byte == b'\r' || (byte == b'\n' && !was_return));
            was_return = byte == b'\r';
            input.consume(1);
        }
        Ok(Self { input, delimiter, quoting, line, was_return })
    }

    pub(super) fn next(&mut self) -> Result<Option<Record>> {
        let (line, mut cells, mut text, mut state, mut bytes) = (self.line, Vec::new(), Vec::new(), State::Start, 0);
        let end_cell = |text: &mut Vec<u8>, state: State| {
            let text = String::from_utf8(std::mem::take(text)).unwrap_or_default();
            Cell { text, is_quoted: matches!(state, State::Closing | State::Closed) }
        };
        loop {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            if buffer.is_empty() {
                // DOS ends a file with this.
                text.pop_if(|last| *last == 0x1a && state == State::Plain);
                if state == State::Quoted {
                    return Err(format!("line {line} opens a quote that is never closed. If the file is whole, and its quotes are part of the text, give --quoting none.").into());
                }
                cells.push(end_cell(&mut text, state));
                return Ok((bytes > 0).then_some(Record { line, cells }));
            }
            let (mut used, mut is_done) = (0, false);
            for byte in buffer.iter().copied() {
                let is_second_half = std::mem::replace(&mut self.was_return, byte == b'\r') && byte == b'\n';
                (used, self.line) = (used + 1, self.line + u64::from(matches!(byte, b'\r' | b'\n') && !is_second_half));
                if is_second_half && state != State::Quoted {
                    continue;
                }
                bytes += 1;
                match (state, byte) {
                    (State::Quoted, b'"') => state = State::Closing,
                    (State::Quoted, _) | (State::Closing, b'"') => {
                        text.push(byte);
                        state = State::Quoted;
                    }
                    _ if byte == self.delimiter || byte == b'\r' || byte == b'\n' => {
                        cells.push(end_cell(&mut text, std::mem::replace(&mut state, State::Start)));
                        is_done = byte != self.delimiter;
                    }
                    (State::Start, b'"') if self.quoting == Quoting::Csv => (state, text) = (State::Quoted, Vec::new()),
                    (State::Start, b' ') => text.push(byte),
                    (_, 0) => {
                        return Err(format!(
                            "line {} has a zero byte, so the file is damaged or is not text. If it is UTF-16, give --encoding utf-16le.",
                            self.line
                        )
                        .into());
                    }
                    (State::Start | State::Plain, _) => {
                        text.push(byte);
                        state = State::Plain;
                    }
                    (_, b' ') => state = State::Closed,
                    _ => {
                        return Err(format!(
                            "line {line} has text after a closing quote. A quote within quotes is written twice. If quotes are part of the text, give --quoting none."
                        )
                        .into());
                    }
                }
                if is_done {
                    break;
                }
            }
            self.input.consume(used);
            if bytes > Limits::ROW_BYTES_MAX || cells.len() > COLUMNS_MAX * 2 {
                return Err(format!("line {line} has more than {} bytes or {COLUMNS_MAX} columns, or opens a quote that is never closed.", Limits::ROW_BYTES_MAX).into());
            }
            if is_done {
                return Ok(Some(Record { line, cells }));
            }
        }
    }
}
