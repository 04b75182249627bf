"""The manual against the code."""

import re
from pathlib import Path

import pytest

import corex_ops
from model_patches import flags
from model_patches.dispatch import table
from model_patches.dispatch.chips import GENERATIONS
from model_patches.tools.cli.main import main
from tests.manual import examples, manual

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def run_examples(name):
    exec("".join(examples(name)), names := {})
    return names


def test_the_ops_page_lists_every_op_and_its_examples_run():
    page = manual("ops.md")
    listed = page[page.index("| Family |") : page.index("## What all")]
    assert set(re.findall(r"`(\w+)`", listed)) == set(corex_ops.__all__) - {
        "why_not",
        "QuantizedWeight",
        "pack_int4",
        "pack_nvfp4",
        "SamplingSettings",
        "pack_settings",
    }
    names = run_examples("ops.md")
    assert names["ids"].shape == (2, 3) and names["y"].shape == (2, 96)


def test_the_example_of_sampling_runs():
    names = run_examples("sampling.md")
    assert names["tokens"][1, 0] == names["logits"][1].argmax()
    assert names["same_tokens"].equal(names["tokens"])


def test_the_example_of_the_modules_runs():
    names = run_examples("modules.md")
    assert names["ids"].tolist() == names["logits"].topk(8).indices.tolist()


def test_the_example_of_the_cpu_page_writes_the_checkpoint_that_it_serves(tmp_path, monkeypatch):
    pattern = r'python -c "(.*?)"\nvllm serve (\S+)'
    code, folder = re.search(pattern, manual("cpu.md"), re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert Path(folder, "config.json").exists() and list(Path(folder).glob("*.safetensors"))


def test_the_flags_page_has_each_flag_as_the_code_has_it():
    rows = re.findall(r"^\| `(VLLM\w+)` \| (on|off) \| (.*) \|$", manual("flags.md"), re.MULTILINE)
    assert rows == [
        (flag.variable, "on" if flag.default else "off", flag.meaning)
        for flag in flags.FLAGS.values()
    ]


def test_the_table_of_chips_is_the_codes():
    def owner(is_ours):
        return "ours" if is_ours else "vLLM's"

    for each in GENERATIONS:
        cells = each.name, "{}.{}".format(*each.since), owner(not each.why_stock)
        cells += owner(each.attends), "yes" if each.has_prompt_graphs else "no"
        cells += owner(not (each.multiplies_fp4 or each.why_stock)), each.evidence
        assert f"| {' | '.join(cells)} |" in manual("chips.md")


def test_the_table_of_paths_names_the_flags_that_paths_have():
    listed = manual("flags.md").partition("## Paths")[2]
    used = {name for step in table.PATHS.values() for path in step for name in path.flags}
    assert set(re.findall(r"`(_USE_\w+)`", listed)) == used


def test_each_message_that_troubleshooting_explains_is_in_the_source():
    files = [*ROOT.glob("corex_ops/**/*.py"), *ROOT.glob("model_patches/**/*.py")]
    source = "".join(file.read_text("utf-8") for file in [*files, *ROOT.glob("kernels/*/*")])
    cells = re.findall(r"^\| (`.*?) \|", manual("troubleshooting.md"), re.MULTILINE)
    pieces = [p for cell in cells for m in re.findall("`(.*?)`", cell) for p in m.split(" … ")]
    assert len(pieces) > 20 and [piece for piece in pieces if piece not in source] == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[ROOT / "README.md"]))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_every_command_has_the_options_that_the_manual_gives_it(capsys):
    blocks = "".join(re.findall(r"```\w*\n(.*?)```", "".join(PAGES.values()), re.DOTALL))
    commands = re.findall(r"^corex-ops ((?:bench |shims )?[a-z]+)(.*(?:\n +.*)*)", blocks, re.M)
    assert len(commands) > 10
    for command, rest in commands:
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--help"])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", rest)) <= set(known), command
