//! The engine words its refusals for those who write SQL. On a page they must speak of what the page has.

use std::fmt::Display;

const TICK: &str = " To approve it all the same, tick the box.";
const PHRASES: [(&str, &str); 13] = [
    (" To approve it all the same, give accept_changed => true.", TICK),
    ("its holds_while", "its own condition"),
    ("the HOLDS WHILE of its kind", "the condition of its kind"),
    ("has no APPROVE on", "may not decide"),
    ("needs SELECT on", "needs the right to read"),
    ("or APPROVE on its kind", "or to decide its kind"),
    ("APPROVE grant", "right to decide"),
    ("APPROVE on", "right to decide"),
    ("APPROVE", "right to decide"),
    (" system.inbox lists them.", ""),
    (" system.erasures says why.", ""),
    ("CARRY OUT", "insert"),
    ("seen_commit is", "The page was from commit"),
];

pub(super) fn of(message: &impl Display) -> String {
    let message = PHRASES.iter().fold(message.to_string(), |message, (sql, plain)| message.replace(sql, plain));
    without_call(&message).unwrap_or(message)
}

/// For a page that has no box to tick.
pub(super) fn without_box(message: &impl Display) -> String {
    of(message).replace(TICK, "")
}

fn without_call(message: &str) -> Option<String> {
    let (before, call) = message.split_once("evidence_rows(")?;
    let (arguments, after) = call.split_once(") is not what that read gives now")?;
    Some(format!("{before}read {} gives other rows now{after}", arguments.split_once(", ")?.1))
}

/// Whether ticking the box can overcome it, at once or after another look.
pub(super) fn offers_box(message: &impl Display) -> bool {
    let message = of(message);
    message.ends_with(TICK) || message.ends_with("Look at it again.")
}
