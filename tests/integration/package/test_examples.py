"""The examples. test_launchers.py has the training script and the Slurm script."""

import re
import runpy
import sys

import pytest
import torch

from support.programs import ROOT, unavailable
from support.ranks import outcomes, run

pytestmark = pytest.mark.shm


def first_ranks_output(name, size, *arguments):
    def main(rank):
        sys.argv = [name, *map(str, arguments)]
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        sys.stdout.flush()

    found = outcomes(size, main, env=lambda rank: {"MESHCORE_TIMEOUT": 200}, deadline=250)
    assert [outcome.error for outcome in found] == [None] * size
    return found[0].log


def test_collectives():
    expected = "mean over dp: 1.0; along tp: [0.0, 1.0]; before me: 2.0"
    assert expected in first_ranks_output("collectives.py", 4)


def test_experts():
    output = first_ranks_output("experts.py", 8)
    assert "tokens [0.0, 1.0, 2.0, 3.0], loss 24.0" in output
    assert "share a communicator: True" in output


@pytest.mark.services
def test_fine_tuning_distilgpt2(tmp_path):
    import huggingface_hub

    name, text = "distilbert/distilgpt2", "A mesh of ranks keeps each group in step. " * 5
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        unavailable(f"cannot download {name}: {error}")
    (tmp_path / "text").write_text(text)
    arguments = tmp_path / "text", "--steps", 2, "--output", tmp_path / "tuned"
    assert len(re.findall(r"loss \d", first_ranks_output("finetune.py", 2, *arguments))) == 2

    def losses(rank):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokens = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "tuned")(text).input_ids])
        models = map(AutoModelForCausalLM.from_pretrained, (name, tmp_path / "tuned"))
        return [model(input_ids=tokens, labels=tokens).loss.item() for model in models]

    ((before, after),) = run(1, losses)
    assert after < 0.8 * before
