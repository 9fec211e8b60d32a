"""Letting open brackets continue a `%gpu` line, as they would a line of Python."""

import re

_START = re.compile(r"([ \t]*)%gpu[ \t]+")
_FLAGS = re.compile(r"(?:--device[ \t]+\S+[ \t]+|--\S+[ \t]+)*")
_TOKEN = re.compile(
    r"""  \#[^\n]*
        | (?P<string> \"\"\"(?:\\.|[^\\])*?\"\"\" | '''(?:\\.|[^\\])*?''' )
        | (?P<unended> \"\"\" | ''' )
        | "(?:\\.|[^\\"\n])*" | '(?:\\.|[^\\'\n])*'
        | \\\n | [][(){}\n]
    """,
    re.VERBOSE | re.DOTALL,
)
_OTHER_ESCAPE = re.compile(r"[ \t]*(?:[%!?]|[\w, \t]+=[ \t]*[%!])")


def _end_of_statement(text: str, start: int) -> int | None:
    """The position after the newline that ends the logical line, or None if something stays open."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token["unended"]:
            return None
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return None


def join_declarations(lines: list[str]) -> list[str]:
    """An IPython input transformer. It keeps the number of lines, so that tracebacks stay right."""
    text = "".join(lines)
    if "%gpu" not in text or not text.endswith("\n"):
        return lines
    pieces, position = [], 0
    while position < len(text):
        line_end = text.index("\n", position) + 1
        magic = _START.match(text, position)
        is_python = magic or not _OTHER_ESCAPE.match(text, position)
        end = _end_of_statement(text, position) if is_python else line_end
        if magic and end is None:
            # As plain Python, the unclosed bracket gets Python's message, and a terminal asks for more.
            flags = _FLAGS.match(text, magic.end())
            assert flags is not None
            pieces.append(magic[1] + text[flags.end() :])
        elif magic and end != line_end:
            argument = text[magic.end() : end]
            pieces.append(f"{magic[1]}get_ipython().run_line_magic('gpu', {argument.rstrip()!r})")
            pieces.append("\n" * argument.count("\n"))
        else:
            pieces.append(text[position:end])
        position = end or len(text)
    return "".join(pieces).splitlines(keepends=True)


def without_comment(line: str) -> str:
    """Drop the comment at the end of a magic's line."""
    line = line.strip()
    for token in _TOKEN.finditer(line):
        if token[0].startswith("#") and token.end() == len(line):
            return line[: token.start()].rstrip()
    return line
