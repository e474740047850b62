//! Decodes bytes into characters incrementally, for plain UTF-8 and for the contents of a JSON string.
//!
//! A token may end inside a character, so a partial character reports the code points that it can still
//! become. A DFA accepts the byte only if it has a transition on one of them.

use crate::byte_set::ByteSet;

/// An inclusive range of code points. It is empty if the first is the greater.
pub type CodePointRange = (u32, u32);

/// The characters that must be escaped in a JSON string.
pub const MUST_ESCAPE: ByteSet = {
    let mut bytes = ByteSet::from_range(0, 0x1f);
    bytes.insert(b'"');
    bytes.insert(b'\\');
    bytes
};

const EMPTY_RANGE: CodePointRange = (1, 0);
const MAX_CODE_POINT: u32 = char::MAX as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Utf8,
    JsonString,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CharDecoder {
    #[default]
    BetweenCharacters,
    Utf8 {
        bits: u16,
        length: u8,
        remaining_bytes: u8,
    },
    Backslash,
    Hex {
        value: u16,
        remaining_bytes: u8,
    },
    /// After a high surrogate. `remaining_bytes` counts down the six bytes of the low surrogate's escape.
    LowSurrogate {
        high: u16,
        value: u16,
        remaining_bytes: u8,
    },
}

#[derive(Clone, Copy)]
pub enum Decoded {
    Character(char),
    Partial(CharDecoder),
}

impl CharDecoder {
    pub fn is_between_characters(self) -> bool {
        matches!(self, Self::BetweenCharacters)
    }

    pub fn is_in_escape(self) -> bool {
        !matches!(self, Self::BetweenCharacters | Self::Utf8 { .. })
    }

    /// `None` if no character has this encoding. The closing quote of a JSON string is not a character.
    #[inline]
    pub fn push_byte(self, byte: u8, encoding: Encoding) -> Option<Decoded> {
        if !self.is_between_characters() || !byte.is_ascii() {
            return self.push_multibyte(byte);
        }
        match (encoding, byte) {
            (Encoding::JsonString, b'\\') => Some(Decoded::Partial(Self::Backslash)),
            (Encoding::JsonString, b'"' | ..b' ') => None,
            _ => Some(Decoded::Character(char::from(byte))),
        }
    }

    fn push_multibyte(self, byte: u8) -> Option<Decoded> {
        let decode_char = |code: u32| char::from_u32(code).map(Decoded::Character);
        let with_digit = |value: u16| Some(value << 4 | char::from(byte).to_digit(16)? as u16);
        let partial = match self {
            Self::BetweenCharacters => {
                let length = Some(byte.leading_ones() as u8).filter(|length| (2..=4).contains(length))?;
                Self::Utf8 { bits: u16::from(byte & 0x7f >> length), length, remaining_bytes: length - 1 }
            }
            Self::Utf8 { .. } if !is_continuation(byte) => return None,
            Self::Utf8 { bits, remaining_bytes: 1, .. } => {
                return decode_char(u32::from(bits) << 6 | u32::from(byte & 0x3f));
            }
            Self::Utf8 { bits, length, remaining_bytes } => Self::Utf8 {
                bits: bits << 6 | u16::from(byte & 0x3f),
                length,
                remaining_bytes: remaining_bytes - 1,
            },
            Self::Backslash if byte == b'u' => Self::Hex { value: 0, remaining_bytes: 4 },
            Self::Backslash => {
                let index = br#""\/bfnrt"#.iter().position(|&letter| letter == byte)?;
                return decode_char(b"\"\\/\x08\x0c\n\r\t"[index].into());
            }
            Self::Hex { value, remaining_bytes: 1 } => match with_digit(value)? {
                high @ 0xd800..0xdc00 => Self::LowSurrogate { high, value: 0, remaining_bytes: 6 },
                code => return decode_char(code.into()),
            },
            Self::Hex { value, remaining_bytes } => {
                Self::Hex { value: with_digit(value)?, remaining_bytes: remaining_bytes - 1 }
            }
            Self::LowSurrogate { high, value, remaining_bytes } => match (remaining_bytes, byte) {
                (6, b'\\') | (5, b'u') => {
                    Self::LowSurrogate { high, value, remaining_bytes: remaining_bytes - 1 }
                }
                (5.., _) => return None,
                (1, _) => return decode_char(decode_surrogate_pair(high.into(), with_digit(value)?.into())),
                _ => Self::LowSurrogate {
                    high,
                    value: with_digit(value)?,
                    remaining_bytes: remaining_bytes - 1,
                },
            },
        };
        partial.list_candidate_ranges().next().map(|_| Decoded::Partial(partial))
    }

