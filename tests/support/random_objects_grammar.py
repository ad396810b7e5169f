"""The grammar of `random_objects`: class members, expressions, statements, and changes from outside.

Nothing here loops or recurses without end. Nothing shows an address or an order that depends on one. These known
differences of docs/semantics.md are left out: `id` of a new object, `is` between numbers, dict keys whose `__eq__`
does more than compare fields, and the counts of an `lru_cache`.
"""

from random_sources import alternatives

PRELUDE = """
import abc, collections, contextlib, copy, dataclasses, enum, functools, itertools, math, operator, types, torch
log = []
def note(tag, value=None):
    log.append(tag)
    assert len(log) < 1000
    return value
def make_cell():
    held = 1
    def get(): return held
    def put(value):
        nonlocal held
        held = value
    return get, put
get, put = make_cell()
def helper(u=1, /, v=2, *rest, w=3, **more): return note("helper", (u, v, rest, w, more))
def scale(u, by=2): return u * by
def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs): return note(fn.__name__, fn(*args, **kwargs))
    return wrapper
def counting(n):
    try:
        for k in range(n):
            sent = yield note("yield", k + N)
            if sent is not None: yield sent
    except Oops as error:
        yield error.args
    finally:
        note("closed")
    return n
def delegating(inner):
    yield (yield from inner)
@contextlib.contextmanager
def setting(owner, name, value):
    old = getattr(owner, name, 0)
    setattr(owner, name, value)
    try: yield owner
    except Worse: note("swallowed")
    finally: setattr(owner, name, old)
def fail(error):
    try: raise error
    finally: del error  # a cycle would leave it to the collector when generators are closed
def install(cls, patch):
    for name, member in vars(patch).items():
        if name not in ("__dict__", "__weakref__", "__module__", "__doc__") and "static_attr" not in name:
            setattr(cls, name, member)
class Oops(Exception): code = 1
class Worse(Oops, KeyError):
    def __init__(self, *args):
        super().__init__(*args)
        self.code = N
class Reader:
    def __init__(self, value): self.value = value
    def __get__(self, instance, owner=None): return note("get", self.value if instance is not None else owner.__name__)
class Field(Reader):
    def __get__(self, instance, owner=None): return note("field", getattr(instance, "stored", self.value))
    def __set__(self, instance, value): object.__setattr__(instance, "stored", note("set", value))
    def __delete__(self, instance): note("delete")
class Root:
    __slots__ = ()
    p, q, r = 1, 2, 3
    def __init__(self, p=0): self.q = p
    def f(self, u=1): return note("Root.f", u)
    def g(self, u=2): return note("Root.g", self.q)
"""

# A definition is made only for the programs that mention its name.
DEFINITIONS = {
    "Color": "class Color(enum.<Enum>):\n    RED = 1\n    GREEN = 2\n    BLUE = 4\n"
    "    def f(self): return self.value + N",
    "Point": "Point = collections.namedtuple('Point', 'p q', defaults=[5])",
    "Record": "@dataclasses.dataclass(<options>)\nclass Record:\n    p: int = 1\n"
    "    q: list = dataclasses.field(default_factory=<factory>)\n    def __post_init__(self): note('post')",
    "dispatch": "@functools.singledispatch\ndef dispatch(u): return 'object'\ndispatch.register(int, lambda u: u + 1)",
    "cached": "@functools.lru_cache\ndef cached(u): return (u, 1)",
}

