"""Public training scripts, unmodified, under plain Python and under `abreast run -n 2` on the CPU.

Install public/requirements.txt first. Missing repositories are cloned into FOLDER, which also keeps each script's
inputs, output and figures, so that rows can be made one by one.
"""

import argparse
import contextlib
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import pickle
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from public import inputs
from public.catalogue import COMMITS, SCRIPTS, Script
from race import KEEPING_FREED_MEMORY, rank_environments

from abreast._base.words import amount
from abreast._comm.mirrors import CHECK_VARIABLE
from abreast._run.job import Job, Program
from abreast._tools.verify.record import Kind, Record
from abreast._tools.verify.runs import RunFailed
from abreast._tools.verify.verification import Failure, verify

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in

RANKS = 2
STEPS, REPLAYED_STEPS, TIMED_STEPS, SETTLING_STEPS = 5, 10, 16, 3
STEPS_TO_SETTLE = 1000
MOST_SECONDS = 600  # for one run
OBSERVER = Path(__file__).resolve().parent / "public/observer.py"
ABREAST = ["-m", "abreast", "run", "-n", str(RANKS)]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN.append("--local-addr=127.0.0.1")
VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
OFFLINE |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ENTITY": "none", "PROJECT": "none"}


class Bench:
    """One script in a folder of its own. `verify` takes it for its `Runs`, and so judges real commands."""

    def __init__(self, name: str, root: Path, *, replays: bool = False) -> None:
        self.script, self._root, self._folder = SCRIPTS[name], root, root / "runs" / name
        self._cwd = self._folder / "cwd"  # some scripts write to the folder above
        self._steps, flags = (REPLAYED_STEPS, ["--replay", "always"]) if replays else (STEPS, [])
        self._abreast = [*ABREAST, *flags, *["--torchrun", "--simulate"] * self.script.is_for_torchrun]
        self._split: dict[str, Any] = {}

    def prepare(self) -> None:
        if (done := self._folder / "prepared").exists():
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        self._cwd.mkdir(parents=True)
        if (repository := self.script.repository) is not None:
            clone = self._root / repository.split("/")[1]
            if not clone.exists():
                source = f"https://github.com/{repository}"
                subprocess.run(["git", "clone", "--filter=blob:none", "--no-checkout", source, clone], check=True)
            files = self._words()[0], *self.script.imports
            archive = subprocess.check_output(["git", "-C", clone, "archive", COMMITS[repository], *files])
            subprocess.run(["tar", "x"], input=archive, cwd=self._cwd, check=True)
        for package in self.script.old_packages:
            subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", self._cwd, package], check=True)
        inputs.reseed()
        self.script.make_inputs(self._cwd)
        done.touch()

    def _words(self, processes: int = 1) -> list[str]:
        return shlex.split(self.script.command.format(batch=(self.script.batch or 0) // processes))

    def _observe(self, title: str, launcher: Sequence[str], words: Sequence[str], ranks: Sequence[Mapping]) -> Any:
        """`ranks` has each process's own variables. What the first one saw is returned."""
        log, outs = self._folder / f"{title}.log", [self._folder / f"{title}.{rank}" for rank in range(len(ranks))]
        outs[0].unlink(missing_ok=True)
        common = os.environ | VARIABLES | {"HF_HOME": str(self._folder / "cache"), "YOLO_CONFIG_DIR": str(self._cwd)}
        common |= {"TORCH_HOME": str(self._cwd), "GLOO_SOCKET_IFNAME": "lo"}
        with log.open("w") as output:
            options: Any = {"cwd": self._cwd, "stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            commands = [[sys.executable, *launcher, OBSERVER, "--out", out, *words] for out in outs]
            jobs = [
                subprocess.Popen(command, env=common | own, start_new_session=True, **options)
                for command, own in zip(commands, ranks, strict=True)
            ]
        try:
            status = jobs[0].wait(MOST_SECONDS)
        except subprocess.TimeoutExpired:
            status = 128 + signal.SIGKILL
        finally:
            for job in jobs:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)  # with its DataLoader's workers
                job.wait()
        if status or not outs[0].exists():
            raise RunFailed(status, "\n".join([*log.read_text(errors="replace").splitlines()[-20:], f"See {log}"]))
        return pickle.loads(outs[0].read_bytes())

    def job(self, ranks: int) -> Job:
        return Job(Program(self.script.title), (ranks,))

    def run(self, ranks: int, *, nudge: int = 0) -> list[Record]:
        words = ["--steps", str(self._steps), "--nudge", str(nudge), *self._words()]
        is_for_torchrun = self.script.is_for_torchrun
        if ranks > 1:
            record, self._split = self._observe("abreast", self._abreast, words, [{CHECK_VARIABLE: "1"}])
            return [record]
        # Plain Python's runs are kept until the command or a package changes.
        versions = sorted({f"{each.name} {each.version}" for each in importlib.metadata.distributions()})
        kept = self._folder / f"plain-{hashlib.sha256(repr((words, versions)).encode()).hexdigest()[:12]}"
        if not kept.exists():
            launcher, words = (TORCHRUN, ["--simulate", *words]) if is_for_torchrun else ([], words)
            kept.write_bytes(pickle.dumps(self._observe("plain", launcher, words, [{}])[0]))
        return [pickle.loads(kept.read_bytes())]

    def compare(self) -> dict[str, Any]:
        results = verify(self, RANKS, lambda doing: print(f"  {doing}", file=sys.stderr))
        if isinstance(results, Failure):
            return {"verdict": "fails", "report": f"{results.message}\n{results.last_output}"}
        (result,) = results
        rows = [row for (_, kind), row in result.comparison.rows.items() if kind is Kind.GRADIENT]
        return {
            "verdict": result.verdict.name.lower(),
            "distances": [row.difference for row in rows],
            "noises": [row.noise for row in rows],
            **self._split,
            "report": result.many.explanation,
        }

    def replayed_share(self) -> float:
        words = ["--steps", str(TIMED_STEPS), *self._words()]
        return self._observe("replayed", self._abreast, words, [{}])[1]["replayed"]

    def time_on_stand_in(self) -> dict[str, Any]:
        """abreast runs on until replay has had its chance. Each figure is the median of some steps."""
        environment = stand_in.environment(cards=RANKS) | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(RANKS)))}

        def steps(title: str, launcher: Sequence[str], count: int, ranks: Sequence[Mapping]) -> Any:
            words = ["--steps", str(count), "--stand-in", *self._words(len(ranks))]
            return self._observe(title, launcher, words, [environment | each for each in ranks])

        try:
            theirs, _ = steps("timed-ddp", [], 2 * TIMED_STEPS, rank_environments(RANKS))
            ours, report = steps("timed-abreast", [*ABREAST, "--torchrun"], STEPS_TO_SETTLE, [{}])
        except RunFailed as failed:
            return {"report": failed.last_output}
        windows = theirs[-TIMED_STEPS:], ours[SETTLING_STEPS:TIMED_STEPS], ours[-TIMED_STEPS:]
        ddp, early, late = map(statistics.median, windows)
        return {"ratio": late / ddp, "early": early / ddp, "ddp": ddp, "report": str(report)}

    def time(self, rounds: int) -> dict[str, Any]:
        if self.script.is_for_torchrun:
            return self.time_on_stand_in()

        def step_seconds(title: str, launcher: Sequence[str], words: Sequence[str], ranks: Sequence[Mapping]) -> float:
            words = ["--steps", str(TIMED_STEPS), "--time", *words]
            ends = self._observe(title, launcher, words, [KEEPING_FREED_MEMORY | each for each in ranks])
            return statistics.median(end - start for start, end in itertools.pairwise(ends[SETTLING_STEPS:]))

        ddp, theirs, ours = self.script.ddp, [], []
        try:
            for _ in range(rounds):
                ranks = [each | ddp.variables for each in rank_environments(RANKS)]
                theirs.append(step_seconds("timed-ddp", [], self._words(RANKS) + shlex.split(ddp.flags), ranks))
                ours.append(step_seconds("timed-abreast", ABREAST, self._words(), [{}]))
        except RunFailed as failed:
            return {"report": failed.last_output}
        ratio = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
        return {"ratio": ratio, "ddp": statistics.median(theirs), "report": f"DDP: {theirs} s\nabreast: {ours} s"}


