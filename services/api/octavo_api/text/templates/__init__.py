"""From a chat to a prompt. `chat.py` leads through the steps."""
