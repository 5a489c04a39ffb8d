#!/usr/bin/env python3
"""Times a cluster through its Slurm commands alone, so that any two can be compared.

Source a cluster's env file, then run `race [MEASURE...]`. It prints one JSON object.
The cluster should be idle, with the shape of cluster.conf. `floor` needs no cluster:
it is what this machine does with no scheduler in the way.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Figures = dict[str, float]
CLIENTS = 8
PATIENCE_S = 400
QUEUED = 9000
LINE_BYTES = 81  # of a held job in squeue's default format
SBATCH = ["sbatch", "-o", "/dev/null", "-t", "1", "--mem=10"]


def run(*command: str) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=PATIENCE_S
    ).stdout


def timed(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def wait_until(done: Callable[[], bool], poll_s: float) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {PATIENCE_S} s")
        time.sleep(poll_s)


def repeat(count: int, *command: str) -> None:
    """Runs the command `count` times, from CLIENTS processes at once."""
    subprocess.run(
        ["xargs", f"-P{CLIENTS}", "-I@@", *command],
        input="x\n" * count,
        text=True,
        check=True,
        stdout=subprocess.DEVNULL,
    )


def queued(name: str) -> list[str]:
    return run("squeue", "-h", "-n", name, "-o", "%i").split()


def clear(name: str) -> None:
    run("scancel", "--name", name)
    wait_until(lambda: not queued(name), 0.5)


def marker_script(work: Path, name: str) -> tuple[str, Path]:
    """A job script that appends one byte to a file, and that file."""
    script, marks = work / f"{name}.sh", work / f"{name}.marks"
    marks.touch()
    script.write_text(f"#!/bin/sh\nprintf x >> {marks}\n")
    script.chmod(0o755)
    return str(script), marks


def floor(work: Path, jobs: int) -> Figures:
    script, _ = marker_script(work, "floor")
    spawn_s = timed(lambda: repeat(jobs, script))
    commands = [timed(lambda: run("true")) for _ in range(50)]
    listing = work / "listing"
    listing.write_text(f"{'x' * LINE_BYTES}\n" * QUEUED)
    listings = [timed(lambda: run("cat", str(listing))) for _ in range(50)]
    with open(work / "sync", "wb", buffering=0) as file:

        def append() -> None:
            file.write(b"x" * 512)
            os.fdatasync(file.fileno())

        syncs = [timed(append) for _ in range(200)]
    return {
        "floor_command_ms": statistics.median(commands) * 1e3,
        "floor_listing_ms": statistics.median(listings) * 1e3,
        "floor_scripts_per_s": jobs / spawn_s,
        "floor_fdatasync_ms": statistics.median(syncs) * 1e3,
    }


def submit(work: Path, jobs: int) -> Figures:
    script, _ = marker_script(work, "submit")
    command = [*SBATCH, "-H", "-J", "submit", script]
    alone = [timed(lambda: run(*command)) for _ in range(50)]
    together = timed(lambda: repeat(jobs, *command))
    assert len(queued("submit")) == jobs + 50, "an acknowledged job is missing"
    clear("submit")
    return {"sbatch_ms": statistics.median(alone) * 1e3, "sbatch_per_s": jobs / together}


def start(work: Path, _jobs: int) -> Figures:
    """From typing sbatch to the first instruction of the script."""
    script, marks = marker_script(work, "start")

    def one(count: int) -> None:
        run(*SBATCH, script)
        wait_until(lambda: marks.stat().st_size >= count, 0.001)

    batch = []
    for count in range(1, 16):
        batch.append(timed(lambda: one(count)))
        time.sleep(0.137 * (count % 5 + 1))  # out of step with any scheduler tick
    return {"job_start_ms": statistics.median(batch) * 1e3}


def srun(_work: Path, _jobs: int) -> Figures:
    times = [timed(lambda: run("srun", "-t", "1", "--mem=10", "true")) for _ in range(15)]
    return {"srun_true_ms": statistics.median(times) * 1e3}


def drain(work: Path, name: str, jobs: int, send: Callable[[list[str]], object]) -> float:
    script, marks = marker_script(work, name)

    def everything() -> None:
        send([*SBATCH, "-J", name, script])
        wait_until(lambda: marks.stat().st_size >= jobs, 0.01)
        wait_until(lambda: not queued(name), 0.02)

    seconds = timed(everything)
    assert marks.stat().st_size == jobs, "a job ran twice"
    return jobs / seconds


def throughput(work: Path, jobs: int) -> Figures:
    return {"jobs_per_s": drain(work, "jobs", jobs, lambda command: repeat(jobs, *command))}


def array(work: Path, _jobs: int) -> Figures:
    rate = drain(
        work, "array", 1000, lambda command: run(command[0], "--array=0-999", *command[1:])
    )
    return {"array_tasks_per_s": rate}


def queue(work: Path, _jobs: int) -> Figures:
    script, _ = marker_script(work, "queue")
    repeat(QUEUED, *SBATCH, "-H", "-J", "queue", script)
    job = queued("queue")[QUEUED // 2]
    whole = [timed(lambda: run("squeue")) for _ in range(7)]
    single = [timed(lambda: run("squeue", "-j", job)) for _ in range(7)]
    clear("queue")
    return {
        "squeue_9000_ms": statistics.median(whole) * 1e3,
        "squeue_one_ms": statistics.median(single) * 1e3,
    }


def failover(work: Path, kill_leader: str) -> Figures:
    """Kills the leading controller under four submitters, and audits what they were told."""
    script, _ = marker_script(work, "failover")
    acknowledged: list[tuple[float, str, str]] = []
    refused: list[str] = []
    stalls: list[float] = []
    stop = False

    def submitter(client: int) -> None:
        serial = 0
        while not stop:
            serial += 1
            name = f"f{client}-{serial}"
            began = time.monotonic()
            result = subprocess.run(
                [*SBATCH, "-H", "-J", name, script], capture_output=True, text=True
            )
            stalls.append(time.monotonic() - began)
            if result.returncode == 0:
                acknowledged.append((time.monotonic(), re.findall(r"\d+", result.stdout)[-1], name))
            else:
                refused.append(name)
            time.sleep(0.02)

    with ThreadPoolExecutor(4) as pool:
        for client in range(4):
            pool.submit(submitter, client)
        try:
            time.sleep(3)
            run("sh", "-c", kill_leader)
            killed = time.monotonic()
            wait_until(lambda: sum(when > killed for when, _, _ in acknowledged) >= 40, 0.05)
        finally:
            stop = True
    rows = [tuple(row.split()) for row in run("squeue", "-h", "-o", "%i %j").splitlines()]
    times = sorted(when for when, _, _ in acknowledged)
    stalls += [later - earlier for earlier, later in zip(times, times[1:])]
    run("scancel", *(job for job, _ in rows))
    return {
        "failover_s": max(stalls),  # the slowest call, or the longest time with no job accepted
        "acknowledged": len(acknowledged),
        "lost": len({(job, name) for _, job, name in acknowledged} - set(rows)),
        "duplicated": len(rows) - len({name for _, name in rows}),
        "errors_seen": len(refused),
    }


MEASURES = {each.__name__: each for each in (floor, submit, start, srun, throughput, array, queue)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "measures", nargs="*", metavar="MEASURE", help=f"of: {' '.join(MEASURES)} (default: all)"
    )
    parser.add_argument(
        "--jobs", type=int, default=1000, help="jobs for floor, submit and throughput"
    )
    parser.add_argument(
        "--failover", metavar="COMMAND", help="measure only failover; COMMAND kills the leader"
    )
    args = parser.parse_args()
    if unknown := set(args.measures) - set(MEASURES):
        parser.error(f"no such measure: {' '.join(sorted(unknown))}")
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        if args.failover:
            figures = failover(Path(folder), args.failover)
        else:
            for name in args.measures or MEASURES:
                figures |= MEASURES[name](Path(folder), args.jobs)
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
