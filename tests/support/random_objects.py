"""Random programs on Python objects, whose caller changes one piece of state at a time and repeats each state.

The source is executed twice, which makes two worlds. The function is jitted in one of them. After each call, everything
that can be reached from the result, the exception, the arguments, the globals and the classes has to be alike in both,
including which objects are the same. Methods append to a log, so the order of their calls is compared too.
"""

import contextlib
import functools
import re
import textwrap

from object_graphs import TooLarge, describe, first_difference
from random_objects_grammar import DEFINITIONS, GRAMMAR, PRELUDE
from random_sources import Mismatch, Program, expand

import jitcore
from jitcore._process import collector_paused

PARAMETERS = ("x", "n", "a", "b", "xs", "table")
GLOBALS = ("N", "T", "L", "D", "S", "E", "G")
CLASSES = ("Root", "K0", "K1", "K2")
DATA = """N, T, L, D, S, E = 1, torch.tensor([1.0, -2.0, 4.0]), [1, 2], {"p": 2, 1: 3}, {1, 2}, Oops(0); put(1)
x, n, G = torch.tensor([2.0, 0.0, 1.0]), 2, <K>(3)
a = <K>(<c>)
b = <newobject>
xs = <newlist>
table = <newdict>"""
LOCALS = "global N; out, u, v, made, own, stream = [], 1, 2, b, [0], counting(3)"
MOST_RECORDINGS = 4  # recordings take nearly all of the time, so the caller stops changing things after this many
_PRELUDE = compile(PRELUDE + "Caught = KeyError", "<prelude>", "exec")
_WORD = re.compile(r"[A-Za-z_]\w*")


def _indented(blocks):
    return textwrap.indent("\n".join(blocks), "    ")


def _classes(rng):
    def define(heading, symbol, most, first="pass"):
        members = [expand(rng, GRAMMAR, rng.choice(GRAMMAR[symbol])) for _ in range(rng.randint(0, most))]
        return f"class {expand(rng, GRAMMAR, heading)}:\n{_indented([first, *members])}"

    classes = [
        define(f"Meta({rng.choice(['type', 'type', 'abc.ABCMeta'])})", "metamember", 3),
        define("Items(<listbase>)", "listmember", 3),
        define("Table(<dictbase>)", "dictmember", 3),
    ]
    family = rng.choice([("Root", "K0", "K1"), ("Root", "Root", "K0, K1"), ("Root", "K0", "K0"), ("Root",) * 3])
    for n, bases in enumerate(family):
        metaclass = ", metaclass=Meta" * (rng.random() < 0.25)
        slots = "__slots__ = ('q', 'stored')" if rng.random() < 0.15 else "pass"
        classes.append(define(f"K{n}({bases}{metaclass})", "member", 6, slots))
    return "\n".join(classes)


def _world(source):
    scope = {"__name__": "generated", "N": 1, "D": {}, "L": [], "T": 0}
    exec(_PRELUDE, scope)
    exec(_compiled(source), scope)
    return scope


@functools.lru_cache(maxsize=64)
def _compiled(source):
    return compile(source, "<generated>", "exec")


class _Definitions(dict):
    """The sources of the optional definitions that have been mentioned, each of which is also made in `scope`."""

    def add_for(self, rng, text, scope):
        for name in DEFINITIONS:
            if name in text and name not in self:
                self[name] = expand(rng, GRAMMAR, DEFINITIONS[name])
                exec(self[name], scope)


def _function(statements):
    return f"def program({', '.join(PARAMETERS)}):\n{_indented([LOCALS, *statements, 'return out, u, made, own, x'])}"


def _statement(rng, scope, definitions):
    """Return a statement. Most are ones that do not raise, when they run alone on the first state."""
    while True:
        statement = expand(rng, GRAMMAR, rng.choice(GRAMMAR["statement"]), rng.choice([1, 2, 2, 3]))
        try:
            code = compile(_function([statement]), "<trial>", "exec")
        except SyntaxError:
            continue
        definitions.add_for(rng, statement, scope)
        exec(code, scope)
        scope["make_data"]()
        raises = _call(scope, scope["program"])[0] == "raised"
        if not raises and rng.random() < 0.3:
            return statement
        if not raises or rng.random() < 0.15:
            return f"try:\n{_indented([statement])}\nexcept Exception as error:\n    out.append(error)"


