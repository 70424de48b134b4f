//! What every way in shares: listening, TLS and tokens.

pub(crate) mod app;
pub(crate) mod credentials;
pub(crate) mod handles;
pub(crate) mod listen;
pub(crate) mod oidc;
pub(crate) mod sockets;
pub(crate) mod tls;
