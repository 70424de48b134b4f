//! Cuts a client's script into the pieces to send.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer};

use super::tokens::{DIALECT, byte_offset, keyword};

/// The statements that end in a semicolon, and what follows them if it is more than comments.
/// `BEGIN; …; COMMIT;` counts as one. Comments in front of a statement stay with it.
pub fn split_script(script: &str) -> (Vec<&str>, Option<&str>) {
    split(script, true)
}

/// Each statement, with `BEGIN` and `COMMIT` as statements of their own.
pub fn split_statements(script: &str) -> Vec<&str> {
    let (mut statements, last) = split(script, false);
    statements.extend(last);
    statements
}

fn split(script: &str, joins_scripts: bool) -> (Vec<&str>, Option<&str>) {
    let mut tokens = Vec::new();
    // After an error, such as an open quote, the tokens before it are still good.
    let is_cut = Tokenizer::new(&DIALECT, script).tokenize_with_location_into_buf(&mut tokens).is_err();
    let (mut statements, mut rest, mut origin) = (Vec::new(), script, Location::new(1, 1));
    let (mut first_word, mut is_in_script) = (None, false);
    for token in tokens {
        match token.token {
            Token::Whitespace(_) => {}
            Token::SemiColon => {
                let word = first_word.take();
                is_in_script = match word {
                    Some(Keyword::BEGIN | Keyword::START) => joins_scripts,
                    Some(Keyword::COMMIT | Keyword::END | Keyword::ROLLBACK) => false,
                    _ => is_in_script,
                };
                if !is_in_script {
                    // Relative to `rest`, so that a long script is walked once.
                    let end = token.span.end;
                    let column = if end.line == origin.line { end.column - origin.column + 1 } else { end.column };
                    let (statement, after) =
                        rest.split_at(byte_offset(rest, Location::new(end.line - origin.line + 1, column)));
                    statements.extend(word.map(|_| statement.trim()));
                    (rest, origin) = (after, end);
                }
            }
            other => first_word = first_word.or(Some(keyword(&other))),
        }
    }
    (statements, (is_cut || is_in_script || first_word.is_some()).then(|| rest.trim()))
}
