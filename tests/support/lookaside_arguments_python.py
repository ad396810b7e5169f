"""The arguments on which `lookaside_trials` runs the lookasides of plain Python.

The names in the expressions are those of `lookaside_objects_python`.
"""

import abc
import bisect
import builtins
import cmath
import collections
import contextvars
import dataclasses
import functools
import heapq
import inspect
import io
import itertools
import logging
import math
import operator
import os
import random
import re
import sys
import threading
import time
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque

import numpy as np
import torch
from lookaside_trials import Row, Table
from torch.nn.attention import SDPBackend

from jitcore.frontend.lookasides.registry import methods


def choices(text):
    """Split a pool at its semicolons."""
    return [choice.strip() for choice in text.split(";")]


def made_of(classes, contents):
    """Return a pool that applies each of the classes to the pool `contents`."""
    return [f"{cls}(${contents})" for cls in classes.split()]


def attributes(owner, names):
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


POOLS = {
    "int": choices("0; 1; 2; -1; n; n + 1; t.item(); True; Integer(n); OddInt(2); Level.HIGH"),
    "index": choices("$int; $int; $int; Index(n); Index(-1); Index('a'); Index(Integer(1)); t; None; 1.5; np.int64(1)"),
    "float": choices("1.5; -0.0; n + 0.5; t.item() / 2; math.nan; Float(n); OddFloat(2.5); np.float32(n)"),
    "number": choices("$int; $float; $float; 2j; Index(n); Real(n + 0.5); Real(1); Int(n); t; t / 2; None; '3'"),
    "flag": choices("True; False; n; t.item(); Truth(n > 0); Sized(n); None; [0] * n"),
    "str": choices("'ab'; ''; 'a,b'; 'a' * n; str(t.item()); Str('b' * n); OddStr('ab')"),
    "bytes": choices("b'ab'; bytes([n]); Bytes(b'a')"),
    "key": choices("0; 1; n; t.item(); 1.0; 'a'; (n, 1); None; Key(n); KEPT; Box; Str('a'); Level.LOW; []; Equal"),
    "item": choices("0; 1; n; t.item(); 'a'; None; Ordered(n); Box(n); [n]; math.nan; t"),
    "items": choices("[]; [0, 1, 2]; [n, 1]; [$item, $item]; [Ordered(2), Ordered(n), Ordered(1)]; [1, t.item(), 0]"),
    "keys": choices("[]; [0, 1]; [n, 2]; [1, 2, 0]; [t.item(), 1]; [Key(n), 0]; [Key(0), Key(1)]"),
    "pairs": choices("{}; {0: 1, 1: 2}; {n: $item, 'a': 2}; {'a': n}; {Key(n): 1, 0: t.item()}; {1: 2, 0: 1}"),
    "dict": choices("$pairs; $pairs; $defaultdict")
    + made_of("Dict LoudDict OddDict Missing BuiltDict collections.Counter", "pairs"),
    "OrderedDict": made_of("OrderedDict OrderedDict Odict LoudOdict OddOdict BuiltOdict", "pairs"),
    "defaultdict": [f"{cls}($factory, $pairs)" for cls in ("defaultdict", "Default", "LoudDefault", "BuiltDefault")],
    "factory": choices("list; first; fail; None"),
    "mappingproxy": choices(
        "MappingProxyType($pairs); MappingProxyType($dict); MappingProxyType($OrderedDict); vars(Child)"
    ),
    "mapping": choices(
        "$dict; $dict; $OrderedDict; $mappingproxy; Mapping($pairs); [(n, 1), [2, 3]]; generate((0, n), 1); 1;"
        "generate_then_fail((n, 1)); [(5, 1), (1, 2, 3)]; [(5, 1), ([], 2)]; ['ab']"
    ),
    "list": choices("$items; $items") + made_of("List LoudList OddList AddingList", "items"),
    "tuple": made_of("tuple tuple Tuple OddTuple", "items") + choices("Pair(n, $item); $Size"),
    "deque": made_of("deque Deque OddDeque BuiltDeque", "items") + choices("deque($items, 2); deque([1], n)"),
    "Size": choices("torch.Size([n, 2]); torch.Size([]); torch.Size([t.item(), 1, 3])"),
    "set": made_of("set set Set OddSet", "keys"),
    "frozenset": made_of("frozenset frozenset Frozen OddFrozen", "keys"),
    "range": choices("range(n + 2); range(3, 0, -1)"),
    **{f"dict_{view}": [f"dict.{view}($pairs)", f"dict.{view}($dict)"] for view in ("keys", "values", "items")},
    **{f"odict_{view}": [f"OrderedDict.{view}($OrderedDict)"] for view in ("keys", "values", "items")},
    "view": choices("$dict_keys; $dict_items; $dict_values; $odict_keys; $odict_items"),
    "sequence": choices("$list; $tuple; $deque; $str; $range"),
    "members": choices(
        "$set; $set; $frozenset; $keys; $view; $dict; generate_then_fail(0, 7); Iterable($keys); [7, []]"
    ),
    "iterator": choices("iter($items); generate(n, 1); generate_then_fail(n); Countdown(n + 1); zip($items, 'ab')"),
    "iterable": choices(
        "$items; $sequence; $sequence; $iterator; $dict; $set; Iterable($items); Subscripted($items); BadIterable([1]);"
        "Disabled(); 1; generate_then_fail(n, 1); torch.arange(2) + n"
    ),
    "numbers": choices("[$number, $number]; [0.1] * 3 + [n]; (t.item(), 2); generate(n, Operand(2), 1); $iterable"),
    "slice": choices("slice($index, None); slice(None, $index); slice(None, None, $index); slice(1, 2)"),
    "subscript": choices("$index; $index; $slice"),
    "operand": choices(
        "$number; $int; $sequence; $list; $set; $dict; $str; Operand(n); DerivedOperand(n); Reflected(n); Declining();"
        "Disabled(); Ordered(n); Hooked; Equal(); int"
    ),
    "function": choices(
        "first; first; fail; Callable(n); None; abs; functools.partial(first, n); Callable(Truth(True))"
    ),
    "instance": choices(
        "Box(n); Child([n]); Slotted(n); Described(n); Fallback(n); Watched(n); Hooked(n); Pair(n, 1); Equal(n);"
        "SimpleNamespace(value=n); LoudError(n); Stateful(n); weakref.proxy(KEPT)"
    ),
    "class": choices("Box; Child; Hooked; Described; Slotted; Equal; int; Dict; Abstract; Level"),
    "owner": choices("$instance; $instance; $instance; $class; MODULE; KEPT.get; super(Child, Child(n)); first; n; 2j"),
    "name": choices("'value'; 'value'; 'other'; 'shared'; 'absent'; 'twice'; 'failing'; 'real'; Str('value'); 1"),
    "object": choices(
        "$instance; $operand; $class; $item; $text; Truth(n > 0); Truth(n); Sized(n - 1); Sized(Index(n))"
    ),
    "classes": choices(
        "$class; $class; Structural; HasValue; collections.abc.Sequence; (str, $classes); $class | None; list[int]; 1;"
        "torch.LongTensor; torch.FloatTensor; torch.Tensor; torch.nn.Parameter; typing.Sequence; OddTuple([Box])"
    ),
    "tensor": choices("t; t * 1.0; t.to([torch.long, torch.float, torch.int][n]); t.to('meta' if n == 1 else 'cpu')"),
    "text": choices("$str; $int; $float; Text('a' * n); Text(n); Text(Str('a')); Shown(n); Hooked; $error; [Shown(n)]"),
    "error": choices(
        "ValueError(n); KeyError('a' * n); LoudError(n); ValueError(Shown(n)); OSError(n, 'a', 'b' * n); ValueError();"
        "StopIteration(n); ImportError('a', name='b' * n); ValueError(Hooked); ExceptionGroup('a', [KeyError(n)])"
    ),
    "message": choices("$str; $int; Text('a' * n); Shown(n); $error"),
    "spec": choices("''; ''; '>4'; '.1f'; 'd' * n; 1"),
    "pattern": choices("'a'; '(?P<x>a)(b)?'; re.compile('.' * n); '('"),
    "Match": choices("re.match('(?P<x>a)(c)?', 'ab'); re.search('(b)', 'a' * n + 'b')"),
    "SimpleNamespace": choices("SimpleNamespace(value=n); Namespace(value=$item); SimpleNamespace(a=Shown(n), b=1)"),
    "Random": choices("random.Random(n); random.Random(1); random._inst"),
    "Generator": choices("torch.Generator().manual_seed(n); torch.default_generator"),
    "stream": choices("io.StringIO(); io.StringIO(); Writer(n); None; sys.stdout; 1"),
}

