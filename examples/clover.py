"""Answers a prompt with a Clover checkpoint, and shows each block filling in, pass by pass."""

import argparse
import os
from collections.abc import Callable
from typing import Any

# Otherwise transformers warns that PyTorch is missing, and nothing here needs it.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import jax
import numpy as np
from transformers import PreTrainedTokenizerFast

from jax_ops import nn

type Decode = Callable[[list[int]], str]


def read_prompt(args: argparse.Namespace) -> tuple[list[int], Decode]:
    if args.ids:
        return [int(word) for word in args.prompt.split()], lambda ids: " ".join(map(str, ids))
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the tokenizer of {args.model}; see --ids. {error}") from None
    text = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template), tokenizer.decode


def show(tokens: list[int], passes: np.ndarray, decode: Decode) -> None:
    pieces = [decode([token]).strip().replace("\n", " ") or "·" for token in tokens]
    for count in np.unique(passes):
        line = (p if n <= count else "_" * len(p) for p, n in zip(pieces, passes, strict=True))
        print(f"pass {count:2}  {' '.join(line)}")
    print(flush=True)


def answer(args: argparse.Namespace) -> None:
    prompt, decode = read_prompt(args)
    mesh = jax.make_mesh((jax.device_count(),), ("model",)) if jax.device_count() > 1 else None
    model = nn.load_pretrained(args.model, dtype=args.dtype, mesh=mesh)
    if not isinstance(model, nn.BlockDiffusionModel):
        raise ValueError(f"{args.model} is not a Clover checkpoint")
    settings: dict[str, Any] = {"max_new_tokens": args.max_new_tokens}
    if args.temperature:
        settings |= {"do_sample": True, "temperature": args.temperature}
    response: list[int] = []
    for block in model.stream(np.array([prompt], int), key=jax.random.key(args.seed), **settings):
        length = int(block.lengths[0])
        response += (tokens := block.tokens[0, :length].tolist())
        show(tokens, np.asarray(block.passes[0, :length]), decode)
    print(decode(response))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub name or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--ids", action="store_true", help="read and print token ids, not text")
    parser.add_argument("--max-new-tokens", type=int, default=1024)
    parser.add_argument("--temperature", type=float, help="sample at this temperature")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    try:
        answer(parser.parse_args())
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
