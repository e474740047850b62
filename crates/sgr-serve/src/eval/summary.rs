//! Scores each response, and summarizes the results.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use jsonschema::Validator;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::cases::Case;
use super::client::CaseResponse;

/// The z-score of a 95% confidence interval.
const Z_SCORE: f64 = 1.96;
const ABSENT: &str = "(absent)";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[serde(rename = "right")]
    Correct,
    WrongValues,
    SchemaFailure,
    Incomplete,
    RequestError,
}

/// One line of the results file.
#[derive(Serialize)]
pub struct Record<'a> {
    pub line: usize,
    id: &'a Option<Value>,
    pub outcome: Outcome,
    #[serde(rename = "problem")]
    pub error_message: Option<String>,
    expected: &'a Map<String, Value>,
    /// The pointers whose values are not as expected.
    wrong: Vec<&'a str>,
    /// The parsed output, if it is complete and valid.
    value: Option<Value>,
    choice: Value,
    usage: Value,
    seconds: Option<f64>,
}

impl<'a> Record<'a> {
    pub fn new(case: &'a Case, response: anyhow::Result<CaseResponse>, validator: &Validator) -> Self {
        let validation = match &response {
            Ok(response) => parse_valid_value(&response.choice, validator),
            Err(error) => Err((Outcome::RequestError, format!("{error:#}"))),
        };
        let mut wrong = Vec::new();
        let (outcome, error_message, value) = match validation {
            Ok(value) => {
                let is_wrong = |(pointer, expected_value): &(&String, &Value)| {
                    !value.pointer(pointer).is_some_and(|actual| are_equal(actual, expected_value))
                };
                wrong.extend(case.expected.iter().filter(is_wrong).map(|(pointer, _)| pointer.as_str()));
                (if wrong.is_empty() { Outcome::Correct } else { Outcome::WrongValues }, None, Some(value))
            }
            Err((outcome, error_message)) => (outcome, Some(error_message), None),
        };
        let (choice, usage, seconds) = response
            .map(|response| (response.choice, response.usage, Some(response.seconds)))
            .unwrap_or_default();
        Self {
            line: case.line,
            id: &case.id,
            outcome,
            error_message,
            expected: &case.expected,
            wrong,
            value,
            choice,
            usage,
            seconds,
        }
    }
}

/// An output that parses may still be truncated, so `finish_reason` is checked first.
fn parse_valid_value(choice: &Value, validator: &Validator) -> Result<Value, (Outcome, String)> {
    if choice["finish_reason"] != "stop" {
        return Err((Outcome::Incomplete, format!("its finish_reason is {}", choice["finish_reason"])));
    }
    let value = serde_json::from_str(choice["message"]["content"].as_str().unwrap_or_default())
        .map_err(|error| (Outcome::SchemaFailure, format!("it is not JSON: {error}")))?;
    let schema_error =
        validator.validate(&value).err().map(|error| format!("at #{}: {error}", error.instance_path()));
    schema_error.map_or(Ok(value), |schema_error| Err((Outcome::SchemaFailure, schema_error)))
}

/// As JSON Schema compares values, so that `1.0` equals `1`.
fn are_equal(actual: &Value, expected_value: &Value) -> bool {
    actual == expected_value || jsonschema::is_valid(&json!({"const": expected_value}), actual)
}

/// The Wilson score interval, which is accurate for few cases and for proportions near 0 and 1.
fn compute_wilson_interval(correct_count: usize, case_count: usize) -> [f64; 2] {
    let (correct_count, case_count) = (correct_count as f64, case_count as f64);
    let margin = Z_SCORE
        * (correct_count * (case_count - correct_count) / case_count + Z_SCORE * Z_SCORE / 4.0).sqrt();
    [-margin, margin].map(|offset| {
        ((correct_count + Z_SCORE * Z_SCORE / 2.0 + offset) / (case_count + Z_SCORE * Z_SCORE))
            .clamp(0.0, 1.0)
    })
}

/// The values of every `enum` and `const` in a schema.
fn collect_enum_members<'a>(schema: &'a Value, members: &mut Vec<&'a Value>) {
    members.extend(schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")));
    let children =
        schema.as_object().into_iter().flat_map(Map::values).chain(schema.as_array().into_iter().flatten());
    children.for_each(|child| collect_enum_members(child, members));
}

pub struct Summary<'a> {
    pub records: &'a [Record<'a>],
    pub schema: &'a Value,
    pub seconds: f64,
}

