"""`backward()`, `.grad`, clipping, optimisers and schedulers inside a compiled function."""

import functools
import io

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import autodiff
from tests.oracle import assert_same

tqdm = pytest.importorskip("tqdm").tqdm

F64 = torch.float64
SGD = functools.partial(optim.SGD, momentum=0.9)


class Run:
    """A model, its data and its optimiser, the same each time."""

    def __init__(self, optimiser=SGD, schedule=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        self.model.unused = nn.Parameter(torch.ones(2, dtype=F64))
        self.x, self.y = torch.randn(8, 3, dtype=F64), torch.randn(8, 1, dtype=F64)
        self.optimiser = optimiser(self.model.parameters(), lr=0.05)
        self.scheduler = schedule and schedule(self.optimiser)

    def loss(self):
        return (self.model(self.x) - self.y).square().mean()

    def state(self):
        parameters, state = list(self.model.parameters()), self.optimiser.state_dict()
        schedule = self.scheduler and self.scheduler.state_dict()
        return parameters, [p.grad for p in parameters], state, schedule


def compare(function, *args, calls=3, between=lambda run: None, strict=True, **options):
    compiled, mine, theirs = autodiff.jit(function, strict=strict), Run(**options), Run(**options)
    for _ in range(calls):
        assert_same(compiled(mine, *args), function(theirs, *args))
        assert_same(mine.state(), theirs.state(), "state")
        between(mine), between(theirs)
    return compiled, compiled.explain(mine, *args)


def step(run):
    run.optimiser.zero_grad()
    loss = run.loss()
    loss.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimiser.step()
    return loss


def fit(run, steps):
    return torch.stack([step(run).detach() for _ in range(steps)])


OPTIMISERS = {
    "SGD": functools.partial(SGD, nesterov=True, weight_decay=0.1),
    "Adam": functools.partial(optim.Adam, amsgrad=True),
    "AdamW": optim.AdamW,
    # With the default `eps`, eager's own 80 steps turn one ulp of the data into ten million.
    "RMSprop": functools.partial(optim.RMSprop, eps=0.1, centered=True, momentum=0.5, foreach=True),
    "Adam on lists": functools.partial(optim.Adam, foreach=True, amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_step_is_one_graph_that_follows_a_scheduler(name):
    compiled, report = compare(
        step,
        calls=5,
        optimiser=OPTIMISERS[name],
        schedule=lambda optimiser: lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=9),
        between=lambda run: run.scheduler.step(),
    )
    assert not report.python_lines and not report.foreign_ops
    assert compiled.compilations == 2  # The first call makes the optimiser's state.


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_loop_of_steps_is_native(name):
    _, report = compare(fit, 40, calls=2, optimiser=OPTIMISERS[name])
    assert [loop.native for loop in report.loops] == [True] and not report.python_lines


@pytest.mark.parametrize(
    "schedule",
    [
        functools.partial(lr_scheduler.StepLR, step_size=7),
        functools.partial(lr_scheduler.CosineAnnealingLR, T_max=100),
    ],
)
def test_scheduler_in_the_loop(schedule):
    def scheduled(run):
        for _ in range(40):
            loss = step(run)
            run.scheduler.step()
        return loss

    _, report = compare(scheduled, calls=2, schedule=schedule)
    assert [loop.native for loop in report.loops] == [True] and not report.python_lines


def test_loop_that_stops_early_and_lists_its_losses():
    def until_good(run):
        losses, total = [], 0
        for _ in range(50):
            losses.append(loss := step(run))
            total += loss.item()
            if loss < 0.3:
                break
        return losses, total

    _, report = compare(until_good, calls=2)
    assert report.loops[0].rolled


def _epochs_of_batches(run):
    for _ in range(6):
        for at in range(0, 8, 2):
            run.optimiser.param_groups[0]["lr"] = 0.1 / (1 + at)
            (run.model(run.x[at : at + 2]) - run.y[at : at + 2]).square().sum().backward()
            run.optimiser.step()
            run.optimiser.zero_grad()


def _own_parameter_and_optimiser(run):
    w = torch.zeros(3, 1, dtype=F64, requires_grad=True)
    optimiser = optim.SGD([w], lr=0.01)
    for _ in range(40):
        optimiser.zero_grad()
        (run.x @ w - run.y).square().mean().backward()
        optimiser.step()
    return w, w.grad


def _shows_its_loss(run):
    for _ in (bar := tqdm(range(40), file=io.StringIO())):
        loss = step(run)
        bar.set_postfix(loss=loss.item())
    return loss


@pytest.mark.parametrize(
    "function", [_epochs_of_batches, _own_parameter_and_optimiser, _shows_its_loss]
)
def test_other_fits_are_native(function):
    _, report = compare(function, calls=1)
    assert report.loops and all(loop.native for loop in report.loops)


def test_steps_that_list_a_parameter_list_its_memory():
    def listing(run):
        seen, bias = [], run.model[2].bias
        for _ in range(4):
            step(run)
            seen += [bias.grad, bias.detach()]
        return seen

    compare(listing, calls=1)


def test_long_loop_that_cannot_be_rolled_is_not_unrolled():
    def over_batches(run, batches):
        for x, y in batches:
            (run.model(x) - y).square().sum().backward()

    batches = [(torch.randn(3, dtype=F64), torch.randn(1, dtype=F64)) for _ in range(12)]
    _, report = compare(over_batches, batches, calls=1)
    assert "calls `backward`" in report.python_lines[0].reason


def test_gradients_accumulate_in_the_same_tensors():
    def twice(run):
        run.optimiser.zero_grad(set_to_none=False)
        for _ in range(5):
            run.loss().backward()
        nn.utils.clip_grad_value_(run.model.parameters(), 0.5)

    seen = {}

    def same_tensor(run):
        assert seen.setdefault(run, run.model[0].bias.grad) is run.model[0].bias.grad

    _, report = compare(twice, between=same_tensor)
    assert not report.python_lines


def test_closure_and_hand_written_update():
    def by_hand(run):
        def closure():
            run.model.zero_grad()
            (loss := run.loss()).backward()
            return loss

        first = run.optimiser.step(closure)
        closure()
        with torch.no_grad():
            for p in run.model[0].parameters():
                p -= 0.1 * p.grad
                p.grad = None
        return first

    assert not compare(by_hand)[1].python_lines


def test_each_grad_has_memory_of_its_own_laid_out_as_its_leaf():
    def backward(a, b, c, seed):
        torch.autograd.backward([a + b, c.sum()], [seed, None])

    def observe(function):
        a, b = torch.ones(3, 2).t().requires_grad_(), torch.ones(2, 3, requires_grad=True)
        c, seed = torch.ones(4, 6)[:, ::2].requires_grad_(), torch.ones(2, 3)
        function(a, b, c, seed)
        b.grad.mul_(2), c.grad[0].zero_()
        function(b, b, c, seed)
        return [(x.grad, x.grad.stride()) for x in (a, b, c)], seed

    assert_same(observe(autodiff.jit(backward)), observe(backward))


def test_returned_loss_is_spent_but_later_work_is_differentiable():
    def then_validate(run):
        return step(run), run.loss()

    def observe(function):
        spent, later = function(run := Run())
        with pytest.raises(RuntimeError, match="second time"):
            spent.backward()
        later.backward()
        return run.state()

    assert_same(observe(autodiff.jit(then_validate, strict=True)), observe(then_validate))


def _on_accumulator(p):
    node = torch.autograd.graph.get_gradient_edge(p).node
    return node, node.register_prehook(lambda grads: (grads[0] * 3,))


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda p: p.register_hook(lambda grad: grad * 3),
        lambda p: p.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(3) is None or None),
        _on_accumulator,
    ],
)
def test_hook_that_a_parameter_gains_later_is_run(add_hook):
    def backward(run):
        run.loss().backward()

    kept = []
    compare(backward, strict=False, between=lambda run: kept.append(add_hook(run.model[0].bias)))


