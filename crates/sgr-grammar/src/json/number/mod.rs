//! One shape of number, and whether a prefix can still become one of its values.
//!
//! Digit counts are bounded, so every value without an exponent is an integer number of units. A prefix
//! represents a few intervals of such integers, and is live if one of them contains a value of the shape.
//!
//! An exponent may only follow a mantissa that is valid by itself. Otherwise a model that emits 50 where the
//! maximum is 20 would be forced into `50e-1`, and the client would act on an unintended 5.

mod lexer;

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use bigdecimal::num_bigint::{BigInt, BigUint};
use bigdecimal::{BigDecimal, One, RoundingMode, Signed, ToPrimitive, Zero};
pub use lexer::{NumberLexer, Phase};
use num_integer::Integer;

/// Enough for any 128-bit integer, and for any double that a serializer would write without an exponent.
const MAX_INTEGER_DIGITS: u32 = 40;
const MAX_FRACTION_DIGITS: u32 = 32;
/// If the values have a known last digit, at most this many zeros may follow it.
const MAX_TRAILING_ZEROS: u32 = 3;
/// An upper bound with more digits than this means "any double", and does not raise the digit limit.
const MAX_EXPLICIT_BOUND_DIGITS: u32 = 100;
/// The number of consecutive multiples that are tested against `excluded`. Far fewer ever fail in a row.
const MAX_CANDIDATE_MULTIPLES: usize = 256;

/// An interval of magnitudes of one sign.
struct Interval {
    /// The minimum and maximum, in units. Both are multiples of the step.
    low: BigUint,
    high: BigUint,
    exact_low: BigDecimal,
    exact_high: Option<BigDecimal>,
}

pub struct NumberShape {
    integer_digit_count: u32,
    /// A unit is `10^-fraction_digit_count`.
    fraction_digit_count: u32,
    /// Sorted, for the positive and for the negative values.
    intervals: [Vec<Interval>; 2],
    /// Whether every magnitude of that sign is valid, in which case the arithmetic is skipped.
    is_unconstrained: [bool; 2],
    step: BigUint,
    excluded: Vec<BigUint>,
    allows_exponent: bool,
}

/// A prefix of a number.
#[derive(Clone, Copy)]
pub struct NumberPrefix<'a> {
    pub lexer: NumberLexer,
    /// The values of the digits before the exponent.
    pub digits: &'a [u8],
}

impl NumberPrefix<'_> {
    fn get_mantissa(self) -> BigUint {
        BigUint::from_radix_be(self.digits, 10).unwrap_or_default()
    }
}

fn get_power_of_ten(exponent: u32) -> std::borrow::Cow<'static, BigUint> {
    static POWERS: LazyLock<Vec<BigUint>> =
        LazyLock::new(|| (0..=128).map(|n| BigUint::from(10u8).pow(n)).collect());
    POWERS.get(exponent as usize).map_or_else(
        || std::borrow::Cow::Owned(BigUint::from(10u8).pow(exponent)),
        std::borrow::Cow::Borrowed,
    )
}

/// The number of digits before the point, which is negative for a value with zeros after it.
fn get_decimal_order(value: &BigDecimal) -> i64 {
    value.digits() as i64 - value.fractional_digit_count()
}

type Bounds = (Option<BigDecimal>, Option<BigDecimal>);

