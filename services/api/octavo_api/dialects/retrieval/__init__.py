"""Embeddings as OpenAI has them, reranking as Jina and Cohere do, and vLLM's scores."""
