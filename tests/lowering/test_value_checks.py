"""What eager checks, or decides by values, although lowering sees only fake tensors and kernels replace the ops."""

import contextlib
import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import raised

import jitcore

# The programs make CPU tensors, which Triton takes only in its interpreter.
FUSING = ["triton", "cpp"] if oracle.DEVICE == "cpu" else ["cpp"]


def outcome(f, *args):
    """Return the class of the exception that a call raises, and the results if it raises none."""
    results = []
    return raised(lambda: results.append(f(*args))), results


@pytest.mark.parametrize("executor", ["torch", *FUSING])
@pytest.mark.parametrize(
    "use", [lambda hot: hot * 2.0, lambda hot: hot[:1] + 1, torch.zeros_like], ids=["whole", "part", "unread"]
)
def test_one_hot_checks_its_labels(executor, use):
    def program(jit):
        f = jit(lambda labels: use(F.one_hot(labels, 5)))
        for last in (1, 3, 4, 5, 0, -1, 2):
            yield outcome(f, torch.tensor([0, 2, last]))

    oracle.check(program, executor)


@pytest.mark.parametrize("executor", FUSING)
def test_one_hot_is_one_kernel_for_any_sizes(executor):
    def program(jit):
        f = jit(lambda labels, x: (F.one_hot(labels, x.shape[-1]) * x).sum(-1))
        for rows, classes in ((3, 4), (5, 7), (6, 3), (4, 9)):
            yield f(torch.randint(classes, (2, rows)), torch.randn(2, rows, classes))

    (f,) = oracle.check(program, executor)
    assert len(oracle.kernels(f)[0]) == 1 and "aten." not in str(jitcore.last_traces(f)[-1])


