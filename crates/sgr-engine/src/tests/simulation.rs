//! Random arrivals, cancellations and preemptions, against each request run in isolation.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use serde_json::json;
use sgr_executor::SamplingMetadata;

use super::fake_executor::{BAD_ROW, MAX_LOGIT_ROWS, REPETITIVE_SEED, sample_row_token};
use super::*;
use crate::{FinishReason, OutputToken};

/// Events with errors as text and without the count of cached tokens, which depends on the other requests.
type ComparableEvents = Vec<Result<EngineEvent, String>>;

fn build_finished_event(reason: FinishReason) -> Result<EngineEvent, String> {
    Ok(EngineEvent::Finished(reason))
}

fn drain_comparable_events(stream: &mut OutputStream) -> ComparableEvents {
    let events =
        drain_events(stream).into_iter().filter(|event| !matches!(event, Ok(EngineEvent::Started { .. })));
    events.map(|event| event.map_err(|error| error.to_string())).collect()
}

/// The output with no pages, batches or chunks.
fn run_in_isolation(request: Request, context: usize) -> ComparableEvents {
    let Request {
        prompt_token_ids: mut tokens, mut constraint, sampling_params: sampling, top_logprobs, ..
    } = request;
    let (mut events, prompt_len) = (ComparableEvents::new(), tokens.len());
    let max_len = context.min(tokens.len() + request.max_tokens);
    for position in if request.returns_prompt_logprobs { 1 } else { tokens.len() }..max_len {
        let target_token_id = tokens.get(position).copied();
        let mask = constraint.as_mut().filter(|_| target_token_id.is_none()).map(|matcher| {
            let mut mask = vec![0; VOCAB_SIZE.div_ceil(32)];
            matcher.fill_mask(&mut mask).unwrap();
            for &token in request.stop_conditions.stop_token_ids.iter().filter(|_| matcher.is_accepting()) {
                mask[token as usize / 32] |= 1 << (token % 32);
            }
            mask
        });
        let row = SamplingMetadata {
            params: sampling,
            context: &tokens[..position],
            prompt_len,
            mask: mask.as_deref(),
            target_token_id,
            top_logprobs,
            ..SamplingMetadata::GREEDY
        };
        let sampled = match sample_row_token(&row) {
            Ok(sampled) => sampled,
            Err(error) => return [events, vec![Err(error.to_string())]].concat(),
        };
        if target_token_id.is_some() {
            events.push(Ok(EngineEvent::PromptLogprobs(sampled.logprobs.unwrap())));
            continue;
        }
        let token = sampled.token_id;
        tokens.push(token);
        let is_stop = match &constraint {
            Some(matcher) => {
                token == EOS
                    || (matcher.is_accepting() && request.stop_conditions.stop_token_ids.contains(&token))
            }
            None => {
                (token == EOS && !request.stop_conditions.ignore_eos)
                    || request.stop_conditions.stop_token_ids.contains(&token)
            }
        };
        events.push(Ok(EngineEvent::Token(OutputToken {
            id: token,
            logprobs: sampled.logprobs,
            is_stop,
            is_forced: false,
            is_length_limited: false,
        })));
        let is_finished = is_stop
            || constraint
                .as_mut()
                .is_some_and(|matcher| matcher.accept(token).map(|()| matcher.is_finished()).unwrap());
        if is_finished {
            return [events, vec![build_finished_event(FinishReason::Stop)]].concat();
        }
    }
    [events, vec![build_finished_event(FinishReason::Length)]].concat()
}

fn create_matchers() -> [Matcher; 2] {
    [json!({"type": "integer"}), json!({"type": "array", "items": {"enum": ["a", true]}, "maxItems": 3})]
        .map(compile_matcher)
}

fn generate_request(random: &mut Rng, context: usize, matchers: &[Matcher]) -> Request {
    // Prompts begin in few ways, so that they share prefixes of every length.
    let length = random.usize(1..context.min(40));
    let (family, shared) = (random.u32(..3), random.usize(..=length));
    let mut prompt: Vec<_> =
        (0..length).map(|at| if at < shared { family } else { random.u32(..2) }).collect();
    if random.usize(..30) == 0 {
        prompt[random.usize(length / 2..length)] = BAD_ROW;
    }
    let returns_prompt_logprobs = random.usize(..6) == 0;
    Request {
        sampling_params: SamplingParams {
            seed: random.u64(..=REPETITIVE_SEED),
            frequency_penalty: random.u8(..2).into(),
            ..SamplingParams::GREEDY
        },
        constraint: matchers.get(random.usize(..2 * matchers.len())).cloned(),
        stop_conditions: StopConditions {
            stop_token_ids: random.choice([&[][..], &[], &[b'5'.into(), b'u'.into()]]).unwrap().into(),
            min_tokens: 0,
            ignore_eos: random.bool(),
        },
        parent_request_id: random.u32(..),
        token_batch_size: random.usize(1..4),
        top_logprobs: (returns_prompt_logprobs || random.bool()).then_some(0),
        returns_prompt_logprobs,
        cache_scope: random.bool().then(|| "salt".into()),
        ..build_request(prompt, random.usize(..30))
    }
}

#[test]
fn outputs_equal_those_in_isolation_with_one_step_in_flight() {
    assert_eq!(run_simulation(false), (0, 0));
}

