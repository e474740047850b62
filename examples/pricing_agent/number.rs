//! Converts a JSON number of any length to a `Decimal`, without changing the policy's decision.
//!
//! `Decimal`'s parsers either reject a 29th digit or round to nearest, which would turn `12.34999…`
//! into 12.35 and `20.000…1` into 20.

use rust_decimal::Decimal;
use serde_json::Number;

const MAX_INTEGER_DIGITS: i64 = 7;
const DECIMAL_PLACES: u32 = 20;

/// Returns the exact value, if it has at most 7 integer digits and 20 decimal places.
///
/// Further nonzero digits become a sticky 1 in the 21st, so the result lies strictly between the same
/// two 20-place neighbours as the number. Larger numbers become `Decimal::MAX` or `Decimal::MIN`.
pub fn to_decimal(number: &Number) -> Decimal {
    let text = number.as_str();
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |magnitude| (-1, magnitude));
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (integer_part, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let exponent = exponent.parse().unwrap_or(if exponent.starts_with('-') { i64::MIN } else { i64::MAX });

    let mut mantissa: i128 = 0;
    for (index, digit) in integer_part.bytes().chain(fraction.bytes()).enumerate() {
        if digit == b'0' {
            continue;
        }
        let power = exponent.saturating_add(integer_part.len() as i64 - 1 - index as i64);
        if power >= MAX_INTEGER_DIGITS {
            return Decimal::MAX * Decimal::from(sign);
        }
        let Ok(shift) = u32::try_from(power + i64::from(DECIMAL_PLACES)) else {
            mantissa += 1;
            break;
        };
        mantissa += i128::from(digit - b'0') * 10_i128.pow(shift + 1);
    }
    Decimal::from_i128_with_scale(sign * mantissa, DECIMAL_PLACES + 1)
}
