//! Reads a schema's text, and writes its canonical form on the way.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::TimeUnit::{Microsecond, Millisecond, Nanosecond};
use serde_json::Value;

use super::columns::default_value;
use super::schema::{AvroSchema, Enum, Field, Logical, Name, Record, Type};
use crate::model::error::{Error, Result};

const TEXT_BYTES_MAX: usize = 1 << 20;
/// Each use of a named type counts with all that is in it, since later steps walk through each.
const TYPES_MAX: usize = 20_000;
const DEPTH_MAX: usize = 40;
const PRIMITIVES: [(&str, Type); 8] = [
    ("null", Type::Null),
    ("boolean", Type::Boolean),
    ("int", Type::Int),
    ("long", Type::Long),
    ("float", Type::Float),
    ("double", Type::Double),
    ("bytes", Type::Bytes),
    ("string", Type::String),
];

impl AvroSchema {
    pub fn parse(text: &str) -> Result<Self> {
        let read = || {
            if text.len() > TEXT_BYTES_MAX {
                return Err(format!("it has more than {TEXT_BYTES_MAX} bytes"));
            }
            let json: Value = serde_json::from_str(text).map_err(|cause| format!("it is not JSON: {cause}"))?;
            let mut parser = Parser::default();
            let root = parser.kind(&json, "", 0)?;
            Ok(Self {
                text: text.to_owned(),
                fingerprint: fingerprint(&parser.canonical),
                canonical: parser.canonical,
                json,
                root,
            })
        };
        read().map_err(|problem| Error::invalid(format!("The Avro schema is not valid: {problem}.")))
    }
}

fn fingerprint(canonical: &str) -> i64 {
    const EMPTY: u64 = 0xc15d_213a_a4d7_a795;
    let shift = |sum: u64, _| (sum >> 1) ^ (EMPTY & (sum & 1).wrapping_neg());
    canonical.bytes().fold(EMPTY, |sum, byte| (0..8).fold(sum ^ u64::from(byte), shift)) as i64
}

#[derive(Default)]
struct Parser {
    canonical: String,
    /// With how many types each holds, and how deep they nest.
    named: HashMap<String, (Type, usize, usize)>,
    count: usize,
    deepest: usize,
}

fn text<'a>(json: &'a Value, key: &str) -> Result<&'a str, String> {
    json[key].as_str().ok_or_else(|| format!("a type or a field lacks \"{key}\" as text"))
}

fn texts(json: &Value, key: &str) -> Result<Vec<String>, String> {
    let Some(list) = json.get(key) else { return Ok(Vec::new()) };
    let all = list.as_array().and_then(|list| list.iter().map(|item| item.as_str().map(str::to_owned)).collect());
    all.ok_or_else(|| format!("\"{key}\" must be a list of texts"))
}

fn check_names<'a>(names: impl Iterator<Item = &'a str>, may_repeat: bool) -> Result<(), String> {
    let mut seen = HashSet::new();
    for name in names {
        if name.starts_with(|c: char| c.is_ascii_digit())
            || name.is_empty()
            || !name.chars().all(|c| c.is_alphanumeric() || c == '_')
        {
            return Err(format!("'{name}' is not a name: use letters, digits and _"));
        }
        if !seen.insert(name) && !may_repeat {
            return Err(format!("'{name}' is there twice"));
        }
    }
    Ok(())
}

fn in_namespace(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}

/// The specification has a reader ignore one that is unknown or does not fit.
fn logical(json: &Value, kind: Type) -> Type {
    let number = |key: &str| json[key].as_u64().and_then(|number| u32::try_from(number).ok());
    let timestamp = |name: &str, unit| Logical::Timestamp { unit, is_local: name.starts_with("local-") };
    let logical = match (json["logicalType"].as_str().unwrap_or_default(), &kind) {
        ("decimal", Type::Bytes | Type::Fixed(..)) => match (number("precision"), number("scale").unwrap_or(0)) {
            (Some(precision @ 1..), scale) if scale <= precision => Logical::Decimal { precision, scale },
            _ => return kind,
        },
        ("uuid", Type::String | Type::Fixed(_, 16)) => Logical::Uuid,
        ("date", Type::Int) => Logical::Date,
        ("time-millis", Type::Int) => Logical::Time(Millisecond),
        ("time-micros", Type::Long) => Logical::Time(Microsecond),
        (name, Type::Long) => match name.trim_start_matches("local-") {
            "timestamp-millis" => timestamp(name, Millisecond),
            "timestamp-micros" => timestamp(name, Microsecond),
            "timestamp-nanos" => timestamp(name, Nanosecond),
            _ => return kind,
        },
        _ => return kind,
    };
    Type::Logical(logical, Arc::new(kind))
}

impl Parser {
    fn add(&mut self, count: usize, depth: usize) -> Result<(), String> {
        (self.count, self.deepest) = (self.count + count, self.deepest.max(depth));
        match self.count <= TYPES_MAX && depth <= DEPTH_MAX {
            true => Ok(()),
            false => Err(format!("it has more than {TYPES_MAX} types, or nests more than {DEPTH_MAX} deep")),
        }
    }

