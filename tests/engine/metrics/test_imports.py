import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
from support.demo import TAINTED_MODEL_PATH, draw_labeled_scenes
from conceptrt.engine import audit
audit(TAINTED_MODEL_PATH, draw_labeled_scenes(), classes="boat", tolerance=0.5).to_html()
assert "scipy.stats" not in sys.modules
"""


def test_default_audit_does_not_import_scipy_stats():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], check=True)
