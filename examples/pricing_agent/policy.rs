//! The pricing policy. The model only proposes a discount; this module approves or rejects it.

use rust_decimal::{Decimal, RoundingStrategy};
use serde_json::Number;

use crate::number::to_decimal;

pub const MAX_DISCOUNT_PERCENT: u8 = 20;

#[derive(Debug, PartialEq)]
pub struct Approval {
    pub percent: Decimal,
    pub cost: Decimal,
    pub gross_profit: Decimal,
}

/// The first rule that a proposal violates. The variants are in the order of the checks.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the cart value, {0}, is not above 0")]
    EmptyCart(Decimal),
    #[error("the margin, {0}, is not within 0 to 1")]
    MarginOutOfRange(Decimal),
    #[error("the proposal, {0}%, is not within 0 to {MAX_DISCOUNT_PERCENT}")]
    ProposalOutOfRange(Number),
    #[error("a discount of {percent}% is more than the margin of {margin_percent}%")]
    AboveMargin { percent: Decimal, margin_percent: Decimal },
    #[error("the discount costs ${cost}, more than the gross profit of ${gross_profit}")]
    AboveProfit { cost: Decimal, gross_profit: Decimal },
}

/// Approves or rejects `proposal`, in percent, for a cart whose `margin` is a fraction of its value.
pub fn review_proposal(
    cart_value: Decimal,
    margin: Decimal,
    proposal: &Number,
) -> Result<Approval, Rejection> {
    if cart_value <= Decimal::ZERO {
        return Err(Rejection::EmptyCart(cart_value));
    }
    if !(Decimal::ZERO..=Decimal::ONE).contains(&margin) {
        return Err(Rejection::MarginOutOfRange(margin));
    }
    let proposed = to_decimal(proposal);
    if !(Decimal::ZERO..=MAX_DISCOUNT_PERCENT.into()).contains(&proposed) {
        return Err(Rejection::ProposalOutOfRange(proposal.clone()));
    }

    let percent = proposed.round_dp_with_strategy(2, RoundingStrategy::ToZero);
    let margin_percent = (margin * Decimal::ONE_HUNDRED).normalize();
    if percent > margin_percent {
        return Err(Rejection::AboveMargin { percent, margin_percent });
    }
    // The same limit as an amount, which still holds if a discount ever costs more than its percentage.
    // Neither factor is above 1, so neither product can overflow.
    let cost = cart_value * (percent / Decimal::ONE_HUNDRED);
    let gross_profit = cart_value * margin;
    if cost > gross_profit {
        return Err(Rejection::AboveProfit { cost, gross_profit });
    }
    Ok(Approval { percent, cost, gross_profit })
}
