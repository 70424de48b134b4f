//! A field in the text format of PostgreSQL's `COPY`.

use std::borrow::Cow;

/// Each letter after a backslash, and the byte that it stands for.
const ESCAPES: [(u8, u8); 6] = [(b'b', 0x08), (b'f', 0x0c), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'v', 0x0b)];

pub(crate) fn unescaped(field: &[u8]) -> Cow<'_, [u8]> {
    if !field.contains(&b'\\') {
        return field.into();
    }
    let (mut text, mut rest) = (Vec::with_capacity(field.len()), field);
    loop {
        let (byte, used) = match rest {
            [] => return text.into(),
            [b'\\', b'x', digits @ ..] if let Some((byte, count)) = number(digits, 16, 2) => (byte, 2 + count),
            [b'\\', digits @ ..] if let Some((byte, count)) = number(digits, 8, 3) => (byte, 1 + count),
            [b'\\', letter, ..] => {
                (ESCAPES.iter().find(|(own, _)| own == letter).map_or(*letter, |(_, byte)| *byte), 2)
            }
            [byte, ..] => (*byte, 1),
        };
        text.push(byte);
        rest = &rest[used..];
    }
}

/// The byte that the first digits give, and how many they are.
fn number(digits: &[u8], radix: u32, count_max: usize) -> Option<(u8, usize)> {
    let digits = digits.iter().take(count_max).map_while(|digit| char::from(*digit).to_digit(radix));
    let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
    (count > 0).then_some((value as u8, count))
}

pub(crate) fn escape(field: &[u8], delimiter: u8, out: &mut Vec<u8>) {
    for byte in field {
        match ESCAPES.iter().find(|(_, own)| own == byte) {
            Some((letter, _)) => out.extend([b'\\', *letter]),
            None if [b'\\', delimiter].contains(byte) => out.extend([b'\\', *byte]),
            None => out.push(*byte),
        }
    }
}