UNUSED = {
    "floor_divide": (lambda n: 7 // n, [1, 2], [1, 0]),
    "remainder": (lambda n: n % n, [1, 2], [1, 0]),
    "truncation": (lambda n: n.div(n, rounding_mode="trunc"), [1, 2], [1, 0]),
    "margin_loss": (lambda n: F.multi_margin_loss(torch.ones(2, 3), n), [1, 2], [1, 3]),
    "cholesky_inverse": (torch.cholesky_inverse, [[1.0]], [[0.0]]),
    "histc": (torch.histc, [1.0, 2.0], [1.0, math.inf]),
    "masked_fill": (lambda x: x.half().masked_fill(x > 0, x[0]), [1.0, 2.0], [1e9, 2.0]),
}


@pytest.mark.parametrize("executor", ["torch", FUSING[0]])
@pytest.mark.parametrize("name", UNUSED)
def test_an_op_raises_although_its_result_is_unused(name, executor):
    op, good, bad = UNUSED[name]

    def program(jit):
        f = jit(lambda x: (op(x), x + 1)[1])
        yield [outcome(f, torch.tensor(values))[0] for values in (good, good, good, bad)]

    assert next(program(lambda fn: fn))[2:] == ["nothing raised", "RuntimeError"]
    oracle.check(program, executor)


TAKES_A_NUMBER = {
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "fill": lambda x, n: x + torch.full_like(x, n),
    "clamp": lambda x, n: x.clamp(max=n) * 2,
    "alpha": lambda x, n: x.add(x, alpha=n),
    "value": lambda x, n: x.addcmul(x, x, value=n),
    "foreach": lambda x, n: torch._foreach_addcdiv([x], [x], [x], [n]),
    "item": lambda x, n: x.masked_fill(x > 0, torch.full((), n, dtype=torch.float64).item()),
    "product": lambda x, n: x * n,
}


@pytest.mark.parametrize("name", TAKES_A_NUMBER)
def test_a_changing_number_that_overflows_raises_where_eager_does(name):
    def program(jit):
        f = jit(TAKES_A_NUMBER[name])
        for number in (1.0, 2.0, 3.0, 4.0, 5.0, 65504.0, -math.inf, -1e9, 1e39, 6.0):
            yield outcome(f, torch.tensor([-1.0, 1.0], dtype=torch.float16), number)

    (f,) = oracle.check(program, FUSING[0])
    assert oracle.kernels(f)[0]


@pytest.mark.parametrize("executor", ["torch", FUSING[0]])
@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_an_infinite_gradient_reaches_only_the_chosen_element(reduce, executor):
    def zero_is_chosen():
        x = torch.randn(5)
        return ((x - reduce(x)).requires_grad_(),)

    oracle.check(oracle.calling(lambda x: reduce(x).sqrt(), zero_is_chosen), executor)


@pytest.mark.parametrize("product", [torch.prod, lambda x: x.prod(0), lambda x: x.cumprod(0)])
def test_the_gradient_of_a_product_has_eagers_infinities(product):
    rows = ([1.0, 2.0, 3.0], [2.0, math.inf, 3.0], [2.0, 0.0, 3.0], [1e30, 1e30, 2.0])
    oracle.check(oracle.calling(product, [lambda row=row: (torch.tensor(row, requires_grad=True),) for row in rows]))


def test_the_gradient_of_eigenvectors_checks_their_phase():
    def program(jit):
        f = jit(lambda x: torch.linalg.eig(x).eigenvectors.imag.sum())
        for _ in range(3):
            yield raised(f(torch.randn(3, 3, dtype=torch.complex128, requires_grad=True)).backward)

    assert set(program(lambda fn: fn)) == {"RuntimeError"}
    oracle.check(program)


@pytest.mark.parametrize("values_of", [torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.eigvals])
def test_values_are_found_without_their_vectors(values_of):
    f = jitcore.jit(values_of, strict=True)
    for _ in range(3):
        assert torch.equal(f(x := torch.randn(40, 40)), values_of(x))
    assert jitcore.cache_info(f).hits == 2


REFUSES_A_NUMBER = {
    "unused_division": (lambda x, n: (1 / n, x + 1)[1], 0.0),
    "celu": (lambda x, n: F.celu(x, n) + 1, 0.0),
    "softshrink": (lambda x, n: (F.softshrink(x, n), x + 1)[1], -0.5),
    "quantile": (lambda x, n: x.quantile(torch.full((1,), 0.5) * n), 3.0),
    "nanquantile": (lambda x, n: torch.nanquantile(x, q=torch.full((), 0.5) * n), -1.0),
}


@pytest.mark.parametrize("executor", ["torch", FUSING[0]])
@pytest.mark.parametrize("name", REFUSES_A_NUMBER)
def test_a_changing_number_is_refused_where_eager_refuses_it(name, executor):
    fn, bad = REFUSES_A_NUMBER[name]

    def program(jit):
        f = jit(fn)
        yield [outcome(f, torch.tensor([-1.0, 2.0]), number) for number in (0.1, 0.2, 0.3, 0.4, 0.5, bad, 0.6)]

    assert next(program(lambda fn: fn))[-2][0] != "nothing raised"
    oracle.check(program, executor)


def test_an_op_that_raised_while_recording_may_write_later():
    def fn(x, index):
        try:
            x.index_add_(0, index, torch.ones(1))
        except (IndexError, RuntimeError):
            return "refused"
        return "added"

    def program(jit):
        f, x = jit(fn), torch.zeros(2)
        for index in (5, 5, 1, 1, 5, 0):
            yield f(x, torch.tensor([index])), x.clone()

    oracle.check(program)


def test_an_op_that_raised_while_recording_may_draw_later():
    def fn(chance):
        try:
            return torch.bernoulli(chance)
        except RuntimeError:
            return None

    def program(jit):
        f = jit(fn)
        for chance in (2.0, 2.0, 0.5, 0.5, 2.0, 0.5):
            yield f(torch.full((8,), chance)), torch.rand(())

    oracle.check(program)


def test_a_context_manager_may_swallow_the_error_of_a_later_call():
    def fn(x, matrix):
        with contextlib.suppress(torch.linalg.LinAlgError), torch.no_grad():
            x.add_(1)
            return torch.linalg.cholesky(matrix)

    def program(jit):
        f, x = jit(fn), torch.zeros(2)
        for scale in (1, 2, -1, 3, -1):
            yield f(x, torch.eye(2) * scale), x.clone()

    oracle.check(program)


@pytest.mark.parametrize("executor", FUSING)
@pytest.mark.parametrize(
    "fn",
    [lambda x, y: torch.addcmul(x, y, torch.full_like(y, 2)), lambda x, y: x.add(y, alpha=2)],
    ids=["addcmul", "add"],
)
def test_a_product_inside_one_op_does_not_overflow(fn, executor):
    def program(jit):
        f = jit(lambda x, y: fn(x, y) / 2)
        for size in (1.0, 2.0, 3e38):
            yield f(torch.full((32,), -size), torch.full((32,), size))

    oracle.check(program, executor)
