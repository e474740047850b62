//! The model shapes that the kernels support.

use sgr_kernels::{AddRmsNorm, AttentionShape, CHUNK};

use crate::ModelConfig;
use crate::checkpoint::config::HeadConfig;
use crate::options::Precision;

/// Returns the reason if the kernels do not support this model.
pub(crate) fn check_kernel_support(config: &ModelConfig, precision: Precision) -> Option<String> {
    let &ModelConfig { hidden_size, intermediate_size, heads, .. } = config;
    let (head_sizes, max_group_size, max_width) =
        (AttentionShape::HEAD_SIZES, AttentionShape::MAX_GROUP_SIZE, AddRmsNorm::MAX_WIDTH);
    if precision != Precision::Bf16 {
        Some(format!("they need --dtype bfloat16, not {precision}"))
    } else if !head_sizes.contains(&heads.head_dim) {
        Some(format!("they need a head size in {head_sizes:?}, not {}", heads.head_dim))
    } else if heads.get_group_size() > max_group_size {
        Some(format!(
            "they need at most {max_group_size} query heads to a KV head, not {}",
            heads.get_group_size()
        ))
    } else if hidden_size > max_width {
        Some(format!("they need a hidden size of at most {max_width}, not {hidden_size}"))
    } else {
        let unaligned_size = [hidden_size, intermediate_size].into_iter().find(|size| size % CHUNK != 0);
        unaligned_size.map(|size| format!("they need sizes that are multiples of {CHUNK}, not {size}"))
    }
}

pub(super) fn get_attention_shape(heads: HeadConfig) -> AttentionShape {
    AttentionShape {
        kv_head_count: heads.kv_head_count,
        group_size: heads.get_group_size(),
        head_size: heads.head_dim,
    }
}
