//! Sizes, durations and hashes as people write them, each with one canonical form for signing.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SizeVisitor;

        impl de::Visitor<'_> for SizeVisitor {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number of bytes, or a size such as \"2 GiB\" or \"500MB\"")
            }

            fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
                Ok(Size(bytes))
            }

            fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
                let negative = |_| E::invalid_value(de::Unexpected::Signed(bytes), &self);
                u64::try_from(bytes).map(Size).map_err(negative)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                let size = text.trim().parse::<bytesize::ByteSize>();
                size.map(|size| Size(size.0)).map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
            }
        }

        deserializer.deserialize_any(SizeVisitor)
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A number of bytes, or a size with its unit.",
            "type": ["integer", "string"],
            "minimum": 0,
            "examples": ["2 GiB", "500MB"],
        })
    }
}

/// A length of time with its unit, such as "90s" or "1h30m".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Period(pub Duration);

const MAX_PERIOD: Duration = Duration::from_hours(3660 * 24);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(text.trim()) {
            // The parser reads a bare `M` as months, where people often mean minutes.
            Ok(_) if text.contains('M') => Err(format!("{text:?} is ambiguous: write `m` for minutes or `d` for days")),
            Ok(period) if period.is_zero() => Err("a duration must be more than zero".into()),
            Ok(period) if period > MAX_PERIOD => Err("a duration is limited to 10 years".into()),
            Ok(period) => Ok(Self(period)),
            Err(_) => Err(format!("{text:?} is not a duration such as \"90s\", \"2h\" or \"1h30m\"")),
        }
    }
}

impl From<Period> for String {
    fn from(period: Period) -> String {
        humantime::format_duration(period.0).to_string()
    }
}

/// A content hash: "blake3:" and 64 hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Pin(String);

/// Of two limits that may be absent.
pub(crate) fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

const PIN_PREFIX: &str = "blake3:";

impl Pin {
    pub fn hex(&self) -> &str {
        &self.0[PIN_PREFIX.len()..]
    }
}

impl TryFrom<String> for Pin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_ascii_lowercase();
        match text.strip_prefix(PIN_PREFIX) {
            Some(hex) if hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit()) => Ok(Self(text)),
            _ => Err("a pin is \"blake3:\" and the 64 hexadecimal digits that `b3sum FILE` prints"),
        }
    }
}
