//! A call that breaks the executor's contract is an error, and never reaches the kernels.

use sgr_executor::StepError;

use super::*;
use crate::model::input_batch::BatchError;

fn downcast_batch_error(error: StepError) -> BatchError {
    *error.0.downcast().unwrap()
}

#[test]
fn invalid_batches_are_rejected() {
    let mut executor = TestModel::new_random(get_unaligned_overrides(), DType::BF16)
        .create_executor(Backend::Cpu(Isa::detect_best()), Precision::Bf16);
    let valid = ScheduledSequence {
        input: InputTokens::Known(&[1, 2]),
        start_position: 15,
        pages: &[3, 4],
        logit_row_count: 1,
    };
    let cases = [
        (vec![], BatchError::TokenCount { token_count: 0, limit: 512 }),
        (vec![valid; 257], BatchError::TokenCount { token_count: 514, limit: 512 }),
        (
            vec![valid, ScheduledSequence { input: InputTokens::Known(&[]), ..valid }],
            BatchError::EmptySequence,
        ),
        (
            vec![ScheduledSequence { start_position: 255, ..valid }],
            BatchError::TooLong { len: 257, limit: 256 },
        ),
        (
            vec![ScheduledSequence { start_position: usize::MAX, ..valid }],
            BatchError::TooLong { len: usize::MAX, limit: 256 },
        ),
        (
            vec![ScheduledSequence { pages: &[3], ..valid }],
            BatchError::TooFewPages { page_count: 1, len: 17 },
        ),
        (
            vec![ScheduledSequence { pages: &[64, 3], ..valid }],
            BatchError::UnknownPage { page: 64, page_count: 64 },
        ),
        (
            vec![ScheduledSequence { input: InputTokens::Known(&[1, 77]), ..valid }],
            BatchError::UnknownToken { token_id: 77, vocab_size: 77 },
        ),
        (
            vec![ScheduledSequence { logit_row_count: 3, ..valid }],
            BatchError::TooManySampled { logit_row_count: 3, token_count: 2 },
        ),
        (vec![valid, ScheduledSequence { pages: &[5, 4], ..valid }], BatchError::SharedSlot(4)),
    ];
    for (batch, expected) in cases {
        assert_eq!(downcast_batch_error(executor.execute_model(&batch).unwrap_err()), expected);
    }
    executor.execute_model(&[valid]).unwrap();
}

#[test]
fn invalid_sampling_rows_are_rejected() {
    let mut executor = TestModel::new_random(get_unaligned_overrides(), DType::BF16)
        .create_executor(Backend::Cpu(Isa::detect_best()), Precision::Bf16);
    let with_penalty = SamplingParams { repetition_penalty: 1.1, ..SamplingParams::GREEDY };
    let negative_temperature = SamplingParams { temperature: -1.0, ..SamplingParams::GREEDY };
    let make_unknown_token_error = || BatchError::UnknownToken { token_id: 77, vocab_size: 77 };
    let cases = [
        (vec![SamplingMetadata::GREEDY; 2], BatchError::RowCount { actual: 2, expected: 1 }),
        (
            vec![SamplingMetadata { mask: Some(&[1, 1]), ..SamplingMetadata::GREEDY }],
            BatchError::MaskLength { actual: 2, expected: 3 },
        ),
        (
            vec![SamplingMetadata { target_token_id: Some(77), ..SamplingMetadata::GREEDY }],
            make_unknown_token_error(),
        ),
        (
            vec![SamplingMetadata { params: with_penalty, context: &[77], ..SamplingMetadata::GREEDY }],
            make_unknown_token_error(),
        ),
        (
            vec![SamplingMetadata { params: negative_temperature, ..SamplingMetadata::GREEDY }],
            BatchError::ParameterOutOfRange { name: "temperature", value: -1.0 },
        ),
    ];
    for (rows, expected) in cases {
        executor
            .execute_model(&[ScheduledSequence {
                input: InputTokens::Known(&[1]),
                start_position: 0,
                pages: &[0],
                logit_row_count: 1,
            }])
            .unwrap();
        assert_eq!(downcast_batch_error(executor.sample_and_wait(&rows).unwrap_err()), expected);
    }
    let error_without_pass = executor.sample_and_wait(&[SamplingMetadata::GREEDY]).unwrap_err();
    assert_eq!(downcast_batch_error(error_without_pass), BatchError::RowCount { actual: 1, expected: 0 });
}

#[test]
fn calls_out_of_order_are_rejected() {
    let mut executor = TestModel::new_random(get_unaligned_overrides(), DType::BF16)
        .create_executor(Backend::Cpu(Isa::detect_best()), Precision::Bf16);
    let first = ScheduledSequence {
        input: InputTokens::Known(&[1]),
        start_position: 0,
        pages: &[0],
        logit_row_count: 1,
    };
    let continue_from =
        |row| [ScheduledSequence { input: InputTokens::LastSampled { row }, start_position: 1, ..first }];
    assert_eq!(downcast_batch_error(executor.wait_for_output().unwrap_err()), BatchError::NoStepSampled);
    executor.execute_model(&[first]).unwrap();
    executor.sample_tokens(&[SamplingMetadata::GREEDY]).unwrap();
    assert_eq!(
        downcast_batch_error(executor.execute_model(&continue_from(1)).unwrap_err()),
        BatchError::UnknownSampledRow { row: 1, row_count: 1 }
    );
    executor.execute_model(&continue_from(0)).unwrap();
    assert_eq!(
        downcast_batch_error(executor.sample_tokens(&[SamplingMetadata::GREEDY]).unwrap_err()),
        BatchError::OutputNotTaken
    );
}
