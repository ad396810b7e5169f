"""A program that reads many kinds of state, and random changes to that state which can be taken back."""

import copy
import functools
import types
from collections import OrderedDict, defaultdict

import torch
from torch import nn

SOURCE = """
class Settings:
    __slots__ = ("shift", "sizes")

class Base(nn.Module):
    gain = 2

class OtherBase(nn.Module):
    gain = 3

class Block(Base):
    def __init__(self, config):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.register_buffer("offset", torch.zeros(4))
        self.config, self.scale, self.steps, self.name = config, 1, [1, 2.0], b"b'"

    def forward(self, x, power=1, *, floor=0.5):
        x = self.norm(self.linear(x)) * self.scale * self.gain + self.offset + self.config.bias
        for step in self.steps:
            x = x + step * len(self.name)
        return x.relu() ** power + floor if self.training else x

class OtherBlock(Block):
    pass

def scaled_by(factor):
    def scale(x):
        return x * factor
    return scale

def halve(x):
    return x / 2

def negate(x):
    return -x

def step(model, batch, totals):
    x = batch["x"] + batch.get("extra", 0)
    for name in order:
        x = table[name](x)
    x = model(x) * factor + settings.shift + len(settings.sizes) + sum(counts.values())
    totals[0].add_(1)
    return x + totals[1] + state[model[0].linear.weight]["mean"]
"""
NAMES = ("forward", "weight", "bias", "gain", "extra", "len", "_call_impl", "__call__", "offset", "linear", "unread")
MISSING = object()


class Trap:
    """Notes each of its special methods that runs."""

    def __init__(self, log):
        self.log = log

    def _note(self, *args, name):
        self.log.add(name)
        raise RuntimeError(name)

    for _name in ("__eq__", "__ne__", "__hash__", "__bool__", "__len__", "__getitem__", "__contains__", "__iter__"):
        locals()[_name] = functools.partialmethod(_note, name=_name)


