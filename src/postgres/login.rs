//! From a new socket to a connection: TLS, the token, and the settings that it begins with.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::scram::Verifier;
use asofdb_catalog::model::table::CATALOG;
use asofdb_catalog::model::token::{TokenHash, new_token};
use asofdb_sql::session::{Caller, Session, Setting};
use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Service;
use super::connection::Connection;
use super::wire::{Body, SMALL_BYTES_MAX, Wire, malformed, put_text, utf8};
use crate::net::listen::Socket;
use crate::net::oidc;

const VERSION_3: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 80_877_102;
const TLS_REQUEST: i32 = 80_877_103;
const GSS_REQUEST: i32 = 80_877_104;
const SCRAM: &str = "SCRAM-SHA-256";

/// The steps of a login, as the protocol numbers them.
#[derive(Clone, Copy)]
enum Step {
    Done = 0,
    Password = 3,
    Mechanisms = 10,
    Challenge = 11,
    Proof = 12,
}

/// `None` if the client has been refused, or only came to cancel.
pub(super) async fn accept(service: &Arc<Service>, mut socket: Socket) -> Option<Connection> {
    if let Some(tls) = &service.tls
        && socket.begins_with_tls().await.ok()?
    {
        socket = socket.encrypted(tls).await.ok()?;
    }
    // A client may ask for GSS, and then for TLS.
    let mut start = Err(malformed("it asks for encryption again and again"));
    for _ in 0..3 {
        match (first_message(&mut socket).await.ok()?, &service.tls) {
            (Ok((TLS_REQUEST, _)), Some(tls)) if !socket.is_encrypted() => {
                socket.write_all(b"S").await.ok()?;
                socket = socket.encrypted(tls).await.ok()?;
            }
            (Ok((TLS_REQUEST | GSS_REQUEST, _)), _) => socket.write_all(b"N").await.ok()?,
            (Ok((CANCEL_REQUEST, mut key)), _) => {
                service.cancels.lock().get(&(key.i32().ok()?, key.i32().ok()?))?.cancel();
                return None;
            }
            (other, _) => {
                start = other;
                break;
            }
        }
    }
    let mut wire = Wire::new(socket);
    match async { log_in(service, &mut wire, start?).await }.await {
        Ok(open) => Some(open(wire)),
        Err(error) => {
            wire.report("FATAL", &error);
            wire.flush().await.ok().and(None)
        }
    }
}

/// It has no tag. Nothing after it is read, as that might be text to smuggle in ahead of TLS.
async fn first_message(socket: &mut Socket) -> std::io::Result<Result<(i32, Body)>> {
    let length = socket.read_u32().await? as usize;
    if !(8..=SMALL_BYTES_MAX).contains(&length) {
        return Ok(Err(malformed("it is no start of a connection")));
    }
    let (code, mut body) = (socket.read_i32().await?, vec![0; length - 8]);
    socket.read_exact(&mut body).await.map(|_| Ok((code, Body(body.into()))))
}

async fn log_in(
    service: &Arc<Service>,
    wire: &mut Wire,
    (version, mut body): (i32, Body),
) -> Result<impl FnOnce(Wire) -> Connection + use<>> {
    if version >> 16 != 3 {
        return Err(Error::unsupported("asofdb speaks version 3 of PostgreSQL's protocol."));
    }
    if service.tls.is_some() && !wire.socket.is_encrypted() {
        return Err(Error::unauthenticated("This server takes only TLS. Connect with sslmode=verify-full."));
    }
    let mut given = Vec::new();
    while let Some(name) = Some(body.text()?).filter(|name| !name.is_empty()) {
        given.push((name, body.text()?));
    }
    let extensions: Vec<_> = given.extract_if(.., |(name, _)| name.starts_with("_pq_.")).collect();
    if version != VERSION_3 || !extensions.is_empty() {
        wire.send(b'v', |out| {
            out.put_i32(VERSION_3);
            out.put_i32(extensions.len() as i32);
            extensions.iter().for_each(|(name, _)| put_text(out, name));
        });
    }
    let mut take = |wanted: &str| given.extract_if(.., |(name, _)| name == wanted).last().unwrap_or_default().1;
    let [user, database, options] = ["user", "database", "options"].map(&mut take);
    let principal = authenticate(service, wire, &user).await;
    // psql hangs up to ask for the password, and comes again.
    if principal.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unauthenticated) {
        service.engine.note_login("postgres", Some(&user), principal.as_ref());
    }
    let principal = principal?;
    let counted = service.sockets.add(&principal, service.engine.store().limits())?;
    wire.socket.has_logged_in.store(true, Ordering::Relaxed);

    given.extend(option_settings(&options)?);
    match database.split_once('@').unwrap_or((&database, "")) {
        (CATALOG | "", _) if !database.contains('@') => {}
        (CATALOG, point) => given.push((Setting::AsOf.name().to_owned(), point.to_owned())),
        _ => {
            return Err(Error::not_found(format!(
                "There is no database {database}. Connect to {CATALOG}, or to {CATALOG}@tag for its past."
            )));
        }
    }
    // A random UUID has its fixed bits in the middle.
    let random = uuid::Uuid::new_v4().as_u128();
    let key = ((random >> 97) as i32, random as i32);
    let session =
        Arc::new(Session::of_postgres(&principal, key.0, if database.is_empty() { CATALOG } else { &database }));
    let mut caller = Caller::new(principal.clone(), session.clone());
    // A point may need the time zone.
    given.sort_by_key(|(name, _)| name.to_lowercase().ends_with(Setting::AsOf.name()));
    for (name, value) in given {
        let name = name.to_lowercase();
        let value = if name == "timezone" { iso_zone(value) } else { value };
        caller.set_named(service.engine.store(), &name, vec![value.into()], false).await?;
    }
    session.keep_settings_as_defaults();
    ask(wire, Step::Done, "");
    wire.send(b'K', |out| [key.0, key.1].into_iter().for_each(|number| out.put_i32(number)));
    let service = service.clone();
    Ok(move |wire| Connection::new(service, wire, (session, principal.token), (key, counted)))
}

