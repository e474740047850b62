//! Selects and opens the device.

use candle_core::Device;

#[cfg(feature = "cuda")]
use crate::backends::gpu::cuda::Gpu;
#[cfg(any(test, feature = "host-kernels"))]
use crate::backends::gpu::emulator::Emulator;
use crate::backends::gpu::runtime::MemoryInfo;
use crate::backends::gpu::runtime::Runtime;
use crate::{DeviceChoice, KernelChoice, LoadError};

/// The emulator's memory, which fits the small models that it can run in reasonable time.
#[cfg(any(test, feature = "host-kernels"))]
const EMULATED_BYTES: usize = 2 << 30;

/// A device that runs the CUDA kernels. It has no variants in a build without `cuda` and `host-kernels`.
pub(crate) enum Accelerator {
    #[cfg(feature = "cuda")]
    Gpu(Gpu),
    #[cfg(any(test, feature = "host-kernels"))]
    Emulator(Box<Emulator>),
}

impl DeviceChoice {
    /// Resolves `auto` by opening the device, so that limits which depend on the device can be chosen before loading.
    pub fn resolve_device(self, kernels: KernelChoice) -> Result<Self, LoadError> {
        Ok(match self {
            Self::Auto
                if Accelerator::select_device(self, kernels)?
                    .and_then(|gpu| gpu.get_candle_device())
                    .is_some() =>
            {
                Self::Cuda(0)
            }
            Self::Auto => Self::Cpu,
            chosen => chosen,
        })
    }
}

impl Accelerator {
    /// `None` for the CPU.
    pub fn select_device(device: DeviceChoice, kernels: KernelChoice) -> Result<Option<Self>, LoadError> {
        match (device, kernels) {
            (DeviceChoice::Cuda(_), KernelChoice::Emulated) => Err(LoadError::EmulatedOnGpu),
            #[cfg(any(test, feature = "host-kernels"))]
            (_, KernelChoice::Emulated) => Ok(Some(Self::Emulator(Emulator::new(EMULATED_BYTES).into()))),
            #[cfg(not(any(test, feature = "host-kernels")))]
            (_, KernelChoice::Emulated) => Err(LoadError::EmulatorNotBuilt),
            (DeviceChoice::Cpu, _) => Ok(None),
            #[cfg(feature = "cuda")]
            (DeviceChoice::Cuda(ordinal), _) => Ok(Some(Self::Gpu(Gpu::from_ordinal(ordinal)?))),
            #[cfg(not(feature = "cuda"))]
            (DeviceChoice::Cuda(_), _) => Err(LoadError::CudaNotBuilt),
            (DeviceChoice::Auto, _) => Self::select_device(DeviceChoice::Cuda(0), kernels).or_else(|error| {
                match error {
                    LoadError::CudaNotBuilt => tracing::info!("{error}"),
                    _ => tracing::warn!("{error}"),
                }
                Ok(None)
            }),
        }
    }

    /// The GPU that was chosen, or for the CPU an emulator.
    pub fn select_gpu_or_emulator(device: DeviceChoice) -> Result<Self, LoadError> {
        let (device, kernels) = match device {
            DeviceChoice::Cpu => (device, KernelChoice::Emulated),
            DeviceChoice::Auto => (DeviceChoice::Cuda(0), KernelChoice::Auto),
            DeviceChoice::Cuda(_) => (device, KernelChoice::Auto),
        };
        Self::select_device(device, kernels)?.ok_or(LoadError::CudaNotBuilt)
    }

    pub fn create_runtime(&self) -> candle_core::Result<Box<dyn Runtime>> {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Gpu(ref gpu) => Ok(Box::new(gpu.create_runtime()?)),
            #[cfg(any(test, feature = "host-kernels"))]
            Self::Emulator(ref emulator) => Ok(emulator.clone()),
        }
    }

    /// The device on which candle can run the reference backend, if there is one.
    pub fn get_candle_device(&self) -> Option<Device> {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Gpu(ref gpu) => Some(gpu.get_candle_device()),
            #[cfg(any(test, feature = "host-kernels"))]
            Self::Emulator(_) => None,
        }
    }

    pub fn get_memory_info(&self) -> candle_core::Result<MemoryInfo> {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Gpu(ref gpu) => gpu.get_memory_info(),
            #[cfg(any(test, feature = "host-kernels"))]
            Self::Emulator(ref emulator) => Ok(emulator.get_memory_info()),
        }
    }

    pub fn get_name(&self) -> String {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Gpu(ref gpu) => gpu.to_string(),
            #[cfg(any(test, feature = "host-kernels"))]
            Self::Emulator(_) => "an emulated GPU".into(),
        }
    }
}