def _patch(rng):
    """Return a step that adds a member to a class, or replaces one."""
    owner, symbol = rng.choice(
        [(f"K{n % 3}", "member") for n in range(6)]
        + [("Meta", "metamember"), ("Items", "listmember"), ("Table", "dictmember")]
    )
    member = expand(rng, GRAMMAR, rng.choice(GRAMMAR[symbol]))
    member = member.replace("super()", f"super(owner_{owner}, {'cls' if owner == 'Meta' else 'self'})")
    return f"class Patch:\n{_indented([member])}\nowner_{owner} = {owner}; install({owner}, Patch)"


def _steps(rng, body):
    """Return changes to classes and data. Those that have words in common with the function are more likely."""
    words, steps = set(_WORD.findall(body)), []
    while len(steps) < 10:
        kind = rng.choice(["passing", "passing", "lasting", "patch"])
        step = _patch(rng) if kind == "patch" else expand(rng, GRAMMAR, rng.choice(GRAMMAR[kind]))
        if kind == "patch" or _WORD.search(step.removeprefix("del "))[0] in words or rng.random() < 0.3:
            steps.append(f"{step}  # on each call's data" if kind == "passing" else step)
    return steps


def generate(rng, executor="torch"):
    while True:
        classes, definitions, data = _classes(rng), _Definitions(), expand(rng, GRAMMAR, DATA)
        make_data = f"def make_data():\n    global {', '.join(PARAMETERS + GLOBALS)}\n{_indented([data])}"
        with contextlib.suppress(TypeError, ValueError, AttributeError, RuntimeError):  # the members may conflict
            scope = _world(f"{classes}\n{make_data}")
            definitions.add_for(rng, data, scope)
            scope["make_data"]()
            statements = [_statement(rng, scope, definitions) for _ in range(rng.randint(2, 7))]
            break
    steps = _steps(rng, "\n".join(statements))
    definitions.add_for(rng, "\n".join(steps), scope)
    keeps_data = f"keeps_data = {rng.random() < 0.3}"
    source = "\n".join([classes, *definitions.values(), make_data, keeps_data, _function(statements)])
    return Program(source, tuple(steps), executor, rng.choice([None, None, None, True, False]))


def _call(scope, function):
    scope["log"].clear()
    try:
        return "returned", function(*(scope[name] for name in PARAMETERS))
    except Exception as error:
        return "raised", error


def _take(scope, step):
    with contextlib.suppress(Exception):  # a step that does not fit these objects fails alike in both worlds
        exec(_compiled(step), scope)


def _observe(scope, function, data_steps):
    if not scope["keeps_data"]:
        with contextlib.suppress(Exception):  # a patch may have broken a constructor, and then the old data stay
            scope["make_data"]()
        for step in data_steps:
            _take(scope, step)
    how, outcome = _call(scope, function)
    state = {name: scope[name] for name in ("log", *PARAMETERS, *GLOBALS, "get", "scale")}
    classes = {name: [vars(scope[name]).get(attribute, "absent") for attribute in "pqr"] for name in CLASSES}
    return describe({how: outcome} | state | classes)


@collector_paused()  # it would close the generators of earlier calls, at moments that nobody chose
def check(program):
    """Raise `Mismatch` unless the program does the same jitted as in eager. Return the jitted function."""
    eager, compiled = _world(program.source), _world(program.source)
    jitted = jitcore.jit(compiled["program"], executors=[program.executor], dynamic=program.dynamic)
    eager["make_data"](), compiled["make_data"]()
    data_steps, calls = [], 0
    for number, step in enumerate(["pass", *program.steps]):
        _take(eager, step), _take(compiled, step)
        data_steps += [step] * step.endswith("data")
        for repeat in range(2 if number else 3):
            try:
                expected = _observe(eager, eager["program"], data_steps)
            except TooLarge:  # data that grow with each call, which have been compared up to here
                return jitted
            if difference := first_difference(expected, _observe(compiled, jitted, data_steps)):
                raise Mismatch(f"in call {repeat} after step {number}, {difference}")
            calls += 1
        if calls - jitcore.cache_info(jitted).hits >= MOST_RECORDINGS:
            break
    return jitted
