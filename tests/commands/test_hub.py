import json
import shutil
from pathlib import Path

import pytest
import tiny
from hub_mock import COMMIT, Hub

from cgpo_lightning import RunCheckpoint

# The hub's library reads its address once, so these run in a process of their own, which does not wait to retry.
SCRIPT = """
import sys, time, json
time.sleep = lambda _: None
from cgpo_lightning.cli import main
for line in sys.stdin:
    try:
        main(json.loads(line))
    except SystemExit:
        pass
    print("DONE", flush=True)
"""


@pytest.fixture
def hub(llama):
    with Hub(shutil.copytree(llama, "served")) as hub:
        process = tiny.start("-c", SCRIPT, env=hub.environment(), cold=True, stdin=-1)

        def cgpo(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            lines = []
            while (line := process.stdout.readline()) not in ("DONE\n", ""):
                lines.append(line)
            output = "".join(lines)
            assert "Traceback" not in output, output
            return output

        hub.cgpo = cgpo
        yield hub
        process.kill()
        hub.shutdown()


def test_an_outage_is_never_taken_for_a_missing_file(hub):
    Path("served/cgpo.json").write_text(json.dumps({"template": "alpaca"}))
    evaluate = ["evaluate", "--model=me/tiny", "--benchmark=arithmetic:2", "--max_new_tokens=2", "--output=out.jsonl"]
    for name in ("cgpo.json", "generation_config.json", "chat_template.jinja"):
        hub.failing = {name}
        assert f"error: Cannot fetch {name} of me/tiny" in hub.cgpo(*evaluate)
    hub.failing, hub.dropping = set(), {"model.safetensors"}
    assert "the download was cut off" in hub.cgpo(*evaluate)
    hub.dropping = set()
    assert "Accuracy" in hub.cgpo(*evaluate) and tiny.read_jsonl("out.jsonl")[0]["template"] == "alpaca"


def test_a_benchmarks_download_that_is_cut_off_is_a_clear_error_and_a_rerun_goes_on(hub, llama):
    tests = json.dumps([{"input": "1", "output": "1"}])
    row = {"question_content": "Echo.", "public_test_cases": tests, "private_test_cases": "[]", "metadata": "{}"}
    tiny.write_jsonl("served/test6.jsonl", [row])
    options = ["--benchmark=livecodebench-v6-only", "--max_new_tokens=2", "--grade=false", "--output=out.jsonl"]
    hub.dropping = {"test6.jsonl"}
    assert "error: Cannot download LiveCodeBench" in hub.cgpo("evaluate", f"--model={llama}", *options)
    hub.dropping = set()
    assert "1 response" in hub.cgpo("evaluate", f"--model={llama}", *options)


def test_an_export_is_pushed_privately_unless_told_otherwise(hub, llama):
    module = tiny.fit(llama, tiny.make_pairs(2), max_steps=1, callbacks=[RunCheckpoint()], enable_checkpointing=True)
    export = ["export", f"--checkpoint={module.trainer.datamodule.run.checkpoint(1)}"]
    hub.private["me/public"] = False
    assert "exists and is public" in hub.cgpo(*export, "--output=a", "--push_to_hub=me/public") and not hub.uploaded
    earlier = {"model-00001-of-00002.safetensors", "model.safetensors.index.json"}
    hub.held = [*earlier, "notes.txt", "model_v1/model.safetensors"]
    assert "Pushed to" in hub.cgpo(*export, "--output=b", "--push_to_hub=me/model") and hub.deleted == earlier
    assert hub.private["me/model"] and hub.uploaded == {file.name: file.read_bytes() for file in Path("b").iterdir()}
    assert "Pushed to" in hub.cgpo(*export, "--output=c", "--push_to_hub=me/open", "--private=false")
    assert hub.private["me/open"] is False


def test_a_revision_is_asked_for_once_and_then_pinned(hub):
    options = ["--benchmark=arithmetic:2", "--max_new_tokens=2", "--output=out.jsonl"]
    assert "Accuracy" in hub.cgpo("evaluate", "--model=me/tiny@v2", *options)
    assert {path.split("/")[4] for path in hub.asked if "/resolve/" in path} == {"v2", COMMIT}
