"""The report, for people."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from model_patches.tables import format_table

Report = dict[str, Any]
_FUNCTIONS_WIDTH = 60


def _machine(report: Report) -> Iterator[str]:
    library = report["library"]
    yield f"\nKernel library: {library['file']}"
    chips = f"CUDA {' '.join(library['cuda_archs'])}" if library["cuda_archs"] else "no GPU"
    yield f"  {library['error'] or f'loaded; built for the CPU and {chips}'}"
    yield format_table(
        [
            (row["device"], row["name"], "no kernels" if row["why_no_kernels"] else "kernels run")
            for row in report["devices"]
        ]
    )


def _vllm(vllm: Report) -> Iterator[str]:
    yield "\nvLLM:" if vllm["imported"] else "\nvLLM: not found"
    copies = [
        ("imported", vllm["imported"]),
        *(("shadowed", copy) for copy in vllm["shadowed"]),
        ("in this directory", vllm["in_working_directory"]),
    ]
    rows = [(role, f"{copy['folder']} ({copy['version']})") for role, copy in copies if copy]
    for point in vllm["entry_points"]:
        state = "found" if point["found"] else "NOT FOUND"
        state += "" if point["allowed"] else ", but not in VLLM_PLUGINS"
        rows.append(("entry point", f"{point['name']} in {point['group']}: {state}"))
    yield format_table(rows)


def _modules(modules: list[Report]) -> Iterator[str]:
    rows = [["module", "self-test", "from vllm", "with the plugin", "functions"]]
    for module in modules:
        tests = ", ".join(f"{device} {result}" for device, result in module["self_test"].items())
        owners = [
            Path(owner).name if owner else "nothing" for owner in module["from_vllm"].values()
        ]
        first, *rest = textwrap.wrap(", ".join(module["functions"]), _FUNCTIONS_WIDTH) or [""]
        rows += [[module["name"], tests, *owners, first], *([""] * 4 + [line] for line in rest)]
    yield "\nModules:"
    yield format_table(rows)


def _flags(flags: list[Report]) -> Iterator[str]:
    rows = []
    for flag in flags:
        value = {True: "on", False: "off", None: "INVALID"}[flag["value"]]
        text = f" ({flag['text']!r})" if flag["source"] == "environment" else ""
        rows.append((flag["variable"], value, flag["source"] + text))
    yield "\nFlags:"
    yield format_table(rows)


def _paths(paths: list[Report]) -> Iterator[str]:
    rows = [("layer", "tokens", "path", "passed over")]
    for layer, of_layer in groupby(paths, lambda row: row["layer"]):
        for (path, passed), run in groupby(of_layer, lambda row: (row["path"], row["passed_over"])):
            first, *rest = [f"{miss['path']}: {miss['reason']}" for miss in passed] or [""]
            rows.append((layer, ", ".join(str(row["tokens"]) for row in run), path, first))
            rows += [("", "", "", line) for line in rest]
    yield format_table(rows)


def _model(model: Report) -> Iterator[str]:
    yield f"\nModel: {model['name']}" + (f", from {model['source']}" if model["source"] else "")
    if model["weight_shapes"]:
        layers = " and ".join(f"{count} {kind}" for kind, count in model["layers"].items())
        yield f"  {layers} layers"
        ranks = "one rank" if model["ranks"] == 1 else f"each of {model['ranks']} ranks"
        packing = f", before {model['quantization']} packs them" if model["quantization"] else ""
        yield f"\nWeights on {ranks}{packing}:"
        yield format_table([(name, str(shape)) for name, shape in model["weight_shapes"].items()])
        yield f"\nPaths on {model['device']}, {model['dtype']}:"
    if model["stays_on_vllm"]:
        yield f"  every layer stays vLLM's own: {'; '.join(model['stays_on_vllm'])}"
    elif model["paths"]:
        yield from _paths(model["paths"])


def _sections(report: Report) -> Iterator[str]:
    subject = "this model" if report["model"] else "Qwen3.5"
    reasons = "; ".join(report["reasons"]) or f"our layers run {subject} on this machine"
    yield f"{report['verdict'].capitalize()}: {reasons}\n"
    yield ", ".join(f"{name} {number or 'absent'}" for name, number in report["versions"].items())
    yield from _machine(report) if report["library"] else ()
    sections: Report = {"vllm": _vllm, "modules": _modules, "flags": _flags, "model": _model}
    for key, section in sections.items():
        yield from section(report[key]) if report[key] else ()
    for finding in report["findings"]:
        yield f"\n{finding['level'].upper()}: {finding['problem']}\n  {finding['remedy']}"
    faults = sum(finding["level"] == "fault" for finding in report["findings"])
    yield "\n" + {0: "No faults.", 1: "1 fault."}.get(faults, f"{faults} faults.")


def render(report: Report) -> str:
    return "\n".join(_sections(report))
