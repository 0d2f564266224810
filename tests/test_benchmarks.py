import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks import machine, manual
from benchmarks.__main__ import main
from benchmarks.linalg import factors, fit, programs, stages, sweep, table
from benchmarks.linalg.accuracy import errors
from benchmarks.linalg.families import names, one_of_each, sample
from benchmarks.linalg.rows import DTYPES, Row
from benchmarks.markdown import Table
from benchmarks.timing import Launch, busy_ms, launches, summarize_launches
from tests.checks import widened


@pytest.fixture
def benchmark_report(tmp_path):
    def run(*argv):
        path = tmp_path / "report.json"
        main([*argv, "--json", str(path)])
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("n", [1, 2, 3, 22, 65])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_family_is_finite_and_hermitian(n, dtype):
    for name, a in zip(names(dtype), one_of_each(names(dtype), n, dtype), strict=True):
        assert (a.shape, a.dtype) == ((n, n), dtype), name
        assert np.isfinite(a).all(), name
        np.testing.assert_array_equal(a, a.conj().T, err_msg=name)


@pytest.mark.parametrize("name", ["dense", "even", "banded", "optimizer factor"])
def test_complex_families_are_no_real_ones_with_phases(name):
    (a,) = sample(name, 1, 70, np.complex128)
    assert abs((a[:, :, None] * a * a.T[:, None, :]).imag).max() > 1e-4


@pytest.mark.parametrize("n", [32, 96])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_rotated_families_have_their_spectra(n, dtype):
    eps = np.finfo(dtype).eps

    def magnitudes(name):
        return np.sort(abs(np.linalg.eigvalsh(widened(sample(name, 2, n, dtype)[1]))))

    np.testing.assert_allclose(magnitudes("even"), np.linspace(eps, 1, n), atol=20 * eps)
    np.testing.assert_allclose(magnitudes("geometric"), np.geomspace(eps, 1, n), atol=20 * eps)
    np.testing.assert_allclose(magnitudes("clustered"), 1, atol=eps**0.7)
    assert np.sum(magnitudes("rank-deficient") < 20 * eps) == n // 4
    assert np.sum(np.diff(magnitudes("repeated")) > 20 * eps) == 15


@pytest.mark.parametrize("name", ["dense", "even"])
def test_a_batch_follows_its_seed_and_its_matrices_differ(name):
    a = sample(name, 40, 256, seed=1)
    np.testing.assert_array_equal(a, sample(name, 40, 256, seed=1))
    assert not np.array_equal(a, sample(name, 40, 256, seed=2))
    assert len({matrix.tobytes() for matrix in a}) == len(a)


def test_a_mixed_batch_draws_from_every_scale():
    sizes = abs(sample("mixed", 500, 4)).max(axis=(1, 2))
    assert set(np.digitize(sizes, [1e-30, 1e-10, 1e10])) == {0, 1, 2, 3}


def test_one_of_each_follows_the_order_of_the_families():
    tiny, zero = one_of_each(["identity x 1e-150", "zero"], 5, np.float64)
    np.testing.assert_array_equal(tiny, 1e-150 * np.eye(5))
    assert not zero.any()


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 2.0**60), (np.float64, 2.0**900)])
def test_errors_measure_a_planted_fault_in_its_own_matrix(dtype, scale):
    w = np.tile(np.array([3, 4], dtype) * scale, (3, 1))
    v = np.tile(np.eye(2, dtype=dtype), (3, 1, 1))
    a = v * w[:, None]
    w[1, 0] += scale
    v[2, 0, 0] = 2
    found, eps = errors(a, w, v), np.finfo(dtype).eps
    np.testing.assert_allclose(found.residual * 2 * eps, [0, 1 / 4, 0])
    np.testing.assert_allclose(found.frobenius * eps, [0, 1 / 5, 0])
    np.testing.assert_allclose(found.orthogonality * 2 * eps, [0, 0, 3])
    np.testing.assert_allclose(found.overlap * eps, [0, 0, 3 / 2**0.5])


def test_table_reports_both_sides_of_each_row(benchmark_report, capsys):
    report = benchmark_report("--rows", "50x3:graded 2", "50x4:float64", "50x3:eigvalsh")
    graded, double, values_only = report["eigh"]["rows"]
    assert report["machine"]["jax"] == jax.__version__
    assert (graded["family"], double["dtype"]) == ("graded 2", "float64")
    for row in (graded, double):
        assert row["uses_kernel"]
        assert row["ratio"] == row["peer_ms"] / row["ours_ms"]
        assert 0 < row["ours_errors"]["residual"] <= 6
        assert row["peer_errors"] != row["ours_errors"]
    assert "ours_errors" not in values_only
    assert "geometric_mean" not in report["eigh"]
    assert "50 x 3, graded 2 " in capsys.readouterr().out


