"""The example of docs/saving.md. It needs ZenML on PATH, so only .ci/release names this file."""

import os
import subprocess
from pathlib import Path

import safetensors.numpy


def test_a_pipeline_saves_and_loads_through_the_mount(site, tmp_path):
    env = {**os.environ, "ZENML_CONFIG_PATH": str(tmp_path / "zenml"), "ZENML_ANALYTICS_OPT_IN": "false"}
    script = """
        zenml artifact-store register bucket --flavor local --path="$1"
        zenml stack register weightfs -a bucket -o default --set
        python "$2"
    """
    example = Path(__file__).parents[2] / "examples/zenml_pipeline.py"
    command = ["sh", "-ec", script, "sh", site.mount("--writable"), example]
    output = subprocess.run(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "sum of weights: 2097152" in output
    (key,) = (key for key in site.keys() if key.endswith("model.safetensors"))
    assert safetensors.numpy.load(site.get(key))["weight"].sum() == 2097152