/// JDBC writes an offset as POSIX does, with the sign turned round.
fn iso_zone(zone: String) -> String {
    match zone.strip_prefix("GMT").and_then(|offset| offset.split_at_checked(1)) {
        Some(("+", clock)) => format!("-{clock}"),
        Some(("-", clock)) => format!("+{clock}"),
        _ => zone,
    }
}

/// Reads `-c name=value` and `--name=value`. A backslash keeps a space in a value.
fn option_settings(options: &str) -> Result<Vec<(String, String)>> {
    let hidden = options.replace("\\\\", "\x01").replace("\\ ", "\0");
    let words = hidden.split_ascii_whitespace().filter(|word| *word != "-c");
    let each = words.map(|word| {
        let word = word.replace('\0', " ").replace('\x01', "\\");
        let setting = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(&word).split_once('=');
        let wrong = || Error::invalid(format!("The option {word} sets nothing. Write it like -c as_of=q3_close."));
        setting.map(|(name, value)| (name.replace('-', "_"), value.to_owned())).ok_or_else(wrong)
    });
    each.collect()
}

fn ask(wire: &mut Wire, step: Step, text: &str) {
    wire.send(b'R', |out| {
        out.put_i32(step as i32);
        out.extend(text.bytes());
    });
}

async fn answer_to(wire: &mut Wire, step: Step, text: &str) -> Result<Body> {
    ask(wire, step, text);
    wire.flush().await?;
    match wire.next(|_| SMALL_BYTES_MAX).await? {
        (b'p', body) => Ok(body),
        _ => Err(malformed("a password is due")),
    }
}

async fn authenticate(service: &Service, wire: &mut Wire, user: &str) -> Result<Arc<Principal>> {
    let (store, definitions) = (service.engine.store(), service.engine.store().head().definitions);
    let named = definitions.access().find(user).or_else(|| definitions.access().find(&user.to_lowercase()));
    let named = named.or_else(|| definitions.access().identified_by(user));
    // SCRAM cannot carry a token of the identity provider's.
    let verifier = |own: &Principal| store.logins().verifier(own).filter(|_| own.identified_by.is_none());
    let token = match named.map(|principal| (principal.token, verifier(principal))) {
        Some((token, Some(verifier))) => scram(wire, &verifier).await?.then_some(token),
        // The same rules keep the token from the clear as on the other ports.
        Some((_, None)) => {
            let password = answer_to(wire, Step::Password, "").await?.text()?;
            oidc::admit(service.oidc.as_deref(), &service.engine, &password).await?;
            Some(TokenHash::of(&password))
        }
        None => scram(wire, &Verifier::of(&format!("{}{user}", service.secret))).await.and(Ok(None))?,
    };
    let is_named =
        |own: &Arc<Principal>| own.horizon.is_none() && named.is_some_and(|named| named.identity == own.identity);
    let found = token.and_then(|token| service.engine.authenticate(token));
    found.filter(|found| found.as_ref().map_or(true, is_named)).unwrap_or_else(|| {
        Err(Error::unauthenticated(format!("The password is not the token of {user}, or there is no such user.")))
    })
}

/// Whether the client proves that it has the token.
async fn scram(wire: &mut Wire, verifier: &Verifier) -> Result<bool> {
    let wrong = || malformed("it is not the next step of SCRAM-SHA-256");
    let mut first = answer_to(wire, Step::Mechanisms, &format!("{SCRAM}\0\0")).await?;
    let first = (first.text()? == SCRAM).then(|| first.value()).transpose()?.flatten().ok_or_else(wrong)?;
    let (binding, bare) = utf8(&first)?.split_once(",,").ok_or_else(wrong)?;
    let binding = [("n", "biws"), ("y", "eSws")].into_iter().find(|(flag, _)| *flag == binding).ok_or_else(wrong)?.1;
    let nonce =
        format!("{}{}", bare.split(',').find_map(|part| part.strip_prefix("r=")).ok_or_else(wrong)?, new_token()?);
    let challenge = format!("r={nonce},s={},i={}", verifier.salt, verifier.iterations);
    let Body(last) = answer_to(wire, Step::Challenge, &challenge).await?;
    let (signed, proof) = utf8(&last)?.rsplit_once(",p=").ok_or_else(wrong)?;
    if signed != format!("c={binding},r={nonce}") {
        return Err(wrong());
    }
    let own = verifier.answer(&format!("{bare},{challenge},{signed}"), proof);
    Ok(own.map(|own| ask(wire, Step::Proof, &format!("v={own}"))).is_some())
}
