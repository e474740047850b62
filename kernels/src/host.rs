//! Runs the host build of the kernels.

use std::ffi::c_void;
use std::ptr;

use crate::{Argument, Launch};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("no kernel is named `{kernel}` and takes the argument types `{type_codes}`")]
pub struct HostLaunchError {
    kernel: &'static str,
    type_codes: String,
}

/// Mirrors `Launch` in `host/launch.cpp`.
#[repr(C)]
struct RawLaunch {
    name: *const u8,
    name_len: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: usize,
    arguments: *const *const c_void,
    type_codes: *const u8,
    argument_count: usize,
    is_dependent: bool,
    skips_wait: bool,
}

unsafe extern "C" {
    fn sgr_launch_on_host(launches: *const RawLaunch, count: usize) -> usize;
}

/// A pointer to each argument, and a letter for its type.
fn list_arguments(launch: &Launch) -> (Vec<*const c_void>, String) {
    (launch.arguments.iter())
        .map(|argument| match argument {
            Argument::Pointer(address) => (ptr::from_ref(address).cast::<c_void>(), 'p'),
            Argument::U32(value) => (ptr::from_ref(value).cast(), 'u'),
            Argument::F32(value) => (ptr::from_ref(value).cast(), 'f'),
        })
        .unzip()
}

/// Runs consecutive launches of one stream on the calling thread, over ordinary memory.
///
/// For tests, `kernel_without_wait` names a kernel that runs as if its wait for the previous kernel came last.
///
/// # Safety
/// The memory behind the arguments must have the size and type that each kernel expects, and have no other
/// user during the call.
pub unsafe fn launch_on_host(
    launches: &[Launch],
    kernel_without_wait: Option<&str>,
) -> Result<(), HostLaunchError> {
    let arguments = Vec::from_iter(launches.iter().map(list_arguments));
    let raw_launches = launches.iter().zip(&arguments).map(|(launch, (pointers, type_codes))| RawLaunch {
        name: launch.kernel.as_ptr(),
        name_len: launch.kernel.len(),
        grid: [launch.grid[0], launch.grid[1], 1],
        block: [launch.thread_count, 1, 1],
        shared_bytes: launch.shared_bytes as usize,
        arguments: pointers.as_ptr(),
        type_codes: type_codes.as_ptr(),
        argument_count: pointers.len(),
        is_dependent: launch.is_dependent,
        skips_wait: kernel_without_wait == Some(launch.kernel),
    });
    let raw_launches = Vec::from_iter(raw_launches);
    // SAFETY: what `raw_launches` points to outlives the call, and the caller guarantees the kernels' memory.
    let unknown_index = unsafe { sgr_launch_on_host(raw_launches.as_ptr(), raw_launches.len()) };
    match launches.get(unknown_index) {
        Some(launch) => Err(HostLaunchError { kernel: launch.kernel, type_codes: list_arguments(launch).1 }),
        None => Ok(()),
    }
}
