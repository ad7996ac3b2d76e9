"""How fast a model runs on the CPU: the original, the peers' outputs, scopefuse's, and a hand-built graph.

    python -m tests.benchmarks.side_by_side DIRECTORY [NAME ...] --export
    python -m tests.benchmarks.side_by_side DIRECTORY [NAME ...] [--threads N] [--profile]

Only --export needs torch. DIRECTORY keeps the exports and the peers' outputs; scopefuse's are written on every run.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from tests.benchmarks import architectures
from tests.benchmarks.architectures import SMOLLM2_135M, export_text_model
from tests.benchmarks.bound_session import Workload, ort
from tests.benchmarks.gated_delta import export_gated_delta_layer
from tests.benchmarks.measure import header, python, row
from tests.benchmarks.random_models import HAND_BUILT, ORIGINAL


@dataclass(frozen=True)
class Model:
    export: Callable[[Path], None]
    optimizer_hints: tuple[str, int, int]
    """What onnxruntime.transformers must be told: the model type, the head count and the width."""
    workloads: Sequence[Workload]
    is_default: bool = True
    is_interleaved: bool = True
    """Whether all variants fit in memory together, so that they can take turns."""


def for_both_exporters(name, export, *settings, defaults=("dynamo",)):
    return {
        f"{name}_{exporter}": Model(partial(export, dynamo=exporter == "dynamo"), *settings, exporter in defaults)
        for exporter in EXPORTERS
    }


EXPORTERS = ("dynamo", "script")
DECODING = [Workload(1, 128), Workload(1, 2048), Workload(1, 1, 128), Workload(1, 1, 2048)]
ENCODING = [Workload(1, 128), Workload(1, 512)]
SHORT_PROMPTS = [Workload(1, 1, 128), Workload(1, 16), Workload(1, 128)]
ONE_SAMPLE = [Workload(1, 1)]

export_llama = partial(export_text_model, model_type="llama", layer_count=4, **SMOLLM2_135M)
export_llama_1b = partial(export_text_model, model_type="llama", layer_count=1)
export_bert = partial(export_text_model, model_type="bert", layer_count=2)

MODELS = {
    **for_both_exporters("llama", export_llama, ("qwen3", 9, 576), DECODING, defaults=EXPORTERS),
    **for_both_exporters("llama_1b", export_llama_1b, ("qwen3", 32, 2048), DECODING, defaults=()),
    **for_both_exporters("bert", export_bert, ("bert", 12, 768), ENCODING, defaults=EXPORTERS),
    **for_both_exporters("vit", architectures.export_vit, ("vit", 12, 768), ONE_SAMPLE),
    **for_both_exporters("whisper", architectures.export_whisper_encoder, ("bart", 8, 512), ONE_SAMPLE),
    **for_both_exporters("unet", architectures.export_unet, ("unet", 0, 0), ONE_SAMPLE),
    "mixtral": Model(architectures.export_mixtral, ("qwen3", 16, 1024), SHORT_PROMPTS, is_interleaved=False),
    # The exporter unrolls the loop over chunks, so each length is a model of its own.
    **{
        f"gated_delta_{count}": Model(
            partial(export_gated_delta_layer, token_count=count), ("qwen3", 16, 1024), [Workload(1, count)]
        )
        for count in (1, 128, 2048)
    },
}

# The fusions that it is told to skip emit ops which only have CUDA kernels.
OPTIMIZER = """
import sys
from onnxruntime.transformers.optimizer import FusionOptions, optimize_model
source, output, kind, head_count, width = sys.argv[1:]
options = FusionOptions(kind)
for name in "nhwc_conv group_norm skip_group_norm bias_splitgelu packed_qkv packed_kv bias_add".split():
    setattr(options, f"enable_{name}", False)
optimize_model(source, kind, int(head_count), int(width), options, opt_level=0).save_model_to_file(output, True)
"""
ONNXSCRIPT = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
onnx_ir.save(optimize_for_ort(onnx_ir.load(sys.argv[1]))[0], sys.argv[2], external_data="onnxscript.data")
"""
PEERS = {"onnxruntime.transformers": OPTIMIZER, "onnxscript": ONNXSCRIPT}
TARGETS = {
    "--target onnx": {"target": "onnx"},
    "--target onnxruntime": {"target": "onnxruntime"},
    "the same with --assume": {"target": "onnxruntime", "assume": {"attention_mask": "ones"}},
}
ASSUMING = list(TARGETS)[-1]
PADDED_WORKLOADS = [Workload(2, 12, padding="right"), Workload(2, 12, padding="left")]
MAX_ERROR = 1e-3
MIN_ROUND_COUNT, MAX_ROUND_COUNT, SECONDS_PER_VARIANT = 3, 60, 0.3
SECONDS_PER_TURN = 0.02


