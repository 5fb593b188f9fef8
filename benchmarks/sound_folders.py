"""CPU time and memory of `circlet train` on folders of recordings. See docs/reference/limits.md.

Usage: python -m benchmarks.sound_folders MLPERF_KEYWORD_MODEL FOLDER_OF_CLASS_FOLDERS
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

COPIES = (1, 10)


def main(model: str, source: str) -> None:
    recordings = sorted(Path(source).resolve().glob("*/*.wav"))
    classes = len({path.parent for path in recordings})
    print("| Recordings | CPU seconds | Peak RSS, MiB |\n|---:|---:|---:|")
    for copies in COPIES:
        with tempfile.TemporaryDirectory() as folder:
            for copy in range(copies):
                for path in recordings:
                    link = Path(folder, "data", path.parent.name, f"{copy}_{path.name}")
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(path)
            command = [sys.executable, "-m", "circlet", "train", model, f"{folder}/data"]
            command += [f"--classes={classes}", "--frontend=mlperf-kws", "--epochs=2", "--lr=0.001"]
            command += ["--no-keep-best", "--shift=300", "--gain=6", "--background=synthetic"]
            command += ["--threads=1", "-o", f"{folder}/out.tflite"]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the training failed")
        seconds, mebibytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"| {copies * len(recordings):,} | {seconds:.1f} | {mebibytes:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
