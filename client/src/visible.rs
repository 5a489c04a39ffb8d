//! Keeps users' text from forging a row, driving a terminal or running in a spreadsheet.

use std::borrow::Cow;

/// Escapes the control characters in `text`, and any bytes that are not UTF-8.
pub fn visible(text: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(text)
        && !text.contains(affects_terminal)
    {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars() {
            if affects_terminal(character) {
                shown.extend(character.escape_default());
            } else {
                shown.push(character);
            }
        }
        shown.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shown.into()
}

/// Escapes the characters that JSON allows unescaped and that a terminal would act on.
pub fn visible_json(json: String) -> String {
    let escaped = |character: char| match affects_terminal(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    if json.contains(affects_terminal) { json.chars().map(escaped).collect() } else { json }
}

/// Puts a `'` wherever a spreadsheet that splits `text` at `delimiter` would find a formula.
pub fn without_formulas<'a>(text: &'a str, delimiter: &str) -> Cow<'a, str> {
    const SIGNS: [char; 4] = ['=', '+', '-', '@'];
    let guarded = |cell: &str| match cell.trim_start_matches([' ', '"']) {
        formula if formula.len() > 1 && formula.starts_with(SIGNS) => format!("'{cell}"),
        _ => cell.to_owned(),
    };
    match delimiter {
        _ if !text.contains(SIGNS) => text.into(),
        "" => guarded(text).into(),
        _ => Vec::from_iter(text.split(delimiter).map(guarded)).join(delimiter).into(),
    }
}

/// True for control characters, Unicode's line separators, and the marks that reorder the text
/// around them.
fn affects_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
