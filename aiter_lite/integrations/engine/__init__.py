"""What the plugins for vLLM and SGLang share."""
