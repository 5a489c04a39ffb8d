//! Detects the characters that word processors and web pages put in place of dashes, quotes and
//! spaces.

/// Refuses text that begins with such a character, and names the character. A dash is refused only
/// where an option may begin.
pub fn refuse_typography(text: &[u8], option_may_begin: bool) -> Result<(), String> {
    let first = text[..text.len().min(4)].utf8_chunks().next();
    let (character, kind, plain) = match first.and_then(|chunk| chunk.valid().chars().next()) {
        Some(c @ ('\u{2010}'..='\u{2015}' | '\u{2212}')) if option_may_begin => {
            (c, "typographic dash", "hyphen")
        }
        Some(c @ '\u{2018}'..='\u{201f}') => (c, "typographic quote", "quote"),
        Some(c @ ('\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{3000}' | '\u{feff}')) => {
            (c, "no-break or other special space", "space")
        }
        _ => return Ok(()),
    };
    Err(format!("'{character}' (U+{:04X}) is a {kind}; type a plain {plain}", u32::from(character)))
}
