//! The audit log of one message: a labelled line for each step.

use std::fmt;

use rust_decimal::Decimal;

#[derive(Default)]
pub struct AuditLog {
    lines: Vec<(&'static str, String)>,
}

impl AuditLog {
    /// Records a trusted value, which this program computed.
    pub fn record_fact(&mut self, label: &'static str, fact: impl fmt::Display) {
        self.lines.push((label, fact.to_string()));
    }

    /// Records untrusted `text` from the model or the customer. It is quoted and escaped, so it can neither
    /// start a new line nor inject terminal control sequences.
    pub fn record_quoted(&mut self, label: &'static str, text: &str) {
        self.record_fact(label, format_args!("{text:?}"));
    }
}

impl fmt::Display for AuditLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|(label, value)| writeln!(f, "{:<18}{value}", format!("{label}:")))
    }
}

/// Formats `amount` with at least two decimal places, without rounding.
pub fn format_dollars(amount: Decimal) -> String {
    let amount = amount.normalize();
    format!("${amount:.*}", amount.scale().max(2) as usize)
}
