"""The rest of Python and its standard library, around tensors."""

import abc
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import io
import itertools
import logging
import math
import operator
import os
import threading
import types
import typing
import warnings
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from oracle import case, raised
from torch import nn


def thrice(jit, program, *shapes):
    f = jit(program)
    for _ in range(3):
        yield f(*(torch.randn(shape) for shape in shapes or [(3,)]))


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"

    def apply(self, x):
        return getattr(x, self.value)()


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Style(enum.Flag):
    BOLD = enum.auto()
    WIDE = enum.auto()


class Name(enum.StrEnum):
    RELU = "relu"


@case
def enums_of_every_kind(jit):
    def program(x, how, level):
        table = {Reduction.SUM: 1, Reduction.MEAN: 2}
        style = Style.BOLD | Style.WIDE
        facts = how is Reduction.SUM, how.name, f"{how} {level:d}", Style.BOLD in style, Name.RELU == "relu"
        return (
            how.apply(x) * table[how] + level,
            Reduction("mean"),
            [m.value for m in Reduction],
            x[level],
            level + 1,
            facts,
        )

    f = jit(program)
    for how, level in ((Reduction.SUM, Level.LOW), (Reduction.MEAN, Level.HIGH)) * 3:
        yield f(torch.randn(3), how, level)


@case
def collections_are_built_and_returned(jit):
    def program(x):
        groups = collections.defaultdict(list)
        recent = collections.deque(maxlen=2)
        for index, item in enumerate(x):
            groups[index % 2].append(item)
            recent.append(item)
        counts = collections.Counter("abca")
        counts.update("ab")
        ordered = collections.OrderedDict(b=x + 1, a=x)
        ordered.move_to_end("b")
        chained = collections.ChainMap({"k": x}, {"j": x * 2})
        return groups, list(recent), counts.most_common(2), ordered, chained["j"], dict.fromkeys("xy", 0) | {"z": x}

    yield from thrice(jit, program)


@case
def older_collections_are_edited(jit):
    def program(x, window, seen, totals, stack):
        window.append(x)
        seen.add(x.shape[0])
        seen |= {9}
        totals["sum"] += x
        stack.insert(0, stack.pop())
        stack.sort(key=lambda t: t.numel())
        del stack[1:2]
        return sum(window) / len(window), 4 in seen

    f = jit(program)
    for size in (3, 4) * 3:
        window, totals = collections.deque([torch.ones(size)] * 2, 2), collections.defaultdict(float)
        seen, stack = {1}, [torch.randn(n) for n in (3, 1, 2)]
        yield f(torch.randn(size), window, seen, totals, stack), list(window), sorted(seen), totals, stack


@case
def itertools_and_functools(jit):
    @functools.singledispatch
    def size(value):
        return 0

    size.register(int, lambda value: value)

    @functools.lru_cache
    def table(n):
        return torch.arange(n) * 2.0

    def program(x):
        pairs = [a * b for a, b in itertools.pairwise(x)]
        running = list(itertools.accumulate(x))
        grouped = [
            (k, sum(g))
            for k, g in itertools.groupby(zip(itertools.count(), x), key=lambda p: p[0] // 2)
            for g in [[v for _, v in g]]
        ]
        flat = list(itertools.chain.from_iterable(itertools.product("ab", repeat=2)))
        ranked = sorted([2, 3, 1], key=functools.cmp_to_key(lambda a, b: b - a))
        picked = operator.itemgetter(0, 2)(x), operator.attrgetter("shape")(x), operator.methodcaller("clamp", min=0)(x)
        return (
            pairs,
            running,
            grouped,
            flat,
            ranked,
            picked,
            list(itertools.starmap(pow, [(x, 2)])),
            x + table(3),
            size(4),
        )

    yield from thrice(jit, program)


@case
def heaps_and_bisection(jit):
    edges = [1, 3, 5]

    def program(x):
        heap = []
        for rank in (3, 1, 2):
            heapq.heappush(heap, (rank, x * rank))
        return heapq.heappop(heap), bisect.bisect(edges, len(x))

    yield from thrice(jit, program)


MODE = contextvars.ContextVar("mode", default=1.0)
LOCAL = threading.local()


@case
def context_variables_and_thread_locals(jit):
    def program(x):
        outer = MODE.get()
        token = MODE.set(outer * 2)
        try:
            x = x * MODE.get()
        finally:
            MODE.reset(token)
        LOCAL.last = x
        return x + MODE.get() + getattr(LOCAL, "shift", 0)

    f = jit(program)
    for value in (1.0, 3.0) * 3:
        token, LOCAL.shift = MODE.set(value), value
        yield f(torch.randn(3)), MODE.get(), LOCAL.last
        MODE.reset(token)


class Dual:
    __slots__ = ("slope", "value")

    def __init__(self, value, slope):
        self.value, self.slope = value, slope

    def __add__(self, other):
        return Dual(self.value + other.value, self.slope + other.slope) if isinstance(other, Dual) else NotImplemented

    def __radd__(self, other):
        return Dual(self.value + other, self.slope)

    def __imul__(self, factor):
        self.value, self.slope = self.value * factor, self.slope * factor
        return self

    def __rmatmul__(self, other):
        return other @ self.value

    def __getitem__(self, index):
        return (self.value, self.slope)[index]

    def __bool__(self):
        return self.value.ndim > 0

    def __repr__(self):
        return f"Dual{tuple(self.value.shape)}"


@case
def operators_are_overloaded(jit):
    def program(x):
        total = sum([Dual(x, x * 2), Dual(x, x)])
        total *= 3
        value, slope = x + total
        return total, value, slope, x @ total, bool(total), f"{total!r:>12} {[total]}", raised(lambda: total - 1)

    f = jit(program)
    for _ in range(3):
        total, *rest = f(torch.randn(3))
        yield total.value, total.slope, rest


class Clamped:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, obj, owner=None):
        return self if obj is None else getattr(obj, self.name)

    def __set__(self, obj, value):
        setattr(obj, self.name, value.clamp(0, 1))