TABLES = {
    "Enum": "Enum ¦ IntEnum ¦ Flag ¦ IntFlag",
    "options": "eq=True ¦ frozen=True ¦ order=True ¦ slots=True ¦ frozen=True, slots=True ¦ eq=False",
    "factory": "list ¦ dict ¦ tuple ¦ int",
    "n": "p ¦ q ¦ r",
    "m": "f ¦ g",
    "c": "0 ¦ 1 ¦ 2 ¦ 3 ¦ -1 ¦ 7",
    "const": "0 ¦ 1 ¦ 2 ¦ 5 ¦ -3 ¦ 1.0 ¦ 2.5 ¦ -0.0 ¦ True ¦ False ¦ None ¦ 'p' ¦ 'text' ¦ () ¦ (1, 2) ¦ 2**70",
    "key": "'p' ¦ 'q' ¦ 'r' ¦ 'p' ¦ 'q' ¦ 1 ¦ 1.0 ¦ True ¦ (1, 2) ¦ None ¦ N",
    "K": "K0 ¦ K1 ¦ K2",
    "var": "u ¦ v",
    "op": "+ ¦ - ¦ + ¦ // ¦ % ¦ & ¦ | ¦ ^ ¦ /",
    "cmp": "== ¦ != ¦ >= ¦ > ¦ <=",
    "w": "1 ¦ 4 ¦ N ¦ get() ¦ D.get('p') ¦ len(L) ¦ 0 ¦ T",
    "flag": "True ¦ False ¦ N > 1 ¦ get() == 1",
    "member": """
        <n> = <const> ¦ <n> = <c> ¦ <n> = [<c>] ¦ <n> = Reader(<c>) ¦ <n> = Field(<c>) ¦ <m> = staticmethod(scale)
        @property↵def p(self): return note("p", self.q) ¦ @property↵def r(self): return note("r", <w>)
        @property↵def r(self): raise AttributeError(note("no r", "r")) ¦ @property↵def q(self): return super().q
        q = property(lambda self: getattr(self, "stored", <w>), lambda self, u: setattr(self, "stored", note("q=", u)))
        @functools.cached_property↵def r(self): return note("once", <w>) ¦ f = functools.partialmethod(Root.f, <c>)
        def f(self, u=<c>): return note("f", (super().f(u), self.g())) ¦ def g(self, u=<c>): return (self.<n>, u, <w>)
        def f(self, u=1):↵    self.<n> = u↵    return self ¦ @logged↵def g(self, u=0): return super().g(u)
        @classmethod↵def g(cls, u=0): return cls.__name__, cls.<n> ¦ @staticmethod↵def <m>(u=<c>): return u, <w>
        @classmethod↵def f(cls, u=0):↵    cls.r = u↵    return cls ¦ def f(self, u=1):↵    yield self.<n>↵    yield u
        def __init__(self, p=<c>):↵    super().__init__(p)↵    self.<n> = <w>
        def __new__(cls, *args): return note("new", object.__new__(cls))
        def __getattr__(self, name): return note("getattr", <w>) if name in "pqrz" else fail(AttributeError(name))
        def __getattribute__(self, name): return note(name, <w>) if name == "<n>" else super().__getattribute__(name)
        def __setattr__(self, name, u): super().__setattr__(note(name, name), u)
        def __delattr__(self, name): note(name) ¦ def __add__(self, other): return note("add", <w>)
        def __radd__(self, other): return note("radd", self)
        def __add__(self, other): return note("add", NotImplemented) ¦ def __rsub__(self, other): return other, <w>
        def __iadd__(self, other):↵    self.q = other↵    return self ¦ def __neg__(self): return type(self)(<w>)
        def __or__(self, other): return self if <flag> else NotImplemented ¦ def __ror__(self, other): return <w>
        def __eq__(self, other): return note("eq", <flag>) ¦ def __eq__(self, other): return note("eq", NotImplemented)
        def __ne__(self, other): return note("ne", <w>) ¦ def __lt__(self, other): return note("lt", <flag>)
        def __gt__(self, other): return note("gt", <flag>) ¦ def __ge__(self, other): return note("ge", <w>)
        def __bool__(self): return note("bool", <flag>) ¦ def __len__(self): return note("len", len(L))
        def __index__(self): return note("index", <c>) ¦ def __int__(self): return note("int", N)
        def __float__(self): return note("float", 0.5) ¦ def __abs__(self): return <w>
        def __round__(self, n=0): return n ¦ def __iter__(self): return iter(note("iter", [<w>, 2]))
        def __iter__(self):↵    yield self.<n>↵    yield <w>
        def __getitem__(self, k): return note("item", [<w>, 3][k]) ¦ def __setitem__(self, k, u): self.q = k, u
        def __contains__(self, u): return note("in", <w>) ¦ def __reversed__(self): return iter([<w>])
        def __call__(self, *args, **more): return note("call", (args, more, <w>)) ¦ __iter__ = None ¦ __hash__ = None
        def __enter__(self): return note("enter", self)↵def __exit__(self, *error): return note(error[0], <flag>)
        def __repr__(self): return note("repr", f"K({N})") ¦ def __str__(self): return note("str", "k")
        def __format__(self, spec): return note("format", spec + "k") ¦ __match_args__ = ("<n>", "r")
        def __copy__(self): return note("copy", self) ¦ def __deepcopy__(self, memo): return note("deep", <w>)
        def __getstate__(self): return note("state", {"q": <w>}) ¦ def __class_getitem__(cls, k): return k, <w>
        def __init_subclass__(cls): cls.r = note("subclass", <w>) ¦ @property↵def __class__(self): return K0
        def keys(self): return note("keys", ["p"])↵def __getitem__(self, k): return {"p": <w>, 0: 1}[k]
    """,
    "metamember": """
        <n> = <c> ¦ z = <c> ¦ @property↵def <n>(cls): return note("meta", <w>) ¦ def __len__(cls): return N
        def __call__(cls, *args): return note("make", super().__call__(*args)) ¦ def __bool__(cls): return <flag>
        def __instancecheck__(cls, u): return note("isinstance", <flag>) ¦ def __contains__(cls, u): return <flag>
        def __subclasscheck__(cls, u): return note("issubclass", <flag>) ¦ def __getitem__(cls, k): return [<w>][k]
        def __getattr__(cls, name): return <w> if name == "z" else fail(AttributeError(name))
        def __setattr__(cls, name, u): super().__setattr__(note(name, name), u) ¦ def __or__(cls, other): return <w>
        def __iter__(cls): return iter([<w>]) ¦ def __repr__(cls): return note("meta repr", "class")
    """,
    "listmember": """
        def __iter__(self): return note("iter", super().__iter__()) ¦ def __iter__(self): return iter([<w>])
        def __len__(self): return note("len", 1) ¦ def __getitem__(self, k): return note("item", super().__getitem__(k))
        def append(self, u): super().append(note("append", (u,))) ¦ def __contains__(self, u): return <flag>
        def __setitem__(self, k, u): super().__setitem__(k, note("set", u)) ¦ def __eq__(self, other): return <flag>
        def __radd__(self, other): return note("radd", <w>) ¦ def __bool__(self): return <flag> ¦ p = <c>
    """,
    "dictmember": """
        def __missing__(self, k): return note("missing", <w>) ¦ def __getitem__(self, k): return note("item", <w>)
        def __setitem__(self, k, u): super().__setitem__(k, note("set", (u,))) ¦ def __iter__(self): return iter(["p"])
        def keys(self): return note("keys", ["q"]) ¦ def items(self): return note("items", [("p", <w>)])
        def get(self, k, default=None): return note("get", <w>) ¦ def __contains__(self, k): return <flag>
        def __len__(self): return note("len", 0) ¦ def __delitem__(self, k): super().__delitem__(note("del", k))
        p = <c> ¦ def __getattr__(self, name): return self[name] if name in "pqr" else fail(AttributeError(name))
    """,
    "listbase": "list ¦ list ¦ list ¦ tuple ¦ collections.deque ¦ collections.UserList",
    "dictbase": "dict ¦ dict ¦ collections.OrderedDict ¦ collections.Counter ¦ collections.UserDict",
    "newlist": """
        [3, 1, 2] ¦ [1, 2.5, True] ¦ Items([2, 1]) ¦ Items([0, 4, 4]) ¦ [a, b] ¦ [[1], [2]] ¦ [T, T + 1] ¦ (4, 5) ¦ L
        [] ¦ collections.deque([1, 2], 3) ¦ [(1, 2), (0, 3)]
    """,
    "newdict": """
        {"p": 1, "q": 2} ¦ {"q": a, 1: [2]} ¦ Table(p=1, q=4) ¦ Table(q=2) ¦ D ¦ {} ¦ collections.Counter("ppq")
        collections.OrderedDict(q=1, p=T) ¦ collections.defaultdict(list, p=[1]) ¦ collections.defaultdict(get, q=1)
        collections.ChainMap({"q": 3}, D) ¦ types.MappingProxyType(D)
    """,
    "newobject": """
        K0() ¦ K1(1) ¦ K2(2) ¦ K2() ¦ K1(T) ¦ K0(L) ¦ K2(1) ¦ G ¦ Record(2) ¦ Point(1)
        types.SimpleNamespace(p=1, q=[2])
    """,
    "k": "K0 ¦ K1 ¦ K2 ¦ type(<o>) ¦ <o>.__class__ ¦ <K>.__mro__[1]",
    "type": """
        <k> ¦ <k> ¦ int ¦ list ¦ dict ¦ tuple ¦ float ¦ (<K>, str) ¦ torch.Tensor ¦ int | None ¦ Root ¦ Items ¦ Oops
        collections.abc.Sized ¦ collections.abc.Iterable ¦ collections.abc.Mapping ¦ collections.abc.Callable
    """,
    "o": """
        a ¦ b ¦ G ¦ a ¦ b ¦ a ¦ b ¦ made ¦ <k>(<v>) ¦ copy.copy(<o>) ¦ copy.deepcopy(<o>) ¦ (<o> if <b> else <o>)
        Record(<i>) ¦ Point(<v>, <v>) ¦ dataclasses.replace(Record(), p=<v>) ¦ Point(1)._replace(q=<v>)
        Point._make(<l>) ¦ types.SimpleNamespace(p=<v>, q=<v>) ¦ object.__new__(<K>)
    """,
    "i": """
        N ¦ n ¦ get() ¦ 1 ¦ 2 ¦ 0 ¦ -1 ¦ <o>.<n> ¦ <o>.<n> ¦ <k>.<n> ¦ len(<l>) ¦ len(<d>) ¦ len(<o>) ¦ int(<v>)
        <l>[<c>] ¦ (<i> <op> <i>) ¦ (<i> * 2) ¦ abs(<v>) ¦ round(<i>) ¦ round(<i>, 1) ¦ <d>[<key>] ¦ int(<t>.sum())
        <t>[0].item() ¦ <t>.shape[0] ¦ min(<i>, <i>) ¦ max(<it>, default=0) ¦ sum(<it>) ¦ <l>.index(<v>)
        <l>.count(<v>) ¦ float(<v>) ¦ operator.index(<v>) ¦ math.floor(<i>) ¦ math.prod(<l>) ¦ Color(<i>).value
        Color.RED.f() ¦ <b> ¦ divmod(<i>, 2)[1]
    """,
    "b": """
        n > 1 ¦ x.sum() > 0 ¦ N == 1 ¦ (<v> <cmp> <v>) ¦ (<o> <cmp> <o>) ¦ (<i> <cmp> <i> <cmp> <i>) ¦ (not <v>)
        bool(<o>) ¦ (<o> is <o>) ¦ (<v> is None) ¦ (<v> in <l>) ¦ (<key> in <d>) ¦ (<v> in <o>) ¦ (<c> in <s>)
        (<v> not in <it>) ¦ isinstance(<v>, <type>) ¦ isinstance(<o>, <type>) ¦ issubclass(<k>, <type>)
        hasattr(<o>, "<n>") ¦ callable(<v>) ¦ hasattr(<v>, "z") ¦ any(<it>) ¦ all(<it>) ¦ (type(<v>) is <k>)
        bool(<t>.max() > 1) ¦ (<l> <cmp> <l>) ¦ bool(<k>) ¦ (<d> == <d>) ¦ (<s> <cmp> <s>) ¦ (<l> is <l>)
        dataclasses.is_dataclass(<o>) ¦ (<o>.<m> == <o>.<m>) ¦ bool(<d>)
    """,
    "t": """
        x ¦ T ¦ x ¦ (<t> + <i>) ¦ (<t> * <i>) ¦ <t>[1:] ¦ (<t> - <t>) ¦ torch.stack([<t>, <t>]).sum(0) ¦ (<t> + <o>)
        torch.tensor(<l>) ¦ torch.full((2,), <i>) ¦ <t>.clamp(max=<i>) ¦ scale(<t>) ¦ <t>.flip(0)
    """,
    "l": """
        xs ¦ L ¦ xs ¦ own ¦ xs ¦ [<v>, <v>] ¦ (<v>, <v>) ¦ list(<it>) ¦ tuple(<it>) ¦ sorted(<it>) ¦ <l>[<i>:]
        <l>[::-1] ¦ sorted(<it>, key=<fn>, reverse=bool(<b>)) ¦ (<l> + <l>) ¦ (<l> * 2) ¦ [*<it>, <v>] ¦ Items(<it>)
        <l>.copy() ¦ [(e, <v>) for e in <it> if <b>] ¦ collections.deque(<it>, 2) ¦ copy.copy(<l>) ¦ copy.deepcopy(<l>)
        <t>.tolist() ¦ type(xs)(<it>) ¦ dataclasses.astuple(<o>) ¦ [fn() for fn in [lambda: e for e in <it>]]
    """,
    "d": """
        table ¦ D ¦ table ¦ table ¦ {<key>: <v>, <key>: <v>} ¦ dict(<d>) ¦ {**<d>, <key>: <v>} ¦ (<d> | <d>)
        <d>.copy() ¦ vars(<o>) ¦ <o>.__dict__ ¦ dict(zip("pq", <it>)) ¦ Table(<d>) ¦ type(table).fromkeys("qr", <v>)
        dict(<d>, r=<v>) ¦ {k: (e, <v>) for k, e in <d>.items()} ¦ collections.OrderedDict(<d>)
        collections.defaultdict(<fn>, <d>) ¦ dataclasses.asdict(<o>) ¦ Point(<v>)._asdict() ¦ copy.copy(<d>)
        copy.deepcopy(<d>) ¦ {**<o>} ¦ collections.Counter(<d>) ¦ collections.ChainMap(<d>, <d>)
    """,
    "s": """
        S ¦ S ¦ {1, 9} ¦ (<s> | {<c>}) ¦ (<s> - <s>) ¦ (<s> & <s>) ¦ (<s> ^ <s>) ¦ frozenset(<s>) ¦ set(<s>)
        <s>.copy()
    """,
    "it": """
        xs ¦ L ¦ range(2) ¦ <l> ¦ <l> ¦ <d> ¦ <o> ¦ <s> ¦ <k> ¦ <d>.values() ¦ <d>.items() ¦ <d>.keys() ¦ reversed(<l>)
        reversed(<d>) ¦ reversed(<o>) ¦ enumerate(<it>, <i>) ¦ zip(<it>, <it>) ¦ zip(<it>, <it>, strict=True)
        iter(<it>) ¦ map(<fn>, <it>) ¦ filter(<fn>, <it>) ¦ filter(None, <it>) ¦ counting(2) ¦ delegating(<it>) ¦ stream
        Color ¦ (note("each", e) for e in <it>) ¦ itertools.chain(<it>, <it>) ¦ itertools.islice(<it>, 1, 3)
        range(<i> % 3) ¦ itertools.accumulate(<it>) ¦ itertools.product(<it>, "p") ¦ itertools.zip_longest(<it>, <it>)
        <t> ¦ itertools.takewhile(<fn>, <it>) ¦ itertools.pairwise(<it>) ¦ itertools.starmap(helper, <d>.items())
        ((k, list(e)) for k, e in itertools.groupby(<it>, <fn>)) ¦ itertools.tee(<it>)[1]
    """,
    "fn": """
        scale ¦ helper ¦ bool ¦ str ¦ <o>.<m> ¦ <o>.<m> ¦ <o> ¦ <k> ¦ (lambda e=<c>: <v>) ¦ (lambda e=0: note("key", e))
        functools.partial(helper, w=<v>) ¦ operator.attrgetter("<n>") ¦ operator.itemgetter(0) ¦ logged(scale)
        dispatch ¦ operator.methodcaller("<m>") ¦ <d>.get ¦ types.MethodType(helper, <o>) ¦ operator.neg
    """,
    "v": """
        u ¦ v ¦ n ¦ a ¦ x ¦ <const> ¦ <i> ¦ <i> ¦ <i> ¦ <o> ¦ <o> ¦ <l> ¦ <d> ¦ <t> ¦ <b> ¦ <s> ¦ <o>.<n> ¦ <k>.<n>
        <k>.z ¦ <o>.<m>() ¦ <o>.<m>(<v>) ¦ <k>.<m>(<o>) ¦ <fn>(<v>) ¦ <o>(<v>, w=<v>) ¦ getattr(<v>, "<n>", <const>)
        <o>.z ¦ (<o> <op> <v>) ¦ (<v> <op> <o>) ¦ (<o> + <o>) ¦ (-<v>) ¦ <o>[<c>] ¦ <k>[<c>] ¦ <l>[<v>]
        <d>.get(<key>, <v>) ¦ (<v> and <v>) ¦ (<v> or <v>) ¦ (<v> if <v> else <v>) ¦ helper(*<it>) ¦ helper(<v>, **<d>)
        next(<it>, <v>) ¦ super(<K>, <o>).<m>() ¦ super(<K>, <o>).<n> ¦ super(<K>, <k>).<n>
        object.__getattribute__(<o>, "<n>") ¦ f"{(<v>)}" ¦ f"{(<o>)!r:>8} {(<i>):3}" ¦ str(<v>) ¦ repr(<v>)
        ("%s %d" % (<v>, <i>)) ¦ "{0.p} {1}".format(<o>, <v>) ¦ "-".join(map(str, <it>)) ¦ <k>.__name__
        type(<v>).__name__ ¦ max(<it>, key=<fn>) ¦ min(<o>, <o>) ¦ <error> ¦ functools.reduce(helper, <it>, <v>)
        Color(<i>) ¦ (Color.RED | Color.BLUE) ¦ Color["GREEN"].name ¦ cached(N) ¦ <d>.pop(<key>, <v>)
        <d>.setdefault(<key>, <v>) ¦ <d>.popitem() ¦ <l>.pop() ¦ next(stream) ¦ stream.send(<v>) ¦ stream.throw(<error>)
        dict.__getitem__(<d>, <key>) ¦ list.__len__(<l>) ¦ <o>.<m> ¦ (lambda: (u, <v>))
        sorted(vars(<K>).keys() & {"p", "f"}) ¦ ("<n>" in dir(<o>)) ¦ sum(<it>, <v>) ¦ <d>.p ¦ <l>.p
        scale.__defaults__
    """,
    "error": """
        Oops() ¦ Worse(1) ¦ Oops(<v>) ¦ Worse(<v>, 2) ¦ KeyError(<key>) ¦ ValueError("bad") ¦ StopIteration(<v>) ¦ E
        AttributeError("p") ¦ ExceptionGroup("both", [Oops(1), ValueError(2)])
    """,
    "caught": "Oops ¦ Worse ¦ Exception ¦ LookupError ¦ (TypeError, AttributeError) ¦ Caught ¦ Exception",
    "manager": """
        torch.no_grad() ¦ <o> ¦ <o> ¦ setting(<o>, "<n>", <v>) ¦ setting(<k>, "<n>", <c>)
        contextlib.suppress(<caught>) ¦ contextlib.nullcontext(<v>) ¦ contextlib.closing(stream)
    """,
    "pattern": """
        0 ¦ 1 | 2 ¦ None ¦ True ¦ "p" ¦ int(v) ¦ float() | str() ¦ [] ¦ [u, *v] ¦ [_, v] ¦ (*_, 2) ¦ {"p": u}
        {"q": 2, **v} ¦ <K>() ¦ <K>(<n>=u) ¦ <K>(u) ¦ <K>(q=<c>) ¦ Point(u, v) ¦ Record(p=u) ¦ Color.RED ¦ K0.<n>
        torch.Tensor() ¦ Items()
    """,
    "target": """
        u ¦ v ¦ u ¦ N ¦ <o>.<n> ¦ <o>.<n> ¦ a.<n> ¦ b.<n> ¦ <k>.<n> ¦ <l>[<c>] ¦ <d>[<key>] ¦ <o>[<c>] ¦ <o>.z ¦ <o>.<m>
        <l>.p
    """,
    "block": "<statement> ¦ <statement> ¦ <statement>↵<statement>",
    "risky": """
        <block> ¦ <statement>↵raise <error> ¦ if <b>:↵    raise <error>↵<statement> ¦ raise <error> from <error>
        assert <b>, <v> ¦ raise <error> from None ¦ if <b>:↵    return <v>
    """,
    "statement": """
        out.append(<v>) ¦ out.append(<v>) ¦ out.append(<v>) ¦ out.append(<i>) ¦ out.append(<b>) ¦ out.append(<l>)
        out.append(<d>) ¦ out.append(<t>) ¦ out.append(<o>.<n>) ¦ out.append(<o>.<m>()) ¦ log.append(<v>) ¦ made = <o>
        <target> = <v> ¦ <target> = <v> ¦ <target> = <target> = <v> ¦ <target> <op>= <i> ¦ <target> += <v> ¦ put(<i>)
        <target>, <target> = <v>, <v> ¦ u, *v = <it> ¦ del <o>.<n> ¦ del <d>[<key>] ¦ del <l>[<c>] ¦ del <K>.<n> ¦ del v
        setattr(<o>, "<n>", <v>) ¦ object.__setattr__(<o>, "<n>", <v>) ¦ <o>.__class__ = <K> ¦ <o>.__dict__ = dict(<d>)
        <l>.append(<v>) ¦ <l>.extend(itertools.islice(<it>, 3)) ¦ <l>.insert(<i>, <v>) ¦ <l>.remove(<v>) ¦ <l>.reverse()
        <l>.sort(key=<fn>) ¦ <l>[1:] = <it> ¦ <l>.clear() ¦ own += <l> ¦ <d>.update(<d>) ¦ <d>.update(p=<v>)
        <d>.clear() ¦ table |= <d> ¦ <d>.move_to_end("q") ¦ <s>.add(<c>) ¦ <s>.discard(<c>) ¦ x.add_(1) ¦ T[0] = <i>
        x = <t> ¦ stream.close() ¦ stream = delegating(counting(2)) ¦ stream = iter(<it>) ¦ scale.__defaults__ = (<c>,)
        if <b>:↵    <block> ¦ if <v>:↵    <block>↵else:↵    <block> ¦ if (u := <v>) is not None:↵    <block>
        for u, _ in zip(<it>, range(3)):↵    <block>
        for _, v in zip(range(3), <it>):↵    if <b>:↵        break↵    <block>↵else:↵    <block>
        for u in range(2):↵    try:↵        <risky>↵    finally:↵        note("next")↵        continue
        with <manager> as u:↵    <risky> ¦ with <manager>, <manager>:↵    <risky>
        with contextlib.ExitStack() as s:↵    s.callback(note, "undo")↵    s.enter_context(<manager>)↵    <risky>
        try:↵    <risky>↵except <caught> as error:↵    out.append(error)↵    <block>
        try:↵    <risky>↵except <caught>:↵    <risky>↵else:↵    <block>↵finally:↵    <block>
        try:↵    <risky>↵except <caught> as error:↵    error.add_note("seen")↵    raise
        try:↵    <risky>↵finally:↵    <risky>
        try:↵    <risky>↵except* Oops as group:↵    out.append(group)↵except* ValueError:↵    note("value")
        match <v>:↵    case <pattern>:↵        <block>↵    case <pattern> if <b>:↵        <block>↵    case _: note(0)
        match <subject>:↵    case <pattern>: out.append((1, u, v))↵    case <pattern>: out.append((2, u, v))
        def inner(e=<v>):↵    nonlocal u↵    u = e↵    return <v>↵out.append(inner())↵<target> = inner
        def inner():↵    try:↵        yield <v>↵        yield from <it>↵    finally: note("done")↵stream = inner()
        class Local(<K>):↵    <member>↵out.append((Local().<n>, Local().<m>() is None, isinstance(a, Local)))
    """,
    "subject": "a ¦ b ¦ xs ¦ table ¦ n ¦ G",
    "outer": "a ¦ b ¦ G",
    "new": "<const> ¦ <c> ¦ <c> ¦ <c> ¦ <outer> ¦ [<c>] ¦ T ¦ T * 2 ¦ L",
    # The caller makes these changes to classes and functions once.
    "lasting": """
        <K>.<n> = <new> ¦ Root.<n> = <new> ¦ del <K>.<n> ¦ del <K>.<m> ¦ <K>.z = <c> ¦ Meta.<n> = <c> ¦ Meta.z = <c>
        Root.<m> = lambda self, u=0: note("patched", u) ¦ Root.<m>.__defaults__ = (<c>,) ¦ K2.__bases__ = (<K>,)
        K1.__bases__ = (Root,) ¦ <K>.__name__ = "Renamed" ¦ scale.__defaults__ = (<c>,) ¦ Oops.code = <c>
        helper.__kwdefaults__["w"] = <c> ¦ scale.__code__ = (lambda u, by=2: u + by).__code__ ¦ scale = helper
        Reader.__set__ = lambda self, instance, u: note("late set") ¦ del Field.__get__
        del Field.__set__, Field.__delete__ ¦ vars(<K>)["<n>"].value = <c> ¦ Caught = <caught> ¦ len = lambda u: 2
        isinstance = lambda u, cls: False ¦ K0, K1 = K1, K0 ¦ dispatch.register(<K>, lambda u: "mine")
        Color.f = lambda self: 9 ¦ Point.f = Root.f ¦ Record.__post_init__ = lambda self: note("later")
        Point.__new__.__defaults__ = (<c>,) ¦ Meta.register(<K>, list) ¦ del <K>.__<special>__ ¦ del <K>.__<special>__
        del Items.__<special>__ ¦ del Table.__<special>__
    """,
    "special": "iter ¦ len ¦ getitem ¦ bool ¦ eq ¦ getattr ¦ add ¦ contains ¦ setattr ¦ init ¦ missing ¦ getattribute",
    # These are changes to data, which the caller repeats if it makes the data anew.
    "passing": """
        <outer>.<n> = <new> ¦ <outer>.<n> = <new> ¦ del <outer>.<n> ¦ vars(<outer>)["<n>"] = <new> ¦ <outer>.z = <new>
        <outer>.__class__ = <K> ¦ <outer>.<m> = scale ¦ <outer>.stored = <new> ¦ <outer>.__dict__ = {"q": <new>} ¦ b = a
        <outer> = <newobject> ¦ vars(a).update(p=vars(a).pop("q")) ¦ b.__dict__ = a.__dict__ ¦ D = vars(a)
        table = vars(b) ¦ N = <c> ¦ N = <const> ¦ n = <c> ¦ n = <c> ¦ n = <const> ¦ put(<c>) ¦ put(<new>)
        get, put = make_cell() ¦ xs = <newlist> ¦ xs = L ¦ xs.append(<new>) ¦ xs[0] = <new> ¦ xs.reverse() ¦ xs.pop()
        xs.p = <c> ¦ xs = tuple(xs) ¦ L.append(<new>) ¦ L[-1] = <new> ¦ L.clear() ¦ L = Items(L) ¦ xs[0].append(1)
        S.add(<c>) ¦ S.discard(1) ¦ S = {9, 1} ¦ table = <newdict> ¦ table = D ¦ table[<key>] = <new> ¦ del table["q"]
        table["q"] = table.pop("q") ¦ D[<key>] = <new> ¦ table.default_factory = int ¦ table.move_to_end("q")
        D["p"] = D.pop("p") ¦ D.clear() ¦ D = Table(D) ¦ D[True] = D.pop(1) ¦ x = -x ¦ x = T ¦ x = x[1:]
        T = T.double() ¦ T.neg_() ¦ x = x.long() ¦ E = Worse(3) ¦ E.args = (5,)
    """,
}
GRAMMAR = {symbol: alternatives(table) for symbol, table in TABLES.items()}
