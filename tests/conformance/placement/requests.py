"""Prints seeded random requests for the cluster of cluster.conf, one to a line.

Usage: requests.py [SEED [COUNT]]
"""

import random
import sys

# Each group is drawn with its probability, and then one of its options.
GROUPS = [
    (0.55, ["-N1", "-N2", "-N2", "-N3", "-N1-2", "-N2-4"]),
    (0.55, [f"-n{count}" for count in (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 20)]),
    (0.25, [f"--ntasks-per-node={count}" for count in (1, 2, 2, 3, 4, 4, 8)]),
    (0.35, [f"-c{count}" for count in (1, 2, 2, 2, 3, 3, 4, 5)]),
    (0.35, ["--mem=1000", "--mem=0", "--mem-per-cpu=500", "--mem-per-cpu=5000"]),
    (
        0.45,
        ["--hint=nomultithread"] * 4
        + ["--hint=multithread", "--hint=compute_bound", "--hint=memory_bound"]
        + ["--threads-per-core=1", "--threads-per-core=2", "--ntasks-per-core=1"]
        + ["--ntasks-per-core=2", "-B2:2:1", "-B1:4", "-B2"],
    ),
    (
        0.15,
        ["--ntasks-per-socket=1", "--ntasks-per-socket=2", "--ntasks-per-socket=4"]
        + ["--sockets-per-node=1", "--sockets-per-node=2", "--sockets-per-node=3"]
        + ["--cores-per-socket=2", "--cores-per-socket=5"],
    ),
    (
        0.35,
        ["--gres=gpu:1", "--gres=gpu:2", "--gpus-per-node=4", "--gpus=1", "--gpus=3", "--gpus=6"]
        + ["--gpus-per-task=1", "--gpus-per-task=2", "--gpus=4 --gpus-per-task=1"]
        + ["--gpus=4 --gpus-per-node=2", "--gres=gpu:2 --gpus-per-task=1"]
        + ["--gpus=2 --ntasks-per-gpu=2", "--ntasks-per-gpu=2", "--gres=gpu:2 --ntasks-per-gpu=3"]
        + ["--gpus=2 --cpus-per-gpu=3", "--gres=gpu:2 --mem-per-gpu=700"]
        + ["--gpus-per-socket=1 --sockets-per-node=2"],
    ),
    (
        0.3,
        ["--exclusive", "--exclusive", "-O", "--spread-job", "--use-min-nodes", "--contiguous"]
        + ["-mcyclic", "-mblock:block", "-mplane=2"],
    ),
]


def request(chance: random.Random) -> str:
    drawn = (chance.choice(options) for share, options in GROUPS if chance.random() < share)
    return " ".join(drawn)


def main(seed: int = 1, count: int = 500) -> None:
    chance = random.Random(seed)
    requests: dict[str, None] = {}
    while len(requests) < count:
        text = request(chance)
        # Slurm 24.11.5's controller crashes on some requests that spread or overcommit GPUs.
        if text and not ("gpu" in text and ("--spread-job" in text or "-O" in text)):
            requests[text] = None
    print("\n".join(requests))


main(*map(int, sys.argv[1:]))
