"""What the generators of source text share: expanding a grammar, holding a program's lines, and shrinking them."""

import re
import textwrap
from dataclasses import dataclass, replace

_SYMBOL = re.compile(r"^( *)<(\w+)>$|<(\w+)>", re.MULTILINE)
_CLAUSE = re.compile("except|else|finally")


def alternatives(text):
    """Split a table of templates at each ` ¦ ` and line end. In a template, `↵` starts a new line."""
    cells = (cell.strip() for line in text.strip().splitlines() for cell in line.split(" ¦ "))
    return [cell.replace("↵", "\n") for cell in cells]


def expand(rng, grammar, template, depth=3):
    """Replace each `<symbol>` by one of its templates. Below `depth`, only those with the fewest symbols are chosen."""

    def substitute(match):
        choices = grammar[match[2] or match[3]]
        if depth <= 0 or rng.random() < 0.25:
            fewest = min(choice.count("<") for choice in choices)
            choices = [choice for choice in choices if choice.count("<") == fewest]
        text = expand(rng, grammar, rng.choice(choices), depth - 1)
        return textwrap.indent(text, match[1]) if match[1] else text

    return _SYMBOL.sub(substitute, template)


@dataclass(frozen=True)
class Program:
    """The source that defines a function called `program`, and the steps that its caller takes between calls."""

    source: str
    steps: tuple[str, ...]
    executor: str = "torch"
    dynamic: bool | None = None

    def __str__(self):
        steps = "\n".join(self.steps)
        return f"# under {self.executor}, with dynamic={self.dynamic}\n{self.source}\n# the steps\n{steps}"


class Mismatch(AssertionError):
    """A jitted call showed something that eager did not."""


def _shorter_sources(source):
    """Yield the source without each of its statements, and with each block in the place of its statement."""
    lines = source.splitlines()
    depths = [len(line) - len(line.lstrip()) for line in lines]
    for start in reversed(range(len(lines))):
        after = [n for n in range(start + 1, len(lines)) if depths[n] <= depths[start]] + [len(lines)]
        end = next(n for n in after if n == len(lines) or not _CLAUSE.match(lines[n], depths[start]))
        yield "\n".join(lines[:start] + lines[end:])
        if after[0] > start + 1 and depths[start]:
            yield "\n".join(lines[:start] + [line[4:] for line in lines[start + 1 : after[0]]] + lines[end:])


def shrink(program, check):
    """Return a program with fewer steps and statements for which `check` still raises `Mismatch`."""

    def fails(candidate):
        try:
            check(candidate)
        except Exception as error:
            return isinstance(error, Mismatch)
        return False

    for n in reversed(range(len(program.steps))):
        if fails(candidate := replace(program, steps=program.steps[:n] + program.steps[n + 1 :])):
            program = candidate
    tried = 0  # the candidates come from the last line upwards, so those that were tried stay at the front
    while candidates := list(_shorter_sources(program.source))[tried:]:
        if fails(candidate := replace(program, source=candidates[0])):
            program, tried = candidate, max(tried - 2, 0)
        else:
            tried += 1
    return program
