"""The routes with which a trainer changes the server: vLLM's, and SGLang's for new weights."""
