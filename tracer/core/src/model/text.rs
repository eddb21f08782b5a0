//! Names from the cluster or the node as text: for a terminal, for a shell, and to suggest.

use std::fmt::Display;

/// Returns whether a terminal or a browser would obey a character, in place of showing it.
pub fn is_unprintable(letter: char) -> bool {
    let sets_direction = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    letter.is_control() || sets_direction || matches!(letter, '\u{2028}' | '\u{2029}')
}

/// Spells out control characters, and those that reorder text.
pub fn printable(text: &str) -> String {
    let mut spelled = String::with_capacity(text.len());
    for letter in text.chars() {
        match is_unprintable(letter) {
            true => spelled.extend(letter.escape_default()),
            false => spelled.push(letter),
        }
    }
    spelled
}

/// Quotes a name, if it needs that to be one word of a shell's command line.
pub fn quoted(name: impl Display) -> String {
    let text = printable(&name.to_string());
    shlex::try_quote(&text).expect("only a NUL is refused, and that is spelled out").into()
}

/// The known name that is spelled most like the typed one.
pub fn nearest<T: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    known.into_iter().min_by_key(|name| strsim::damerau_levenshtein(typed, name.as_ref()))
}
