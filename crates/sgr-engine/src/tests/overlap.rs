//! When steps overlap, and what a sequence's stale rows leave behind.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::fake_executor::REPETITIVE_SEED;
use super::*;

fn count_overlapped_steps(harness: &SchedulerHarness) -> usize {
    harness.overlap_counts.overlapped_steps.load(Relaxed)
}

#[test]
fn every_step_but_the_first_overlaps_and_none_runs_past_max_tokens() {
    let mut harness = SchedulerHarness::new_overlapping(32, 4, build_options(4, 8));
    let _stream = harness.submit_request(build_request(0..10, 3));
    assert_eq!(harness.run_until_idle(), [[(0, 8, 0)], [(8, 2, 1)], [(10, 1, 1)], [(11, 1, 1)]]);
    assert_eq!((count_overlapped_steps(&harness), harness.overlap_counts.stale_rows.load(Relaxed)), (3, 0));
}

#[test]
fn a_batch_drafts_if_it_is_small_and_overlaps_if_it_is_full() {
    let repetitive = Request {
        sampling_params: SamplingParams { seed: REPETITIVE_SEED, ..SamplingParams::GREEDY },
        ..build_request([1], 200)
    };
    for (sequence_count, expects_drafts) in [(1, true), (40, false)] {
        let mut harness = SchedulerHarness::new_overlapping(
            4000,
            4,
            EngineOptions { enable_drafting: true, ..build_options(40, 256) },
        );
        let _streams =
            Vec::from_iter((0..sequence_count).map(|_| harness.submit_request(repetitive.clone())));
        let step_count = harness.run_until_idle().len();
        assert_eq!(harness.metrics.accepted_tokens.get() > 0, expects_drafts);
        assert_eq!(count_overlapped_steps(&harness), if expects_drafts { 0 } else { step_count - 1 });
    }
}

#[test]
fn steps_overlap_while_drafts_do_not_pay_for_the_idle_device() {
    let mut executor = FakeExecutor::new(400, 4, true);
    // Any host is slower than this device.
    executor.get_step_time = |_| Duration::from_nanos(1);
    let options = EngineOptions { enable_drafting: true, ..build_options(1, 256) };
    let mut harness =
        SchedulerHarness::from_executor(executor, options, WorkerPool::INLINE, BatchPool::default());
    let _stream = harness.submit_request(build_request([1], 900));
    harness.run_until_idle();
    assert!((800..890).contains(&count_overlapped_steps(&harness)), "{}", count_overlapped_steps(&harness));
}

#[test]
fn a_token_that_exceeds_the_token_budget_is_sampled_again_as_without_overlap() {
    let constraint = compile_matcher(json!({"type": "array", "items": {"type": "string"}}));
    let [(expected, _), (actual, stale_row_count)] =
        [SchedulerHarness::new, SchedulerHarness::new_overlapping].map(|create_harness| {
            let mut harness = create_harness(200, 2, build_options(8, 64));
            let submit_request = |seed| {
                harness.submit_request(Request {
                    sampling_params: SamplingParams { seed, ..SamplingParams::GREEDY },
                    constraint: Some(constraint.clone()),
                    shortest_completion: Some(b"[]".map(TokenId::from).into()),
                    ..build_request([1], 12)
                })
            };
            let mut streams = Vec::from_iter((10..60).map(submit_request));
            harness.run_until_idle();
            let events = Vec::from_iter(streams.iter_mut().flat_map(drain_events).map(Result::unwrap));
            (events, harness.overlap_counts.stale_rows.load(Relaxed))
        });
    assert_eq!(actual, expected);
    assert!(
        stale_row_count > 10
            && actual
                .iter()
                .any(|event| matches!(event, EngineEvent::Token(token) if token.is_length_limited))
    );
}

/// A harness whose every mask is a background job, on one thread that is blocked until the sender is dropped.
fn create_harness_with_blocked_pool(
    max_waiting_jobs: usize,
) -> (SchedulerHarness, WorkerPool, std::sync::mpsc::Sender<()>) {
    let pool = WorkerPool::spawn_workers("test", 1, max_waiting_jobs, crate::Priority::Normal).unwrap();
    let ((release, released), (start, started)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let _blocking_job = pool.submit_job(move || (start.send(()), released.recv())).unwrap();
    started.recv().unwrap();
    let options = EngineOptions { grammar_step_timeout: Duration::ZERO, ..build_options(4, 64) };
    (
        SchedulerHarness::from_executor(
            FakeExecutor::new(32, 4, true),
            options,
            pool.clone(),
            BatchPool::default(),
        ),
        pool,
        release,
    )
}

#[test]
fn a_mask_that_fails_with_a_step_in_flight_reports_its_own_error() {
    let (mut harness, pool, _release) = create_harness_with_blocked_pool(1);
    let _queued_job = pool.submit_job(|| ()).unwrap();
    let mut stream = harness.submit_request(Request {
        constraint: Some(compile_matcher(json!({"const": true}))),
        ..build_request([1], 9)
    });
    harness.run_until_idle();
    assert_matches!(
        drain_events(&mut stream)[..],
        [Ok(EngineEvent::Started { .. }), Err(GenerationError::Overloaded)]
    );
}

#[test]
fn a_sequence_waits_for_its_grammar_while_other_steps_overlap() {
    let (mut harness, pool, release) = create_harness_with_blocked_pool(8);
    let mut slow = harness.submit_request(Request {
        constraint: Some(compile_matcher(json!({"const": true}))),
        ..build_request([1], 9)
    });
    let _other = harness.submit_request(build_request([2], 30));
    (0..9).for_each(|_| harness.run_step());
    assert_eq!((drain_events(&mut slow).len(), count_overlapped_steps(&harness)), (1, 8));

    drop(release);
    while !harness.step_loop.is_idle() {
        pool.submit_job(|| ()).unwrap().blocking_recv().unwrap();
        harness.run_step();
    }
    let get_byte =
        |event| if let Ok(EngineEvent::Token(token)) = event { Some(token.id as u8) } else { None };
    assert_eq!(Vec::from_iter(drain_events(&mut slow).into_iter().filter_map(get_byte)), b"true");
}
