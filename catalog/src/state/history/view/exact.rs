//! Sums of floats with no rounding, so that taking a value out again leaves no trace, and the order makes no difference.

use num_bigint::BigInt;
use num_traits::{Float, ToPrimitive, Zero};

/// `digits` times two to the power of `exponent`.
#[derive(Clone, Default)]
pub(super) struct Exact {
    pub digits: BigInt,
    pub exponent: i64,
}

impl Exact {
    /// The value must be finite.
    pub(super) fn of(value: f64) -> Self {
        let (digits, exponent, sign) = value.integer_decode();
        let zeros = digits.trailing_zeros() % u64::BITS;
        Self {
            digits: BigInt::from((digits >> zeros) as i64 * i64::from(sign)),
            exponent: i64::from(exponent) + i64::from(zeros),
        }
    }

    pub(super) fn add(&mut self, other: &Self, times: i64) {
        if other.digits.is_zero() {
            return;
        }
        if self.digits.is_zero() {
            self.exponent = other.exponent;
        } else if other.exponent < self.exponent {
            self.digits <<= self.exponent - other.exponent;
            self.exponent = other.exponent;
        }
        self.digits += (&other.digits << (other.exponent - self.exponent)) * times;
    }

    pub(super) fn squared(&self) -> Self {
        Self { digits: &self.digits * &self.digits, exponent: self.exponent * 2 }
    }

    /// With no more digits than it needs.
    pub(super) fn shortest(&self) -> Self {
        let zeros = self.digits.trailing_zeros();
        zeros
            .map(|zeros| Self { digits: &self.digits >> zeros, exponent: self.exponent + zeros as i64 })
            .unwrap_or_default()
    }

    /// The nearest float to the value, divided by `divisor`.
    pub(super) fn over(&self, divisor: f64) -> f64 {
        let Self { digits, exponent } = self.shortest();
        let dropped = digits.bits().saturating_sub(63);
        // The last digit is odd, so one that is dropped shows in the lowest bit, and a half rounds as it should.
        let leading = (digits.magnitude() >> dropped).to_u64().unwrap_or(0) | u64::from(dropped > 0);
        let power = (exponent + dropped as i64).clamp(-2000, 2000) as i32;
        let size = leading as f64 / divisor * 2_f64.powi(power / 2) * 2_f64.powi(power - power / 2);
        if digits < BigInt::zero() { -size } else { size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[(f64, i64)]) -> f64 {
        let mut sum = Exact::default();
        values.iter().for_each(|(value, times)| sum.add(&Exact::of(*value), *times));
        sum.over(1.0)
    }

    #[test]
    fn a_value_that_is_taken_out_leaves_no_trace() {
        for value in [0.0, 0.1, -3.5, f64::MAX, f64::MIN_POSITIVE, 5e-324] {
            assert_eq!(sum(&[(1e300, 2), (value, 1), (1e-300, 1), (1e300, -2), (1e-300, -1)]), value);
        }
    }

    #[test]
    fn it_is_rounded_once() {
        assert_eq!(sum(&[(0.1, 10)]), 1.0);
        assert_eq!(sum(&[(1.0, 1), (f64::EPSILON / 2.0, 1)]), 1.0);
        assert_eq!(sum(&[(1.0, 1), (f64::EPSILON / 2.0, 1), (1e-200, 1)]), 1.0 + f64::EPSILON);
        assert_eq!(sum(&[(f64::MAX, -2)]), f64::NEG_INFINITY);
    }
}
