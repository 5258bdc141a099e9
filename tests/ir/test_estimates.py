from autodiff.ir.estimates import TYPICAL_SIZE, estimate, example_size, expecting
from autodiff.ir.sizes import UNKNOWN, Symbol


def test_an_estimate_prefers_what_is_expected_then_the_hint():
    batch, found = Symbol("batch", hint=10), Symbol("found")
    assert estimate(batch.size * found.size) == 10 * TYPICAL_SIZE
    assert estimate(UNKNOWN) == TYPICAL_SIZE
    with expecting({batch: 500, found: 2}):
        assert estimate(batch.size * found.size) == 1000
        assert example_size(batch.size) == 10
    assert estimate(batch.size) == 10


def test_only_an_example_takes_a_symbol_to_be_zero():
    empty = Symbol("empty", hint=0).size
    assert example_size(empty) == 0
    assert estimate(128 // empty) == 128 // TYPICAL_SIZE