# Changes to classes and settings, which no argument shows.
CHANGES = choices(
    "SETTINGS['flag'] = not SETTINGS['flag']; Abstract.register(Box); Abstract.register(int); Box.shared = n;"
    "Child.other = n; Box.__len__ = held; KEPT.value = n; MODULE.other = n; Child.__name__ = f'Child{n}';"
    "Box.__call__ = held; Dict.__missing__ = lambda self, key: 3; List.__iter__ = lambda self: iter([n])"
)

MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
SEQUENCES = (list, tuple, deque, torch.Size)
SETS = (set, frozenset)
CONTAINERS = (*MAPPINGS, *SEQUENCES, *SETS)
VIEWS = tuple(type(view) for d in ({}, OrderedDict()) for view in (d.keys(), d.values(), d.items()))
COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"
ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
SET_OPERATORS = " ".join(f"__{prefix}{name}__" for name in ("or", "and", "sub", "xor") for prefix in ("", "r", "i"))
FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(collections.namedtuple("_", "a").a))
LRU_CACHE = type(functools.cache(print))
LEVELS = "debug info warning error critical"


def row(callables, *calls, **options):
    return Row(callables, *calls, changes=[*CHANGES, *options.pop("changes", ())], **options)


ATTRIBUTES = [
    row([getattr, hasattr], "fn($owner, $name)", "fn($owner, $name)", "fn($owner, $name, $item)", "fn(1, 'a', 2, 3)"),
    row(vars, "fn($instance)", "fn($instance).get('value')", "sorted(fn($class))", "fn(n)"),
    row(
        setattr,
        "fn($instance, $name, $item)",
        "fn(Child, $name, n), getattr(Child, 'value', 0)",
        "fn($instance, $name)",
    ),
    row(delattr, "fn($instance, $name)", "fn(Box, $name), hasattr(Box, 'shared')", "fn($instance, $name, 1)"),
    row([object.__getattribute__, tuple.__getattribute__], "fn($instance, $name)", "fn($class, $name)"),
    row(type.__getattribute__, "fn($class, $name)", "fn($instance, $name)"),
    row(types.ModuleType.__getattribute__, "fn(MODULE, $name)"),
    row(object.__setattr__, "fn($instance, $name, $item)", "fn(Child, $name, n)", "fn($instance, $name)"),
    row(type.__setattr__, "fn(Hooked, $name, n), vars(Hooked).get('value')", "fn($instance, $name, 1)"),
    row(object.__delattr__, "fn($instance, $name)", "fn($instance, $name, 1)"),
    row(types.FunctionType.__get__, "fn(echo, $instance)(1)", "fn(echo, None, Box)(n)", "fn(echo, None, None)"),
    row(LRU_CACHE.__get__, "fn(remembered, KEPT)(n)"),
    row(
        type(vars(SDPBackend)["__hash__"]).__get__,
        "fn(vars(torch.nn.attention.SDPBackend)['__hash__'], None, int) is None",
    ),
    row(types.MethodDescriptorType.__get__, "fn(list.append, $sequence)(n)"),
    row(types.WrapperDescriptorType.__get__, "fn(list.__len__, $sequence)()"),
    row(types.ClassMethodDescriptorType.__get__, "fn(vars(dict)['fromkeys'], None, Dict)($keys)"),
    row(staticmethod.__get__, "fn(vars(Described)['static'], $instance)(n)", "fn(staticmethod(echo), None, None)"),
    row(
        classmethod.__get__,
        "fn(vars(Described)['bound'], None, $class)(n)",
        "fn(classmethod(echo), $instance)()",
        "fn(classmethod(property(first)), None, Box)",
    ),
    row(
        functools.cached_property.__get__,
        "a = $instance\nfn(vars(Described)['cached'], a), Described(n).cached",
        "fn(Described.cached, instance=Box(n))",
    ),
    row(
        property.__get__,
        "fn(Described.twice, $instance)",
        "fn(property(), $instance, Box)",
        "fn(property(), None, None)",
    ),
    row(
        property.__set__,
        "fn(Described.twice, $instance, n)",
        "fn(Described.failing, Box(), 1)",
        "fn(Described.twice, 1)",
    ),
    row(property.__delete__, "fn(Described.twice, $instance)", "fn(Described.twice, 1, 2)"),
    *(
        row(
            methods(kind, name),
            f"fn({field}, {owner}{value})",
            f"fn({field}, $instance{value})",
            f"fn({field}, {owner}, 1, 2)",
            f"fn({field}, {owner})",
        )
        for kind, field, owner in zip(
            FIELDS, ("BaseException.args", "Slotted.value", "Pair.value"), ("$error", "Slotted(n)", "Pair(n, 1)")
        )
        for name, value in (("__get__", ""), ("__set__", ", $items"), ("__delete__", ""))
    ),
]

