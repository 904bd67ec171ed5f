"""Time costheta and its peers with equal thread counts, and check that their results match."""

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import sys
from pathlib import Path

import harness
import peer_worker

# Each library reads these variables at import to select its kernels, so this module imports
# NumPy, costheta and the peers only inside functions.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi,+bmi2",
    "OPENBLAS_CORETYPE": "Haswell",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    # NumKong and SimSIMD read no variable, so worker_peers.py applies this one.
    "BENCHMARK_SIMD_CAPABILITIES": "serial haswell",
}

# Suite name: (module, function). A module is imported only if one of its suites runs.
# Each parameter of a function names its input: `worker` (the process that runs the peers in
# peer-requirements.txt), `embeddings`, `gpu_embeddings`, or an option such as `wordnet`.
COMPARISON_SUITES = {
    "search": ("bench_search", "iter_search_comparisons"),
    "joins": ("bench_search", "iter_join_comparisons"),
    "sizes": ("bench_search", "iter_small_input_comparisons"),
    "widths": ("bench_search", "iter_dimension_comparisons"),
    "hard": ("bench_search", "iter_worst_case_comparisons"),
    "formulas": ("bench_search", "iter_formula_comparisons"),
    "tensors": ("bench_tensors", "iter_tensor_comparisons"),
    "transformer": ("bench_tensors", "iter_transformer_comparisons"),
    "sparse": ("bench_sparse", "iter_join_comparisons"),
    "sparse_range": ("bench_sparse", "iter_parameter_comparisons"),
    "embedding": ("bench_models", "iter_embedding_comparisons"),
    "hybrid": ("bench_models", "iter_hybrid_comparisons"),
    "photo_speed": ("bench_images", "iter_descriptor_comparisons"),
    "sparse_formulas": ("bench_sparse", "iter_formula_comparisons"),
    "records": ("bench_records", "iter_record_comparisons"),
    "name_speed": ("bench_linkage", "iter_name_comparisons"),
    "vectorize": ("bench_text", "iter_vectorize_comparisons"),
    "collection": ("bench_text", "iter_collection_comparisons"),
    "recommend": ("bench_recommend", "iter_recommender_comparisons"),
    "gpu": ("bench_gpu", "iter_search_comparisons"),
    "gpu_sizes": ("bench_gpu", "iter_size_comparisons"),
    "gpu_hard": ("bench_gpu", "iter_worst_case_comparisons"),
}
# These functions print their own tables.
REPORT_SUITES = {
    "record_quality": ("bench_records", "report_record_quality"),
    "linkage_quality": ("bench_linkage", "report_linkage_quality"),
    "people_speed": ("bench_linkage", "report_person_dedupe"),
    "dask_speed": ("bench_dask", "report_dask_speed"),
    "dask_memory": ("bench_dask", "report_dask_memory"),
    "approximate": ("bench_approximate", "report_approximate_search"),
    "interfaces": ("bench_end_to_end", "report_task_durations"),
    "million_names": ("bench_records", "report_large_dedupe"),
    "models": ("bench_models", "report_model_quality"),
    "ranking": ("bench_text", "report_ranking_quality"),
    "recommend_quality": ("bench_recommend", "report_recommender_quality"),
    "footprint": ("bench_end_to_end", "report_startup_costs"),
    "explain": ("bench_end_to_end", "report_explain_overhead"),
    "photo_copies": ("bench_images", "report_duplicate_detection"),
    "saved": ("bench_storage", "report_saved_collections"),
    "streamed": ("bench_storage", "report_streamed_build"),
    "identify": ("bench_recognition", "report_identify_accuracy"),
    "locate": ("bench_recognition", "report_locate_accuracy"),
}
SUITES = COMPARISON_SUITES | REPORT_SUITES
OPTIONAL_DATASETS = [
    "place-names",
    "cranfield",
    "abt-buy",
    "movielens",
    "stsb",
    "orl-faces",
    "photos",
]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"{', '.join(SUITES)} (default: all that need no GPU)"
    )
    parser.add_argument("--vectors", type=Path, help="a .npy file that replaces the embeddings")
    parser.add_argument(
        "--wordnet",
        type=Path,
        default=Path("/usr/share/wordnet"),
        help="the directory of WordNet's data.* files",
    )
    parser.add_argument(
        "--gcide",
        type=Path,
        default=Path("/usr/share/dictd/gcide.dict.dz"),
        help="the dictionary whose passages the GPU suites embed and `interfaces` reads",
    )
    for name in OPTIONAL_DATASETS:
        parser.add_argument(
            f"--{name}", type=Path, help="the dataset's directory (default: skip the dataset)"
        )
    parser.add_argument(
        "--linkage-data",
        type=Path,
        help="the directory that contains abt-buy, chicago-sites and records "
        "(default: `linkage_quality` uses only generated tables)",
    )
    parser.add_argument(
        "--row-count",
        type=int,
        help="the input size of `name_speed` (default: 1,000 and 200,000) "
        "and `people_speed` (default: 1,000,000)",
    )
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="the model that computes the embeddings (default: %(default)s)",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "costheta-benchmarks",
        help="the directory of cached embeddings (default: %(default)s)",
    )
    parser.add_argument(
        "--peer-python",
        type=Path,
        default=peer_worker.DEFAULT_PYTHON,
        help="the interpreter that has peer-requirements.txt installed (default: %(default)s)",
    )
    parser.add_argument("--threads", type=int, help="for every library (default: all cores)")
    parser.add_argument("--avx2", action="store_true", help="restrict every library to AVX2")
    parser.add_argument("--only", default="", help="run only comparisons whose name contains this")
    return parser.parse_args()


