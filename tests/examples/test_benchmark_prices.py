"""Refitting the cost model. Nothing here depends on how long a kernel takes."""

import json
import shutil
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest

pytest.importorskip("scipy")

from benchmarks.prices import clocks, regret
from benchmarks.prices.__main__ import main
from benchmarks.prices.fit import current_offers, fit
from benchmarks.prices.measurements import Measurements, Trial
from benchmarks.prices.model import Model, PriceSets
from benchmarks.prices.survey import Survey
from benchmarks.prices.workloads import workloads
from ck_py._binding.library import library_for
from ck_py._binding.problem import rank
from ck_py.generator import Target
from ck_py.generator.operations import OPERATIONS
from ck_py.generator.prices import FOLDER, read_table, table_for

_CARD = {"threads_per_unit": 2048, "grid_barrier": 1, "bytes_per_second": 3.35e12}
DEVICES = {
    "cpu": {
        "name": "Some CPU",
        "architecture": "x86_64",
        "units": 8,
        "unit_cache_bytes": 2**20,
        "cache_bytes": 2**25,
        "bytes_per_second": 8e10,
    },
    "cuda:sm_90": _CARD
    | {
        "name": "H100",
        "architecture": "sm_90",
        "units": 132,
        "shared_bytes_per_unit": 228 << 10,
        "shared_bytes_per_block": 227 << 10,
        "cache_bytes": 50 << 20,
    },
    "hip:gfx90a": _CARD
    | {
        "name": "MI210",
        "architecture": "gfx90a",
        "units": 104,
        "shared_bytes_per_unit": 2**16,
        "shared_bytes_per_block": 2**16,
        "cache_bytes": 8 << 20,
    },
}

_HEAD = {"format": 1, "target": "cpu", "device": DEVICES["cpu"], "fitted": [], "left_out": []}


class Imagined:
    """A device whose times are the model's own at other prices, with 1% of noise."""

    def __init__(self, model, target):
        self.model, self.target = model, target
        self.measurements = Measurements(target, DEVICES[target])
        self.table = table_for(Target.parse(target), self.measurements.model)
        self.old = np.array(list(self.table.prices.values()), float)
        self.draw = np.random.default_rng(1)
        self.true = self.old * 2.5 ** self.draw.normal(size=len(self.old))

    def problems(self, many, operations=tuple(OPERATIONS)):
        drawn = workloads(0, self.target != "cpu", operations, ("f16", "f32"), 1)
        return list(islice(drawn, many))

    def seconds(self, workload, schedules):
        return self.model.estimator(workload, schedules)(PriceSets(self.true[None]))[0]

    def clock(self, workload, schedules):
        noise = np.exp(self.draw.normal(0, 0.01, len(schedules)))
        return dict(zip(schedules, self.seconds(workload, list(schedules)) * noise, strict=True))

    def survey(self, problems):
        return Survey(self.model, self.clock, problems, np.inf).run(self.measurements, self.old)

    def true_regret(self, workload, prices):
        """Against every schedule that there is, whether timed or not."""
        picks = [self.model.pick(workload, each) for each in (prices, self.true)]
        picked, best = self.seconds(workload, picks)
        return picked / best


@pytest.fixture(params=list(DEVICES))
def imagined(request):
    with Model(library_for(Target.parse(request.param)), DEVICES[request.param]) as model:
        yield Imagined(model, request.param)


def only(*targets):
    return pytest.mark.parametrize("imagined", targets, indirect=True)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "prices")


def _contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_at_the_files_prices_the_model_answers_as_the_library_does(imagined):
    model, ffi = imagined.model, imagined.model.library.ffi
    fields = {
        n: v.encode() if isinstance(v, str) else v for n, v in DEVICES[imagined.target].items()
    }
    device = ffi.new("ckpy_device*", fields | {"struct_size": ffi.sizeof("ckpy_device")})
    for workload in imagined.problems(60):
        model.offers(workload, imagined.true, (2, 2))  # which must leave no trace
        ranked = rank(model.library, model.handle(workload), device).candidates
        offers = model.offers(workload, imagined.old)
        assert {(*one.schedule[::2], one.seconds) for one in offers} == {
            (one.name, one.explanation, one.estimated_seconds) for one in ranked if not one.refusal
        }
        assert model.pick(workload, imagined.old).instance == ranked[0].name


