"""The constants and test vectors in docs/exact.md are those of the reference."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from protocol.exact import ARITHMETIC, arithmetic, frozen, step
from protocol.exact.architecture import architecture_of_config
from protocol.exact.vectors import KNOWN_STEPS
from tests.protocol.exact.samples import reference_of

PAGE = (Path(__file__).parents[3] / "docs/exact.md").read_text()


def rows_under(header):
    tables = [each for each in PAGE.split("\n\n") if each.startswith(header)]
    lines = [line for table in tables for line in table.splitlines()[2:]]
    assert lines
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def numbers(text, dtype=np.float32):
    if text.startswith("H"):
        return (1 / np.arange(1, int(text[1:]) + 1))[None].astype(dtype)
    return np.array([[float(x) for x in row.split()] for row in text.split(";")], dtype)


def written(*arrays):
    def words(values):
        if values.dtype.kind == "i":
            return " ".join(map(str, values.ravel()))
        return values.astype(f">f{values.itemsize}").tobytes().hex(" ", values.itemsize)

    return "; ".join(words(np.asarray(each)) for each in arrays)


def rounding(function, text):
    integers, scales, _ = function(numbers(text))
    return scales, integers[..., :4].astype(int)


def freezing(text):
    ((rows, integers, columns),) = frozen.freeze([numbers(text)])
    return rows, columns, integers


def rotary(text):
    config = {**KNOWN_STEPS[0].config, "head_dim": 8, "max_position_embeddings": 4096}
    config["rope_parameters"] = json.loads(text)
    tables = architecture_of_config(config, has_output_layer=True).rotary.tables(100_001)
    return [each[-1] for each in tables]


OPERATIONS = {
    "exp": lambda text: [arithmetic.exp(numbers(text))],
    "log": lambda text: [arithmetic.log(numbers(text, np.float64))],
    "total": lambda text: [arithmetic.total(numbers(text))],
    "round_features": partial(rounding, arithmetic.round_features),
    "round_tokens": partial(rounding, arithmetic.round_tokens),
    "freeze": freezing,
    "rotary": rotary,
}


def test_the_page_names_the_arithmetic():
    assert f"`{ARITHMETIC}`" in PAGE


def test_the_constants_have_the_pages_bits():
    constants = vars(arithmetic) | vars(frozen) | vars(step)
    for name, _, bits in rows_under("| Constant |"):
        assert written(constants[name]) == bits, name


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_gives_the_pages_results(operation):
    cases = {
        given: result for name, given, result in rows_under("| Operation |") if name == operation
    }
    assert cases
    assert {given: written(*OPERATIONS[operation](given)) for given in cases} == cases


def test_the_page_describes_each_whole_step():
    def described(known):
        family, *sizes = list(known.config.values())[:8]
        lengths = ", ".join(map(str, known.lengths))
        return [known.name, family, ", ".join(map(str, sizes)), str(known.rank), lengths]

    assert [row[:5] for row in rows_under("| Name | Family |")] == list(map(described, KNOWN_STEPS))


def test_the_page_has_each_whole_steps_results():
    def results(known):
        loss = sum(reference_of(known).row_losses(known.rows))
        return [known.name, str(known.labels), str(loss), known.expected]

    assert rows_under("| Name | Labels |") == list(map(results, KNOWN_STEPS))
