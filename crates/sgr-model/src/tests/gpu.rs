//! The GPU's operations, on the emulator: the real kernels, launch code, tables and graphs.

use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::backends::gpu::runtime::Command;
use crate::loading::load_with_kernels;

pub(super) const GIB: usize = 1 << 30;

fn load_model_config(name: &str) -> ModelConfig {
    ModelConfig::from_file(format!("{}/../../models/{name}/config.json", env!("CARGO_MANIFEST_DIR")).as_ref())
        .unwrap()
}

pub(super) fn load_on_emulator(
    emulator: &Emulator,
    options: &LoadOptions,
) -> Result<ModelRunner<GpuOps>, LoadError> {
    load_with_kernels(
        &Accelerator::Emulator(emulator.clone().into()),
        &build_config(get_kernel_overrides()).unwrap(),
        Checkpoint::RandomForChecks,
        options,
        &FastPath::list_available(emulator.properties, options),
    )
}

#[track_caller]
fn assert_kernels_match_reference(config: &ModelConfig) {
    let checks = crate::check_kernels(config, DeviceChoice::Cpu).unwrap();
    let kernels = [
        "embed_tokens",
        "add_rms_norm",
        "gemm",
        "rope_and_store",
        "attention",
        "swiglu",
        "select_rows",
        "sample_tokens",
        "overlap",
        "skinny_gemm_16",
        "skinny_gemm_32",
        "skinny_gemm_64",
        "shared_prefix_attention",
        "dependent_launch",
        "graphs",
    ];
    assert_eq!(
        checks,
        kernels.map(|kernel| crate::KernelCheck { kernel: kernel.into(), error: None }),
        "{config:?}"
    );
}

#[test]
fn kernels_match_reference_at_7b_sizes() {
    assert_kernels_match_reference(&load_model_config("Qwen2.5-7B-Instruct"));
}

#[test]
fn kernels_match_reference_at_unaligned_sizes() {
    let overrides = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"],
        "num_attention_heads": 15, "num_key_value_heads": 3, "head_dim": 64,
        "hidden_size": 264, "intermediate_size": 1032, "vocab_size": 33,
    });
    assert_kernels_match_reference(&build_config(overrides).unwrap());
}

#[test]
fn kernels_match_reference_with_many_query_heads_per_kv_head() {
    let overrides = json!({
        "num_attention_heads": 33, "num_key_value_heads": 1, "head_dim": 64,
        "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8193,
    });
    assert_kernels_match_reference(&build_config(overrides).unwrap());
}

#[test]
fn kernels_match_reference_at_max_hidden_size_and_head_dim() {
    let overrides = json!({
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128,
        "hidden_size": 8192, "intermediate_size": 24, "vocab_size": 97,
    });
    assert_kernels_match_reference(&build_config(overrides).unwrap());
}

#[test]
fn small_qwen2_matches_reference_in_every_batch_kind() {
    for (checkpoint_dtype, backend) in
        [(DType::BF16, Backend::EmulatedWithFastPaths), (DType::F32, Backend::Emulated)]
    {
        let model = TestModel::new_random(get_kernel_overrides(), checkpoint_dtype);
        let sequences = [(83, 5), (16, 6), (33, 7)].map(|(len, seed)| model.generate_tokens(len, seed));
        let pages = [0, 1, 2].map(build_page_table);
        let mut reference = model.create_executor(Backend::Reference, Precision::F32);
        let expected = sequences.each_ref().map(|tokens| score_tokens(&mut *reference, tokens));

        let mut executor = model.create_executor(backend, Precision::Bf16);
        assert_close(&score_tokens(&mut *executor, &sequences[0]), &expected[0], 0.25, "prefill");
        // Each is the new tokens and the sampled rows of each sequence.
        let steps = [
            ("a chunk", [(30, 0), (0, 0), (0, 0)]),
            ("chunks", [(40, 0), (0, 0), (17, 0)]),
            ("mixed", [(7, 1), (12, 3), (11, 1)]),
            ("three rows padded to four", [(1, 1), (1, 1), (1, 1)]),
            ("drafts in the same graph", [(4, 4), (0, 0), (0, 0)]),
            ("and again", [(0, 0), (1, 1), (2, 2)]),
            ("five rows padded to eight", [(1, 1), (2, 2), (2, 2)]),
        ];
        let mut computed_token_counts = [0; 3];
        for (name, sizes) in steps {
            let (mut batch, mut rows) = (Vec::new(), Vec::new());
            for (index, (count, logit_row_count)) in
                sizes.into_iter().enumerate().filter(|(_, (count, _))| *count > 0)
            {
                let (start, end) = (computed_token_counts[index], computed_token_counts[index] + count);
                batch.push(ScheduledSequence {
                    input: InputTokens::Known(&sequences[index][start..end]),
                    start_position: start,
                    pages: &pages[index],
                    logit_row_count,
                });
                rows.extend_from_slice(&expected[index][end - logit_row_count..end]);
                computed_token_counts[index] = end;
            }
            assert_close(&run_step(&mut *executor, &batch), &rows, 0.25, name);
        }
    }
}