@pytest.mark.filterwarnings("ignore:.*(eager|Python)")
def test_distributed_model_reduces_its_gradients_in_every_call():
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")

    def triple(state, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() * 3)
        return future

    def whole(run):
        run.loss().backward()

    def observe(wrap):
        run = Run()
        del run.model.unused
        run.model = nn.parallel.DistributedDataParallel(run.model)
        run.model.register_comm_hook(None, triple)
        backward, forward = wrap(whole), wrap(Run.loss)
        for _ in range(4):
            backward(run)
            forward(run).backward()
        return run.state()

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=fake.FakeStore())
    try:
        assert_same(observe(autodiff.jit), observe(lambda function: function))
    finally:
        torch.distributed.destroy_process_group()


def _keeps_graph(w, x):
    loss = (w * x).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def _own_leaf(w, x):
    own = x.detach().requires_grad_()
    (w * own).sin().sum().backward()
    return own.grad


def _on_some_paths(w, x):
    (w.sin() if x.sum() < 0 else x.sin()).sum().backward()


def _frozen_meanwhile(w, x):
    loss = (w * x).sum()
    w.requires_grad_(False)
    loss.backward()


def _with_progress_bar(w, x):
    for _ in tqdm(range(6), file=io.StringIO()):
        (w * w).sum().backward()


@pytest.mark.filterwarnings("ignore:.*(eager|Python)")
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize(
    "function", [_keeps_graph, _own_leaf, _on_some_paths, _frozen_meanwhile, _with_progress_bar]
)
def test_what_a_graph_cannot_do_is_left_to_python(function, is_leaf):
    def observe(function):
        w, x = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
        return function(w, x if is_leaf else x + w), w.grad, x.grad

    assert_same(observe(autodiff.jit(function)), observe(function))


def test_grads_of_a_long_list_of_like_parameters():
    def update(parameters, optimiser):
        optimiser.zero_grad()
        torch.stack(parameters).cumsum(0).sin().sum().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()

    def observe(function):
        parameters = [torch.ones(2, requires_grad=True) for _ in range(18)]
        optimiser = optim.Adam(parameters, lr=0.1)
        function(parameters, optimiser)
        return parameters, optimiser.state_dict()

    assert_same(observe(compiled := autodiff.jit(update)), observe(update))
    assert compiled.compilations == 1


def test_layer_that_is_thawed_for_one_step_of_two():
    def alternate(run):
        run.model[2].requires_grad_(True)
        first = step(run)
        run.model[2].requires_grad_(False)
        return first, step(run)

    compare(alternate, strict=False)


def test_explain_thaws_nothing():
    x = torch.ones(2)
    autodiff.jit(lambda x: x.requires_grad_().sin()).explain(x)
    assert not x.requires_grad


def test_error_before_a_thaw_leaves_the_tensor_frozen():
    compiled, x = autodiff.jit(lambda x, at: x[at] + x.requires_grad_().sum()), torch.ones(2)
    compiled(torch.ones(2), torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([5]))
    assert not x.requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fit_is_native_after_torch_compile_has_patched_torch():
    def fit(weight, optimiser):
        for _ in range(40):
            optimiser.zero_grad()
            nn.Tanh()(weight).square().sum().backward()
            optimiser.step()

    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    weights = [torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for function, weight in zip((fit, autodiff.jit(fit, strict=True)), weights, strict=True):
        function(weight, torch.optim.Adam([weight], lr=0.01))
    torch.testing.assert_close(*weights)
