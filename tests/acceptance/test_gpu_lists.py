"""Lists of GPUs count as they do for PyTorch, whose NVML is replaced by four made-up cards."""

import itertools
import json
import subprocess

from pyrun.mappers.gpu_lists import with_listed_gpus
from pyrun.protocol.topology import Gpu, Topology

UUIDS = ["GPU-a0", "GPU-a1", "GPU-b2", "GPU-c3"]
WORDS = ["0", "1", "3", "4", "-1", "", " 2", "01", "+2", "1gpu", "x", "GPU-a", "GPU-a1", "GPU-b"]
TORCH = f"""
import json, os, sys, torch
torch.cuda._raw_device_count_nvml = lambda: 4
torch.cuda._raw_device_uuid_nvml = lambda: {UUIDS}
def count(text):
    os.environ["CUDA_VISIBLE_DEVICES"] = text
    return torch.cuda._device_count_nvml()
print(json.dumps([count(text) for text in json.load(sys.stdin)]))
"""


def test_cudas_lists_count_as_for_torchrun(torch_python):
    lists = [",".join(each) for size in (1, 2, 3) for each in itertools.product(WORDS, repeat=size)]
    theirs = subprocess.check_output([torch_python, "-c", TORCH], input=json.dumps(lists).encode())
    gpus = tuple(Gpu(str(number), aliases=(uuid,)) for number, uuid in enumerate(UUIDS))
    node = Topology(*[()] * 7, gpus)
    ours = [len(with_listed_gpus(node, {"CUDA_VISIBLE_DEVICES": text}).gpus) for text in lists]
    counts = zip(lists, ours, json.loads(theirs), strict=True)
    assert [text for text, one, other in counts if one != other] == []
