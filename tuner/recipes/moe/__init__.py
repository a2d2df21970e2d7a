"""`tuner moe`: tune the fused mixture-of-experts kernel of vLLM or SGLang, to produce the engine's config files."""
