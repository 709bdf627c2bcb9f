//! Names for tasks that were given none: easy to read out and to type.

use crate::disk::random_bytes;

const ADJECTIVES: &str = "bold brisk calm clear cool deep fair fast fine firm fresh glad grand green keen kind \
    light lucky mild neat new plain proud quick quiet ripe sharp shy soft tall warm wise";
const NOUNS: &str = "ant bat bear bee crab crane crow deer dove duck eel elk finch fox frog goat \
    hare hawk lark lynx mole moth newt otter owl seal swan toad trout wasp wolf wren";

/// Later tries add a number, so that a free one is always found.
pub fn suggest(attempt: u32) -> String {
    let [first, second, number @ ..] = random_bytes::<6>();
    let pick = |words: &'static str, byte: u8| words.split_whitespace().cycle().nth(byte.into()).unwrap_or_default();
    let name = format!("{}-{}", pick(ADJECTIVES, first), pick(NOUNS, second));
    if attempt < 3 { name } else { format!("{name}-{}", u32::from_le_bytes(number) % 10u32.pow(attempt.min(10) - 1)) }
}
