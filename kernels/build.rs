fn main() {
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-changed=host");
    #[cfg(feature = "cuda")]
    compile_for_gpus();
    #[cfg(feature = "host")]
    compile_for_host();
}

/// Machine code for Ampere, Ada and Hopper, and PTX that the driver translates for later GPUs.
#[cfg(feature = "cuda")]
fn compile_for_gpus() {
    let out_dir = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = std::process::Command::new("nvcc")
        .args(["--fatbin", "-std=c++17", "-O3", "--generate-line-info", "cuda/module.cu"])
        .args([
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_90,code=[sm_90,compute_90]",
            "-o",
        ])
        .arg(out_dir.join("module.fatbin"))
        .status()
        .expect("the `cuda` feature needs nvcc on PATH");
    assert!(status.success(), "nvcc could not compile the kernels");
}

#[cfg(feature = "host")]
fn compile_for_host() {
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(2).file("host/launch.cpp");
    // A fortified `_longjmp` aborts when it switches stacks.
    build.flag("-U_FORTIFY_SOURCE").flag("-fno-strict-aliasing").flag("-Wno-unknown-pragmas");
    println!("cargo::rerun-if-env-changed=SGR_SANITIZE_KERNELS");
    if std::env::var_os("SGR_SANITIZE_KERNELS").is_some() {
        build.flag("-fsanitize=address,alignment,bounds").flag("-fno-sanitize-recover=all");
        println!("cargo::rustc-link-lib=asan\ncargo::rustc-link-lib=ubsan");
    }
    build.compile("sgr_host_kernels");
}
