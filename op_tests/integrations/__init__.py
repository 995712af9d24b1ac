"""The patch of transformers' models, which needs transformers, and the plugin for vLLM."""
