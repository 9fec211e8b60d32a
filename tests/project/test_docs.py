"""The manual's examples run, and its links and tables match the product."""

import re

import internals
import pytest
from harness import ROOT, require

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    ("page", "left"),
    [
        ("magics.md", ["data", "q", "r", "weights"]),
        ("api.md", []),
        ("data.md", ["doubled"]),
        ("checkpoints.md", ["weights"]),
        ("resume.md", ["heat"]),
        ("native.md", []),
        pytest.param("kernels.md", ["a"], marks=[pytest.mark.gpu, pytest.mark.occupies_card]),
    ],
)
def test_the_examples_run(k, page, left):
    k.run(*re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    assert k.value("list(ws)") == left


def test_the_example_of_objects_runs(sh):
    require("torch")
    sh.run(*re.findall(r"```python\n(.*?)```", (ROOT / "docs/objects.md").read_text(), re.DOTALL))
    assert sh.value("(list(ws), len(opt.state))") == (["model", "opt"], 2)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, anchor)


def test_every_setting_is_documented():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    traits = internals.settings_class().class_traits(config=True)
    assert dict(rows) == {name: trait.variable for name, trait in traits.items()}
