//! Turns timings into the statistics that are printed and saved.

use serde_json::{Map, Value, json};

use crate::SchemaTiming;

fn get_quantile(sorted_values: &[f64], fraction: f64) -> f64 {
    sorted_values
        .get(((sorted_values.len() as f64 - 1.0) * fraction).round() as usize)
        .copied()
        .unwrap_or(f64::NAN)
}

/// Times are in microseconds. `plot_masks.py` reads the `*_quantiles` arrays.
pub fn compute_statistics(timings: &[&SchemaTiming]) -> Value {
    let masks = timings.iter().flat_map(|timing| timing.masks.iter().map(|&time| time.into())).collect();
    let series: [(&str, Vec<f64>); 3] = [
        ("mask", masks),
        ("first_mask", timings.iter().map(|timing| timing.first_mask).collect()),
        ("first_output", timings.iter().filter_map(|timing| timing.first_output).collect()),
    ];
    let mut statistics = Map::from_iter([
        ("schemas".into(), json!(timings.len())),
        ("masks".into(), json!(series[0].1.len())),
    ]);
    for (name, mut times) in series {
        times.sort_unstable_by(f64::total_cmp);
        statistics.insert(format!("{name}_mean"), json!(times.iter().sum::<f64>() / times.len() as f64));
        for (label, fraction) in [("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)] {
            statistics.insert(format!("{name}_{label}"), json!(get_quantile(&times, fraction)));
        }
        let quantiles: Vec<f64> =
            (0..=1000).map(|step| get_quantile(&times, f64::from(step) / 1000.0)).collect();
        statistics.insert(format!("{name}_quantiles"), json!(quantiles));
    }
    statistics.insert(
        "mask_max_cpu".into(),
        json!(timings.iter().map(|timing| timing.slowest_mask_cpu).fold(0.0, f64::max)),
    );
    statistics.into()
}

pub fn print_report(report: &Value) {
    println!(
        "{:<18}{:>12}{:>12}{:>14}{:>14}",
        "microseconds", "sgr", "llguidance", "times faster", "only sgr"
    );
    for key in report["sgr"].as_object().into_iter().flat_map(|statistics| statistics.keys()) {
        let [sgr_value, llguidance_value, sgr_only_value] =
            ["sgr", "llguidance", "sgr_only"].map(|column| report[column][key].as_f64().unwrap_or(f64::NAN));
        // A distribution is an array, and with `--alone` only the last column has values.
        if sgr_value.is_nan() && sgr_only_value.is_nan() {
            continue;
        }
        println!(
            "{key:<18}{sgr_value:>12.2}{llguidance_value:>12.2}{:>14.1}{sgr_only_value:>14.2}",
            llguidance_value / sgr_value
        );
    }
    println!("{:#}", report["process"]);
}
