//! Optional optimizations of a step. Each has a fallback, which is used if the fast path is incorrect or slower.

use std::fmt;

use sgr_kernels::{DeviceProperties, SkinnyGemmConfig};

use crate::LoadOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FastPath {
    /// Replaces cuBLAS, for the row counts that this one of [`SkinnyGemmConfig::ROW_CAPACITIES`] serves.
    SkinnyGemm {
        row_capacity: usize,
    },
    DependentLaunch,
    SharedPrefixAttention,
    Graphs,
}

impl FastPath {
    /// The fast paths that the device and the options allow.
    pub fn list_available(device: DeviceProperties, options: &LoadOptions) -> Vec<Self> {
        let others = [
            (Self::SharedPrefixAttention, options.shared_prefix_attention),
            (Self::DependentLaunch, device.supports_dependent_launch),
            (Self::Graphs, !options.enforce_eager),
        ];
        let gemms = SkinnyGemmConfig::ROW_CAPACITIES.map(|row_capacity| Self::SkinnyGemm { row_capacity });
        gemms
            .into_iter()
            .chain(others.into_iter().filter_map(|(path, is_allowed)| is_allowed.then_some(path)))
            .collect()
    }

    pub fn remove_from(self, paths: &[Self]) -> Vec<Self> {
        paths.iter().copied().filter(|&path| path != self).collect()
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SkinnyGemm { row_capacity } => write!(formatter, "skinny_gemm_{row_capacity}"),
            Self::DependentLaunch => formatter.write_str("dependent_launch"),
            Self::SharedPrefixAttention => formatter.write_str("shared_prefix_attention"),
            Self::Graphs => formatter.write_str("graphs"),
        }
    }
}
