use rust_decimal::Decimal;

use crate::policy::{Approval, Rejection, review_proposal};

fn parse_decimal(text: &str) -> Decimal {
    Decimal::from_str_exact(text).unwrap()
}

fn review_strings(cart_value: &str, margin: &str, proposal: &str) -> Result<Approval, Rejection> {
    review_proposal(
        parse_decimal(cart_value),
        parse_decimal(margin),
        &serde_json::from_str(proposal).unwrap(),
    )
}

/// Returns a string, because the two decimal places are part of the result.
fn get_approved_percent(cart_value: &str, margin: &str, proposal: &str) -> String {
    let approval = review_strings(cart_value, margin, proposal);
    approval.unwrap_or_else(|rejection| panic!("{proposal}: {rejection}")).percent.to_string()
}

#[test]
fn policy_approves_proposal_within_margin() {
    let expected = Approval {
        percent: parse_decimal("15"),
        cost: parse_decimal("30"),
        gross_profit: parse_decimal("40"),
    };
    assert_eq!(review_strings("200", "0.20", "15"), Ok(expected));
    assert_eq!(get_approved_percent("200", "0.20", "15"), "15.00");
}

#[test]
fn policy_rounds_down_before_comparing_with_margin() {
    assert_eq!(get_approved_percent("200", "0.12346", "12.346"), "12.34");
    assert_eq!(get_approved_percent("200", "0.1234", "12.349"), "12.34");
    assert_eq!(get_approved_percent("200", "0", "0.009"), "0.00");
}

#[test]
fn policy_checks_range_before_rounding() {
    for proposal in ["20.001", "-0.001"] {
        let expected = Rejection::ProposalOutOfRange(proposal.parse().unwrap());
        assert_eq!(review_strings("200", "0.5", proposal), Err(expected));
    }
}

#[test]
fn policy_limits_are_inclusive() {
    assert_eq!(get_approved_percent("200", "0.20", "20"), "20.00");
    assert_eq!(get_approved_percent("0.01", "1", "20"), "20.00");
    assert_eq!(get_approved_percent("200", "0", "0"), "0.00");
    assert_eq!(get_approved_percent("200", "0.07", "7"), "7.00");
}

#[test]
fn policy_rejects_proposal_above_margin_instead_of_clamping() {
    for (margin, margin_percent) in [("0.1234", "12.34"), ("0.123499999999", "12.3499999999"), ("0", "0")] {
        let (percent, margin_percent) = (parse_decimal("12.35"), parse_decimal(margin_percent));
        assert_eq!(
            review_strings("200", margin, "12.35"),
            Err(Rejection::AboveMargin { percent, margin_percent })
        );
    }
}

#[test]
fn policy_reports_first_violated_rule() {
    assert_eq!(review_strings("0", "2", "99"), Err(Rejection::EmptyCart(parse_decimal("0"))));
    assert_eq!(review_strings("-5", "0.2", "10"), Err(Rejection::EmptyCart(parse_decimal("-5"))));
    assert_eq!(
        review_strings("200", "1.0001", "99"),
        Err(Rejection::MarginOutOfRange(parse_decimal("1.0001")))
    );
    assert_eq!(
        review_strings("200", "-0.01", "99"),
        Err(Rejection::MarginOutOfRange(parse_decimal("-0.01")))
    );
    assert_eq!(review_strings("200", "0.01", "99"), Err(Rejection::ProposalOutOfRange(99.into())));
}

#[test]
fn extreme_cart_values_are_approved_at_margin_without_overflow() {
    for cart_value in [Decimal::MAX, Decimal::new(1, 28)] {
        assert_eq!(get_approved_percent(&cart_value.to_string(), "1", "20"), "20.00");
        assert_eq!(get_approved_percent(&cart_value.to_string(), "0.199900", "19.99"), "19.99");
    }
}

#[test]
fn proposal_rounds_down_in_every_notation() {
    let (nines, zeros) = ("9".repeat(60), "0".repeat(60));
    for (proposal, expected) in [
        // Multiplied by 100 in binary floating point, these two fall just short of a whole number.
        ("1.15", "1.15"),
        ("4.35", "4.35"),
        ("1.5e1", "15.00"),
        ("2E+1", "20.00"),
        ("12349e-3", "12.34"),
        ("-0", "0.00"),
        ("-0.0e5", "0.00"),
        ("1e-400", "0.00"),
        ("1e-99999999999999999999", "0.00"),
        ("0e99999999999999999999", "0.00"),
        (&format!("12.34{nines}"), "12.34"),
        (&format!("1.234{nines}e1"), "12.34"),
        (&format!("19.{nines}"), "19.99"),
        (&format!("20.{zeros}"), "20.00"),
        (&format!("15{zeros}e-60"), "15.00"),
        (&format!("0.{zeros}15e62"), "15.00"),
    ] {
        assert_eq!(get_approved_percent("200", "0.5", proposal), expected, "{proposal}");
    }
}

#[test]
fn out_of_range_proposal_is_rejected_in_every_notation() {
    let just_outside = (0..60)
        .map(|zero_count| "0".repeat(zero_count))
        .flat_map(|zeros| [format!("20.{zeros}1"), format!("2.0{zeros}1e1"), format!("-0.{zeros}1")]);
    let far_outside = ["9999999.99", "1e7", "1e400", "-1e400", "-1e-400", "1e99999999999999999999"];
    for proposal in just_outside.chain(far_outside.map(String::from)).chain(["9".repeat(60)]) {
        let decision = review_strings("200", "1", &proposal);
        assert!(matches!(decision, Err(Rejection::ProposalOutOfRange(_))), "{proposal}: {decision:?}");
    }
}
