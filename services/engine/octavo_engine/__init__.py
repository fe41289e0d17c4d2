"""The engine core: it schedules requests over a paged KV cache, and handles integers only. Internal."""