CLASSES = [
    row(
        vars(type)["__call__"],
        *(f"fn({cls}, $int)" for cls in ("$class", "Foreign", "Returning", "Partial")),
        "fn($class, value=n)",
        "fn(type, $instance)",
        "Returning(n or None)",
    ),
    row([object.__new__, dict.__new__, ValueError.__new__], "fn($class)", "fn(LoudError, n)", "fn(Dict, $item)"),
    row(object.__init__, "fn($instance)", "fn($instance, n)"),
    row(
        types.SimpleNamespace.__init__,
        "SimpleNamespace(value=$item)",
        "fn($SimpleNamespace, other=n)",
        "SimpleNamespace($pairs)",
    ),
    row(
        [BaseException.__init__, OSError.__init__],
        "fn(OSError(n), $int)",
        "fn(KEPT_ERROR, n)",
        "OSError($int, 'a')",
        "ExceptionGroup('a', [$error])",
    ),
    row(property.__init__, "property($function).__doc__", "LoudGetter(first).fget"),
    row(super, "super($class, $instance).shared"),
    row(super.__init__, "type('Sub', (super,), {})($class, $instance).shared"),
    row(staticmethod.__init__, "staticmethod([first, fail][$int]).__name__"),
    row(classmethod.__init__, "classmethod($function).__func__"),
    row(type.__init__, "fn(Box, 'a', (), {})"),
    row(vars(abc)["_abc_init"], "class New(Abstract): get = $function\nNew().get is None"),
    row(
        methods(property, "getter setter deleter"),
        "fn(property(first), $function).fget",
        "fn(Described.twice, fail).fget",
        "fn(LoudGetter(first), fail).fset",
    ),
    row(BaseException.with_traceback, "fn($error, None)"),
    row(BaseException.add_note, "fn($error, $str)", "e = ValueError()\ne.__notes__ = $list\nfn(e, 'a')"),
    row(callable, "fn($object)", "fn($function)", "fn(obj=1)"),
    row(
        types.MappingProxyType,
        "dict(fn($mapping))",
        "fn(mapping=$dict).get(0)",
        "d = $pairs\nv = fn(d)\nd[n] = 4\nlen(v)",
    ),
    row(
        functools.partial.__new__,
        "fn(Partial, $function, $item)",
        "functools.partial(Partial(echo, $item, a=n), 2, b=1)()",
        "fn(Partial)",
    ),
    row(functools.partial.__call__, "fn(functools.partial(echo, $item, a=1), n, a=n)", "fn(Partial($function))"),
    row(staticmethod.__call__, "fn(staticmethod($function), n)", "fn(vars(Described)['static'], a=n)"),
    row(int.__new__, "fn(Integer, $number)", "fn(Integer, $str, base=16)", "fn($class, n)"),
    row(float.__new__, "fn(Float, $number)", "fn(float, $number)"),
    row(complex.__new__, "fn(complex, $number, $number)"),
    row(str.__new__, "fn(Str, $text)", "fn(Str, $bytes, 'ascii')"),
    row(type, "fn($object)", "fn('New', ($class,), {'shared': n})().shared", "fn(1, 2)", "fn(1, a=2)"),
    row(type.__prepare__, "fn('New', (), a=n)"),
    row(
        type.__new__,
        "fn(type, $str, ($class,), {'a': Descriptor(n)}).a",
        "fn(type, 'New', $sequence, $mapping).__name__",
        "class New(Registering, a=n): pass\nNew.shared",
        "class New($class):\n    shared = n\n    def __len__(self): return super().shared\nNew.shared, len(New())",
    ),
    row(
        collections.namedtuple,
        "fn('New', $str)._fields",
        "fn('New', ['a', 'b'], defaults=$items)()[:]",
        "fn('New', Iterable('ab'))._fields",
    ),
    row(
        vars(dataclasses)["_process_class"],
        "@dataclasses.dataclass(frozen=$flag)\nclass New(Box):\n    value: int = $int\n    shared: int\n"
        "    shared = 2\nvars(New())",
        "@dataclasses.dataclass\nclass New(Box):\n    shared: int\nvars(New())",
    ),
    row(
        isinstance,
        "fn($object, $classes)",
        "fn($instance, $classes)",
        "fn($tensor, $classes)",
        "fn($tensor, torch.LongTensor)",
        "fn(1)",
    ),
    row(issubclass, "fn($class, $classes)", "fn($object, $classes)"),
    row(
        [type.__instancecheck__.__get__(int), type.__subclasscheck__.__get__(int)],
        "fn($instance)",
        "fn($class)",
        "fn($int)",
    ),
    row([type.__instancecheck__, type.__subclasscheck__], "fn($class, $instance)", "fn($class, $class)"),
    row([torch.nn.Tanh.__subclasses__, bool.__subclasses__], "fn()"),
    row(torch.LongTensor.__instancecheck__, "fn($tensor)", "fn($object)"),
    row(
        abc.ABCMeta.__instancecheck__, "fn(Abstract, $instance)", "fn(Structural, $object)", "fn(Abstract, instance=n)"
    ),
    row(
        abc.ABCMeta.__subclasscheck__,
        "fn(Abstract, $class)",
        "fn(Structural, $object)",
        "class New(Box): pass\nfn(Abstract, New)",
    ),
    row(object.__getstate__, "fn($instance)", "fn($list)"),
    row(
        methods((types.SimpleNamespace, OrderedDict, defaultdict, deque, set), "__reduce__"),
        "fn($self)[:3]",
        "copy.deepcopy($self)",
    ),
    row(
        object.__reduce_ex__,
        "fn($instance, $int)[1:3]",
        "copy.copy($instance)",
        "copy.deepcopy($list)",
        "copy.copy($dict)",
        "copy.copy($tuple)",
    ),
]

