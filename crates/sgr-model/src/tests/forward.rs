//! Compares the optimized backends with the reference, and the reference with candle-transformers.

use candle_transformers::models::qwen2;

use super::*;

#[test]
fn reference_matches_candle_transformers() {
    for is_tied in [false, true] {
        let overrides = json!({"tie_word_embeddings": is_tied});
        let model = TestModel::new_random(overrides.clone(), DType::F32);
        let weights = candle_nn::VarBuilder::from_tensors(model.tensors.clone(), DType::F32, &Device::Cpu);
        let config: qwen2::Config = serde_json::from_value(build_settings(overrides)).unwrap();
        let mut oracle = qwen2::ModelForCausalLM::new(&config, weights).unwrap();

        let tokens = model.generate_tokens(50, 1);
        let compute_next_logprobs = |(position, &token): (usize, &TokenId)| {
            let logits = oracle.forward(&Tensor::new(&[[token]], &Device::Cpu)?, position)?;
            candle_nn::ops::log_softmax(&logits.flatten_all()?, 0)?.to_vec1()
        };
        let expected: Vec<_> =
            tokens.iter().enumerate().map(compute_next_logprobs).map(Result::unwrap).collect();
        assert_close(
            &score_tokens(&mut *model.create_executor(Backend::Reference, Precision::F32), &tokens),
            &expected,
            2e-4,
            is_tied,
        );
    }
}

#[test]
fn every_backend_matches_reference() {
    // Heads of 128 as in Qwen2.5-7B, and an MLP so wide that a prompt is multiplied in several bands.
    let wide_overrides =
        json!({"hidden_size": 64, "head_dim": 128, "num_attention_heads": 2, "intermediate_size": 2100});
    for overrides in [json!({}), get_unaligned_overrides(), wide_overrides] {
        for checkpoint_dtype in [DType::F32, DType::BF16] {
            let model = TestModel::new_random(overrides.clone(), checkpoint_dtype);
            let tokens = model.generate_tokens(135, 2);
            let expected =
                score_tokens(&mut *model.create_executor(Backend::Reference, Precision::F32), &tokens);
            for backend in Backend::list_all() {
                let actual = score_tokens(&mut *model.create_executor(backend, Precision::F32), &tokens);
                assert_close(&actual, &expected, 3e-4, (backend, checkpoint_dtype, &overrides));
            }
        }
    }
}

#[test]
fn bfloat16_stays_near_float32() {
    for overrides in [json!({}), get_unaligned_overrides()] {
        let model = TestModel::new_random(overrides, DType::BF16);
        let tokens = model.generate_tokens(70, 3);
        let expected = score_tokens(&mut *model.create_executor(Backend::Reference, Precision::F32), &tokens);
        for backend in Backend::list_all() {
            // The CPU rounds only keys and values, and the reference every GEMM too.
            let tolerance = if matches!(backend, Backend::Cpu(_)) { 0.1 } else { 0.25 };
            assert_close(
                &score_tokens(&mut *model.create_executor(backend, Precision::Bf16), &tokens),
                &expected,
                tolerance,
                backend,
            );
        }
    }
}