impl Summary<'_> {
    fn list_labeled_records<'a>(
        &'a self,
        pointer: &'a str,
    ) -> impl Iterator<Item = (&'a Value, &'a Record<'a>)> {
        self.records.iter().filter_map(move |record| Some((record.expected.get(pointer)?, record)))
    }

    fn build_outcome_table(&self) -> Table {
        let names = [
            ("Right", Outcome::Correct),
            ("Wrong values", Outcome::WrongValues),
            ("Schema failures", Outcome::SchemaFailure),
            ("Incomplete outputs", Outcome::Incomplete),
            ("Request errors", Outcome::RequestError),
        ];
        let count_records = |outcome| self.records.iter().filter(|record| record.outcome == outcome).count();
        let counts = [("Cases", self.records.len())]
            .into_iter()
            .chain(names.map(|(name, outcome)| (name, count_records(outcome))));
        Table(counts.map(|(name, count)| vec![name.into(), count.to_string()]).collect())
    }

    /// A case with no valid output counts as incorrect for each of its fields.
    fn build_accuracy_row(&self, pointer: &str) -> Vec<String> {
        let case_count = self.list_labeled_records(pointer).count();
        let invalid_count =
            self.list_labeled_records(pointer).filter(|(_, record)| record.value.is_none()).count();
        let wrong_count =
            self.list_labeled_records(pointer).filter(|(_, record)| record.wrong.contains(&pointer)).count();
        let (correct_count, format_percent) =
            (case_count - invalid_count - wrong_count, |fraction: f64| format!("{:.1}%", 100.0 * fraction));
        let percentages = [
            format_percent(correct_count as f64 / case_count as f64),
            compute_wilson_interval(correct_count, case_count).map(format_percent).join(" to "),
        ];
        let counts = [correct_count, wrong_count, invalid_count].map(|count| count.to_string());
        [pointer.escape_debug().to_string()].into_iter().chain(counts).chain(percentages).collect()
    }

    fn build_confusion_matrix(&self, pointer: &str) -> Table {
        let pairs = self.list_labeled_records(pointer).filter_map(|(expected_value, record)| {
            let value = record.value.as_ref()?;
            let actual =
                if record.wrong.contains(&pointer) { value.pointer(pointer) } else { Some(expected_value) };
            Some([expected_value.to_string(), actual.map_or(ABSENT.into(), Value::to_string)])
        });
        let pairs = Vec::from_iter(pairs);
        let (labels, columns) = (
            BTreeSet::from_iter(pairs.iter().map(|pair| &pair[0])),
            BTreeSet::from_iter(pairs.iter().flatten()),
        );
        let header = [format!("{}: expected \\ actual", pointer.escape_debug())]
            .into_iter()
            .chain(columns.iter().copied().cloned());
        let rows = labels.into_iter().map(|expected_value| {
            let count_pairs = |column: &&String| {
                pairs.iter().filter(|pair| [expected_value, column] == [&pair[0], &pair[1]]).count()
            };
            [expected_value.clone()]
                .into_iter()
                .chain(columns.iter().map(|column| count_pairs(column).to_string()))
                .collect()
        });
        Table([header.collect()].into_iter().chain(rows).collect())
    }

    fn write_usage_and_latency(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let sum_tokens =
            |kind: &str| self.records.iter().filter_map(|record| record.usage[kind].as_u64()).sum::<u64>();
        let (prompt_token_count, output_token_count) =
            (sum_tokens("prompt_tokens"), sum_tokens("completion_tokens"));
        writeln!(
            formatter,
            "Tokens   {prompt_token_count} in prompts, {output_token_count} in outputs, {:.1} a second",
            output_token_count as f64 / self.seconds
        )?;
        let mut latencies = Vec::from_iter(self.records.iter().filter_map(|record| record.seconds));
        latencies.sort_by(f64::total_cmp);
        let Some(slowest) = latencies.last() else { return Ok(()) };
        let [median, p95] =
            [50, 95].map(|percentile| latencies[(latencies.len() * percentile).div_ceil(100) - 1]);
        writeln!(formatter, "Latency  median {median:.2} s, p95 {p95:.2} s, slowest {slowest:.2} s")
    }
}

impl Display for Summary<'_> {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{}", self.build_outcome_table())?;
        let pointers = BTreeSet::from_iter(self.records.iter().flat_map(|record| record.expected.keys()));
        let header =
            ["Field", "Right", "Wrong", "No valid output", "Accuracy", "95% interval"].map(String::from);
        let fields = pointers.iter().map(|pointer| self.build_accuracy_row(pointer));
        writeln!(formatter, "{}", Table([header.into()].into_iter().chain(fields).collect()))?;

        let mut members = Vec::new();
        collect_enum_members(self.schema, &mut members);
        for pointer in pointers {
            let is_member = |value: &Value| {
                value.is_boolean() || value.is_null() || members.iter().any(|member| are_equal(value, member))
            };
            let has_enum_value = |record: &Record| {
                record.value.as_ref().and_then(|value| value.pointer(pointer)).is_none_or(is_member)
            };
            if self.list_labeled_records(pointer).any(|(expected_value, _)| is_member(expected_value))
                && self.list_labeled_records(pointer).all(|(_, record)| has_enum_value(record))
            {
                writeln!(formatter, "{}", self.build_confusion_matrix(pointer))?;
            }
        }
        self.write_usage_and_latency(formatter)
    }
}

/// Its first column is aligned left, and the others right.
struct Table(Vec<Vec<String>>);

impl Display for Table {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let get_width =
            |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.0[0].len()).map(get_width));
        for row in &self.0 {
            write!(formatter, "{:<1$}", row[0], widths[0])?;
            row.iter()
                .zip(&widths)
                .skip(1)
                .try_for_each(|(cell, width)| write!(formatter, "  {cell:>width$}"))?;
            writeln!(formatter)?;
        }
        Ok(())
    }
}