class Base(abc.ABC):
    calls = 0

    @abc.abstractmethod
    def gain(self): ...

    def __getattr__(self, name):
        if name.startswith("default_"):
            return len(name)
        raise AttributeError(name)


class Amplifier(Base):
    level = Clamped()

    def gain(self):
        type(self).last = self.level
        return self.level * self.default_gain

    @functools.cached_property
    def doubled(self):
        return self.level * 2


@case
def descriptors_class_attributes_and_their_absence(jit):
    def program(amp, x):
        amp.level = x
        return amp.gain(), amp.doubled, getattr(amp, "trim", 0), isinstance(amp, Base), isinstance({}, typing.Mapping)

    f = jit(program)
    try:
        for step in range(6):
            if step == 3:
                Base.trim = 5
            amp = Amplifier()
            yield f(amp, torch.randn(3)), vars(amp), Amplifier.last
    finally:
        if "trim" in vars(Base):
            del Base.trim


@dataclasses.dataclass(frozen=True, order=True)
class Key:
    name: str
    depth: int = 0


@dataclasses.dataclass(slots=True)
class Batch:
    x: torch.Tensor
    tags: dict = dataclasses.field(default_factory=dict)


@case
def dataclasses_copy_and_namespaces(jit):
    def program(x):
        table = {Key("a"): x, Key("b", 1): x * 2}
        batch = Batch(table[Key("b", 1)], {"k": [1]})
        space = copy.copy(types.SimpleNamespace(a=x))
        nested = copy.deepcopy({"a": [1, (2, "x")], "key": Key("c")})
        return batch, max(table), dataclasses.asdict(Key("z")), repr(Key("q")), space.a, nested, copy.copy([x])

    yield from thrice(jit, program)


@case
def a_class_is_defined_and_used_inside(jit):
    def program(x):
        class Scaled:
            factor = 3

            def __init__(self, value):
                super().__init__()
                self.value = value

            @property
            def total(self):
                return self.value * self.factor

        return Scaled(x).total

    yield from thrice(jit, program)


@case
def closures_and_partials_are_returned(jit):
    def program(x):
        total = x * 2

        def add(y, scale=x):
            nonlocal total
            total = total + y * scale
            return total

        return add, (lambda: total), functools.partial(torch.add, x.sin(), alpha=2)

    f = jit(program)
    for _ in range(3):
        add, read, shifted = f(torch.randn(3))
        yield add(torch.randn(3)), read(), shifted(torch.ones(3))


@case
def generators_take_send_throw_and_close(jit):
    def averager(log):
        total = 0
        try:
            while True:
                try:
                    total = total + (yield total)
                except KeyError:
                    total = total * 0
        finally:
            log.append("closed")

    def program(x):
        log = []
        running = averager(log)
        next(running)
        seen = running.send(x), running.send(x), running.throw(KeyError())
        running.close()
        with contextlib.ExitStack() as stack, contextlib.suppress(IndexError):
            stack.callback(log.append, "exit")
            stack.enter_context(torch.no_grad())
            [][0]
        return seen, log

    yield from thrice(jit, program)


@case(may_fall_back=True)
def generators_cross_the_boundary(jit):
    f, g = jit(lambda x: (x * k for k in range(3))), jit(lambda items: next(items) * 2)
    items = iter([torch.randn(2) for _ in range(3)])
    for _ in range(3):
        yield list(f(torch.randn(2))), g(items)