#[test]
fn outputs_equal_those_in_isolation_with_two_steps_in_flight() {
    let (overlapped_step_count, stale_row_count) = run_simulation(true);
    assert!(
        overlapped_step_count > 100_000 && stale_row_count > 10_000,
        "{overlapped_step_count}, {stale_row_count}"
    );
}

#[test]
fn outputs_of_a_large_batch_on_several_threads_equal_those_in_isolation() {
    let mut executor = FakeExecutor::new(2000, 4, true);
    executor.limits.max_logit_rows = 400;
    executor.get_step_time = |token_count| Duration::from_secs(token_count.max(400) as u64);
    let options = EngineOptions { enable_drafting: true, ..build_options(100, 400) };
    let mut harness = SchedulerHarness::from_executor(
        executor,
        options,
        WorkerPool::INLINE,
        BatchPool::spawn_workers(3).unwrap(),
    );
    for row_count in [1, 4000].into_iter().cycle().take(400) {
        harness.step_loop.scheduler.record_step_time(row_count, row_count.max(400) as f32);
    }
    let (mut random, matchers) = (Rng::with_seed(1), create_matchers());
    let requests = Vec::from_iter((0..400).map(|_| generate_request(&mut random, 1000, &matchers)));
    let streams = Vec::from_iter(requests.iter().map(|request| harness.submit_request(request.clone())));
    assert!(harness.run_until_idle().iter().any(|step| step.len() == 100));
    for (mut stream, request) in streams.into_iter().zip(requests) {
        assert_eq!(drain_comparable_events(&mut stream), run_in_isolation(request, 1000));
    }
    assert!(harness.metrics.accepted_tokens.get() > 100, "{}", harness.metrics.accepted_tokens.get());
}

/// Returns how many steps overlapped, and how many rows were stale.
fn run_simulation(is_asynchronous: bool) -> (usize, usize) {
    let (matchers, mut overlapped_step_count, mut stale_row_count) = (create_matchers(), 0, 0);
    let (mut arrivals, mut cancellations, mut preemptions, mut drafted, mut accepted) = (0, 0, 0, 0, 0);
    for seed in 0..1700 {
        let mut random = Rng::with_seed(seed);
        let (max_sequences, max_batch_tokens) = (random.usize(1..8), random.usize(1..48));
        let options = EngineOptions {
            enable_prefix_caching: seed % 4 != 0,
            enable_drafting: seed % 3 != 0,
            // With a timeout of zero, all work on grammars is done in background jobs.
            grammar_step_timeout: Duration::from_secs(seed % 5 * 3600),
            ..build_options(max_sequences, max_batch_tokens)
        };
        let create_harness =
            if is_asynchronous { SchedulerHarness::new_overlapping } else { SchedulerHarness::new };
        let mut harness = create_harness(random.usize(4..32), random.usize(1..6), options);
        let context = harness.admission.limits.max_model_len;

        let mut streams = Vec::new();
        for _ in 0..300 {
            match random.usize(..10) {
                0..2 => {
                    arrivals += 1;
                    let request = generate_request(&mut random, context, &matchers);
                    streams
                        .push((harness.submit_request(request.clone()), run_in_isolation(request, context)));
                }
                2 if random.bool() && !streams.is_empty() => {
                    cancellations += 1;
                    let (mut stream, expected) = streams.swap_remove(random.usize(..streams.len()));
                    assert!(expected.starts_with(&drain_comparable_events(&mut stream)), "seed {seed}");
                }
                _ => harness.run_step(),
            }
        }
        for step in harness.run_until_idle() {
            assert!(step.len() <= max_sequences, "seed {seed}");
            assert!(
                step.iter().map(|&(_, tokens, _)| tokens).sum::<usize>() <= max_batch_tokens,
                "seed {seed}"
            );
            assert!(step.iter().map(|&(_, _, rows)| rows).sum::<usize>() <= MAX_LOGIT_ROWS, "seed {seed}");
        }
        for (mut stream, expected) in streams {
            assert_eq!(drain_comparable_events(&mut stream), expected, "seed {seed}");
        }

        // Only a pool that has every page back can run a request that fills it.
        let whole_pool = build_request([7], context);
        let mut stream = harness.submit_request(whole_pool.clone());
        harness.run_until_idle();
        assert_eq!(
            drain_comparable_events(&mut stream),
            run_in_isolation(whole_pool, context),
            "seed {seed}"
        );
        let left =
            (harness.metrics.running.get(), harness.metrics.waiting.get(), harness.metrics.kv_usage.get());
        assert_eq!(
            (left, harness.admission.count_available_permits()),
            ((0, 0, 0.0), harness.admission.limits.max_requests),
            "seed {seed}"
        );
        overlapped_step_count += harness.overlap_counts.overlapped_steps.load(Relaxed);
        stale_row_count += harness.overlap_counts.stale_rows.load(Relaxed);
        preemptions += harness.metrics.preemptions.get();
        drafted += harness.metrics.drafted_tokens.get();
        accepted += harness.metrics.accepted_tokens.get();
    }
    assert!(
        arrivals > 100_000 && cancellations > 10_000 && preemptions > 5000,
        "{arrivals}, {cancellations}, {preemptions}"
    );
    assert!(accepted > 10_000 && drafted - accepted > 10_000, "{accepted} of {drafted}");
    (overlapped_step_count, stale_row_count)
}
