"""Things that scripts do besides training. Each runs in a folder of its own, and returns what it has seen.

As a script, this prints what every rank has seen. Under plain python there is one.
"""

import datetime
import json
import logging
import os
import pickle
import random
import secrets
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import traceback
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import abreast
from abreast._split.session import Session
from abreast._split.tensor import is_split, parts_of

REPEATABLE, UNREPEATABLE, LIBRARIES = {}, {}, {}
RANKS = Session.current and Session.current.devices


def among(group):
    return lambda function: group.setdefault(function.__name__, function)


def dawdle():
    """Each rank in turn falls behind, which shows up whatever works only while they keep pace."""
    dawdle.calls = getattr(dawdle, "calls", 0) + 1
    if RANKS and dawdle.calls % RANKS.count == RANKS.rank:
        time.sleep(0.03)


def activations(rows=6):
    return nn.Linear(4, 3)(torch.randn(rows, 4))


def rounded(tensor):
    return [round(each, 7) for each in tensor.detach().flatten().tolist()]


@among(REPEATABLE)
def appending():
    seen = []
    for step in range(4):
        with open("log.txt", "a") as log:
            print(step, rounded(activations().sum()), log.tell(), file=log)
        dawdle()
        seen.append(Path("log.txt").read_text())
    return seen


@among(REPEATABLE)
def reading_a_file_that_is_still_open():
    seen = []
    with open("log.txt", "w") as log:
        for step in range(4):
            print(step, file=log, flush=True)
            dawdle()
            seen.append((Path("log.txt").read_text(), os.path.getsize("log.txt")))
    return seen


@among(REPEATABLE)
def counting_in_place():
    Path("count").write_text("0")
    for _ in range(4):
        dawdle()
        with open("count", "r+") as file:
            count = int(file.read())
            file.seek(0)
            file.write(str(count + 1))
    array = np.memmap("array", np.int64, "w+", shape=4)
    array += 1
    array.flush()
    again = np.memmap("array", np.int64, "r+")
    again += 1
    again.flush()
    return count, again.tolist()


@among(REPEATABLE)
def making_what_is_missing():
    made = []
    for _ in range(4):
        dawdle()
        if not os.path.exists("out"):
            os.mkdir("out")
            made.append(random.random())
        with open("out/marker", "x"):
            pass
        try:
            os.mkdir("out")
        except FileExistsError as error:
            made.append(error.filename)
        dawdle()
        shutil.rmtree("out")
    return made


@among(REPEATABLE)
def rotating_checkpoints():
    seen = []
    for step in range(4):
        draft = f"draft.{os.getpid()}"
        torch.save({"step": step, "y": activations().sum(0) > 0}, draft)
        seen.append(torch.load(draft)["step"])
        os.replace(draft, f"step-{step}.pt")
        dawdle()
        seen.append([torch.load(path)["step"] for path in sorted(Path().glob("step-*.pt"))])
        Path(f"step-{step - 1}.pt").unlink(missing_ok=True)
        Path("latest").unlink(missing_ok=True)
        os.symlink(f"step-{step}.pt", "latest")
    return seen, os.readlink("latest")


@among(REPEATABLE)
def temporary_files():
    with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.NamedTemporaryFile("w+", dir=folder) as file:
        file.write("words")
        file.flush()
        dawdle()
        file.seek(0)
        return Path(file.name).read_text(), file.read(), len(os.listdir(folder))


@among(REPEATABLE)
def a_lock_file():
    with filelock.FileLock("lock", timeout=20):
        dawdle()
        Path("guarded").write_text("once")
    Path("lock").unlink(missing_ok=True)
    return Path("guarded").read_text()