def export(name, directory):
    """The marker is written last, so an export that was interrupted is repeated."""
    if not (marker := directory / name / "exported").exists():
        marker.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name].export(marker.with_name(ORIGINAL))
        marker.touch()


def run_peers(source, hints):
    """Return the output of each peer that has one. A failure is cached too."""
    paths = {}
    for peer, script in PEERS.items():
        output, log = source.with_name(f"{peer}.onnx"), source.with_name(f"{peer}.error")
        if not (output.exists() or log.exists()):
            process = subprocess.run(python(script, source, output, *map(str, hints)), capture_output=True, text=True)
            if process.returncode:
                log.write_text(process.stderr)
        if log.exists():
            messages = re.findall(r"^\w*(?:Error|Exception)\b.*", log.read_text(), re.MULTILINE)
            print(f"{peer} fails: {messages[-1][:200] if messages else log}")
        else:
            paths[peer] = output
    return paths


def run_scopefuse(source, directory, has_mask):
    import scopefuse

    paths = {}
    for variant, options in TARGETS.items():
        if has_mask or "assume" not in options:
            paths[variant] = Path(directory, f"{len(paths)}.onnx")
            scopefuse.fuse(source, **options).save(paths[variant])
    return paths


def open_session(path, thread_count, profile_prefix=None, *, saves_memory=False):
    options = ort.SessionOptions()
    # A memory pattern allocates the intermediate tensors a second time.
    options.enable_mem_pattern = not saves_memory
    options.log_severity_level, options.intra_op_num_threads = 4, thread_count
    # The sessions alternate, and an idle one must not spin on a core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def create_feed(session, workload):
    """A float input has the batch size on its first axis. Its other dynamic axes are those of a cache or a sequence."""
    feed = {}
    for spec in session.get_inputs():
        if spec.type == "tensor(int64)":
            feed[spec.name] = np.ascontiguousarray(workload.create_input(spec.name, spec.shape))
            continue
        length = workload.past_length if spec.name.startswith("past") else workload.token_count
        shape = [
            size if isinstance(size, int) else length if axis else workload.batch_size
            for axis, size in enumerate(spec.shape)
        ]
        feed[spec.name] = np.random.default_rng(list(spec.name.encode())).standard_normal(shape, np.float32)
    return feed


class Reference:
    """The original's inputs and outputs for each workload. The original must be the first to be measured."""

    def __init__(self):
        self._feeds, self._outputs = {}, {}

    def bind_feed(self, session, workload):
        if workload not in self._feeds:
            self._feeds[workload] = create_feed(session, workload)
        return partial(
            session.run, None, {spec.name: self._feeds[workload][spec.name] for spec in session.get_inputs()}
        )

    def measure_error(self, session, workload):
        """Return the largest error in any output, relative to that output's largest element, or None if it raises."""
        try:
            outputs = self.bind_feed(session, workload)()
        except Exception:
            if workload not in self._outputs:
                raise
            return None
        if workload.padding:
            outputs = [outputs[0][workload.create_mask() == 1]]
        pairs = zip(outputs, self._outputs.setdefault(workload, outputs), strict=True)
        return float(
            np.max([np.abs(x - y).max() / np.abs(y).max() if x.shape == y.shape else np.inf for x, y in pairs])
        )

    def measure_errors(self, sessions, workloads):
        """Return the largest error of each session that runs on all `workloads`. NaN is the largest."""
        errors = {name: [self.measure_error(session, each) for each in workloads] for name, session in sessions.items()}
        return {name: float(np.max(values)) for name, values in errors.items() if None not in values}


def measure_milliseconds(runs, clock):
    """Return the best time of each run, over rounds in which they take turns. A fast run repeats in its turn."""
    times = {variant: [] for variant in runs}
    deadline = clock() + SECONDS_PER_VARIANT * len(runs)
    for round_index in range(MAX_ROUND_COUNT):
        if round_index >= MIN_ROUND_COUNT and clock() > deadline:
            break
        for variant, run in runs.items():
            turn_deadline = clock() + SECONDS_PER_TURN
            while (start := clock()) < turn_deadline:
                run()
                times[variant].append(1e3 * (clock() - start))
    return {variant: min(values) for variant, values in times.items()}


