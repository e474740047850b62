//! What the steps look like. A step is a list of `(start, new tokens, sampled rows)`.

use serde_json::json;

use super::fake_executor::{BAD_STEP, PANIC};
use super::*;
use crate::{Engine, FinishReason, RequestError, RequestKind};

fn get_finish_reason(stream: &mut OutputStream) -> FinishReason {
    match drain_events(stream).pop() {
        Some(Ok(EngineEvent::Finished(finish))) => finish,
        other => panic!("the output ends with {other:?}"),
    }
}

fn count_cached_tokens(harness: &mut SchedulerHarness, request: Request) -> usize {
    let mut stream = harness.submit_request(request);
    harness.run_until_idle();
    match drain_events(&mut stream)[0] {
        Ok(EngineEvent::Started { cached_token_count: cached_tokens }) => cached_tokens,
        ref other => panic!("the output starts with {other:?}"),
    }
}

#[test]
fn long_prompt_is_chunked_after_decoding_sequences() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(4, 8));
    let _short = harness.submit_request(build_request([1, 2], 5));
    harness.run_step();
    let _long = harness.submit_request(build_request(10..26, 2));
    let expected = [
        vec![(0, 2, 1)],
        vec![(2, 1, 1), (0, 7, 0)],
        vec![(3, 1, 1), (7, 7, 0)],
        vec![(4, 1, 1), (14, 2, 1)],
        vec![(5, 1, 1), (16, 1, 1)],
    ];
    assert_eq!(harness.run_until_idle(), expected);
}

#[test]
fn newest_sequence_is_preempted_and_recomputed() {
    let mut harness =
        SchedulerHarness::new(4, 2, EngineOptions { enable_prefix_caching: false, ..build_options(4, 64) });
    let _streams =
        [harness.submit_request(build_request(0..4, 3)), harness.submit_request(build_request(10..14, 2))];
    assert_eq!(
        harness.run_until_idle(),
        [vec![(0, 4, 1), (0, 4, 1)], vec![(4, 1, 1)], vec![(5, 1, 1)], vec![(0, 5, 1)]]
    );
}

#[test]
fn dropped_stream_cancels_its_sequence() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(1, 64));
    let streams =
        [harness.submit_request(build_request(0..3, 50)), harness.submit_request(build_request(5..9, 50))];
    harness.run_step();
    drop(streams);
    assert_eq!(harness.run_until_idle(), [[(0, 3, 1)]]);
}

#[test]
fn prefix_cache_matches_full_pages_within_one_scope() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(4, 64));
    assert_eq!(count_cached_tokens(&mut harness, build_request(0..14, 1)), 0);
    assert_eq!(count_cached_tokens(&mut harness, build_request(0..14, 1)), 12);
    assert_eq!(
        count_cached_tokens(&mut harness, build_request(0..12, 1)),
        8,
        "the last token is computed for its logits"
    );
    assert_eq!(count_cached_tokens(&mut harness, build_request((0..7).chain(50..60), 1)), 4);
    assert_eq!(
        count_cached_tokens(&mut harness, build_request(4..14, 1)),
        0,
        "equal pages at other positions differ"
    );
    let salted = Request { cache_scope: Some("tenant".into()), ..build_request(0..14, 1) };
    assert_eq!(count_cached_tokens(&mut harness, salted.clone()), 0);
    assert_eq!(count_cached_tokens(&mut harness, salted), 12);
}

#[test]
fn prefix_cache_evicts_the_tail_of_the_least_recently_used_prefix() {
    let mut harness = SchedulerHarness::new(6, 2, build_options(4, 64));
    for prompt in [0..5, 10..15, 0..5, 20..25] {
        count_cached_tokens(&mut harness, build_request(prompt, 1));
    }
    assert_eq!(count_cached_tokens(&mut harness, build_request(0..5, 1)), 4);
    assert_eq!(count_cached_tokens(&mut harness, build_request(10..15, 1)), 2);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(4, 64));
    let _streams = [50, 60, 70].map(|last| harness.submit_request(build_request((0..8).chain([last]), 1)));
    assert_eq!(harness.run_until_idle(), [vec![(0, 9, 1)], vec![(8, 1, 1), (8, 1, 1)]]);
}

#[test]
fn finished_matcher_stops_with_no_further_step() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(4, 64));
    let mut stream = harness.submit_request(Request {
        constraint: Some(compile_matcher(json!({"const": true}))),
        ..build_request([1], 4)
    });
    assert_eq!(harness.run_until_idle().len(), "true".len());
    assert_eq!(get_finish_reason(&mut stream), FinishReason::Stop);
}

#[test]
fn number_that_could_continue_finishes_with_length() {
    let mut harness = SchedulerHarness::new(32, 4, build_options(4, 64));
    let number = compile_matcher(json!({"type": "integer", "minimum": 1}));
    let mut stream = harness.submit_request(Request { constraint: Some(number), ..build_request([1], 1) });
    harness.run_until_idle();
    assert_eq!(get_finish_reason(&mut stream), FinishReason::Length);
}

