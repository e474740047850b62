// Every kernel, as one module.

#include "adjust_logits.cu"
#include "attention.cu"
#include "attention_merge.cu"
#include "gather.cu"
#include "norm.cu"
#include "rope.cu"
#include "sample.cu"
#include "segment_maxima.cu"
#include "skinny_gemm.cu"
#include "swiglu.cu"
