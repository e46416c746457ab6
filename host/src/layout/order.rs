//! Axis orders of well-known caches, for [`Layout::new`](crate::Layout::new).
//!
//! Axes before the `|` are listed: each of their indices has memory of its own.

/// vLLM 0.35's default, which it also calls NHD: a token's key and value lie side by side.
pub const VLLM_LBNHC: &str = "layer | block token head kv dim";
/// vLLM 0.35 with heads before tokens, which it also calls HND.
pub const VLLM_LBHNC: &str = "layer | block head token kv dim";
/// A vLLM that keeps all keys before all values, tokens before heads. It does not fit 0.35.
pub const VLLM_NHD: &str = "layer | kv block token head dim";
/// The same with heads before tokens. It does not fit 0.35 either.
pub const VLLM_HND: &str = "layer | kv block head token dim";
/// TensorRT-LLM's pool, heads before tokens.
pub const TRTLLM_HND: &str = "block layer kv head token dim";
/// TensorRT-LLM's pool, for a back end that keeps tokens before heads.
pub const TRTLLM_NHD: &str = "block layer kv token head dim";
/// SGLang on the GPU: the key tensors of all layers, then the value tensors.
pub const SGLANG_PER_LAYER: &str = "kv layer | block token head dim";
/// SGLang's layer-first host cache.
pub const SGLANG_LAYER_FIRST: &str = "kv layer block token head dim";
/// SGLang's page-first host cache.
pub const SGLANG_PAGE_FIRST: &str = "kv block token layer head dim";
/// SGLang's `page_first_direct` host cache.
pub const SGLANG_PAGE_FIRST_DIRECT: &str = "kv block layer token head dim";
/// SGLang's `page_head` host cache.
pub const SGLANG_PAGE_HEAD: &str = "kv block head token layer dim";
/// LMCache's chunks, each an allocation. A chunk is a block, usually of 256 tokens.
pub const LMCACHE_CHUNKS: &str = "block | kv layer token head dim";
/// MLA, a tensor for each layer. See [`Shape::mla`](crate::Shape::mla).
pub const MLA: &str = "layer | block token dim";
/// Dynamo's block stacks: a pointer for each block, layer and K or V, tokens before heads.
pub const NHD_STACK: &str = "block layer kv | token head dim";
/// Dynamo's block stacks, heads before tokens.
pub const HND_STACK: &str = "block layer kv | head token dim";
/// Universal blocks in one allocation. Heads come first, so any range of them is contiguous.
pub const UNIVERSAL: &str = "block head layer kv token dim";
/// Universal blocks, a pointer for each.
pub const UNIVERSAL_LIST: &str = "block | head layer kv token dim";
/// Operational blocks in one allocation: the chunks of an NHD stack, one after another.
pub const OPERATIONAL: &str = "block layer kv token head dim";
/// Operational blocks, a pointer for each.
pub const OPERATIONAL_LIST: &str = "block | layer kv token head dim";

/// SGLang's `page_unified` host cache, which splits the heads into this many groups.
pub fn sglang_page_unified(head_groups: usize) -> String {
    format!("block head={head_groups} layer kv token head dim")
}
