//! Avro: schemas, their resolution, and reading data that nobody has checked.
//!
//! The libraries do not serve:
//!
//! - arrow-avro ends silently on a file that is cut short, and trusts the sizes of blocks.
//! - apache-avro's resolution departs from the specification.
//! - So does its canonical form, in 0.23, for the logical types that we tried. The fingerprints of single messages
//!   would then not match. It also refuses field names outside ASCII, which stored contracts may have.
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
