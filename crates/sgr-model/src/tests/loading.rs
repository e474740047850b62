//! Loading of checkpoints, configs and options, and the errors for invalid ones.

use super::*;
use crate::model::builder::compute_kv_page_count;
use crate::{list_weight_files, load_model};

const TOKENS: [TokenId; 5] = [3, 1, 4, 1, 5];

fn save_and_score(
    model: &TestModel,
    shard_count: usize,
    dtype: DtypeChoice,
) -> Result<Vec<Vec<f32>>, LoadError> {
    let directory = tempfile::tempdir().unwrap();
    let mut executor = load_model(
        &model.config,
        &model.save_checkpoint(directory.path(), shard_count),
        &LoadOptions { dtype, ..OPTIONS },
    )?;
    Ok(score_tokens(&mut *executor, &TOKENS))
}

#[track_caller]
fn assert_rejected<T>(result: Result<T, LoadError>, expected_text: &str) {
    let message =
        result.err().unwrap_or_else(|| panic!("expected an error containing {expected_text}")).to_string();
    assert!(message.contains(expected_text), "{message:?} lacks {expected_text:?}");
}

#[test]
fn sharded_checkpoint_matches_single_file() {
    let model = TestModel::new_random(json!({}), DType::BF16);
    assert_eq!(
        save_and_score(&model, 3, DtypeChoice::Auto).unwrap(),
        save_and_score(&model, 1, DtypeChoice::Auto).unwrap()
    );
}

#[test]
fn tied_model_uses_embedding_unless_lm_head_differs() {
    let compute_logprobs = |model: &TestModel| save_and_score(model, 1, DtypeChoice::Auto).unwrap();
    let mut model = TestModel::new_random(json!({}), DType::BF16);
    let untied = compute_logprobs(&model);
    model.config.has_tied_embeddings = true;
    assert_eq!(compute_logprobs(&model), untied);

    model.tensors.insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
    let with_a_copy = compute_logprobs(&model);
    model.tensors.remove("lm_head.weight");
    assert_eq!(compute_logprobs(&model), with_a_copy);
    assert_ne!(with_a_copy, untied);
}

#[test]
fn dtype_auto_does_not_round_weights_on_cpu() {
    for checkpoint_dtype in [DType::F16, DType::F32] {
        let model = TestModel::new_random(get_unaligned_overrides(), checkpoint_dtype);
        let exact = score_tokens(&mut *model.create_executor(Backend::Reference, Precision::F32), &TOKENS);
        let auto = save_and_score(&model, 1, DtypeChoice::Auto).unwrap();
        let rounded = save_and_score(&model, 1, DtypeChoice::Bfloat16).unwrap();
        assert_close(&auto, &exact, 1e-4, checkpoint_dtype);
        assert_close(&rounded, &exact, 0.25, checkpoint_dtype);
        assert_ne!(rounded, auto);
    }
}

#[test]
fn dummy_weights_are_seeded_and_vary() {
    let config = build_config(json!({})).unwrap();
    let [first, second] = [(); 2]
        .map(|()| score_tokens(&mut *load_model(&config, &Weights::Dummy, &OPTIONS).unwrap(), &TOKENS));
    assert_eq!(first, second);
    assert_ne!(first[0], first[1]);
    assert_ne!(first[0][0], first[0][1]);
}

