//! Schema coverage and soundness: `cargo bench --bench coverage`.
//!
//! A schema passes if it compiles, and its masks accept every valid text and reject every invalid one. Each
//! compiled schema also gets random walks, whose completed texts the `jsonschema` crate validates. The run fails
//! if an invalid text is accepted or a walk reaches a dead state.

mod support;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use serde_json::Value;
use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher, NoDeadline, TokenBitmask};
use support::{InputArguments, TestCase};
use tokenizers::Tokenizer;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    inputs: InputArguments,
    /// Evaluate the texts under the default policy, instead of allowing unlisted properties
    #[arg(long)]
    default_policy: bool,
    /// The number of random walks for each schema and policy
    #[arg(long, default_value_t = 2)]
    walks: u64,
}

#[derive(Default)]
struct CoverageCounts {
    case_count: u32,
    compiled_count: u32,
    passed_count: u32,
    unsound_count: u32,
    walk_count: u32,
    failed_walk_count: u32,
    no_validator_count: u32,
}

struct CoverageEvaluator {
    tokenizer: Tokenizer,
    cache: Arc<MaskCache>,
    mask: Vec<u32>,
}

impl CoverageEvaluator {
    /// If the masks reject a token of `text`, returns the last 60 bytes up to and including that token.
    fn find_rejected_prefix(&mut self, grammar: &Grammar, text: &str) -> Result<Option<String>> {
        let (mut matcher, vocabulary, mut prefix) =
            (Matcher::new(grammar, &self.cache), self.cache.vocabulary(), Vec::new());
        for token in
            support::encode_text(&self.tokenizer, text)?.into_iter().chain([vocabulary.eos_token_ids()[0]])
        {
            matcher.fill_mask(&mut self.mask)?;
            prefix.extend_from_slice(vocabulary.bytes(token));
            if !TokenBitmask(&self.mask).contains(token) {
                return Ok(Some(
                    String::from_utf8_lossy(&prefix[prefix.len().saturating_sub(60)..]).into_owned(),
                ));
            }
            matcher.accept(token)?;
        }
        Ok(None)
    }

    /// Half of the steps sample a punctuation token, since the walk would otherwise stay in its first string.
    fn run_random_walk(
        &mut self,
        grammar: &Grammar,
        seed: u64,
        validator: Option<&jsonschema::Validator>,
    ) -> Result<()> {
        let (mut matcher, vocabulary) = (Matcher::new(grammar, &self.cache), self.cache.vocabulary());
        let (mut rng, mut text) = (fastrand::Rng::with_seed(seed), Vec::new());
        let punctuation_tokens: Vec<u32> = "\",:[{"
            .chars()
            .filter_map(|punctuation| self.tokenizer.token_to_id(&punctuation.to_string()))
            .collect();
        for _ in 0..rng.usize(..200) {
            if matcher.is_finished() {
                break;
            }
            matcher.fill_mask(&mut self.mask)?;
            vocabulary
                .eos_token_ids()
                .iter()
                .for_each(|&eos_token_id| TokenBitmask(&mut self.mask).remove(eos_token_id));
            let punctuation_tokens: Vec<u32> = punctuation_tokens
                .iter()
                .copied()
                .filter(|&punctuation| TokenBitmask(&self.mask).contains(punctuation))
                .collect();
            let punctuation = rng.choice(punctuation_tokens).filter(|_| rng.bool());
            let token = punctuation.or_else(|| sample_allowed_token(&self.mask, &mut rng));
            let token = token.with_context(|| format!("empty mask after {}", text.escape_ascii()))?;
            matcher.accept(token)?;
            text.extend_from_slice(vocabulary.bytes(token));
        }
        text.extend(
            matcher
                .find_completion_bytes(1 << 20, &NoDeadline)?
                .with_context(|| format!("no completion of {}", text.escape_ascii()))?,
        );
        let value: Value = serde_json::from_slice(&text)?;
        if let Some(Err(error)) = validator.map(|validator| validator.validate(&value)) {
            bail!("{} at {}: {value}", error.masked(), error.instance_path());
        }
        Ok(())
    }

