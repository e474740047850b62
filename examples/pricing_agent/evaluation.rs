//! Runs the agent over labelled messages, and counts each kind of failure separately.

use std::fmt;

use reqwest::Url;
use serde::Deserialize;

use crate::agent::{self, AgentError, Outcome};
use crate::audit::AuditLog;
use crate::client::{Client, ClientError};
use crate::policy::Rejection;

/// Model-written and model-labelled.
const CASES_JSONL: &str = include_str!("messages.jsonl");

#[derive(Deserialize)]
pub struct EvaluationCase {
    pub user_id: String,
    pub needs_pricing: bool,
    pub message: String,
}

/// A misrouted message is still processed, so it can increment two counts.
#[derive(Debug, Default, PartialEq)]
pub struct EvaluationCounts {
    pub message_count: usize,
    pub incomplete_count: usize,
    pub schema_failure_count: usize,
    pub false_negative_count: usize,
    pub false_positive_count: usize,
    pub policy_rejection_count: usize,
    pub approval_count: usize,
}

pub fn load_cases() -> impl Iterator<Item = EvaluationCase> {
    CASES_JSONL
        .lines()
        .map(|line| serde_json::from_str(line).expect("messages.jsonl has a valid case on each line"))
}

/// Returns early on an error that the model did not cause, such as an unreachable server.
pub fn evaluate_cases(
    url: &Url,
    cases: impl Iterator<Item = EvaluationCase>,
) -> Result<EvaluationCounts, AgentError> {
    let (client, mut counts) = (Client::connect_to_server(url)?, EvaluationCounts::default());
    for case in cases {
        counts.message_count += 1;
        match counts.run_case(&client, &case) {
            Ok(Outcome::Responded) => {}
            Ok(Outcome::Approved(_)) => counts.approval_count += 1,
            // The schema has this bound too.
            Ok(Outcome::Rejected(Rejection::ProposalOutOfRange(_)))
            | Err(AgentError::Client(ClientError::Malformed(_) | ClientError::Empty)) => {
                counts.schema_failure_count += 1
            }
            Ok(Outcome::Rejected(_)) => counts.policy_rejection_count += 1,
            Err(AgentError::Client(ClientError::Incomplete(_) | ClientError::ModelRefusal(_))) => {
                counts.incomplete_count += 1
            }
            Err(error) => return Err(error),
        }
    }
    Ok(counts)
}

impl EvaluationCounts {
    fn run_case(&mut self, client: &Client, case: &EvaluationCase) -> Result<Outcome, AgentError> {
        let audit = &mut AuditLog::default();
        let is_priced = agent::route_message(client, &case.user_id, &case.message, audit)?;
        if is_priced != case.needs_pricing {
            eprintln!(
                "{} {:?}",
                if is_priced { "priced needlessly:" } else { "not priced:       " },
                case.message
            );
            *(if is_priced { &mut self.false_positive_count } else { &mut self.false_negative_count }) += 1;
        }
        if is_priced { agent::compute_discount(client, &case.user_id, audit) } else { Ok(Outcome::Responded) }
    }
}

impl fmt::Display for EvaluationCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            ("Messages", self.message_count),
            ("Incomplete outputs", self.incomplete_count),
            ("Schema failures", self.schema_failure_count),
            ("Routing mistakes", self.false_negative_count + self.false_positive_count),
            ("  not priced", self.false_negative_count),
            ("  priced needlessly", self.false_positive_count),
            ("Policy rejections", self.policy_rejection_count),
            ("Approvals", self.approval_count),
        ];
        counts.iter().try_for_each(|(name, count)| writeln!(f, "{name:<20}{count:>4}"))
    }
}
