"""Compile the contracts into the artifacts that ship. Run with `make contracts`."""

import json
from pathlib import Path

import vyper
from vyper.compiler.input_bundle import FilesystemInputBundle

from contracts.artifact import ARTIFACTS, NAMES, V2_NAMES

SOURCES = Path(__file__).parent / "src"


def compile_contract(name: str) -> str:
    """Compile a contract, and return the text of its artifact."""
    bundle = FilesystemInputBundle([SOURCES])
    output = vyper.compile_from_file_input(
        bundle.load_file(f"{name}.vy"), input_bundle=bundle, output_formats=["abi", "bytecode"]
    )
    return json.dumps({"compiler": f"vyper {vyper.__version__}", **output}, indent=1) + "\n"


if __name__ == "__main__":
    for contract in NAMES + V2_NAMES:
        (ARTIFACTS / f"{contract}.json").write_text(compile_contract(contract))
