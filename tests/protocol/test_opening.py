import numpy as np
import pytest
from msgspec.structs import replace

from protocol.adapter import initial_weights
from protocol.codec import encode
from protocol.errors import PeerError
from protocol.fold import Fold
from protocol.grid import Grid, log_root
from protocol.log_encoding import from_entry, to_entry
from protocol.merkle import MerkleTree
from protocol.opening import (
    BlockOpening,
    ForgeryError,
    OpeningHeader,
    StepOpening,
    check_blocks,
    committed_step_roots,
    max_frame_bytes,
    max_opening_bytes,
    opened_step,
)
from protocol.rows import ProvenRows
from protocol.task import Precision
from tests.protocol.samples import LAYOUT, SPEC, flipped, gradients, make_row, with_recipe

START = initial_weights(LAYOUT, 1)
BLOCKS = [0, 2, 5]
BATCH = ProvenRows((make_row(0, SPEC.data.longest_row),) * 4, bytes(4 * 7 * 32))


class Run:
    """A committed training run. `tamper` may change a step's weights and gradient in place."""

    def __init__(self, spec=SPEC, tamper=lambda step, weights, gradient: None):
        self.spec, self.grid = spec, Grid(spec)
        self.roots, self.blocks, self.steps = [], [], []
        fold, precision = Fold(spec.recipe, 0, START), spec.recipe.precision
        for step, gradient in enumerate(gradients(spec.steps, LAYOUT.size)):
            tamper(step, fold.weights, gradient)
            entry = to_entry(gradient, precision)
            self._commit(fold.weights, entry)
            with np.errstate(invalid="ignore"):
                fold.apply(from_entry(entry, precision))
        self.end = fold.weights

    def _commit(self, weights, entry):
        hashes = self.grid.weight_hashes(weights)
        tree = MerkleTree.whole(self.grid.leaves(hashes, entry))
        opened = np.frombuffer(entry, f"V{self.grid.width}")[self.grid.coordinates(BLOCKS)]
        opened_hashes = b"".join(hashes[block] for block in BLOCKS)
        self.roots.append(tree.root)
        self.blocks.append(BlockOpening(opened_hashes, opened.tobytes(), tree.prove(BLOCKS)))
        self.steps.append(StepOpening(to_entry(weights, self.spec.recipe.precision), entry, BATCH))

    def check_blocks(self):
        check_blocks(self.spec, BLOCKS, START, self.end, self.roots, self.blocks)

    def open_step(self, step):
        return opened_step(self.spec, step, self.roots[step], self.steps[step], START)


def setting(at_step, what, value):
    def tamper(step, weights, gradient):
        if step == at_step:
            gradient[:] = 0
            {"weight": weights, "gradient": gradient}[what][130] = value

    return tamper


@pytest.mark.parametrize("precision", Precision)
def test_honest_work_passes_and_fits_the_size_limits(precision):
    run = Run(with_recipe(precision=precision))
    run.check_blocks()
    for step in range(SPEC.steps):
        weights, gradient = run.open_step(step)
        assert to_entry(weights, precision) == run.steps[step].weights
        assert to_entry(gradient, precision) == run.steps[step].entry

    header = OpeningHeader(b"".join(run.roots), bytes(4 * SPEC.data.rows), BATCH)
    sizes = [len(encode(each)) for each in (header, *run.blocks, *run.steps[:3])]
    assert max(sizes) <= max_frame_bytes(run.spec)
    assert sum(sizes) + 8 * len(sizes) <= max_opening_bytes(run.spec)


def test_a_header_must_list_the_committed_steps():
    roots = Run().roots
    joined, root = b"".join(roots), log_root(roots)
    assert committed_step_roots(OpeningHeader(joined, b""), 20, root) == roots
    for data, steps_done in [(flipped(joined, 99), 20), (joined, 19), (joined[:-32], 19)]:
        with pytest.raises(PeerError, match="not the committed one"):
            committed_step_roots(OpeningHeader(data, b""), steps_done, root)


