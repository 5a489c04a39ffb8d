//! Keeps users' text from forging a row, driving a terminal or running in a spreadsheet.

use std::borrow::Cow;

/// `text` with its control characters, and any bytes that are not UTF-8, written as escapes.
pub fn visible(text: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(text)
        && !text.contains(acts)
    {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars() {
            if acts(character) {
                shown.extend(character.escape_default());
            } else {
                shown.push(character);
            }
        }
        shown.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shown.into()
}

/// The same JSON, with escapes for the characters that it may hold bare and a terminal would act on.
pub fn visible_json(json: String) -> String {
    let escaped = |character: char| match acts(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    if json.contains(acts) { json.chars().map(escaped).collect() } else { json }
}

/// `text` with a `'` wherever a spreadsheet that splits it at `delimiter` would find a formula.
pub fn inert<'a>(text: &'a str, delimiter: &str) -> Cow<'a, str> {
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

/// Besides controls, Unicode's line separators and the marks that reorder the text around them.
fn acts(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
