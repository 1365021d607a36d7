//! Safe output of untrusted text.

/// Truncates `text` to `max_characters`, and escapes the characters that a terminal interprets or XML forbids.
pub(super) fn sanitize_text(text: &str, max_characters: usize) -> String {
    let mut line = String::new();
    for character in text.chars().take(max_characters) {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line + if text.chars().nth(max_characters).is_some() { "…" } else { "" }
}
