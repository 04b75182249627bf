"""Decode steps that reuse the host's work on the last one give the bits of steps that do not."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.compare.process import plugin_report
from tests.engine.harness import BATCH_PROBE, IMAGE_PROMPT, run_engine, sequences, write_image
from tests.engine.variants import write_adapter, write_drafter

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

# The answers cross the ends of blocks, each at its own step.
PROMPTS, NEW = sequences(5, 130, 333), 700
(FORCED,) = sequences(NEW, seed=1)
ANSWERS = [("answers", {"prompts": batch, "new": NEW}) for batch in (PROMPTS, PROMPTS[:1])]
# Each ends at another step, and so changes the batch under a recording.
SAMPLING = [
    {"seed": 1, "max_tokens": 90, "top_k": 20, "top_p": 0.9, "allowed_token_ids": list(range(200))},
    {"seed": 2, "max_tokens": 150, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 0, "max_tokens": 200, "min_tokens": 40, "stop_token_ids": list(range(99))},
]
ANSWERS += [("sampled", {"prompts": PROMPTS, "options": SAMPLING})]
# Shorter than a block, so that the second run finds nothing that the first has offloaded.
SHORT = [("answers", {"prompts": PROMPTS[:2], "new": NEW})]
# The second finds in the cache a state that the first saved while it decoded.
CONTINUED = [
    ("answer", {"prompt": PROMPTS[0], "new": NEW, "forced": FORCED}),
    ("answer", {"prompt": PROMPTS[0] + FORCED, "new": 4}),
]


def crowd(size):
    return [("answers", {"prompts": sequences(*range(3, 3 + size)), "new": 500})]


def drafting(method):
    config = {"method": method, "num_speculative_tokens": 3}
    return {"speculative_config": config, "enable_trace_replay": False}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """For each engine, with the flag on and then off: the answers, and the steps spared work."""
    root = tmp_path_factory.mktemp("steady")

    def write(name, **more):
        config = text_config("tiny")
        return write_random_checkpoint(root / name, config, dtype=torch.bfloat16, **more)

    text = write("text")
    seen = {"prompt": IMAGE_PROMPT, "new": NEW, "image": write_image(root / "image.png")}
    drafter, adapter = write_drafter(text, root / "mtp"), str(write_adapter(text, root)[0])
    adapted = [
        ("answers", {"prompts": PROMPTS, "new": NEW, "adapters": [adapter, None, adapter]}),
        *ANSWERS[1:2],
    ]
    engines = {
        "plain": (text, ANSWERS + CONTINUED, {}),
        "mtp": (drafter, ANSWERS, drafting("mtp")),
        "crowd": (text, crowd(40), {"max_num_seqs": 40}),
        "mtp crowd": (drafter, crowd(16), drafting("mtp") | {"max_num_seqs": 16}),
        "ngram": (text, ANSWERS[1:], drafting("ngram")),
        "vision": (write("vision", vision=True), [("answer", seen)], {}),
        "flash": (drafter, ANSWERS, drafting("mtp") | {"attention_backend": "FLASH_ATTN"}),
        "triton": (text, ANSWERS, {"attention_backend": "TRITON_ATTN"}),
        "connector": (drafter, SHORT, drafting("mtp") | {"kv_offloading_size": 48 / 1024}),
        "lora": (text, adapted, {"enable_lora": True, "max_lora_rank": 8, "ordered_lora": True}),
    }

    def start(folder, calls, options):
        both = []
        for is_on in (True, False):
            both += [
                ("set_flags", {"values": {"_USE_COREX_STEADY_STEPS": is_on}}),
                *calls,
                ("paths_taken", {}),
            ]
        options = {"max_num_seqs": 4} | options
        results, _, log = run_engine(folder, both, engine=BATCH_PROBE, **options)
        halves = results[1 : len(both) // 2], results[len(both) // 2 + 1 :]
        unplayed = re.findall(r"corex-ops: (.*) is not played from a recording", log)
        assert set(unplayed) <= {"sampling"}, plugin_report(log)
        return [
            (answers, Counter({step: n for step, path, n in taken if path in ("reused", "played")}))
            for *answers, (taken,) in halves
        ]

    chosen = {
        item.callspec.params["engine"]
        for item in request.session.items
        if item.module is request.module
    }
    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(start, *engines[name]) for name in chosen}


@pytest.mark.parametrize(
    "engine", ["plain", "mtp", "vision", "flash", "triton", "connector", "crowd", "mtp crowd"]
)
def test_the_same_bits(runs, engine):
    (answers, spared), (expected, never) = runs[engine].result()
    assert spared["runner's state"] > 0 and not never
    assert spared["step's preparation"] > 100 and spared["step's sampling"] > 100
    assert answers == expected


@pytest.mark.parametrize("engine", ["ngram", "lora"])
def test_the_same_bits_where_the_host_samples(runs, engine):
    (answers, spared), (expected, _) = runs[engine].result()
    assert answers == expected and not spared["step's sampling"]
    assert engine == "ngram" or spared["step's preparation"] > 100


@pytest.mark.parametrize("engine", ["plain"])
def test_a_state_saved_while_decoding_is_found(runs, engine):
    (answers, _), _ = runs[engine].result()
    assert answers[-1]["cached"] > len(PROMPTS[0])
