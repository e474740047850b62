// The inline PTX. Each function has a host implementation in host/ptx_on_host.h.
#pragma once

#include <stdint.h>

// Rounds two values to bfloat16, ties to even.
__device__ inline uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// Programmatic dependent launch, on sm_90 and later. Before `wait_for_previous_kernel` returns, any earlier kernel
// of the step may still be running, so a thread may only read weights and uploaded tables. Pointers to any other
// memory must not be `const __restrict__`, which lets the compiler move their loads above the wait.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or exited.
__device__ inline void allow_dependent_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// `__syncthreads` for a block whose warps reach the barrier in different branches.
__device__ inline void synchronize_warp_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ inline void* get_dynamic_shared_memory() {
    extern __shared__ __align__(128) unsigned char dynamic_shared_memory[];
    return dynamic_shared_memory;
}

__device__ inline uint32_t get_shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes, or to write 16 zeros if `is_read` is false.
__device__ inline void start_copy(void* shared, const void* global, bool is_read) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(get_shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(is_read ? 16 : 0)
                 : "memory");
}

// `start_copy` for memory that is read once, sequentially. It has no `evict_first` cache hint, because some versions
// of ptxas compile that hint on `cp.async` to an illegal instruction.
__device__ inline void start_streaming_copy(void* shared, const void* global, bool is_read) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 :
                 : "r"(get_shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(is_read ? 16 : 0)
                 : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `PENDING`.
template <int PENDING>
__device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices. Lane `8 i + r` points to row `r` of matrix `i`, and lane `4 g + t` gets
// columns `2 t` and `2 t + 1` of row `g` of each.
__device__ inline void load_matrices(uint32_t (&to)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(get_shared_address(shared_row))
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&to)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(get_shared_address(shared_row))
                 : "memory");
}

// C (16 x 8) += A (16 x 16) B (16 x 8), on tensor cores. With `k` for `2 t` and `2 t + 1`, lane `4 g + t` holds
//   a: A[g][k], A[g + 8][k], A[g][k + 8], A[g + 8][k + 8]
//   b: B[k][g], B[k + 8][g]
//   c: C[g][k], C[g + 8][k]
__device__ inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