    fn kind(&mut self, json: &Value, namespace: &str, depth: usize) -> Result<Type, String> {
        self.add(1, depth)?;
        let name = match json {
            Value::Array(branches) => return self.union(branches, namespace, depth),
            Value::String(name) => name,
            Value::Object(_) if !json["type"].is_string() && !json["type"].is_null() => {
                return self.kind(&json["type"], namespace, depth + 1);
            }
            _ => text(json, "type")?,
        };
        if let Some((_, kind)) = PRIMITIVES.into_iter().find(|(known, _)| *known == name) {
            self.canonical += &format!("\"{name}\"");
            return Ok(logical(json, kind));
        }
        match name {
            "record" | "error" | "enum" | "fixed" if json.is_object() => self.definition(json, name, namespace, depth),
            "array" | "map" if json.is_object() => {
                let key = if name == "map" { "values" } else { "items" };
                self.canonical += &format!("{{\"type\":\"{name}\",\"{key}\":");
                let inner = Arc::new(self.kind(
                    json.get(key).ok_or_else(|| format!("the {name} lacks \"{key}\""))?,
                    namespace,
                    depth + 1,
                )?);
                self.canonical.push('}');
                Ok(if name == "map" { Type::Map(inner) } else { Type::Array(inner) })
            }
            _ => {
                let found =
                    self.named.get_key_value(&in_namespace(name, namespace)).or_else(|| self.named.get_key_value(name));
                let (full, (kind, count, below)) = found
                    .map(|(full, known)| (full.clone(), known.clone()))
                    .ok_or_else(|| format!("there is no type '{name}'"))?;
                self.canonical += &format!("\"{full}\"");
                self.add(count, depth + below).map(|()| kind)
            }
        }
    }

    fn union(&mut self, branches: &[Value], namespace: &str, depth: usize) -> Result<Type, String> {
        let (mut kinds, mut seen) = (Vec::new(), HashSet::new());
        self.canonical.push('[');
        for branch in branches {
            self.canonical += if kinds.is_empty() { "" } else { "," };
            let kind = self.kind(branch, namespace, depth + 1)?;
            let word = match &kind {
                Type::Union(_) => return Err("a union is directly within a union".to_owned()),
                Type::Array(_) => "array".to_owned(),
                Type::Map(_) => "map".to_owned(),
                Type::Logical(_, plain) => plain.to_string(),
                other => other.to_string(),
            };
            if !seen.insert(word) {
                return Err(format!("a union has {kind} twice"));
            }
            kinds.push(kind);
        }
        self.canonical.push(']');
        Ok(Type::Union(kinds.into()))
    }

    fn definition(&mut self, json: &Value, sort: &str, namespace: &str, depth: usize) -> Result<Type, String> {
        let full = in_namespace(text(json, "name")?, json["namespace"].as_str().unwrap_or(namespace));
        check_names(full.split('.'), true)?;
        let name = Arc::new(Name { full: full.clone(), aliases: texts(json, "aliases")? });
        if self.named.insert(full.clone(), (Type::Recursive(name.clone()), 0, 0)).is_some() {
            return Err(format!("the type '{full}' is defined twice"));
        }
        let (count, deepest) = (self.count, std::mem::replace(&mut self.deepest, depth));
        self.canonical += &format!("{{\"name\":\"{full}\",\"type\":\"{}\",", sort.replace("error", "record"));
        let kind = match sort {
            "fixed" => {
                let size = json["size"]
                    .as_u64()
                    .and_then(|size| usize::try_from(size).ok())
                    .ok_or_else(|| format!("{full} lacks a \"size\""))?;
                self.canonical += &format!("\"size\":{size}");
                logical(json, Type::Fixed(name, size))
            }
            "enum" => {
                let symbols: Vec<Arc<str>> = texts(json, "symbols")?.into_iter().map(Arc::from).collect();
                check_names(symbols.iter().map(AsRef::as_ref), false)?;
                let default = json["default"].as_str().map(Arc::from);
                if json.get("symbols").is_none() || default.as_ref().is_some_and(|default| !symbols.contains(default)) {
                    return Err(format!("{full} needs \"symbols\", with its default among them"));
                }
                self.canonical += &format!("\"symbols\":{}", json["symbols"]);
                Type::Enum(Arc::new(Enum { name, symbols, default }))
            }
            _ => {
                let fields = self.fields(json, full.rsplit_once('.').map_or("", |(namespace, _)| namespace), depth)?;
                Type::Record(Arc::new(Record { name, doc: json["doc"].as_str().map(str::to_owned), fields }))
            }
        };
        self.canonical.push('}');
        self.named.insert(full, (kind.clone(), self.count - count, self.deepest - depth));
        self.deepest = self.deepest.max(deepest);
        Ok(kind)
    }

    fn fields(&mut self, record: &Value, namespace: &str, depth: usize) -> Result<Vec<Field>, String> {
        let mut fields = Vec::new();
        self.canonical += "\"fields\":[";
        for json in record["fields"].as_array().ok_or("a record lacks its \"fields\"")? {
            let name = text(json, "name")?.to_owned();
            self.canonical += &format!("{}{{\"name\":\"{name}\",\"type\":", if fields.is_empty() { "" } else { "," });
            let kind = self
                .kind(&json["type"], namespace, depth + 1)
                .map_err(|problem| format!("in the field {name}, {problem}"))?;
            self.canonical.push('}');
            let default = json.get("default").cloned();
            if let Some(default) = default.as_ref().filter(|default| default_value(default, &kind).is_none()) {
                return Err(format!("the default of the field {name}, {default}, is not {kind}"));
            }
            fields.push(Field {
                name,
                aliases: texts(json, "aliases")?,
                doc: json["doc"].as_str().map(str::to_owned),
                kind,
                default,
            });
        }
        self.canonical.push(']');
        check_names(fields.iter().map(|field| field.name.as_str()), false).map(|()| fields)
    }
}
