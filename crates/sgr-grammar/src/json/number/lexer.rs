//! An incremental lexer for JSON numbers.

use crate::byte_set::ByteSet;

const MAX_EXPONENT_DIGITS: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Start,
    Minus,
    Zero,
    Integer,
    Point,
    Fraction,
    E,
    ExponentSign,
    Exponent,
}

/// The state of a partial number, excluding its mantissa digits.
#[derive(Clone, Copy, Debug, Default)]
pub struct NumberLexer {
    pub phase: Phase,
    pub is_negative: bool,
    pub integer_digit_count: u16,
    pub fraction_digit_count: u16,
    exponent: u16,
    exponent_digit_count: u8,
    is_exponent_negative: bool,
}

impl NumberLexer {
    pub const BYTES: ByteSet = ByteSet::from_bytes(b"0123456789+-.eE");

    pub fn push_byte(mut self, byte: u8) -> Option<Self> {
        use Phase::*;
        self.phase = match (self.phase, byte) {
            (Start, b'-') => Minus,
            (Start | Minus, b'0') => Zero,
            (Start | Minus | Integer, b'0'..=b'9') => Integer,
            (Zero | Integer, b'.') => Point,
            (Point | Fraction, b'0'..=b'9') => Fraction,
            (Zero | Integer | Fraction, b'e' | b'E') => E,
            (E, b'+' | b'-') => ExponentSign,
            (E | ExponentSign | Exponent, b'0'..=b'9') if self.exponent_digit_count < MAX_EXPONENT_DIGITS => {
                Exponent
            }
            _ => return None,
        };
        match self.phase {
            Minus => self.is_negative = true,
            Zero | Integer => self.integer_digit_count += 1,
            Fraction => self.fraction_digit_count += 1,
            ExponentSign => self.is_exponent_negative = byte == b'-',
            Exponent => {
                self.exponent = self.exponent * 10 + u16::from(byte - b'0');
                self.exponent_digit_count += 1;
            }
            Start | Point | E => {}
        }
        Some(self)
    }

    /// Whether the last byte was a digit before the exponent.
    pub fn ends_in_mantissa_digit(self) -> bool {
        matches!(self.phase, Phase::Zero | Phase::Integer | Phase::Fraction)
    }

    pub fn count_mantissa_digits(self) -> usize {
        usize::from(self.integer_digit_count + self.fraction_digit_count)
    }

    pub fn can_end(self) -> bool {
        self.ends_in_mantissa_digit() || self.phase == Phase::Exponent
    }

    pub fn get_exponent(self) -> i64 {
        if self.is_exponent_negative { -i64::from(self.exponent) } else { self.exponent.into() }
    }
}