impl NumberShape {
    /// `ranges` are closed and sorted. `None` if no value can be generated.
    pub fn new(
        ranges: Vec<Bounds>,
        step: Option<BigDecimal>,
        excluded: &[BigDecimal],
        is_integer: bool,
    ) -> Option<Self> {
        let clamp_to_zero = |low: Option<BigDecimal>| low.filter(Signed::is_positive).unwrap_or_default();
        let positive = ranges.iter().filter(|(_, high)| !high.as_ref().is_some_and(Signed::is_negative));
        // A minus sign is allowed only if it can lead to a value other than -0.
        let negative = ranges.iter().rev().filter(|(low, _)| low.as_ref().is_none_or(Signed::is_negative));
        let negate_bound = |bound: &Option<BigDecimal>| bound.as_ref().map(|bound| -bound);
        let ranges_by_sign: [Vec<_>; 2] = [
            positive.map(|(low, high)| (clamp_to_zero(low.clone()), high.clone())).collect(),
            negative.map(|(low, high)| (clamp_to_zero(negate_bound(high)), negate_bound(low))).collect(),
        ];

        let iter_upper_bounds = || ranges_by_sign.iter().flatten().filter_map(|(_, high)| high.as_ref());
        let lows = ranges_by_sign.iter().flatten().map(|(low, _)| low);
        let explicit_highs =
            iter_upper_bounds().filter(|high| get_decimal_order(high) <= MAX_EXPLICIT_BOUND_DIGITS.into());
        let integer_digit_count = lows
            .chain(explicit_highs)
            .chain(&step)
            .map(|bound| get_decimal_order(bound) + 1)
            .fold(MAX_INTEGER_DIGITS.into(), i64::max);
        let is_enumeration = ranges_by_sign.iter().flatten().all(|(low, high)| high.as_ref() == Some(low));
        let last_digit =
            iter_upper_bounds().chain(&step).map(BigDecimal::fractional_digit_count).fold(0, i64::max);
        let fraction_digit_count = if is_enumeration || step.is_some() {
            last_digit + i64::from(MAX_TRAILING_ZEROS)
        } else {
            last_digit.max(MAX_FRACTION_DIGITS.into())
        };
        let mut shape = Self {
            integer_digit_count: integer_digit_count as u32,
            fraction_digit_count: if is_integer { 0 } else { fraction_digit_count as u32 },
            intervals: Default::default(),
            is_unconstrained: [false; 2],
            step: BigUint::one(),
            excluded: Vec::new(),
            allows_exponent: step.is_none() && excluded.is_empty(),
        };
        shape.step = step.map_or_else(BigUint::one, |step| shape.compute_step_in_units(&step));
        shape.excluded = excluded.iter().map(|step| shape.compute_step_in_units(step)).collect();
        for (sign, bounds) in ranges_by_sign.into_iter().enumerate() {
            let has_no_bounds = matches!(&bounds[..], [(low, None)] if low.is_zero());
            shape.is_unconstrained[sign] = has_no_bounds && shape.step.is_one() && excluded.is_empty();
            shape.intervals[sign] =
                bounds.into_iter().filter_map(|(low, high)| shape.make_interval(low, high)).collect();
        }
        shape.intervals[1].retain(|interval| !interval.high.is_zero());
        shape.intervals.iter().any(|intervals| !intervals.is_empty()).then_some(shape)
    }

    /// Whether every interval is a single value.
    pub fn is_enumeration(&self) -> bool {
        self.intervals
            .iter()
            .flatten()
            .all(|interval| interval.exact_high.as_ref() == Some(&interval.exact_low))
    }

    /// The values of a shape for which [`Self::is_enumeration`] holds, each in plain decimal notation.
    pub fn list_values(&self) -> impl Iterator<Item = String> {
        let signed = self
            .intervals
            .iter()
            .zip(["", "-"])
            .flat_map(|(intervals, sign)| intervals.iter().map(move |interval| (sign, interval)));
        signed.map(|(sign, interval)| format!("{sign}{}", interval.exact_low.normalized().to_plain_string()))
    }

    fn to_units(&self, value: &BigDecimal, rounding: RoundingMode) -> BigUint {
        value
            .with_scale_round(self.fraction_digit_count.into(), rounding)
            .into_bigint_and_scale()
            .0
            .into_parts()
            .1
    }

    fn compute_step_in_units(&self, step: &BigDecimal) -> BigUint {
        let scale = step.fractional_digit_count().max(self.fraction_digit_count.into());
        let scaled_step = step.with_scale(scale).into_bigint_and_scale().0.into_parts().1;
        &scaled_step / scaled_step.gcd(&get_power_of_ten(scale as u32 - self.fraction_digit_count))
    }

