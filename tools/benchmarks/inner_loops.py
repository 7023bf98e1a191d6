"""What llvm-mca makes of the matrix kernel's inner loop on Arm cores. It models a pipeline: it measures nothing.

python -m armlet.tools.benchmarks.inner_loops [LLVM_MCA]
"""

import re
import subprocess
import sys

import numpy as np

from armlet import Network, Quantization
from armlet.backends.neon.report import assembly

CORES = ("cortex-a53", "cortex-a55", "cortex-a72", "neoverse-n1")
MULTIPLY_ADDS = {"fmla": 4, "smlal": 8, "smull": 8, "sdot": 16}


def inner_loop(core: str, dtype: str) -> list[str]:
    net, rng = Network(), np.random.default_rng(0)
    quantization = Quantization(0.1) if dtype == "int8" else None
    weights = net.constant(rng.integers(-127, 128, (256, 240)), dtype, quantization)
    net.output("y", net.matmul(net.input("x", (120, 256), dtype, quantization), weights))
    blocks = re.findall(r"^(\S+):.*\n((?:\t.*\n)*?\tb\.\w+\t\1)$", assembly(net, core)[-1][1], re.MULTILINE)
    return re.findall(r"^\t([a-z].*)", max((body for _, body in blocks), key=len), re.MULTILINE)


def main(program: str = "llvm-mca") -> None:
    print("| Core | Type | Instructions | Multiplying | Spills | Multiply-adds a cycle |\n|---|---|--:|--:|--:|--:|")
    for core in CORES:
        for dtype in ("float32", "int8"):
            loop = inner_loop(core, dtype)
            work = [n for line in loop for name, n in MULTIPLY_ADDS.items() if line.startswith(name)]
            command = [program, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
            report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
            cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 100
            spills = sum("[sp" in line for line in loop)
            print(f"| {core} | {dtype} | {len(loop)} | {len(work)} | {spills} | {sum(work) / cycles:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