@only("cuda:sm_90", "hip:gfx90a")
def test_a_schedule_stays_the_same_at_other_prices(imagined):
    model, others = imagined.model, 0
    for workload in imagined.problems(60):
        cheapest = {one.schedule.instance: one for one in model.offers(workload, imagined.old)}
        for schedule, seconds, _ in model.offers(workload, imagined.true):
            (again,) = current_offers(model, Trial(workload, {schedule: 1}), imagined.old)
            assert again.seconds >= cheapest[schedule.instance].seconds
            assert imagined.seconds(workload, [schedule]) == [seconds]
            others += schedule != cheapest[schedule.instance].schedule
    assert others > 10


@only("cpu", "cuda:sm_90")
def test_the_fit_recovers_the_picks_of_other_prices(imagined):
    # A CPU's problem has few schedules, so it takes more problems to meet every price.
    new = imagined.survey(imagined.problems(1500 if imagined.target == "cpu" else 390))
    fitted, left_out = imagined.measurements.fitted, imagined.measurements.left_out
    assert {trial.workload.entry.name for trial in left_out} == set(OPERATIONS)
    assert not {trial.workload for trial in fitted} & {trial.workload for trial in left_out}
    before, after = (
        [imagined.true_regret(trial.workload, prices) for trial in left_out]
        for prices in (imagined.old, new)
    )
    assert max(after) < 1.1 < max(before)
    assert np.mean(after) < 1.003
    found = list(regret.regrets(imagined.model, left_out, imagined.old, new))
    assert len(found) == len(left_out)
    assert regret.means(found)[1] < regret.means(found)[0]
    # On a CPU even the true prices may keep to one thread where a team would be faster.
    assert imagined.target == "cpu" or regret.table(found).count("| yes |") == len(OPERATIONS)


@only("cpu", "cuda:sm_90")
def test_prices_that_the_times_do_not_determine_stay(imagined):
    new = imagined.survey(imagined.problems(60, ["batchnorm_infer"]))
    moved = np.array(list(imagined.table.prices))[new != imagined.old].tolist()
    assert moved
    assert not [name for name in moved if name.startswith(("rows_", "narrow_", "staged_"))]


@only("cpu")
def test_of_prices_that_only_count_together_one_stays(imagined):
    """A checksum's time shows only the bytes of a cycle over its length."""
    new = imagined.survey(imagined.problems(30, ["checksum"]))
    prices, old = dict(zip(imagined.table.prices, new, strict=True)), imagined.table.prices
    assert (prices["cycle"] == old["cycle"]) != (prices["far_bytes"] == old["far_bytes"])


@only("hip:gfx90a")
def test_a_refit_from_the_file_gives_the_same_prices_a_file_of_their_own(
    imagined, folder, tmp_path, capsys
):
    new, path = (  # enough problems that the old prices pick wrongly by more than the noise
        imagined.survey(imagined.problems(150, ["batchnorm_forward"])),
        tmp_path / "times.json",
    )
    imagined.measurements.save(path)
    assert Measurements.load(path) == imagined.measurements
    before = _contents(folder)
    main(["--refit", str(path), "--dry-run"], folder)
    assert _contents(folder) == before

    main(["--refit", str(path)], folder)
    assert f"Wrote {folder / 'gpu_gfx90a.toml'}" in capsys.readouterr().out
    assert before.items() < _contents(folder).items()
    written = table_for(Target.parse("hip:gfx90a"), "gfx90a", folder)
    assert list(written.prices.values()) == list(new)
    assert "100 problems on MI210" in written.origin
    assert table_for(Target.parse("hip:gfx908"), "gfx908", folder).name == "gpu_cdna2"


@only("cuda:sm_90")
def test_only_the_named_prices_are_fitted(imagined, folder, tmp_path, capsys):
    every = imagined.survey(imagined.problems(30, ["batchnorm_forward"]))
    names = np.array([*table_for(Target.parse("cuda:sm_90"), "sm_90").prices])
    # The furthest comes first: alone, one that hardly moved may be too poorly known to move at all.
    changed = every != imagined.old
    moved = names[changed][np.argsort(-abs(np.log(every[changed] / imagined.old[changed])))]
    assert len(moved) > 1
    one = fit(imagined.model, imagined.measurements.fitted, imagined.old, moved[0] + "*")
    assert moved[0] in names[one != imagined.old]
    assert all(name.startswith(moved[0]) for name in names[one != imagined.old])

    imagined.measurements.save(tmp_path / "times.json")
    with pytest.raises(SystemExit):
        main(["--refit", str(tmp_path / "times.json"), "--prices", "row_*"], folder)
    assert "'row_*' matches no price of gpu_hopper" in capsys.readouterr().err


