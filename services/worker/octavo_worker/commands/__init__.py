"""What an engine asks of a worker besides steps: checking an adapter, new weights, sleeping and waking."""
