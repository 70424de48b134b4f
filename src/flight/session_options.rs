//! Flight's session messages, which `arrow-flight` lacks. The tags are those of Flight.proto.

use std::collections::HashMap;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::store::Store;
use asofdb_sql::session::{Caller, Setting};
use prost::{Message, Oneof};

const INVALID_NAME: i32 = 1;
const CLOSED: i32 = 1;

/// Both `SetSessionOptionsRequest` and `GetSessionOptionsResult`.
#[derive(Message)]
pub(super) struct Options {
    #[prost(map = "string, message", tag = "1")]
    options: HashMap<String, OptionValue>,
}

#[derive(PartialEq, Message)]
struct OptionValue {
    /// None erases the option.
    #[prost(oneof = "Value", tags = "1, 2, 3, 4, 5")]
    value: Option<Value>,
}

#[derive(PartialEq, Oneof)]
enum Value {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(bool, tag = "2")]
    Flag(bool),
    #[prost(sfixed64, tag = "3")]
    Integer(i64),
    #[prost(double, tag = "4")]
    Float(f64),
    #[prost(bytes, tag = "5")]
    List(Vec<u8>),
}

#[derive(Message)]
struct SetResult {
    #[prost(map = "string, message", tag = "1")]
    errors: HashMap<String, Code>,
}

/// Both `SetSessionOptionsResult.Error` and `CloseSessionResult`.
#[derive(PartialEq, Message)]
struct Code {
    #[prost(int32, tag = "1")]
    code: i32,
}

/// A bad value fails the call, since the result has no room to say what is wrong with it.
pub(super) async fn set(caller: &mut Caller, store: &Store, request: Options) -> Result<Vec<u8>> {
    let (mut known, mut errors) = (Vec::new(), HashMap::new());
    for (name, option) in request.options {
        let text = option.value.map(|value| match value {
            Value::Text(text) => Ok(text),
            Value::Flag(flag) => Ok(flag.to_string()),
            Value::Integer(number) => Ok(number.to_string()),
            Value::Float(number) => Ok(number.to_string()),
            Value::List(_) => Err(Error::invalid(format!("The option {name} takes one value, and not a list."))),
        });
        match Setting::named(&name) {
            Ok(setting) => known.push((setting, text.transpose()?)),
            Err(_) => drop(errors.insert(name, Code { code: INVALID_NAME })),
        }
    }
    known.sort();
    for (setting, text) in known {
        caller.set_text(store, setting, text.as_deref()).await?;
    }
    Ok(SetResult { errors }.encode_to_vec())
}

pub(super) fn get(caller: &Caller) -> Vec<u8> {
    let option = |setting: Setting| {
        Some((setting.name().to_owned(), OptionValue { value: Some(Value::Text(caller.show(setting)?)) }))
    };
    Options { options: Setting::ALL.into_iter().filter_map(option).collect() }.encode_to_vec()
}

pub(super) fn closed() -> Vec<u8> {
    Code { code: CLOSED }.encode_to_vec()
}