CONTAINER_METHODS = [
    row(methods((*CONTAINERS, *VIEWS), "__len__"), "fn($self)", "fn($self)", "fn($sequence)"),
    row(methods((*CONTAINERS, *VIEWS), "__iter__ __reversed__ keys values items"), "take(fn($self))"),
    row(methods(CONTAINERS, "copy __copy__ __getnewargs__ clear popitem popleft reverse"), "fn($self)"),
    row([set.pop, tuple.__hash__, frozenset.__hash__], "fn($self) is None", "fn($self, 1)"),
    row(OrderedDict.popitem, "fn($self, $flag)", "fn($self, last=$flag)"),
    row(methods(SEQUENCES, f"__add__ __radd__ {COMPARISONS}"), "fn($self, $self)", "fn($self, $sequence)"),
    row(methods(MAPPINGS, "__or__ __ror__"), "fn($self, $dict)", "fn($self, $mapping)"),
    row([list, tuple], "fn($iterable)", "fn($iterable)", "fn(iterable=[])"),
    row([set, frozenset], "fn($members)", "fn($iterable)", "a = $frozenset\nfn(a) is a"),
    row(tuple.__new__, "fn(Tuple, $iterable)", "fn($class, $iterable)"),
    row(frozenset.__new__, "fn(Frozen, $members)"),
    row(dict, "fn($mapping)", "fn($mapping, a=n)", "fn(1, 2)"),
    row(
        [dict.fromkeys, OrderedDict.fromkeys, defaultdict.fromkeys],
        "fn($members)",
        "fn($keys, $item)",
        "fn($keys, value=n)",
        "type($dict).fromkeys($members, n)",
    ),
    row(list.__init__, "fn($self, $iterable)", "fn($self, iterable=[1])", "a = $self\nfn(a, a)", "fn($self)"),
    row(deque.__init__, "fn($self, $iterable)", "fn($self, $iterable, $index)", "a = $self\nfn(a, maxlen=n), a.maxlen"),
    row(defaultdict.__init__, "fn($self, $function, $mapping)", "fn($self, 1)", "fn($self, factory=n)"),
    row(
        methods(MAPPINGS, "get __contains__ __getitem__ __missing__ __delitem__"),
        "fn($self, $key)",
        "fn($self, $key)",
        "fn($self, $key, n)",
    ),
    row(methods(MAPPINGS, "__setitem__"), "fn($self, $key, $item)"),
    row(
        methods(MAPPINGS, "pop setdefault"),
        "fn($self, $key)",
        "fn($self, $key, $item)",
        "fn($self, key=$key, default=n)",
        "fn($self, 7, 1, 2)",
    ),
    row(OrderedDict.move_to_end, "fn($self, $key)", "fn($self, $key, $flag)", "fn($self, key=0, last=$flag)"),
    row(
        methods((dict, OrderedDict), "__init__ update __ior__"),
        "fn($self, $mapping)",
        "fn($self, $mapping, a=n)",
        "fn($self)",
    ),
    row(
        methods((dict, OrderedDict), "__eq__ __ne__"),
        "fn($self, $dict)",
        "fn($self, $self)",
        "fn($self, $mapping)",
        "a = $self\nfn(a, dict(a))",
    ),
    row(methods(types.SimpleNamespace, "__eq__ __ne__"), "fn($self, $self)", "fn($self, $instance)"),
    row(methods(SEQUENCES, "__getitem__"), "fn($self, $subscript)"),
    row(methods(SEQUENCES, "__mul__ __rmul__ __imul__ rotate"), "fn($self, $index)"),
    row(methods(SEQUENCES, "append appendleft __contains__ count remove"), "fn($self, $item)"),
    row(
        methods(SEQUENCES, "extend extendleft __iadd__"),
        "fn($self, $iterable)",
        "a = $self\nfn(a, a)",
        "a = $self\nfn(a, (len(a) for _ in 'ab'))",
    ),
    row(methods(SEQUENCES, "__setitem__ insert"), "fn($self, $index, $item)", "fn($self, $slice, $iterable)"),
    row(methods(SEQUENCES, "__delitem__ pop"), "fn($self, $subscript)", "fn($self)"),
    row(methods(SEQUENCES, "index"), "fn($self, $item)", "fn($self, $item, $index)", "fn($self, $item, 0, $index)"),
    row(list.sort, "fn($self)", "fn($self, key=$function, reverse=$flag)", "a = [3, n, 1, 'a']\nattempt(fn, a), a"),
    row(methods(SETS, "__contains__ add discard remove"), "fn($self, $key)", "fn($self, $key)", "fn($self, $set)"),
    row(
        methods(SETS, "union intersection difference update intersection_update difference_update"),
        "fn($self, $members)",
        "fn($self, $members, $members)",
    ),
    row(
        methods((*SETS, *VIEWS), "symmetric_difference symmetric_difference_update issubset issuperset isdisjoint")
        + methods(set, "__init__"),
        "fn($self, $members)",
    ),
    row(methods((*SETS, *VIEWS), f"{SET_OPERATORS} {COMPARISONS}"), "fn($self, $members)", "fn($self, $self)"),
    row(methods(VIEWS, "__contains__"), "fn($self, $key)", "fn($self, ($key, $item))", "fn($self, [0, 1])"),
]

