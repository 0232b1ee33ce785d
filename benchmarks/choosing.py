"""Which weights of a run are best on clips that chose nothing: the digits and the ASR example, over five seeds.

Clips 20-49 train, 5-9 choose, and 10-19 are scored. Every way of choosing gets the same run.
"""

import argparse
import os
import runpy
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness
from raytrain import Config, Trainer, average, evaluate
from raytrain.display import show_nothing

EXAMPLES = harness.ROOT / "examples"
SEEDS, STUDENT = 5, 2.776  # the 97.5% quantile of t, with 4 degrees of freedom
SETTINGS = {
    "cluster.workers": 0,
    "train.threads": 1,
    "report": False,
    "checkpoint.keep": "all",
    "checkpoint.nbest": [3, 10],
    "checkpoint.search": False,
    "checkpoint.refresh_batchnorm": None,
    "hooks": ["step_average", {"name": "ema", "decay": 0.99, "warmup": True}],
}
Scores = dict[str, dict[str, float]]  # by way of choosing


def digits(recordings: str, folder: Path) -> tuple[Config, Any]:
    sets = {"data.train": {"path": recordings, "ids": "_[2-4][0-9]$"}, "data.valid.path": recordings}
    config = Config.load(EXAMPLES / "digits/digits.yaml", sets | {"checkpoint.best": "valid.loss:min"})
    return config, {"path": recordings, "ids": "_1[0-9]$"}


def asr(recordings: str, folder: Path) -> tuple[Config, Any]:
    script = runpy.run_path(str(EXAMPLES / "asr/join.py"))
    sets = script["SETS"]
    sets["train"] = (range(20, 50), *sets["train"][1:])
    sets |= {f"test_{name}": (range(10, 20), *sets[name][1:]) for name in ("clean", "noisy")}
    script["join"](recordings, folder)
    valid, test = ([{"path": f"{folder}/{each}{name}.jsonl"} for name in ("clean", "noisy")] for each in ("", "test_"))
    return Config.load(EXAMPLES / "asr/asr.yaml", {"data.train": f"{folder}/train.jsonl", "data.valid": valid}), test


def one_seed(config: Config, test: Any, has_batchnorm: bool) -> Scores:
    run, name = Trainer(config, show=show_nothing).fit().output, config.criteria[0].name

    def scored(weights: str) -> dict[str, float]:
        return evaluate(run, weights, overrides={"data.valid": test})

    found = {
        "Best epoch": scored(f"{name}.best.pth"),
        "Last epoch": scored("latest.pth"),
        "10 best, ESPnet's default": scored(f"{name}.ave_10best.pth"),
        "3 best": scored(f"{name}.ave_3best.pth"),
        "EMA, at the end": scored(f"{config.train.epochs}epoch.ema.pth"),
        "Search, with step_average": scored(*average(run, search=True)),
    }
    if has_batchnorm:
        refreshed = average(run, search=True, overrides={"checkpoint.refresh_batchnorm": 10})
        found["The same, with refresh_batchnorm"] = scored(*refreshed)
    for file in Path(run).glob("*.step_mean.pth"):
        file.unlink()
    return found | {"Search, among epochs alone": scored(*average(run, search=True))}


def interval(values: list[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.2f} ± {STUDENT * statistics.stdev(values) / SEEDS**0.5:.2f}"


def report(title: str, runs: list[dict[str, float]]) -> None:
    rows = [
        (way, interval([run[way] for run in runs]), interval([run[way] - run["Best epoch"] for run in runs], "+"))
        for way in runs[0]
    ]
    print(f"\n{harness.table([title, 'mean, 95%', 'less the best epoch'], rows)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdd", default=os.environ.get("FSDD"), help="the spoken digits' recordings folder")
    if not (recordings := parser.parse_args().fsdd):
        print("skipped: set FSDD to the spoken digits' recordings folder")
        return
    figures = {
        digits: {
            "Digits: errors, %": lambda own: 100 - 100 * own["acc"],
            "Digits: loss x 100": lambda own: 100 * own["loss"],
        },
        asr: {"ASR: WER, %": lambda own: 100 * own["wer"]},
    }
    for example, own_figures in figures.items():
        with tempfile.TemporaryDirectory() as folder:
            config, test = example(os.path.abspath(recordings), Path(folder))
            seeds = [config.override(SETTINGS | {"seed": seed, "output": f"{folder}/{seed}"}) for seed in range(SEEDS)]
            runs = [one_seed(each, test, has_batchnorm=example is digits) for each in seeds]
        for title, figure in own_figures.items():
            report(title, [{way: figure(scores) for way, scores in run.items()} for run in runs])


if __name__ == "__main__":
    main()
