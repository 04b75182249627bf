"""Starts `vllm serve` on our layers, and asks it for completions as a client does."""

import json
import os
import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from model_patches.tools.compare.server import free_port, launched, serve
from tests.engine.harness import ENVIRONMENT, FUSED_OPS, INVARIANT_OPS, MODEST

COMPLETIONS = "/v1/completions"
_DEFAULTS = {"temperature": 0, "ignore_eos": True}
_WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def _argument(name, value):
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    return f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _command(environment, options):
    options = MODEST | {"worker_extension_cls": "tests.engine.worker_probe.WorkerProbe"} | options
    arguments = [_argument(name, value) for name, value in options.items()]
    return arguments, ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"} | (environment or {})


def paths_of_ranks(server):
    with tempfile.TemporaryDirectory() as reports:
        server.post("/collective_rpc", {"method": "write_paths_taken", "args": [reports]})
        return [set(json.loads(file.read_text())) for file in Path(reports).iterdir()]


@contextmanager
def serve_on_two_nodes(folder, environment=None, **options):
    """Both are this machine. NCCL lets two ranks share a GPU if it takes them for two hosts."""
    apart = dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], "1")
    apart |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    options |= {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    options |= {"data_parallel_rpc_port": free_port(), "disable_custom_all_reduce": True}
    first, second = (apart | (environment or {}) | {"NCCL_HOSTID": name} for name in "ab")
    other = _command(second, options | {"node_rank": 1, "headless": True})
    with launched(folder, *other) as (headless, _):
        try:
            with serve_our_layers(folder, first, api_server_count=1, **options) as server:
                yield server
        finally:
            print(headless.log())  # pytest shows it if the test fails.


@contextmanager
def serve_our_layers(folder, environment=None, **options):
    """On leaving, asserts that the workers ran our ops."""
    arguments, variables = _command(environment, options)
    with serve(folder, arguments, variables) as server:
        server = server._replace(timeout=300)
        yield server
        ran = {re.sub(r" \[.*", "", name) for rank in paths_of_ranks(server) for name in rank}
    is_invariant = (os.environ | variables).get("VLLM_BATCH_INVARIANT") == "1"
    expected = INVARIANT_OPS if is_invariant else FUSED_OPS | {"corex.gdn_prefill"}
    if "attention_backend" in options:
        expected = expected - {"corex.attention_prefill"}
    has_experts = "num_experts" in Path(folder, "config.json").read_text()
    assert ran >= {op for op in expected if has_experts or "moe" not in op}


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    alternatives: list = field(default_factory=list)  # for each token, log-probabilities by id
    finish_reason: str | None = None
    chunks: int = 0

    def extend(self, part):
        self.tokens += part["token_ids"]
        self.text += part["text"]
        self.finish_reason = part.get("finish_reason")
        self.chunks += 1
        if scores := part.get("logprobs"):
            self.logprobs += scores["token_logprobs"]
            self.alternatives += [
                {int(name.removeprefix("token_id:")): value for name, value in top.items()}
                for top in scores["top_logprobs"]
            ]


def request_body(prompt, **options):
    return _DEFAULTS | _WITH_IDS | {"prompt": prompt} | options


def complete(server, prompt, *, stream=False, **options):
    """The `n` choices, whether they came whole or in chunks. Greedy unless told otherwise."""
    body = request_body(prompt, **options)
    if stream:
        with server.stream(COMPLETIONS, body) as chunks:
            replies = list(chunks)
    else:
        replies = [server.post(COMPLETIONS, body)]
    choices = [Choice() for _ in range(options.get("n", 1))]
    for reply in replies:
        for part in reply["choices"]:
            choices[part["index"]].extend(part)
    return choices