def test_an_adapter_one_bit_off_the_fold_is_a_forgery():
    run = Run()
    run.end.view(np.uint32)[-1] ^= 1
    with pytest.raises(ForgeryError, match="adapter does not follow"):
        run.check_blocks()


def test_weights_swapped_midway_are_a_forgery():
    with pytest.raises(ForgeryError, match="weights at step 8 do not follow"):
        Run(tamper=setting(7, "weight", 0.01)).check_blocks()


def test_a_gradient_may_pass_the_clip_norm_by_a_rounding_margin_only():
    Run(tamper=setting(7, "gradient", 1.01 - 2**-15)).check_blocks()
    with pytest.raises(ForgeryError, match="step 8 is not clipped"):
        Run(tamper=setting(7, "gradient", 1.01 + 2**-15)).check_blocks()


def test_rounding_a_denormal_exact_gradient_up_is_no_forgery():
    clip_norm = 0.6 * 2.0**-133  # The log rounds it to 2^-133.
    spec = with_recipe(precision=Precision.EXACT, clip_norm=clip_norm)

    def only(value):
        def tamper(step, weights, gradient):
            gradient[:] = 0
            gradient[130] = value

        return tamper

    Run(spec, only(clip_norm)).check_blocks()
    with pytest.raises(ForgeryError, match="not clipped"):
        Run(spec, only(1e-30)).check_blocks()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_a_forgery(value):
    run = Run(tamper=setting(7, "gradient", value))
    with pytest.raises(ForgeryError, match="not clipped"):
        run.check_blocks()
    with pytest.raises(ForgeryError, match="cannot reach"):
        run.open_step(7)


@pytest.mark.parametrize("field", ["weight_hashes", "entry", "proof"])
@pytest.mark.parametrize("damage", [lambda data: flipped(data, 5), lambda data: data[:-1]])
def test_blocks_other_than_the_committed_ones_prove_no_forgery(field, damage):
    run = Run()
    run.blocks[4] = replace(run.blocks[4], **{field: damage(getattr(run.blocks[4], field))})
    with pytest.raises(PeerError):
        run.check_blocks()


def test_an_opening_that_stops_early_proves_no_forgery():
    run = Run()
    run.blocks.pop()
    with pytest.raises(PeerError, match="no blocks were opened at step 20"):
        run.check_blocks()


@pytest.mark.parametrize("field", ["weights", "entry"])
@pytest.mark.parametrize("damage", [lambda data: flipped(data, 5), lambda data: data[:-1]])
def test_a_step_other_than_the_committed_one_proves_no_forgery(field, damage):
    run = Run()
    run.steps[0] = replace(run.steps[0], **{field: damage(getattr(run.steps[0], field))})
    with pytest.raises(PeerError, match="step 1"):
        run.open_step(0)


@pytest.mark.parametrize("precision", Precision)
def test_rounding_alone_puts_no_weight_out_of_reach(precision):
    run = Run(with_recipe(precision=precision, learning_rate=1e-9))
    weights, _ = run.open_step(1)
    assert np.abs(weights - START).max() > 1e-7


def test_another_start_is_a_forgery():
    with pytest.raises(ForgeryError, match="did not begin at the start adapter"):
        Run(tamper=setting(0, "weight", 0.01)).open_step(0)


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("value", [5, np.nan, np.inf])
def test_a_weight_beyond_the_folds_reach_is_a_forgery(value, precision):
    with pytest.raises(ForgeryError, match="cannot reach"):
        Run(with_recipe(precision=precision), setting(7, "weight", value)).open_step(7)


@pytest.mark.parametrize(("beta1", "beta2"), [(0.0, 0.5), (0.7, 0.5), (0.9, 0.999), (0.99, 0.5)])
def test_the_gradients_that_move_a_weight_furthest_stay_within_reach(beta1, beta2):
    def growing(step, weights, gradient):
        gradient[:] = 1e-2 * (max(beta1, 0.25) / beta2) ** (SPEC.steps - step) / 2**20

    run = Run(with_recipe(beta1=beta1, beta2=beta2, learning_rate=1.0, epsilon=1e-12), growing)
    assert np.abs(run.open_step(19)[0]).max() > 1