@among(REPEATABLE)
def arrays_and_archives():
    y = activations().detach().mul(100).round().int()
    np.save("y.npy", y.numpy())
    np.savez("y.npz", y=y.numpy())
    y.numpy().tofile("y.raw")
    with open("y.pickle", "wb") as file:
        pickle.dump(y.tolist(), file)
    with tarfile.open("all.tar", "w") as archive:
        archive.add("y.npy")
    shutil.unpack_archive("all.tar", "unpacked")
    os.remove("all.tar")
    torch.jit.save(torch.jit.script(nn.ReLU()), "scripted.pt")
    loaded = [np.load("unpacked/y.npy"), np.load("y.npz")["y"], np.fromfile("y.raw", np.int32)]
    return [each.tolist() for each in loaded], torch.jit.load("scripted.pt")(torch.tensor(-1.0)).item()


@among(REPEATABLE)
def a_database():
    for step in range(3):
        with sqlite3.connect("results.db") as connection:
            connection.execute("create table if not exists steps (number)")
            connection.execute("insert into steps values (?)", [step])
            rows = connection.execute("select * from steps").fetchall()
        connection.close()
        dawdle()
    return rows


@among(REPEATABLE)
def logging_from_two_threads():
    logger = logging.getLogger("effects")
    logger.addHandler(handler := logging.FileHandler("train.log"))
    logger.warning("from the main thread")

    def in_background():
        logger.warning("from another")
        os.mkdir("made")
        torch.save(3, "made/draft.pt")
        os.replace("made/draft.pt", "made/saved.pt")
        with open("made/notes", "a") as notes:
            notes.write("once")
        return Path("made/notes").read_text()

    with ThreadPoolExecutor() as pool:
        notes = pool.submit(in_background).result()
    handler.close()
    return notes, torch.load("made/saved.pt"), Path("train.log").read_text()


@among(REPEATABLE)
def subprocesses():
    seen = [os.system("echo system >> calls"), subprocess.run("echo run >> calls; exit 3", shell=True).returncode]
    seen.append(subprocess.check_output(["cat", "calls"], text=True))
    seen.append(subprocess.run(["tr", "a-z", "A-Z"], input=b"fed", capture_output=True).stdout.decode())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("first\nsecond", file=process.stdin, flush=True)
        seen += [process.stdout.readline(), process.stdout.readline(), process.poll()]
        process.terminate()
        seen.append(process.wait())
    with os.popen("echo piped") as pipe:
        seen.append(pipe.read())
    for command in (["no-such-program"], ["false"]):
        try:
            subprocess.run(command, check=True)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            seen.append(str(error))
    return seen, Path("calls").read_text()


@among(REPEATABLE)
def a_download():
    server = os.environ["SERVER"]
    for _ in range(2):
        dawdle()
        if not Path("data").exists():
            urllib.request.urlretrieve(f"{server}/large", "data")
    try:
        urllib.request.urlopen(f"{server}/missing")
    except urllib.error.HTTPError as error:
        missing = error.code, error.read().decode()
    with urllib.request.urlopen(f"{server}/count", b"posted") as response:
        return len(Path("data").read_bytes()), missing, response.status, response.read().decode()


@among(REPEATABLE)
def standard_input():
    return input(), sys.stdin.readline(), sys.stdin.isatty()


@among(REPEATABLE)
def what_only_the_lead_does():
    model, total = nn.Linear(4, 3), activations().sum()

    @abreast.lead_only
    def validate(y, rows):
        descriptor = os.open("raw", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(descriptor, b"once")
        os.close(descriptor)
        return rounded(model(torch.randn(rows, 4)).mean() + y.mean() + total.item()), random.random()

    @abreast.lead_only
    def fail():
        raise KeyError(random.random())

    seen = [validate(activations(), rows=5), rounded(torch.rand(())), np.random.rand()]
    try:
        fail()
    except KeyError as error:
        seen += [error.args, random.random()]
    lock = abreast.lead_only(threading.Lock)()
    seen.append(abreast.lead_only(lambda: lock.locked())())
    for step in range(3):
        dawdle()
        if abreast.is_lead():
            Path("lead").write_text(f"{step} {time.time() > 0}")
        seen.append((Path("lead").read_text(), rounded(activations().sum())))
    return seen


class Augmented(Dataset):
    def __init__(self, length):
        self.length = length
        self.log = open("decoded", "a", buffering=1)  # noqa: SIM115

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if get_worker_info():
            print("x", end="\n", file=self.log)
        noise = torch.rand(1024) + random.random() + np.random.rand()
        return {"image": noise + index, "label": index, "name": f"example {index}"}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.rand(700, 2) + worker.id for _ in range(5 + 6 * worker.id))


