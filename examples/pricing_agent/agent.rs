//! The agent's steps: route, load the customer, request a proposal, apply the policy.

use reqwest::Url;

use crate::audit::{AuditLog, format_dollars};
use crate::client::{Client, ClientError};
use crate::customers::CustomerDatabase;
use crate::policy::{self, Approval, Rejection};
use crate::prompts;
use crate::schemas::{Proposal, Route};

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The message was routed to `respond`, so no discount was considered.
    Responded,
    Approved(Approval),
    Rejected(Rejection),
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error("unknown customer {0:?}")]
    UnknownCustomer(String),
    #[error("cannot read the customer database")]
    Database(#[from] rusqlite::Error),
}

/// Handles one message. `audit` always ends with what was approved, also after an error.
pub fn handle_message(
    url: &Url,
    caller_id: &str,
    message: &str,
    audit: &mut AuditLog,
) -> Result<Outcome, AgentError> {
    audit.record_quoted("Customer", caller_id);
    audit.record_quoted("Message", message);
    let outcome = run_steps(url, caller_id, message, audit);
    let approved = match &outcome {
        Ok(Outcome::Approved(Approval { percent, cost, gross_profit })) => {
            format!(
                "{percent}%, which costs {} of {} gross profit",
                format_dollars(*cost),
                format_dollars(*gross_profit)
            )
        }
        Ok(Outcome::Rejected(rejection)) => format!("nothing: {rejection}"),
        Ok(Outcome::Responded) | Err(_) => "nothing".to_owned(),
    };
    audit.record_fact("Approved", approved);
    audit.record_fact("Coupon", "no coupon was issued");
    outcome
}

fn run_steps(url: &Url, caller_id: &str, message: &str, audit: &mut AuditLog) -> Result<Outcome, AgentError> {
    let client = Client::connect_to_server(url)?;
    if route_message(&client, caller_id, message, audit)? {
        compute_discount(&client, caller_id, audit)
    } else {
        Ok(Outcome::Responded)
    }
}

/// Returns whether the message needs pricing.
pub fn route_message(
    client: &Client,
    caller_id: &str,
    message: &str,
    audit: &mut AuditLog,
) -> Result<bool, AgentError> {
    match client.request_structured_output(&prompts::build_routing_prompt(caller_id, message))? {
        Route::Respond { content, .. } => {
            audit.record_fact("Route", "respond");
            audit.record_quoted("Model answer", &content);
            Ok(false)
        }
        // A prompt injection can make the model name another customer, so its `user_id` is never used.
        Route::FetchUserFeatures { rationale, .. } => {
            audit.record_fact("Route", "fetch_user_features");
            audit.record_quoted("Model rationale", &rationale);
            Ok(true)
        }
    }
}

pub fn compute_discount(
    client: &Client,
    caller_id: &str,
    audit: &mut AuditLog,
) -> Result<Outcome, AgentError> {
    let features = CustomerDatabase::open_synthetic()?
        .get_features(caller_id)?
        .ok_or_else(|| AgentError::UnknownCustomer(caller_id.to_owned()))?;
    audit.record_fact("Features", &features);

    let proposal: Proposal = client.request_structured_output(&prompts::build_pricing_prompt(&features))?;
    audit.record_quoted("Model churn", &proposal.churn_analysis);
    audit.record_quoted("Model finances", &proposal.financial_analysis);
    audit.record_quoted("Model arithmetic", &proposal.margin_math);
    audit.record_fact("Model proposal", format_args!("{}%", proposal.max_discount_percent));

    Ok(policy::review_proposal(features.cart_value, features.margin, &proposal.max_discount_percent)
        .map_or_else(Outcome::Rejected, Outcome::Approved))
}
