import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from tests.encoder_decoder.cases import FIXTURES
from tests.transcription.cases import RATE, speech

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, which has already paid for importing transformers."""

    def run(name, *argv):
        monkeypatch.setattr(sys, "argv", [name, *map(str, argv)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.download
def test_translate(run):
    texts = ["translate English to German: Thank you.", "translate English to French: I am tired."]
    assert run("translate.py", *texts).splitlines() == ["Vielen Dank.", "Je suis fatigué."]


@pytest.mark.download
def test_transcribe_a_stereo_recording_at_another_rate(run, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    sound = resample_poly(soundfile.read(FIXTURES / "morning.flac")[0], 441, 160)
    soundfile.write(tmp_path / "a b.wav", np.stack([0 * sound, sound], axis=1), 44100)
    assert run("transcribe.py", tmp_path / "a b.wav").splitlines() == ["Good morning."]


@pytest.mark.download
def test_subtitles_skip_noise_and_silence_and_keep_words_at_a_windows_edge(run, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    words = soundfile.read(FIXTURES / "weather.flac")[0]
    sound = 1e-3 * np.random.default_rng(0).standard_normal(130 * RATE)
    sound[100 * RATE :] = 0
    sound[30 * RATE : 73 * RATE] += speech(43)
    assert 28 + len(words) / RATE > 30
    soundfile.write(tmp_path / "a.wav", sound, RATE)
    said = run("transcribe.py", tmp_path / "a.wav", "--beams", 1, "--srt", tmp_path / "a.srt")
    assert said.count("cold today, so we will stay at home") == 2
    cues = re.findall(
        r"(\d+)\n00:(\d\d):(\d\d),\d{3} --> 00:(\d\d):(\d\d),\d{3}\n(.+)\n\n",
        (tmp_path / "a.srt").read_text(),
    )
    assert [(int(cue[0]), cue[-1]) for cue in cues] == list(enumerate(said.splitlines(), 1))
    times = [60 * int(cue[i]) + int(cue[i + 1]) for cue in cues for i in (1, 3)]
    assert times == sorted(times)
    assert all(30 <= start < 73 for start in times[::2])


@pytest.mark.slow
@pytest.mark.download
def test_finetune_lora_lowers_the_loss_and_reloads_in_a_new_process(run, tmp_path):
    # Only the first layer of each stack, which compiles several times sooner.
    name = "google/flan-t5-small"
    for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / file).symlink_to(hf_hub_download(name, file))
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    config |= {"num_layers": 1, "num_decoder_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    output = run("finetune_lora.py", "--model", tmp_path, "--steps", 20, "--save", tmp_path / "a")
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < 0.7 * first
    before, after = re.findall(r"^(?:before|after): (\d+ of 32 right.*)", output, re.MULTILINE)
    assert before != after
    again = [EXAMPLES / "finetune_lora.py", "--model", tmp_path / "a", "--steps", "0"]
    assert subprocess.check_output([sys.executable, *again], text=True) == f"before: {after}\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["translate.py", "text", "--model", "./absent"], "there is no folder ./absent"),
        (["transcribe.py", "absent.wav"], "No such file or directory: 'absent.wav'"),
        (["transcribe.py", __file__], "Format not recognised"),
        (["transcribe.py", __file__, "--srt", __file__], "--srt is the recording itself"),
        (["transcribe.py", __file__, "--srt", "absent/a.srt"], "directory: 'absent/a.srt'"),
    ],
)
def test_a_bad_argument_ends_in_a_message(run, capsys, argv, message):
    pytest.importorskip("soundfile")
    with pytest.raises(SystemExit):
        run(*argv)
    assert message in capsys.readouterr().err.splitlines()[-1]
