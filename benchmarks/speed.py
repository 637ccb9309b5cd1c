"""Time a step of each real script beside plain.py, on generated files, and print a table.

python benchmarks/speed.py                  # a few minutes on two cores; keep the machine idle
python benchmarks/speed.py --device cuda --precisions auto
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import noise_files, python

# Script, its flags, the length of a clip in seconds, and steps on a CPU.
WORK: dict[str, tuple[str, list[object], int, int]] = {
    "audio431": ("wgan_asc.py", ["--pretrain_steps", 1], 10, 12),
    "audio216": ("wgan_asc.py", ["--pretrain_steps", 1], 5, 20),
    "gada": ("gada.py", [], 0, 12),
    "vada": ("gada.py", ["--method", "vada"], 0, 12),
    "dirtt": ("dirtt.py", ["--interval", 5000], 0, 16),
    "large": ("gada.py", ["--net", "large", "--pretrain_steps", 0], 0, 4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--precisions", nargs="+", choices=["auto", "fp32", "bf16"], default=["auto", "fp32"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| Work | Precision | Plain, ms | Ours, ms | Ratio | Plain, GB | Ours, GB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for work in args.work:
            script, flags, seconds, steps = WORK[work]
            steps = steps if args.device == "cpu" else 100
            files = noise_files(Path(scratch, f"files{seconds}"), 40, seconds)
            inputs: list[object] = ["--source", files, "--target", files, "--data_dir", scratch]
            if script == "dirtt.py":
                python("gada.py", *inputs, "--steps", 1, "--device", args.device, "--out", Path(scratch, "parent"))
                inputs = ["--init", Path(scratch, "parent")]
            shared = ["--steps", steps, "--device", args.device]
            plain = python("benchmarks/plain.py", work, *shared)
            for precision in args.precisions:
                out = Path(scratch, work, precision)
                ours = python(
                    script, *inputs, *flags, *shared, "--precision", precision, "--eval_every", steps, "--out", out
                )
                theirs, step = (
                    float(plain.output),
                    1 / json.loads((out / "result.json").read_text())["steps_per_second"],
                )
                cells = f"{1000 * theirs:.1f} | {1000 * step:.1f} | {theirs / step:.1f} | {plain.gigabytes:.1f}"
                print(f"| {work} | {precision} | {cells} | {ours.gigabytes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
