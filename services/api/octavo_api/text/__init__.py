"""Between text and tokens: chat templates, the tokenizer, stop strings, grammars and the parsers of output."""