    fn make_interval(&self, exact_low: BigDecimal, exact_high: Option<BigDecimal>) -> Option<Interval> {
        let max_magnitude = &*get_power_of_ten(self.integer_digit_count + self.fraction_digit_count) - 1u8;
        let high = exact_high
            .as_ref()
            .map(|high| self.to_units(high, RoundingMode::Floor))
            .filter(|high| *high < max_magnitude);
        let high = high.unwrap_or(max_magnitude).prev_multiple_of(&self.step);
        let low = self.list_multiples(self.to_units(&exact_low, RoundingMode::Ceiling), &self.step).next()?;
        (low <= high).then_some(Interval { low, high, exact_low, exact_high })
    }

    /// The first multiples of `step` from `low` on that are not excluded.
    fn list_multiples(&self, low: BigUint, step: &BigUint) -> impl Iterator<Item = BigUint> {
        let first = if step.is_one() { low } else { low.next_multiple_of(step) };
        let multiples = std::iter::successors(Some(first), move |value| {
            (!self.excluded.is_empty()).then(|| value + step)
        });
        let multiples = multiples.take(MAX_CANDIDATE_MULTIPLES);
        multiples.filter(|value| !self.excluded.iter().any(|excluded| value.is_multiple_of(excluded)))
    }

    /// The interval that contains a multiple of `step` in `low..end`.
    fn find_interval(
        &self,
        lexer: NumberLexer,
        low: &BigUint,
        end: &BigUint,
        step: &BigUint,
    ) -> Option<&Interval> {
        let intervals = &self.intervals[usize::from(lexer.is_negative)];
        let overlapping = intervals[intervals.partition_point(|interval| interval.high < *low)..]
            .iter()
            .take_while(|interval| interval.low < *end);
        overlapping.into_iter().find(|interval| {
            (step.is_one() && self.excluded.is_empty())
                || self
                    .list_multiples(low.max(&interval.low).clone(), step)
                    .next()
                    .is_some_and(|value| value <= interval.high && value < *end)
        })
    }

    /// The minimum number of additional integer digits with which the prefix reaches a multiple of `step`.
    fn count_missing_integer_digits(&self, number_prefix: NumberPrefix, step: &BigUint) -> Option<u32> {
        let lexer = number_prefix.lexer;
        let highest = &self.intervals[usize::from(lexer.is_negative)].last()?.high;
        let unit = get_power_of_ten(self.fraction_digit_count - u32::from(lexer.fraction_digit_count));
        let mut low = number_prefix.get_mantissa() * &*unit;
        let mut end = &low + &*unit;
        let digit_counts = match lexer.phase {
            Phase::Start | Phase::Minus => 1..=self.integer_digit_count,
            Phase::Integer => 0..=self.integer_digit_count - u32::from(lexer.integer_digit_count),
            _ => 0..=0,
        };
        if *digit_counts.start() == 1 {
            end *= 10u8;
        }
        for count in digit_counts {
            if low > *highest {
                break;
            }
            if self.find_interval(lexer, &low, &end, step).is_some() {
                return Some(count);
            }
            low *= 10u8;
            end *= 10u8;
        }
        None
    }

    fn find_mantissa_interval(&self, number_prefix: NumberPrefix) -> Option<&Interval> {
        let value = number_prefix.get_mantissa()
            * &*get_power_of_ten(
                self.fraction_digit_count - u32::from(number_prefix.lexer.fraction_digit_count),
            );
        self.find_interval(number_prefix.lexer, &value, &(&value + 1u8), &self.step)
    }

    /// The exponents that keep the value within the mantissa's interval, and within the range of a double.
    fn compute_exponent_range(&self, number_prefix: NumberPrefix) -> Option<RangeInclusive<i64>> {
        let interval = self.find_mantissa_interval(number_prefix)?;
        let scale_by_exponent = |exponent: i64| {
            BigDecimal::new(
                number_prefix.get_mantissa().into(),
                i64::from(number_prefix.lexer.fraction_digit_count) - exponent,
            )
        };
        let min_value = BigDecimal::new(BigInt::one(), 324).max(interval.exact_low.clone());
        let max_value = BigDecimal::new(17_976_931_348_623_157u64.into(), -292);
        let max_value = interval.exact_high.as_ref().map_or(&max_value, |high| high.min(&max_value));
        let (min_exponent, max_exponent) = (
            get_decimal_order(&min_value) - get_decimal_order(&scale_by_exponent(0)),
            get_decimal_order(max_value) - get_decimal_order(&scale_by_exponent(0)),
        );
        Some(
            (min_exponent + i64::from(scale_by_exponent(min_exponent) < min_value)).min(0)
                ..=(max_exponent - i64::from(scale_by_exponent(max_exponent) > *max_value)).max(0),
        )
    }

