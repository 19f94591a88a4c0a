"""What the parts share: the size of a run, and ways to take its measurements."""

import dataclasses
import json
import subprocess
import sys

from harness import HERE, Failed, measure


@dataclasses.dataclass
class Bench:
    peers: tuple[str, ...]
    size: float
    rounds: int
    cap: float

    def scaled(self, count):
        return max(1, round(count * self.size))

    def medians(self, cases, *, by="cpu", repeat_peers=False):
        """Each case's median measurement. The rounds interleave, so that drift falls on all cases alike."""
        taken = {name: [] for name in cases}
        for round_number in range(self.rounds):
            for name, settings in cases.items():
                if settings.get("who") not in self.peers:
                    taken[name].append(measure(**settings))
                elif repeat_peers or round_number == self.rounds // 2:
                    taken[name].append(measure(**settings, cap=self.cap))
        return {name: sorted(runs, key=lambda run: run[by])[len(runs) // 2] for name, runs in taken.items()}


def times(run, base, figure="cpu"):
    return f"{run[figure] / base[figure]:.2f}"


def printed_by(program, *words):
    """What one of these programs prints, as JSON."""
    done = subprocess.run([sys.executable, HERE / program, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr)
    return json.loads(done.stdout or "null")