#[test]
fn invalid_request_is_rejected() {
    let engine =
        Engine::spawn_thread(Box::new(FakeExecutor::new(2, 4, false)), build_options(4, 64)).unwrap();
    let get_error = |request| engine.submit_request(request).err();
    assert_eq!(get_error(build_request([], 1)), Some(RequestError::EmptyPrompt));
    assert_eq!(
        get_error(build_request(0..8, 1)),
        Some(RequestError::PromptTooLong { token_count: 8, max_model_len: 8 })
    );
    assert_eq!(
        get_error(build_request([132], 1)),
        Some(RequestError::UnknownToken { token_id: 132, vocab_size: 132 })
    );
    assert_eq!(get_error(build_request(0..8, 0)), None);
}

#[test]
fn a_failed_step_stops_the_engine_and_fails_every_request() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for token_id in [BAD_STEP, PANIC] {
        let engine =
            Engine::spawn_thread(Box::new(FakeExecutor::new(8, 4, true)), build_options(4, 64)).unwrap();
        let mut healthy = engine.submit_request(build_request([1], 1)).unwrap();
        runtime.block_on(healthy.next_event()).unwrap();
        assert_matches!(runtime.block_on(healthy.next_event()), Ok(EngineEvent::Token(_)));
        assert!(engine.is_alive());

        let mut failing = engine.submit_request(build_request([token_id], 1)).unwrap();
        runtime.block_on(failing.next_event()).unwrap();
        assert_matches!(runtime.block_on(failing.next_event()), Err(GenerationError::EngineStopped));
        assert!(!engine.is_alive());
        assert_eq!(engine.submit_request(build_request([1], 1)).err(), Some(RequestError::EngineStopped));
    }
}

#[test]
fn slow_grammar_does_not_block_other_sequences() {
    let worker_pool = WorkerPool::spawn_workers("test", 1, 8, crate::Priority::Normal).unwrap();
    let (release, release_receiver) = std::sync::mpsc::channel::<()>();
    let _blocking = worker_pool.submit_job(move || release_receiver.recv()).unwrap();
    let options = EngineOptions { grammar_step_timeout: Duration::ZERO, ..build_options(1, 64) };
    let mut harness = SchedulerHarness::from_executor(
        FakeExecutor::new(32, 4, false),
        options,
        worker_pool.clone(),
        BatchPool::default(),
    );
    let mut slow = harness.submit_request(Request {
        constraint: Some(compile_matcher(json!({"const": 7}))),
        shortest_completion: Some(vec![b'7'.into()]),
        ..build_request([1], 1)
    });
    let mut quick = harness.submit_request(build_request([2], 5));
    (0..9).for_each(|_| harness.run_step());
    assert_eq!((get_finish_reason(&mut quick), drain_events(&mut slow).len()), (FinishReason::Length, 1));

    drop(release);
    while !harness.step_loop.is_idle() {
        worker_pool.submit_job(|| ()).unwrap().blocking_recv().unwrap();
        harness.run_step();
    }
    assert_matches!(&drain_events(&mut slow)[..], [Ok(EngineEvent::Token(token)), Ok(EngineEvent::Finished(_))] if token.id == u32::from(b'7'));
}

#[test]
fn full_queue_rejects_until_a_request_finishes_or_is_cancelled() {
    let mut harness = SchedulerHarness::new(32, 4, EngineOptions { max_requests: 2, ..build_options(1, 64) });
    let is_full = |harness: &SchedulerHarness| {
        Sequence::new(build_request([1], 1), &harness.admission).err()
            == Some(RequestError::QueueFull { limit: 2 })
    };
    let (_running, waiting) =
        (harness.submit_request(build_request([1], 3)), harness.submit_request(build_request([2], 9)));
    harness.run_step();
    assert!(is_full(&harness) && (harness.metrics.running.get(), harness.metrics.waiting.get()) == (1, 1));
    drop(waiting);
    harness.run_step();
    assert!(!is_full(&harness));
    let _another = harness.submit_request(build_request([2], 9));
    assert!(is_full(&harness));
    harness.run_step();
    assert!(!is_full(&harness));
}

#[test]
fn scoring_runs_under_the_permit_of_its_finished_parent() {
    let mut harness = SchedulerHarness::new(32, 4, EngineOptions { max_requests: 1, ..build_options(4, 64) });
    let (parent, _parent_stream, parent_permit) =
        Sequence::new(build_request([1], 1), &harness.admission).unwrap();
    harness.step_loop.scheduler.add_sequence(parent);
    harness.run_until_idle();
    let kind = RequestKind::Score { token_ids: vec![7], parent_permit };
    let mut streams =
        [kind.clone(), kind].map(|kind| harness.submit_request(Request { kind, ..build_request([1], 1) }));
    assert_eq!(harness.admission.count_available_permits(), 0);
    harness.run_until_idle();
    assert_eq!(streams.each_mut().map(get_finish_reason), [FinishReason::Length; 2]);
    assert_eq!((harness.admission.count_available_permits(), harness.metrics.generated_tokens.get()), (1, 1));
}
