"""Adapters for vLLM, SGLang, LMCache and transformers. Each is imported only on demand."""
