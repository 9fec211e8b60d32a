"""The names in a cell's text. Only a guess is needed, so the cell does not have to parse."""

import re

_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_NOT_A_USE = re.compile(
    r"""  ^[ \t]*%gpu[ \t]+(?:checkpoint|dump|free|keep|load|park|restore|rollback|save|unkeep|unpark|why)
            \b(?![ \t]*[=,])[^\n]*
        | ^[ \t]*%gpu[ \t][-\w \t,]*= | ^%%gpu[^\n]*
        | (?:^|;)[ \t]*(?:del|%xdel)[ \t][\w \t,]*(?=$|[;\#])
        | (?P<formatted>\b[rR]?[fF][rR]?(?:"[^"\n]*"|'[^'\n]*'))
        | "[^"\n]*" | '[^'\n]*' | \#[^\n]*
    """,
    re.VERBOSE | re.MULTILINE,
)
_DECLARED = re.compile(r"%gpu[ \t]([-\w \t,]*)=|%%gpu[ \t]+build\b(.*)")
_RUNS_OTHER_CODE = re.compile(r"^[ \t]*%(?:run[ \t][^\n]*-i|debug|rerun|macro|edit|gpu[ \t]+refresh)\b", re.MULTILINE)


def all_names(source: str) -> set[str]:
    return set(_NAME.findall(source))


def used_names(source: str) -> set[str]:
    """Leaves out comments, strings, the names being declared, and lines that only manage or delete an array."""
    return all_names(_NOT_A_USE.sub(lambda match: match["formatted"] or " ", source))


def used_as_they_are(source: str) -> set[str]:
    """Below its declaration, a name may stand for a new value. The declaration itself sees to one that it reuses."""
    used, declared = set[str](), set[str]()
    for line in source.splitlines():
        used |= used_names(line) - declared
        if declaration := _DECLARED.match(line):
            declared |= all_names(declaration[1] or declaration[2] or "")
    return used


def names_in_reach(source: str) -> set[str] | None:
    """The variables through which a cell could change something. None if it runs code that is not in its text."""
    return None if _RUNS_OTHER_CODE.search(source) else used_names(source)
