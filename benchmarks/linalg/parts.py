"""Linear algebra's parts of the benchmark command, and their options."""

import argparse
from pathlib import Path

from benchmarks.linalg import factor_sweep, factors, fit, programs, stages, sweep, table
from benchmarks.linalg.rows import SYNTAX, Row

PARTS = {
    "eigh": table.run,
    "eigh-dtypes": table.run_dtypes,
    "eigh-large": table.run_large,
    "eigh-sweep": sweep.run,
    "eigh-stages": stages.run,
    "eigh-fit": fit.run,
    "qr": factors.run_qr,
    "svd": factors.run_svd,
    "polar": factors.run_polar,
    "qr-svd-sweep": factor_sweep.run,
    "tree-eigh": programs.run_trees,
    "accelerate": programs.run_accelerate,
    "matrix-function": programs.run_matrix_function,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("eigh, eigh-dtypes, eigh-large and eigh-stages")
    group.add_argument(
        "--rows", nargs="+", type=_row, metavar="ROW", help=f"measure only these, each {SYNTAX}"
    )
    group = parser.add_argument_group("eigh-sweep and qr-svd-sweep")
    group.add_argument("--sizes", nargs="+", type=_positive, metavar="N", help="measure only these")
    group.add_argument("--plot", type=Path, metavar="FILE", help="save a plot; needs matplotlib")


def _row(text: str) -> Row:
    try:
        return Row.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"n is {text!r}, expected a positive integer")
    return int(text)