#[test]
fn invalid_tensors_are_rejected() {
    let make_zeros = |shape: &[usize], dtype| Some(Tensor::zeros(shape, dtype, &Device::Cpu).unwrap());
    let cases = [
        ("lm_head.weight", None, "lack the tensor `lm_head.weight`"),
        (
            "model.layers.1.self_attn.k_proj.bias",
            None,
            "lack the tensor `model.layers.1.self_attn.k_proj.bias`",
        ),
        (
            "model.layers.0.self_attn.o_proj.bias",
            make_zeros(&[224], DType::BF16),
            "o_proj.bias`, which the model",
        ),
        (
            "model.layers.2.input_layernorm.weight",
            make_zeros(&[224], DType::BF16),
            "layers.2.input_layernorm",
        ),
        (
            "model.layers.0.mlp.up_proj.weight",
            make_zeros(&[224, 96], DType::BF16),
            "[224, 96], but config.json implies [96, 224]",
        ),
        (
            "model.layers.0.mlp.up_proj.weight",
            make_zeros(&[96, 224], DType::U8),
            "up_proj.weight` is of type U8",
        ),
    ];
    for (name, tensor, expected_text) in cases {
        let mut model = TestModel::new_random(json!({}), DType::BF16);
        model.tensors.remove(name);
        model.tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        assert_rejected(save_and_score(&model, 2, DtypeChoice::Auto), expected_text);
    }
}

#[test]
fn corrupt_files_are_rejected() {
    let (model, directory) =
        (TestModel::new_random(get_unaligned_overrides(), DType::BF16), tempfile::tempdir().unwrap());
    let Weights::Safetensors(paths) = model.save_checkpoint(directory.path(), 1) else { unreachable!() };
    let load_files = |paths: Vec<_>| load_model(&model.config, &Weights::Safetensors(paths), &OPTIONS);
    assert_rejected(load_files([paths.clone(), paths.clone()].concat()), "in more than one file");
    assert_rejected(load_files(vec![directory.path().join("absent")]), "cannot read");
    let bytes = std::fs::read(&paths[0]).unwrap();
    for len in [bytes.len() - 1, 100, 0] {
        std::fs::write(&paths[0], &bytes[..len]).unwrap();
        assert_rejected(load_files(paths.clone()), "model-0.safetensors is truncated");
    }
}

#[test]
fn index_lists_each_shard_once_and_rejects_paths_outside_directory() {
    let index = tempfile::NamedTempFile::new().unwrap();
    let list_shards = |weight_map: Value| {
        std::fs::write(&index, json!({"metadata": {}, "weight_map": weight_map}).to_string()).unwrap();
        list_weight_files(index.path())
    };
    assert_eq!(
        list_shards(json!({"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"})).unwrap(),
        ["1.safetensors", "2.safetensors"]
    );
    assert_rejected(list_shards(json!({"a": "../1.safetensors"})), "not a file in the model directory");
    assert_rejected(list_shards(json!({"a": "/1.safetensors"})), "not a file in the model directory");
    assert_rejected(list_shards(json!([])), "is not valid");
}

#[test]
fn transformers_4_and_5_configs_are_equivalent() {
    let older =
        json!({"torch_dtype": "float16", "rope_theta": 5000, "rope_scaling": null, "eos_token_id": 2});
    let newer = json!({
        "dtype": "float16", "rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
        "sliding_window": null, "layer_types": ["full_attention", "full_attention"], "eos_token_id": [2],
    });
    let older = build_config(older).unwrap();
    assert_eq!(older, build_config(newer).unwrap());
    assert_eq!((older.rope_theta, older.eos_token_ids), (5000.0, vec![2]));
    // The window is on, but no layer is late enough to use it.
    build_config(json!({"use_sliding_window": true})).unwrap();
}

