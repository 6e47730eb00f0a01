"""Compare the memory model with training steps on fake tensors at full size."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import fake_cuda


def main():
    print("| case | tokens in a micro-batch | GiB on fake tensors | GiB calculated |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in fake_cuda.CASES.items():
            tokens, simulated, calculated = fake_cuda.training_peaks(case, Path(scratch))
            print(f"| {name} | {tokens:,} | {simulated / 2**30:.1f} | {calculated / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