def _compared_cells(row: Mapping[str, Any]) -> list[str]:
    if "share" not in row:
        return ["**fails**" * bool(row), "", "", "", ""]
    first, *_, last = row["distances"]
    remark = "" if row["verdict"] == "same" else f", **{row['verdict']}**"
    share = f"{math.floor(row['share'] * 1000) / 10:g}%"  # rounded down, as in the report
    traffic = [amount(row[kind]) if row.get(kind) else "0" for kind in ("gathered", "exchanged")]
    return [f"{first:.0e}", f"{last:.0e} ({row['noises'][-1]:.0e}){remark}", share, *traffic]


def _timed_cell(script: Script, timed: Mapping[str, Any]) -> str:
    if "early" in timed:
        return f"{timed['early']:.2f}, then {timed['ratio']:.2f} ({1000 * timed['ddp']:.0f} ms)"
    if script.ddp is None and not script.is_for_torchrun:
        return "needs cards" if script.has_ddp_for_cards else "no DDP"
    return f"{timed['ratio']:.2f} ({1000 * timed['ddp']:.0f} ms)" if "ratio" in timed else "**fails**" * bool(timed)


def print_table(kept: Path) -> None:
    heads = ["Script", "Distance at step 1", f"At step {STEPS} (noise)", "Training split", "Gathered", "Exchanged"]
    heads.append("Step over DDP's")
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    rows = []
    for name, script in SCRIPTS.items():
        row, timed = (json.loads(each.read_text()) if each.exists() else {} for each in _files_of(name, kept))
        if row or timed:
            rows.append(row)
            print("|", " | ".join([script.title, *_compared_cells(row), _timed_cell(script, timed)]), "|")
    same = [row for row in rows if row.get("verdict") == "same"]
    well_split = sum(row["share"] > 0.95 for row in same)
    print(f"\nOf {len(rows)} scripts, {len(same)} match plain Python, and {well_split} of those split over 95%.")


