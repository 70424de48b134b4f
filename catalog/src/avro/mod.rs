//! Avro: schemas, their resolution, and reading data that nobody has checked.
//!
//! | Module | Job |
//! |---|---|
//! | `schema`, `parse` | Types, and their text and fingerprint |
//! | `resolve` | Whether one schema reads another's data, and how |
//! | `decode`, `columns` | From bytes to values, and from values to Arrow |
//! | `framing` | Container files and single messages |

pub(crate) mod columns;
mod decode;
pub mod framing;
mod parse;
pub(crate) mod resolve;
pub mod schema;