ITERATION = [
    row(
        [iter, reversed],
        "take(fn($iterable))",
        "take(fn($iterable))",
        "take(fn($function, $item))",
        "take(fn(Countdown(n + 1).__next__, 7))",
        "a = $sequence\ntype(fn(a))",
        "take(fn(Mapping({0: n})))",
        "take(fn($Match))",
    ),
    row(next, "fn($iterator)", "fn($iterator, $item)", "fn($iterable, 1)", "fn(Countdown(0), 1, 2)"),
    row([type(iter([])).__next__, zip.__iter__], "fn($iterator) is None", "fn(iter($items))"),
    row(types.GeneratorType.send, "g = generate(1, n)\nnext(g), fn(g, $item)", "fn($iterator, None)"),
    row(types.GeneratorType.throw, "g = generate(1)\nnext(g), fn(g, $error)", "fn(generate(1), LoudError)"),
    row(types.GeneratorType.close, "g = generate(1, n)\nnext(g), fn(g), take(g)"),
    row(
        [zip, itertools.chain, itertools.zip_longest],
        "take(fn($iterable, $iterable))",
        "take(fn($iterable, $items, strict=$flag))",
        "take(fn($items, $iterable, fillvalue=$item))",
    ),
    row(itertools.product, "take(fn($iterable, $iterable))", "take(fn($items, repeat=$index))"),
    row([itertools.cycle, itertools.pairwise], "take(fn($iterable))", "take(fn($iterable, $iterable))"),
    row(
        [
            enumerate,
            itertools.islice,
            *attributes(itertools, "permutations combinations combinations_with_replacement batched"),
        ],
        "take(fn($iterable, $index))",
        "take(fn($iterable))",
        "take(fn(iterable=$iterable, r=$index))",
        "take(fn($iterable, start=$index))",
    ),
    row(itertools.tee, "[take(each) for each in fn($iterable, $index)]"),
    row([filter, map, *attributes(itertools, "filterfalse takewhile dropwhile")], "take(fn($function, $iterable))"),
    row(itertools.starmap, "take(fn($function, [$iterable, (n,)]))"),
    row(itertools.compress, "take(fn($iterable, [$flag, $flag]))", "take(fn(data=$iterable, selectors=$iterable))"),
    row([range, itertools.count], "take(fn($index))", "take(fn($index, $number))", "take(fn(start=$number))"),
    row(itertools.repeat, "take(fn($item, $index))", "take(fn(object=$item, times=$index))"),
    row(functools.reduce, "fn($function, $iterable)", "fn(operator.add, $iterable, $item)"),
    row(slice, "fn($index, $item)"),
    row(itertools.chain.from_iterable, "take(fn([$iterable, $iterable]))", "take(fn($iterable))"),
    row(
        itertools.accumulate,
        "take(fn($numbers))",
        "take(fn($iterable, $function, initial=$item))",
        "take(fn(iterable=$items, func=Callable(0)))",
    ),
    row(
        itertools.groupby,
        "[(key, take(group)) for key, group in fn($iterable)]",
        "[key for key, _ in fn($items, key=$function)]",
    ),
    row([any, all], "fn($iterable)", "fn([$flag, $flag])"),
    row(
        [sum, math.prod],
        "fn($numbers)",
        "fn($numbers, $operand)",
        "fn($numbers, start=$number)",
        "fn(['a', Str('b')], '')",
    ),
    row(sorted, "fn($iterable)", "fn($iterable, key=$function, reverse=$flag)", "fn($items, $items)"),
    row(
        [min, max],
        "fn($iterable)",
        "fn($number, $number)",
        "fn($iterable, key=$function, default=$item)",
        "fn(1, 2, default=3)",
        "fn()",
    ),
]

