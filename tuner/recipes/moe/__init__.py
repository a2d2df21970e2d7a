"""`tuner moe`: the config files of the fused mixture-of-experts kernel of vLLM and SGLang."""