@case
def exception_groups_are_split(jit):
    def program(x):
        caught = []
        try:
            raise ExceptionGroup("many", [ValueError("a"), KeyError("b")])
        except* ValueError as group:
            caught.append(len(group.exceptions))
            x = x + 1
        except* KeyError:
            x = x * 2
        return x, caught

    yield from thrice(jit, program)


@case
def recursion_and_nested_jit(jit):
    inner = jit(nn.Linear(3, 3))

    def tree(x, depth):
        return inner(x) if depth == 0 else f(x.sin(), depth - 1) + 1

    f = jit(tree)
    for _ in range(3):
        yield f(torch.randn(3), 25)


@case(may_fall_back=True)
def recursion_that_eager_survives(jit):
    def deep(x, n):
        return x if n == 0 else deep(x + 1, n - 1)

    yield from thrice(jit, lambda x: deep(x, 600))


def helper(x, scale=2.0, *, shift=1.0):
    return x * scale + shift


@case
def a_callees_code_and_defaults_are_swapped(jit):
    f, original = jit(lambda x: helper(x)), (helper.__code__, helper.__defaults__, dict(helper.__kwdefaults__))
    changes = (
        lambda: None,
        lambda: setattr(helper, "__defaults__", (5.0,)),
        lambda: helper.__kwdefaults__.update(shift=-3.0),
        lambda: setattr(helper, "__code__", (lambda x, scale=0, *, shift=0: x - scale * shift).__code__),
    )
    for change in changes:
        change()
        yield f(torch.randn(3)), f(torch.randn(3))
    helper.__code__, helper.__defaults__, helper.__kwdefaults__ = original


@case
def two_arguments_become_the_same_list(jit):
    def program(a, b, x):
        a.append(x)
        return len(b), a is b

    f = jit(program)
    for same in (False, True) * 2:
        a = []
        yield f(a, a if same else [], torch.randn(2)), a


@case
def environment_weak_references_and_numpy_scalars(jit):
    layer = nn.Linear(3, 3)
    reference = weakref.ref(layer)

    def program(x, gain):
        import math as imported

        scale = float(os.environ.get("JITCORE_TEST_SCALE", "1")) / np.sqrt(x.shape[-1]) * imported.pi
        return reference()(x) * scale * gain, int(np.prod(x.shape)), torch.finfo(x.dtype).min

    f = jit(program)
    for scale in ("1", "2") * 2:
        os.environ["JITCORE_TEST_SCALE"] = scale
        yield f(torch.randn(3), np.float32(scale))
    del os.environ["JITCORE_TEST_SCALE"]


