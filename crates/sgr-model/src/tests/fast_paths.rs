//! The startup check and the choice of fast paths, on an emulator with injected faults and command costs.

use std::time::Duration;

use sgr_kernels::Argument;

use super::gpu::{GIB, load_on_emulator};
use super::*;
use crate::backends::gpu::runtime::Command;
use crate::loading::check::run_startup_check;

type FaultInjector = fn(&mut Command) -> candle_core::Result<()>;

fn replace_argument(
    command: &mut Command,
    kernel: &str,
    index_from_end: usize,
    value: Argument,
) -> candle_core::Result<()> {
    if let Command::Launch(launch) = command
        && launch.kernel == kernel
    {
        *launch.arguments.iter_mut().nth_back(index_from_end).unwrap() = value;
    }
    Ok(())
}

/// The fast paths that fail the check.
fn list_failed_paths(emulator: Emulator) -> Result<Vec<FastPath>, LoadError> {
    let overrides = json!({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "hidden_size": 64, "intermediate_size": 32});
    let mut paths = FastPath::list_available(emulator.properties, &OPTIONS);
    let passed_paths = run_startup_check(
        &Accelerator::Emulator(emulator.into()),
        &build_config(overrides).unwrap(),
        &OPTIONS,
    )?;
    paths.retain(|path| !passed_paths.contains(path));
    Ok(paths)
}

fn create_faulty_emulator(inject_fault: FaultInjector) -> Emulator {
    let mut emulator = Emulator::new(GIB);
    emulator.inject_fault = inject_fault;
    emulator
}

#[test]
fn startup_check_error_names_broken_required_kernel() {
    let cases: [(&str, FaultInjector); 7] = [
        ("add_rms_norm", |command| replace_argument(command, "add_rms_norm", 0, Argument::F32(f32::NAN))),
        ("rope_and_store", |command| replace_argument(command, "rope_and_store", 4, Argument::Pointer(0))),
        ("attention", |command| replace_argument(command, "attention_64", 0, Argument::F32(0.15))),
        ("attention", |command| replace_argument(command, "attention_merge", 0, Argument::U32(4))),
        ("overlap", |command| {
            if let Command::Launch(launch) = command
                && launch.kernel == "embed_tokens"
            {
                // The sampled tokens are read from the table of positions, 32 bytes before that of tokens.
                let Argument::Pointer(tokens) = launch.arguments[2] else { unreachable!("a pointer") };
                launch.arguments[3] = Argument::Pointer(tokens - 32);
            }
            Ok(())
        }),
        ("sample_tokens", |command| replace_argument(command, "adjust_logits", 0, Argument::U32(0))),
        ("sample_tokens", |command| replace_argument(command, "find_segment_maxima", 1, Argument::U32(100))),
    ];
    for (expected, inject_fault) in cases {
        let error = list_failed_paths(create_faulty_emulator(inject_fault)).unwrap_err();
        std::assert_matches!(&error, LoadError::KernelCheckFailed { kernel, .. } if kernel == expected, "{expected}: {error}");
    }
}

#[test]
fn startup_check_disables_only_broken_fast_path() {
    let emulator =
        create_faulty_emulator(|command| replace_argument(command, "skinny_gemm_32", 5, Argument::U32(16)));
    assert_eq!(list_failed_paths(emulator).unwrap(), [FastPath::SkinnyGemm { row_capacity: 32 }]);
}

#[test]
fn startup_check_disables_fast_path_that_device_rejects() {
    let emulator = create_faulty_emulator(|command| match command {
        Command::Launch(launch) if launch.kernel == "skinny_gemm_64" => {
            candle_core::bail!("too many resources")
        }
        _ => Ok(()),
    });
    assert_eq!(list_failed_paths(emulator).unwrap(), [FastPath::SkinnyGemm { row_capacity: 64 }]);
}

#[test]
fn late_kernel_wait_fails_dependent_launch_check() {
    for kernel in ["add_rms_norm", "skinny_gemm_16", "rope_and_store", "attention_64", "sample_tokens"] {
        let mut emulator = Emulator::new(GIB);
        emulator.kernel_without_wait = Some(kernel);
        assert_eq!(list_failed_paths(emulator).unwrap(), [FastPath::DependentLaunch], "{kernel}");
    }
}

#[test]
fn fast_paths_pass_on_gpu_with_little_shared_memory() {
    let mut emulator = Emulator::new(GIB);
    emulator.properties = sgr_kernels::DeviceProperties {
        sm_count: 28,
        max_shared_bytes: 99 << 10,
        supports_dependent_launch: false,
    };
    emulator.inject_fault = |command| {
        assert!(
            !matches!(command, Command::Launch(launch) if launch.shared_bytes > 99 << 10 || launch.is_dependent)
        );
        Ok(())
    };
    assert_eq!(list_failed_paths(emulator).unwrap(), []);
}

#[test]
fn tuning_disables_fast_path_slower_than_fallback() {
    let mut emulator = Emulator::new(GIB);
    emulator.get_cost = |command| match command {
        Command::Launch(launch) if launch.kernel == "skinny_gemm_32" => Duration::from_micros(30),
        Command::Launch(launch) if launch.is_dependent => Duration::from_micros(11),
        _ => Duration::from_micros(10),
    };
    let runner = load_on_emulator(&emulator, &LoadOptions { max_batch_tokens: 32, ..OPTIONS }).unwrap();
    let names = Vec::from_iter(runner.ops.get_fast_paths().iter().map(FastPath::to_string));
    assert_eq!(names, ["skinny_gemm_16", "skinny_gemm_64", "shared_prefix_attention", "graphs"]);
}
