//! Checks or times the kernels for `benches/gpu/run`, and prints JSON. The device `cpu` is the emulator.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use sgr_model::timing::{Pass, time_on_gpu};
use sgr_model::{LoadOptions, ModelConfig};

const USAGE: &str =
    "usage: sgr-gpu check|check-layer DEVICE CONFIG_JSON, or sgr-gpu time DEVICE CONFIG_JSON PASSES_AS_JSON";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    run_command(&Vec::from_iter(arguments.iter().map(String::as_str))).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run_command(arguments: &[&str]) -> Result<ExitCode, Box<dyn Error>> {
    match *arguments {
        [verb @ ("check" | "check-layer"), device, config] => {
            let run_checks =
                if verb == "check" { sgr_model::check_kernels } else { sgr_model::check_full_size_layer };
            let checks = run_checks(&ModelConfig::from_file(Path::new(config))?, device.parse()?)?;
            println!("{}", serde_json::to_string(&checks)?);
            Ok(if checks.iter().all(|check| check.error.is_none()) {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            })
        }
        ["time", device, config, passes] => {
            let passes: Vec<Pass> = serde_json::from_str(passes)?;
            let options = LoadOptions { device: device.parse()?, ..Pass::build_load_options(&passes) };
            let times = time_on_gpu(&ModelConfig::from_file(Path::new(config))?, &options, &passes)?;
            println!("{}", serde_json::to_string(&times)?);
            Ok(ExitCode::SUCCESS)
        }
        _ => Err(USAGE.into()),
    }
}
