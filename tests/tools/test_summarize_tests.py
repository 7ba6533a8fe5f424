import summarize_tests

CTEST = """<testsuite>
  <testcase name="whole" classname="whole"><system-out>[  PASSED  ] 1 test.</system-out></testcase>
  <testcase name="red" classname="red"><failure/><system-out>[  PASSED  ] 0 [  FAILED  ] 1</system-out></testcase>
  <testcase name="crashed" classname="crashed"><failure/><system-out>[ RUN      ] A.b</system-out></testcase>
  <testcase name="leaked" classname="leaked"><failure/><system-out>[  PASSED  ] 1 test.</system-out></testcase>
  <testcase name="script" classname="script"/>
</testsuite>"""
GTEST = """<testsuites>
  <testcase classname="A" name="passes"/>
  <testcase classname="A" name="fails"><failure/></testcase>
  <testcase classname="A" name="skips"><skipped message="a.cpp&#x0A;no GPU&#x0A;"/></testcase>
</testsuites>"""


def test_every_outcome_counts_once(tmp_path, capsys):
    (tmp_path / "gtest").mkdir()
    (tmp_path / "gtest/a.xml").write_text(GTEST)
    (tmp_path / "ctest.xml").write_text(CTEST)
    assert summarize_tests.main(tmp_path) == 1
    assert capsys.readouterr().out.splitlines() == [
        "SKIPPED: no GPU",
        "  A.skips",
        "FAILED: crashed",
        "FAILED: leaked",
        "FAILED: A.fails",
        "FAILED: pytest, which left no report",
        "2 passed, 4 failed, 1 skipped",
    ]
