"""Training jobs, with default flags."""

import json
import os
import signal
import subprocess
import sys

import safetensors.torch
from servers import until

TRAIN = """
import glob, os, sys, time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

folder, is_preempted = sys.argv[1], sys.argv[2] == "preempted"
whole = sorted(map(os.path.dirname, glob.glob(f"{folder}/*/trainer_state.json")))
save = torch.save

def save_half_and_hang(state, path, **options):
    if "checkpoint-6/optimizer" not in str(path):
        return save(state, path, **options)
    with open(path, "wb", buffering=0) as file:
        file.write(b"PK\\x03\\x04 half")
        print("in the middle of a save", file=sys.stderr, flush=True)
        time.sleep(99)

class Say(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("step", state.global_step, flush=True)

if is_preempted:
    torch.save = save_half_and_hang
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=999))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(999, (64, 16))]
settings = TrainingArguments(folder, max_steps=8, save_steps=2, save_total_limit=2, report_to=[], use_cpu=True)
Trainer(model, settings, train_dataset=rows, callbacks=[Say]).train(resume_from_checkpoint=whole[-1] if whole else None)
"""


def train(folder, manner):
    command = ["sh", "-c", 'exec "$@" > "$0"', folder / f"{manner}.log", sys.executable, "-c", TRAIN, folder, manner]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def steps_in(log):
    return [int(line.split()[1]) for line in log.decode().splitlines() if line.startswith("step")]


def test_a_preempted_trainer_has_its_log_and_resumes_on_another_node(site, tmp_path):
    with train(site.mount("--writable"), "preempted") as job:
        assert any("in the middle of a save" in line for line in job.stderr)
        job.send_signal(signal.SIGTERM)
    assert steps_in(site.get("preempted.log")) == [1, 2, 3, 4, 5, 6]
    assert "checkpoint-6/optimizer.pt" not in site.keys()
    assert [save["url"].rsplit("/", 1)[1] for save in site.status()["failed_saves"]] == ["optimizer.pt"]

    other = site.second_node()
    (local := tmp_path / "local").mkdir()
    try:
        for folder in (other.mount("--writable"), local):
            with train(folder, "resumed") as job:
                assert job.wait() == 0, job.stderr.read()
    finally:
        other.unmount()
    assert steps_in(site.get("resumed.log")) == [5, 6, 7, 8]
    assert sorted(os.listdir(site.path)) == ["checkpoint-6", "checkpoint-8", "preempted.log", "resumed.log"]
    assert json.loads(site.get("checkpoint-8/trainer_state.json"))["global_step"] == 8
    resumed, unbroken = (safetensors.torch.load_file(f / "checkpoint-8/model.safetensors") for f in (site.path, local))
    assert all(resumed[name].allclose(tensor, atol=1e-6) for name, tensor in unbroken.items())


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method="file://" + sys.argv[3], rank=rank, world_size=2)
for step in (1, 2):
    dcp.save({f"w{rank}": torch.full((2_000_000,), rank + step + 0.0)}, checkpoint_id=folder)
    dist.barrier()
    state = {f"w{n}": torch.zeros(2_000_000) for n in (0, 1)}
    dcp.load(state, checkpoint_id=folder)
    assert all((state[f"w{n}"] == n + step).all() for n in (0, 1))
    dist.barrier()
"""


def test_a_distributed_checkpoint_is_saved_and_loaded_across_two_mounts(site, tmp_path):
    other, environment = site.second_node(), {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    try:
        folders = [node.mount("--writable") / "step" for node in (site, other)]
        commands = [[sys.executable, "-c", RANK, str(rank), folders[rank], tmp_path / "meet"] for rank in (0, 1)]
        ranks = [subprocess.Popen(command, env=environment) for command in commands]
        try:
            assert [rank.wait(120) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    finally:
        other.unmount()


def test_python_imports_a_module_that_was_uploaded_after_it_first_looked(site):
    site.put("code/first.py", b"")
    sys.path.insert(0, str(site.mount("--metadata-ttl", "1") / "code"))
    try:
        __import__("first")
        site.put("code/second.py", b"value = 2")
        assert until("imported", lambda: __import__("second"), seconds=10).value == 2
    finally:
        sys.path.pop(0)
