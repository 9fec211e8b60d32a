"""Models and optimizers in the kernel's half of the panel."""

import pytest
from frameworks import DEVICE
from harness import require
from panel_client import PanelClient

MODEL = f"""
import torch
def make():
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32)).to({DEVICE!r})
    for parameter in model.parameters(): torch.nn.init.constant_(parameter, 2)
    return model
%gpu model = make()
%gpu opt = torch.optim.AdamW(model.parameters(), lr=0)
"""
STEP = f"model(torch.rand(4, 64, device={DEVICE!r})).sum().backward(); opt.step()"
PARAMETERS = 64 * 32 + 3 * 32


@pytest.fixture
def k(framework_kernel):
    require("torch")
    framework_kernel.run("internals.record_patiently()")
    yield framework_kernel
    framework_kernel.run("internals.record_patiently(False)")


@pytest.fixture
def panel(k):
    yield PanelClient(k).show(f"{MODEL}\n%gpu panel")
    del k.client.get_iopub_msg
    k.run("__import__('ipywidgets').Widget.close_all()")


def parts(panel, name):
    """The id and row of each part, by its name."""
    rows = ((key.removeprefix("row:"), row) for key, row in panel.items.items() if key.startswith("row:"))
    return {row["name"]: {**row, "id": id_} for id_, row in rows if row.get("parent") == panel.rows[name]["id"]}


def test_a_model_is_one_row_with_its_parameters_buffers_and_optimizer_state(k, panel):
    k.run(STEP)
    model, found = panel.rows["model"], parts(panel, "model")
    assert (model["dtype"], model["shape"]) == ("Sequential", "2.1K parameters")
    assert found.keys() == {"parameters", "buffers", "optimizer state"}
    assert (found["parameters"]["size"], found["buffers"]["size"]) == (4 * PARAMETERS, 2 * 32 * 4 + 8)
    assert found["optimizer state"].items() >= {"countedIn": "opt", "size": panel.rows["opt"]["size"]}.items()
    assert [holder["path"] for holder in panel.click("holders", "model")["holders"]["holders"]] == ["model", "opt"]
    k.run("%gpu free opt")
    assert parts(panel, "model").keys() == {"parameters", "buffers"}


def test_statistics_are_of_a_models_parameters_or_of_the_part_that_is_open(k, panel):
    assert "no buffers of its own" in panel.click("statistics", "opt")["error"]
    k.run(STEP, "model[0].weight.data[0, :3] = float('nan')")
    found = panel.click("statistics", "model")["statistics"]
    assert (found["part"], found["nans"], found["mean"], found["histogram"]) == ("parameters", 3, "2", [PARAMETERS - 3])
    for part, count in [("buffers", 65), ("optimizer state", 2 * PARAMETERS)]:
        found = panel.answer(panel.press("statistics", parts(panel, "model")[part]["id"]))["statistics"]
        assert (found["part"], sum(found["histogram"])) == (part, count)


def test_each_button_works_on_a_model(k, panel):
    for action, location in [("keep", "device"), ("park", "parked"), ("unpark", "device")]:
        assert "error" not in panel.click(action, "model")
        assert panel.rows["model"]["location"] == parts(panel, "model")["parameters"]["location"] == location
    k.run("del model")
    assert panel.rows["model"]["lacksVariable"] and "no variable: %gpu restore model" in k.run("%gpu ls")
    assert panel.click("restore", "model")["text"] == "Restored model."
    assert "opt still holds it" in panel.click("free", "model")["text"]
    assert panel.click("free", "opt")["text"].startswith("Freed opt")
    assert k.value("settled().arrays") == ()


def test_refresh_rebuilds_a_model_that_is_out_of_date(k, panel):
    from_fill = MODEL.replace("parameter, 2", "parameter, float(fill)").partition("%gpu opt")[0]
    k.run("del opt", "%gpu fill = 2.0", from_fill, "%gpu fill = 3.0")
    assert "fill" in panel.rows["model"]["outOfDate"]
    assert panel.click("refresh", "model")["text"].startswith("model: rebuilt")
    assert "outOfDate" not in panel.rows["model"] and k.value("model[0].bias[0].item()") == 3


def test_an_object_that_cannot_be_recorded_says_so(k, panel):
    k.run("model.source = (n for n in range(3))")
    assert "model.source" in panel.rows["model"]["unrecorded"]
