"""Where a text is within Markdown's code. Python and llguidance read these patterns alike, so grammars share them."""

import re

# The line that opens each kind of fence, and the line that closes it. No line opens two kinds.
FENCES = {
    r"[^`\n]*```[^`\n]*": r"[^\n]*```[ \r]*",
    r"[^`\n]*````+[^`\n]*": r"[^\n]*````[ \r]*",
    r" *~~~[^`\n]*": r" *~~~+[ \r]*",
}
CLOSED_SPANS = r"(?:[^`\n]|`[^`\n]+`|``[^`\n]+``)*"  # the start of a line, with no inline code left open


class CodeTracker:
    def __init__(self) -> None:
        self._closer = ""  # of the open fence
        self._line = ""

    def add(self, text: str) -> None:
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            if not self._closer:
                self._closer = next((closer for opener, closer in FENCES.items() if re.fullmatch(opener, line)), "")
            elif re.fullmatch(self._closer, line):
                self._closer = ""

    @property
    def is_open(self) -> bool:
        return bool(self._closer) or not re.fullmatch(CLOSED_SPANS, self._line)