def _select_faiss_blas_kernels():
    """Use NumPy's kernel type in faiss, whose older OpenBLAS misses AVX-512 on unknown CPUs."""
    import numpy  # noqa: F401
    from threadpoolctl import threadpool_info

    if any(pool.get("architecture") == "SkylakeX" for pool in threadpool_info()):
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")


def _hide_faiss_blas_from_sklearn():
    """Remove faiss's OpenBLAS from scikit-learn's thread pool controller.

    scikit-learn stops limiting BLAS inside its OpenMP loops if any loaded OpenBLAS uses OpenMP.
    faiss's does, but scikit-learn calls SciPy's, which would then oversubscribe the cores.
    """
    from sklearn.utils.parallel import _get_threadpool_controller

    controller = _get_threadpool_controller()
    controller.lib_controllers = [
        library for library in controller.lib_controllers if "faiss" not in library.filepath
    ]


def load_input(arguments, input_name):
    """Return the embeddings that `input_name` names, or else the option with that name."""
    import numpy as np
    import text_corpora
    import vector_corpora

    if input_name not in ("embeddings", "gpu_embeddings"):
        return getattr(arguments, input_name)
    if arguments.vectors:
        return np.load(arguments.vectors).astype(np.float32, copy=False)
    if input_name == "embeddings":
        corpus_name = "wordnet"
        read_texts = functools.partial(text_corpora.read_definitions, arguments.wordnet)
    else:
        corpus_name = "gcide"
        read_texts = functools.partial(text_corpora.read_gcide_passages, arguments.gcide)
    return vector_corpora.load_embeddings(corpus_name, read_texts, arguments.cache, arguments.model)


def import_suite(suite_name):
    module_name, function_name = SUITES[suite_name]
    return getattr(importlib.import_module(module_name), function_name)


def get_input_names(suite_function):
    return list(inspect.signature(suite_function).parameters)


def print_environment(thread_count):
    from threadpoolctl import threadpool_info

    from costheta.kernels import int8_tile

    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}")
    blas_kernels = {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
    instruction = int8_tile.INSTRUCTION.name if int8_tile.IS_AVAILABLE else "no int8 instruction"
    print(
        f"{thread_count} threads; costheta on {instruction}; "
        f"BLAS kernels: {', '.join(sorted(blas_kernels))}"
    )


def run_suites(suite_functions, arguments, worker):
    """Run the comparison suites, then the reports. Return whether all compared results match."""
    load_cached_input = functools.cache(functools.partial(load_input, arguments))

    def call_suite(suite_name):
        function = suite_functions[suite_name]
        inputs = [
            worker if input_name == "worker" else load_cached_input(input_name)
            for input_name in get_input_names(function)
        ]
        return function(*inputs)

    comparison_suite_names = [name for name in suite_functions if name in COMPARISON_SUITES]
    if comparison_suite_names:
        harness.print_comparison_header()
    match_flags = [
        harness.run_comparison(comparison)
        for suite_name in comparison_suite_names
        for comparison in call_suite(suite_name)
        if arguments.only in comparison.name
    ]
    for suite_name in suite_functions:
        if suite_name in REPORT_SUITES:
            print()
            call_suite(suite_name)
    return all(match_flags)


def main():
    arguments = parse_arguments()
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    _select_faiss_blas_kernels()

    suite_names = arguments.suites or [name for name in SUITES if not name.startswith("gpu")]
    for name in suite_names:
        if name not in SUITES:
            sys.exit(f"Unknown suite {name!r}. --help lists the suites.")
    suite_functions = {name: import_suite(name) for name in suite_names}
    if "faiss" in sys.modules:
        _hide_faiss_blas_from_sklearn()

    from threadpoolctl import threadpool_limits

    import costheta as ct

    thread_count = arguments.threads or ct.thread_count()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)
    print_environment(thread_count)

    with (
        ct.limit_threads(thread_count),
        threadpool_limits(thread_count),
        contextlib.ExitStack() as stack,
    ):
        # Start the worker first, so that a missing environment exits before any measurement.
        worker = None
        if any("worker" in get_input_names(function) for function in suite_functions.values()):
            worker = stack.enter_context(
                peer_worker.start_worker(arguments.peer_python, thread_count)
            )
            print("Peer worker:", ", ".join(map(" ".join, worker.versions.items())))
        print()
        all_results_match = run_suites(suite_functions, arguments, worker)
    sys.exit(0 if all_results_match else 1)


if __name__ == "__main__":
    main()
