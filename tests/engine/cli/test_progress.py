from conceptrt.engine import Progress
from conceptrt.engine.cli.progress import ProgressPrinter


def test_piped_progress_is_throttled_and_estimates_remaining_time(capsys):
    now = 0
    printer = ProgressPrinter(lambda: now)
    for now in range(601):
        if now % 60 == 0:
            printer(Progress("tasks", "", now // 60, 10))
        printer(Progress("scoring", "\x1b[31mcat", now % 60, 60))
    captured = capsys.readouterr()
    lines = captured.err.splitlines()
    assert (captured.out, 35 < len(lines) < 45) == ("", True)
    assert lines[0] == "[1 s]  [31mcat: scoring 1/60; about 59 s left for scoring"
    assert "[2 min]  [31mcat: scoring 15/60; about 8 min left for tasks" in lines