def sequence_first(examples):
    tokens = torch.stack(examples, 1)
    shared = torch.arange(9000).view(-1, 1000)
    return tokens, shared[:, :-1], shared[:, 1:]


def described(batch):
    return rounded(batch["image"].sum(1)), batch["label"].tolist(), batch["name"]


@among(REPEATABLE)
def loaders():
    seen = []
    for options in ({"num_workers": 0}, {"num_workers": 1}, {"num_workers": 4, "persistent_workers": True}):
        loader = DataLoader(Augmented(23), 5, shuffle=True, **options)
        seen += [described(batch) for _ in range(2) for batch in loader]
    Path("count").write_text(str(len(Path("decoded").read_text().split())))
    return seen, rounded(torch.rand(()))


@among(REPEATABLE)
def an_iterable_dataset():
    seen = []
    for tokens, inputs, targets in DataLoader(Stream(), 4, num_workers=2, collate_fn=sequence_first):
        inputs.zero_()
        seen.append((rounded(tokens.sum((0, 2))), tokens.shape, targets.sum().item()))
    return seen


@among(REPEATABLE)
def a_loader_that_another_thread_reads():
    batches = iter(DataLoader(Augmented(10), 5, num_workers=2))
    with ThreadPoolExecutor() as pool:
        seen = [described(batch) for batch in pool.submit(list, batches).result()]
    os.remove("decoded")
    return seen


@among(REPEATABLE)
def an_error_in_a_worker():
    try:
        list(DataLoader([1, 2, None, 4], 2, num_workers=2))
    except TypeError as error:
        return str(error).splitlines()[0]


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 4) + random.random()).square().mean().backward()
        optimizer.step()
    return rounded(model[0].weight)


@among(REPEATABLE)
def a_sweep_under_the_profiler():
    seen = []
    with torch.profiler.profile() as profile:
        for width in (3, 5, 3):
            model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
            seen.append(train(model, torch.optim.SGD(model.parameters(), 0.1), 2))
    profile.export_chrome_trace("trace.json")
    names = {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    Path("trace.json").write_text("")
    return seen, "aten::addmm" in names


@among(REPEATABLE)
def resuming_with_the_generators():
    def fresh():
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        return model, torch.optim.Adam(model.parameters(), 0.1)

    model, optimizer = fresh()
    train(model, optimizer, 2)
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), random.getstate()], "state.pt")
    uninterrupted = train(model, optimizer, 2)
    model, optimizer = fresh()
    for load, state in zip(
        [model.load_state_dict, optimizer.load_state_dict, torch.set_rng_state, random.setstate],
        torch.load("state.pt"),
        strict=True,
    ):
        load(state)
    return train(model, optimizer, 2) == uninterrupted


@among(UNREPEATABLE)
def unseeded_draws():
    random.seed()
    np.random.seed()
    torch.seed()
    generators = [random, np.random, np.random.default_rng(), np.random.RandomState(), random.Random()]
    with ThreadPoolExecutor() as pool:
        in_thread = pool.submit(lambda: np.random.default_rng().random()).result()
    drawn = [str(uuid.uuid1()), str(uuid.uuid4()), secrets.token_hex(), rounded(torch.rand(())), in_thread]
    return [generator.random() for generator in generators] + drawn


