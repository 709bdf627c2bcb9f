//! Shows bytes from a sandbox to a person without letting them steer the terminal.

use std::fmt::Write;

/// Characters that move the cursor, reorder the text around them, or have no width.
pub fn is_deceptive(c: char) -> bool {
    c.is_control()
        || matches!(c,
            '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e007f}')
}

/// Text as it is, but with deceptive characters and invalid bytes as escapes. Tabs and line
/// feeds stay.
pub fn escape_text(bytes: &[u8]) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\t' | '\n' => shown.push(c),
                '\r' => shown.push_str("\\r"),
                c if is_deceptive(c) => shown.extend(c.escape_unicode()),
                c => shown.push(c),
            }
        }
        shown.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shown
}

/// A path for people: quoted as git quotes it, with printable Unicode left readable.
pub fn quote_path(bytes: &[u8]) -> String {
    quote(bytes, |c| !is_deceptive(c))
}

/// A path as git prints it by default: quoted unless it is plain ASCII.
pub fn quote_path_ascii(bytes: &[u8]) -> String {
    quote(bytes, |c| c.is_ascii() && !c.is_control())
}

fn quote(bytes: &[u8], is_plain: impl Fn(char) -> bool) -> String {
    fn octal(shown: &mut String, bytes: &[u8]) {
        for byte in bytes {
            write!(shown, "\\{byte:03o}").expect("a String accepts every write");
        }
    }
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if let Some(index) = "\x07\x08\t\n\x0b\x0c\r\"\\".find(c) {
                shown.extend(['\\', char::from(b"abtnvfr\"\\"[index])]);
            } else if is_plain(c) {
                shown.push(c);
            } else {
                octal(&mut shown, c.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        octal(&mut shown, chunk.invalid());
    }
    if shown.len() == bytes.len() { shown } else { format!("\"{shown}\"") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_quoted_as_git_does() {
        assert_eq!(quote_path("é b".as_bytes()), "é b");
        assert_eq!(quote_path_ascii("é".as_bytes()), r#""\303\251""#);
        assert_eq!(quote_path(b"a\n\x1b\xff\""), r#""a\n\033\377\"""#);
        assert_eq!(quote_path("a\u{202e}".as_bytes()), r#""a\342\200\256""#);
    }

    #[test]
    fn text_keeps_only_its_layout() {
        let hostile = ["é\t\x1b[2J\u{9b}\u{202e}\r\n".as_bytes(), b"\xff"].concat();
        assert_eq!(escape_text(&hostile), "é\t\\u{1b}[2J\\u{9b}\\u{202e}\\r\n\\xff");
    }
}
