//! The one text that a `JSON` value has, which is that of PostgreSQL's `jsonb`.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::conform::plain_number;

/// `None` unless it is JSON that can be kept whole: with no key twice, and no exponent of 400 or more.
pub fn canonical(text: &str) -> Option<String> {
    written(&serde_json::from_str(text).and_then(|UniqueKeys| serde_json::from_str(text)).ok()?)
}

pub fn written(value: &Value) -> Option<String> {
    let mut text = String::new();
    write(value, &mut text).map(|()| text)
}

pub fn in_order(entries: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by(|(a, _), (b, _)| key_order(a, b));
    entries
}

fn key_order(a: &str, b: &str) -> Ordering {
    (a.len(), a).cmp(&(b.len(), b))
}

/// It keeps the decimal places that the digits give it: `1.50e1` is `15.0`.
fn without_exponent(number: &str) -> Option<String> {
    let (plain, (mantissa, exponent)) = (plain_number(number), number.split_once(['e', 'E'])?);
    let places =
        mantissa.split_once('.').map_or(0, |(_, own)| own.len() as i64) - i64::from(exponent.parse::<i16>().ok()?);
    let (sign, unsigned) = plain.split_at(usize::from(plain.starts_with('-')));
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (whole, places) = (whole.trim_start_matches('0'), places.max(0) as usize);
    let (point, zeros) = (if places > 0 { "." } else { "" }, "0".repeat(places.saturating_sub(fraction.len())));
    (!plain.contains(['e', 'E'])).then(|| format!("{sign}{whole:0>1}{point}{fraction}{zeros}"))
}

fn write(value: &Value, text: &mut String) -> Option<()> {
    match value {
        Value::Number(number) => {
            let digits = number.as_str();
            let plain = if digits.contains(['e', 'E']) { &without_exponent(digits)? } else { digits };
            let is_zero = plain.bytes().all(|byte| b"-0.".contains(&byte));
            text.push_str(if is_zero { plain.trim_start_matches('-') } else { plain });
        }
        Value::Array(items) => {
            text.push('[');
            for (place, item) in items.iter().enumerate() {
                text.push_str(if place > 0 { ", " } else { "" });
                write(item, text)?;
            }
            text.push(']');
        }
        Value::Object(entries) => {
            text.push('{');
            for (place, (key, item)) in in_order(entries).into_iter().enumerate() {
                text.extend([if place > 0 { ", " } else { "" }, &serde_json::to_string(key).ok()?, ": "]);
                write(item, text)?;
            }
            text.push('}');
        }
        plain => text.push_str(&plain.to_string()),
    }
    Some(())
}

/// Fails on an object that has a key twice, where `Value` would keep the last.
pub(crate) struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self) = items.next_element()? {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, Self)) = entries.next_entry::<String, Self>()? {
            if let Some(key) = seen.replace(key) {
                return Err(serde::de::Error::custom(format!("it has the key {key:.80} twice")));
            }
        }
        Ok(self)
    }
}
