"""The axes of well-known caches, for `Pool`. Each fits the arrays as the engine has them."""

# vLLM 0.35's default, which it also calls NHD. Its tensors are permuted views, so these
# axes fit every one of its layouts: the strides say where things lie.
VLLM_LBNHC = "layer | block head token (kv dim)"
# vLLM 0.35 with heads before tokens, which it also calls HND.
VLLM_LBHNC = "layer | block head token (kv dim)"
# A vLLM that keeps all keys before all values, tokens before heads. It does not fit 0.35.
VLLM_NHD = "layer | kv block token head dim"
# The same with heads before tokens. It does not fit 0.35 either.
VLLM_HND = "layer | kv block head token dim"
# TensorRT-LLM's pool, heads before tokens.
TRTLLM_HND = "block layer kv head token dim"
# TensorRT-LLM's pool, for a back end that keeps tokens before heads.
TRTLLM_NHD = "block layer kv token head dim"
# SGLang on the GPU: `[k_buffer, v_buffer]`. Give its page size as `token=`, as for the next two.
SGLANG_PER_LAYER = "kv layer | (block token) head dim"
# SGLang's `layer_first` host cache.
SGLANG_LAYER_FIRST = "kv layer (block token) head dim"
# SGLang's `page_first` host cache.
SGLANG_PAGE_FIRST = "kv (block token) layer head dim"
# SGLang's `page_first_direct` host cache.
SGLANG_PAGE_FIRST_DIRECT = "kv block layer token head dim"
# SGLang's `page_head` host cache.
SGLANG_PAGE_HEAD = "kv block head token layer dim"
# SGLang's `page_unified` host cache, which splits the heads into groups.
SGLANG_PAGE_UNIFIED = "block head layer kv token head dim"
# LMCache's chunks, each an array. Give the number of heads as `head=`.
LMCACHE_CHUNKS = "block | kv layer token (head dim)"
# MLA, an array of records for each layer.
MLA = "layer | block token dim"
# Dynamo's block stacks, tokens before heads.
NHD_STACK = "block layer kv | token head dim"
# Dynamo's block stacks, heads before tokens.
HND_STACK = "block layer kv | head token dim"
# Dynamo's universal blocks, in which any range of heads is contiguous.
UNIVERSAL = "block head layer kv token dim"
# The same, an array for each block.
UNIVERSAL_LIST = "block | head layer kv token dim"
# Dynamo's operational blocks.
OPERATIONAL = "block layer kv token head dim"
# The same, an array for each block.
OPERATIONAL_LIST = "block | layer kv token head dim"

__all__ = [name for name in dir() if name.isupper()]