#[test]
fn attention_matches_cpu_at_32768_positions() {
    // One layer attends only for the rows that are sampled.
    let overrides = json!({
        "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 32768,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    });
    let model = TestModel::new_random(overrides, DType::BF16);
    let (tokens, pages) = (model.generate_tokens(32768, 4), Vec::from_iter((0..2048).rev()));
    let options =
        LoadOptions { max_sequence_len: 32768, max_batch_tokens: 32768, max_sequences: 1, ..OPTIONS };
    let [actual, expected] =
        [Backend::EmulatedWithFastPaths, Backend::Cpu(Isa::detect_best())].map(|backend| {
            let mut executor = model.create_executor_with_options(backend, Precision::Bf16, &options);
            run_step(
                &mut *executor,
                &[ScheduledSequence {
                    input: InputTokens::Known(&tokens),
                    start_position: 0,
                    pages: &pages,
                    logit_row_count: 3,
                }],
            )
        });
    assert_close(&actual, &expected, 0.05, "the last rows");
}

#[test]
fn decode_step_uses_one_graph_and_one_wait_and_uploads_each_mask_once() {
    for enforce_eager in [false, true] {
        let emulator = Emulator::new(GIB);
        let options = LoadOptions { enforce_eager, max_batch_tokens: 32, ..OPTIONS };
        let (mut runner, usage) = (load_on_emulator(&emulator, &options).unwrap(), &emulator.usage);
        let (pages, masks) = ([0, 1, 2, 3].map(build_page_table), [[u32::MAX; 7], [1; 7]]);
        let counters = [
            &usage.allocation_count,
            &usage.capture_count,
            &usage.replay_count,
            &usage.wait_count,
            &usage.enqueued_count,
            &usage.copy_stream_bytes,
        ];
        let mut computed_token_counts = [0; 4];
        for (index, sequence_count) in [2, 4, 1, 3].into_iter().cycle().take(24).enumerate() {
            counters.iter().for_each(|counter| counter.store(0, Relaxed));
            let schedule_sequence = |sequence: usize| {
                computed_token_counts[sequence] += 1;
                ScheduledSequence {
                    input: InputTokens::Known(&[7]),
                    start_position: computed_token_counts[sequence] - 1,
                    pages: &pages[sequence],
                    logit_row_count: 1,
                }
            };
            runner.execute_model(&Vec::from_iter((0..sequence_count).map(schedule_sequence))).unwrap();
            let rows = (0..sequence_count)
                .map(|row| SamplingMetadata { mask: Some(&masks[row % 2]), ..SamplingMetadata::GREEDY });
            assert!(runner.sample_and_wait(&Vec::from_iter(rows)).unwrap().rows.iter().all(Result::is_ok));

            let [allocation_count, capture_count, replay_count, wait_count, enqueued_count, uploaded_bytes] =
                counters.map(|counter| counter.load(Relaxed));
            assert_eq!(
                (allocation_count, capture_count, replay_count, wait_count),
                (0, 0, usize::from(!enforce_eager), 1)
            );
            // Enqueued outside the graph: the tables, the sampler's two kernels and its results.
            assert_eq!(enqueued_count == 4, !enforce_eager);
            let new_mask_bytes = if index == 0 { size_of_val(&masks) } else { 0 };
            assert_eq!(
                uploaded_bytes,
                (sequence_count * size_of::<sgr_kernels::SampleRow>()).next_multiple_of(16) + new_mask_bytes
            );
        }
    }
}

#[test]
fn masks_stay_correct_across_pool_evictions() {
    let mut runner =
        load_on_emulator(&Emulator::new(GIB), &LoadOptions { max_batch_tokens: 6, ..OPTIONS }).unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..40 {
        let allowed = [0; 6].map(|_| 5 * rng.u32(..40));
        let masks = allowed
            .map(|token| Vec::from_iter((0..7).map(|word| u32::from(word == token / 32) << (token % 32))));
        runner
            .execute_model(&[ScheduledSequence {
                input: InputTokens::Known(&[1; 6]),
                start_position: 0,
                pages: &[0],
                logit_row_count: 6,
            }])
            .unwrap();
        let row_results = runner
            .sample_and_wait(
                &masks
                    .each_ref()
                    .map(|mask| SamplingMetadata { mask: Some(mask), ..SamplingMetadata::GREEDY }),
            )
            .unwrap()
            .rows;
        assert_eq!(Vec::from_iter(row_results.into_iter().map(|result| result.unwrap().token_id)), allowed);
    }
}

#[test]
fn kv_cache_fills_remaining_gpu_memory_budget() {
    let options = LoadOptions { max_sequence_len: 4096, max_batch_tokens: 16, max_sequences: 8, ..OPTIONS };
    let measure_usage = |total_bytes, options| {
        let emulator = Emulator::new(total_bytes);
        let runner = load_on_emulator(&emulator, &options)?;
        Ok((emulator.usage.bytes_in_use.load(Relaxed), runner.get_limits().page_count))
    };
    let (total_bytes, page_bytes) = (40 << 20, 2 * 2 * 16 * 128 * 2);
    for (gpu_memory_utilization, utilization) in [(None, 0.9), (Some(0.6), 0.6), (Some(1.0), 0.98)] {
        let (bytes, _) =
            measure_usage(total_bytes, LoadOptions { gpu_memory_utilization, ..options }).unwrap();
        let limit = (total_bytes as f64 * utilization) as usize;
        assert!((limit - page_bytes..=limit + 1).contains(&bytes), "{bytes} of {limit}");
    }
    let explicit_size_options =
        LoadOptions { kv_cache_bytes: Some(300 * page_bytes), gpu_memory_utilization: Some(0.01), ..options };
    let (bytes, page_count) = measure_usage(total_bytes, explicit_size_options).unwrap();
    assert_eq!(page_count, 300);
    let utilization_for_100_pages = (bytes - 200 * page_bytes) as f64 / total_bytes as f64;

    let get_error_message = |options| {
        measure_usage(total_bytes, options)
            .map_or_else(|error: LoadError| error.to_string(), |_| String::new())
    };
    assert!(
        get_error_message(LoadOptions { gpu_memory_utilization: Some(0.1), ..options })
            .contains("may use 4.00 MiB of the GPU's 40.00 MiB")
    );
    assert!(
        get_error_message(LoadOptions { gpu_memory_utilization: Some(utilization_for_100_pages), ..options })
            .contains("lower --max-model-len")
    );
    assert!(
        get_error_message(LoadOptions { kv_cache_bytes: Some(total_bytes), ..options })
            .contains("the GPU has only")
    );
}

#[test]
fn device_error_fails_step_without_output() {
    let mut emulator = Emulator::new(GIB);
    emulator.inject_fault = |command| match command {
        Command::Launch(launch) if launch.kernel == "adjust_logits" && launch.grid[0] == 7 => {
            candle_core::bail!("an illegal address")
        }
        _ => Ok(()),
    };
    let mut runner = load_on_emulator(&emulator, &LoadOptions { max_batch_tokens: 8, ..OPTIONS }).unwrap();
    runner
        .execute_model(&[ScheduledSequence {
            input: InputTokens::Known(&[1; 7]),
            start_position: 0,
            pages: &[0],
            logit_row_count: 7,
        }])
        .unwrap();
    let rows = [SamplingMetadata { logit_bias: &[(1, 1.0)], ..SamplingMetadata::GREEDY }; 7];
    assert!(runner.sample_and_wait(&rows).unwrap_err().to_string().contains("an illegal address"));
}

#[test]
fn unsupported_model_is_rejected_with_reason() {
    let options =
        LoadOptions { kernels: crate::KernelChoice::Emulated, dtype: DtypeChoice::Bfloat16, ..OPTIONS };
    for (overrides, dtype, expected_text) in [
        (get_kernel_overrides(), DtypeChoice::Float32, "bfloat16, not float32"),
        (json!({}), options.dtype, "[64, 128], not 16"),
        (json!({"head_dim": 64, "intermediate_size": 100}), options.dtype, "multiples of 8, not 100"),
    ] {
        let loaded = crate::load_model(
            &build_config(overrides).unwrap(),
            &Weights::Dummy,
            &LoadOptions { dtype, ..options },
        );
        assert!(loaded.is_err_and(|error| error.to_string().contains(expected_text)), "{expected_text}");
    }
    for size in ["0.5B", "1.5B", "3B", "7B", "14B", "32B", "72B"] {
        assert_eq!(
            crate::backends::gpu::check_kernel_support(
                &load_model_config(&format!("Qwen2.5-{size}-Instruct")),
                Precision::Bf16
            ),
            None
        );
    }
}

#[test]
fn dtype_auto_runs_the_kernels_for_float16_and_float32_checkpoints() {
    let options = LoadOptions { kernels: crate::KernelChoice::Emulated, max_batch_tokens: 4, ..OPTIONS };
    let overrides =
        json!({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "hidden_size": 32});
    for checkpoint_dtype in [DType::F16, DType::F32] {
        let (model, directory) =
            (TestModel::new_random(overrides.clone(), checkpoint_dtype), tempfile::tempdir().unwrap());
        let mut executor =
            crate::load_model(&model.config, &model.save_checkpoint(directory.path(), 1), &options).unwrap();
        let expected =
            score_tokens(&mut *model.create_executor(Backend::Reference, Precision::F32), &[3, 1, 4]);
        assert_close(&score_tokens(&mut *executor, &[3, 1, 4]), &expected, 0.25, checkpoint_dtype);
    }
}

#[test]
fn overlapped_steps_match_serial_steps() {
    let model = TestModel::new_random(get_kernel_overrides(), DType::BF16);
    let pages = [0, 1, 2].map(build_page_table);
    // So many log-probabilities that the rows take several rounds, of which only the last stays on the device.
    for (backend, top_logprobs) in [
        (Backend::EmulatedWithFastPaths, None),
        (Backend::Emulated, Some(100)),
        (Backend::Cpu(Isa::detect_best()), None),
    ] {
        let [overlapped, serial] = [true, false].map(|is_overlap_enabled| {
            let mut executor = model.create_executor_with_options(
                backend,
                Precision::Bf16,
                &LoadOptions { max_batch_tokens: 4, ..OPTIONS },
            );
            let rows = [SamplingMetadata { top_logprobs, ..SamplingMetadata::GREEDY }; 3];
            let mut outputs: Vec<[TokenId; 3]> = vec![[5, 6, 7]];
            let take_output = |executor: &mut dyn Executor| {
                let output = executor.wait_for_output().unwrap();
                [0, 1, 2].map(|row| output.rows[row].as_ref().unwrap().token_id)
            };
            for start in 0..6 {
                if start > 0 && !is_overlap_enabled {
                    outputs.push(take_output(&mut *executor));
                }
                // Each sequence continues from its neighbor's token, to detect a wrong row index.
                let (last_tokens, is_known) = (outputs[outputs.len() - 1], start == 0 || !is_overlap_enabled);
                let batch = [0, 1, 2].map(|index| {
                    let row = (index + 1) % 3;
                    let input = if is_known {
                        InputTokens::Known(&last_tokens[row..=row])
                    } else {
                        InputTokens::LastSampled { row }
                    };
                    ScheduledSequence {
                        input,
                        start_position: start,
                        pages: &pages[index],
                        logit_row_count: 1,
                    }
                });
                executor.execute_model(&batch).unwrap();
                if !is_known {
                    outputs.push(take_output(&mut *executor));
                }
                executor.sample_tokens(&rows).unwrap();
            }
            outputs
        });
        assert_eq!(overlapped, serial, "{backend:?}");
        assert!(serial[1..].iter().any(|tokens| tokens[0] != tokens[1]));
    }
}

#[test]
fn mixed_step_replays_two_graphs_captured_at_startup() {
    let mut emulator = Emulator::new(GIB);
    // The skinny GEMM stays for 16 rows only, so that a tail follows bodies with either kind of GEMM.
    emulator.get_cost = |command| {
        let is_slow = matches!(command, Command::Launch(launch) if launch.kernel == "skinny_gemm_32");
        std::time::Duration::from_micros(if is_slow { 10 } else { 1 })
    };
    let mut runner = load_on_emulator(&emulator, &LoadOptions { max_batch_tokens: 32, ..OPTIONS }).unwrap();
    let (usage, pages) = (&emulator.usage, [0, 1].map(build_page_table));
    for (prompt_len, draft_count) in [(9, 1), (20, 3), (27, 5)] {
        let counters = [&usage.capture_count, &usage.replay_count];
        counters.iter().for_each(|counter| counter.store(0, Relaxed));
        let batch = [
            ScheduledSequence {
                input: InputTokens::Known(&[1; 5][..draft_count]),
                start_position: 0,
                pages: &pages[0],
                logit_row_count: draft_count,
            },
            ScheduledSequence {
                input: InputTokens::Known(&[2; 27][..prompt_len]),
                start_position: 0,
                pages: &pages[1],
                logit_row_count: 1,
            },
        ];
        run_step(&mut runner, &batch);
        assert_eq!(counters.map(|counter| counter.load(Relaxed)), [0, 2]);
    }
}
