//! Where drafts come from, and when they are left out.

use serde_json::json;

use super::fake_executor::REPETITIVE_SEED;
use super::*;

fn count_accepted_drafts(harness: &mut SchedulerHarness, request: Request) -> u64 {
    let before = harness.metrics.accepted_tokens.get();
    let _stream = harness.submit_request(request);
    harness.run_until_idle();
    harness.metrics.accepted_tokens.get() - before
}

fn create_drafting_harness(max_sequences: usize) -> SchedulerHarness {
    SchedulerHarness::new(
        400,
        4,
        EngineOptions { enable_drafting: true, ..build_options(max_sequences, 256) },
    )
}

fn create_harness_with_step_time(get_step_time: fn(usize) -> Duration) -> SchedulerHarness {
    let mut executor = FakeExecutor::new(400, 4, false);
    executor.get_step_time = get_step_time;
    SchedulerHarness::from_executor(
        executor,
        EngineOptions { enable_drafting: true, ..build_options(1, 256) },
        WorkerPool::INLINE,
        BatchPool::default(),
    )
}

#[test]
fn forced_text_takes_one_step_and_its_last_token_no_row() {
    let mut harness = create_drafting_harness(1);
    let _stream = harness.submit_request(Request {
        constraint: Some(compile_matcher(json!({"const": true}))),
        ..build_request(b"true!".map(TokenId::from), 9)
    });
    assert_eq!(harness.run_until_idle(), [[(0, 8, 4)]]);
}

#[test]
fn repetitive_output_is_drafted_and_random_output_is_not() {
    let mut harness = create_drafting_harness(1);
    let repetitive = Request {
        sampling_params: SamplingParams { seed: REPETITIVE_SEED, ..SamplingParams::GREEDY },
        ..build_request([1], 400)
    };
    assert!(count_accepted_drafts(&mut harness, repetitive) > 200);

    // A device on which two rows take as long as the weights.
    let mut harness = create_harness_with_step_time(|row_count| Duration::from_secs(row_count.max(2) as u64));
    for rows in [1, 100].into_iter().cycle().take(200) {
        harness.step_loop.scheduler.record_step_time(rows, 2f32.max(rows as f32));
    }
    count_accepted_drafts(&mut harness, build_request([1], 900));
    assert!(harness.metrics.drafted_tokens.get() < 150, "{}", harness.metrics.drafted_tokens.get());
}

#[test]
fn a_full_batch_drafts_nothing() {
    let mut harness = create_drafting_harness(40);
    let repetitive = Request {
        sampling_params: SamplingParams { seed: REPETITIVE_SEED, ..SamplingParams::GREEDY },
        ..build_request([1], 30)
    };
    let _streams = [0; 40].map(|_| harness.submit_request(repetitive.clone()));
    harness.run_until_idle();
    assert_eq!(harness.metrics.drafted_tokens.get(), 0);
}

#[test]
fn ngram_cache_drafts_only_what_two_outputs_share_in_one_scope_and_constraint() {
    let mut harness = create_drafting_harness(1);
    let compile_letters =
        || Matcher::new(&Grammar::from_regex("[a-h][i-p][q-z][A-H][I-P][Q-Z][0-9]{2}").unwrap(), &MASK_CACHE);
    let secret = Request { constraint: Some(compile_letters()), ..build_request([1], 20) };
    for _choice in 0..3 {
        assert_eq!(count_accepted_drafts(&mut harness, secret.clone()), 0);
    }
    let cancelled = harness.submit_request(Request { parent_request_id: 1, ..secret.clone() });
    (0..6).for_each(|_| harness.run_step());
    drop(cancelled);
    assert_eq!(
        count_accepted_drafts(&mut harness, Request { parent_request_id: 2, ..secret.clone() }),
        0,
        "only one request has finished"
    );
    assert!(count_accepted_drafts(&mut harness, secret.clone()) >= 5);
    assert_eq!(
        count_accepted_drafts(&mut harness, Request { cache_scope: Some("other".into()), ..secret.clone() }),
        0
    );
    assert_eq!(
        count_accepted_drafts(&mut harness, Request { constraint: Some(compile_letters()), ..secret }),
        0
    );
}

#[test]
fn grammar_slower_than_the_model_gets_no_drafts() {
    let mut harness = create_harness_with_step_time(|_| Duration::ZERO);
    harness.step_loop.scheduler.record_step_time(1, 0.0);
    count_accepted_drafts(
        &mut harness,
        Request {
            constraint: Some(compile_matcher(json!({"const": "a".repeat(200)}))),
            ..build_request([1], 300)
        },
    );
    assert!(harness.metrics.masks.get() <= harness.metrics.passes.get() + 1);
}
