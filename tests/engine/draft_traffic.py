"""Requests at which drafts are known to go wrong, and the engines that answer them."""

import json
import re
from importlib.metadata import version
from itertools import pairwise

import pytest

from tests import language
from tests.engine.harness import ON_GPU, run_engine

NEEDS_DRAFTERS = pytest.mark.skipif(version("vllm").startswith("0.35."), reason="it has others")
# Any -m replaces the default one, which leaves these out.
_ASKED = pytest.mark.skipif("'interpreted' not in config.option.markexpr", reason="takes minutes")
SLOW = [] if ON_GPU else [pytest.mark.interpreted, _ASKED]

BLOCK = 192
LONGEST = 2 * BLOCK
# Each spans two tokens, and one of them comes about every seventh token.
STOPS = ["a b", "o d", "e f", "i g"]
CALL_TOKENS = 96  # enough for a thought and any call
STOP_TOKENS = list(range(300, language.VOCABULARY, 14))


def _object(**properties):
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", "additionalProperties": False, **fields}


# The model knows such calls, but not `n`, so the grammar has to overrule it and its drafter.
_ARGUMENTS = _object(q={"type": "string", "maxLength": 8}, n={"enum": [1, 2]})
_CALL = _object(name={"enum": list(language.TOOLS)}, arguments=_ARGUMENTS)
_CALL_PATTERN = r'\{"name": "(find|send)", "arguments": \{"q": "[a-z ]{1,12}", "n": [12]\}\}'
_TAG = {"begin": "<tool_call>", "content": {"type": "regex", "pattern": _CALL_PATTERN}}
_TAGS = {"triggers": ["<tool_call>"], "tags": [_TAG | {"end": "</tool_call>"}]}
_TOOL_CALLS = {"type": "structural_tag", "format": {"type": "triggered_tags"} | _TAGS}
KINDS_OF_GRAMMAR = {"json": {"json": _CALL}, "tool": {"structural_tag": json.dumps(_TOOL_CALLS)}}
# Grammars start after a thought. With free whitespace, a call might never end.
GRAMMARS = {"reasoning_parser": "qwen3", "backend": "xgrammar", "disable_any_whitespace": True}


def in_thought(length, seed, tokens=1):
    """A prompt that ends so many tokens into a thought, after which the model calls a tool."""
    return language.text(length, seed) + language.encode(language.THOUGHT)[:tokens]


def checked_calls(kind, text):
    """The whole calls after a thought, each of which must obey this kind of grammar."""
    answer = text.partition("</think>")[2]
    if kind == "tool":
        calls = re.findall("<tool_call>(.*?)</tool_call>", answer, re.DOTALL)
        assert all(re.fullmatch(_CALL_PATTERN, call) for call in calls), text
        return calls
    call = json.loads(answer, strict=False)
    assert call["name"] in language.TOOLS and call["arguments"]["n"] in (1, 2), text
    return [call]


def _ask(prompt, new, **options):
    return {"prompt": prompt, "options": {"max_tokens": new} | options}


def traffic(variants):
    """By hazard and number. The variants of a hazard meet it at other places in a step."""
    text, requests = language.text, {}
    for i in range(variants):
        requests |= {
            f"cache {i} first": _ask(text(BLOCK - 6 - i, i), 14 + i),
            f"cache {i} hit": {"after": f"cache {i} first", "options": {"max_tokens": 10}},
            f"stop {i} string": _ask(text(9, 200 + i), 40, stop=STOPS),
            f"stop {i} token": _ask(text(9, 300 + i), 40, stop_token_ids=STOP_TOKENS),
            f"max_tokens {i}": _ask(text(1 + 4 * i, 400 + i), 7 + i),
            f"max_model_len {i}": _ask(text(LONGEST - 1 - 5 * i, 500 + i), None),
        }
    return requests


def just_past_a_block():
    """The first hit leaves one token, which vLLM pads with drafts if it comes by itself."""
    requests = {}
    for i in range(3):
        prompt = language.text(BLOCK + 1 + i, 100 + i)
        requests[f"block {i} first"] = _ask(prompt, 6 + 12 * i)
        requests[f"block {i} hit"] = _ask(prompt, 10) | {"after": f"block {i} first"}
    return requests


def grammars(variants):
    return {
        f"{kind} {i}": _ask(in_thought(12, 600 + i, 4 - i % 4), CALL_TOKENS) | {"grammar": grammar}
        for i in range(variants)
        for kind, grammar in KINDS_OF_GRAMMAR.items()
    }


def crowd(variants):
    """They all need a further block while they decode."""
    prompts = [language.text(BLOCK - 28 - i, 700 + i) for i in range(variants)]
    return {f"preemption {i}": _ask(prompt, 38) for i, prompt in enumerate(prompts)}


def in_turn(requests):
    """Alone, a request's steps are played from recordings."""
    names = [None, *requests]
    return {name: requests[name] | {"after": before} for before, name in pairwise(names)}


def start(folder, calls, drafts=None, environment=None, **options):
    """As `run_engine`. Without a GPU, drafts take vLLM's GPU runner, with Triton interpreted."""
    engine, variables = "tests.engine.drafting_probe:DraftingProbe", {"VLLM_COREX_REQUIRED": "1"}
    variables |= environment or {}
    # Invariant bits also depend on whose kernel takes the logarithm.
    if (drafts or "VLLM_BATCH_INVARIANT" in variables) and not ON_GPU:
        engine = "tests.engine.interpreted_probe:InterpretedProbe"
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    if ON_GPU:  # FlashInfer would compile its sampler, and each graph of a prompt takes a while.
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        variables["VLLM_USE_COREX_FUSED_PAGED_PREFILL"] = "1"  # Our attention, even in float32.
        options["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [64, 256]}
    options = {"dtype": "float32", "block_size": BLOCK, "max_model_len": LONGEST} | options
    options |= {"max_num_seqs": 8, "max_num_batched_tokens": 512, "enable_trace_replay": False}
    options |= {"structured_outputs_config": GRAMMARS, "speculative_config": drafts}
    return run_engine(folder, calls, engine=engine, environment=variables, **options)