#[test]
fn unsupported_settings_are_rejected() {
    let cases = [
        json!({"model_type": "qwen3"}),
        json!({"model_type": null}),
        json!({"architectures": ["Qwen2ForSequenceClassification"]}),
        json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        json!({"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}}),
        json!({"rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}),
        json!({"partial_rotary_factor": 0.5}),
        json!({"rope_interleaved": true}),
        json!({"use_sliding_window": true, "max_window_layers": 1}),
        json!({"layer_types": ["full_attention", "sliding_attention"]}),
        json!({"dual_chunk_attention_config": {"chunk_size": 4096}}),
        json!({"quantization_config": {"quant_method": "awq"}}),
        json!({"hidden_act": "gelu"}),
        json!({"attention_bias": true}),
        json!({"mlp_bias": true}),
        json!({"dtype": "float8_e4m3fn"}),
        json!({"num_key_value_heads": 3}),
        json!({"hidden_size": 225}),
        json!({"head_dim": 15}),
        json!({"num_hidden_layers": 0}),
        json!({"vocab_size": "many"}),
        json!({"intermediate_size": null}),
        json!({"rms_norm_eps": -1.0}),
        json!({"eos_token_id": [-1]}),
    ];
    for overrides in cases {
        let name = overrides.as_object().unwrap().keys().next().unwrap().clone();
        assert_rejected(build_config(overrides), &format!("`{name}`"));
    }
}

#[test]
fn invalid_options_are_rejected() {
    let config = build_config(json!({})).unwrap();
    let load_with = |options| load_model(&config, &Weights::Dummy, &options);
    assert_rejected(load_with(LoadOptions { max_sequence_len: 8193, ..OPTIONS }), "--max-model-len is 8193");
    assert_rejected(
        load_with(LoadOptions { max_batch_tokens: 0, ..OPTIONS }),
        "--max-num-batched-tokens is 0",
    );
    let no_gpu_message = if cfg!(feature = "cuda") { "cannot use cuda:999" } else { "--features cuda" };
    assert_rejected(load_with(LoadOptions { device: DeviceChoice::Cuda(999), ..OPTIONS }), no_gpu_message);
}

#[test]
fn kv_page_count_respects_options_and_available_memory() {
    let count_pages = |kv_cache_bytes, page_bytes, available_bytes| {
        compute_kv_page_count(&LoadOptions { kv_cache_bytes, ..OPTIONS }, page_bytes, available_bytes)
    };
    assert_eq!(count_pages(None, 100, None).unwrap(), 64, "no more than the sequences can fill");
    assert_eq!(count_pages(None, 128 << 20, None).unwrap(), 32, "the CPU's default");
    assert_eq!(count_pages(None, 1 << 30, None).unwrap(), 16, "raised to hold one sequence");
    assert_eq!(count_pages(None, 100, Some(2050)).unwrap(), 20);
    assert_eq!(count_pages(Some(9000), 100, Some(9000)).unwrap(), 90);
    assert_rejected(count_pages(None, 100, Some(1599)), "lower --max-model-len to 240");
    assert_rejected(count_pages(Some(9001), 100, Some(9000)), "the GPU has only");
}

#[test]
fn bundled_configs_have_published_parameter_counts() {
    let published = [
        ("Qwen2.5-0.5B", 494_032_768),
        ("Qwen2.5-1.5B", 1_543_714_304),
        ("Qwen2.5-3B", 3_085_938_688),
        ("Qwen2.5-7B", 7_615_616_512),
        ("Qwen2.5-14B", 14_770_033_664),
        ("Qwen2.5-32B", 32_763_876_352),
        ("Qwen2.5-72B", 72_706_203_648),
        ("SmolLM2-135M", 134_515_008),
        ("SmolLM2-360M", 361_821_120),
    ];
    for (name, parameter_count) in published {
        let path = format!("{}/../../models/{name}-Instruct/config.json", env!("CARGO_MANIFEST_DIR"));
        assert_eq!(
            ModelConfig::from_file(path.as_ref()).unwrap().count_parameters(),
            parameter_count,
            "{name}"
        );
    }
}

#[test]
fn choices_round_trip_through_parse_and_display() {
    for text in ["auto", "cpu", "cuda", "cuda:1"] {
        assert_eq!(text.parse::<DeviceChoice>().unwrap().to_string(), text);
    }
    for text in ["auto", "bfloat16", "float32"] {
        assert_eq!(text.parse::<DtypeChoice>().unwrap().to_string(), text);
    }
    assert!("cuda:x".parse::<DeviceChoice>().is_err());
    assert!("float16".parse::<DtypeChoice>().unwrap_err().to_string().contains("\"float16\""));
}
