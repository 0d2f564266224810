"""Transcribes or subtitles a WAV, FLAC, Ogg or MP3 file of any length with Whisper."""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

# Otherwise transformers warns that PyTorch is missing, and nothing here needs it.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import numpy as np
import soundfile
from scipy.signal import resample_poly
from tqdm import tqdm
from transformers import AutoProcessor

from jax_ops import nn

RATE = 16_000
FRAMES_PER_SECOND = 100


class Line(NamedTuple):
    start: float
    end: float
    text: str


def read_mono(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"cannot read {path}: {error.error_string}") from None
    if not len(samples):
        raise ValueError(f"{path} holds no sound")
    return resample_poly(samples.mean(axis=1), RATE, own_rate)


def transcribe(args: argparse.Namespace) -> list[Line]:
    sound = read_mono(args.audio)
    model = nn.load_pretrained(args.model, dtype=args.dtype)
    if type(model).__name__ != "Whisper":
        raise ValueError(f"{args.model} is not a Whisper checkpoint")
    is_english_only = not dict(model.generation_settings).get("is_multilingual", True)
    processor = AutoProcessor.from_pretrained(args.model)
    # This pads a recording that is shorter than a window, and leaves a longer one whole.
    features = processor.feature_extractor(
        sound, sampling_rate=RATE, truncation=False, return_tensors="np"
    ).input_features
    seconds = len(sound) / RATE
    with tqdm(total=round(seconds), unit="s", desc="heard") as bar:

        def show(progress: np.ndarray) -> None:
            bar.update(round(min(progress[0, 0] / FRAMES_PER_SECOND, seconds)) - bar.n)

        [segments] = nn.transcribe(
            model,
            features,
            language=None if is_english_only and args.language == "en" else args.language,
            num_beams=args.beams,
            no_speech_threshold=args.silence,
            # Whisper is sure of the words that it invents for silence, so that must not save them.
            logprob_threshold=0.0,
            monitor_progress=show,
        )
    texts = (processor.decode(s.tokens, skip_special_tokens=True) for s in segments)
    return [
        Line(segment.start, min(segment.end, seconds), " ".join(text.split()))
        for segment, text in zip(segments, texts, strict=True)
        if text.strip() and segment.start < seconds
    ]


def as_srt(lines: list[Line]) -> str:
    def clock(seconds: float) -> str:
        whole, millis = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{millis:03}"

    return "".join(
        f"{number}\n{clock(line.start)} --> {clock(line.end)}\n{line.text}\n\n"
        for number, line in enumerate(lines, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--srt", type=Path, help="a file to write subtitles to")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hub name or a folder")
    parser.add_argument("--language", help="a code such as en or de; by default it is detected")
    parser.add_argument("--beams", type=int, default=5)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument(
        "--silence",
        type=float,
        default=0.6,
        help="skips 30 s whose probability of holding no speech is above this; 1 skips nothing",
    )
    args = parser.parse_args()
    try:
        if args.srt:
            if args.srt.exists() and args.srt.samefile(args.audio):
                raise ValueError(f"--srt is the recording itself, {args.audio}")
            # Before listening, so that a file that cannot be written costs no time.
            args.srt.open("a").close()
        lines = transcribe(args)
        for line in lines:
            print(line.text)
        if args.srt:
            args.srt.write_text(as_srt(lines), "utf-8")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
