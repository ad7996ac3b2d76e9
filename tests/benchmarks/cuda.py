"""Float16 models on onnxruntime's CUDA provider: the original, scopefuse's, the peers' and a hand-built graph.

    python -m tests.benchmarks.cuda DIRECTORY [NAME ...] [--profile]

Needs onnxruntime-gpu, torch, transformers and onnxscript, and `scopefuse` on the PATH. Models that are already in
DIRECTORY are reused.
"""

import argparse
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks import random_models
from tests.benchmarks.bound_session import BoundSession, Workload, compute_error
from tests.benchmarks.measure import header, python, row

OPTIMIZER = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
source, output, kind, head_count, width = sys.argv[1:]
optimize_model(source, kind, int(head_count), int(width), opt_level=0, use_gpu=True).save_model_to_file(output, True)
"""
ONNXSCRIPT = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
onnx_ir.save(optimize_for_ort(onnx_ir.load(sys.argv[1]))[0], sys.argv[2], external_data="onnxscript.data")
"""
PEERS = ("onnxruntime.transformers", "onnxscript")
OPTIMIZER_HINTS = {"llama": ("gpt2", "32", "2048"), "bert": ("bert", "12", "768")}
LAYER_COUNTS = {"llama": 8, "bert": 12}
WORKLOADS = {
    "llama": [Workload(1, 128), Workload(1, 2048), Workload(1, 1, 128), Workload(1, 1, 2048)],
    "bert": [Workload(1, 128), Workload(8, 128), Workload(1, 512), Workload(32, 512)],
}
PADDED_WORKLOADS = [Workload(3, 40, padding="right"), Workload(3, 40, padding="left")]
CACHE_CAPACITY = 2304
ROUND_COUNT, ROUND_SECONDS, GENERATED_TOKEN_COUNT = 9, 0.03, 16


def list_commands(model_type, source):
    """Return the command that writes each variant, as a function of its output path."""

    def fuse(*options, target="onnxruntime-cuda"):
        return lambda output: ("scopefuse", "fuse", source, "-o", output, "--target", target, *options)

    return {
        "onnxruntime.transformers": lambda output: python(OPTIMIZER, source, output, *OPTIMIZER_HINTS[model_type]),
        "onnxscript": lambda output: python(ONNXSCRIPT, source, output),
        "scopefuse_default-target": fuse(target="onnx"),
        "scopefuse": fuse(),
        "scopefuse_right-padded": fuse("--assume", "attention_mask=right-padded"),
        "scopefuse_ones": fuse("--assume", "attention_mask=ones"),
    }