    fn is_unconstrained(&self, lexer: NumberLexer) -> bool {
        self.is_unconstrained[usize::from(lexer.is_negative)]
    }

    /// Whether a prefix that was live before its last byte still is.
    pub fn is_live(&self, number_prefix: NumberPrefix) -> bool {
        let lexer = number_prefix.lexer;
        match lexer.phase {
            Phase::Start | Phase::ExponentSign => true,
            Phase::Minus => !self.intervals[1].is_empty(),
            Phase::E => {
                self.allows_exponent
                    && number_prefix.digits.iter().any(|&digit| digit != 0)
                    && (self.is_unconstrained(lexer) || self.find_mantissa_interval(number_prefix).is_some())
            }
            Phase::Exponent => self
                .compute_exponent_range(number_prefix)
                .is_some_and(|range| range.contains(&lexer.get_exponent())),
            Phase::Point if self.fraction_digit_count == 0 => false,
            _ => {
                u32::from(lexer.integer_digit_count) <= self.integer_digit_count
                    && u32::from(lexer.fraction_digit_count) <= self.fraction_digit_count
                    && (self.is_unconstrained(lexer)
                        || self.count_missing_integer_digits(number_prefix, &self.step).is_some())
            }
        }
    }

    /// Whether a live prefix is a complete, valid number.
    pub fn is_accepting(&self, number_prefix: NumberPrefix) -> bool {
        let lexer = number_prefix.lexer;
        lexer.can_end()
            && (lexer.phase == Phase::Exponent
                || self.is_unconstrained(lexer)
                || self.find_mantissa_interval(number_prefix).is_some())
    }

    /// The number of characters that complete a live prefix to a short value.
    pub fn compute_distance(&self, number_prefix: NumberPrefix) -> Option<u32> {
        let lexer = number_prefix.lexer;
        if lexer.phase >= Phase::E || self.is_unconstrained(lexer) {
            return Some(u32::from(!lexer.can_end()));
        }
        let (has_point, consumed_fraction_digits) =
            (lexer.phase >= Phase::Point, u32::from(lexer.fraction_digit_count));
        (consumed_fraction_digits.max(has_point.into())..=self.fraction_digit_count).find_map(
            |decimal_places| {
                let step = self.step.lcm(&get_power_of_ten(self.fraction_digit_count - decimal_places));
                Some(
                    self.count_missing_integer_digits(number_prefix, &step)?
                        + u32::from(decimal_places > 0 && !has_point)
                        + decimal_places
                        - consumed_fraction_digits,
                )
            },
        )
    }

    pub fn compute_cost(&self) -> u32 {
        let distance_after = |lexer| self.compute_distance(NumberPrefix { lexer, digits: &[] });
        let compute_negative_distance = || Some(distance_after(NumberLexer::default().push_byte(b'-')?)? + 1);
        distance_after(NumberLexer::default())
            .or_else(compute_negative_distance)
            .unwrap_or(super::node::INFINITE_COST)
    }

    /// A lower bound on the number of its values, capped at `limit`.
    pub fn count_values(&self, limit: u32) -> u32 {
        let count_in_interval = |interval: &Interval| match self.excluded[..] {
            [] => ((&interval.high - &interval.low) / &self.step + 1u8).to_u32().unwrap_or(u32::MAX),
            _ => self
                .list_multiples(interval.low.clone(), &self.step)
                .filter(|value| *value <= interval.high)
                .count() as u32,
        };
        let total = self
            .intervals
            .iter()
            .flatten()
            .map(|interval| u64::from(count_in_interval(interval)))
            .sum::<u64>();
        let negative_zero = self.intervals[1].first().is_some_and(|interval| interval.low.is_zero());
        (total - u64::from(negative_zero)).min(limit.into()) as u32
    }
}
