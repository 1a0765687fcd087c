import csv
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from onnxopt.benchmark.roofline import Ceilings
from onnxopt.errors import InvalidInputError
from onnxopt.html_report import render
from onnxopt.support import records
from onnxopt.workloads.columns import to_csv
from onnxopt.workloads.comparison import compare
from onnxopt.workloads.results import CaseResult
from tests.workloads.sample_reports import bench_report, run_report, timed, validation_report

MARKUP = '"><script>alert(1)</script><img src=x>\u202e\x1b'


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(report))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + "\n"

    def marks(self):
        """Return where each mark of the charts is."""
        outlines = (attrs["d"] for tag, attrs in self.tags if tag == "path")
        return [tuple(map(float, re.match(r"M([\d.]+),([\d.]+)", d).groups())) for d in outlines]


@pytest.mark.parametrize(
    "report",
    [
        run_report(timed(MARKUP, spec=MARKUP, detail=MARKUP, warnings=(MARKUP,)), executor=MARKUP),
        validation_report(MARKUP),
        bench_report(MARKUP),
    ],
    ids=["cases", "validate", "bench"],
)
def test_a_page_stands_alone_and_names_stay_text(report):
    page = Page(report)
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert not any({"src", "href"} & attrs.keys() for _, attrs in page.tags)
    assert r'"><script>alert(1)</script><img src=x>\u202e\x1b' in page.text


def test_a_loss_lies_left_of_the_line_and_a_win_right():
    page = Page(run_report(timed("loses", ours=0.8, kernel_us=None)))
    (line,) = (float(a["x1"]) for tag, a in page.tags if tag == "line" and a["class"] == "rule")
    (cpu, _), (cuda, _) = page.marks()[2:]
    assert cuda < line < cpu
    assert "0.50x in geometric mean, and slower in 1 of 1" in page.text


def test_a_case_at_its_roofline_bound_lies_on_the_roof():
    page = Page(run_report(timed("at the ridge", kernel_us=10.0)))
    (roof,) = (attrs["points"] for tag, attrs in page.tags if tag == "polyline")
    assert "{:.1f},{:.1f}".format(*page.marks()[-1]) in roof.split()
    assert "100% of the roofline" in page.text


def test_a_card_with_no_known_peak_has_only_the_slope():
    assert "20% of the roofline" in Page(run_report(timed("a"), ceilings=Ceilings(1e12, None))).text


def test_with_no_gpu_there_is_no_chart_and_cuts_are_shown():
    page = Page(run_report(CaseResult("s", "a", "pass", cut="x 8 to 2"), ceilings=None))
    assert "svg" not in dict(page.tags)
    assert "nothing was timed" in page.text and "cut down: x 8 to 2" in page.text


def test_pages_of_models_say_what_went_wrong():
    text = Page(bench_report()).text
    for part in (
        "Slower than",
        "0.80x",
        "TensorRT is not installed",
        "Failed",
        "2 steps",
        "15.0 µs",
        "40% of the roofline",
    ):
        assert part in text


def test_a_large_difference_that_passes_stands_beside_orts_own_sensitivity():
    report = validation_report()
    (output,) = report.outputs
    output = replace(output, relative_difference=0.3, stock_sensitivity=output.ours)
    report = replace(report, passed=True, outputs=(output,), edge_case_shapes={"y": (3, 131)})
    text = Page(report).text
    for part in ("differ widely", "30% of its largest", "1 ULP off", "y 3x131 with edge cases"):
        assert part in text


def test_names_stay_text_in_a_spreadsheet():
    changed = ["=1+1", "-2", "@a", "+3", "1e5", "007", "3-4", "MAR1", "true"]
    kept = ["conv_3x3", 'añadir, "b"', "marker_1"]
    data = to_csv(run_report(*map(timed, [*changed, *kept, "\t=1\n"])))
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))
    assert data.startswith(b"\xef\xbb\xbf")
    assert [row["case"] for row in rows] == [*(f"'{n}" for n in changed), *kept, r"'\t=1\n"]
    figures = [rows[0][key] for key in ("ours_median_ms", "speedup", "gflops (GFLOP/s)")]
    assert figures == ["0.1", "4.0", "20000.0"]


def names(changes):
    return [change.name for change in changes]


def test_only_what_exceeds_the_noise_is_a_change():
    cases = ["slower", "noisy", "barely", "faster", "broken", "skipped", "resized", "gone"]
    old = run_report(*(timed(name, 1.0, 0.001) for name in cases), timed("fixed", verdict="fail"))
    new = run_report(
        timed("slower", 1.1, 0.01),
        timed("noisy", 1.1, 0.2, kernel_noise_us=100),
        timed("barely", 1.015),
        timed("faster", 0.5),
        timed("broken", 1.0, verdict="crash", detail="why"),
        timed("skipped", 1.0, verdict="skip"),
        timed("resized", 2.0, inputs={"x": (9,)}),
        timed("fixed"),
    )
    comparison = compare(old, new)
    assert names(comparison.regressions) == ["slower", "broken", "skipped"]
    assert "+10%" in comparison.regressions[0].description
    assert names(comparison.improvements) == ["faster", "fixed"]
    assert names(comparison.unmatched) == ["gone"]


def test_a_small_kernel_is_judged_on_the_gpus_clock():
    old = run_report(*(timed(name, 0.015, kernel_us=3) for name in ("host", "kernel", "jitter")))
    new = run_report(
        timed("host", 0.017, kernel_us=3),
        timed("kernel", 0.016, kernel_us=4),
        timed("jitter", 0.016, kernel_us=4, kernel_noise_us=1.5),
    )
    (regression,) = compare(old, new).regressions
    assert regression.name == "kernel"
    assert regression.description.startswith("kernels: 3.0 µs to 4.0 µs (+33%")


def test_times_of_different_cards_are_not_compared():
    comparison = compare(run_report(timed("a", 1)), run_report(timed("a", 9), executor="Other"))
    assert not comparison.regressions
    assert "not compared" in comparison.notes[0]
    with pytest.raises(InvalidInputError, match="no case in common"):
        compare(run_report(timed("a")), run_report(timed("b")))


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        (["pass", "skip", "xfail"], 0),
        (["pass", "refused"], 3),
        (["invalid", "refused"], 2),
        *(([verdict, "invalid"], 1) for verdict in ("fail", "crash", "timeout", "xpass")),
    ],
)
def test_exit_status(verdicts, status):
    assert run_report(*(replace(timed("a"), verdict=v) for v in verdicts)).exit_status == status


def test_a_damaged_report_names_only_the_fields_that_it_needs():
    with pytest.raises(InvalidInputError, match=r"^result lacks name$"):
        records.from_json(CaseResult, {"spec": "a", "verdict": "pass"}, "result")