    /// The code points that the partial character can still become.
    pub fn list_candidate_ranges(self) -> impl Iterator<Item = CodePointRange> + Clone {
        let ranges = match self {
            Self::BetweenCharacters | Self::Backslash | Self::Hex { remaining_bytes: 4, .. } => {
                [(0, MAX_CODE_POINT), EMPTY_RANGE]
            }
            Self::Utf8 { bits, length, remaining_bytes } => {
                let range = get_range_for_prefix(bits, 6 * remaining_bytes);
                match length {
                    2 => [clamp_range(range, 0x80, 0x7ff), EMPTY_RANGE],
                    3 => remove_surrogates(clamp_range(range, 0x800, 0xffff)),
                    _ => [clamp_range(range, 0x10000, MAX_CODE_POINT), EMPTY_RANGE],
                }
            }
            Self::Hex { value, remaining_bytes } => {
                let range = get_range_for_prefix(value, 4 * remaining_bytes);
                let [below, above] = remove_surrogates(range);
                match clamp_range(range, 0xd800, 0xdbff) {
                    (first, last) if first <= last => {
                        [below, (decode_surrogate_pair(first, 0xdc00), decode_surrogate_pair(last, 0xdfff))]
                    }
                    _ => [below, above],
                }
            }
            Self::LowSurrogate { high, value, remaining_bytes } => {
                match clamp_range(get_range_for_prefix(value, 4 * remaining_bytes.min(4)), 0xdc00, 0xdfff) {
                    (first, last) if first <= last => [
                        (decode_surrogate_pair(high.into(), first), decode_surrogate_pair(high.into(), last)),
                        EMPTY_RANGE,
                    ],
                    _ => [EMPTY_RANGE; 2],
                }
            }
        };
        ranges.into_iter().filter(|(first, last)| first <= last)
    }

    /// A superset of the bytes that [`Self::push_byte`] accepts inside a character.
    pub fn list_next_bytes(self) -> ByteSet {
        match self {
            Self::BetweenCharacters => ByteSet::ALL,
            Self::Utf8 { .. } => const { ByteSet::from_range(0x80, 0xbf) },
            _ => const { ByteSet::from_bytes(br#""\/nrtu0123456789abcdefABCDEF"#) },
        }
    }

    /// An upper bound on the remaining bytes of this character. It decreases with every byte.
    pub fn get_max_remaining_bytes(self) -> u32 {
        match self {
            Self::BetweenCharacters => 0,
            Self::Utf8 { remaining_bytes, .. } | Self::LowSurrogate { remaining_bytes, .. } => {
                remaining_bytes.into()
            }
            Self::Hex { remaining_bytes, .. } => u32::from(remaining_bytes) + 6,
            Self::Backslash => 11,
        }
    }
}

pub fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

fn get_range_for_prefix(known_bits: u16, unknown_bits: u8) -> CodePointRange {
    let first = u32::from(known_bits) << unknown_bits;
    (first, first | ((1 << unknown_bits) - 1))
}

fn clamp_range((first, last): CodePointRange, min: u32, max: u32) -> CodePointRange {
    (first.max(min), last.min(max))
}

fn remove_surrogates(range: CodePointRange) -> [CodePointRange; 2] {
    [clamp_range(range, 0, 0xd7ff), clamp_range(range, 0xe000, 0xffff)]
}

pub fn decode_surrogate_pair(high: u32, low: u32) -> u32 {
    0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_json_string(bytes: &[u8]) -> Option<String> {
        let (mut text, mut decoder) = (String::new(), CharDecoder::default());
        for &byte in bytes {
            match decoder.push_byte(byte, Encoding::JsonString)? {
                Decoded::Character(c) => {
                    assert!(
                        decoder
                            .list_candidate_ranges()
                            .any(|(first, last)| (first..=last).contains(&c.into()))
                    );
                    text.push(c);
                    decoder = CharDecoder::default();
                }
                Decoded::Partial(next) => decoder = next,
            }
        }
        decoder.is_between_characters().then_some(text)
    }

    #[test]
    fn json_string_decoding_matches_serde_json() {
        let fragments: [&[u8]; 22] = [
            b"\\", b"\\u", b"\\ud83d", b"\\uDE00", b"d8", b"dc", b"00", b"e9", b"n", b"/", b"\"", b"\t",
            b"\x7f", b"\xc0", b"\xc3", b"\xe0", b"\xed", b"\xf0", b"\xf4", b"\x80", b"\x90", b"\xa9",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let bytes: Vec<u8> =
                (0..rng.usize(1..5)).flat_map(|_| rng.choice(fragments).unwrap()).copied().collect();
            let expected = serde_json::from_slice::<String>(&[b"\"", &bytes[..], b"\""].concat()).ok();
            assert_eq!(decode_json_string(&bytes), expected, "{}", bytes.escape_ascii());
        }
    }
}
