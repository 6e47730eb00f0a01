"""Compare the memory model with training steps on fake tensors at full size, and count a decode step's operators."""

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
        for shape, rows, length in (("Mistral-7B", 512, 280), ("R1-7B", 192, 4900)):
            operators = fake_cuda.decode_step(shape, rows, length, Path(scratch))
            products = operators["aten.mm.default"] + operators["aten.addmm.default"]
            print(f"A decode step of {shape} has {operators.total():,} operators, of which {products} are products.")


if __name__ == "__main__":
    main()