OPERATORS = [
    row(
        [getattr(operator, f"__{prefix}{name}__") for name in ARITHMETIC for prefix in ("", "i")] + [divmod, pow],
        "fn($operand, $operand)",
        "fn($number, $number)",
        "fn($sequence, $operand)",
        "fn($operand, $sequence)",
    ),
    row(pow, "fn($operand, $int, $int)", "fn(base=$number, exp=2)"),
    row(
        attributes(operator, "lt le gt ge eq ne"),
        "fn($operand, $operand)",
        "fn($number, $number)",
        "fn($sequence, $sequence)",
    ),
    row(methods(object, COMPARISONS), "fn($object, $object)", "a = $object\nfn(a, a)"),
    row(methods(type(None), COMPARISONS), "fn(None, $object)"),
    row(methods(type, "__or__ __ror__"), "str(fn($class, $classes))"),
    row(methods(types.MethodType, "__eq__ __ne__"), "a = $instance\nfn(KEPT.get, a.get), fn(a.get, a.get)"),
    row(methods(types.BuiltinFunctionType, "__eq__ __ne__"), "a = $list\nfn(a.append, $list.append), fn(a.pop, a.pop)"),
    row(
        methods(types.MethodWrapperType, "__eq__ __ne__"),
        "a = $tuple\nfn(a.__len__, $list.__len__), fn(a.__len__, a.__len__)",
    ),
    row([operator.is_, operator.is_not], "fn($int, $int)", "fn($instance, $instance)", "fn($flag, True)"),
    row(
        [
            abs,
            round,
            int,
            float,
            complex,
            *attributes(operator, "neg pos invert inv abs index"),
            *attributes(math, "floor ceil trunc"),
        ],
        "fn($number)",
        "fn($number)",
        "fn(Unary(n))",
        "fn($object)",
        "fn($number, $index)",
    ),
    row(round, "fn(Unary(n), None)", "fn(number=$number, ndigits=$index)"),
    row(int, "fn(Int($number))", "fn($str, $index)", "fn(Index($number))"),
    row(complex, "fn(Imaginary($number))", "fn($number, $number)", "fn($number, imag=$number)"),
    row([bool, operator.truth, operator.not_], "fn($object)", "fn($flag)", "fn()"),
    row(len, "fn($object)", "fn(Sized($number))", "fn($iterable)"),
    row(hash, "fn(Hashed($number))", "fn($int), fn($str)", "fn($object) is None", "fn((n, $int))"),
    row(
        operator.getitem,
        "fn($sequence, $subscript)",
        "fn($dict, $key)",
        "fn($object, $index)",
        "fn(Subscriptable, $item), fn(Generic, str)",
    ),
    row(
        operator.setitem,
        "fn($list, $index, $item)",
        "fn($dict, $key, n)",
        "fn(Container(n), 1, 2)",
        "fn($object, 0, 1)",
    ),
    row(operator.delitem, "fn($list, $subscript)", "fn($dict, $key)", "fn(Container(n), 1)"),
    row(operator.contains, "fn($iterable, $item)", "fn(Container($flag), 1)", "fn($members, $key)", "fn($str, $str)"),
    row([id, object.__hash__], "a = $instance\nfn(a) == fn(a), fn(a) == fn($instance)"),
]

FORMATTING = [
    row(
        [str, repr, ascii],
        "fn($text)",
        "fn($text)",
        "fn($sequence)",
        "fn(object=$text)",
        "fn($bytes, 'ascii')",
        "fn(Shown(n), 'ascii')",
    ),
    row(format, "fn($text)", "fn($text, $spec)", "f'{$text!r:>{$int}}{$text}'"),
    row(object.__str__, "fn($text)", "fn($text, '')"),
    row(methods((int, float, complex, str), "__format__"), "fn($text, $spec)", "fn($number, $spec)"),
    row(object.__format__, "fn($text, $spec)", "fn($text)"),
    row(object.__repr__, "fn($instance)", "fn(Child())"),
    row(type.__repr__, "fn($class)"),
    row(types.FunctionType.__repr__, "fn(first)", "fn(lambda: 0)"),
    row(types.ModuleType.__repr__, "fn(MODULE)"),
    row(methods((*CONTAINERS[:3], list, tuple, deque, *SETS, *VIEWS, types.SimpleNamespace), "__repr__"), "fn($self)"),
    row(list.__repr__, "a = [$text]\na.append(a)\nfn(a)", "fn([$text, $text])"),
    row(types.SimpleNamespace.__repr__, "a = $self\na.other = a\nfn(a)"),
    row(methods((BaseException, KeyError, OSError, ImportError), "__str__ __repr__"), "fn($error)"),
    row(str.join, "fn($str, [$str, $str])", "fn($str, $iterable)"),
    row(
        str.format,
        "fn('{} {!r:>3}', $text, $text)",
        "fn('{0} {a} {0}', $text, a=$text)",
        "fn('{0.value}', $instance)",
        "fn('{} {0}', $text)",
        "fn('{!x}', $text)",
        "fn('{0[0]}', $sequence)",
        "fn('{1a}', $text)",
        "fn('{} {', $text)",
    ),
    row(
        str.__mod__,
        "fn('%s %r', ($text, $text))",
        "fn('%d', $number)",
        "fn('%x %5.1f', ($number, $number))",
        "fn('%s', $sequence)",
        "fn('%(a)s', $dict)",
        "fn('%c', $number)",
        "fn('%*d %%', ($index, $number))",
        "fn($str, $operand)",
        "fn('%z', $text)",
    ),
]

