#!/usr/bin/env python3
"""Runs `race.py` on Muster, on a tuned Slurm and on no scheduler, in turn, and prints medians and ratios.

It needs root, and the packages that `slurm-cluster` names. Each cluster has namespaces of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEASURES = "submit start srun throughput array queue"
# Each is a script that is given the folder, this folder, the measures and Muster's binary.
RACE = '. "$1/env"; "$2/race.py" $3'
RUNNERS = {
    "Muster": f'"$4" up --dir "$1" --conf "$2/cluster.conf"; trap \'"$4" down\' EXIT; {RACE}',
    "Slurm": f'"$2/slurm-cluster" up "$1"; trap \'"$2/slurm-cluster" down "$1"\' EXIT; {RACE}',
    "floor": '"$2/race.py" floor',
}
CONFINED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
NETWORK = "ip link set lo up; ip addr add 127.0.0.2/8 dev lo"
Figures = dict[str, float]


def run(script: str, measures: str, muster: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"{folder}/cluster", str(HERE), measures, str(muster.resolve())]
        command = [*CONFINED, "bash", "-ec", f"{NETWORK}; {script}; exit", "race", *arguments]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
    if ran.returncode != 0:
        sys.exit(ran.stderr)
    return dict(json.loads(ran.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("muster", type=Path, help="a release build")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measures", default=MEASURES)
    args = parser.parse_args()
    subprocess.run([HERE / "get-slurm"], check=True, stdout=subprocess.DEVNULL)
    rounds: dict[str, list[Figures]] = {name: [] for name in RUNNERS}
    for _ in range(args.rounds):
        for name, script in RUNNERS.items():
            rounds[name].append(run(script, args.measures, args.muster))
            print(name, json.dumps(rounds[name][-1]), file=sys.stderr)
    ours, slurm, floor = (
        {key: statistics.median(figures[key] for figures in runs) for key in runs[0]}
        for runs in rounds.values()
    )
    print(f"{'':20} {'Muster':>9} {'Slurm':>9} {'times better':>13}")
    for key, value in ours.items():
        ratio = slurm[key] / value if key.endswith("_ms") else value / slurm[key]
        print(f"{key:20} {value:9.1f} {slurm[key]:9.1f} {ratio:13.1f}")
    for key, value in floor.items():
        print(f"{key:20} {value:9.2f}")


if __name__ == "__main__":
    main()
