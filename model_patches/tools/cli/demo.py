"""`corex-ops demo`: serve a model with the plugin, chat with it, and check the answer."""

import argparse
import statistics
import time

from model_patches.tools.cli import arguments
from model_patches.tools.compare.process import plugin_report, run_side
from model_patches.tools.compare.server import serve
from model_patches.tools.errors import progress

_QUESTION = "Why is the sky blue?"
_NEW = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default="tiny", help="a checkpoint; default: small random weights"
    )


def run(args: argparse.Namespace) -> int:
    required = arguments.require_our_layers()
    is_random = arguments.is_size(args.model)
    # On a GPU the tuned kernels take half precision. Elsewhere, show how close float32 comes.
    dtype = "float32" if is_random and not arguments.has_gpu() else "auto"
    with arguments.model_folder(args.model, None) as folder:
        if is_random:
            print("This model has random weights, so its answer is gibberish. For a real one:")
            print("  make demo MODEL=<checkpoint>\n", flush=True)
        options = ["--dtype", dtype, "--max-model-len", "2048", "--max-num-seqs", "16"]
        progress(f"Starting: vllm serve {folder} {' '.join(options)}")
        with serve(folder, options, required) as server:
            print(f"\n{plugin_report(server.log())}\n", flush=True)
            request = {
                "messages": [{"role": "user", "content": _QUESTION}],
                "temperature": 0,
                "max_tokens": _NEW,
                "ignore_eos": True,
            }
            scored = request | {"logprobs": True, "return_token_ids": True}
            reply = server.post("/v1/chat/completions", scored)
            start = time.perf_counter()
            server.post("/v1/chat/completions", request)
            seconds = time.perf_counter() - start

        (choice,) = reply["choices"]
        print(f"POST /v1/chat/completions\n  user: {_QUESTION}")
        print(f"  assistant: {choice['message']['content']!r}\n", flush=True)
        progress("Scoring the same answer with transformers")
        sequence = reply["prompt_token_ids"] + choice["token_ids"]
        call = ("score", {"sequences": [sequence], "new": _NEW})
        ((truth,),) = run_side("transformers", folder, {"dtype": dtype}, [call]).results

    ours = [token["logprob"] for token in choice["logprobs"]["content"]]
    errors = [abs(a - b) for a, b in zip(ours, truth[-_NEW:], strict=True)]
    mean = statistics.fmean(errors)
    print(
        f"\nAgreement with transformers: log-probabilities differ by {mean:.1e} "
        f"on average and {max(errors):.1e} at most, over {_NEW} tokens"
    )
    print(f"Speed: {_NEW / seconds:.0f} tokens a second, for one request")
    return 0