LIBRARY = [
    row(operator.concat, "fn($sequence, $operand)", "fn($operand, $sequence)"),
    row(operator.call, "fn($function, $item)", "fn(echo, a=n)", "fn()"),
    row(dir, "[name for name in fn($owner) if name[0] != '_']", "fn(Listed())"),
    row(
        [operator.itemgetter, operator.itemgetter.__call__],
        "operator.itemgetter($subscript)($sequence)",
        "operator.itemgetter($key, $key)($dict)",
        "operator.itemgetter($item)(Hooked)",
    ),
    row(
        [operator.attrgetter, operator.attrgetter.__call__],
        "operator.attrgetter($name)($owner)",
        "operator.attrgetter('value.real', $name)($instance)",
    ),
    row(
        [operator.methodcaller, operator.methodcaller.__call__],
        "operator.methodcaller('get', $sequence)($instance)",
        "operator.methodcaller('get', $item, a=$list)($instance)",
    ),
    row(vars(collections)["_count_elements"], "fn($dict, $members)", "collections.Counter($iterable)"),
    row(
        LRU_CACHE.__call__,
        "fn(remembered, $key)",
        "remembered($key, a=$key)",
        "remembered(n), remembered.cache_info().currsize",
    ),
    row(weakref.ref, "fn($instance)()", "fn(KEPT, first)()", "a = $instance\nfn(a) is fn(a)"),
    row(weakref.ref.__call__, "fn(weakref.ref(KEPT)).value"),
    row(threading.get_ident, "fn()", "fn(1)"),
    row(threading.current_thread, "fn().name"),
    row(
        inspect.signature,
        "str(fn(scaled))",
        "str(fn(obj=KEPT.get))",
        "list(fn($function).parameters)",
        "fn(scaled).parameters['factor'].default",
        changes=[
            "scaled.__defaults__ = (n,)",
            "scaled.__wrapped__ = functools.partial(scaled.__call__, n)",
            "scaled.__kwdefaults__['shift'] = n",
        ],
    ),
    row(contextvars.ContextVar, "fn($str, default=$item).get()"),
    row(
        contextvars.ContextVar.get,
        "fn(VARIABLE)",
        "fn(VARIABLE, $item)",
        "fn(VARIABLE, 1, 2)",
        changes=["VARIABLE.set(n)"] * 6,
    ),
    row(
        [contextvars.ContextVar.set, contextvars.ContextVar.reset],
        "token = VARIABLE.set($item)\ninner = VARIABLE.get()\nVARIABLE.reset(token)\ninner, VARIABLE.get()",
        "before = VARIABLE.get()\nVARIABLE.set(n)\nbefore",
        changes=["VARIABLE.set(n)"] * 6,
    ),
    row(
        [contextvars.copy_context, contextvars.Context.run],
        "contextvars.copy_context().run($function, n)",
        "contextvars.copy_context().run(VARIABLE.set, n)\nVARIABLE.get()",
        "context = contextvars.copy_context()\nVARIABLE.set(7)\ncontext.run(VARIABLE.get)",
        changes=["VARIABLE.set(n)"] * 6,
    ),
    row(functools.cmp_to_key, "sorted($items, key=fn(lambda a, b: (a > b) - (a < b)))", "fn(mycmp=first)(n).obj"),
    row(
        [fn for fn in vars(heapq).values() if type(fn) is types.BuiltinFunctionType],
        "fn($list)",
        "fn($list, $item)",
        "fn($sequence, $item)",
    ),
    row(
        attributes(bisect, "bisect_left bisect_right insort_left insort_right"),
        "fn($sequence, $item)",
        "fn($list, $item, $index, key=$function)",
        "fn($list, 1, hi=$index)",
    ),
    row([sys.exception, sys.exc_info], "fn()", "try: raise $error\nexcept Exception: caught = fn()\ntype(caught)"),
    row(sys.getrecursionlimit, "fn()"),
    row(
        builtins.__import__,
        "fn('os.path').__name__",
        "fn('os.path', fromlist=$sequence).__name__",
        "fn($str)",
        "fn('math', level=$index).__name__",
    ),
]

PURE = [
    row([chr, bin, hex, oct, bytes, math.factorial, math.isqrt], "fn($index)", "fn($number)"),
    row([ord, sys.intern, os.fspath, re.escape], "fn($str)", "fn(Path('a' * n))"),
    row(bytes, "fn($iterable)", "fn($str, 'ascii')"),
    row(torch.device, "fn('cpu', $index)", "fn($str)"),
    row([torch.finfo, torch.iinfo], "fn($tensor.dtype).max"),
    row([math.sqrt, math.isnan, math.log, math.frexp, cmath.sqrt], "fn($number)"),
    row([math.gcd, math.comb, math.ldexp, math.pow, math.isclose], "fn($number, $number)", "fn($int, $index)"),
    row(math.fsum, "fn($numbers)"),
    row(math.dist, "fn($numbers, $numbers)"),
    row([int.bit_length, int.__neg__, float.is_integer, str.upper, bytes.decode], "fn($self)"),
    row([int.__add__, float.__rmul__, int.__lt__], "fn($self, $number)"),
    row(
        [str.split, str.startswith, str.__add__, str.__contains__, str.__eq__], "fn($self, $str)", "fn($self, $object)"
    ),
    row(str.format_map, "fn('{a}', $dict)", "fn('{b}', $dict)"),
    row(str.translate, "fn('\\0\\1\\2', $dict)"),
    row(
        int.from_bytes, "fn($bytes, 'big')", "Integer.from_bytes($bytes, 'big')", "Level.from_bytes([n], signed=$flag)"
    ),
    row(bool.from_bytes, "fn($bytes, 'big')"),
    row(float.fromhex, "fn($str), Float.fromhex('1')"),
    row([slice.indices, range.index, range.__contains__], "fn($self, $index)"),
    row([np.sqrt, np.float32, np.prod, np.max], "fn($number)", "fn($items)"),
    row(methods((str, bytes, range), "__getitem__ __mul__ __rmul__"), "fn($self, $subscript)"),
    row(re.compile, "fn($pattern, $int)"),
    row(
        [re.match, re.fullmatch, re.search, re.findall, re.split],
        "bool(fn($pattern, $str))",
        "bool(fn(pattern='a', string=$str))",
    ),
    row(
        re.sub,
        "fn($pattern, $str, $str)",
        "fn($pattern, $function, 'ab', count=$index)",
        "fn('a', repl=Callable('b' * n), string='aa')",
    ),
    row(re.Pattern.sub, "fn(re.compile('a'), Callable('b' * n), $str)", "fn(re.compile('a'), repl='b', string=$str)"),
    row(methods(re.Match, "group start end span __getitem__"), "fn($self, $index)", "fn($self, 'x')"),
    row(methods(re.Match, "groups groupdict"), "fn($self)", "fn($self, $item)", "fn($self, default=$item)"),
    row(torch.Size, "fn([$index, $index])", "fn($iterable)"),
    row(methods(torch.Size, "numel __repr__ __reduce__ __hash__"), "fn($self)"),
]