    fn evaluate_case(
        &mut self,
        case: &TestCase,
        arguments: &Arguments,
        counts: &mut CoverageCounts,
    ) -> Result<()> {
        let mut policies = [support::make_permissive_options(), JsonOptions::default()];
        policies.rotate_left(arguments.default_policy.into());
        let [selected_result, other_result] =
            policies.map(|options| Grammar::json_schema(&case.schema, &options));
        counts.case_count += 1;
        let grammar = match selected_result {
            Ok(grammar) => grammar,
            Err(error) => {
                println!("rejected schema {}: {error}", case.name);
                return Ok(());
            }
        };
        counts.compiled_count += 1;
        let (mut accepts_all_valid, mut is_sound) = (true, true);
        for text in &case.valid {
            if let Some(prefix) = self.find_rejected_prefix(&grammar, text)? {
                println!("rejected valid text of {}: {}", case.name, prefix.escape_debug());
                accepts_all_valid = false;
            }
        }
        for text in &case.invalid {
            if self.find_rejected_prefix(&grammar, text)?.is_none() {
                println!("UNSOUND {}: {text}", case.name);
                is_sound = false;
            }
        }
        counts.passed_count += u32::from(accepts_all_valid && is_sound);
        counts.unsound_count += u32::from(!is_sound);

        if arguments.walks > 0 {
            let validator = jsonschema::options().should_validate_formats(true).build(&case.schema).ok();
            counts.no_validator_count += u32::from(validator.is_none());
            for grammar in other_result.iter().chain([&grammar]).cycle().take(2 * arguments.walks as usize) {
                counts.walk_count += 1;
                if let Err(error) =
                    self.run_random_walk(grammar, counts.walk_count.into(), validator.as_ref())
                {
                    println!("WALK {}: {error}", case.name);
                    counts.failed_walk_count += 1;
                }
            }
        }
        Ok(())
    }
}

fn sample_allowed_token(mask: &[u32], rng: &mut fastrand::Rng) -> Option<u32> {
    let start_index = rng.usize(..mask.len());
    let word_index =
        (start_index..mask.len()).chain(0..start_index).find(|&word_index| mask[word_index] != 0)?;
    let tokens: Vec<u32> = (0..32)
        .map(|bit| word_index as u32 * 32 + bit)
        .filter(|&token| TokenBitmask(mask).contains(token))
        .collect();
    rng.choice(tokens)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let tokenizer = arguments.inputs.load_tokenizer()?;
    let vocabulary = Arc::new(support::build_vocabulary(&tokenizer)?);
    let mask = vec![0; vocabulary.mask_words()];
    let mut evaluator = CoverageEvaluator {
        tokenizer,
        cache: Arc::new(MaskCache::new(vocabulary, support::MASK_CACHE_BYTES)),
        mask,
    };
    let mut counts = CoverageCounts::default();
    for case in arguments.inputs.load_cases()? {
        let case = case?;
        evaluator.evaluate_case(&case, &arguments, &mut counts).context(case.name)?;
    }
    let CoverageCounts {
        case_count,
        compiled_count,
        passed_count,
        unsound_count,
        walk_count,
        failed_walk_count,
        no_validator_count,
    } = counts;
    let to_percent = |count| 100.0 * f64::from(count) / f64::from(case_count);
    println!(
        "{case_count} schemas: {compiled_count} compile ({:.1}%), {passed_count} pass ({:.1}%)",
        to_percent(compiled_count),
        to_percent(passed_count)
    );
    println!("{unsound_count} accept an invalid text");
    println!(
        "{failed_walk_count} of {walk_count} walks failed; the validator could not compile {no_validator_count} schemas"
    );
    ensure!(unsound_count + failed_walk_count == 0, "the grammar is not sound and live");
    Ok(())
}
