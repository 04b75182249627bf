"""Starts `vllm serve` on our layers, and asks it for completions as a client does."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

from model_patches.compare.process import plugin_report
from model_patches.compare.server import serve
from tests.engine.harness import ENVIRONMENT, FUSED_OPS, INVARIANT_OPS, MODEST

COMPLETIONS = "/v1/completions"
_DEFAULTS = {"temperature": 0, "ignore_eos": True}
_WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def _argument(name, value):
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    return f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


@contextmanager
def serve_our_layers(folder, environment=None, **options):
    """In strict mode a path of the table either runs or fails the request."""
    arguments = [_argument(name, value) for name, value in (MODEST | options).items()]
    with serve(folder, arguments, ENVIRONMENT | (environment or {})) as server:
        table = plugin_report(server.log())
        expected = INVARIANT_OPS if "invariant" in table else FUSED_OPS | {"corex.gdn_prefill"}
        assert all(op in table for op in expected), table
        yield server._replace(timeout=300)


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