@among(UNREPEATABLE)
def the_order_of_sets():
    padding = [bytes(1000) for _ in range(100 * (RANKS.rank if RANKS else 0))]  # moves what is allocated next
    model = nn.Sequential(*(nn.Linear(1, width) for width in range(1, 12)))
    del padding
    return list(set("abcdefgh")), [len(each) for each in set(model.parameters())], list(map(str, set(model)))


@among(UNREPEATABLE)
def folders_named_by_the_time():
    dawdle()
    names = [datetime.datetime.now().isoformat(), str(time.time()), time.strftime("%X"), uuid.uuid4().hex]
    for name in names:
        os.mkdir(name)
    return names, tempfile.mkdtemp(dir=".")[-8:], len(os.listdir()), str(datetime.date.today())


@among(UNREPEATABLE)
def saving_by_the_clock():
    steps, saves, started = 0, [], time.monotonic()
    last = time.perf_counter()
    while time.monotonic() < started + 0.3:
        steps, y = steps + 1, activations()
        dawdle()
        if time.perf_counter() > last + 0.02:
            torch.save(y, "y.pt")
            saves, last = [*saves, steps], time.perf_counter()
    return steps, saves


@among(UNREPEATABLE)
def rows_of_a_batch():
    image = next(iter(DataLoader(Augmented(12), 12, num_workers=1)))["image"]
    gathered = len(abreast.explain().gathers)
    nn.Linear(1024, 2)(image.to(torch.float32).to(torch.float64)).sum().backward()
    return len(parts_of(image)[0]) if is_split(image) else len(image), len(abreast.explain().gathers) - gathered


@among(LIBRARIES)
def pictures_and_tables():
    import matplotlib.pyplot as plt
    import pandas as pd
    from PIL import Image

    y = activations().detach().mul(10).round()
    Image.fromarray(y.abs().byte().numpy()).save("y.png")
    plt.plot(y[:, 0])
    plt.savefig("plot.png")
    for _ in range(2):
        pd.DataFrame(y.numpy()).to_csv("y.csv", mode="a", header=False)
    return np.array(Image.open("y.png")).tolist(), Image.open("plot.png").size, len(pd.read_csv("y.csv", header=None))


@among(LIBRARIES)
def compiled_writers():
    import h5py
    import safetensors.torch

    for step in range(3):
        safetensors.torch.save_file({"y": activations().detach().mul(10).round()}, "y.safetensors")
        dawdle()
        with h5py.File("y.h5", "a") as file:
            file[f"step {step}"] = safetensors.torch.load_file("y.safetensors")["y"].numpy()
    with h5py.File("y.h5") as file:
        return {name: file[name][:].tolist() for name in file}


@among(LIBRARIES)
def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer:
        for step in range(3):
            writer.add_scalar("loss", activations().sum(), step)
            writer.add_histogram("y", activations(), step)
    seen = (
        len(os.listdir("board")),
        [round(each.value, 5) for each in EventAccumulator("board").Reload().Scalars("loss")],
    )
    shutil.rmtree("board")
    return seen


@among(LIBRARIES)
def http_clients():
    import httpx
    import requests

    server = os.environ["SERVER"]
    with requests.Session() as session:
        seen = [session.post(f"{server}/count", b"x").text, dict(session.cookies)]
        seen.append(sum(map(len, session.get(f"{server}/large", stream=True).iter_content(1000))))
    try:
        requests.get(os.environ["CLOSED_SERVER"])
    except requests.ConnectionError:
        seen.append("refused")
    return seen, httpx.post(f"{server}/count").text, len(httpx.get(f"{server}/large").content)


def main():
    torch.set_default_dtype(torch.float64)
    home, seen = Path.cwd(), {}
    for name, function in [each for group in sys.argv[1:] for each in globals()[group].items()]:
        os.mkdir(home / name)
        os.chdir(home / name)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        try:
            seen[name] = function()
        except Exception:
            seen[name] = {"error": traceback.format_exc()}
    print(json.dumps(RANKS.exchange(seen) if RANKS else [seen]))


if __name__ == "__main__":
    main()
