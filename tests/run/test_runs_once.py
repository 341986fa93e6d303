"""Whatever a script does beside its model happens once, as Python says, while the model runs split."""

import json
import subprocess
import sys

import pytest
from support import ON_CPU, run_script, write_script

EFFECTS = """
    import concurrent.futures, json, multiprocessing, os, pathlib, subprocess, sys, tempfile
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model, facts = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), {}
    rounded = lambda tensor: tensor.detach().round(decimals=8).tolist()

    def halve(path):
        path.write_text(str(float(path.read_text()) / 2))

    class Counted(torch.utils.data.Dataset):
        __len__ = lambda self: 12

        def __getitem__(self, index):
            with open("loaded.txt", "a") as log:
                print(index, file=log)
            return torch.full([4], index / 12)

    @torch.library.custom_op("script::shifted", mutates_args=())
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return x + shift

    paths = [pathlib.Path(f"{number}.txt") for number in range(4)]
    for path in paths:
        path.write_text("8")
    with multiprocessing.Pool(2) as pool:
        pool.map(halve, paths)
    facts["pool"] = [path.read_text() for path in paths]

    for workers in (0, 2):
        facts[f"{workers} workers"] = [rounded(model(x)) for x in DataLoader(Counted(), 6, num_workers=workers)]
    facts["loaded"] = sorted(pathlib.Path("loaded.txt").read_text().split())

    features = model(torch.randn(6, 4)).detach()
    facts["features in workers"] = [rounded(x) for (x,) in DataLoader(TensorDataset(features), 3, num_workers=1)]

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda at: torch.save(model(torch.ones(4, 4) * at), f"{at}.pt"), range(4)))
    facts["saved by threads"] = [rounded(torch.load(f"{at}.pt")) for at in range(4)]

    queue = multiprocessing.Queue()
    queue.put(model(torch.randn(6, 4)).detach())
    facts["queue"] = rounded(queue.get())

    with tempfile.TemporaryFile() as file:
        torch.save(model(torch.randn(6, 4)), file)
        file.seek(0)
        facts["temporary file"] = rounded(torch.load(file))

    pathlib.Path("kept.bin").write_bytes(b"old")
    try:
        with open("kept.bin", "wb") as file:
            file.write(b"new")
            raise KeyError
    except KeyError:
        facts["closed by an exception"] = pathlib.Path("kept.bin").read_text()

    os.link("0.pt", "link.pt")
    torch.save("later", "0.pt")
    facts["hard link"] = torch.load("link.pt")

    subprocess.run([sys.executable, "-c", "open('children.txt', 'a').write('x')"])
    facts["subprocess"] = pathlib.Path("children.txt").read_text()

    if not (child := os.fork()):
        sys.exit(5)
    facts["fork"] = os.waitstatus_to_exitcode(os.wait()[1])

    import abreast
    abreast.rule(shifted, "b k -> b k")
    for shift in (1, 2):
        facts[f"own operator {shift}"] = rounded(shifted(model(torch.ones(4, 4)).detach()))
    facts["traced"] = rounded(torch.jit.trace(model, next(iter(DataLoader(Counted(), 6))))(torch.ones(3, 4)))
    print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    ours, alone = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("alone")
    command = [sys.executable, write_script(alone, EFFECTS)]
    with subprocess.Popen(command, cwd=alone, env=ON_CPU, stdout=subprocess.PIPE) as plain:
        done = run_script(ours, EFFECTS, "-n", 3)
        expected = json.load(plain.stdout)
    assert done.returncode == 0, done.stderr
    return done, expected, [sorted(path.name for path in folder.iterdir()) for folder in (ours, alone)]


def test_results_and_files_are_plain_pythons(outcomes):
    done, expected, (ours, alone) = outcomes
    assert json.loads(done.stdout) == expected
    assert ours == alone


def test_the_work_was_split_in_threads_and_in_the_scripts_own_operator_too(outcomes):
    assert "100% of the work was split over 3 ranks" in outcomes[0].stderr
    assert "script.shifted" not in outcomes[0].stderr


def test_next_to_nothing_of_the_standard_library_is_patched(tmp_path):
    source = """
        import gc, sys, types
        ours = [each for each in gc.get_objects() if type(each) is types.FunctionType]
        ours = {id(each) for each in ours if "/abreast/" in each.__code__.co_filename}
        modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in sys.stdlib_module_names]
        classes = {kind for module in modules for kind in vars(module).values() if type(kind) is type}
        attributes = [each for owner in (*modules, *classes) for each in vars(owner).items()]
        print(*sorted(name for name, value in attributes if id(value) in ours))
    """
    # They let threads cut, give C++ extensions whole tensors, and keep signals' handlers out of operators.
    assert run_script(tmp_path, source).stdout.split() == [
        "_profile_hook",
        "exec_module",
        "getsignal",
        "signal",
        "wait",
        "wait3",
        "wait4",
        "waitpid",
    ]


def test_what_cpu_brings_from_a_card_is_an_ordinary_tensor(tmp_path):
    source = """
        import torch
        y = torch.nn.Linear(4, 3).cuda()(torch.randn(6, 4).cuda())
        torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.set_per_process_memory_fraction(0.5)
        print([type(each) is torch.Tensor for each in (y, y.cpu(), y.sum().cpu(), y.to("cpu", torch.float64))])
    """
    done = run_script(tmp_path, source, "--simulate")
    assert done.stdout == "[False, True, True, True]\n", done.stderr
