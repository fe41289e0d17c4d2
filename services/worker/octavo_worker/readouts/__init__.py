"""What is read out of the model's hidden states: sampled tokens, under a grammar or not, and logprobs."""