def measure_sessions(sessions, model, reference, clock, *, has_mask):
    """Return the cells of each column, by variant. Checking the outputs also warms the sessions up."""
    errors = reference.measure_errors(sessions, model.workloads)
    columns = {}
    for workload in model.workloads:
        runs = {variant: reference.bind_feed(sessions[variant], workload) for variant in errors}
        columns["ms" if model.workloads is ONE_SAMPLE else f"{workload}, ms"] = measure_milliseconds(runs, clock)
    means = {variant: statistics.geometric_mean(times[variant] for times in columns.values()) for variant in errors}
    columns |= {"geometric mean": means, "error": errors}
    if has_mask:
        columns["error with padding"] = reference.measure_errors(sessions, PADDED_WORKLOADS)
    return columns


def format_number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.1g}"


def print_profile(variant, path, workload, thread_count, reference):
    with TemporaryDirectory() as directory:
        session = open_session(path, thread_count, str(Path(directory, "profile")))
        for _ in range(2):
            reference.bind_feed(session, workload)()
        events = json.loads(Path(session.end_profiling()).read_text())
    # The time of an If or a Loop includes that of the kernels inside it.
    kernels = [e for e in events if e["name"].endswith("_kernel_time") and e["args"]["op_name"] not in ("If", "Loop")]
    milliseconds = Counter()
    for event in kernels[len(kernels) // 2 :]:
        milliseconds[event["args"]["op_name"]] += event["dur"] / 1e3
    longest = ", ".join(f"{op} {format_number(value)}" for op, value in milliseconds.most_common(8))
    print(f"{variant}, {workload}: {len(kernels) // 2} kernels, {format_number(milliseconds.total())} ms: {longest}")


def open_sessions(paths, thread_count):
    sessions = {}
    for variant, path in paths.items():
        try:
            sessions[variant] = open_session(path, thread_count, saves_memory=len(paths) == 1)
        except Exception as error:
            print(f"{variant} does not load: {str(error)[:200]}")
    return sessions


def compare_variants(name, directory, thread_count, *, profile):
    """Print a table, and return the geometric mean of each variant that is correct without padding."""
    model, source = MODELS[name], directory / name / ORIGINAL
    print(f"\n{name}")
    has_mask = any(spec.name == "attention_mask" for spec in onnx.load(source, load_external_data=False).graph.input)
    # On one thread, the process's own time leaves out the other work on the machine.
    clock = time.process_time if thread_count == 1 else time.perf_counter
    with TemporaryDirectory(dir=directory) as workspace:
        peers = run_peers(source, model.optimizer_hints)
        paths = {"original": source, **peers, **run_scopefuse(source, workspace, has_mask)}
        if source.with_name(HAND_BUILT).exists():
            paths["hand-built"] = source.with_name(HAND_BUILT)
        reference, columns = Reference(), defaultdict(dict)
        for group in [paths] if model.is_interleaved else [{variant: path} for variant, path in paths.items()]:
            measured = measure_sessions(open_sessions(group, thread_count), model, reference, clock, has_mask=has_mask)
            for title, cells in measured.items():
                columns[title] |= cells
        header("variant", *columns)
        for variant in paths:
            row(
                variant,
                *(format_number(cells[variant]) if variant in cells else "raises" for cells in columns.values()),
            )
        means = {key: mean for key, mean in columns["geometric mean"].items() if columns["error"][key] < MAX_ERROR}
        for workload, variant in itertools.product(model.workloads if profile else (), means):
            print_profile(variant, paths[variant], workload, thread_count, reference)
    return means


def print_summary(results):
    print("\nSpeed relative to the fastest of the original and the peers' outputs that are correct without padding")
    header("model", "best peer", *TARGETS, "hand-built", "--assume over hand-built")
    for name, means in results.items():
        best = min((variant for variant in ("original", *PEERS) if variant in means), key=means.get)
        pairs = [*((best, variant) for variant in (*TARGETS, "hand-built")), ("hand-built", ASSUMING)]
        row(name, best, *(f"{means[a] / means[b]:.2f}x" if {a, b} <= means.keys() else "" for a, b in pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--all", action="store_true", help="include the models that are not run by default")
    parser.add_argument("--export", action="store_true", help="write the models that DIRECTORY lacks, and time nothing")
    parser.add_argument("--threads", type=int, default=1, help=f"for each op, of {os.process_cpu_count()} cores")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    args = parser.parse_args()
    if unknown := set(args.names) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    names = args.names or [name for name, model in MODELS.items() if model.is_default or args.all]
    if args.export:
        for name in names:
            export(name, args.directory)
            run_peers(args.directory / name / ORIGINAL, MODELS[name].optimizer_hints)
    elif missing := [name for name in names if not (args.directory / name / "exported").exists()]:
        parser.error(f"run with --export first, for {', '.join(missing)}")
    else:
        print_summary({n: compare_variants(n, args.directory, args.threads, profile=args.profile) for n in names})


if __name__ == "__main__":
    main()