def test_table_marks_a_row_without_a_kernel(benchmark_report, capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        (row,) = benchmark_report("--rows", "2x33:float64")["eigh"]["rows"]
    assert not row["uses_kernel"]
    assert "2 x 33, dense, float64 *" in capsys.readouterr().out


def test_geometric_mean_covers_the_benchmark_rows_only(benchmark_report, monkeypatch):
    monkeypatch.setattr(table, "BENCHMARK_ROWS", [Row(50, 3), Row(50, 3, "even")])
    report = benchmark_report("--rows", "50x3", "50x3:even", "50x3:zero")["eigh"]
    first, second, _ = (row["ratio"] for row in report["rows"])
    assert report["geometric_mean"]["ratio"] == pytest.approx((first * second) ** 0.5)


def test_the_mean_over_shapes_counts_each_shape_once(benchmark_report, monkeypatch):
    monkeypatch.setattr(table, "BENCHMARK_ROWS", [Row(50, 3), Row(50, 3, "even"), Row(9, 2)])
    report = benchmark_report("--rows", "50x3", "50x3:even", "9x2")["eigh"]
    first, second, third = (row["ratio"] for row in report["rows"])
    expected = (first * second) ** 0.25 * third**0.5
    assert report["geometric_mean_of_shapes"]["ratio"] == pytest.approx(expected)


@pytest.mark.parametrize("part", ["eigh-dtypes", "eigh-large"])
def test_dtypes_are_set_side_by_side(benchmark_report, monkeypatch, part):
    monkeypatch.setattr(machine, "require_gpu", lambda part: None)
    monkeypatch.setattr(table, "_BATCHED_SHAPES", [(50, 3)])
    report = benchmark_report(part, "--rows", "50x3", "50x3:float64")
    single, double = (f"{x['ours_ms']:.2f} ({x['ratio']:.1f})" for x in report[part]["rows"])
    rows = report["tables"][part][2:]
    assert len(rows) == 1 + (part == "eigh-dtypes")
    assert all(row.endswith(f" | {single} | {double} |  |  |") for row in rows)


def test_a_saved_run_replaces_the_table_under_its_marker(benchmark_report, tmp_path):
    (row,) = benchmark_report("--rows", "50x3")["eigh"]["rows"]
    run = tmp_path / "report.json"
    page = "| kept |\n\n<!-- benchmark eigh -->\n| old |\n| older |\n\nText.\n"
    lines = manual.with_tables(page, manual.saved_tables([run])).splitlines()
    assert lines[:3] + lines[6:] == ["| kept |", "", "<!-- benchmark eigh -->", "", "Text."]
    assert lines[5].startswith(f"| 50 x 3, dense | {row['ours_ms']:.3f} |")
    with pytest.raises(ValueError, match="has a table for eigh"):
        manual.with_tables(page, {})
    with pytest.raises(ValueError, match="is a second run of eigh"):
        manual.saved_tables([run, run])


def test_the_manual_has_the_tables_of_the_saved_runs():
    pages, saved = [x.read_text("utf-8") for x in manual.PAGES], manual.saved_tables(manual.RUNS)
    assert saved
    assert [manual.with_tables(page, saved) for page in pages] == pages


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--rows", "512"], "expected BATCHxN"),
        (["--rows", "4x4:nope"], "family is 'nope'"),
        (["--sizes", "0"], "expected a positive integer"),
    ],
)
def test_bad_options_are_named(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err


def test_sweep_compares_neighbouring_sizes_and_plots(benchmark_report, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "_LARGEST_PEER_BATCH", 5000)
    plot = tmp_path / "sweep.png"
    report = benchmark_report("eigh-sweep", "--sizes", "5", "8", "9", "--plot", str(plot))
    points = report["eigh-sweep"]["points"]
    assert [point["cliff"] is None for point in points] == [True, True, False]
    assert report["eigh-sweep"]["worst_cliff"]["n"] == 9
    assert report["eigh-sweep"]["worst_ratio"]["ratio"] == min(p["ratio"] for p in points)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_cubic_growth_is_a_cliff_of_one():
    assert sweep.cliff(3, ms=27, previous_ms=8) == pytest.approx(1)


def test_kernels_that_overlap_keep_the_device_busy_only_once():
    call = [
        Launch("long", 0, 5),
        Launch("inside", 1, 2),
        Launch("past", 4, 3),
        Launch("late", 9, 1),
    ]
    assert busy_ms(call) == 8


@pytest.mark.gpu
def test_the_profiler_finds_each_calls_kernels():
    calls = launches(jax.jit(jax_ops.eigvalsh), np.eye(3, dtype=np.float32), calls=2)
    assert [[x.name.split("<")[0] for x in call] for call in calls] == [
        ["jax_ops::linalg::eigh::SolveByThreads"]
    ] * 2
    assert calls[0][0].start_ms + calls[0][0].ms < calls[1][0].start_ms


def test_launches_are_summed_by_stage():
    reduce, apply = "jax_ops::linalg::reduction::RunLeg<float>", "Multiply<BackTransform<float>>"
    calls = [
        [Launch(name, 0, x) for name, x in [(reduce, ms), (reduce, 1), (apply, 4), ("fusion", 0.5)]]
        for ms in (9, 1, 2)
    ]
    found = stages.by_stage(Row(1000, 1000), summarize_launches(calls))
    times = {name: stage["ms"] for name, stage in found.items()}
    assert times == {"reduction": 3, "back_transform": 4, "other": 0.5}
    assert found["reduction"]["kernels"][0]["launches"] == 2
    assert found["reduction"]["floor_ms"] == pytest.approx(1e3 * (4 / 3 * 1e12) / 67e12)
    stages.print_summary({Row(1000, 1000): found})
    assert Table.latest[2::2] == ["| reduction | 3.00 (19.90) |", "| other | 0.50 |"]
    assert Table.latest[-1] == "| total | 7.50 (25.97) |"


def test_a_finish_that_writes_no_vectors_has_no_floor():
    def floor(*kernels):
        calls = [[Launch(f"eigh::finish::{name}<float>", 0, 1) for name in kernels]]
        return stages.by_stage(Row(1000, 1000), summarize_launches(calls))["finish"]["floor_ms"]

    assert floor("Sort") is None
    assert floor("Sort", "Write") == pytest.approx(1e3 * 8e9 / 3e12)


@pytest.mark.slow
def test_whole_programs_report_both_sides(benchmark_report, monkeypatch):
    monkeypatch.setattr(programs, "TREES", {"three": [3, 3, 12]})
    monkeypatch.setattr(programs, "SHAPES", dict.fromkeys(programs.SHAPES, (4, 3)))
    parts = {"tree-eigh": 1, "accelerate": 3, "matrix-function": 5}
    report = benchmark_report(*parts)
    for part, count in parts.items():
        assert [x["ratio"] > 0 for x in report[part]["rows"]] == [True] * count


def test_fit_recovers_planted_costs_and_keeps_those_that_it_cannot_see(rng):
    terms = rng.uniform(size=(50, 3)) * [1, 0, 100]
    costs = fit.fit(terms, terms @ [700, 0, 19], old_costs=np.array([1, 2, 3]))
    np.testing.assert_allclose(costs, [700, 2, 19], rtol=0.01)


def test_fit_deals_kernels_out_to_their_legs():
    legs = [
        SimpleNamespace(link=SimpleNamespace(name=link), rounds=2)
        for link in ("streamed", "lattice", "cluster")
    ]
    stream, leg = "reduction::ReducePanel", "reduction::RunLeg"
    kernels = [
        ("load", 1),
        (stream, 2),
        (stream, 4),
        (leg, 8),
        (leg, 16),
        (leg, 32),
        ("bisect", 64),
    ]
    assert fit.leg_times(legs, [Launch(name, 0, ms) for name, ms in kernels]) == [6, 24, 32]


@pytest.mark.gpu
def test_stages_find_the_solvers_kernels(benchmark_report):
    (row,) = benchmark_report("eigh-stages", "--rows", "4x200")["eigh-stages"]["rows"]
    assert row["stages"].keys() >= {"reduction", "tridiagonal", "back_transform"}


@pytest.mark.parametrize("part", ["qr", "svd"])
def test_factor_tables_compare_with_the_best_peer(benchmark_report, monkeypatch, part):
    shapes = [factors.Shape(9, 5, 3)], [factors.Shape(1, 4, 4, "complex128")]
    monkeypatch.setitem(factors.ROWS, part, shapes)
    report = benchmark_report(part)[part]
    for row in report["rows"]:
        assert row["ratio"] == min(row["peers_ms"].values()) / row["ours_ms"]
        assert 0 < np.max(row["our_errors"]) < 128
    assert report["geometric_mean"] == pytest.approx(report["rows"][0]["ratio"])


def test_polar_and_the_sweep_of_qr_and_svd(benchmark_report, monkeypatch, tmp_path):
    monkeypatch.setattr(factors, "POLAR_SHAPE", factors.Shape(9, 3, 3))
    plot = tmp_path / "sweep.png"
    report = benchmark_report("polar", "qr-svd-sweep", "--sizes", "4", "5", "--plot", str(plot))
    assert [row["name"] for row in report["polar"]["rows"]] == ["forward", "with gradient"]
    assert [x["cliff"] is None for x in report["qr-svd-sweep"]["svd"]] == [True, False]
    assert plot.stat().st_size > 0