NONDETERMINISM = [
    row(
        [torch.Generator, torch.Generator.manual_seed], "torch.rand(2, generator=torch.Generator().manual_seed($index))"
    ),
    row(
        torch.random.manual_seed, "fn($number).initial_seed(), torch.rand(2)", "torch.manual_seed($int), torch.rand(2)"
    ),
    row(methods(torch.Generator, "get_state get_offset initial_seed"), "fn($self)"),
    row(
        torch.Generator.set_state,
        "g = $self\nstate = g.get_state()\ntorch.rand(2, generator=g), fn(g, state) is g, torch.rand(2, generator=g)",
    ),
    row(torch.Generator.set_offset, "fn($self, $index)"),
    row(attributes(torch.cuda, "manual_seed manual_seed_all"), "fn($int)", "fn()"),
    row(attributes(torch.cuda, "get_rng_state set_rng_state"), "fn(1, 2, 3)"),
    row(
        [
            getattr(time, clock + unit)
            for clock in ("time", "perf_counter", "monotonic", "process_time")
            for unit in ("", "_ns")
        ],
        "fn() >= 0",
        "fn(1)",
    ),
    row(methods(random.Random.__mro__[:2], "random"), "fn($Random)"),
    row(
        methods(random.Random.__mro__[:2], "getrandbits seed expovariate randrange"),
        "r = $Random\nfn(r, $int), r.random()",
    ),
    row(random.Random._randbelow_with_getrandbits, "fn($Random, n + 1)"),
    row(
        methods(
            random.Random, "uniform randint triangular gauss normalvariate lognormvariate betavariate gammavariate"
        ),
        "fn($Random, $int, $int)",
        "fn($Random, 1, Operand(n))",
    ),
    row(random.Random, "fn($int).random()", "fn(x=$str).random()"),
    row(methods(random.Random, "shuffle choices"), "fn($Random, $list)"),
    row(random.Random.sample, "fn($Random, $list, 1)"),
]

OUTPUT = [
    row(
        print,
        "fn($text, $text)",
        "fn($text, $text, sep=$str, end=$text, file=$stream, flush=$flag)",
        "fn($text, file=$stream)",
        "fn($text, file=Writer(), other=1)",
    ),
    row(io.StringIO.write, "fn($stream, $text)", "fn($stream, $str)"),
    row(methods((io.TextIOWrapper, io.StringIO), "flush"), "fn(sys.__stderr__)", "fn($stream)"),
    row(io.TextIOWrapper.write, "fn(sys.__stderr__, '')", "fn(sys.__stderr__, $int)"),
    row(
        warnings.warn,
        "fn($text)",
        "(lambda: (lambda: fn($str, UserWarning, Index(n)))())()",
        "fn(message=UserWarning(n), stacklevel=1)",
        "fn('a', $class)",
    ),
    row(
        [
            warnings.catch_warnings.__enter__,
            warnings.catch_warnings.__exit__,
            warnings.simplefilter,
            warnings.filterwarnings,
        ],
        "with warnings.catch_warnings():\n    warnings.simplefilter(['ignore', 'error', 'always'][n])\n"
        "    warnings.warn('a')\nwarnings.warn('b')",
        "with warnings.catch_warnings(action='ignore'):\n    warnings.filterwarnings('error', $str)\n"
        "    warnings.warn('ab')\nn",
    ),
    row(
        methods(logging.Logger, LEVELS),
        "fn(LOGGER, $message)",
        "fn(LOGGER, '%s %d', $message, $int)",
        "fn(LOGGER, '%(a)s', $pairs)",
        "fn(LOGGER, msg=$message)",
        "fn(LOGGER, '%d', [n])",
        "fn(LOGGER, '%s', $items, extra={'value': n})",
        changes=["LOGGER.setLevel(10 + 20 * n)"] * 6,
    ),
    row(
        logging.Logger.log,
        "fn(LOGGER, 10 * n + 10, '%s', $message)",
        "fn(LOGGER, level=30, msg=$text)",
        "fn(LOGGER, $number, 'a')",
    ),
    row(attributes(logging, LEVELS), "fn()"),
    row(logging.log, "fn(1, '%s', $text)"),
    row(logging.getLogger, "fn('jitcore' + '.runtime' * (n > 0)).name", "fn($item).name"),
    row(
        logging.Logger.isEnabledFor,
        "fn(LOGGER, 20 * $int)",
        "fn(LOGGER, Ordered(n))",
        changes=["LOGGER.setLevel(10 + 20 * n)"] * 6,
    ),
    row(
        logging.Logger.getEffectiveLevel,
        "fn(LOGGER)",
        "before = fn(LOGGER)\nLOGGER.level = 10 * n + 1\nbefore, fn(LOGGER)",
    ),
]

TABLE = Table(
    "lookaside_objects_python",
    POOLS,
    [
        *ATTRIBUTES,
        *CLASSES,
        *CONTAINER_METHODS,
        *ITERATION,
        *OPERATORS,
        *FORMATTING,
        *LIBRARY,
        *PURE,
        *NONDETERMINISM,
        *OUTPUT,
    ],
)
