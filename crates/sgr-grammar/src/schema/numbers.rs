//! Sets of numbers, in exact decimals.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, FromPrimitive, One, Zero};
use num_integer::Integer;

use crate::error::{CompileErrorKind, make_excerpt};
use crate::json::NumberShape;

/// Large enough for every double, and small enough that no bound makes arithmetic slow.
const MAX_DIGITS: usize = 400;

/// A position between numbers (a Dedekind cut), so that open and closed bounds need no separate cases.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum IntervalBound {
    NegativeInfinity,
    At(BigDecimal, Side),
    PositiveInfinity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Side {
    Below,
    Above,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NumberSet {
    /// Sorted and disjoint.
    pub ranges: Vec<(IntervalBound, IntervalBound)>,
    pub divisibility: Divisibility,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Divisibility {
    /// Generated without a fraction or an exponent.
    pub is_integer: bool,
    pub multiple_of: Option<BigDecimal>,
    pub not_multiple_of: Vec<BigDecimal>,
}

pub fn parse_decimal(number: &serde_json::Number) -> Result<BigDecimal, CompileErrorKind> {
    let text = number.as_str();
    let parsed = (text.len() <= 2 * MAX_DIGITS).then(|| text.parse::<BigDecimal>().ok()).flatten();
    let is_within_bounds = |value: &BigDecimal| {
        let after_point = value.fractional_digit_count();
        after_point.max((value.digits() as i64).saturating_sub(after_point)) <= MAX_DIGITS as i64
    };
    let expected = "a number of at most 400 digits on either side of the point";
    Ok(parsed
        .filter(is_within_bounds)
        .ok_or_else(|| CompileErrorKind::Malformed { expected, found: make_excerpt(text) })?
        .normalized())
}

impl Divisibility {
    pub fn check_size(&self) -> Result<(), CompileErrorKind> {
        let digit_count =
            self.multiple_of.iter().chain(&self.not_multiple_of).map(BigDecimal::digits).sum::<u64>();
        let subject = "the number of digits in the combined multipleOf values";
        (digit_count <= MAX_DIGITS as u64).then_some(()).ok_or(CompileErrorKind::TooLarge {
            subject,
            limit: MAX_DIGITS,
            suggestion: "combine fewer",
        })
    }

    fn compute_step(&self) -> Option<BigDecimal> {
        compute_lcm(self.multiple_of.clone(), self.is_integer.then(BigDecimal::one))
    }
}

impl NumberSet {
    pub fn new_universal() -> Self {
        Self {
            ranges: vec![(IntervalBound::NegativeInfinity, IntervalBound::PositiveInfinity)],
            divisibility: Divisibility::default(),
        }
    }

    pub fn from_value(value: BigDecimal) -> Self {
        Self {
            ranges: vec![(
                IntervalBound::At(value.clone(), Side::Below),
                IntervalBound::At(value, Side::Above),
            )],
            ..Self::new_universal()
        }
    }

    /// `None` if the set is trivially empty.
    pub fn into_non_empty(mut self) -> Option<Self> {
        self.ranges.retain(|(low, high)| low < high);
        let divisibility = &self.divisibility;
        let is_excluded =
            |value: &BigDecimal| divisibility.not_multiple_of.iter().any(|other| (value % other).is_zero());
        let excludes_every_multiple = !divisibility.not_multiple_of.is_empty()
            && divisibility.compute_step().is_some_and(|step| is_excluded(&step));
        (!self.ranges.is_empty() && !excludes_every_multiple).then_some(self)
    }

    pub fn intersect_set(&self, other: &Self) -> Option<Self> {
        let (left, right) = (&self.divisibility, &other.divisibility);
        let mut divisibility = Divisibility {
            is_integer: left.is_integer || right.is_integer,
            multiple_of: compute_lcm(left.multiple_of.clone(), right.multiple_of.clone()),
            not_multiple_of: [&left.not_multiple_of[..], &right.not_multiple_of].concat(),
        };
        divisibility.not_multiple_of.sort();
        divisibility.not_multiple_of.dedup();
        let (mut ranges, mut a, mut b) = (Vec::new(), &self.ranges[..], &other.ranges[..]);
        while let ([first, rest_of_a @ ..], [second, rest_of_b @ ..]) = (a, b) {
            let (low, high) = ((&first.0).max(&second.0), (&first.1).min(&second.1));
            ranges.extend((low < high).then(|| (low.clone(), high.clone())));
            if first.1 < second.1 { a = rest_of_a } else { b = rest_of_b }
        }
        Self { ranges, divisibility }.into_non_empty()
    }

    pub fn subtract_set(&self, other: &Self) -> Vec<Self> {
        if self.intersect_set(other).is_none() {
            return vec![self.clone()];
        }
        let lows = [IntervalBound::NegativeInfinity]
            .into_iter()
            .chain(other.ranges.iter().map(|range| range.1.clone()));
        let highs = other.ranges.iter().map(|range| range.0.clone()).chain([IntervalBound::PositiveInfinity]);
        let outside = Self { ranges: lows.zip(highs).collect(), ..Self::new_universal() };
        let not_on_step = other
            .divisibility
            .compute_step()
            .map(|step| Divisibility { not_multiple_of: vec![step], ..Divisibility::default() });
        let excluded = other.divisibility.not_multiple_of.iter();
        let on_excluded = excluded.map(|step| Divisibility {
            multiple_of: Some(step.clone()),
            is_integer: step.is_one(),
            ..Divisibility::default()
        });
        let other_divisibility = not_on_step
            .into_iter()
            .chain(on_excluded)
            .map(|divisibility| Self { divisibility, ..Self::new_universal() });
        [outside].into_iter().chain(other_divisibility).filter_map(|part| self.intersect_set(&part)).collect()
    }

    /// Merges the sets with equal `divisibility`, so that an enum of numbers is one set.
    pub fn merge_sets(sets: &mut Vec<Self>) {
        let mut merged: Vec<Self> = Vec::new();
        for set in sets.drain(..) {
            match merged.iter_mut().find(|earlier| earlier.divisibility == set.divisibility) {
                Some(earlier) => earlier.ranges.extend(set.ranges),
                None => merged.push(set),
            }
        }
        for set in &mut merged {
            set.ranges.sort();
            set.ranges.dedup_by(|later, earlier| {
                let touches = later.0 <= earlier.1;
                if touches && later.1 > earlier.1 {
                    earlier.1 = later.1.clone();
                }
                touches
            });
        }
        *sets = merged;
    }

    /// `None` if none of its numbers can be generated.
    pub fn to_shape(&self) -> Option<NumberShape> {
        let step = self.divisibility.compute_step();
        let to_inclusive_bound = |bound: &IntervalBound, inward: Side| match bound {
            IntervalBound::At(value, side) if *side == inward => {
                Some(close_open_bound(value, inward, self.divisibility.is_integer))
            }
            IntervalBound::At(value, _) => Some(value.clone()),
            IntervalBound::NegativeInfinity | IntervalBound::PositiveInfinity => None,
        };
        let ranges = self
            .ranges
            .iter()
            .map(|(low, high)| (to_inclusive_bound(low, Side::Above), to_inclusive_bound(high, Side::Below)));
        NumberShape::new(
            ranges.collect(),
            step,
            &self.divisibility.not_multiple_of,
            self.divisibility.is_integer,
        )
    }
}

/// The closed bound that replaces an open one. Clients parse a fraction as a double, so it is the adjacent
/// double: a closer value could round to the excluded one.
fn close_open_bound(excluded: &BigDecimal, inward: Side, is_integer: bool) -> BigDecimal {
    let (rounding, direction) = match inward {
        Side::Above => (bigdecimal::RoundingMode::Floor, 1),
        Side::Below => (bigdecimal::RoundingMode::Ceiling, -1),
    };
    let next_integer = || excluded.with_scale_round(0, rounding) + direction;
    if is_integer {
        return next_integer();
    }
    let double: f64 = excluded.to_string().parse().unwrap_or(f64::NAN);
    let next = if inward == Side::Above { double.next_up() } else { double.next_down() };
    // The shortest representation round-trips to that double, and keeps the bound's digit count low.
    let shortest = format!("{next:e}").parse::<BigDecimal>().ok().filter(|_| double.is_finite());
    // Beyond 2^53 a client may parse an integer exactly, and the shortest representation may be outside the
    // bound.
    let exact = BigDecimal::from_f64(next).filter(|_| double.is_finite() && next.abs() > 2f64.powi(53));
    exact.or(shortest).unwrap_or_else(next_integer)
}

fn compute_lcm(a: Option<BigDecimal>, b: Option<BigDecimal>) -> Option<BigDecimal> {
    let (Some(a), Some(b)) = (&a, &b) else { return a.or(b) };
    let scale = a.fractional_digit_count().max(b.fractional_digit_count());
    let to_integer = |value: &BigDecimal| -> BigInt { value.with_scale(scale).into_bigint_and_scale().0 };
    Some(BigDecimal::new(to_integer(a).lcm(&to_integer(b)), scale).normalized())
}
