// Finds the largest allowed logit in each segment of each row. A warp reads one segment, so that even one row is read
// by many blocks, and `sample_tokens` then reads only the segments that can contain the sampled token.

#include "sample.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARP_SIZE)
    find_segment_maxima(SortKey* maxima, const float* all_logits, const SampleRow* rows, const uint32_t* masks,
                        uint32_t vocab_size, uint32_t segment_count) {
    allow_dependent_launch();
    const MaskedLogits logits = MaskedLogits::from_row(all_logits, masks, rows[blockIdx.x], vocab_size, segment_count);
    const uint32_t segment = get_thread_index_in_row() / WARP_SIZE;
    wait_for_previous_kernel();
    const SortKey max_key = logits.find_segment_max(segment);
    if (threadIdx.x % WARP_SIZE == 0) maxima[blockIdx.x * segment_count + segment] = max_key;
}
