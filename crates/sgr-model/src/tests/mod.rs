//! Tests that need to choose the backend, and the small random models that they run.

mod contract;
mod fast_paths;
mod forward;
mod gpu;
mod loading;
mod sampling;

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use sgr_executor::{
    Executor, InputTokens, PageId, SamplingMetadata, SamplingParams, ScheduledSequence, TokenId,
};

use crate::backends::cpu::CpuOps;
use crate::backends::device::Accelerator;
use crate::backends::gpu::emulator::Emulator;
use crate::backends::gpu::{FastPath, GpuOps};
use crate::backends::reference::ReferenceOps;
use crate::checkpoint::Checkpoint;
use crate::compute::simd::Isa;
use crate::compute::thread_pool::ThreadPool;
use crate::model::builder::build_runner;
use crate::model::runner::ModelRunner;
use crate::options::Precision;
use crate::{DeviceChoice, DtypeChoice, LoadError, LoadOptions, ModelConfig, Weights};

const OPTIONS: LoadOptions = LoadOptions { device: DeviceChoice::Cpu, ..LoadOptions::new(256, 4, 512) };

/// Pages in no order, for four sequences of 256 positions.
fn build_page_table(sequence: usize) -> Vec<PageId> {
    (0..16).map(|page| (16 * sequence as PageId + page) * 37 % 64).collect()
}

/// A Qwen2 with 7 query heads to a KV head, and then `overrides`.
fn build_settings(overrides: Value) -> Value {
    let mut settings = json!({
        "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "hidden_act": "silu",
        "vocab_size": 211, "hidden_size": 224, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 14, "num_key_value_heads": 2, "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": false,
        "use_sliding_window": false, "sliding_window": 8192, "max_window_layers": 2,
    });
    settings.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    settings
}

fn build_config(overrides: Value) -> Result<ModelConfig, LoadError> {
    ModelConfig::from_settings(build_settings(overrides).as_object().unwrap().clone())
}

/// A tied Llama in which no size is a multiple of a vector's width.
fn get_unaligned_overrides() -> Value {
    json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": true,
        "vocab_size": 77, "hidden_size": 51, "intermediate_size": 35, "num_hidden_layers": 3,
        "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 38, "rope_theta": 100,
    })
}

/// Sizes that the CUDA kernels support.
fn get_kernel_overrides() -> Value {
    json!({"head_dim": 64})
}

#[derive(Clone, Copy, Debug)]
enum Backend {
    Cpu(Isa),
    Reference,
    /// With a `max_attention_values` so low that attention runs in several chunks.
    ChunkedReference,
    /// In bfloat16 only, with no fast path.
    Emulated,
    EmulatedWithFastPaths,
}

impl Backend {
    /// The backends that support any size and precision.
    fn list_all() -> impl Iterator<Item = Self> {
        Isa::list_available().map(Self::Cpu).chain([Self::Reference, Self::ChunkedReference])
    }
}

struct TestModel {
    config: ModelConfig,
    tensors: HashMap<String, Tensor>,
}

impl TestModel {
    /// Norms and biases are random too, and weights are large enough for attention to be sharp.
    fn new_random(overrides: Value, dtype: DType) -> Self {
        let config = build_config(overrides).unwrap();
        let ModelConfig { vocab_size, hidden_size, intermediate_size, heads, .. } = config;
        let mut rng = fastrand::Rng::with_seed(7);
        let mut tensors = HashMap::new();
        let mut add_tensor = |name: String, shape: &[usize]| {
            let (center, spread) = match shape {
                [_, column_count] => (0.0, 5.0 / (*column_count as f32).sqrt()),
                _ => (f32::from(name.ends_with("weight")), 1.0),
            };
            let values = (0..shape.iter().product()).map(|_| center + spread * (rng.f32() - 0.5));
            let tensor = Tensor::from_iter(values, &Device::Cpu).unwrap();
            tensors.insert(name, tensor.reshape(shape).unwrap().to_dtype(dtype).unwrap());
        };
        add_tensor("model.embed_tokens.weight".into(), &[vocab_size, hidden_size]);
        add_tensor("model.norm.weight".into(), &[hidden_size]);
        for layer in 0..config.layer_count {
            let mut add_tensor =
                |name: &str, shape: &[usize]| add_tensor(format!("model.layers.{layer}.{name}"), shape);
            for (name, width) in
                [("q", heads.get_query_width()), ("k", heads.get_kv_width()), ("v", heads.get_kv_width())]
            {
                add_tensor(&format!("self_attn.{name}_proj.weight"), &[width, hidden_size]);
                if config.has_qkv_bias {
                    add_tensor(&format!("self_attn.{name}_proj.bias"), &[width]);
                }
            }
            add_tensor("self_attn.o_proj.weight", &[hidden_size, heads.get_query_width()]);
            add_tensor("mlp.gate_proj.weight", &[intermediate_size, hidden_size]);
            add_tensor("mlp.up_proj.weight", &[intermediate_size, hidden_size]);
            add_tensor("mlp.down_proj.weight", &[hidden_size, intermediate_size]);
            add_tensor("input_layernorm.weight", &[hidden_size]);
            add_tensor("post_attention_layernorm.weight", &[hidden_size]);
        }
        if !config.has_tied_embeddings {
            add_tensor("lm_head.weight".into(), &[vocab_size, hidden_size]);
        }
        Self { config, tensors }
    }

