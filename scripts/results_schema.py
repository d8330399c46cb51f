"""Write docs/results.schema.json, the JSON Schema of results.json."""

import json
from pathlib import Path

from conceptrt.engine.results.storage import build_results_schema

if __name__ == "__main__":
    schema_path = Path(__file__).parents[1] / "docs" / "results.schema.json"
    schema_path.write_text(json.dumps(build_results_schema(), indent=1) + "\n", encoding="utf-8")
