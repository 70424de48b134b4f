//! What a list is narrowed by, as SQL. All that a visitor typed is in parameters.

use serde_json::{Value, json};

pub(super) struct Search {
    pub condition: String,
    pub parameters: Vec<Value>,
}

impl Search {
    /// Each of the words must be somewhere in `columns`, in any case. Words in double quotes must stand together.
    pub(super) fn for_words(typed: &str, columns: &str) -> Self {
        let search = Self { condition: "true".to_owned(), parameters: Vec::new() };
        let holds = format!("strpos(lower(concat_ws(' ', {columns})), lower(?)) > 0");
        words(typed).into_iter().fold(search, |search, word| search.and(&holds, Some(word)))
    }

    /// Adds a condition with one parameter, if that was given.
    pub(super) fn and(mut self, condition: &str, value: Option<&str>) -> Self {
        if let Some(value) = value {
            self.condition = format!("{} AND {condition}", self.condition);
            self.parameters.push(json!(value));
        }
        self
    }
}

fn words(typed: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for (place, part) in typed.split('"').enumerate() {
        if place % 2 == 1 { words.push(part.trim()) } else { words.extend(part.split_whitespace()) }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn quotes_keep_words_together() {
        assert_eq!(super::words(r#" acme  "credit hold" 7 "" "open"#), ["acme", "credit hold", "7", "open"]);
    }
}