    fn save_checkpoint(&self, directory: &Path, shard_count: usize) -> Weights {
        let save_shard = |shard| {
            let path = directory.join(format!("model-{shard}.safetensors"));
            let tensors: HashMap<_, _> = (self.tensors.iter().skip(shard).step_by(shard_count))
                .map(|(name, tensor)| (name, tensor.clone()))
                .collect();
            candle_core::safetensors::save(&tensors, &path).unwrap();
            path
        };
        Weights::Safetensors((0..shard_count).map(save_shard).collect())
    }

    fn create_executor(&self, backend: Backend, precision: Precision) -> Box<dyn Executor> {
        self.create_executor_with_options(backend, precision, &OPTIONS)
    }

    fn create_executor_with_options(
        &self,
        backend: Backend,
        precision: Precision,
        options: &LoadOptions,
    ) -> Box<dyn Executor> {
        let directory = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::from_weights(&self.save_checkpoint(directory.path(), 1)).unwrap();
        let (config, pool) = (&self.config, ThreadPool::new(3).unwrap());
        fn build_boxed_runner(
            ops: impl crate::model::ops::Ops,
            config: &ModelConfig,
            checkpoint: Checkpoint,
            options: &LoadOptions,
        ) -> Box<dyn Executor> {
            Box::new(build_runner(ops, config, checkpoint, options).unwrap())
        }
        match backend {
            Backend::Cpu(isa) => {
                build_boxed_runner(CpuOps::new(config, precision, isa, pool), config, checkpoint, options)
            }
            Backend::Emulated | Backend::EmulatedWithFastPaths => {
                let emulator = Emulator::new(1 << 30);
                let fast_paths = FastPath::list_available(emulator.properties, options);
                let mut ops = GpuOps::new(Box::new(emulator), config, options).unwrap();
                if let Backend::EmulatedWithFastPaths = backend {
                    ops.set_fast_paths(&fast_paths);
                }
                build_boxed_runner(ops, config, checkpoint, options)
            }
            Backend::Reference | Backend::ChunkedReference => {
                let mut ops = ReferenceOps::new(config, precision, Device::Cpu, pool);
                if let Backend::ChunkedReference = backend {
                    ops.max_attention_values = 5000;
                }
                build_boxed_runner(ops, config, checkpoint, options)
            }
        }
    }

    fn generate_tokens(&self, count: usize, seed: u64) -> Vec<TokenId> {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..count).map(|_| rng.u32(..self.config.vocab_size as u32)).collect()
    }
}

/// Runs a step, and returns every token's log-probability for each sampled row.
fn run_step(executor: &mut dyn Executor, batch: &[ScheduledSequence<'_>]) -> Vec<Vec<f32>> {
    let vocab_size = executor.get_limits().vocab_size;
    executor.execute_model(batch).unwrap();
    let row = SamplingMetadata { top_logprobs: Some(vocab_size), ..SamplingMetadata::GREEDY };
    let rows = vec![row; batch.iter().map(|sequence| sequence.logit_row_count).sum()];
    let sort_by_token = |mut top: Vec<(TokenId, f32)>| {
        assert_eq!(top.len(), vocab_size);
        top.sort_by_key(|&(token, _)| token);
        top.into_iter().map(|(_, logprob)| logprob).collect()
    };
    executor
        .sample_and_wait(&rows)
        .unwrap()
        .rows
        .into_iter()
        .map(|row| sort_by_token(row.unwrap().logprobs.unwrap().top_logprobs))
        .collect()
}

/// Scores a whole sequence in one step.
fn score_tokens(executor: &mut dyn Executor, tokens: &[TokenId]) -> Vec<Vec<f32>> {
    run_step(
        executor,
        &[ScheduledSequence {
            input: InputTokens::Known(tokens),
            start_position: 0,
            pages: &build_page_table(0),
            logit_row_count: tokens.len(),
        }],
    )
}

#[track_caller]
fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32, label: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{label:?}");
    for (row, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual.len(), expected.len(), "{label:?}");
        for (token, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!(
                (actual - expected).abs() <= tolerance,
                "{label:?}: row {row}, token {token}: {actual} for {expected}"
            );
        }
    }
}
