"""What is read out of the model's hidden states: tokens, under a grammar or not, logprobs and vectors."""
