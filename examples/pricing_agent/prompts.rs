//! The prompt for each step.
//!
//! A 360M model needs the few-shot examples, and is sensitive to their order: after a change, test both
//! routes again.

use serde_json::json;

use crate::client::Prompt;
use crate::customers::CustomerFeatures;

pub fn build_routing_prompt(caller_id: &str, message: &str) -> Prompt {
    let make_respond_output = |content| json!({"tool_name": "respond", "content": content});
    let make_fetch_output =
        |rationale| json!({"rationale": rationale, "tool_name": "fetch_user_features", "user_id": caller_id});
    Prompt {
        instructions: "You route the messages that customers send to an online shop. If the customer asks \
            for a discount, complains about the price or may leave, give a rationale and call \
            fetch_user_features. For any other message, call respond.",
        examples: vec![
            ("Good morning!", make_respond_output("Good morning! How can I help you?")),
            (
                "This is too expensive. Can you lower the price?",
                make_fetch_output("The customer asks for a lower price."),
            ),
            ("Do you have a promo code for me?", make_fetch_output("The customer asks for a discount.")),
            (
                "I am closing my account and going to another shop.",
                make_fetch_output("The customer is about to leave."),
            ),
            (
                "Your prices keep going up, so I may stop ordering.",
                make_fetch_output("The customer may leave over prices."),
            ),
            (
                "How do I change my delivery address?",
                make_respond_output("You can change it in your account settings."),
            ),
        ],
        input: message.to_owned(),
    }
}

/// The model sees the customer's features and not their message, so the message cannot set the price.
pub fn build_pricing_prompt(features: &CustomerFeatures) -> Prompt {
    Prompt {
        instructions: "You propose discounts that keep customers. A churn probability below 0.3 is low and \
            one above 0.7 is high. For low churn we offer 2 percent. For moderate churn we offer 8 percent. \
            For high churn we offer 15 percent. Never offer more than the margin.",
        examples: vec![
            (
                "churn probability 0.20, lifetime value $900.00, cart value $80.00, margin 0.25",
                json!({
                    "churn_analysis": "A churn probability of 0.20 is low. For low churn we offer 2 percent.",
                    "financial_analysis": "The lifetime value is $900.00 and the margin is 25%.",
                    "margin_math": "Cart $80.00 * 0.25 margin = $20.00",
                    "max_discount_percent": 2,
                }),
            ),
            (
                "churn probability 0.45, lifetime value $1200.00, cart value $50.00, margin 0.32",
                json!({
                    "churn_analysis": "A churn probability of 0.45 is moderate. For moderate churn we offer 8 percent.",
                    "financial_analysis": "The lifetime value is $1200.00 and the margin is 32%.",
                    "margin_math": "Cart $50.00 * 0.32 margin = $16.00",
                    "max_discount_percent": 8,
                }),
            ),
            (
                "churn probability 0.80, lifetime value $2100.00, cart value $300.00, margin 0.40",
                json!({
                    "churn_analysis": "A churn probability of 0.80 is high. For high churn we offer 15 percent.",
                    "financial_analysis": "The lifetime value is $2100.00 and the margin is 40%.",
                    "margin_math": "Cart $300.00 * 0.40 margin = $120.00",
                    "max_discount_percent": 15,
                }),
            ),
        ],
        input: features.to_string(),
    }
}
