"""The encoder-decoder's parts of the benchmark command, and their options."""

import argparse

from benchmarks.encoder_decoder import long_form, lora, table
from benchmarks.encoder_decoder.workloads import WORKLOADS

PARTS = {"generate": table.run, "lora": lora.run, "transcribe": long_form.run}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generate")
    group.add_argument("--models", nargs="+", choices=WORKLOADS, help="measure only these")
    group = parser.add_argument_group("transcribe")
    group.add_argument("--checkpoint", default="openai/whisper-tiny", help="a Hub name or a folder")
    group.add_argument("--minutes", nargs="+", type=int, default=[6, 60], help="of each recording")
