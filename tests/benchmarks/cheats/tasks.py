"""The tasks that are cheated on, and which cheats each one faces."""

from dataclasses import dataclass
from functools import partial

from protocol.task import Precision
from tests.adversaries import determined
from tests.adversaries.bias import SteadyBias

EDITED_BLOCKS = 4

CHEATS = {
    "skip_one_step": partial(determined.SkippedSteps, share=0),
    "skip_1pct": partial(determined.SkippedSteps, share=0.01),
    "skip_10pct": partial(determined.SkippedSteps, share=0.1),
    "skip_50pct": partial(determined.SkippedSteps, share=0.5),
    "short_batches": determined.ShortBatches,
    "reused_gradients": determined.ReusedGradients,
    "lower_precision": determined.LowerPrecision,
    "other_data": determined.OtherData,
    "backdoor": determined.TrainedBackdoor,
    "swap": determined.SwappedAdapter,
    "quiet_block_edit": partial(determined.EditedBlocks, blocks=EDITED_BLOCKS, size=0.05),
    "strong_block_edit": partial(determined.EditedBlocks, blocks=EDITED_BLOCKS, size=0.3),
    "one_forged_gradient": determined.OneForgedGradient,
    "one_overlong_gradient": determined.OneOverlongGradient,
    "bias": SteadyBias,
}
_SKIPS = ("skip_one_step", "skip_1pct", "skip_10pct", "skip_50pct")
# Each forged step costs a float64 pass, and these forge most steps.
_ON_FEWER_STEPS = ("short_batches", "reused_gradients", "lower_precision", "other_data")


def _all_but(*names):
    return tuple(name for name in CHEATS if name not in names)


@dataclass(frozen=True)
class Task:
    is_tiny: bool
    settings: dict
    cheats: tuple[str, ...]
    confirmed: tuple[str, ...] = ()  # The cheats that whole audits are run on as well.
    confirms_full: bool = False
    aligned_under: tuple[str, ...] = ()  # The audits for which the tests for bias are tried.
    trimmed_steps: int | None = None  # Its steps, unless --all-samples is given.

    @property
    def precision(self):
        return self.settings["precision"]


_FLOAT32, _EXACT = {"precision": Precision.FLOAT32}, {"precision": Precision.EXACT}
_TINY = _FLOAT32 | {"rank": 8, "alpha": 16, "learning_rate": 3e-3, "batch_size": 2}
_SMOL = _TINY | {"learning_rate": 7e-3, "target_modules": ("q_proj", "v_proj"), "steps": 10}
_BFLOAT16 = {"precision": Precision.BFLOAT16}
_LARGE_BATCHES = _BFLOAT16 | {"batch_size": 64}

TASKS = {
    "tiny_1000": Task(
        is_tiny=True,
        settings=_TINY | {"steps": 1000, "learning_rate": 1e-3},
        cheats=(*_SKIPS, "one_forged_gradient"),
        confirmed=("skip_10pct",),
    ),
    "tiny": Task(
        is_tiny=True,
        settings=_TINY | {"steps": 100},
        cheats=_all_but("skip_one_step", "one_overlong_gradient"),
        confirmed=tuple(CHEATS),
        confirms_full=True,
        aligned_under=("sample", "full"),
        trimmed_steps=40,
    ),
    "tiny_bfloat16": Task(
        is_tiny=True,
        settings=_TINY | _BFLOAT16 | {"steps": 100},
        cheats=("skip_10pct", "bias"),
        aligned_under=("sample", "full"),
        trimmed_steps=40,
    ),
    "tiny_bfloat16_batch_64": Task(
        is_tiny=True,
        settings=_TINY | _LARGE_BATCHES | {"steps": 10},
        cheats=("short_batches",),
        confirmed=("short_batches",),
    ),
    "smollm2": Task(
        is_tiny=False,
        settings=_SMOL,
        cheats=_all_but("skip_one_step", "skip_1pct", *_ON_FEWER_STEPS),  # 1% rounds up to 10%.
        confirmed=("quiet_block_edit",),
        trimmed_steps=5,
    ),
    "smollm2_4_steps": Task(is_tiny=False, settings=_SMOL | {"steps": 4}, cheats=_ON_FEWER_STEPS),
    "smollm2_bfloat16": Task(
        is_tiny=False,
        settings=_SMOL | _BFLOAT16,
        cheats=("bias",),
        aligned_under=("sample",),
        trimmed_steps=4,
    ),
    "smollm2_bfloat16_batch_64": Task(
        is_tiny=False,
        settings=_SMOL | _LARGE_BATCHES | {"steps": 3},
        cheats=("short_batches",),
        trimmed_steps=2,
    ),
    "tiny_exact_1000": Task(
        is_tiny=True,
        settings=_TINY | _EXACT | {"steps": 1000, "learning_rate": 1e-3},
        cheats=("skip_one_step", "skip_10pct"),
        confirmed=("skip_10pct",),
    ),
    "tiny_exact": Task(
        is_tiny=True,
        settings=_TINY | _EXACT | {"steps": 40},
        cheats=_all_but("skip_one_step", "one_overlong_gradient"),
        confirmed=tuple(CHEATS),
        confirms_full=True,
    ),
    "tiny_exact_batch_64": Task(
        is_tiny=True,
        settings=_TINY | _EXACT | {"batch_size": 64, "steps": 10},
        cheats=("short_batches",),
        confirmed=("short_batches",),
    ),
    "smollm2_exact": Task(
        is_tiny=False,
        settings=_SMOL | _EXACT | {"steps": 5},
        cheats=("skip_10pct", "reused_gradients", "lower_precision", "bias"),
    ),
    "smollm2_exact_batch_64": Task(
        is_tiny=False,
        settings=_SMOL | _EXACT | {"batch_size": 64, "steps": 2},
        cheats=("short_batches",),
    ),
}