@only("cuda:sm_90")
@pytest.mark.parametrize("is_better", [True, False])
def test_a_devices_own_file_is_replaced_only_by_better_prices(
    imagined, is_better, folder, tmp_path
):
    new, measurements = (
        imagined.survey(imagined.problems(45, ["batchnorm_forward"])),
        imagined.measurements,
    )
    if not is_better:
        for trial in measurements.left_out:
            trial.seconds[imagined.model.pick(trial.workload, imagined.old)] /= 10
    measurements.save(tmp_path / "times.json")
    main(["--refit", str(tmp_path / "times.json")], folder)
    table = read_table("gpu_hopper", folder)
    assert list(table.prices.values()) == list(new if is_better else imagined.old)
    assert table.serves == imagined.table.serves
    assert _contents(folder).keys() == _contents(FOLDER).keys()


@only("cuda:sm_90")
def test_times_of_schedules_that_have_changed_are_passed_over(imagined):
    (workload,) = imagined.problems(1)
    pick = imagined.model.pick(workload, imagined.old)
    gone = [
        pick._replace(explanation="otherwise"),
        pick._replace(instance="none"),
        pick._replace(ways=(10**6, -1)),
    ]
    trial = Trial(workload, dict.fromkeys([*gone, pick], 1e-4))
    assert [one.schedule for one in current_offers(imagined.model, trial, imagined.old)] == [pick]
    with pytest.raises(ValueError, match="measure again"):
        fit(imagined.model, [replace(trial, seconds=dict.fromkeys(gone, 1e-4))], imagined.old)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "no measurements"),
        ('{"format": 2}', "its format is 2"),
        ('{"format": 1}', "it lacks 'device'"),
        (json.dumps(_HEAD | {"fitted": [{"problem": {}, "times": []}]}), "needs times"),
        (json.dumps(_HEAD | {"device": {}}), "it lacks 'architecture'"),
        (json.dumps(_HEAD | {"device": DEVICES["cpu"] | {"units": "two"}}), "the device"),
        (json.dumps(_HEAD | {"target": "tpu"}), "target"),
    ],
)
def test_a_bad_file_of_measurements_is_refused(content, cause, folder, tmp_path, capsys):
    (path := tmp_path / "times.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main(["--refit", str(path)], folder)
    assert cause in capsys.readouterr().err
    assert _contents(folder) == _contents(FOLDER)


@pytest.mark.parametrize(
    ("target", "operations"),
    [
        ("cpu", list(OPERATIONS)),
        ("emulator:wave32", ["moments"]),
        pytest.param("", list(OPERATIONS), marks=pytest.mark.gpu),
    ],
    ids=["cpu", "emulator", "gpu"],
)
def test_the_command_times_each_operation(target, operations, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CK_PY_HOST_TARGET", target)
    monkeypatch.setattr(clocks, "seconds_waited", lambda: 0)
    path, wanted = tmp_path / "new" / "times.json", 3 * len(operations)
    flags = f"--problems {wanted} --shrink 2048 --dtype f32 --output {path} --operation"
    assert main([*flags.split(), *operations], folder) == 0
    assert json.loads(path.read_text())["format"] == 1
    measurements = Measurements.load(path)
    trials = measurements.fitted + measurements.left_out
    assert len(trials) == wanted
    assert {trial.workload.entry.name for trial in trials} == set(operations)
    assert max(len(trial.seconds) for trial in trials) > 1
    assert _contents(folder) == _contents(FOLDER)


def test_a_busy_machine_gives_no_prices(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CK_PY_HOST_TARGET", "cpu")
    monkeypatch.setattr(clocks, "seconds_waited", count(step=1000).__next__)
    flags = f"--problems 3 --operation checksum --output {tmp_path / 'times.json'}"
    with pytest.raises(SystemExit, match="2"):
        main(flags.split(), folder)
    assert "too busy" in capsys.readouterr().err
    assert not (tmp_path / "times.json").exists()
    assert _contents(folder) == _contents(FOLDER)
