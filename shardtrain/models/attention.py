from shardtrain.hf.attention import IMPLEMENTATION, MasklessAttention, says_all_about_its_mask  # noqa: F401
from shardtrain.ops.attention import causal_attention, dense_mask, has_kernel, sample_starts  # noqa: F401
