"""SOAP's parts of the benchmark command, and their options."""

import argparse
from pathlib import Path

from benchmarks.optim import loss, step

PARTS = {"soap-step": step.run, "soap-loss": loss.run}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("soap-loss")
    group.add_argument("--text", type=Path, metavar="FILE", help="the text to learn, as bytes")
    group.add_argument("--seconds", type=float, default=5, help="of training in each run")
    group.add_argument("--loss-plot", type=Path, metavar="FILE", help="needs matplotlib")