def print_replays(kept: Path) -> None:
    files = {script.title: kept / f"{name}.replay.json" for name, script in SCRIPTS.items()}
    rows = {title: json.loads(file.read_text()) for title, file in files.items() if file.exists()}
    print(f"| Script | Verdict | Replayed in the last {TIMED_STEPS // 2} of {TIMED_STEPS} steps |\n|---|---|---|")
    for title, row in rows.items():
        print(f"| {title} | {row['verdict']} | {row.get('replayed', 0):.0%} |")
    same = [row for row in rows.values() if row["verdict"] == "same"]
    replayed = sum(row["replayed"] > 0.9 for row in same)
    print(f"\nOf {len(rows)} scripts, {len(same)} match plain Python, and {replayed} of those replay over 90%.")


def _files_of(name: str, kept: Path) -> tuple[Path, Path]:
    return kept / f"{name}.json", kept / f"{name}.time.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument(
        "--only", nargs="*", choices=SCRIPTS, default=SCRIPTS, help="with no name, just print the table"
    )
    parser.add_argument("--time", action="store_true", help="make the last column instead of the others")
    parser.add_argument("--replay", action="store_true", help="make a table of its own, under --replay always")
    parser.add_argument("--rounds", type=int, default=1, help="of --time (default: 1)")
    options = parser.parse_args()
    os.environ.update(OFFLINE)
    root = options.folder.resolve()
    (kept := root / "rows").mkdir(parents=True, exist_ok=True)
    for name in options.only:
        if options.time and SCRIPTS[name].ddp is None and not SCRIPTS[name].is_for_torchrun:
            continue
        print(name, file=sys.stderr)
        bench = Bench(name, root, replays=options.replay)
        bench.prepare()
        figures = bench.time(options.rounds) if options.time else bench.compare()
        if options.replay and figures["verdict"] != "fails":
            figures["replayed"] = bench.replayed_share()
        file = kept / f"{name}.replay.json" if options.replay else _files_of(name, kept)[options.time]
        file.write_text(json.dumps(figures, indent=1))
        print(figures["report"], end="\n\n", file=sys.stderr)
    (print_replays if options.replay else print_table)(kept)


if __name__ == "__main__":
    main()