class World:
    def __init__(self):
        scope = self.scope = {"nn": nn, "torch": torch, "__name__": "world"}
        exec(SOURCE, scope)
        config, settings = types.SimpleNamespace(bias=0.25), scope["Settings"]()
        settings.shift, settings.sizes = 1, (2, 3)
        self.model = nn.Sequential(*(scope["Block"](config) for _ in range(3)))
        scope |= {"factor": 2, "settings": settings, "order": OrderedDict(a=0, b=0), "counts": defaultdict(int, n=1)}
        scope["table"] = {"a": scope["scaled_by"](3), "b": scope["halve"]}
        scope["state"] = {self.model[0].linear.weight: {"mean": torch.ones(4)}}
        self.step = scope["step"]
        self.args = [self.model, {"x": torch.randn(2, 4)}, [torch.zeros(4), torch.zeros(4)]]
        self.trapped = set()
        # What the changes below start from, whatever earlier changes have done to the scope and the arguments.
        self.own = types.SimpleNamespace(**scope, scale=scope["table"]["a"], forward=scope["Block"].forward)
        self.modules, self.blocks, self.totals = list(self.model.modules()), list(self.model), list(self.args[2])

    def _places(self):
        """Return every object of the program's, and every place that holds one, as (dict or list, key)."""
        objects, places, todo = {}, [], [self.args, self.scope]
        while todo:
            obj = todo.pop()
            if id(obj) in objects or isinstance(obj, (types.ModuleType, Trap)):
                continue
            objects[id(obj)] = obj
            if isinstance(obj, (dict, list)):
                keys = [key for key in obj if key != "__builtins__"] if isinstance(obj, dict) else range(len(obj))
                places += [(obj, key) for key in keys]
                todo += [obj[key] for key in keys]
            elif isinstance(obj, (nn.Module, types.SimpleNamespace)):
                todo.append(vars(obj))
        return list(objects.values()), places

    def mutate(self, rng):
        """Make one change, and return the function that takes it back."""
        (objects, places), own = self._places(), self.own

        def pick(*classes):
            return rng.choice([obj for obj in objects if isinstance(obj, classes)] or [self.totals[0]])

        def other_than(value):
            alike = rng.choice([obj for obj in objects if type(obj) is type(value)] or [None])
            equal = rng.choice([1, 1.0, True, 2, 2.0]) if isinstance(value, (int, float)) else _copy(value)
            if type(value) is dict and rng.random() < 0.2:
                return OrderedDict(value)
            return rng.choice([equal, equal, alike, alike, Trap(self.trapped), None, MISSING])

        def change_item():
            box, key = rng.choice(places)
            return _set_item(box, key, other_than(box[key]))

        def add_item():
            return _set_item(pick(dict), rng.choice(NAMES), rng.choice([0, Trap(self.trapped)]))

        def change_attribute():
            module = rng.choice(self.modules)
            name = rng.choice([*filter(str.isidentifier, map(str, vars(module))), *NAMES])
            return _set_attribute(module, name, other_than(vars(module).get(name)))

        def change_class_attribute():
            cls = rng.choice([own.Base, own.Block])
            return _set_attribute(cls, rng.choice(NAMES), rng.choice([2, 2.0, MISSING, own.negate]))

        def change_tensor():
            tensor = pick(torch.Tensor)
            if rng.random() < 0.3:
                return _set_field(tensor, "requires_grad", not tensor.requires_grad)
            data = tensor.data
            spread = torch.stack([data, data], -1)[..., 0]
            choices = [data.clone(), data.double(), data[:1], spread, *(total.data for total in self.totals)]
            return _set_field(tensor, "data", rng.choice(choices))

        def change_field():
            module = rng.choice(self.modules)
            fields = [
                (own.halve, "__code__", own.negate.__code__),
                (own.forward, "__defaults__", rng.choice([(1.0,), tuple(range(1, 2)), None])),
                (own.forward, "__kwdefaults__", {"floor": rng.choice([0.5, 1])}),
                (own.scale.__closure__[0], "cell_contents", rng.choice([3, 3.0, MISSING])),
                (own.settings, rng.choice(["shift", "sizes"]), rng.choice([1, True, (2, 3), (2, 3.0), MISSING])),
                (module, "__dict__", rng.choice([dict(vars(module)), vars(rng.choice(self.modules))])),
                (rng.choice(self.blocks), "__class__", own.OtherBlock),
            ]
            return _set_field(*rng.choice(fields))

        def refill():
            box = pick(dict, list)
            items = list(box.items() if isinstance(box, dict) else box)
            _fill(box, rng.choice([items, items[::-1], items[1:], items * 2]))
            return lambda: _fill(box, items)

        def reorder():
            items = list(own.order.items())
            for key, _ in items[:1]:
                own.order.move_to_end(key)
            return lambda: _fill(own.order, items)

        def add_hook():
            hooks = vars(rng.choice(self.modules)).get(rng.choice(["_forward_hooks", "_backward_hooks", "_buffers"]))
            return _set_item(hooks if isinstance(hooks, dict) else {}, 0, print)

        weights = {change_item: 10, change_attribute: 4, change_field: 5, add_item: 3, change_tensor: 3, refill: 3}
        weights |= {change_class_attribute: 2, add_hook: 2, reorder: 1}
        return rng.choices(list(weights), list(weights.values()))[0]()


def _copy(value):
    if isinstance(value, nn.Module):
        twin = object.__new__(type(value))
        vars(twin).update({name: _copy(item) if isinstance(item, dict) else item for name, item in vars(value).items()})
        return twin
    if isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if isinstance(value, types.FunctionType):  # with the same cells, and sometimes other globals
        scope = value.__globals__ if value.__closure__ else dict(value.__globals__)
        return types.FunctionType(value.__code__, scope, None, value.__defaults__, value.__closure__)
    return copy.copy(value) if isinstance(value, (dict, list, types.SimpleNamespace)) else value


def _fill(box, items):
    box.clear()
    box.update(dict(items)) if isinstance(box, dict) else box.extend(items)


def _set_item(box, key, value):
    items = list(box.items() if isinstance(box, dict) else box) if value is MISSING else None
    before = box.get(key, MISSING) if isinstance(box, dict) else box[key]
    if value is MISSING:
        del box[key]
        return lambda: _fill(box, items)
    box[key] = value
    return lambda: box.pop(key) if before is MISSING else box.__setitem__(key, before)


def _store(obj, name, value, before):
    """Write as an assignment does, without the bookkeeping of `Module.__setattr__`."""
    base = type if isinstance(obj, type) else object
    if value is not MISSING:
        base.__setattr__(obj, name, value)
    elif before is not MISSING:
        base.__delattr__(obj, name)


def _set_attribute(obj, name, value):
    before = vars(obj).get(name, MISSING)
    _store(obj, name, value, before)
    return lambda: _store(obj, name, before, value)


def _set_field(obj, name, value):
    try:
        before = getattr(obj, name)
    except (AttributeError, ValueError):
        before = MISSING
    _store(obj, name, value, before)
    return lambda: _store(obj, name, before, value)
