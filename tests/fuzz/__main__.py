"""Fuzzes one parser with atheris, for ten minutes unless told otherwise. It needs `pip install atheris`.

    python -m tests.fuzz message|checkpoint|config [libFuzzer's flags, such as -max_total_time=60]

An input that crashes, takes 10 s or takes the process past 2 GB is saved under runs/fuzz/.
"""

import sys
from pathlib import Path

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["impala", "tomllib", "tomli_w"]):
        from tests.fuzz.targets import TARGETS

    name, *flags = sys.argv[1:] or [""]
    if name not in TARGETS:
        sys.exit(__doc__)
    corpus = Path("runs/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = "-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048", "-max_len=70000"
    atheris.Setup([name, *limits, f"-artifact_prefix={corpus}-", *flags, str(corpus)], TARGETS[name].run)
    atheris.Fuzz()
