"""Between text and tokens. Each folder imports only those below it here.

templates/          From a chat to a prompt, through the model's chat template.
structured_output/  From a schema, a regex or a list of tools to one llguidance grammar.
tool_formats/       How each kind of model writes tool calls: reading them, and the rules that enforce them.
parsers/            From a model's output to its reasoning, content and tool calls, as it streams.
tokenization/       The tokenizer, the detokenizer and stop strings.
"""