def write_variants(name, directory):
    """Return the path of each variant that could be written."""
    model_type, source = random_models.RECIPES[name].repository, directory / name / random_models.ORIGINAL
    hand_built = source.with_name(random_models.HAND_BUILT)
    if not hand_built.exists():
        arguments = source.parent, name, "--layers", str(LAYER_COUNTS[model_type])
        subprocess.run([sys.executable, "-m", random_models.__name__, *arguments], check=True, capture_output=True)
    commands = list_commands(model_type, source)
    paths = {variant: source.with_name(f"{variant}.onnx") for variant in commands}

    def write(variant):
        if not paths[variant].exists():
            process = subprocess.run(commands[variant](paths[variant]), capture_output=True, text=True)
            if process.returncode:
                print(f"{name}, {variant}: {process.stderr.strip().splitlines()[-1]}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, commands))
    written = {variant: path for variant, path in paths.items() if path.exists()}
    return {"original": source, **written, "hand-built": hand_built}


def open_sessions(paths, workload, device):
    def open_session(variant):
        try:
            return BoundSession(paths[variant], device, workload)
        except Exception as error:
            print(f"{variant} does not run: {str(error)[:200]}")

    with ThreadPoolExecutor() as pool:
        sessions = dict(zip(paths, pool.map(open_session, paths), strict=True))
    return {variant: session for variant, session in sessions.items() if session}


def try_each(sessions, function):
    """Return the result for each session that does not raise an error."""
    results = {}
    for variant, session in sessions.items():
        try:
            results[variant] = function(session)
        except Exception:
            continue
    return results


def measure_milliseconds(runs):
    """Return the median latency of each run. They alternate, so that a drift of the clock affects them equally."""
    samples = {variant: [] for variant in runs}
    for _ in range(ROUND_COUNT):
        for variant, run in runs.items():
            run()
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                run()
                samples[variant].append(1e3 * (time.perf_counter() - start))
    return {variant: statistics.median(values) for variant, values in samples.items()}


def measure_generation(session, capacity=None):
    """Return the mean latency of steps whose cache lengths the session has not run before."""
    runs = [session.bind(Workload(1, 1, 300 + step), capacity, warm_up=False) for step in range(GENERATED_TOKEN_COUNT)]
    start = time.perf_counter()
    for run in runs:
        run()
    return 1e3 * (time.perf_counter() - start) / len(runs)


def compare_outputs(sessions, workloads):
    """Return the largest relative error of each variant against the original."""
    errors = {variant: [] for variant in sessions}
    for workload in workloads:
        outputs = try_each(sessions, lambda session, workload=workload: session.bind(workload).read_output())
        for variant in sessions:
            errors[variant].append(compute_error(outputs.get(variant), outputs["original"], workload))
    return {variant: max(values) for variant, values in errors.items()}


def print_table(columns, variants):
    header("variant", *columns)
    for variant in variants:
        row(variant, *(f"{column[variant]:.3g}" if variant in column else "fails" for column in columns.values()))


def compare_variants(name, paths, device, *, profile):
    workloads = WORKLOADS[random_models.RECIPES[name].repository]
    print(f"\n{name}: milliseconds, and the speed relative to the best peer and to the hand-built graph")
    sessions = open_sessions(paths, workloads[0], device)
    columns = {str(w): measure_milliseconds(try_each(sessions, lambda s, w=w: s.bind(w))) for w in workloads}
    errors = compare_outputs(sessions, workloads)
    complete = [variant for variant in sessions if all(variant in column for column in columns.values())]
    means = {variant: statistics.geometric_mean(c[variant] for c in columns.values()) for variant in complete}
    best_peer = min(means[variant] for variant in ("original", *PEERS) if errors.get(variant, 1) < 0.02)
    columns["vs best peer"] = {variant: best_peer / mean for variant, mean in means.items()}
    columns["vs hand-built"] = {variant: means["hand-built"] / mean for variant, mean in means.items()}
    columns["error"] = errors
    columns |= {f"error, {w.padding}-padded": compare_outputs(sessions, [w]) for w in PADDED_WORKLOADS}
    print_table(columns, sessions)
    if decoding := [workload for workload in workloads if workload.past_length]:
        compare_decoding(sessions, decoding)
    for variant, session in sessions.items():
        print(f"{variant}: {session.placement}")
    for workload in workloads[1::2] if profile else ():
        for variant, run in try_each(sessions, lambda session, workload=workload: session.bind(workload)).items():
            print(f"{variant}, {workload}: {run.profile_kernels()}")


def compare_decoding(sessions, workloads):
    """With past and present in one buffer, where a variant allows that, and with a cache that grows."""
    columns = {}
    for workload in workloads:
        expected = sessions["original"].bind(workload).read_output()
        runs = try_each(sessions, lambda session, workload=workload: session.bind(workload, CACHE_CAPACITY))
        runs = {name: run for name, run in runs.items() if compute_error(run.read_output(), expected, workload) < 0.02}
        columns[f"{workload}, one buffer"] = measure_milliseconds(runs)
    sharing = {variant: sessions[variant] for variant in runs}
    columns["new lengths"] = try_each(sessions, measure_generation)
    columns["new lengths, one buffer"] = try_each(sharing, lambda session: measure_generation(session, CACHE_CAPACITY))
    print_table(columns, sessions)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(random_models.RECIPES)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for testing this script")
    parser.add_argument("--profile", action="store_true", help="list the GPU kernels that take the most time")
    args = parser.parse_args()
    names = args.names or list(random_models.RECIPES)
    with ThreadPoolExecutor() as pool:
        variants = list(pool.map(lambda name: write_variants(name, args.directory), names))
    for name, paths in zip(names, variants, strict=True):
        compare_variants(name, paths, args.device, profile=args.profile)


if __name__ == "__main__":
    main()
