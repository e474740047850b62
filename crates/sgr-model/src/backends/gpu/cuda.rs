//! Opens a GPU through candle, and runs commands on its stream.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cudaDataType,
};
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{
    self, CUdevice_attribute, CUevent_flags, CUfunction_attribute_enum, CUgraphInstantiate_flags_enum,
    CUstreamCaptureMode,
};
use candle_core::cuda::cudarc::driver::{
    CudaEvent, CudaFunction, CudaGraph, CudaModule, CudaStream, DevicePtr,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{CudaDevice, Device, Error, Result, bail};
use sgr_kernels::{Argument, DevicePointer, DeviceProperties, Launch};

use super::runtime::{Buffer, Command, EVENT_COUNT, Gemm, MemoryInfo, Runtime, Transfer};
use crate::LoadError;
use crate::error::ByteSize;

/// Ampere is the first with bf16 tensor cores.
const MIN_COMPUTE_CAPABILITY: i32 = 8;
const DEPENDENT_LAUNCH_COMPUTE_CAPABILITY: i32 = 9;
/// What NVIDIA recommends for Hopper. Without a workspace, cuBLAS would allocate inside a graph.
const BLAS_WORKSPACE_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Gpu {
    device: CudaDevice,
    ordinal: usize,
    name: String,
}

impl Gpu {
    pub fn from_ordinal(ordinal: usize) -> std::result::Result<Self, LoadError> {
        let open_device = || {
            // candle's default stream belongs to the calling thread, and the model moves to another.
            let device = CudaDevice::new_with_stream(ordinal)?;
            // SAFETY: tensors stay on the one stream, and `CudaRuntime` orders its second stream itself.
            unsafe { device.disable_event_tracking() };
            let stream = device.cuda_stream();
            let (name, (major, minor)) =
                (stream.context().name().w()?, stream.context().compute_capability().w()?);
            if major < MIN_COMPUTE_CAPABILITY {
                bail!(
                    "{name} has compute capability {major}.{minor}, but {MIN_COMPUTE_CAPABILITY}.0 is needed"
                );
            }
            Ok(Self { device, ordinal, name })
        };
        open_device().map_err(|error: Error| {
            // A machine with no GPU is an expected error, so the backtrace is dropped.
            let reason = match error {
                Error::WithBacktrace { inner, .. } => inner.to_string(),
                error => error.to_string(),
            };
            LoadError::CudaUnavailable { ordinal, reason }
        })
    }

    pub fn get_candle_device(&self) -> Device {
        Device::Cuda(self.device.clone())
    }

    pub fn get_memory_info(&self) -> Result<MemoryInfo> {
        let stream = self.device.cuda_stream();
        // Freed memory returns to the driver when the stream is synchronized.
        stream.synchronize().w()?;
        let (free_bytes, total_bytes) = stream.context().mem_get_info().w()?;
        Ok(MemoryInfo { free_bytes, total_bytes })
    }

    pub fn create_runtime(&self) -> Result<CudaRuntime> {
        let stream = self.device.cuda_stream();
        let context = stream.context().clone();
        let (blas, blas_workspace) =
            (CudaBlas::new(stream.clone()).w()?, allocate_buffer(&stream, BLAS_WORKSPACE_BYTES)?);
        // SAFETY: the handle is new and keeps its stream, whose change would reset the workspace. The workspace
        // is aligned to 256 bytes, as every allocation is, and is dropped after the handle.
        unsafe {
            let workspace = blas_workspace.address as *mut c_void;
            cublas::sys::cublasSetWorkspace_v2(*blas.handle(), workspace, BLAS_WORKSPACE_BYTES)
                .result()
                .w()?;
            // Otherwise a split-K GEMM may reduce its partial sums in bfloat16.
            let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            cublas::sys::cublasSetMathMode(*blas.handle(), mode).result().w()?;
        }
        let get_attribute = |attribute| Result::<usize>::Ok(context.attribute(attribute).w()?.try_into()?);
        let create_event = |_| context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).w();
        Ok(CudaRuntime {
            properties: DeviceProperties {
                sm_count: get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                max_shared_bytes: get_attribute(
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
                supports_dependent_launch: context.compute_capability().w()?.0
                    >= DEPENDENT_LAUNCH_COMPUTE_CAPABILITY,
            },
            events: (0..EVENT_COUNT).map(create_event).collect::<Result<_>>()?,
            graphs: Vec::new(),
            kernels: HashMap::new(),
            module: context.load_module(Ptx::from_binary(sgr_kernels::MODULE.to_vec())).w()?,
            blas,
            _blas_workspace: blas_workspace,
            upload_event: context.new_event(None).w()?,
            upload_stream: context.new_stream().w()?,
            stream,
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.name)
    }
}

struct Graph(CudaGraph);

// SAFETY: a graph may be used from any thread, if only from one at a time.
unsafe impl Send for Graph {}

pub(crate) struct CudaRuntime {
    properties: DeviceProperties,
    events: Vec<CudaEvent>,
    graphs: Vec<Graph>,
    kernels: HashMap<&'static str, CudaFunction>,
    module: Arc<CudaModule>,
    blas: CudaBlas,
    _blas_workspace: Buffer,
    upload_event: CudaEvent,
    upload_stream: Arc<CudaStream>,
    stream: Arc<CudaStream>,
}

fn allocate_buffer(stream: &Arc<CudaStream>, bytes: usize) -> Result<Buffer> {
    // SAFETY: a `Buffer` is documented as uninitialized.
    let memory = unsafe { stream.alloc::<u8>(bytes) }
        .map_err(|error| Error::Msg(format!("cannot allocate {} on the GPU: {error}", ByteSize(bytes))))?;
    // The allocation is in this stream's order, and the other stream may be the first to use it.
    stream.synchronize().w()?;
    let address = memory.device_ptr(stream).0;
    Ok(Buffer { address, bytes, _owner: Box::new(memory) })
}

/// # Safety
/// As for [`Runtime::enqueue_command`].
unsafe fn enqueue_upload(
    Transfer { destination, source, bytes }: Transfer,
    stream: &CudaStream,
) -> Result<()> {
    // SAFETY: the caller guarantees the memory.
    unsafe { sys::cuMemcpyHtoDAsync_v2(destination, source as *const c_void, bytes, stream.cu_stream()) }
        .result()
        .w()
}

impl CudaRuntime {
    fn get_function(&mut self, kernel: &'static str) -> Result<&CudaFunction> {
        let entry = match self.kernels.entry(kernel) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        self.stream.context().bind_to_thread().w()?;
        let function = self.module.load_function(kernel).w()?;
        let dynamic_bytes =
            i32::try_from(self.properties.max_shared_bytes)? - function.shared_size_bytes().w()?;
        for (attribute, value) in [
            (CUfunction_attribute_enum::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes),
            // Kernels overlap on a multiprocessor only if they divide its memory between L1 and shared equally.
            (CUfunction_attribute_enum::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ] {
            function.set_attribute(attribute, value).w()?;
        }
        Ok(entry.insert(function))
    }

    /// # Safety
    /// As for [`Runtime::enqueue_command`].
    unsafe fn launch_kernel(&mut self, launch: &Launch) -> Result<()> {
        let function = self.get_function(launch.kernel)?.cu_function();
        let mut arguments = Vec::from_iter(launch.arguments.iter().map(|argument| match argument {
            Argument::Pointer(address) => ptr::from_ref(address).cast_mut().cast::<c_void>(),
            Argument::U32(value) => ptr::from_ref(value).cast_mut().cast(),
            Argument::F32(value) => ptr::from_ref(value).cast_mut().cast(),
        }));
        let mut dependent_launch = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: 1,
            blockDimX: launch.thread_count,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut dependent_launch,
            numAttrs: launch.is_dependent.into(),
        };
        // SAFETY: the driver only reads the configuration and the arguments, before it returns. The caller
        // guarantees the arguments' types and memory.
        unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()
            .w()
    }

    /// # Safety
    /// As for [`Runtime::enqueue_command`].
    unsafe fn run_gemm(&self, Gemm { m, n, k, a, b, c, ldc, is_output_f32 }: Gemm) -> Result<()> {
        let (m, n, k, ldc) = (m.try_into()?, n.try_into()?, k.try_into()?, ldc.try_into()?);
        let (alpha, beta, bf16_type) = (1f32, 0f32, cudaDataType::CUDA_R_16BF);
        // SAFETY: the caller guarantees the matrices. The two scalars are read before the call returns, and have
        // the compute type. With a `beta` of zero, `C` is not read.
        unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                m,
                n,
                k,
                ptr::from_ref(&alpha).cast(),
                a as *const c_void,
                bf16_type,
                k,
                b as *const c_void,
                bf16_type,
                k,
                ptr::from_ref(&beta).cast(),
                c as *mut c_void,
                if is_output_f32 { cudaDataType::CUDA_R_32F } else { bf16_type },
                ldc,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}

impl Runtime for CudaRuntime {
    fn get_properties(&self) -> DeviceProperties {
        self.properties
    }

    fn get_occupancy(&mut self, kernel: &'static str, thread_count: usize) -> Result<usize> {
        let function = self.get_function(kernel)?;
        Ok(function.occupancy_max_active_blocks_per_multiprocessor(thread_count.try_into()?, 0, None).w()?
            as usize)
    }

    fn allocate_buffer(&mut self, bytes: usize) -> Result<Buffer> {
        allocate_buffer(&self.stream, bytes)
    }

    fn allocate_pinned(&mut self, bytes: usize) -> Result<Buffer> {
        // SAFETY: a `Buffer` is documented as uninitialized. No flags: the host reads it, which write-combining
        // would make slow.
        let mut memory = unsafe { self.stream.context().alloc_pinned_with_flags::<u8>(bytes, 0) }.w()?;
        Ok(Buffer { address: memory.as_mut_ptr().w()? as DevicePointer, bytes, _owner: Box::new(memory) })
    }

    unsafe fn enqueue_command(&mut self, command: &Command) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller guarantees the command.
        unsafe {
            match *command {
                Command::Launch(ref launch) => self.launch_kernel(launch),
                Command::Gemm(gemm) => self.run_gemm(gemm),
                Command::Upload(transfer) => enqueue_upload(transfer, &self.stream),
                Command::Download(Transfer { destination, source, bytes }) => sys::cuMemcpyDtoHAsync_v2(
                    destination as *mut c_void,
                    source,
                    bytes,
                    self.stream.cu_stream(),
                )
                .result()
                .w(),
            }
        }
    }

    unsafe fn upload_on_copy_stream(&mut self, transfers: &[Transfer]) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        for &transfer in transfers {
            // SAFETY: the caller guarantees the memory.
            unsafe { enqueue_upload(transfer, &self.upload_stream) }?;
        }
        self.upload_event.record(&self.upload_stream).w()?;
        self.stream.wait(&self.upload_event).w()
    }

    fn capture_graph(&mut self, commands: &[Command]) -> Result<usize> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // SAFETY: a stream that is capturing runs nothing.
        let recorded = commands.iter().try_for_each(|command| unsafe { self.enqueue_command(command) });
        // The capture has to end even if it failed.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags_enum(0)).w();
        let Some(graph) = recorded.and(graph)? else { bail!("the capture gave no graph") };
        graph.upload().w()?;
        self.graphs.push(Graph(graph));
        Ok(self.graphs.len() - 1)
    }

    unsafe fn replay_graph(&mut self, index: usize) -> Result<()> {
        self.graphs[index].0.launch().w()
    }

    fn clear_graphs(&mut self) {
        self.graphs.clear();
    }

    fn record_event(&mut self, index: usize) -> Result<()> {
        self.events[index].record(&self.stream).w()
    }

    fn wait_for_event(&mut self, index: usize) -> Result<()> {
        self.events[index].synchronize().w()
    }

    fn get_elapsed_time(&mut self, start_index: usize, end_index: usize) -> Result<Duration> {
        let milliseconds = self.events[start_index].elapsed_ms(&self.events[end_index]).w()?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for CudaRuntime {
    fn drop(&mut self) {
        // Buffers are freed next. A device that has failed is using none of them.
        if let Err(error) = self.upload_stream.synchronize().and(self.stream.synchronize()) {
            tracing::error!("the GPU has failed: {error}");
        }
    }
}