@case
def logging_and_warnings_keep_their_order_and_place(jit):
    logger = logging.getLogger("jitcore_tests.language")

    def program(x):
        loss = x.square().mean()
        logger.warning("loss %.3f of %s", loss, tuple(x.shape))
        warnings.warn(f"mean is {loss.item():.2f}", RuntimeWarning, stacklevel=1)
        print("{} {k:.2f} {!r}".format(len(x), "s", k=loss), "%d %s %.1f" % (2, [x.ndim], loss), file=stream)  # noqa: UP031
        return loss.mul_(2)

    f, stream = jit(program), io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(funcName)s:%(lineno)d %(message)s"))
    logger.addHandler(handler)
    for _ in range(4):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            out = f(torch.randn(3))
        yield out, stream.getvalue(), [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
    logger.removeHandler(handler)


@case
def printing_a_tensor_names_its_grad_fn(jit):
    f = jit(lambda x: f"{[(x * 2).floor()]}")
    for _ in range(3):
        yield f(torch.randn(2, requires_grad=True))


@case
def private_generators_and_seeding(jit):
    private = torch.Generator().manual_seed(3)

    def program(x):
        noise = torch.randn(3, generator=private)
        local = torch.Generator().manual_seed(7)
        picked = x[torch.randperm(3, generator=local)] + noise
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            fixed = torch.rand(3)
        return (picked if x.sum() > 0 else -picked), fixed, torch.rand(3)

    f = jit(program)
    for sign in (1, -1) * 3:
        yield f(torch.rand(3) * sign), torch.rand(1, generator=private), torch.rand(1)


@case
def run_time_numbers_flow_without_recording_again(jit):
    history = []

    def program(x, lengths):
        count, peak = (x > 0).sum().item(), x.max().item()
        history.append(round(math.exp(peak), 2))
        first, second = lengths.tolist()
        return x / max(count, 1) + float(x.min()), count + first * second, {"peak": peak, "all": x.tolist()}

    f = jit(program)
    for _ in range(8):
        yield f(torch.randn(12), torch.randint(4, (2,))), history


@case
def values_decide_sizes_and_indices(jit):
    def program(x, lengths):
        pieces = x.split(lengths.tolist())
        return (
            [piece.sum() for piece in pieces],
            x[: lengths[0]] * 2,
            torch.arange(lengths.max()),
            x.repeat_interleave(lengths[1]),
        )

    f = jit(program)
    for lengths in ([1, 4], [3, 2]) * 3:
        yield f(torch.randn(5), torch.tensor(lengths))


@case
def a_check_protects_an_unsafe_index(jit):
    f = jit(lambda table, index: table[index] * 2 if (index < len(table)).all() else table.sum(0))
    for index in (1, 1, 9, 2, 9):
        yield f(torch.randn(3, 2), torch.tensor([index]))


@case
def an_op_fails_on_values_after_effects(jit):
    def program(table, index, log):
        log.append("start")
        table.add_(1)
        picked = F.embedding(index, table)
        table.mul_(2)
        log.append("done")
        return picked

    f = jit(program)
    for index in (1, 1, 9, 2):
        table, log = torch.randn(3, 2), []
        yield raised(lambda: f(table, torch.tensor([index]), log)), table, log


@case
def an_unused_result_still_raises(jit):
    f = jit(lambda x, index: (x[index], x.add_(1))[1])
    for index in (1, 1, 9):
        x = torch.randn(3)
        yield raised(lambda: f(x, torch.tensor([index]))), x


@case
def an_error_that_depends_on_values_is_caught(jit):
    def program(matrix, tries):
        tries.add_(1)
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return torch.eye(2) * tries

    f, tries = jit(program), torch.zeros(())
    for sign in (1, 1, -1, 1, -1, -1):
        yield f(torch.eye(2) * sign, tries), tries


@case
def modules_keep_state_in_buffers_and_attributes(jit):
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3))
            self.heads = nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.Identity()})
            self.gains = nn.ParameterList([nn.Parameter(torch.ones(3))])
            self.layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])
            self.cache = None

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            self.gains[0].data.mul_(0.99)
            if self.cache is None:
                self.cache = torch.arange(3.0, device=next(self.parameters()).device)
            for layer in self.layers[::-1]:
                x = layer(x)
            return sum(head(x) for head in self.heads.values()) * self.gains[0] + self.cache - self.mean

    model = Tracker()
    f = jit(model)
    for _ in range(4):
        yield f(torch.randn(2, 3)), model.state_dict(), model.cache


@case
def attributes_on_tensors_and_the_default_device(jit):
    def program(x):
        y = x * getattr(x, "gain", 1) + torch.ones(3)
        y.tag = "new"
        x.seen = True
        return y

    f = jit(program)
    for gain in (2, 3) * 3:
        x = torch.randn(3)
        x.gain = gain
        with torch.device("cpu") if gain == 2 else contextlib.nullcontext():
            out = f(x)
        yield out, out.tag, x.seen


@case
def attention_backends_and_distributions(jit):
    def program(q):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        normal = torch.distributions.Normal(out, 1.0)
        choice = torch.distributions.Categorical(logits=out).sample()
        return out, normal.log_prob(normal.rsample()), choice, torch.einsum("bhqd,bhkd->bqk", q, q)

    yield from thrice(jit, program, (1, 2, 3, 4))


@case
def complex_and_conjugate_tensors(jit):
    f = jit(lambda z: (z.conj(), (z.conj() * z).real + 1, z.conj().imag * 2, torch.view_as_real(z * 2).sum(-1)))
    for conjugate in (False, True) * 2:
        z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
        out = f(z.conj() if conjugate else z)
        sum(out[1:]).sum().backward()
        yield out, z.grad


@case(may_fall_back=True)
def subclasses_and_modes_keep_their_overrides(jit):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, kinds, args=(), kwargs=None):
            seen.append(func.__name__) if func.__name__ in ("sin", "mul") else None
            return super().__torch_function__(func, kinds, args, kwargs)

    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, kinds, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * 2 if func.__name__ == "sin" else func(*args, **kwargs or {})

    f, seen = jit(lambda x: x.sin() * 2), []
    for _ in range(3):
        yield f(torch.randn(3)), type(f(torch.randn(3).as_subclass(Logged))).__name__, seen
        with Doubling():
            out = f(torch.randn(3))
        yield out


@case(may_fall_back=True)
def two_storages_share_one_array(jit):
    f = jit(lambda a, b: (b * 1, a.add_(1), b * 1)[::2])
    for shared in (False, False, True, True):
        array = np.ones(4, dtype=np.float32)
        yield f(torch.from_numpy(array), torch.from_numpy(array if shared else array.copy()))