#[test]
fn late_positions_match_reference() {
    let overrides = json!({"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16});
    let model = TestModel::new_random(overrides, DType::F32);
    let options = LoadOptions { max_sequence_len: 4200, max_batch_tokens: 4200, ..OPTIONS };
    let (tokens, pages) = (model.generate_tokens(4200, 4), Vec::from_iter((0..263).rev()));
    let [actual, expected] = [Backend::Cpu(Isa::detect_best()), Backend::Reference].map(|backend| {
        let mut executor = model.create_executor_with_options(backend, Precision::F32, &options);
        run_step(
            &mut *executor,
            &[ScheduledSequence {
                input: InputTokens::Known(&tokens),
                start_position: 0,
                pages: &pages,
                logit_row_count: 20,
            }],
        )
    });
    assert_close(&actual, &expected, 3e-4, "past 4,096");
}

#[test]
fn batched_and_chunked_runs_match_unbatched_run() {
    for (overrides, precision) in [
        (json!({}), Precision::F32),
        (get_unaligned_overrides(), Precision::F32),
        (get_unaligned_overrides(), Precision::Bf16),
    ] {
        let model = TestModel::new_random(overrides, DType::BF16);
        let sequences =
            [(67, 5), (16, 6), (33, 7), (90, 8)].map(|(len, seed)| model.generate_tokens(len, seed));
        let pages = [0, 1, 2, 3].map(build_page_table);
        for backend in Backend::list_all() {
            // On the CPU the results are bitwise independent of the batch.
            let tolerance = match (backend, precision) {
                (Backend::Cpu(_), _) => 0.0,
                (_, Precision::F32) => 3e-4,
                (_, Precision::Bf16) => 0.25,
            };
            let mut executor = model.create_executor(backend, precision);
            let unbatched = sequences.each_ref().map(|tokens| score_tokens(&mut *executor, tokens));
            for max_chunk_len in [1, 4, 40] {
                let mut rng = fastrand::Rng::with_seed(max_chunk_len as u64);
                let mut computed_token_counts = [0; 4];
                loop {
                    let (mut batch, mut expected) = (Vec::new(), Vec::new());
                    for index in (0..4)
                        .filter(|&index| computed_token_counts[index] < sequences[index].len())
                        .collect::<Vec<_>>()
                    {
                        let start = computed_token_counts[index];
                        let end = sequences[index].len().min(start + rng.usize(1..=max_chunk_len));
                        let logit_row_count = rng.usize(0..=end - start);
                        batch.push(ScheduledSequence {
                            input: InputTokens::Known(&sequences[index][start..end]),
                            start_position: start,
                            pages: &pages[index],
                            logit_row_count,
                        });
                        expected.extend_from_slice(&unbatched[index][end - logit_row_count..end]);
                        computed_token_counts[index] = end;
                    }
                    if batch.is_empty() {
                        break;
                    }
                    assert_close(
                        &run_step(&mut *executor, &batch),
                        &expected,
                        tolerance,
                        (backend, precision, max_chunk_len),
                    );
                }
            }
        }
    }
}

#[test]
fn masks_apply_to_their_own_rows() {
    let model = TestModel::new_random(get_kernel_overrides(), DType::BF16);
    let (tokens, vocab_size) = (model.generate_tokens(4, 9), model.config.vocab_size);
    let allowed: [&[TokenId]; 4] = [&[0, 31, 32], &[210], &[], &[100, 101, 199]];
    let masks = allowed.map(|tokens| {
        let mut mask = vec![0; vocab_size.div_ceil(32)];
        tokens.iter().for_each(|token| mask[*token as usize / 32] |= 1 << (token % 32));
        mask
    });
    for backend in Backend::list_all().chain([Backend::Emulated]) {
        let mut executor = model.create_executor(backend, Precision::Bf16);
        let unmasked_logprobs = score_tokens(&mut *executor, &tokens);
        executor
            .execute_model(&[ScheduledSequence {
                input: InputTokens::Known(&tokens),
                start_position: 0,
                pages: &build_page_table(0),
                logit_row_count: 4,
            }])
            .unwrap();
        let rows = masks.each_ref().map(|mask| SamplingMetadata {
            mask: Some(mask),
            top_logprobs: Some(20),
            ..SamplingMetadata::GREEDY
        });
        for ((result, allowed), unmasked_logprobs) in
            executor.sample_and_wait(&rows).unwrap().rows.into_iter().zip(allowed).zip(unmasked_logprobs)
        {
            if allowed.is_empty() {
                assert_eq!(result, Err(sgr_executor::RowError::EmptyMask));
                continue;
            }
            let log_total =
                allowed.iter().map(|&token| unmasked_logprobs[token as usize].exp()).sum::<f32>().ln();
            let sampled = result.unwrap();
            let top = sampled.logprobs.unwrap().top_logprobs;
            assert_eq!((top.len(), top[0].0), (allowed.len(), sampled.token_id), "{backend:?}");
            for (token, logprob) in top {
                assert!(allowed.contains(&token), "{backend:?}");
                assert!(
                    (logprob - (unmasked_logprobs[token as usize] - log_total)).abs() < 1e-4,
                    "{backend:?}"
                );
            }
        }
    }
}

#[test]
fn nan_does_not_affect_other_sequences_or_reused_pages() {
    let mut model = TestModel::new_random(get_kernel_overrides(), DType::F32);
    let first_token = Tensor::full(f32::NAN, (1, model.config.hidden_size), &Device::Cpu).unwrap();
    model.tensors.get_mut("model.embed_tokens.weight").unwrap().slice_set(&first_token, 0, 0).unwrap();
    let (valid_tokens, nan_tokens) = ([5, 6, 7], [5, 6, 7, 8, 0, 9, 10]);
    for backend in Backend::list_all().chain([Backend::Emulated]) {
        let mut executor = model.create_executor(backend, Precision::Bf16);
        let expected = score_tokens(&mut *executor, &valid_tokens);
        let batch = [
            ScheduledSequence {
                input: InputTokens::Known(&nan_tokens),
                start_position: 0,
                pages: &build_page_table(0),
                logit_row_count: 1,
            },
            ScheduledSequence {
                input: InputTokens::Known(&valid_tokens),
                start_position: 0,
                pages: &build_page_table(1),
                logit_row_count: 1,
            },
        ];
        executor.execute_model(&batch).unwrap();
        let row_results = executor.sample_and_wait(&[SamplingMetadata::GREEDY; 2]).unwrap().rows;
        assert_eq!(row_results[0], Err(sgr_executor::RowError::NotFinite), "{backend:?}");
        assert!(row_results[1].is_ok(), "{backend:?}");
        assert_close(&score_tokens(&mut *executor, &valid_tokens), &expected, 0.0, backend);
    }
}
